"""Bytes, from shapes alone. The planner reports these figures and the engine sizes its pools with them.

A simulated format has two sizes. Plans and reports count its nominal bytes, and the engine its real ones.
"""

import functools
import math
from collections.abc import Sequence

from mkd.base.arithmetic import ceil_div
from mkd.cache.groups import cache_groups
from mkd.config import ModelConfig, Precision
from mkd.formats.interface import Format, WeightFormat
from mkd.model.inventory import check_divisible, check_overrides, inventory
from mkd.phase.sharding import Split, follows_tokens


def _bytes(format: Format, shape: tuple[int, ...], nominal: bool) -> int:
    return format.nominal_bytes(shape) if nominal else format.stored_bytes(shape)


def matrix_formats(config: ModelConfig, precision: Precision) -> set[WeightFormat]:
    return {tensor.format(config, precision) for tensor in inventory(config) if tensor.is_multiplied}


def simulated_formats(config: ModelConfig, precision: Precision) -> list[str]:
    """The names of those in use whose bytes are nominal."""
    formats = (*matrix_formats(config, precision), *config.cached_formats(precision))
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
    """On each device, for a token that has not left any window."""
    return sum(group_bytes_per_token(config, precision, devices, token_ways, nominal=nominal))


@functools.lru_cache(maxsize=64)  # the planner asks for it at every load that it tries
def group_bytes_per_token(
    config: ModelConfig, precision: Precision, devices: int = 1, token_ways: int = 1, *, nominal: bool = False
) -> tuple[int, ...]:
    """On each device, for each cache group.

    A latent cache has one head, so every device holds all of it, unless it is split.
    """
    ways = Split(0, "kv").ways(config, devices)

    def on_those_devices(layers: Sequence[int]) -> int:
        return sum(
            _bytes(precision.cached_format(layer, name), (heads // ways, width), nominal)
            * (1 if follows_tokens(name) else token_ways)
            for layer in layers
            for name, (heads, width) in config.cached(layer).items()
        )

    return tuple(ceil_div(on_those_devices(group.layers), token_ways) for group in cache_groups(config))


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
    """What each device must read in a decode step, if every expert is equally likely."""
    experts = config.experts
    fraction_used = 1 - (1 - experts.top_k / experts.count) ** rows if experts else 1
    weights = math.fsum(  # plain `sum` rounds differently before Python 3.12
        _bytes(
            tensor.held_format(config, precision, devices), tensor.shard(config, precision, devices), nominal
        )
        * (fraction_used if tensor.is_expert else 1)
        for tensor in inventory(config)
        if tensor.role != "embedding"
    )
    token_bytes = group_bytes_per_token(config, precision, devices, token_ways, nominal=nominal)
    indexers = {n: layer.indexer for n, layer in enumerate(config.layer_configs) if layer.indexer}
    if indexers:  # all index keys are read, but only the selected latents
        index_keys = sum(
            _bytes(precision.cached_format(layer, "index_keys"), (1, indexer.head_dim), nominal)
            for layer, indexer in indexers.items()
        )
        selected = min(context, indexers[0].top_k)
        return weights + rows * (index_keys * context + (sum(token_bytes) - index_keys) * selected)
    attended = [min(context, group.window or context) for group in cache_groups(config)]
    return weights + rows * sum(size * tokens for size, tokens in zip(token_bytes, attended, strict=True))
