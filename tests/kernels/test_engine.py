"""The engine on the Pallas kernels, against plain JAX: interpreted, emulated, and on a GPU."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.kernels.harness import (
    OLDER_CARDS,
    run_emulated,
    run_emulated_on,
    run_interpreted,
    run_on_gpu,
    run_on_gpu_as,
    runs,
)

# isort: split

import mkd
from mkd.backends import self_check, xla
from mkd.backends.cases import AttentionCase, MatrixCase, SelectionCase
from mkd.bench.shapes import TINY
from mkd.checkpoint import random_checkpoint
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.options import Options
from mkd.formats import kv_format, quantize, weight_format
from mkd.formats.weights import DividedNvfp4, Fp8, Mxfp4, Nvfp4, OrderedUint4, Uint4
from mkd.phase.phase_setup import Setup
from pallas_kernels import cards
from tests.drafting import watch_drafts

slow, slowest, gpu = pytest.mark.slow, pytest.mark.slowest, pytest.mark.gpu

# Neither is a power of two, and they differ, so a scale that is dropped or swapped shows.
KV_SCALES = {"0.keys": 0.3, "0.values": 0.05, "0.latents": 0.3, "0.rotary": 1.1, "0.index_keys": 0.05}
CASES = [
    MatrixCase(weight_format(format), activations, (4, 256, 256)[not is_experts :], is_experts)
    for format, activations in [
        ("int4", "bf16"),
        ("uint4", "bf16"),
        ("int8", "bf16"),
        ("nvfp4", "bf16"),
        ("mxfp4", "bf16"),
        ("fp8", "bf16"),
        ("fp8", "fp8"),
        ("bf16", "bf16"),
    ]
    for is_experts in (False, True)
] + [
    AttentionCase(kv_format(format), 2, 1, 128, value_width, 64, queries, is_selected)
    for format in ("fp8", "bf16", "int8", "int4")
    for value_width, queries, is_selected in [
        (None, 1, False),
        (None, 16, False),
        (64, 1, False),
        (64, 16, False),
        (64, 1, True),
    ]
]
CASES += [
    AttentionCase(kv_format(format), 2, 1, 128, value_width, 64, 1, is_selected, token_ways=2)
    for format, value_width, is_selected in [("fp8", None, False), ("fp8", 64, False), ("bf16", 64, True)]
]
CASES += [
    AttentionCase(kv_format("fp8"), 2, 1, 128, None, 64, queries, False, is_centred=centred, has_window=True)
    for queries, centred in [(1, True), (16, False), (3, True)]
]
CASES += [AttentionCase(kv_format("fp8"), 2, 1, 256, None, 64, 16, False)]  # too wide for FP8 prefill
INT4, INT8 = kv_format("int4"), kv_format("int8")
CASES += [
    AttentionCase(INT8, 2, 1, 64, None, 64, 1, False, second_format=INT4, has_window=True),
    AttentionCase(INT4, 2, 1, 192, 128, 64, 1, False, token_ways=2),
    SelectionCase(INT4, 32, 128, 64),
    SelectionCase(INT8, 32, 128, 64),
]
WINDOWED = TINY["grouped"] | {
    "model_type": "mistral",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
}
MODELS = TINY | {"windowed": WINDOWED}
HYBRIDS = {
    "by-channel": TINY["latent"]
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "mla_use_nope": True,
        "num_experts": 2,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 1,
            "head_dim": 64,
            "short_conv_kernel_size": 4,
        },
    },
    "by-head": TINY["grouped"]
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_conv_kernel_dim": 4,
    },
    "several-streams": TINY["sparse"]
    | {
        "model_type": "glm5_next_text",
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "linear_attn_config": {"num_heads": 1, "head_dim": 64},
        "qk_rope_head_dim": 0,
        "kv_lora_rank": 128,
        "index_kpool": 4,
        "index_topk": 256,  # every group, since rounding would decide which is left out
    },
}


def engine(kind, backend, prefill_kv="bf16", decode_kv="fp8", **options):
    mtp = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
    checkpoint = random_checkpoint(HYBRIDS.get(kind) or MODELS[kind] | mtp, 0)
    source = checkpoint.open_source()
    source.kv_scales = KV_SCALES
    options |= {
        "prefill": mkd.Precision("fp8", kv=prefill_kv, activations="bf16"),
        "decode": mkd.Precision("int4", kv=decode_kv, activations="bf16"),
        "backend": backend,
        "max_batch": 1,
        "kv_memory": "1MiB",  # the GPU runner's allocator does not report free memory
        "progress": False,
    }
    return mkd.Engine._open(
        dataclasses.replace(checkpoint, open_source=lambda: source), Options.parse(options)
    )


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        pytest.param("grouped", run_interpreted, id="grouped-interpreted", marks=slow),
        pytest.param("latent", run_interpreted, id="latent-interpreted", marks=slowest),
        pytest.param("sparse", run_interpreted, id="sparse-interpreted", marks=slowest),
        *(
            pytest.param(kind, run_emulated, id=f"{kind}-emulated", marks=pytest.mark.emulated)
            for kind in TINY
        ),
        *(pytest.param(kind, run_on_gpu, id=f"{kind}-gpu", marks=gpu) for kind in TINY),
        *(
            pytest.param(kind, runs_as[card], id=f"{kind}-{how}-{card}", marks=marks)
            for card, kinds in zip(OLDER_CARDS, (TINY, reversed(TINY)), strict=True)
            for kind in kinds
            for how, runs_as, marks in (
                ("emulated", run_emulated_on, [pytest.mark.emulated, pytest.mark.other_card(card)]),
                ("gpu-as", run_on_gpu_as, gpu),
            )
        ),
    ],
)
def test_generation_agrees_with_plain_jax(kind, run):
    # The second decode step opens a page, and there the sparse model must leave one token out.
    prompt = np.random.default_rng(0).integers(100, size=63).tolist()
    with run.kernels():
        llm = engine(kind, run.backend)
        generated = llm.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
        if run.backend == "pallas":
            assert llm.describe()["decode"]["kernels"] == str(cards.current()) and " for sm_" in repr(llm)
    expected = engine(kind, "xla").score(prompt, generated.token_ids, logits=True)
    assert generated.token_ids == expected.logits.argmax(1).tolist()
    np.testing.assert_allclose(generated.logprobs, expected.logprobs, atol=0.02)
    assert dict(llm.decode_weights.kv_scales) == KV_SCALES
    for phase in ("prefill", "decode"):
        assert all(f"({run.backend})" in how for how in llm.describe()[phase]["operations"].values())


@runs(interpreted=[slowest], emulated=[slowest])
@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_recurrent_layers_run_on_the_kernels_and_agree_with_plain_jax(kind, run):
    # Prefill stops for a snapshot after two pages, so it has a chunk for each kernel.
    prompt = np.random.default_rng(0).integers(100, size=135).tolist()
    # Rounding in that one's first layer would tip a tenth of its latents onto the next FP8 code.
    kv = "bf16" if kind == "several-streams" else "fp8"
    with run.kernels() as launches:
        llm = engine(kind, run.backend, decode_kv=kv)
        generated = llm.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
        assert launches is None or (launches["chunked_delta_rule"] and launches["delta_rule"])
    expected = engine(kind, "xla", decode_kv=kv).score(prompt, generated.token_ids)
    np.testing.assert_allclose(generated.logprobs, expected.logprobs, atol=0.02)
    for phase in ("prefill", "decode"):
        assert all(f"({run.backend})" in how for how in llm.describe()[phase]["operations"].values())


@runs(interpreted=[slowest], emulated=[slowest])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_integer_caches_run_on_the_kernels_and_agree_with_plain_jax(kind, run):
    # A rounding before a write can tip a value onto the next 4-bit code, which is far. So both engines have
    # the same matmuls, and INT4 serves only where no attention comes before a write.
    formats = "int8", "int4" if MODELS[kind]["num_hidden_layers"] == 1 else "int8"
    prompt = np.random.default_rng(0).integers(100, size=62).tolist()
    with run.kernels():
        llm = engine(kind, run.backend, *formats)
        generated = llm.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
        plain = {
            part: getattr(xla.BACKEND, part) for part in ("write", "attend", "select", "attention_options")
        }
        backend = mkd.backends.get(run.backend).replace(**plain)
        expected = engine(kind, backend, *formats).score(prompt, generated.token_ids)
    np.testing.assert_allclose(generated.logprobs, expected.logprobs, atol=0.02)
    for phase, format in zip(("prefill", "decode"), formats, strict=True):
        assert llm.describe()[phase]["operations"]["attention"] == f"{format} KV ({run.backend})"


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        *(pytest.param(kind, run_interpreted, id=f"{kind}-interpreted", marks=slowest) for kind in MODELS),
        pytest.param("windowed", run_emulated, id="windowed-emulated", marks=pytest.mark.emulated),
        *(
            pytest.param(kind, run_emulated, id=f"{kind}-emulated", marks=[pytest.mark.emulated, slowest])
            for kind in TINY
        ),
        *(pytest.param(kind, run_on_gpu, id=f"{kind}-gpu", marks=gpu) for kind in MODELS),
    ],
)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_scoring_several_tokens_in_a_step_agrees_with_plain_jax_or_with_one_at_a_time(kind, run, monkeypatch):
    # The step crosses into a second page, and the sparse model must leave tokens out there.
    prompt, reply = np.split(np.random.default_rng(0).integers(100, size=70), [58])
    with run.kernels():
        llm = engine(kind, run.backend)
        scored = llm.score(prompt.tolist(), reply.tolist())
        if kind == "sparse":  # where it leaves tokens out, plain JAX's rounding need not leave out the same
            monkeypatch.setattr("mkd.scheduler.scheduler.FEWEST_KNOWN_TOKENS", len(reply) + 1)
        else:
            llm = engine(kind, "xla")
        expected = llm.score(prompt.tolist(), reply.tolist())
    np.testing.assert_allclose(scored.logprobs, expected.logprobs, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        pytest.param("sparse", run_emulated, id="sparse-emulated", marks=[pytest.mark.emulated, slowest]),
        pytest.param("latent", run_emulated, id="latent-emulated", marks=[pytest.mark.emulated, slowest]),
        *(pytest.param(kind, run_on_gpu, id=f"{kind}-gpu", marks=gpu) for kind in ("latent", "sparse")),
    ],
)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_three_mtp_drafts_agree_with_plain_jax_and_are_checked_in_one_step(kind, run, monkeypatch):
    # The drafts cross into a second page. At this heat they stand, since they use the target's draws.
    prompt = np.random.default_rng(0).integers(100, size=60).tolist()
    asked = {"max_tokens": 6, "ignore_eos": True, "temperature": 1e4, "seed": 0}
    draft_logits = watch_drafts(monkeypatch)
    with run.kernels():
        llm = engine(kind, run.backend, draft="mtp", overlap=False)
        generated = llm.generate(prompt, **asked)
    ours = draft_logits[0]
    draft_logits.clear()
    expected = engine(kind, "xla", draft="mtp", overlap=False).generate(prompt, **asked)
    assert generated.token_ids == expected.token_ids and (
        llm.stats().decode_steps,
        llm.stats().accepted_tokens,
    ) == (2, 3)
    np.testing.assert_allclose(generated.logprobs, expected.logprobs, atol=0.02)
    assert np.linalg.norm(ours - draft_logits[0]) < 0.02 * np.linalg.norm(ours)


@runs(interpreted=[slow])
@pytest.mark.parametrize("format", [Uint4(64), OrderedUint4(64), Fp8(1, 128)], ids=repr)
def test_published_formats_keep_their_values_on_the_kernels(format, run):
    rng = np.random.default_rng(0)
    matrix, x = quantize(rng.normal(size=(64, 256)), format), rng.normal(size=(2, 256)).astype(np.float32)
    if isinstance(format, Uint4):
        matrix = matrix.replace(scales=matrix.scales.astype(np.float16) * np.float16(1.003))
    if matrix.order is not None:
        matrix = matrix.replace(order=rng.permutation(256).astype(np.int32)[None])
    with run.kernels():
        backend = mkd.backends.get(run.backend)
        arranged = backend.arrange(matrix).replace(backend=backend, activations="bf16")
        np.testing.assert_array_equal(arranged.dequantize(), matrix.dequantize())
        product = np.asarray(mkd.backends.matmul(x, arranged))
    rounded = [np.asarray(one).astype(jax.numpy.bfloat16).astype(float) for one in (x, matrix.dequantize())]
    np.testing.assert_allclose(product, rounded[0] @ rounded[1].T, atol=1e-4)


@runs(interpreted=[slow])
def test_mixed_formats_agree_with_forward_on_the_same_joined_weights(run):
    overrides = {"*.expert_down": "nvfp4", "*.o": "nvfp4", "head": "uint4"}
    precision = mkd.Precision("uint4", rest="int8", overrides=overrides)
    with run.kernels():
        weights = mkd.Model.random(
            TINY["grouped"], prefill=precision, decode=precision, backend=run.backend
        ).decode_weights
        sequences = mkd.Sequences(cache := mkd.new_cache(weights, 1))
        logits = np.asarray(
            jax.jit(mkd.decode_step)(weights, cache, *sequences.for_decode({sequences.new(): 7}))[1].logits
        )
        expected = mkd.forward(weights, [[7]])[:, 0]  # the emulator's backend is a built-in one only in here
    assert {"q+k+v", "expert_gate+expert_up"} <= weights.layers[0].held.keys()
    np.testing.assert_allclose(logits, expected, atol=0.03)


@runs(interpreted=[slow])
@pytest.mark.parametrize("format", [DividedNvfp4(), Nvfp4(), Mxfp4()], ids=repr)
def test_fp4_is_multiplied_with_no_rounding_of_its_weights(format, run):
    rng = np.random.default_rng(0)
    matrix, x = quantize(rng.normal(size=(64, 256)), format), rng.normal(size=(2, 256)).astype(np.float32)
    with run.kernels():
        backend = mkd.backends.get(run.backend)
        arranged = backend.arrange(matrix).replace(backend=backend, activations="bf16")
        jax.tree.map(np.testing.assert_array_equal, arranged.plain().arrays, matrix.arrays)
        product = np.asarray(mkd.backends.matmul(x, arranged))
    expected = x.astype(jax.numpy.bfloat16).astype(float) @ np.asarray(matrix.dequantize(), float).T
    np.testing.assert_allclose(product, expected, atol=1e-4)


def test_a_named_backend_refuses_a_shape_that_it_cannot_run():
    with pytest.raises(mkd.OptionError, match=r"interpret backend has no bf16 grouped prefill attention.*96"):
        mkd.Engine.random(TINY["grouped"] | {"head_dim": 96}, backend="interpret")


def test_auto_falls_back_for_that_operation_alone(monkeypatch):
    monkeypatch.setattr(mkd.backends, "resolve", lambda name, devices: mkd.backends.get("interpret"))
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    config = parse_config(TINY["grouped"] | {"head_dim": 96})
    setup = Setup.create(config, "decode", mkd.Precision("int4", kv="fp8"), None, "auto")
    with pytest.warns(mkd.MkdWarning, match=r"plain JAX.*fp8 grouped decode attention.*96"):
        assert setup.attention_backend(64).name == "xla"
    assert {str(matrix.backend) for _, matrix in abstract_weights(setup).matrices()} == {"interpret"}


@pytest.mark.parametrize("case", CASES, ids=str)
@runs(interpreted=[slowest], emulated=[slowest])
def test_sound_kernels_pass_the_self_check_with_room_to_spare(case, run):
    # The interpreter has time for the smallest sample alone.
    with run.kernels():
        for sample in case.samples()[: 1 if run is run_interpreted else None]:
            error = self_check.relative_error(sample, mkd.backends.get(run.backend))
            assert error < self_check.tolerance(sample) / 2


@gpu
def test_auto_passes_the_self_check_in_another_process_and_generates_on_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "cache_dir", lambda name: tmp_path)
    # The test above runs every sample, and many at once.
    all_samples = MatrixCase.samples
    monkeypatch.setattr(MatrixCase, "samples", lambda case: all_samples(case)[:1])
    with run_on_gpu.kernels():
        llm = engine("grouped", "auto")
    assert "(xla)" not in repr(llm) and list(tmp_path.glob("*.json"))
    assert llm.generate([1, 2, 3], max_tokens=3, ignore_eos=True).finish_reason == "length"


@slow
def test_a_simulated_format_is_stored_as_the_kernels_can_take_it():
    halved = mkd.formats.Simulated("halved", lambda values: values / 2, 8)
    precision = mkd.Precision(halved, kv=halved, activations="bf16")
    described = mkd.Engine.random(TINY["grouped"], decode=precision, backend="interpret").describe()["decode"]
    assert described["operations"]["attention"] == "halved simulated in bf16 KV (interpret)"
    assert described["operations"]["experts"] == "halved simulated in bf16 x bf16 activations (interpret)"
