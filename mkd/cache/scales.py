"""An FP8 cache's scales and centres, as `Weights.kv_scales` lists them and as pages take them.

The keys start with "<layer>.<what is cached>". That alone is a scale, which is 1 where absent, and with
"<layer>.rotary" that part of a latent has its own. With one of `BY_COLUMN` after it, it is a number for each
head's each column.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mkd.config import LatentAttention, ModelConfig
from mkd.formats.codes import FP8_MAX
from mkd.formats.kv_transform import KvTransform, RotatingCentre, as_turns
from mkd.phase.groups import split_name
from mkd.phase.phase_setup import Setup

KvScales = Mapping[str, Any]

BY_COLUMN = ("factors", "centre", "amplitudes", "phases")


def column_scales(config: ModelConfig, kv_scales: KvScales, layer: int, name: str) -> np.ndarray:
    """[heads, width]: what each column is divided by, before any factors."""
    scale = kv_scales.get(f"{layer}.{name}", 1.0)
    scales = np.full(config.cached(layer)[name], scale)
    attention = config.layer_configs[layer].attention
    if isinstance(attention, LatentAttention) and name == "latents":
        scales[:, attention.kv_rank :] = kv_scales.get(f"{layer}.rotary", scale)
    return scales


def scaling(setup: Setup, kv_scales: KvScales, layer: int, key: str) -> tuple[float, KvTransform | None]:
    """The `scale` and the `transform` of one kind of pages.

    A wide copy has the same transform, so that one query scores both alike.
    """
    copy, name = split_name(key)
    if copy:
        return 1.0, scaling(setup, kv_scales, layer, name)[1]
    format = setup.precision.cached_format(layer, name)
    if not format.takes_stored_scales:
        return 1.0, None
    scale, shape = kv_scales.get(f"{layer}.{name}", 1.0), setup.config.cached(layer)[name]
    keys = {part: f"{layer}.{name}.{part}" for part in BY_COLUMN}
    given = {part: np.reshape(kv_scales[key], shape) for part, key in keys.items() if key in kv_scales}
    if format.largest < FP8_MAX:  # a user's format, whose range they would overshoot
        given = {}
    factors = column_scales(setup.config, kv_scales, layer, name) / scale * given.get("factors", 1)
    if not given and (factors == 1).all():
        return scale, None

    def held(part: str) -> Any:
        return (given[part] / factors).astype(np.float32) if part in given else None

    rotating = None
    if "amplitudes" in given:
        frequencies, rates = np.tile(setup.config.layer_configs[layer].rope.frequencies, 2), np.zeros(shape)
        rates[:, : len(frequencies)] = frequencies
        rotating = RotatingCentre(held("amplitudes"), as_turns(given["phases"]), as_turns(rates))  # type: ignore[arg-type]
    return scale, KvTransform(factors.astype(np.float32), held("centre"), rotating)
