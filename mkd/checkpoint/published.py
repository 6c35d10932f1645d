"""The format in which a checkpoint holds each matrix, and the precisions that keep them so."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.checkpoint.families import naming_of
from mkd.checkpoint.files import Location, read_json
from mkd.checkpoint.names import is_quantised, module_of
from mkd.checkpoint.packings import Packing
from mkd.checkpoint.quantization import Quantization, parse_quantization
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL, KvChoice, ModelConfig, Precision
from mkd.errors import CheckpointError
from mkd.formats.weights import BF16, F32, BuiltIn, FourBit, Fp8, Int4, is_variant, weight_format
from mkd.model.inventory import Tensor, inventory

# The names of a checkpoint's tensors, each with its dtype unless only an index has been seen.
Contents = Mapping[str, str | None]
Formats = Mapping[Tensor, BuiltIn]

# Published unquantised, though no skip list says so. The last two are Kimi K3's.
_UNLISTED_WIDE = ("embed_tokens", "routed_expert_down_proj", "routed_expert_up_proj")


@dataclass(frozen=True)
class Published:
    """The name and packing of each tensor in a checkpoint. With no `contents`, it goes by config.json."""

    config: ModelConfig
    quantization: Quantization
    contents: Contents | None

    def name_of(self, tensor: Tensor) -> str:
        """As in transformers, a stored head is used whatever the config says, and tying fills either gap."""
        naming = naming_of(self.config)
        if self.contents is None:
            is_tied = tensor.name == "head" and self.config.tied_head
            return naming.as_linear(self._other_end(tensor) if is_tied else tensor)
        found = naming.find(tensor, self._exists)
        if not found and self.config.tied_head and tensor.name in ("embedding", "head"):
            found = naming.find(self._other_end(tensor), self._exists)
        return found or naming.candidates(tensor)[0]

    def packing_of(self, name: str) -> Packing | None:
        module = module_of(name)
        if self.contents is None:
            is_wide = module.endswith(_UNLISTED_WIDE) or self.quantization.skips(module)
            return None if is_wide else self.quantization.packing(module)
        if not is_quantised(name, self.contents):
            return None
        if not (packing := self.quantization.packing(module)):
            raise CheckpointError(
                f"{module} is quantised, but config.json's quantization_config does not say how"
            )
        return packing

    def formats(self) -> Formats:
        return {tensor: self._format(tensor) for tensor in inventory(self.config) if tensor.is_quantised}

    def _format(self, tensor: Tensor) -> BuiltIn:
        name = self.name_of(tensor)
        names = [name.format(expert) for expert in range(tensor.shape[0])] if "{}" in name else [name]
        formats = {
            packing.format(one, tensor.shape) if (packing := self.packing_of(one)) else self._float(one)
            for one in names
        }
        return formats.pop() if len(formats) == 1 else F32  # a stack has one format, and this holds any

    def _float(self, name: str) -> BuiltIn:
        dtype = self.contents and self.contents.get(name)
        return (BF16 if dtype == "BF16" else F32) if dtype else weight_format(self.config.stored_format)

    def _exists(self, name: str) -> bool:
        return self.contents is not None and (name in self.contents or is_quantised(name, self.contents))

    def _other_end(self, tensor: Tensor) -> Tensor:
        return dataclasses.replace(tensor, name="embedding" if tensor.name == "head" else "head")


def read_quantization(raw: Mapping[str, Any], location: Location | None) -> Quantization:
    modelopt = read_json(location.folder / "hf_quant_config.json", required=False) if location else {}
    return parse_quantization(raw, modelopt)


def with_variants(config: ModelConfig, formats: Formats) -> ModelConfig:
    variants = frozenset((tensor.path, format) for tensor, format in formats.items() if is_variant(format))
    return dataclasses.replace(config, variants=variants)


def default_precisions(quantization: Quantization, formats: Formats) -> tuple[Precision, Precision]:
    """Prefill's and decode's. Only block FP8, from which the published recipe starts, is rounded again."""
    decode = formats
    if quantization.is_block_fp8:
        decode = {t: Int4() if t.role == "weights" and isinstance(f, Fp8) else f for t, f in formats.items()}
    return precision_holding(formats, DEFAULT_PREFILL.kv), precision_holding(decode, DEFAULT_DECODE.kv)


def precision_holding(formats: Formats, kv: KvChoice) -> Precision:
    """With as few overrides as will do."""
    groups = Counter(format.group for format in formats.values() if isinstance(format, FourBit))
    group = max(groups, key=groups.__getitem__, default=DEFAULT_DECODE.group)

    def spelt(format: BuiltIn) -> str:
        if isinstance(format, FourBit) and format.group != group:
            return f"{format}-{format.group}"
        return format.name

    def commonest(role: str) -> str:
        return Counter(format.name for t, format in formats.items() if t.role == role).most_common(1)[0][0]

    usual = {"rest": commonest("rest")}
    usual["weights"] = commonest("weights") if any(t.role == "weights" for t in formats) else usual["rest"]
    by_name: dict[str, dict[Tensor, str]] = {}
    for tensor, format in formats.items():
        by_name.setdefault(tensor.name, {})[tensor] = spelt(format)
    overrides: dict[str, str] = {}
    for name, choices in by_name.items():
        most = Counter(choices.values()).most_common(1)[0][0]
        some = next(iter(choices))
        overrides |= {tensor.path: choice for tensor, choice in choices.items() if choice != most}
        if most != usual[some.role]:
            overrides[name if some.layer is None else f"layers.*.{name}"] = most
    return Precision(usual["weights"], kv, usual["rest"], group, overrides=overrides)
