"""One FP8 scale for each part of a latent cache whose checkpoint has none, which is what files can hold.

With a scale of 1, latents as small as GLM 5.2's lose most of their bits, or become zero.
"""

import math
from collections.abc import Callable, Mapping

from mkd.config import LatentAttention, ModelConfig
from mkd.formats import Matrix
from mkd.formats.codes import FP8_MAX
from mkd.model.inventory import Tensor, inventory
from mkd.model.kv_ranges import decides_ranges, layer_ranges


def derived_scales(
    config: ModelConfig, stored: Mapping[str, float], read: Callable[[Tensor], Matrix]
) -> dict[str, float]:
    """`stored`, with a scale added for each part of a latent cache that has none."""
    shape, scales = config.attention, dict(stored)
    if not isinstance(shape, LatentAttention):
        return scales
    for layer in range(config.layers):
        if all(f"{layer}.{name}" in stored for name in config.cached(layer)):
            continue
        tensors = {t.name: read(t) for t in inventory(config) if t.layer == layer and decides_ranges(t)}
        bounds = {name: range.largest for name, range in layer_ranges(config, tensors).items()}
        if f"{layer}.latents" not in stored:
            bounds["rotary"] = bounds["latents"][:, shape.kv_rank :]
            bounds["latents"] = bounds["latents"][:, : shape.kv_rank]
        scales = {f"{layer}.{name}": _scale_for(bound.max()) for name, bound in bounds.items()} | scales
    return scales


def _scale_for(bound: float) -> float:
    """A power of four: it adds no rounding, and layers with equal scales share one trace."""
    return 4.0 ** math.ceil(math.log(bound / FP8_MAX, 4)) if 0 < bound < math.inf else 1.0
