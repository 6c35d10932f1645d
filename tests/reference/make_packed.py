"""Quantise a model with each format's own library, and record what that library says the weights then are.

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0  # and then what they import
    python tests/reference/make_packed.py                          # the tiny fixtures in packed/
    python tests/reference/make_packed.py MODEL TEXT OUT KIND...   # a real model, scored on that text

mkd is not imported. Beside each checkpoint go the SHA-256 of every dequantised float32 matrix, and the logits
of transformers with those matrices.
"""

import functools
import hashlib
import importlib.util
import json
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

TINY = {
    "vocab_size": 32, "hidden_size": 160, "intermediate_size": 32, "moe_intermediate_size": 32,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    "num_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 128, "tie_word_embeddings": False,
}  # fmt: skip
REAL_TOKENS = 512


def extremes(weight, rows, columns):
    """The least and greatest of each block."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def scheme_of(preset, format, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= changes
    return QuantizationScheme(**scheme | {"format": format})


def compressed(scheme, weight, dtype=torch.bfloat16):
    args, (rows, columns) = scheme.weights, weight.shape
    block = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    low, high = extremes(weight.to(dtype), *block.get(args.strategy, (1, args.group_size)))
    whole = (
        generate_gparam(low.min().float(), high.max().float()) if args.strategy == "tensor_group" else None
    )
    scales, zeros = calculate_qparams(low, high, args, whole)
    if args.strategy == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    state = {"weight": weight.to(dtype), "weight_scale": scales, "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state | ({} if whole is None else {"weight_global_scale": whole}), scheme)
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        stored["input_scale" if whole is None else "input_global_scale"] = torch.ones(1)
    if scheme.format == MXFP4:  # its bfloat16 holds every value
        return stored, compressor.decompress(stored, scheme)["weight"]
    scales = stored["weight_scale"].float()
    if whole is None:
        return stored, compressor.decompress(stored | {"weight_scale": scales}, scheme)["weight"]
    codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
    return stored, dequantize(codes, scales, args=args, global_scale=whole, dtype=torch.float32)


def compressed_kind(schemes, dtype=torch.bfloat16, wide=()):
    """`schemes` is by target, the first that matches first."""

    def pack(module, weight):
        if any(module.endswith(name) for name in wide):
            return {"weight": weight}, weight
        scheme = next(
            one for target, one in schemes.items() if target == "Linear" or re.match(target[3:], module)
        )
        return compressed(scheme, weight, dtype)

    groups = [json.loads(one.model_dump_json()) | {"targets": [target]} for target, one in schemes.items()]
    return pack, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ["lm_head", r"re:.*mlp\.gate$", *(f"re:.*{name}$" for name in wide)],
        "sparsity_config": {"format": "dense", "global_sparsity": 0.1},
    }


def grid(weight, group, is_symmetric, is_ordered, is_auto_gptq=False):
    """Plain rounding: each column's group, scales and zero points [N, groups], and the rounded weight."""
    order = torch.randperm(weight.shape[1]) if is_ordered else torch.arange(weight.shape[1])
    groups = (torch.argsort(order) // group).int()
    low, high = extremes(weight.float()[:, order], 1, group)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if is_symmetric else high - low) / 15).half().float()
    zeros = torch.full_like(low, 8) if is_symmetric else (-low / scales).round()
    if is_auto_gptq:  # it cannot write a zero point of 0, and reads those up to 16
        zeros += (zeros == 0) | (zeros == 15)
    steps = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15) - zeros[:, groups]
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = steps * scales[:, groups]
    return groups, scales, zeros, linear


def ordered_compressed(module, weight):
    """compressed-tensors no longer writes activation order, so it only packs the words."""
    groups, scales, _, linear = grid(weight, 32, True, True)
    codes = (linear.weight / scales[:, groups]).round().to(torch.int8)
    stored = {"packed": pack_to_int32(codes, 4), "scale": scales.half(), "g_idx": groups}
    return {f"weight_{name}": one for name, one in stored.items()} | {
        "weight_shape": torch.tensor(codes.shape)
    }, linear.weight


@functools.cache
def auto_gptq_layer():
    """From its file, since the package as a whole needs an older transformers."""
    root = Path(importlib.util.find_spec("auto_gptq").origin).parent
    spec = importlib.util.spec_from_file_location("qlinear", root / "nn_modules/qlinear/qlinear_cuda.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.QuantLinear


def auto_gptq(group, is_symmetric, is_ordered):
    def pack(module, weight):
        rows, columns = weight.shape
        groups, scales, zeros, linear = grid(
            weight, group if group > 0 else columns, is_symmetric, is_ordered, True
        )
        layer = auto_gptq_layer()(4, group, columns, rows, bias=True)
        layer.pack(linear, scales, zeros, groups)
        return layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(columns)).T

    return pack, {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group,
        "sym": is_symmetric,
        "desc_act": is_ordered,
    }


def gptqmodel(version, is_ordered):
    def pack(module, weight):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        groups, scales, zeros, linear = grid(weight, 32, False, is_ordered)
        layer = TorchLinear(4, 32, False, is_ordered, *weight.shape[::-1])
        layer.pack_original(linear, scales, zeros, groups)
        layer.scales = layer.scales.float()
        values = layer.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, types.SimpleNamespace(bits=4, pack_dtype=torch.int32))
        return layer.state_dict() | {"scales": layer.scales.half()}, values

    return pack, {
        "quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": is_ordered,
        "checkpoint_format": version, "meta": {"quantizer": ["gptqmodel:7.7.0"]},
    }  # fmt: skip


def awq(module, weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    _, scales, zeros, linear = grid(weight, 32, False, False)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T


def modelopt_nvfp4(module, weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, whole = NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    return stored | {"input_scale": torch.tensor(1.0)}, values


def modelopt_fp8(module, weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight.float())
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "input_scale": torch.tensor(1.0)}
    return stored, packed.dequantize(torch.float32, scale=scale)


PACKED, FLOATS, MXFP4 = "pack-quantized", "float-quantized", "mxfp4-pack-quantized"
CHANNEL_FP8, INT4 = scheme_of("FP8_DYNAMIC", FLOATS), scheme_of("W4A16", PACKED, group_size=32)
ASYMMETRIC = scheme_of("W4A16_ASYM", PACKED, group_size=32)
ORDERED = compressed_kind({"Linear": INT4})[1]
ORDERED["config_groups"]["group_0"]["weights"]["actorder"] = "group"
KINDS = {
    "ct-fp8-block": compressed_kind({"Linear": scheme_of("FP8_BLOCK", FLOATS)}),
    "ct-fp8-channel": compressed_kind({"Linear": CHANNEL_FP8}),
    "ct-fp8-tensor": compressed_kind({"Linear": scheme_of("FP8", FLOATS)}),
    "ct-int8-channel": compressed_kind({"Linear": scheme_of("W8A8", "int-quantized")}),
    "ct-int8-packed": compressed_kind(
        {"Linear": scheme_of("W8A16", PACKED, strategy="group", group_size=32)}, torch.float16
    ),
    "ct-int4": compressed_kind({"Linear": INT4}),
    "ct-int4-zeros": compressed_kind({"Linear": ASYMMETRIC}),
    "ct-int4-ordered": (ordered_compressed, ORDERED),
    "ct-nvfp4": compressed_kind({"Linear": scheme_of("NVFP4", "nvfp4-pack-quantized")}),
    "ct-mxfp4": compressed_kind({"Linear": scheme_of("MXFP4A16", MXFP4)}),
    "ct-mixed": compressed_kind(
        {"re:.*down_proj$": ASYMMETRIC, "re:.*self_attn.*": CHANNEL_FP8, "Linear": INT4},
        wide=("v_proj", "experts.1.up_proj"),
    ),
    "gptq-symmetric": auto_gptq(64, True, False),
    "gptq-channel": auto_gptq(-1, False, False),
    "gptq-ordered": auto_gptq(64, False, True),
    "gptqmodel-v1": gptqmodel("gptq", False),
    "gptqmodel-v2-ordered": gptqmodel("gptq_v2", True),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "modelopt-nvfp4": (modelopt_nvfp4, {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}),
    "modelopt-fp8": (modelopt_fp8, {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}),
}  # fmt: skip


def write(source, kind, out, tokens):
    torch.manual_seed(0)
    (pack, quantization), stored, digests = KINDS[kind], {}, {}
    plain = load_file(source / "model.safetensors")
    for name, weight in plain.items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        module = name.removesuffix(".weight")
        tensors, values = pack(module, weight)
        stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
        plain[name] = values.float().contiguous() + 0.0  # with no negative zeros
        digests[name] = hashlib.sha256(plain[name].numpy().tobytes()).hexdigest()
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", "*.md", ".*"))
    save_file(plain, out / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    np.savez(out / "expected.npz", tokens=tokens, logits=model(torch.tensor(tokens[None])).logits[0].numpy())
    save_file(stored, out / "model.safetensors", {"format": "pt"})
    (out / "digests.json").write_text(json.dumps(digests, indent=0) + "\n")
    if "quant_method" in quantization:
        config = json.loads((out / "config.json").read_text()) | {"quantization_config": quantization}
        (out / "config.json").write_text(json.dumps(config) + "\n")
    else:
        (out / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}) + "\n")


def write_tiny_model(folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("qwen3_moe", **TINY)
    )
    for name, tensor in model.state_dict().items():
        tensor.normal_(*(1, 0.2) if tensor.ndim == 1 else (0, tensor.shape[-1] ** -0.5))
        if "proj" in name:  # rows of one sign have the extreme zero points, and tiny ones subnormal scales
            tensor[..., 0, :].abs_()
            tensor[..., 3, :].abs_().neg_()
            tensor[..., 5, :] *= 2**-10
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


@torch.no_grad()
def main(model=None, text=None, out=None, *kinds):
    if model:
        source = Path(snapshot_download(model))
        tokens = transformers.AutoTokenizer.from_pretrained(source)(Path(text).read_text()[:10_000]).input_ids
        for kind in kinds:
            write(source, kind, Path(out, kind), np.array(tokens[:REAL_TOKENS]))
        return
    out = Path(__file__).with_name("packed")
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        write_tiny_model(Path(source))
        for kind in KINDS:
            write(Path(source), kind, out / kind, np.random.default_rng(0).integers(32, size=12))


if __name__ == "__main__":
    main(*sys.argv[1:])
