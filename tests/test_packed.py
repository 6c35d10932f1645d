"""Other libraries' quantised checkpoints, against what those libraries say that they hold."""

import dataclasses
import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import mkd
from mkd.bench.shapes import KIMI_K2_6
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.families import FAMILIES
from mkd.checkpoint.files import Location
from mkd.checkpoint.tensor_files import index_tensors
from mkd.evaluate.recipes import parse_recipes
from mkd.formats.codes import unpack_nibbles
from mkd.model.inventory import inventory
from tests.models import REFERENCE, TINY, digest, edit_json, edit_tensors, tiny

PACKED = REFERENCE / "packed"
KINDS = sorted(path.name for path in PACKED.iterdir())
EVERYDAY = ("gptq-ordered", "ct-mixed")
Q_PROJ = "model.layers.0.self_attn.q_proj"


def stored_matrices(folder):
    checkpoint = open_checkpoint(Location(folder))
    source, precision = checkpoint.open_source(), checkpoint.default_precisions[1]
    for tensor in inventory(checkpoint.config):
        if tensor.is_quantised and tensor.layer is not None:
            format = tensor.format(checkpoint.config, precision)
            (matrix,) = source.read(tensor, [format])
            assert matrix.weight_format == format, "it would be rounded again"
            yield tensor, matrix


def exactly(folder):
    decode = open_checkpoint(Location(folder)).default_precisions[1]
    return dict.fromkeys(("prefill", "decode"), dataclasses.replace(decode, kv="f32", activations="f32"))


def logit_error(llm, kind):
    with np.load(PACKED / kind / "expected.npz") as saved:
        tokens, logits = saved["tokens"].tolist(), saved["logits"]
    return np.abs(llm.score(tokens[:6], tokens[6:], logits=True).logits - logits[5:-1]).max()


@pytest.fixture
def packed_copy(tmp_path):
    return lambda kind: shutil.copytree(PACKED / kind, tmp_path / kind)


def reconfigure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", quantization_config=config["quantization_config"] | changes)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_is_the_librarys_own_to_the_bit(kind):
    found = {}
    for tensor, matrix in stored_matrices(PACKED / kind):
        name, values = FAMILIES["qwen3_moe"].naming.as_linear(tensor), np.asarray(matrix.dequantize())
        found |= {
            name.format(n): digest(one) for n, one in enumerate(values if tensor.is_expert else [values])
        }
    assert found == json.loads((PACKED / kind / "digests.json").read_text())


@pytest.mark.parametrize(
    ("kind", "zeros"),
    [
        *((kind, (0, 15)) for kind in ("awq", "ct-int4-zeros", "gptqmodel-v1", "gptqmodel-v2-ordered")),
        ("gptq-ordered", (1, 16)),
        *((kind, None) for kind in ("ct-int4", "gptq-symmetric", "ct-nvfp4", "modelopt-nvfp4", "ct-mxfp4")),
    ],
)
def test_the_fixtures_have_every_code_and_the_extreme_zero_points(kind, zeros):
    _, matrix = next(stored_matrices(PACKED / kind))
    assert len(np.unique(unpack_nibbles(matrix.codes))) == 16
    assert not zeros or (matrix.arrays["zeros"].min(), matrix.arrays["zeros"].max()) == zeros


@pytest.mark.parametrize(
    "kind", [k if k in EVERYDAY else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_logits_match_transformers_with_the_codes_kept(kind):
    assert logit_error(tiny(PACKED / kind, **exactly(PACKED / kind)), kind) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["awq", "gptq-ordered", "ct-int8-packed"])
def test_float16_scales_serve_the_integer_kernels(kind):
    """Rounding activations to INT8 costs about 0.02 here, and a misread scale about 1."""
    llm = tiny(PACKED / kind, backend="native")
    matrix = llm.decode_weights.layers[0]["expert_up"]
    assert matrix.scales.dtype == np.float16 and matrix.activations.startswith("int8")
    assert logit_error(llm, kind) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ct-fp8-channel", "awq", "ct-mxfp4"])
def test_a_mesh_gives_the_same_logits(kind):
    assert logit_error(tiny(PACKED / kind, mesh=2, **exactly(PACKED / kind)), kind) < 1e-4


@pytest.mark.slow
def test_activation_order_passes_through_forward_and_is_refused_on_a_mesh():
    folder = PACKED / "gptq-ordered"
    with np.load(folder / "expected.npz") as saved:
        logits = mkd.forward(mkd.Model.load(folder, **exactly(folder)).decode_weights, saved["tokens"][None])
        np.testing.assert_allclose(logits[0], saved["logits"], atol=1e-4)
    with pytest.raises(mkd.OptionError, match=r"layers\.0\.o is stored in activation order"):
        tiny(folder, mesh=2)


def test_mkd_rounds_to_mxfp4_as_compressed_tensors_does():
    """Every fixture was made from one model, of which this one left a matrix unquantised."""
    name = "model.layers.0.self_attn.v_proj.weight"
    source = index_tensors([PACKED / "ct-mixed/model.safetensors"])[name].read()
    theirs = index_tensors([PACKED / "ct-mxfp4/model.safetensors"])
    ours = mkd.formats.quantize(source, "mxfp4")
    np.testing.assert_array_equal(ours.scales, theirs[f"{name}_scale"].read())
    assert digest(ours.dequantize()) == json.loads((PACKED / "ct-mxfp4/digests.json").read_text())[name]


def test_a_mixed_checkpoint_keeps_each_tensor_as_published():
    model = mkd.Model.load(PACKED / "ct-mixed", backend="xla")
    for weights in (model.prefill_weights, model.decode_weights):
        held = {tensor.name: (m.format, m.block) for tensor, m in weights.matrices() if tensor.is_quantised}
        assert held == {
            **dict.fromkeys(["head", "v"], ("bf16", (1, 1))),
            **dict.fromkeys("qko", ("fp8", (1, 128))),
            "expert_gate": ("int4", (1, 32)),
            "expert_up": ("f32", (1, 1)),  # one of the two was left wide
            "expert_down": ("uint4", (1, 32)),
        }


@pytest.mark.parametrize(
    ("kind", "asked"), [("ct-fp8-channel", "fp8"), ("gptq-ordered", "uint4"), ("ct-nvfp4", "nvfp4")]
)
def test_asking_for_the_stored_format_by_name_keeps_its_codes(kind, asked):
    model = mkd.Model.load(PACKED / kind, backend="xla", prefill=asked, decode=asked)
    digests = json.loads((PACKED / kind / "digests.json").read_text())
    values = model.decode_weights.layers[0]["expert_gate"].dequantize()
    assert digest(values[0]) == digests["model.layers.0.mlp.experts.0.gate_proj.weight"]


@pytest.mark.parametrize(
    "kind", ["ct-int4", "awq", "gptq-symmetric", "modelopt-nvfp4", "ct-mxfp4", "ct-mixed"]
)
def test_a_plan_is_of_what_would_be_loaded(kind):
    weights, plan = mkd.Model.load(PACKED / kind, backend="xla").decode_weights, mkd.plan(PACKED / kind)
    assert plan.precision == weights.setup.precision and weights.outer["head"].format == "bf16"
    assert plan.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    if "modelopt" not in kind:
        assert mkd.plan(PACKED / kind / "config.json").precision == plan.precision
    assert mkd.plan(PACKED / kind, weights="int4").precision == mkd.Precision("int4", kv="fp8")


def test_a_plan_says_what_cannot_be_loaded():
    with pytest.warns(mkd.MkdWarning, match="cannot load this checkpoint.*mxfp4"):
        plan = mkd.plan(KIMI_K2_6 | {"quantization_config": {"quant_method": "mxfp4"}}, gpus=8)
    assert "cannot load" in plan.assumptions[0]


@pytest.mark.parametrize(
    ("ignore", "attention"), [(["re:.*self_attn.*"], "bf16"), (["self_attn", "re:o_proj"], "int4")]
)
def test_an_ignore_list_counts_only_where_the_files_are_not_at_hand(model_copy, ignore, attention):
    config = json.loads((TINY / "kimi_k25/config.json").read_text())
    config["text_config"]["quantization_config"]["ignore"] = ignore
    assert mkd.plan(config).precision.rest == attention
    edit_json((folder := model_copy("kimi_k25")) / "config.json", **config)
    assert mkd.plan(folder).precision == mkd.Precision("int4", "fp8", "bf16")


def test_a_folder_is_scored_as_it_is_stored(model_copy):
    edit_tensors(folder := model_copy(), lambda t: t.update({n: a.astype(np.float32) for n, a in t.items()}))
    recipes = parse_recipes(TINY / "granitemoe", [TINY / "granitemoe", folder], {}).values()
    assert [(one.prefill, one.decode) for one in recipes] == [
        (mkd.Precision(f),) * 2 for f in ("bf16", "f32")
    ]
    assert open_checkpoint(Location(folder)).lossless_format == "f32"  # though its config says bfloat16


def ct(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptq-symmetric", {"bits": 3}, "3-bit gptq quantisation is not supported"),
        ("gptq-symmetric", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "8-bit gptq"),
        ("gptq-symmetric", {"checkpoint_format": "marlin"}, r"gptq \(marlin\)"),
        ("gptq-symmetric", {"checkpoint_format": "gptq_v2"}, "zero points other than 8"),
        ("gptq-symmetric", {"group_size": 16}, "groups of 16"),
        ("gptq-symmetric", {"group_size": 32}, "qzeros has shape"),
        ("gptq-ordered", {"desc_act": False}, "g_idx of .* is not what"),
        ("awq", {"version": "gemv"}, r"awq \(gemv\)"),
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes quantisation"),
        ("ct-int4", ct("mxfp8-quantized", type="float", num_bits=8), "mxfp8-quantized"),
        ("ct-mxfp4", ct("mxfp4-pack-quantized", type="float", num_bits=4, group_size=16), "group_size"),
        ("ct-int4", ct("int-quantized", symmetric=False), "asymmetric 8-bit int"),
        ("ct-int4", ct("dense", num_bits=4), r"\(dense, 4-bit int\)"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-int4", {"ignore": "lm_head"}, "ignore must be a list"),
        ("ct-int4-zeros", ct("pack-quantized", num_bits=4, group_size=32), "weight_zero_point has no place"),
        ("ct-int4-ordered", ct("pack-quantized", num_bits=4, group_size=32), "weight_g_idx has no place"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(packed_copy, kind, changes, message):
    with pytest.raises(mkd.CheckpointError, match=message):
        list(stored_matrices(reconfigure(packed_copy(kind), **changes)))


@pytest.mark.parametrize(
    ("shape", "suffix", "settings"),
    [
        ((), "_scale", {"activation_scheme": "static", "ignored_layers": ["lm_head"]}),
        ((1,), "_scale", {"activation_scheme": "dynamic", "kv_cache_scheme": "static"}),
        ((1, 1), "_scale_inv", {"weight_block_size": None, "modules_to_not_convert": None}),
    ],
)
def test_fp8_with_one_scale_for_each_matrix(packed_copy, shape, suffix, settings):
    folder = packed_copy("ct-fp8-tensor")
    tensors = {"model.layers.0.self_attn.kv_scale": np.array(0.5, np.float32)}
    for name, entry in index_tensors([folder / "model.safetensors"]).items():
        array = entry.read().view(ml_dtypes.float8_e4m3fn) if entry.dtype == "F8_E4M3" else entry.read()
        if name.endswith("weight_scale"):
            name, array = name.replace("_scale", suffix), array.reshape(shape)
        tensors[name] = array.copy()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"} | settings)
    for (_, found), (_, wanted) in zip(
        *map(stored_matrices, (folder, PACKED / "ct-fp8-tensor")), strict=True
    ):
        np.testing.assert_array_equal(found.dequantize(), wanted.dequantize())
    checkpoint = open_checkpoint(Location(folder))
    assert checkpoint.open_source().kv_scales["0.values"] == 0.5
    assert checkpoint.as_stored()[1].kv == ("fp8" if "kv_cache_scheme" in settings else "bf16")


@pytest.mark.parametrize("key", ["ignored_layers", "modules_to_not_convert"])
def test_fp8s_skipped_modules_are_planned_wide_from_the_config_alone(key):
    config = json.loads((PACKED / "ct-fp8-tensor/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", key: [Q_PROJ]}
    precision = mkd.plan(config).precision
    assert (precision.weights, precision.overrides["layers.*.q"]) == ("fp8", "bf16")
