"""FP8 scales for a latent cache whose checkpoint has none, from bounds that its weights imply.

With a scale of 1, latents as small as GLM 5.2's lose most of their bits, or become zero.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from mkd.config import LatentAttention, ModelConfig
from mkd.formats import Matrix
from mkd.formats.codes import FP8_MAX
from mkd.model.inventory import Tensor, inventory

_NEEDED = ("attention_norm", "kv_down", "kv_down_norm", "index_k_norm", "index_k_bias")


def derived_scales(
    config: ModelConfig, stored: Mapping[str, float], read: Callable[[Tensor], Matrix]
) -> dict[str, float]:
    """`stored`, with a scale added for each part of a latent cache that has none."""
    shape, scales = config.attention, dict(stored)
    if not isinstance(shape, LatentAttention):
        return scales
    turning = math.sqrt(2) * config.rope.magnitude  # the most by which RoPE can grow one of a pair
    for layer in range(config.layers):
        if all(f"{layer}.{name}" in stored for name in config.cached(layer)):
            continue
        tensors = (tensor for tensor in inventory(config) if tensor.layer == layer and tensor.name in _NEEDED)
        values = {tensor.name: np.asarray(read(tensor).dequantize(), np.float64) for tensor in tensors}
        bounds = {}
        if f"{layer}.latents" not in stored:
            # A normalised vector of n values has length sqrt(n), and that bounds its product with any row.
            bounds["latents"] = math.sqrt(shape.kv_rank) * np.abs(values["kv_down_norm"]).max()
            rows = values["kv_down"][shape.kv_rank :] * values["attention_norm"]
            bounds["rotary"] = math.sqrt(config.hidden) * np.linalg.norm(rows, axis=1).max() * turning
        if "index_k_norm" in values:
            gain, bias = np.abs(values["index_k_norm"]), np.abs(values["index_k_bias"])
            bounds["index_keys"] = (math.sqrt(len(gain)) * gain + bias).max() * turning
        scales = {f"{layer}.{name}": _scale_for(bound) for name, bound in bounds.items()} | scales
    return scales


def _scale_for(bound: float) -> float:
    """A power of four: it adds no rounding, and layers with equal scales share one trace."""
    return 4.0 ** math.ceil(math.log(bound / FP8_MAX, 4)) if 0 < bound < math.inf else 1.0
