"""What a model is and how a phase holds it. All of it is hashable, so it can be static under `jit`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats import KvFormat, Simulated, WeightFormat, kv_format, weight_format
from mkd.formats.activations import ROUNDINGS
from mkd.formats.conformance import check_declaration
from mkd.formats.kv import F32_KV, KV_FORMATS
from mkd.formats.simulated import SimulatedKv, SimulatedWeights
from mkd.formats.weights import F32, INT4_GROUPS, WEIGHT_FORMATS, Float, Fp8

Phase = Literal["prefill", "decode"]
WeightChoice = str | WeightFormat | Simulated
KvChoice = str | KvFormat | Simulated


@dataclass(frozen=True)
class Precision:
    """The storage formats of one phase. Routers, norms and the input embedding are never quantised.

    A format is the name of a built-in one, or a value from `mkd.formats`.

    Args:
        weights: the routed experts, or the MLPs of a dense model: f32, bf16, fp8, int4 or nvfp4.
        kv: the cache: f32, bf16 or fp8.
        rest: the other matrices and the head. By default fp8 if `weights` is quantised, else the same.
        group: columns that share an INT4 scale.
        activations: what matmuls take in: f32, bf16, fp8, int8, or auto for the backend's fastest.
    """

    weights: WeightChoice
    kv: KvChoice = "bf16"
    rest: WeightChoice | None = None
    group: int = 32
    activations: str = "auto"

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        settle("group", validate.integer("group", self.group, 1))
        if self.group not in INT4_GROUPS:
            raise OptionError(f"group must be one of {', '.join(map(str, INT4_GROUPS))}, not {self.group!r}")
        weight_formats = {name: weight_format(name, self.group) for name in WEIGHT_FORMATS}
        settle("weights", _chosen("weights", self.weights, WeightFormat, weight_formats))
        if self.rest is None:
            settle("rest", self.weights if isinstance(self.weight_format, Float) else Fp8.name)
        settle("rest", _chosen("rest", self.rest, WeightFormat, weight_formats))
        settle("kv", _chosen("kv", self.kv, KvFormat, KV_FORMATS))
        settle("activations", validate.choice("activations", self.activations, ("auto", *ROUNDINGS)))

    @property
    def weight_format(self) -> WeightFormat:
        return self._as_value(self.weights)

    @property
    def rest_format(self) -> WeightFormat:
        assert self.rest is not None
        return self._as_value(self.rest)

    @property
    def kv_format(self) -> KvFormat:
        if isinstance(self.kv, Simulated):
            return SimulatedKv(self.kv, F32_KV)
        return kv_format(self.kv) if isinstance(self.kv, str) else self.kv

    @property
    def formats(self) -> tuple[WeightFormat, WeightFormat, KvFormat]:
        return self.weight_format, self.rest_format, self.kv_format

    def simulated_in(self, wide: str) -> "Precision":
        """With simulated formats stored in the float format `wide`, which is otherwise f32."""
        changes: dict[str, Any] = {
            name: SimulatedWeights(choice, weight_format(wide))
            for name, choice in {"weights": self.weights, "rest": self.rest}.items()
            if isinstance(choice, Simulated)
        }
        if isinstance(self.kv, Simulated):
            changes["kv"] = SimulatedKv(self.kv, kv_format(wide))
        return dataclasses.replace(self, **changes)

    def as_text(self) -> str:
        """As it is typed, such as "int4,kv=fp8". Defaults are left out."""
        fields, defaults = self.to_dict(), Precision(self.weights).to_dict()
        return ",".join([fields["weights"], *(f"{n}={v}" for n, v in fields.items() if v != defaults[n])])

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: every format goes by its name."""
        return vars(self) | {"weights": str(self.weights), "kv": str(self.kv), "rest": str(self.rest)}

    def _as_value(self, choice: WeightChoice) -> WeightFormat:
        if isinstance(choice, Simulated):
            return SimulatedWeights(choice, F32)
        return weight_format(choice, self.group) if isinstance(choice, str) else choice


def _chosen(field: str, choice: Any, kind: type[WeightFormat | KvFormat], built_in: dict[str, Any]) -> Any:
    """A built-in format as its name, and any other as it is."""
    if isinstance(choice, str):
        return validate.choice(field, choice, built_in)
    if isinstance(choice, kind):
        check_declaration(choice)
        return choice.name if built_in.get(choice.name) == choice else choice
    if isinstance(choice, Simulated):
        return choice
    raise OptionError(
        f"{field} must be one of {', '.join(built_in)}, a Simulated format or an instance of "
        f"mkd.formats.{kind.__name__}, not {choice!r}"
    )


DEFAULT_PREFILL = Precision("fp8", kv="bf16")
DEFAULT_DECODE = Precision("int4", kv="fp8")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair
    magnitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves


@dataclass(frozen=True)
class GroupedAttention:
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: each query attends to the `top_k` tokens that the indexer scores highest."""

    heads: int
    head_dim: int
    top_k: int
    layers: tuple[int, ...]  # the others reuse the latest selection


@dataclass(frozen=True)
class LatentAttention:
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    indexer: Indexer | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    layers: tuple[int, ...]  # the others have a dense MLP
    shared_width: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid routers have a correction bias
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    mlp_width: int
    max_positions: int
    norm_eps: float
    softmax_scale: float
    rope: Rope
    attention: GroupedAttention | LatentAttention
    experts: Experts | None = None
    tied_head: bool = False
    stored_format: str = "bf16"  # holds the unquantised matrices without loss: bf16 or f32
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, LatentAttention) else None

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads if isinstance(self.attention, GroupedAttention) else 1

    def cached(self, layer: int) -> dict[str, tuple[int, int]]:
        """(heads, width) of each thing that `layer` caches for a token."""
        attention = self.attention
        if isinstance(attention, GroupedAttention):
            return dict.fromkeys(("keys", "values"), (attention.kv_heads, attention.head_dim))
        cached = {"latents": (1, attention.kv_rank + attention.rope_dim)}
        if attention.indexer and layer in attention.indexer.layers:
            cached["index_keys"] = (1, attention.indexer.head_dim)
        return cached
