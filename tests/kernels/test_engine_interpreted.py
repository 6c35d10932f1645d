"""The engine on the Hopper kernels, against plain JAX: in the interpreter, and on a GPU if there is one."""

import contextlib
import dataclasses

import numpy as np
import pytest

from tests.kernels.harness import has_hopper_gpu, jax, no_races

# isort: split
import mkd
from mkd import backends
from mkd.backends import probes
from mkd.backends.hopper import Hopper
from mkd.backends.probes import AttentionCase, MatrixCase
from mkd.bench.shapes import TINY
from mkd.checkpoint import random_checkpoint
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.options import Options
from mkd.phase.phase_setup import Setup

slow, slowest, gpu = pytest.mark.slow, pytest.mark.slowest, pytest.mark.gpu

# Neither is a power of two, and they differ, so a scale that is dropped or swapped shows.
KV_SCALES = {"0.keys": 0.3, "0.values": 0.05, "0.latents": 0.3, "0.index_keys": 0.05}
CASES = [
    MatrixCase(format, activations, (4, 256, 256)[not is_experts :], block, is_experts)
    for format, activations, block in [
        ("int4", "bf16", (1, 32)),
        ("fp8", "bf16", (128, 128)),
        ("fp8", "fp8", (128, 128)),
        ("bf16", "bf16", (1, 1)),
    ]
    for is_experts in (False, True)
] + [
    AttentionCase(format, 2, 1, 128, value_width, 64, queries, is_selected)
    for format in ("fp8", "bf16")
    for value_width, queries, is_selected in [
        (None, 1, False),
        (None, 16, False),
        (64, 1, False),
        (64, 16, False),
        (64, 1, True),
    ]
]
SMALL_CASE = AttentionCase("fp8", 2, 1, 64, None, 64, 1, False)


@pytest.fixture(autouse=True)
def _nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("MKD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "_notices_given", set())
    monkeypatch.setattr("mkd.worker.compiled.keep_compilations_on_disk", lambda: None)
    probes.self_check.cache_clear()
    yield
    probes.self_check.cache_clear()


def running_on(backend):
    if backend == "pallas" and not has_hopper_gpu():
        pytest.skip("needs a Hopper GPU")
    return no_races() if backend == "interpret" else contextlib.nullcontext()


def engine(kind, backend):
    checkpoint = random_checkpoint(TINY[kind], 0)
    source = checkpoint.open_source()
    source.kv_scales = KV_SCALES
    options = {
        "prefill": mkd.Precision("fp8", kv="bf16", activations="bf16"),
        "decode": mkd.Precision("int4", kv="fp8", activations="bf16"),
        "backend": backend,
        "max_batch": 1,
        "progress": False,
    }
    return mkd.Engine(dataclasses.replace(checkpoint, open_source=lambda: source), Options.parse(options))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("grouped", "interpret"),
        pytest.param("latent", "interpret", marks=slow),
        pytest.param("sparse", "interpret", marks=slowest),
        *(pytest.param(kind, "pallas", marks=gpu) for kind in TINY),
    ],
)
def test_generation_agrees_with_plain_jax(kind, backend):
    # The second decode step opens a page, and there the sparse model must leave one token out.
    prompt = np.random.default_rng(0).integers(100, size=63).tolist()
    with running_on(backend):
        llm = engine(kind, backend)
        generated = llm.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
    expected = engine(kind, "xla").score(prompt, generated.token_ids, logits=True)
    assert generated.token_ids == expected.logits.argmax(1).tolist()
    np.testing.assert_allclose(generated.logprobs, expected.logprobs, atol=0.02)
    assert dict(llm.decode_weights.kv_scales) == KV_SCALES
    for phase in ("prefill", "decode"):
        assert all(f"({backend})" in how for how in llm.describe()[phase]["operations"].values())


def test_a_named_backend_refuses_a_shape_that_it_cannot_run():
    with pytest.raises(mkd.OptionError, match=r"interpret backend has no bf16 grouped prefill attention.*96"):
        mkd.Engine.random(TINY["grouped"] | {"head_dim": 96}, backend="interpret")


def test_auto_falls_back_for_that_operation_alone(monkeypatch):
    monkeypatch.setattr(backends, "resolve", lambda name, devices: "interpret")
    monkeypatch.setattr(probes, "_compare", lambda *arguments: None)
    config = parse_config(TINY["grouped"] | {"head_dim": 96})
    setup = Setup.create(config, "decode", mkd.Precision("int4", kv="fp8"), None, "auto")
    with pytest.warns(mkd.MkdWarning, match=r"plain JAX.*fp8 grouped decode attention.*96"):
        assert setup.attention_backend(64) == "xla"
    assert {matrix.backend for _, matrix in abstract_weights(setup).matrices()} == {"interpret"}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "backend", [pytest.param("interpret", marks=slowest), pytest.param("pallas", marks=gpu)]
)
def test_sound_kernels_pass_the_self_check_with_room_to_spare(case, backend):
    # Dense bfloat16 matrices go to XLA, so there is no kernel to watch for races.
    is_plain = str(case) == "bf16 x bf16 matmul" and backend == "interpret"
    with contextlib.nullcontext() if is_plain else running_on(backend):
        error = probes.relative_error(case, backend, jax.devices()[0])
    assert error < probes.tolerance(case) / 2


def test_a_verdict_is_remembered_by_the_next_process(monkeypatch):
    with no_races():
        assert probes.self_check(SMALL_CASE, "interpret", jax.devices()[0]) is None
    probes.self_check.cache_clear()
    monkeypatch.setattr(Hopper, "attend", None)
    assert probes.self_check(SMALL_CASE, "interpret", jax.devices()[0]) is None


def _drops_a_token(self, q, keys, values, rows, scale):
    return backends.xla.attend(q, keys, values, rows.replace(starts=rows.starts - 1), scale)


def _gives_nan(self, q, *arguments):
    return q * np.nan


def _cannot_launch(self, q, *arguments):
    if not isinstance(q, jax.core.Tracer):
        raise RuntimeError("misaligned address")
    return q


@pytest.mark.parametrize(
    ("kernel", "reason"), [(_drops_a_token, "differed"), (_gives_nan, "nan"), (_cannot_launch, "misaligned")]
)
def test_a_wrong_kernel_is_caught_replaced_and_remembered(kernel, reason, monkeypatch):
    monkeypatch.setattr(backends, "resolve", lambda name, devices: "interpret")
    setup = Setup.create(parse_config(TINY["grouped"]), "decode", mkd.Precision("int4", "fp8"), None, "auto")
    with monkeypatch.context() as planted, pytest.warns(mkd.MkdWarning, match=reason):
        planted.setattr(Hopper, "attend", kernel)
        assert setup.attention_backend(64) == "xla"
    probes.self_check.cache_clear()
    with pytest.warns(mkd.MkdWarning, match=f"{reason}.*delete .* to try again"):
        assert setup.attention_backend(64) == "xla"
