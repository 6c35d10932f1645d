"""What a model is and how a phase holds it. All of it is hashable, so it can be static under `jit`."""

from dataclasses import dataclass
from typing import Literal

from mkd.base import validate
from mkd.errors import OptionError

Phase = Literal["prefill", "decode"]

WEIGHT_FORMATS = ("f32", "bf16", "fp8", "int4", "nvfp4")
KV_BYTES = {"f32": 4, "bf16": 2, "fp8": 1}
ACTIVATION_FORMATS = ("auto", "f32", "bf16", "fp8", "int8")
INT4_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Precision:
    """The storage formats of one phase. Routers, norms and the input embedding are never quantised.

    Args:
        weights: the routed experts, or the MLPs of a dense model: f32, bf16, fp8, int4 or nvfp4.
        kv: the cache: f32, bf16 or fp8.
        rest: the other matrices and the head. By default fp8 if `weights` is quantised, else the same.
        group: columns that share an INT4 scale.
        activations: what matmuls take in: f32, bf16, fp8, int8, or auto for the backend's fastest.
    """

    weights: str
    kv: str = "bf16"
    rest: str | None = None
    group: int = 32
    activations: str = "auto"

    def __post_init__(self) -> None:
        weights = validate.choice("weights", self.weights, WEIGHT_FORMATS)
        default_rest = weights if weights in ("f32", "bf16") else "fp8"
        checked = {
            "weights": weights,
            "kv": validate.choice("kv", self.kv, KV_BYTES),
            "rest": validate.choice("rest", default_rest if self.rest is None else self.rest, WEIGHT_FORMATS),
            "group": validate.integer("group", self.group, 1),
            "activations": validate.choice("activations", self.activations, ACTIVATION_FORMATS),
        }
        if self.group not in INT4_GROUPS:
            raise OptionError(f"group must be one of {', '.join(map(str, INT4_GROUPS))}, not {self.group!r}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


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
