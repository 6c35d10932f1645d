"""What a config.json says about how each module's weights are packed."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from mkd.checkpoint.families import text_section
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.packings import Awq, Block, Bytes, Fp4, Gptq, Microscaled, Packing, Words
from mkd.errors import CheckpointError

_BLOCK_FP8 = Bytes("fp8", (128, 128))
_TENSOR_FP8 = Bytes("fp8", (None, None))
_MODELOPT: dict[str, Packing] = {
    "FP8": _TENSOR_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": Bytes("fp8", (1, None)),
    "NVFP4": Fp4(divides=False),
    "W4A16_NVFP4": Fp4(divides=False),
}


def _unpacked(module: str) -> None:
    return None


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's config says that its modules are packed.

    The files decide whether a tensor is quantised, since published skip lists misname some.
    """

    packing: Callable[[str], Packing | None] = _unpacked  # a module's, if it is quantised
    skips: Callable[[str], bool] = lambda module: False  # used only where the files have not been seen
    has_fp8_cache: bool = False
    is_block_fp8: bool = False  # as DeepSeek, Kimi K2 and GLM 5 are published

    @property
    def packs_weights(self) -> bool:
        return self.packing is not _unpacked


def parse_quantization(raw: Mapping[str, Any], modelopt: Mapping[str, Any]) -> Quantization:
    """From config.json and, if there is one, hf_quant_config.json."""
    if modelopt:
        return _modelopt(Fields(Fields(modelopt).section("quantization") or modelopt))
    sections = (
        Fields(place).section(name)
        for place in (raw, text_section(raw))
        for name in ("quantization_config", "compression_config")
    )
    if not (section := next(filter(None, sections), None)):
        return Quantization()
    fields = Fields(section)
    method = str(fields.get("quant_method", "modelopt" if fields.get("quant_algo") else None)).lower()
    if method not in _METHODS:
        _refuse(method)
    return _METHODS[method](fields)


def _refuse(what: str) -> NoReturn:
    raise CheckpointError(
        f"{what} quantisation is not supported; mkd reads FP8, 4-bit GPTQ and AWQ, ModelOpt's FP8 and "
        "NVFP4, and compressed-tensors' FP8, INT8, INT4, NVFP4 and MXFP4"
    )


def _as_text_only(module: str) -> str:
    """Beside a vision tower, configs and tensors differ on whether and where names have "language_model"."""
    return module.replace("language_model.", "")


def _matches(pattern: str, module: str) -> bool:
    try:
        return any(re.match(pattern, spelling) for spelling in (module, _as_text_only(module)))
    except re.error as error:
        raise CheckpointError(f"config.json has the pattern {pattern!r}, which is invalid: {error}") from None


def _is_head(module: str) -> bool:
    return module.endswith("lm_head")


def _not_converted(fields: Fields) -> Callable[[str], bool]:
    listed = fields.texts("modules_to_not_convert") + fields.texts("ignored_layers")
    parts = [f".{_as_text_only(part).strip('.')}." for part in listed]
    return lambda module: _is_head(module) or any(part in f".{_as_text_only(module)}." for part in parts)


def _fp8(fields: Fields) -> Quantization:
    fields.only("fmt", "e4m3", "float8_e4m3fn")
    fields.only("activation_scheme", "dynamic", "static")
    has_fp8_cache = fields.get("kv_cache_scheme") == "static"  # as AutoFP8 writes it
    if fields.get("weight_block_size") is None:
        return Quantization(lambda module: _TENSOR_FP8, _not_converted(fields), has_fp8_cache)
    if fields.get("weight_block_size") != [128, 128]:
        _refuse(f"fp8 (with blocks of {fields.get('weight_block_size')})")
    return Quantization(lambda module: _BLOCK_FP8, _not_converted(fields), has_fp8_cache, is_block_fp8=True)


def _group(fields: Fields) -> int | None:
    return None if fields.get("group_size") == -1 else fields.integer("group_size", 128)


def _require_four_bits(fields: Fields, method: str) -> None:
    if (bits := fields.get("bits")) != 4:
        _refuse(f"{bits}-bit {method}")


def _awq(fields: Fields) -> Quantization:
    _require_four_bits(fields, "awq")
    if (version := str(fields.get("version", fields.get("format", "gemm"))).lower()) != "gemm":
        _refuse(f"awq ({version})")
    fields.only("zero_point", True)
    packing = Awq(_group(fields))
    return Quantization(lambda module: packing, _not_converted(fields))


def _gptq(fields: Fields) -> Quantization:
    version = str(fields.get("checkpoint_format", fields.get("format", "gptq"))).lower()
    if version not in ("gptq", "gptq_v2"):
        _refuse(f"gptq ({version})")
    fields.only("is_marlin_format", False)
    fields.only("pack_dtype", "int32")
    fields.only("adapter", {})
    Fields(fields.section("meta")).only("rotation")
    is_gptqmodel = "gptqmodel" in str(fields.section("meta").get("quantizer")).lower()

    def packing_with(changes: Mapping[str, Any]) -> Gptq:
        names = ("bits", "group_size", "sym", "desc_act", "static_groups")
        own = Fields({name: changes.get(name, fields.get(name)) for name in names})
        _require_four_bits(own, "gptq")
        return Gptq(
            _group(own),
            own.flag("sym", True),
            own.flag("desc_act") and not own.flag("static_groups") and _group(own) is not None,
            "none" if version == "gptq_v2" else "by word" if is_gptqmodel else "by nibble",
        )

    # GPTQModel's exceptions, by pattern. One that starts with "-:" leaves its modules out.
    dynamic = Fields(fields.section("dynamic"))
    usual = packing_with({})
    patterns = list(fields.section("dynamic"))
    changed = {
        one.removeprefix("+:"): packing_with(dynamic.section(one)) for one in patterns if one[:2] != "-:"
    }
    left_out = [one[2:] for one in patterns if one[:2] == "-:"]
    return Quantization(
        lambda module: next((changed[one] for one in changed if _matches(one, module)), usual),
        lambda module: (
            (_is_head(module) and not fields.flag("lm_head"))
            or any(_matches(one, module) for one in left_out)
        ),
    )


def _modelopt(fields: Fields) -> Quantization:
    def packing_of(section: Fields) -> Packing:
        if (algorithm := str(section.get("quant_algo"))) not in _MODELOPT:
            _refuse(f"ModelOpt {algorithm}")
        section.only("has_zero_point", False)
        section.only("pre_quant_scale", False)
        if "NVFP4" in algorithm:
            section.only("group_size", 16)
        return _MODELOPT[algorithm]

    fields.only("kv_cache_quant_algo", "FP8")
    has_fp8_cache = bool(fields.get("kv_cache_quant_algo") or _has_fp8_cache(fields))
    globs = [_as_text_only(glob) for glob in fields.texts("exclude_modules") + fields.texts("ignore")]

    def skips(module: str) -> bool:
        module = _as_text_only(module)
        return any(fnmatch.fnmatchcase(module, glob) or module.endswith(f".{glob}") for glob in globs)

    if fields.get("quant_algo") != "MIXED_PRECISION":
        packing = packing_of(fields)
        return Quantization(lambda module: packing, skips, has_fp8_cache)
    layers = Fields(fields.section("quantized_layers"))
    listed = {
        _as_text_only(module): packing_of(Fields(layers.section(module)))
        for module in fields.section("quantized_layers")
    }

    def as_listed(module: str) -> Packing | None:
        """Experts may be listed together, under the name of their container."""
        module = _as_text_only(module)
        return listed.get(module) or listed.get(module.rsplit(".", 2)[0])

    return Quantization(as_listed, skips, has_fp8_cache)


def _has_fp8_cache(fields: Fields) -> bool:
    if fields.get("kv_cache_scheme") == "FP8":
        return True
    cache = Fields(fields.section("kv_cache_scheme"))
    for name, value in (("type", "float"), ("num_bits", 8), ("strategy", "tensor"), ("dynamic", False)):
        cache.only(name, value)
    return bool(fields.section("kv_cache_scheme"))


def _compressed_tensors(fields: Fields) -> Quantization:
    fields.only("transform_config", {})
    if (sparsity := Fields(fields.section("sparsity_config")).get("format", "dense")) != "dense":
        raise CheckpointError(
            f"config.json's sparsity_config has the format {sparsity!r}, and mkd reads 'dense'"
        )
    groups = Fields(fields.section("config_groups"))
    by_target: dict[str, Packing] = {}
    for scheme in (Fields(groups.section(name)) for name in fields.section("config_groups")):
        scheme.only("output_activations")
        if weights := scheme.section("weights"):
            packing = _compressed(Fields(weights), scheme.get("format", fields.get("format")))
            by_target |= {
                one if one.startswith("re:") else _as_text_only(one): packing
                for one in scheme.texts("targets")
            }
    has_fp8_cache, ignored = _has_fp8_cache(fields), fields.texts("ignore")
    if not by_target:
        return Quantization(has_fp8_cache=has_fp8_cache)
    patterns = sorted(one for one in by_target if one.startswith("re:"))
    packings = set(by_target.values())

    def targeted(module: str) -> Packing | None:
        """A name comes before a pattern, and that before the class."""
        matching = (one for one in patterns if _matches(one[3:], module))
        return by_target.get(_as_text_only(module)) or by_target.get(next(matching, "Linear"))

    def skips(module: str) -> bool:
        return not targeted(module) or any(
            _matches(one[3:], module)
            if one.startswith("re:")
            else f".{_as_text_only(module)}".endswith(f".{_as_text_only(one)}")
            for one in ignored
        )

    only = next(iter(packings)) if len(packings) == 1 else None
    return Quantization(lambda module: only or targeted(module), skips, has_fp8_cache)


def _compressed(weights: Fields, format: str) -> Packing:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    is_symmetric = weights.flag("symmetric", True)
    is_ordered = weights.get("actorder") in ("group", "dynamic", True)
    weights.only("dynamic", False)
    if (format, kind, bits) == ("pack-quantized", "int", 4):
        if not is_symmetric:
            weights.only("strategy", "group", "channel")
        weights.only("strategy", "group", "channel", "tensor")
        return Words(4, _block(weights), not is_symmetric, is_ordered)
    if is_symmetric and not is_ordered:
        if (format, kind, bits) == ("nvfp4-pack-quantized", "float", 4):
            weights.only("group_size", 16)
            return Fp4(divides=True)
        if (format, kind, bits) == ("mxfp4-pack-quantized", "float", 4):
            weights.only("group_size", 32)
            return Microscaled()
        if (format, kind, bits) == ("pack-quantized", "int", 8):
            return Words(8, _block(weights))
        if format in ("naive-quantized", f"{kind}-quantized") and bits == 8:
            return Bytes("fp8" if kind == "float" else "int8", _block(weights))
    traits = f"{'' if is_symmetric else 'asymmetric '}{bits}-bit {kind}"
    if is_ordered:
        traits += " with actorder"
    _refuse(f"compressed-tensors ({format}, {traits})")


def _block(weights: Fields) -> Block:
    weights.only("strategy", "tensor", "channel", "group", "block")
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    strategy = weights.get("strategy", implied)
    if strategy == "block":
        sides = weights.get("block_structure")
        if not isinstance(sides, list) or len(sides) != 2:
            raise CheckpointError(f"config.json's block_structure must be two integers, not {sides!r}")
        rows, columns = (Fields({"block_structure": side}).integer("block_structure") for side in sides)
        return rows, columns
    return (None, None) if strategy == "tensor" else (1, _group(weights) if strategy == "group" else None)


_METHODS: dict[str, Callable[[Fields], Quantization]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
