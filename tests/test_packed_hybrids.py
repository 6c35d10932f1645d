"""Models with recurrent layers, quantised in the modules and under the names that their releases use.

`test_packed` checks each packing against its own library. Here a checkpoint is compared with a float32
copy of the values that it stands for.
"""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.checkpoint.source import convert
from mkd.model.inventory import inventory
from tests.models import EXACT, TINY, edit_json, random_prompt, same_output, tiny

E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16


def peaks(weight, rows, columns):
    """Of each block, and a function that gives each weight its block's value."""
    starts = [np.arange(0, side, size) for side, size in zip(weight.shape, (rows, columns), strict=True)]
    found = np.maximum.reduceat(np.maximum.reduceat(np.abs(weight), starts[0]), starts[1], axis=1)
    height, width = weight.shape
    return found, lambda blocks: np.float32(blocks).repeat(rows, 0).repeat(columns, 1)[:height, :width]


def paired(nibbles):
    nibbles = nibbles.astype(np.uint8)
    return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def fp8(suffix, rows, columns, dtype):
    def pack(weight):
        largest, spread = peaks(weight, rows, columns)
        scales = (largest / 440).astype(dtype)
        codes = (weight / spread(scales)).astype(E4M3)
        return {"weight": codes, f"weight_{suffix}": scales}, np.float32(codes) * spread(scales)

    return pack


def int4(library):
    def pack(weight):
        largest, spread = peaks(weight, 1, 32)
        scales = (largest / 7).astype(BF16 if library == "ct" else np.float16)
        steps = np.round(weight / spread(scales))
        zeros = np.full(scales.T.shape, 7 if library == "gptq" else 8)
        stored = {"scales": scales.T, "qzeros": paired(zeros).view(np.int32)}
        if library == "awq":
            shuffled = steps.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(steps.T.shape)
            stored["qweight"] = paired(shuffled + 8).view(np.int32)
        elif library == "gptq":
            stored["qweight"] = paired(steps + 8).view(np.int32).T
            stored["g_idx"] = np.arange(weight.shape[1], dtype=np.int32) // 32
        else:
            stored = {"weight_packed": paired(steps + 8).view(np.int32), "weight_scale": scales}
            stored["weight_shape"] = np.int64(weight.shape)
        return stored, steps * spread(scales)

    return pack


def nvfp4(library):
    def pack(weight):
        largest, spread = peaks(weight, 1, 16)
        gain = np.float32(2.0 ** np.ceil(np.log2(largest.max() / 6 / 448)))
        scales = (largest / 6 / gain).astype(E4M3)
        codes = (weight / spread(scales) / gain).astype(E2M1)
        packed, one = paired(codes.view(np.uint8)), np.ones((), np.float32)
        if library == "ct":
            stored = {
                "weight_packed": packed,
                "weight_global_scale": one[None] / gain,
                "input_global_scale": one,
            }
        else:
            stored = {"weight": packed, "weight_scale_2": one * gain, "input_scale": one}
        return stored | {"weight_scale": scales}, np.float32(codes) * spread(scales) * gain

    return pack


def compressed(format, ignore, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ignore}


def in_layers(prefix, layers, *modules):
    return [f"{prefix}layers.{layer}.{module}" for layer in layers for module in modules]


class Release(NamedTuple):
    family: str
    packers: dict[str, Callable]  # by a pattern that is searched for in a matrix's module
    settings: dict
    held: dict[str, str]  # some of decode's formats, by the tensor's name


BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN = "model.language_model."
QWEN_WIDE = in_layers(QWEN, (0, 1), "linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
QWEN_ATTENTION = [
    *in_layers(QWEN, (0, 1), *(f"linear_attn.{one}" for one in ("in_proj_qkv", "in_proj_z", "out_proj"))),
    *in_layers(QWEN, (2,), *(f"self_attn.{one}_proj" for one in "qkvo")),
]
QWEN_EXPERTS = in_layers(
    QWEN, range(3), "mlp.experts", *(f"mlp.shared_expert.{one}_proj" for one in ("gate", "up", "down"))
)
FLASH = json.loads((TINY / "glm5_next/config.json").read_text())["text_config"]
FLASH_RECURRENT = [layer for layer, kind in enumerate(FLASH["layer_types"]) if kind == "linear_attention"]
FLASH_LATENT = [layer for layer, kind in enumerate(FLASH["layer_types"]) if kind != "linear_attention"]
# Its release lists modules with no "language_model", although its tensors have that.
FLASH_WIDE = [
    *in_layers("model.", FLASH_RECURRENT, *(f"self_attn.{one}_proj" for one in "qkvo")),
    *in_layers(
        "model.", FLASH_LATENT, "self_attn.kv_b_proj", "self_attn.indexer.wk", "self_attn.indexer.wq_b"
    ),
]
FLASH_QUANTISED = (
    rf"mlp.*_proj$|layers\.({'|'.join(map(str, FLASH_LATENT))})\.self_attn\.(q_[ab]|kv_a|o)_proj"
)

RELEASES = {
    "qwen-fp8": Release(
        "qwen3_5_moe",
        {r"_proj$|in_proj_(qkv|z)": fp8("scale_inv", 128, 128, BF16)},
        BLOCK_FP8 | {"modules_to_not_convert": ["lm_head", *QWEN_WIDE]},
        {"delta_k": "fp8", "shared_up": "fp8", "expert_up": "int4", "head": "bf16"},
    ),
    "qwen-gptq": Release(
        "qwen3_5_moe",
        {r"\.experts\.": int4("gptq")},
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "modules_to_not_convert": []}
        | {"dynamic": {key: {} for key in ("lm_head", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*")}},
        {"delta_k": "bf16", "shared_up": "bf16", "expert_up": "int4"},
    ),
    "qwen-awq": Release(
        "qwen3_5_moe",
        {r"layers\.[12]\.mlp\.experts\.": int4("awq")},
        {"quant_method": "awq", "bits": 4, "group_size": 32}
        | {
            "modules_to_not_convert": [
                "linear_attn",
                "self_attn",
                "shared_expert",
                "mlp.gate",
                "model.layers.0.",
            ]
        },
        {"delta_k": "bf16", "expert_up": "uint4"},
    ),
    "qwen-modelopt-mixed": Release(
        "qwen3_5_moe",
        {
            r"mlp.*_proj$|lm_head": nvfp4("modelopt"),
            r"_proj$|in_proj_(qkv|z)": fp8("scale", 999, 999, np.float32),
        },
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "ignore": ["mtp*"],
            "quantized_layers": {module: {"quant_algo": "FP8"} for module in QWEN_ATTENTION}
            | {
                module: {"quant_algo": "W4A16_NVFP4", "group_size": 16}
                for module in ("lm_head", *QWEN_EXPERTS)
            },
        },
        {"delta_k": "fp8", "expert_up": "nvfp4", "head": "nvfp4"},
    ),
    "qwen-dense-nvfp4": Release(
        "qwen3_5",
        {"_proj": nvfp4("ct")},
        compressed("nvfp4-pack-quantized", ["lm_head"], type="float", num_bits=4, group_size=16),
        {"delta_k": "nvfp4", "up": "nvfp4"},
    ),
    "qwen-dense-gptq": Release(
        "qwen3_5",
        {"_proj": int4("gptq")},
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True},
        {"delta_k": "int4", "up": "int4"},
    ),
    "kimi-linear-fp8": Release(
        "kimi_linear",
        {"_proj|experts": fp8("scale", 1, 999, BF16)},
        compressed("float-quantized", ["lm_head"], type="float", num_bits=8, strategy="channel"),
        {"delta_k": "fp8", "kv_down": "fp8", "expert_up": "fp8"},
    ),
    "kimi-linear-int4": Release(
        "kimi_linear",
        {r"\.experts\.": int4("ct")},
        compressed(
            "pack-quantized", ["lm_head", "re:.*self_attn.*", "re:.*_proj$"], num_bits=4, group_size=32
        ),
        {"delta_k": "bf16", "expert_up": "int4"},
    ),
    "flash-fp8": Release(
        "glm5_next",
        {FLASH_QUANTISED: fp8("scale_inv", 128, 128, np.float32)},
        BLOCK_FP8 | {"fmt": "e4m3", "modules_to_not_convert": FLASH_WIDE},
        {"delta_k": "bf16", "delta_o": "bf16", "o": "fp8", "index_k": "bf16", "expert_up": "int4"},
    ),
    "flash-nvfp4": Release(
        "glm5_next",
        {r"\.experts\.|mlp\.\w+_proj": nvfp4("modelopt")},
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "kv_cache_scheme": {"type": "float", "num_bits": 8},
        }
        | {
            "ignore": [
                "lm_head",
                *in_layers(QWEN, range(len(FLASH["layer_types"])), "self_attn*", "mlp.shared_experts*"),
            ]
        },
        {"delta_k": "bf16", "shared_up": "bf16", "up": "nvfp4", "expert_up": "nvfp4"},
    ),
}


def with_heads_that_fill_blocks(config, tensors):
    """As in a real Qwen3.5, the queries, keys and values in `in_proj_qkv` are whole blocks of 128 rows."""
    config.get("text_config", config).update(linear_key_head_dim=32, linear_value_head_dim=16)
    rng, axes = (
        np.random.default_rng(0),
        {"in_proj_qkv": 0, "conv1d": 0, "in_proj_z": 0, "norm": 0, "out_proj": 1},
    )
    for name, tensor in tensors.items():
        if (found := re.search(r"linear_attn\.(\w+)\.weight", name)) and found[1] in axes:
            others = rng.permuted(np.float32(tensor)).astype(BF16)
            tensors[name] = np.concatenate([tensor, others], axes[found[1]])


def write(release, parent):
    """The checkpoint, and one with its values in float32."""
    config = json.loads((TINY / release.family / "config.json").read_text())
    plain = safetensors.numpy.load_file(TINY / release.family / "model.safetensors")
    if release.family.startswith("qwen"):
        with_heads_that_fill_blocks(config, plain)
    stored = dict(plain)
    for name, weight in list(plain.items()):
        module = name.removesuffix(".weight")
        pack = next((pack for pattern, pack in release.packers.items() if re.search(pattern, module)), None)
        if pack and weight.ndim == 2 and weight.shape[1] >= 16:
            tensors, plain[name] = pack(np.float32(stored.pop(name)))
            stored |= {f"{module}.{part}": np.array(tensor, order="C") for part, tensor in tensors.items()}
    for folder, tensors in {"packed": stored, "plain": plain}.items():
        shutil.copytree(TINY / release.family, parent / folder)
        edit_json(parent / folder / "config.json", **config)
        safetensors.numpy.save_file(tensors, parent / folder / "model.safetensors")
    edit_json(parent / "packed/config.json", quantization_config=release.settings)
    return parent / "packed", parent / "plain"


def exactly(folder):
    """By default, latent attention's absorbed matrices are dequantised and rounded to the model's dtype."""
    checkpoint = open_checkpoint(Location(folder))
    stored = checkpoint.as_stored()[0]
    absorbed = {tensor.path: "f32" for tensor in inventory(checkpoint.config) if tensor.role == "absorbed"}
    return dataclasses.replace(
        stored, kv="f32", activations="f32", overrides={**stored.overrides, **absorbed}
    )


def values(folder):
    """By path, in the formats in which they are stored."""
    checkpoint = open_checkpoint(Location(folder))
    source, precision = checkpoint.open_source(), exactly(folder)
    for tensor in inventory(checkpoint.config):
        format = tensor.format(checkpoint.config, precision)
        matrix = convert(tensor, source.read(tensor, [format])[0], format)
        yield tensor.path, np.asarray(matrix.dequantize())


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_a_plan_keeps_the_published_formats_with_or_without_the_files(release, tmp_path):
    packed, _ = write(release, tmp_path)
    checkpoint = open_checkpoint(Location(packed))
    checkpoint.open_source()  # which accounts for every tensor
    config, decode = checkpoint.config, checkpoint.default_precisions[1]
    held = {tensor.name: tensor.format(config, decode).name for tensor in inventory(config)}
    assert release.held.items() <= held.items()
    assert mkd.plan(packed / "config.json").precision == mkd.plan(packed).precision == decode


def test_kimi_k3_holds_its_experts_alone_in_mxfp4_with_or_without_the_files():
    for model in (TINY / "kimi_k3", TINY / "kimi_k3/config.json"):
        assert mkd.plan(model).precision == mkd.Precision("mxfp4", kv="fp8", rest="bf16")


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_no_weight_is_rounded_again(release, tmp_path):
    found, wanted = (dict(values(folder)) for folder in write(release, tmp_path))
    for path, matrix in wanted.items():
        np.testing.assert_array_equal(found[path], matrix, err_msg=path)


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("name", "mesh"), [*((name, 1) for name in RELEASES), ("qwen-fp8", 2), ("qwen-modelopt-mixed", 2)]
)
def test_logits_are_those_of_the_values(name, mesh, tmp_path):
    packed, plain = write(RELEASES[name], tmp_path)
    exact, tokens = exactly(packed), random_prompt(0, 24)
    llm = tiny(packed, prefill=exact, decode=exact, mesh=mesh)
    found = llm.score(tokens[:18], tokens[18:], logits=True).logits
    wanted = mkd.forward(mkd.Model.load(plain, **EXACT).decode_weights, [tokens])[0, 17:-1]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.slowest
@pytest.mark.parametrize("name", ["qwen-modelopt-mixed", "flash-fp8", "kimi_k3"])
def test_the_defaults_run_and_come_back_from_mkd_quantize(name, tmp_path):
    folder = write(RELEASES[name], tmp_path)[0] if name in RELEASES else TINY / name
    stored = mkd.quantize(folder, tmp_path / "stored").path
    first, second = (tiny(one).generate(random_prompt(0, 20), max_tokens=4) for one in (folder, stored))
    assert same_output(first, second)
