"""mkd's matrices as compressed-tensors stores them, and the config that describes those."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from mkd.errors import OptionError
from mkd.formats import Matrix
from mkd.formats.weights import Fp8, Int8, Mxfp4, Nvfp4, Uint4

_PACKED = "pack-quantized"

Scheme = dict[str, Any]  # an entry of `config_groups`, but for its targets


def has_one_scale_a_row(matrix: Matrix) -> bool:
    scales = np.asarray(matrix.scales)
    return bool((scales == scales[..., :1]).all())


def scheme_of(matrices: Sequence[Matrix], by_row: bool, rounds_activations: bool) -> Scheme:
    """The one scheme of `matrices`, which have one format. `rounds_activations` matters only to FP8."""
    format = matrices[0].weight_format
    if isinstance(format, Nvfp4):
        return _scheme("nvfp4-pack-quantized", _rounding("float", 4, "tensor_group", group_size=16))
    if isinstance(format, Mxfp4):
        weights = _rounding("float", 4, "group", group_size=32, scale_dtype="torch.uint8")
        return _scheme("mxfp4-pack-quantized", weights)
    if isinstance(format, Fp8):
        if by_row:
            weights = _rounding("float", 8, "channel")
            inputs = _rounding("float", 8, "token", dynamic=True)
        else:
            weights = _rounding("float", 8, "block", block_structure=list(format.block))
            inputs = _rounding("float", 8, "group", group_size=format.columns, dynamic=True)
        return _scheme("float-quantized", weights, inputs if rounds_activations else None)
    bits = 8 if isinstance(format, Int8) else 4
    if by_row:
        return _scheme(_PACKED, _rounding("int", bits, "channel"))
    group = math.gcd(matrices[0].block[1], *(one.shape[-1] for one in matrices))  # no last group may be short
    is_symmetric = not isinstance(format, Uint4)
    return _scheme(_PACKED, _rounding("int", bits, "group", group_size=group, symmetric=is_symmetric))


def compress(subject: str, matrix: Matrix, scheme: Scheme) -> dict[str, np.ndarray]:
    """Tensors by what follows "weight" in their names, with the matrix's leading axes."""
    format = matrix.weight_format
    *leading, rows, columns = matrix.shape
    arrays = {name: np.asarray(array) for name, array in matrix.arrays.items()}
    codes, scales = arrays["codes"], arrays["scales"]
    if isinstance(format, Nvfp4):
        return {"_packed": codes, "_scale": _as_fp8(scales), "_global_scale": global_scale(matrix)}
    if isinstance(format, Mxfp4):
        return {"_packed": codes, "_scale": scales}

    weights = scheme["weights"]
    if weights["strategy"] == "channel":
        scales = scales[..., np.arange(rows) // matrix.block[0], :1]
    elif weights["strategy"] == "group":
        scales = scales[..., np.arange(0, columns, weights["group_size"]) // matrix.block[1]]
    if isinstance(format, Fp8):
        return {"": _as_fp8(codes), "_scale": scales}

    if isinstance(format, Int8):
        codes = np.pad(codes.view(np.uint8) ^ 0x80, [(0, 0)] * (codes.ndim - 1) + [(0, -columns % 4)])
    shape = np.broadcast_to(np.array([rows, columns], np.int64), (*leading, 2))
    tensors = {"_packed": np.ascontiguousarray(codes).view(np.int32), "_scale": scales, "_shape": shape}
    if isinstance(format, Uint4):
        tensors["_zero_point"] = _zero_points(subject, arrays["zeros"])
    return tensors


def global_scale(nvfp4: Matrix) -> np.ndarray:
    """[..., 1], by which the format divides."""
    arrays = nvfp4.arrays
    return (np.asarray(arrays["divisor"]) if "divisor" in arrays else 1 / np.asarray(arrays["gain"]))[..., 0]


def quantization_config(
    schemes: Mapping[str, Scheme], wide: Iterable[str], has_fp8_cache: bool
) -> dict[str, Any]:
    """`schemes` is by module, with "{}" for an expert's number. `wide` is the modules that have none."""
    modules = defaultdict(list)
    for module, scheme in schemes.items():
        modules[json.dumps(scheme)].append(module)
    groups = [json.loads(scheme) | {"targets": _patterns(its)} for scheme, its in modules.items()]
    formats = {group["format"] for group in groups} or {"dense"}
    if _PACKED in formats:  # each group's own format wins, but SGLang's integer experts insist on this too
        formats = {_PACKED}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": _patterns(wide),
        "kv_cache_scheme": _rounding("float", 8, "tensor") if has_fp8_cache else None,
    }


def _patterns(modules: Iterable[str]) -> list[str]:
    """One for each kind of module, which lists its layers. What an engine puts before "layers" varies."""
    layers, outside = defaultdict(list), []
    for module in modules:
        if found := re.fullmatch(r".*layers\.(\d+)(\..*)", module):
            layers[found[2]].append(found[1])
        else:
            outside.append(module)
    return outside + [
        rf"re:.*layers\.({'|'.join(numbers)})" + r"\d+".join(map(re.escape, after.split("{}"))) + "$"
        for after, numbers in layers.items()
    ]


def _rounding(kind: str, bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False} | more


def _scheme(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> Scheme:
    return {"format": format, "weights": weights, "input_activations": inputs, "output_activations": None}


def _as_fp8(bits: np.ndarray) -> np.ndarray:
    return bits.view(ml_dtypes.float8_e4m3fn)


def _zero_points(subject: str, zeros: np.ndarray) -> np.ndarray:
    """[..., N, groups] in words along N."""
    if zeros.max() > 15:
        raise OptionError(f"compressed-tensors cannot hold {subject}: GPTQ gave it a zero point of 16")
    across = zeros.swapaxes(-1, -2)
    across = np.pad(across, [(0, 0)] * (zeros.ndim - 1) + [(0, -across.shape[-1] % 8)])
    return np.ascontiguousarray(across[..., 0::2] | across[..., 1::2] << 4).view(np.int32).swapaxes(-1, -2)
