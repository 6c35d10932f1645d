"""What a model is and how a phase holds it. All of it is hashable, so it can be static under `jit`."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mkd.activation import SILU, Activation
from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats import CachePolicy, KvFormat, Simulated, WeightFormat, kv_format, weight_format
from mkd.formats.activations import ROUNDINGS
from mkd.formats.conformance import check_declaration
from mkd.formats.kv import F32_KV, KV_FORMATS
from mkd.formats.simulated import SimulatedKv, SimulatedWeights
from mkd.formats.state import STATE_FORMATS
from mkd.formats.weights import F32, INT4_GROUPS, WEIGHT_FORMATS, BuiltIn, Float, Fp8, Int8
from mkd.overrides import Choice, Overrides

Phase = Literal["prefill", "decode"]
WeightChoice = str | WeightFormat | Simulated
KvChoice = str | KvFormat | Simulated

_NO_OVERRIDES = Overrides()


@dataclass(frozen=True)
class Precision:
    """The storage formats of one phase. Norms, the embedding, routers and their like are never quantised.

    A format is the name of a built-in one, or a value from `mkd.formats`.

    Args:
        weights: the routed experts, or the MLPs of a dense model: f32, bf16, fp8, int8, int4, uint4, nvfp4
            or mxfp4.
        kv: the cache: f32, bf16, fp8, int8 or int4, or a `CachePolicy`.
        rest: the other matrices and the head. By default as `weights` if that is f32, bf16 or int8, else fp8.
        group: columns that share a 4-bit scale.
        activations: what matmuls take in: f32, bf16, fp8, int8, int8_bounded, a `Simulated`, or auto for the
            fastest.
        overrides: a format for each pattern of paths, such as "layers.2[0-3].expert_*" or "layers.*.keys".
            The first that matches wins. A router is reached only by a pattern that ends in its name.
        kv_recent: so many of the latest tokens, rounded up to whole pages, are also kept in BF16 and read
            from there.
        state: recurrent layers' state, which is rounded after every token: f32, bf16, fp8 or int8.
    """

    weights: WeightChoice
    kv: KvChoice = "bf16"
    rest: WeightChoice | None = None
    group: int = 32
    activations: str | Simulated = "auto"
    overrides: Mapping[str, Choice] = _NO_OVERRIDES
    kv_recent: int = 0
    state: KvChoice = "f32"

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        settle("group", validate.integer("group", self.group, 1))
        if self.group not in INT4_GROUPS:
            raise OptionError(f"group must be one of {', '.join(map(str, INT4_GROUPS))}, not {self.group!r}")
        weight_formats = {name: weight_format(name, self.group) for name in WEIGHT_FORMATS}
        settle("weights", _chosen("weights", self.weights, WeightFormat, weight_formats))
        if self.rest is None:
            settle("rest", self.weights if isinstance(self.weight_format, Float | Int8) else Fp8.name)
        settle("rest", _chosen("rest", self.rest, WeightFormat, weight_formats))
        settle("kv", _chosen("kv", self.kv, KvFormat, KV_FORMATS))
        if not isinstance(self.activations, Simulated):
            settle("activations", validate.choice("activations", self.activations, ("auto", *ROUNDINGS)))
        settle("overrides", Overrides.parse(self.overrides))
        settle("kv_recent", validate.integer("kv_recent", self.kv_recent, 0, 2**24))
        settle("state", _chosen("state", self.state, KvFormat, STATE_FORMATS))
        for name in ("weights", "rest", "activations", "state"):
            if isinstance(policy := getattr(self, name), CachePolicy):
                raise OptionError(f"{name} cannot be {policy}, which is a cache policy; give it as kv")

    @property
    def rules(self) -> Overrides:
        assert isinstance(self.overrides, Overrides)
        return self.overrides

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

    def state_format(self, layer: int, name: str) -> KvFormat:
        """Of one of `LayerConfig.state`. A convolution's inputs are few, and are never rounded."""
        if name != "state":
            return F32_KV
        if isinstance(self.state, Simulated):
            return SimulatedKv(self.state, F32_KV).at(f"layers.{layer}.state")
        return STATE_FORMATS[self.state] if isinstance(self.state, str) else self.state

    def cached_format(self, layer: int, name: str) -> KvFormat:
        """Of one layer's keys, values, latents or index_keys."""
        path = f"layers.{layer}.{name}"
        format = (self.rules.for_cache(path) or self.kv_format).at(path)
        return format.stored_as if format.cache_policy and name == "index_keys" else format

    def simulated_in(self, wide: str) -> "Precision":
        """With simulated formats stored in the float format `wide`, which is otherwise f32."""
        changes: dict[str, Any] = {
            name: SimulatedWeights(choice, weight_format(wide))
            for name, choice in {"weights": self.weights, "rest": self.rest}.items()
            if isinstance(choice, Simulated)
        }
        if isinstance(self.kv, Simulated):
            changes["kv"] = SimulatedKv(self.kv, kv_format(wide))
        if any(isinstance(choice, Simulated) for choice in self.overrides.values()):
            changes["overrides"] = Overrides(self.overrides.items(), wide)
        return dataclasses.replace(self, **changes)

    def as_text(self) -> str:
        """As it is typed, such as "int4,kv=fp8". Defaults are left out."""
        fields, defaults = self.to_dict(), Precision(self.weights).to_dict()
        overrides = fields.pop("overrides", {})
        settings = {name: value for name, value in fields.items() if value != defaults.get(name)} | overrides
        return ",".join([fields["weights"], *(f"{name}={value}" for name, value in settings.items())])

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: every format goes by its name."""
        names = {"weights": str(self.weights), "kv": str(self.kv), "rest": str(self.rest)}
        fields: dict[str, Any] = names | {"group": self.group, "activations": str(self.activations)}
        if self.kv_recent:
            fields["kv_recent"] = self.kv_recent
        if self.state != F32_KV.name:
            fields["state"] = str(self.state)
        overrides = {pattern: str(choice) for pattern, choice in self.overrides.items()}
        return fields | ({"overrides": overrides} if overrides else {})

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


def parse_precision(name: str, value: Any) -> Precision:
    """From a Precision, a format for its weights, a table of its fields, or text such as "int4,kv=fp8"."""
    if isinstance(value, Precision):
        return value
    if isinstance(value, WeightFormat | Simulated):
        return Precision(value)
    if isinstance(value, str):
        value = _precision_fields(value)
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must be an mkd.Precision, not {value!r}")
    validate.known_names(f"{name} setting", value, [field.name for field in dataclasses.fields(Precision)])
    if "weights" not in value:
        raise OptionError(f"{name} must say which format its weights have")
    return Precision(**value)


def _precision_fields(text: str) -> dict[str, Any]:
    """A key that is a path or a pattern, as in "int4,layers.0.*=int8,head=bf16", is an override."""
    fields: dict[str, Any] = {}
    overrides: dict[str, str] = {}
    for key, _, value in (part.rpartition("=") for part in text.split(",")):
        key = key.strip().lower() or "weights"
        if key == "head" or set(key) & set(".*"):
            overrides.setdefault(key, value)
        else:
            fields[key] = int(value) if value.strip().isdecimal() else value
    return fields | ({"overrides": overrides} if overrides else {})


DEFAULT_PREFILL = Precision("fp8", kv="bf16")
DEFAULT_DECODE = Precision("int4", kv="fp8")
PAGE_SIZE = 64  # tokens, by default
DECODE_CHUNK = 64  # the most tokens that an engine puts in a decode row


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding, with any scaling for long contexts already in its frequencies."""

    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair; none without RoPE
    magnitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves


@dataclass(frozen=True)
class GroupedAttention:
    """Attention in which a group of query heads shares each cached key and value head."""

    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    norms_heads_together: bool = False  # with `qk_norm`: one norm over all heads, and not one for each
    qkv_limit: float | None = None  # to which queries, keys and values are clipped
    gates_output: bool = False  # by the sigmoid of a second half of each head's query projection


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: each query attends to the `top_k` tokens that the indexer scores highest."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = True  # its own RoPE's pairs, as in `Rope`
    pool: int = 1  # it chooses whole groups of so many tokens, and always the unfinished one


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention: a token caches one vector, from which keys and values are projected."""

    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    indexer: Indexer | None = None  # with which it is sparse
    reuses_selection: bool = False  # of an earlier layer's indexer, so that it has none to run
    gates_output: bool = False  # by the sigmoid of one more projection


@dataclass(frozen=True)
class DeltaAttention:
    """The gated delta rule: a head keeps one matrix of state, which each token overwrites, and no KV."""

    heads: int  # of values, each with its own state
    key_heads: int  # of queries and keys, each shared by as many of those
    key_dim: int
    value_dim: int
    conv_width: int = 4  # tokens that the causal convolution sees
    decay_rank: int | None = None  # of the projection that gives each key column a decay; None: one to a head
    log_decay_floor: float | None = None  # to which a sigmoid scales it; None for a softplus
    gate_rank: int | None = None  # of the projection that gates its output; None for a full one
    gate_activation: Literal["sigmoid", "silu"] = "sigmoid"


@dataclass(frozen=True)
class Mlp:
    """A dense feed-forward part, gated as each expert is."""

    width: int
    activation: Activation = SILU


@dataclass(frozen=True)
class Experts:
    """A layer's routed and shared experts, and how its router chooses among them."""

    count: int
    top_k: int
    width: int
    shared_width: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid routers have a correction bias
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    activation: Activation = SILU
    gates_shared: bool = False  # the shared experts' output, by one sigmoid for each token
    latent_width: int | None = None  # of a narrower space in which the routed ones work, with a norm after

    @property
    def group_leaders(self) -> Literal[1, 2]:
        """A group is ranked by the sum of so many of its best experts."""
        return 2 if self.scoring == "sigmoid" else 1


@dataclass(frozen=True)
class HyperConnections:
    """Several residual streams, which each sublayer mixes by a nearly doubly stochastic matrix."""

    streams: int
    iterations: int  # of Sinkhorn's normalisation
    eps: float


@dataclass(frozen=True)
class AttentionResiduals:
    """Each sublayer reads a softmax mix of the embedding and the sum of each block of layers so far."""

    starts_block: bool


@dataclass(frozen=True)
class LayerConfig:
    """What one layer computes. Equal layers share a trace, and those with one window a cache group."""

    attention: GroupedAttention | LatentAttention | DeltaAttention
    rope: Rope
    feed_forward: Mlp | Experts
    window: int | None = None  # a query sees so many of the latest tokens, its own included; None for all
    residual: HyperConnections | AttentionResiduals | None = None  # None for one running sum

    @property
    def indexer(self) -> Indexer | None:
        """If it runs one of its own."""
        if isinstance(self.attention, LatentAttention) and not self.attention.reuses_selection:
            return self.attention.indexer
        return None

    @property
    def cached(self) -> dict[str, tuple[int, int]]:
        """(heads, width) of each thing that it caches for a token."""
        attention = self.attention
        if isinstance(attention, DeltaAttention):
            return {}
        if isinstance(attention, GroupedAttention):
            return dict.fromkeys(("keys", "values"), (attention.kv_heads, attention.head_dim))
        cached = {"latents": (1, attention.kv_rank + attention.rope_dim)}
        if self.indexer:
            cached["index_keys"] = (2 if self.indexer.pool > 1 else 1, self.indexer.head_dim)  # see `pooling`
        return cached

    @property
    def state(self) -> dict[str, tuple[int, int, int]]:
        """(heads, rows, width) of each thing that it keeps for a whole sequence, if it is recurrent."""
        shape = self.attention
        if not isinstance(shape, DeltaAttention):
            return {}
        convolved = 2 * shape.key_dim + shape.heads // shape.key_heads * shape.value_dim
        return {
            "state": (shape.heads, shape.key_dim, shape.value_dim),
            "conv_inputs": (shape.key_heads, shape.conv_width - 1, convolved),
        }


FINAL_STATE = -1  # as a tap: the stream after the last layer and its norm


@dataclass(frozen=True)
class Mtp:
    """A multi-token prediction layer, which drafts with its target's own embedding and head."""

    target_layers: int  # a checkpoint numbers it after those
    reuses_selection: bool = False  # later drafts attend to the tokens that the first one selected
    taps = (FINAL_STATE,)
    borrowed = ("embedding", "head")


@dataclass(frozen=True)
class Eagle3:
    """An EAGLE-3 drafter, which reads the stream at several depths of its target."""

    target_layers: int
    target_hidden: int
    taps: tuple[int, ...]  # the layers whose inputs it reads
    head_rows: int  # it may draft from only the commonest tokens
    borrowed: tuple[str, ...] = ()  # of the target's embedding and head
    norms_taps: Literal["no", "together", "each"] = "no"
    norms_residual: bool = False
    feeds_back_normed: bool = False


@functools.lru_cache(maxsize=16)
def _by_path(variants: frozenset[tuple[str, BuiltIn]]) -> dict[str, BuiltIn]:
    return dict(variants)


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture, in the same terms for every family."""

    family: str
    vocab: int
    hidden: int
    heads: int
    max_positions: int
    norm_eps: float
    softmax_scale: float
    layer_configs: tuple[LayerConfig, ...] = dataclasses.field(repr=False)
    tied_head: bool = False
    stored_format: str = "bf16"  # holds the unquantised matrices without loss: bf16 or f32
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    has_key_balance: bool = False  # calibration has added vectors that ready the keys for an integer cache
    # By path, where a checkpoint holds a matrix in another kind of a format than its name would give.
    variants: frozenset[tuple[str, BuiltIn]] = dataclasses.field(default=frozenset(), repr=False)
    drafter: Mtp | Eagle3 | None = dataclasses.field(default=None, repr=False)  # if it drafts for another

    @property
    def architecture(self) -> "ModelConfig":
        """What stays the same however the model is quantised."""
        return dataclasses.replace(
            self, has_key_balance=False, variants=frozenset(), tied_head=False, stored_format="f32"
        )

    def variant(self, path: str) -> BuiltIn | None:
        return _by_path(self.variants).get(path)

    @property
    def layers(self) -> int:
        return len(self.layer_configs)

    @property
    def experts(self) -> Experts | None:
        """Of the layers that have any. No family's differ."""
        parts = (layer.feed_forward for layer in self.layer_configs)
        return next((part for part in parts if isinstance(part, Experts)), None)

    @property
    def is_latent(self) -> bool:
        return any(isinstance(layer.attention, LatentAttention) for layer in self.layer_configs)

    @property
    def kv_heads(self) -> int:
        """Which decide how a mesh is folded, so every layer that caches tokens has as many."""
        attention = next(layer.attention for layer in self.layer_configs if layer.cached)
        return attention.kv_heads if isinstance(attention, GroupedAttention) else 1

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layer_configs) if layer.state)

    def cached_formats(self, precision: Precision) -> set[KvFormat]:
        return {precision.cached_format(n, name) for n in range(self.layers) for name in self.cached(n)}

    def cached(self, layer: int) -> dict[str, tuple[int, int]]:
        return self.layer_configs[layer].cached
