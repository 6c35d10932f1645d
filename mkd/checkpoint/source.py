"""Where tensors and KV scales come from, and how a stored tensor becomes the format that was asked for."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from mkd.config import LatentAttention, ModelConfig
from mkd.formats import Matrix, WeightFormat, quantize
from mkd.formats.codes import FP8_MAX
from mkd.formats.weights import F32, BuiltIn
from mkd.model.inventory import Tensor, inventory
from mkd.model.kv_ranges import decides_ranges, layer_ranges

# Of a stack of experts at a time, for each device. On a CPU, temporaries this small are recycled by malloc,
# and larger ones are mapped afresh, which costs more than the arithmetic. Elsewhere the calls cost most.
CPU_BATCH_VALUES, ACCELERATOR_BATCH_VALUES = 1 << 21, 1 << 24


class Source(Protocol):
    """Where a model's tensors are read from: a checkpoint, or a random number generator."""

    config: ModelConfig
    kv_scales: dict[str, float]

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        """For each format, the stored matrix from which to make it, in the plain layout."""
        ...


class IdentifiedSource(Source, Protocol):
    """A source that a model is loaded from, and which can therefore be identified."""

    def fingerprint(self) -> bytes:
        """It covers every weight as it was read, and is the same wherever the same weights lie."""
        ...


@runtime_checkable
class ParallelSource(Source, Protocol):
    """A source that several threads may read at once, and that has one matrix for all formats."""

    def is_stored_by_expert(self, tensor: Tensor) -> bool: ...

    def read_experts(self, tensor: Tensor, count: int) -> Iterator[Matrix]:
        """Such a stack, so many experts at a time. It may raise `UnlikeExpertsError`."""
        ...


def batch_values(devices: Sequence[jax.Device]) -> int:
    """How many values to convert in one call on these devices."""
    return len(devices) * (CPU_BATCH_VALUES if devices[0].platform == "cpu" else ACCELERATOR_BATCH_VALUES)


def slice_of(stack: Matrix, start: int, count: int) -> Matrix:
    return jax.tree.map(lambda array: array[start : start + count], stack)


def is_kept_as_stored(tensor: Tensor, stored: Matrix, format: WeightFormat) -> bool:
    is_wider = tensor.keeps_stored_width(format) and stored.weight_format == F32
    return is_wider or format.can_adopt(stored.weight_format)


def convert(tensor: Tensor, stored: Matrix, format: WeightFormat) -> Matrix:
    """`stored` in `format`. Codes that are already in it are kept as they are."""
    if is_kept_as_stored(tensor, stored, format):
        return stored
    is_built_in = isinstance(format, BuiltIn)
    if len(stored.shape) < 3:
        # A user's blocks may be several rows high, and only the padded vocabulary is sure to fill them.
        needs_padding = not is_built_in and format.short_block(stored.shape)
        return requantize(stored, format, tensor.held_shape(1)[0] - tensor.shape[0] if needs_padding else 0)
    # A user's format gets one matrix at a time, so that a scale for the whole of it means what it says.
    most = batch_values(jax.local_devices()[:1]) // math.prod(stored.shape[1:])
    step = max(most, 1) if is_built_in else 1
    if stored.shape[0] <= step:
        return requantize(stored, format, 0)
    parts = [requantize(slice_of(stored, at, step), format, 0) for at in range(0, stored.shape[0], step)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@functools.partial(jax.jit, static_argnums=(1, 2))
def requantize(stored: Matrix, format: WeightFormat, added_rows: int) -> Matrix:
    values = stored.dequantize()
    return quantize(jnp.pad(values, [(0, added_rows), (0, 0)]) if added_rows else values, format)


def derived_scales(
    config: ModelConfig, stored: Mapping[str, float], read: Callable[[Tensor], Matrix]
) -> dict[str, float]:
    """`stored`, with one FP8 scale added for each part of a latent cache that has none.

    With a scale of 1, latents as small as GLM 5.2's lose most of their bits, or become zero.
    """
    scales = dict(stored)
    for layer in range(config.layers):
        shape = config.layer_configs[layer].attention
        if not isinstance(shape, LatentAttention) or all(
            f"{layer}.{name}" in stored for name in config.cached(layer)
        ):
            continue
        tensors = {t.name: read(t) for t in inventory(config) if t.layer == layer and decides_ranges(t)}
        bounds = {name: range.largest for name, range in layer_ranges(config, layer, tensors).items()}
        if f"{layer}.latents" not in stored:
            bounds["rotary"] = bounds["latents"][:, shape.kv_rank :]
            bounds["latents"] = bounds["latents"][:, : shape.kv_rank]
        scales = {
            f"{layer}.{name}": _scale_for(bound.max()) for name, bound in bounds.items() if bound.size
        } | scales
    return scales


def _scale_for(bound: float) -> float:
    """A power of four: it adds no rounding, and layers with equal scales share one trace."""
    return 4.0 ** math.ceil(math.log(bound / FP8_MAX, 4)) if 0 < bound < math.inf else 1.0
