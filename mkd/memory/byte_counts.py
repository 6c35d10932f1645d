"""Bytes, from shapes alone. The planner reports these figures and the engine sizes its pools with them.

A simulated format has two sizes. Plans and reports count its nominal bytes, and the engine its real ones.
"""

import functools
import math
from collections.abc import Sequence

from mkd.base.arithmetic import ceil_div, round_up
from mkd.config import PAGE_SIZE, ModelConfig, Precision
from mkd.formats.interface import Format, KvFormat, WeightFormat
from mkd.model.inventory import check_divisible, check_overrides, inventory
from mkd.phase.groups import CacheGroup, cache_groups, formats_held
from mkd.phase.sharding import Split, follows_tokens


def _bytes(format: Format, shape: tuple[int, ...], nominal: bool) -> int:
    return format.nominal_bytes(shape) if nominal else format.stored_bytes(shape)


def matrix_formats(config: ModelConfig, precision: Precision) -> set[WeightFormat]:
    return {tensor.format(config, precision) for tensor in inventory(config) if tensor.is_multiplied}


def state_formats(config: ModelConfig, precision: Precision) -> set[KvFormat]:
    return {precision.state_format(layer, "state") for layer in config.recurrent_layers}


def simulated_formats(config: ModelConfig, precision: Precision) -> list[str]:
    """The names of those in use whose bytes are nominal."""
    formats: list[Format] = [*matrix_formats(config, precision), *config.cached_formats(precision)]
    formats += state_formats(config, precision)
    return sorted({format.name for format in formats if format.is_nominal})


def weight_bytes(
    config: ModelConfig, precisions: Sequence[Precision], devices: int = 1, *, nominal: bool = False
) -> int:
    """On each device, for phases that share those devices. A tensor that they hold alike counts once."""
    check_divisible(config, devices)
    for precision in precisions:
        check_overrides(config, precision)
    return sum(
        _bytes(format, shard, nominal)
        for tensor in inventory(config)
        for format, shard in {
            (tensor.held_format(config, p, devices), tensor.shard(config, p, devices)) for p in precisions
        }
    )


def kv_bytes_per_token(
    config: ModelConfig, precision: Precision, devices: int = 1, token_ways: int = 1, *, nominal: bool = False
) -> int:
    """On each device, for a token that has not left any window and has no wide copy."""
    sizes = group_bytes_per_token(config, precision, devices, token_ways, nominal=nominal)
    return sum(
        size for size, group in zip(sizes, cache_groups(config, precision), strict=True) if not group.copy
    )


@functools.lru_cache(maxsize=64)  # the planner asks for it at every load that it tries
def group_bytes_per_token(
    config: ModelConfig, precision: Precision, devices: int = 1, token_ways: int = 1, *, nominal: bool = False
) -> tuple[int, ...]:
    """On each device, for each cache group. Recurrent state has none: see `slot_bytes`.

    A latent cache has one head, so every device holds all of it, unless it is split.
    """
    ways = Split(0, "kv").ways(config, devices)

    def on_those_devices(group: CacheGroup) -> int:
        total = 0
        for layer in () if group.is_recurrent else group.layers:
            for name, format in formats_held(config, precision, layer, group.copy).items():
                heads, width = config.cached(layer)[name]
                copies = 1 if follows_tokens(name) else token_ways
                total += _bytes(format, (heads // ways, width), nominal) * copies
        return total

    return tuple(ceil_div(on_those_devices(group), token_ways) for group in cache_groups(config, precision))


@functools.lru_cache(maxsize=64)
def slot_bytes(config: ModelConfig, precision: Precision, devices: int = 1, *, nominal: bool = False) -> int:
    """On each device, of one sequence's recurrent state, however long it is."""
    return sum(
        _bytes(precision.state_format(index, name), (heads // devices, *shape), nominal)
        for index, layer in enumerate(config.layer_configs)
        for name, (heads, *shape) in layer.state.items()
    )


def state_values(config: ModelConfig) -> int:
    """Of one sequence in all recurrent layers, without the convolutions' inputs."""
    return sum(math.prod(layer.state["state"]) for layer in config.layer_configs if layer.state)


def tokens_read(group: CacheGroup, context: int) -> int:
    """From this group, by a query at the end of a default page."""
    seen = min(context, group.window or context)
    recent = min(seen, round_up(group.recent, PAGE_SIZE))
    first = min(seen - recent, PAGE_SIZE) if group.has_wide_first_page and seen == context else 0
    return {"first": first, "": seen - recent - first, "recent": recent}[group.copy]


def weights_read(
    config: ModelConfig, precision: Precision, devices: int, tokens: int, *, nominal: bool = False
) -> float:
    """By each device in a step of so many tokens, if every expert is equally likely."""
    experts = config.experts
    fraction_used = 1 - (1 - experts.top_k / experts.count) ** tokens if experts else 1
    return math.fsum(  # plain `sum` rounds differently before Python 3.12
        _bytes(
            tensor.held_format(config, precision, devices), tensor.shard(config, precision, devices), nominal
        )
        * (fraction_used if tensor.is_expert else 1)
        for tensor in inventory(config)
        if tensor.role != "embedding"
    )


def cache_read(
    config: ModelConfig,
    precision: Precision,
    devices: int,
    context: int,
    token_ways: int = 1,
    *,
    nominal: bool = False,
) -> int:
    """By each device, for one query. An indexer reads a key for each choice, and only the chosen latents."""
    token_bytes = list(group_bytes_per_token(config, precision, devices, token_ways, nominal=nominal))
    index_keys, attended = 0, context
    for index, layer in enumerate(config.layer_configs):
        if indexer := layer.indexer:
            format = precision.cached_format(index, "index_keys")
            token_bytes[0] -= _bytes(format, layer.cached["index_keys"], nominal)
            index_keys += _bytes(format, (1, indexer.head_dim), nominal) * (context // indexer.pool)
            attended = min(context, indexer.top_k)
    groups = zip(token_bytes, cache_groups(config, precision), strict=True)
    return index_keys + sum(size * tokens_read(group, attended) for size, group in groups)


def decode_step_bytes(
    config: ModelConfig,
    precision: Precision,
    devices: int,
    rows: int,
    context: int,
    token_ways: int = 1,
    *,
    nominal: bool = False,
) -> float:
    """What each device must move in a decode step. It reads all of a row's state, and writes all of it."""
    placement = config, precision, devices
    a_row = cache_read(*placement, context, token_ways, nominal=nominal)
    a_row += 2 * slot_bytes(*placement, nominal=nominal)
    return weights_read(*placement, rows, nominal=nominal) + rows * a_row
