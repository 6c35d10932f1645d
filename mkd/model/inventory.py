"""Every tensor of a model, with no data. Loading, sharding and planning all derive from this."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jax.sharding import PartitionSpec

from mkd.base.arithmetic import round_up
from mkd.config import (
    AttentionResiduals,
    DeltaAttention,
    Eagle3,
    GroupedAttention,
    HyperConnections,
    Mlp,
    ModelConfig,
    Mtp,
    Precision,
)
from mkd.errors import OptionError
from mkd.formats import Simulated, WeightFormat, weight_format
from mkd.formats.weights import F32, FP8_BLOCK, Float, OrderedUint4, as_variant
from mkd.overrides import matches
from mkd.phase.sharding import Split, partition

# "weights" and "rest" follow the fields of Precision. The other roles are not quantised.
# "router" is any small matrix that steers: among experts, tokens or streams, or what a state forgets.
Role = Literal["weights", "rest", "absorbed", "router", "embedding", "vector"]

_ROWS, _COLUMNS, _KV_ROWS = Split(0), Split(1), Split(0, "kv")


@dataclass(frozen=True)
class Tensor:
    """One tensor of a model: its shape, how it is quantised, and how it is divided among devices."""

    name: str
    layer: int | None
    shape: tuple[int, ...]
    role: Role
    split: Split | None = None

    @property
    def path(self) -> str:
        return self.name if self.layer is None else f"layers.{self.layer}.{self.name}"

    @property
    def is_multiplied(self) -> bool:
        return self.role not in ("vector", "embedding")

    @property
    def is_quantised(self) -> bool:
        """Unless an override names it, no other matrix is."""
        return self.role in ("weights", "rest")

    @property
    def is_expert(self) -> bool:
        return self.name.startswith("expert_")

    @property
    def siblings(self) -> tuple["Tensor", ...]:
        """The tensors that one operation takes together: a layer's three stacks of experts, or this alone."""
        if not self.is_expert:
            return (self,)
        count, width, hidden = self.shape
        if self.name == "expert_down":
            width, hidden = hidden, width
        return tuple(_experts(self.layer, count, width, hidden))

    def keeps_stored_width(self, format: WeightFormat) -> bool:
        """A router or an embedding that is stored wider than its config says is not rounded unasked."""
        return self.role in ("router", "embedding") and isinstance(format, Float)

    def format(self, config: ModelConfig, precision: Precision) -> WeightFormat:
        asked = self._asked_format(config, precision).at(self.path, self.shape[0] if self.is_expert else 0)
        return as_variant(asked, config.variant(self.path))

    def has_prepared_input(self, config: ModelConfig, precision: Precision) -> bool:
        """Whether its input or a sibling's is reordered or simulated first, so that each is taken alone."""
        if isinstance(precision.activations, Simulated):
            return self.role != "router"
        return any(isinstance(one.format(config, precision), OrderedUint4) for one in self.siblings)

    def _asked_format(self, config: ModelConfig, precision: Precision) -> WeightFormat:
        if self.is_multiplied and (
            chosen := precision.rules.for_matrix(
                self.path, precision.group, only_by_name=not self.is_quantised
            )
        ):
            return chosen
        if self.role == "weights":
            return precision.weight_format
        if self.role == "rest" or (self.role == "absorbed" and isinstance(precision.rest_format, Float)):
            return precision.rest_format
        return F32 if self.role == "vector" else weight_format(config.stored_format)

    def held_shape(self, devices: int) -> tuple[int, ...]:
        """The vocabulary is padded, so that every device's shard fills whole tiles and blocks."""
        if self.name not in ("embedding", "head"):
            return self.shape
        return (round_up(self.shape[0], FP8_BLOCK * devices), self.shape[1])

    def held_split(self, config: ModelConfig, precision: Precision, devices: int) -> Split | None:
        """Experts are split by width, which loads every device alike, or else are dealt out whole."""
        if self.is_expert and not _splits_experts_by_width(self, config, precision, devices):
            return _ROWS
        return self.split

    def partition(self, config: ModelConfig, precision: Precision, devices: int) -> PartitionSpec:
        return partition(self.held_split(config, precision, devices))

    def shard(self, config: ModelConfig, precision: Precision, devices: int) -> tuple[int, ...]:
        """The shape on one device."""
        shape = list(self.held_shape(devices))
        if split := self.held_split(config, precision, devices):
            ways = split.ways(config, devices)
            if shape[split.axis] % ways:
                raise OptionError(f"{self.path} of shape {self.shape} cannot be split over {ways} devices")
            shape[split.axis] //= ways
        return tuple(shape)

    def held_format(self, config: ModelConfig, precision: Precision, devices: int) -> WeightFormat:
        """The format of one device's shard, whose blocks may be finer. Raises if none suits the shape."""
        whole, shard = self.held_shape(devices), self.shard(config, precision, devices)
        return self.format(config, precision).for_shard(self.path, whole, shard)


def _splits_experts_by_width(tensor: Tensor, config: ModelConfig, precision: Precision, devices: int) -> bool:
    """Each shard must be whole blocks of the format, and whole tiles of the kernels."""
    assert config.experts
    arrays = [stored for one in tensor.siblings for stored in one.format(config, precision).arrays.values()]
    blocks = [side for stored in arrays for side in (stored.rows, stored.columns)]
    return all(block and config.experts.width % (block * devices) == 0 for block in (FP8_BLOCK, *blocks))


@functools.lru_cache(maxsize=16)
def inventory(config: ModelConfig) -> tuple[Tensor, ...]:
    drafter = config.drafter
    head_rows = drafter.head_rows if isinstance(drafter, Eagle3) else config.vocab
    tensors = [
        Tensor("embedding", None, (config.vocab, config.hidden), "embedding", _ROWS),
        Tensor("head", None, (head_rows, config.hidden), "rest", _ROWS),
        Tensor("norm", None, (config.hidden,), "vector"),
    ]
    if drafter:
        tensors = [tensor for tensor in tensors if tensor.name not in drafter.borrowed]
        tensors += _drafting(config, drafter)
    if isinstance(config.layer_configs[-1].residual, AttentionResiduals):
        tensors += _blocks_reader(config, None, "last")
    for layer in range(config.layers):
        tensors += [*_attention(config, layer), *_feed_forward(config, layer), *_residual(config, layer)]
    return tuple(tensors)


def check_divisible(config: ModelConfig, devices: int) -> None:
    if config.heads % devices:
        raise OptionError(f"{config.heads} attention heads cannot be split over {devices} devices")
    for layer in config.layer_configs:
        if isinstance(layer.attention, DeltaAttention) and (heads := layer.attention.key_heads) % devices:
            raise OptionError(f"a recurrent layer's {heads} key heads cannot be split over {devices} devices")
    # Otherwise a device's query heads would not be whole groups of the KV heads that it holds.
    if config.kv_heads % devices and devices % config.kv_heads:
        raise OptionError(
            f"{config.kv_heads} KV heads can be neither split nor repeated evenly over {devices} devices"
        )


def check_overrides(config: ModelConfig, precision: Precision) -> None:
    """A pattern that reaches nothing is a mistake, and would leave a recipe other than was meant."""
    rules, tensors = precision.rules, inventory(config)
    cached = [f"layers.{layer}.{name}" for layer in range(config.layers) for name in config.cached(layer)]
    for pattern, choice in rules.items():
        matrices = [t for t in tensors if t.is_multiplied and matches(pattern, t.path, not t.is_quantised)]
        caches = [path for path in cached if matches(pattern, path)]
        if (matrices and rules.as_weight_format(choice, precision.group)) or (
            caches and rules.as_kv_format(choice)
        ):
            continue
        if matrices or caches:
            raise OptionError(
                f"the override {pattern!r} matches {matrices[0].path if matrices else caches[0]}, "
                f"but {choice} is not a {'weight' if matrices else 'KV'} format"
            )
        names = dict.fromkeys([t.name for t in tensors if t.is_multiplied and t.layer is not None])
        raise OptionError(
            f"the override {pattern!r} matches nothing that can be quantised; the paths are head and "
            f"layers.N.NAME, with N from 0 to {config.layers - 1} and NAME among "
            f"{', '.join([*names, *dict.fromkeys(path.split('.')[-1] for path in cached)])}"
        )


def _drafting(config: ModelConfig, drafter: Mtp | Eagle3) -> Iterator[Tensor]:
    """What a drafter has beside a model of one layer."""
    hidden = config.hidden
    if isinstance(drafter, Mtp):
        yield Tensor("state_norm", None, (hidden,), "vector")
        yield Tensor("fuse", None, (hidden, 2 * hidden), "rest")
    else:
        width = len(drafter.taps) * drafter.target_hidden
        if drafter.head_rows != config.vocab:  # from each row of the head to its token's id
            yield Tensor("head_offsets", None, (drafter.head_rows,), "vector")
        if drafter.norms_taps == "together":
            yield Tensor("state_norm", None, (width,), "vector")
        if drafter.norms_taps == "each":
            for tap in range(len(drafter.taps)):
                yield Tensor(f"tap_{tap}_norm", None, (drafter.target_hidden,), "vector")
        yield Tensor("fuse", None, (hidden, width), "rest")
    yield Tensor("token_norm", 0, (hidden,), "vector")


def _attention(config: ModelConfig, layer: int) -> Iterator[Tensor]:
    def tensor(name: str, role: Role, *shape: int, split: Split | None = None) -> Tensor:
        return Tensor(name, layer, shape, role, split)

    hidden, heads, attention = config.hidden, config.heads, config.layer_configs[layer].attention
    inputs = 2 * hidden if isinstance(config.drafter, Eagle3) else hidden  # a token beside a state
    yield tensor("attention_norm", "vector", hidden)
    if isinstance(attention, DeltaAttention):
        yield from _delta(layer, hidden, attention)
        return
    if config.has_key_balance:
        kv_heads, width = next(iter(config.cached(layer).values()))
        yield tensor("key_centre", "vector", kv_heads * width, split=_KV_ROWS)
        if isinstance(attention, GroupedAttention):
            yield tensor("key_balance", "vector", kv_heads * width, split=_KV_ROWS)
    if isinstance(attention, GroupedAttention):
        width = attention.head_dim
        kv = (attention.kv_heads * width, _KV_ROWS)
        q_rows = heads * width * (2 if attention.gates_output else 1)  # each head's query, and then its gate
        for name, (rows, split) in {"q": (q_rows, _ROWS), "k": kv, "v": kv}.items():
            yield tensor(name, "rest", rows, inputs, split=split)
            if attention.qkv_bias:
                yield tensor(f"{name}_bias", "vector", rows, split=split)
        if attention.qk_norm and attention.norms_heads_together:
            yield tensor("q_norm", "vector", heads * width, split=_ROWS)
            yield tensor("k_norm", "vector", attention.kv_heads * width, split=_KV_ROWS)
        elif attention.qk_norm:
            yield tensor("q_norm", "vector", width)
            yield tensor("k_norm", "vector", width)
        yield tensor("o", "rest", hidden, heads * width, split=_COLUMNS)
        if attention.output_bias:
            yield tensor("o_bias", "vector", hidden)
        return

    q_width, rank = heads * (attention.nope_dim + attention.rope_dim), attention.kv_rank
    if attention.q_rank:
        yield tensor("q_down", "rest", attention.q_rank, inputs)
        yield tensor("q_down_norm", "vector", attention.q_rank)
        yield tensor("q_up", "rest", q_width, attention.q_rank, split=_ROWS)
    else:
        yield tensor("q", "rest", q_width, inputs, split=_ROWS)
    yield tensor("kv_down", "rest", rank + attention.rope_dim, inputs)
    yield tensor("kv_down_norm", "vector", rank)
    yield tensor("k_up", "absorbed", heads, rank, attention.nope_dim, split=_ROWS)
    yield tensor("v_up", "absorbed", heads, attention.value_dim, rank, split=_ROWS)
    if attention.gates_output:
        yield tensor("output_gate", "rest", heads * attention.value_dim, hidden, split=_ROWS)
    yield tensor("o", "rest", hidden, heads * attention.value_dim, split=_COLUMNS)
    if indexer := config.layer_configs[layer].indexer:
        assert attention.q_rank
        yield tensor("index_q", "rest", indexer.heads * indexer.head_dim, attention.q_rank)
        yield tensor("index_k", "rest", indexer.head_dim, hidden)
        yield tensor("index_k_norm", "vector", indexer.head_dim)
        yield tensor("index_k_bias", "vector", indexer.head_dim)
        yield tensor("index_heads", "router", indexer.heads, hidden)
        if indexer.pool > 1:
            yield tensor("index_pool", "router", indexer.head_dim, hidden)
            yield tensor("index_pool_bias", "vector", indexer.pool * indexer.head_dim)


def _delta(layer: int, hidden: int, shape: DeltaAttention) -> Iterator[Tensor]:
    def low_rank(name: str, rows: int, rank: int) -> Iterator[Tensor]:
        yield Tensor(f"{name}_down", layer, (rank, hidden), "router")
        yield Tensor(f"{name}_up", layer, (rows, rank), "router", _ROWS)

    keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
    for name, rows in {"q": keys, "k": keys, "v": values}.items():
        yield Tensor(f"delta_{name}", layer, (rows, hidden), "rest", _ROWS)
        yield Tensor(f"{name}_conv", layer, (rows * shape.conv_width,), "vector", _ROWS)  # each row's taps
    yield Tensor("beta", layer, (shape.heads, hidden), "router", _ROWS)
    decays = shape.heads * shape.key_dim if shape.decay_rank else shape.heads
    if shape.decay_rank:
        yield from low_rank("decay", decays, shape.decay_rank)
    else:
        yield Tensor("decay", layer, (decays, hidden), "router", _ROWS)
    yield Tensor("decay_bias", layer, (decays,), "vector", _ROWS)
    yield Tensor("decay_log_rate", layer, (shape.heads,), "vector", _ROWS)
    if shape.gate_rank:
        yield from low_rank("delta_gate", values, shape.gate_rank)
    else:
        yield Tensor("delta_gate", layer, (values, hidden), "rest", _ROWS)
    yield Tensor("delta_norm", layer, (shape.value_dim,), "vector")
    yield Tensor("delta_o", layer, (hidden, values), "rest", _COLUMNS)


def _residual(config: ModelConfig, layer: int) -> Iterator[Tensor]:
    shape = config.layer_configs[layer].residual
    for sublayer in ("attention", "mlp"):
        if isinstance(shape, AttentionResiduals):
            yield from _blocks_reader(config, layer, sublayer)
        if isinstance(shape, HyperConnections):
            rows = shape.streams * (2 + shape.streams)  # to read each, to update each, and to mix each pair
            yield Tensor(f"{sublayer}_mix", layer, (rows, shape.streams * config.hidden), "router")
            yield Tensor(f"{sublayer}_mix_bias", layer, (rows,), "vector")
            yield Tensor(f"{sublayer}_mix_scales", layer, (3,), "vector")


def _blocks_reader(config: ModelConfig, layer: int | None, reader: str) -> Iterator[Tensor]:
    yield Tensor(f"{reader}_blocks_norm", layer, (config.hidden,), "vector")
    yield Tensor(f"{reader}_blocks_query", layer, (config.hidden,), "vector")


def _experts(layer: int | None, count: int, width: int, hidden: int) -> Iterator[Tensor]:
    yield Tensor("expert_gate", layer, (count, width, hidden), "weights", Split(1))
    yield Tensor("expert_up", layer, (count, width, hidden), "weights", Split(1))
    yield Tensor("expert_down", layer, (count, hidden, width), "weights", Split(2))


def _feed_forward(config: ModelConfig, layer: int) -> Iterator[Tensor]:
    def mlp(prefix: str, width: int, role: Role) -> Iterator[Tensor]:
        yield Tensor(f"{prefix}gate", layer, (width, hidden), role, _ROWS)
        yield Tensor(f"{prefix}up", layer, (width, hidden), role, _ROWS)
        yield Tensor(f"{prefix}down", layer, (hidden, width), role, _COLUMNS)

    hidden, shape = config.hidden, config.layer_configs[layer].feed_forward
    yield Tensor("mlp_norm", layer, (hidden,), "vector")
    if isinstance(shape, Mlp):
        yield from mlp("", shape.width, "rest" if config.experts else "weights")
        return
    yield Tensor("router", layer, (shape.count, hidden), "router")
    if shape.scoring == "sigmoid":
        yield Tensor("router_bias", layer, (shape.count,), "vector")
    yield from _experts(layer, shape.count, shape.width, shape.latent_width or hidden)
    if shape.latent_width:
        yield Tensor("routed_in", layer, (shape.latent_width, hidden), "rest")
        yield Tensor("routed_norm", layer, (shape.latent_width,), "vector")
        yield Tensor("routed_out", layer, (hidden, shape.latent_width), "rest", _ROWS)
    if shape.shared_width:
        yield from mlp("shared_", shape.shared_width, "rest")
    if shape.gates_shared:
        yield Tensor("shared_output_gate", layer, (hidden,), "vector")
