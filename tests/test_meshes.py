"""Sharded engines on virtual CPU devices, against transformers and against one device."""

import json
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import mkd
from mkd.bench import shapes
from mkd.checkpoint.families import parse_config
from mkd.engine.lowering import StepsWithoutData
from mkd.memory import byte_counts
from mkd.phase.phase_setup import Setup
from tests.models import EXACT, TINY, edit_json, edit_tensors, expected, random_prompt, tiny

DEVICES = jax.devices("cpu")
slow, slowest = pytest.mark.slow, pytest.mark.slowest


def meshes(layout):
    return {
        "same": {"mesh": jax.sharding.Mesh(np.reshape(DEVICES, (2, 4)), ("x", "y"))},
        "disjoint": {"prefill_mesh": [0, 1], "mesh": DEVICES[4:]},
    }[layout]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "same"),  # two KV heads on eight devices
        pytest.param("glm_moe_dsa", "disjoint", marks=slow),
        pytest.param("kimi_k25", "same", marks=slow),
        pytest.param("llama", "disjoint", marks=slowest),
        pytest.param("olmoe", "disjoint", marks=slow),  # its Q and K norms span every device's heads
    ],
)
def test_sharded_logits_match_transformers(family, layout):
    llm, (tokens, logits) = tiny(family, **EXACT, **meshes(layout)), expected(family)
    scored = llm.score(tokens[:21], tokens[21:], logits=True)
    np.testing.assert_allclose(scored.logits, logits[20:-1], rtol=0, atol=1e-4)


def test_phases_whose_groups_are_cut_alike_on_a_mesh_each_keep_their_own_rounding():
    def down_matrices(prefill_group):
        phases = {"prefill": f"int4,rest=int4,group={prefill_group}", "decode": "int4,rest=int4,group=32"}
        model = mkd.Model.load(TINY / "llama", mesh=2, progress=False, **phases)
        return [one.layers[0]["down"] for one in (model.prefill_weights, model.decode_weights)]

    (coarse, fine), (_, wanted) = down_matrices(64), down_matrices(32)
    assert coarse.weight_format == fine.weight_format
    np.testing.assert_array_equal(fine.dequantize(), wanted.dequantize())
    assert (coarse.dequantize() != fine.dequantize()).any()


@slow
def test_a_quantised_checkpoint_restores_onto_a_mesh_with_each_device_holding_its_share(tmp_path):
    mkd.quantize(TINY / "granitemoe", tmp_path / "out")
    llm, prompt = tiny(tmp_path / "out", mesh=8), random_prompt(0, 12)
    sharded, whole = (
        engine.generate(prompt, max_tokens=12, ignore_eos=True) for engine in (llm, tiny(pages=12))
    )
    assert sharded.token_ids == whole.token_ids
    np.testing.assert_allclose(sharded.logprobs, whole.logprobs, atol=1e-3)

    def on_each_device(tree):
        return {
            sum(leaf.addressable_shards[i].data.nbytes for leaf in jax.tree.leaves(tree)) for i in range(8)
        }

    planned = mkd.plan(TINY / "granitemoe", gpus=8)
    assert on_each_device(llm.decode_weights) == {planned.weight_bytes_per_gpu}
    experts = llm.decode_weights.layers[0]["expert_up"].codes
    assert on_each_device(experts) == {experts.nbytes // 8}
    cache = llm._workers.decode.cache
    assert (
        on_each_device(cache.layers)
        == {cache.nbytes // 4}
        == {llm.stats().kv_tokens * planned.kv_bytes_per_token_per_gpu}
    )

    victim = llm.submit(prompt, max_tokens=12, ignore_eos=True)
    llm.step()
    mkd.faults.inject(llm, victim, "stale_page")
    assert llm.wait(victim).finish_reason == "aborted"


DENSE = {
    "model_type": "llama", "vocab_size": 50, "hidden_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 2, "max_position_embeddings": 64,
}  # fmt: skip


@slow
@pytest.mark.parametrize(
    ("width", "group"),
    [pytest.param(10944, 32, marks=slowest), pytest.param(1408, 128, marks=slowest), (576, 32)],
)
def test_a_width_that_splits_inside_a_scale_block_matches_one_device(width, group):
    fp8, int4 = (mkd.Precision(name, "f32", group=group, activations="f32") for name in ("fp8", "int4"))
    engines = [
        mkd.Engine.random(DENSE | {"intermediate_size": width}, prefill=fp8, decode=int4, mesh=n)
        for n in (1, 2)
    ]
    whole, sharded = (llm.score([1, 2, 3], [4, 5], logits=True).logits for llm in engines)
    np.testing.assert_allclose(sharded, whole, atol=1e-4)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(engines[1].decode_weights))
    assert held == byte_counts.weight_bytes(engines[1].decode_weights.setup.config, [int4], 2)


@slow
def test_experts_split_by_width_match_one_device_and_can_be_read_back():
    shape = shapes.TINY["grouped"] | {"intermediate_size": 256, "num_key_value_heads": 2}
    fp8, int4 = (mkd.Precision(name, "f32", activations="f32") for name in ("fp8", "int4"))
    engines = [mkd.Engine.random(shape, prefill=fp8, decode=int4, mesh=n) for n in (1, 2)]
    whole, sharded = (llm.score([1, 2, 3], [4, 5], logits=True).logits for llm in engines)
    np.testing.assert_allclose(sharded, whole, atol=1e-4)
    one, two = (llm.decode_weights.layers[0] for llm in engines)
    assert two["expert_down"].codes.addressable_shards[0].data.shape[0] == shape["num_local_experts"]
    for name in ("expert_up", "expert_down", "o"):
        np.testing.assert_array_equal(two[name].dequantize(), one[name].dequantize())


def widen_experts(tensors):
    """Eight copies of each hidden unit, with unlike sizes that add up to the same function."""
    sizes = 2.0 ** np.arange(8)
    for name, array in tensors.items():
        if "experts." in name and "_proj." in name:
            axis = int("down_proj" in name)
            factors = 1 / (8 * sizes) if axis else sizes if "up_proj" in name else np.ones(8)
            if name.endswith("weight_shape"):
                array[axis] *= 8
            else:
                is_codes = name.endswith("weight_packed")
                copies = [array if is_codes else (array * factor).astype(array.dtype) for factor in factors]
                tensors[name] = np.concatenate(copies, axis)


@slow
def test_published_int4_experts_split_by_width_match_transformers(model_copy, tmp_path):
    folder, (tokens, logits) = model_copy("kimi_k25"), expected("kimi_k25")
    edit_tensors(folder, widen_experts)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"moe_intermediate_size": 256})
    int4 = mkd.Precision("int4", kv="f32", rest="f32", activations="f32")
    mkd.quantize(folder, tmp_path / "stored", prefill=int4, decode=int4)
    for model in (folder, tmp_path / "stored"):
        llm = tiny(model, prefill=int4, decode=int4, mesh=2)
        codes = llm.decode_weights.layers[1]["expert_up"].codes
        assert codes.addressable_shards[0].data.shape[:2] == (len(codes), 128)
        scored = llm.score(tokens[:16], tokens[16:20], logits=True)
        np.testing.assert_allclose(scored.logits, logits[15:19], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "activations", "rounded"), [("xla", "bf16", 2), ("xla", "f32", 0), ("native", "bf16", 0)]
)
def test_all_reduces_are_rounded_only_where_activations_are(backend, activations, rounded):
    precision = mkd.Precision("bf16", activations=activations)
    setup = Setup.create(parse_config(shapes.TINY["grouped"]), "decode", precision, 2, backend)
    program = StepsWithoutData(setup, 64, pages=2).lower(1).as_text()
    results = re.findall(r"(?s)stablehlo.all_reduce.*?\}\) : \(tensor<1x64x(\w+)>", program)
    assert len(results) >= 3 and results.count("bf16") == rounded


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (10944, {"decode": mkd.Precision("int4", group=128)}, r"layers\.0\.down has 10944 columns"),
        (96, {"mesh": 2}, r"layers\.0\.down has 48 columns a device"),
        (64, {"mesh": 4}, "2 attention heads cannot be split over 4 devices"),
        (64, {"mesh": 9}, "from 1 to 8"),
    ],
)
def test_a_shape_that_cannot_be_held_is_named(width, options, message):
    with pytest.raises(mkd.OptionError, match=message):
        mkd.Engine.random(DENSE | {"intermediate_size": width}, **options)


HOST = """
import json, pathlib, sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tests.models import tiny
llm = tiny(pathlib.Path(sys.argv[3]), mesh=4, host_kv_memory="1MiB", prefill_kv_memory="6KiB")
outputs = [llm.generate(list(range(12)), max_tokens=8, ignore_eos=True, temperature=t) for t in (0, 1)]
for start in (1, 2):  # which push its page out of the pool
    llm.generate(list(range(start, start + 95)), max_tokens=1)
assert llm.generate(list(range(12)), max_tokens=8, ignore_eos=True) == outputs[0]
assert llm.stats().host_hit_tokens == 8
print(json.dumps([output.token_ids for output in outputs]))
"""


@slow
@pytest.mark.parametrize("is_quantised", [False, pytest.param(True, marks=slowest)])
def test_two_processes_agree_with_each_other_and_with_one_device(tmp_path, is_quantised):
    model = TINY / "granitemoe"
    if is_quantised:
        mkd.quantize(model, model := tmp_path / "out")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, str(rank), model], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        first, second = (json.loads(host.communicate(timeout=240)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second  # also the unseeded draw
    assert first[0] == tiny(pages=12).generate(list(range(12)), max_tokens=8, ignore_eos=True).token_ids
