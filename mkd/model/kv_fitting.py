"""Choosing an FP8 cache's centres and factors, so that no input can saturate it and no column is too small.

Pages that need neither are left as they are, with the checkpoint's scale or with 1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mkd.cache.scales import BY_COLUMN, KvScales, column_scales
from mkd.config import ModelConfig
from mkd.formats.codes import FP8_MAX
from mkd.model.kv_ranges import Range

_SMALLEST_TYPICAL = 2**-2  # FP8 loses bits below 2**-6, and real inputs can give less than typical ones
_FITTED_RADIUS = FP8_MAX / 2
_MOST_OCTAVES = 60


def fitted(config: ModelConfig, kv_scales: KvScales, layer: int, ranges: Mapping[str, Range]) -> KvScales:
    """`kv_scales`, with what this layer needs in place of what it had."""
    scales = dict(kv_scales)
    for name, range in ranges.items():
        for part in BY_COLUMN:
            scales.pop(f"{layer}.{name}.{part}", None)
        for part, array in _by_column(range, column_scales(config, scales, layer, name)).items():
            scales[f"{layer}.{name}.{part}"] = tuple(array.ravel().tolist())
    return scales


def _by_column(range: Range, scales: np.ndarray) -> dict[str, Any]:
    if not all(np.isfinite(array).all() for array in range):
        return {}
    parts, radius, typical = {}, range.radius / scales, range.typical / scales
    is_used = radius > 0
    if (radius > FP8_MAX).any() or (typical[is_used] < _SMALLEST_TYPICAL).any():
        # Powers of two add no rounding of their own.
        octaves = np.ceil(np.log2(np.where(is_used, radius / _FITTED_RADIUS, 1)))
        parts["factors"] = 2 ** octaves.clip(-_MOST_OCTAVES, _MOST_OCTAVES)
    if range.constant.any():
        parts["centre"] = _coarse(range.constant)
    if range.rotating.any():
        parts["amplitudes"] = _coarse(np.abs(range.rotating))
        parts["phases"] = np.round(np.angle(range.rotating), 3)
    return parts


def _coarse(values: np.ndarray) -> np.ndarray:
    """To ten bits, so that machines whose sums differ in the last place still choose alike."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.rint(mantissas * 2**10), exponents - 10)
