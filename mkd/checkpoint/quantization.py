"""What a config.json says about how its weights are stored, and the default precisions that follow."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.checkpoint.families import text_section
from mkd.checkpoint.fields import Fields
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL, Precision
from mkd.errors import CheckpointError
from mkd.formats.weights import INT4_GROUPS

_SUPPORTED = "mkd reads unquantised weights, block FP8 and compressed-tensors INT4"


@dataclass(frozen=True)
class Quantization:
    """The files decide whether a tensor is quantised, since published skip lists misname some."""

    format: str | None = None
    group: int = 32
    covers_attention: bool = False

    def default_precisions(self) -> tuple[Precision, Precision]:
        """Prefill's and decode's. Weights stored in INT4 gain nothing from being widened."""
        if self.format != "int4":
            return DEFAULT_PREFILL, DEFAULT_DECODE
        stored = Precision("int4", rest="int4" if self.covers_attention else None, group=self.group)
        return stored, dataclasses.replace(stored, kv=DEFAULT_DECODE.kv)


def parse_quantization(raw: Mapping[str, Any], modelopt: Mapping[str, Any]) -> Quantization:
    """From config.json and, if there is one, hf_quant_config.json."""
    if modelopt:
        algorithm = Fields(modelopt).section("quantization").get("quant_algo")
        raise CheckpointError(f"ModelOpt {algorithm} quantisation is not supported; {_SUPPORTED}")
    section = Fields(raw).section("quantization_config") or Fields(text_section(raw)).section(
        "quantization_config"
    )
    if not section:
        return Quantization()
    fields = Fields(section)
    method = fields.get("quant_method")
    if method == "fp8":
        fields.only("fmt", "e4m3")
        fields.only("activation_scheme", "dynamic")
        if fields.get("weight_block_size") != [128, 128]:
            raise CheckpointError(
                f"FP8 with blocks of {fields.get('weight_block_size')} is not supported; {_SUPPORTED}"
            )
        return Quantization("fp8")
    if method == "compressed-tensors" and fields.get("format") == "pack-quantized":
        return _packed_int4(fields)
    detail = fields.get("format", fields.get("quant_algo"))
    raise CheckpointError(
        f"{method}{f' ({detail})' if detail else ''} quantisation is not supported; {_SUPPORTED}"
    )


def _packed_int4(fields: Fields) -> Quantization:
    for unsupported in ("sparsity_config", "transform_config"):
        fields.only(unsupported, {})
    cache = Fields(fields.section("kv_cache_scheme"))
    for name, value in (("type", "float"), ("num_bits", 8), ("strategy", "tensor"), ("dynamic", False)):
        cache.only(name, value)
    schemes = Fields(fields.section("config_groups"))
    groups, targets = set(), []
    for scheme in (Fields(schemes.section(name)) for name in fields.section("config_groups")):
        scheme.only("input_activations")
        scheme.only("output_activations")
        weights = Fields(scheme.section("weights"))
        for name, value in (("type", "int"), ("num_bits", 4), ("symmetric", True), ("strategy", "group")):
            weights.only(name, value)
        weights.only("actorder", "weight", "static", False)
        weights.only("group_size", *INT4_GROUPS)
        groups.add(weights.integer("group_size"))
        targets += scheme.get("targets", [])
    if len(groups) != 1:
        raise CheckpointError(f"compressed-tensors INT4 must have one group size, not {sorted(groups)}")

    def names_attention(entries: list[str]) -> bool:
        module = "model.layers.0.self_attn.o_proj"
        return any(re.match(e[3:], module) if e.startswith("re:") else e.endswith(module) for e in entries)

    is_targeted = "Linear" in targets or names_attention(targets)
    return Quantization("int4", groups.pop(), is_targeted and not names_attention(fields.get("ignore", [])))
