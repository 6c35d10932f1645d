"""mkd's matrices as compressed-tensors stores them, and the config that describes those."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mkd.errors import OptionError
from mkd.formats import Matrix
from mkd.formats.weights import FourBit, Fp8, Int8, Nvfp4, Uint4

_FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


class Compressed(NamedTuple):
    scheme: dict[str, Any]  # an entry of `config_groups`, but for its targets
    tensors: dict[str, np.ndarray]  # by what follows "weight" in their names, with the matrix's leading axes


def compress(subject: str, matrix: Matrix) -> Compressed:
    format, (*leading, rows, columns) = matrix.weight_format, matrix.shape
    arrays = {name: np.asarray(array) for name, array in matrix.arrays.items()}
    codes, scales = arrays["codes"], arrays["scales"]
    if isinstance(format, Nvfp4):
        divisor = arrays["divisor"] if "divisor" in arrays else 1 / arrays["gain"]
        scheme = _scheme("nvfp4-pack-quantized", "float", 4, strategy="tensor_group", group_size=16)
        return Compressed(
            scheme, {"_packed": codes, "_scale": _as_fp8(scales), "_global_scale": divisor[..., 0]}
        )

    is_by_row = matrix.block[0] == 1 and not isinstance(format, FourBit) and (scales == scales[..., :1]).all()
    sharing: dict[str, Any]
    if is_by_row:
        scales, sharing = scales[..., :1], {"strategy": "channel"}
    elif isinstance(format, Fp8):
        sharing = {"strategy": "block", "block_structure": list(format.block)}
    else:
        group = math.gcd(matrix.block[1], columns)  # it allows no short last group
        scales = scales[..., np.arange(0, columns, group) // matrix.block[1]]
        sharing = {"strategy": "group", "group_size": group}
    if isinstance(format, Fp8):
        return Compressed(
            _scheme("naive-quantized", "float", 8, **sharing), {"": _as_fp8(codes), "_scale": scales}
        )

    if isinstance(format, Int8):
        codes = np.pad(codes.view(np.uint8) ^ 0x80, [(0, 0)] * (codes.ndim - 1) + [(0, -columns % 4)])
    shape = np.broadcast_to(np.array([rows, columns], np.int64), (*leading, 2))
    tensors = {"_packed": np.ascontiguousarray(codes).view(np.int32), "_scale": scales, "_shape": shape}
    if isinstance(format, Uint4):
        tensors["_zero_point"] = _zero_points(subject, arrays["zeros"])
    bits, is_symmetric = 8 if isinstance(format, Int8) else 4, not isinstance(format, Uint4)
    return Compressed(_scheme("pack-quantized", "int", bits, symmetric=is_symmetric, **sharing), tensors)


def quantization_config(
    schemes: Mapping[str, dict[str, Any]], wide: Iterable[str], has_fp8_cache: bool
) -> dict[str, Any]:
    """`schemes` is by module, with "{}" for an expert's number. `wide` is the modules that have none."""
    modules = defaultdict(list)
    for module, scheme in schemes.items():
        modules[json.dumps(scheme)].append(module)
    groups = [json.loads(scheme) | {"targets": _patterns(its)} for scheme, its in modules.items()]
    formats = {group["format"] for group in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": _patterns(wide),
        "kv_cache_scheme": _FP8_CACHE if has_fp8_cache else None,
    }


def _patterns(modules: Iterable[str]) -> list[str]:
    """One for each kind of module, which lists its layers."""
    layers, outside = defaultdict(list), []
    for module in modules:
        if found := re.fullmatch(r"(.*layers\.)(\d+)(\..*)", module):
            layers[found[1], found[3]].append(found[2])
        else:
            outside.append(module)
    return outside + [
        f"re:{re.escape(before)}({'|'.join(numbers)})" + r"\d+".join(map(re.escape, after.split("{}"))) + "$"
        for (before, after), numbers in layers.items()
    ]


def _scheme(format: str, kind: str, bits: int, **more: Any) -> dict[str, Any]:
    weights = {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False} | more
    return {"format": format, "weights": weights, "input_activations": None, "output_activations": None}


def _as_fp8(bits: np.ndarray) -> np.ndarray:
    return bits.view(ml_dtypes.float8_e4m3fn)


def _zero_points(subject: str, zeros: np.ndarray) -> np.ndarray:
    """[..., N, groups] in words along N."""
    if zeros.max() > 15:
        raise OptionError(f"compressed-tensors cannot hold {subject}: GPTQ gave it a zero point of 16")
    across = zeros.swapaxes(-1, -2)
    across = np.pad(across, [(0, 0)] * (zeros.ndim - 1) + [(0, -across.shape[-1] % 8)])
    return np.ascontiguousarray(across[..., 0::2] | across[..., 1::2] << 4).view(np.int32).swapaxes(-1, -2)
