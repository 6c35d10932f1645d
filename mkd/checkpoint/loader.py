"""Building weights on their devices a tensor at a time, so that no wide copy is ever kept."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from mkd.backends.native.arena import Arena
from mkd.cache.scales import KvScales
from mkd.checkpoint.preparing import Made, Preparation, joined_layer, matrix_use
from mkd.checkpoint.shards import with_own_shards
from mkd.checkpoint.source import Source, convert
from mkd.config import Precision
from mkd.errors import OptionError
from mkd.formats import Matrix, quantize
from mkd.formats.conformance import check_round_trip
from mkd.formats.simulated import SimulatedWeights
from mkd.formats.weights import BuiltIn
from mkd.model.inventory import Tensor, check_divisible, check_overrides, inventory
from mkd.model.kv_ranges import decides_ranges, fitted, layer_ranges
from mkd.model.weights import Weights, assemble
from mkd.phase.phase_setup import MatrixUse, Setup
from mkd.phase.sharding import place

Track = Callable[[Sequence[Tensor]], Iterable[Tensor]]  # shows progress


def load_weights(
    source: Source,
    setups: Sequence[Setup],
    arena: Arena,
    track: Track,
    decode: Precision,
) -> list[Weights]:
    """Weights for each setup, the first's in `arena`. A tensor that two of them hold alike is one buffer.

    An FP8 cache is fitted to what `decode` is made from, so a process that holds one phase fits it alike.
    """
    config = source.config
    layers: list[dict[int | None, dict[str, Any]]] = [{} for _ in setups]
    kv_scales: KvScales = source.kv_scales
    deciding: dict[str, Matrix] = {}  # the embedding waits here for the first layer
    for index, tensors in itertools.groupby(track(inventory(config)), lambda tensor: tensor.layer):
        values = {}
        for tensor in tensors:
            formats = [tensor.format(config, setup.precision) for setup in setups]
            if decides_ranges(tensor):
                *stored, deciding[tensor.name] = source.read(
                    tensor, [*formats, tensor.format(config, decode)]
                )
            else:
                stored = list(source.read(tensor, formats))
            values[tensor] = _held(tensor, stored, setups, arena)
        made: Made = {}
        for which, setup in enumerate(setups):
            layers[which][index] = joined_layer({t: held[which] for t, held in values.items()}, setup, made)
        if index is not None:
            kv_scales = fitted(config, kv_scales, index, layer_ranges(config, index, deciding))
            deciding = {}
    return [assemble(held, setup, kv_scales) for held, setup in zip(layers, setups, strict=True)]


def load_tensor(source: Source, tensor: Tensor, setups: Sequence[Setup]) -> list[Any]:
    """The tensor as each setup holds it."""
    formats = [tensor.format(setup.config, setup.precision) for setup in setups]
    return _held(tensor, source.read(tensor, formats), setups, None)


def _held(
    tensor: Tensor, sources: Sequence[Matrix], setups: Sequence[Setup], arena: Arena | None
) -> list[Any]:
    placed: dict[Any, Matrix] = {}
    held = []
    for setup, stored in zip(setups, sources, strict=True):
        preparation = Preparation(tensor, setup)
        key = preparation.placement
        if key not in placed:
            put = functools.partial(place, mesh=setup.mesh, spec=preparation.spec)
            matrix = jax.tree.map(put, _cut(tensor, _converted(tensor, stored, setup), setup))
            # Waiting keeps the reader from running ahead and filling memory with its input.
            placed[key] = jax.block_until_ready(preparation.arranged(matrix))
            if arena and setup is setups[0]:
                placed[key] = preparation.kept_in(arena, placed[key])
        held.append(preparation.labelled(placed[key]))
    return held


def _converted(tensor: Tensor, stored: Matrix, setup: Setup) -> Matrix:
    format = tensor.format(setup.config, setup.precision)
    if isinstance(format, SimulatedWeights) and format.differs_by_place:
        matrix = _simulated_in_place(tensor, stored, format)
    else:
        matrix = convert(tensor, stored, format)
    # The vocabulary's padding is never read, so a format may divide by its zeros.
    if not isinstance(format, BuiltIn) and not jnp.isfinite(matrix.dequantize()[: tensor.shape[0]]).all():
        raise OptionError(f"in the format {format}, {tensor.path} has values that are not finite")
    return matrix


def _simulated_in_place(tensor: Tensor, stored: Matrix, format: SimulatedWeights) -> Matrix:
    def simulated(one: Matrix, expert: int | None) -> Matrix:
        return quantize(format.simulated.rounded(one.dequantize(), expert), format.wide)

    if len(stored.shape) < 3:
        return simulated(stored, None)
    parts = [
        simulated(jax.tree.map(operator.itemgetter(index), stored), index if tensor.is_expert else None)
        for index in range(stored.shape[0])
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


def matrix_uses(setup: Setup) -> list[MatrixUse]:
    """Every distinct way in which a step multiplies by a weight."""
    return list(
        dict.fromkeys(matrix_use(t, setup) for t in _one_of_each_kind(setup).values() if t.is_multiplied)
    )


def abstract_weights(setup: Setup) -> Weights:
    """The weights with a sharded `jax.ShapeDtypeStruct` for each array, for compiling without data."""
    by_kind = {kind: _abstract(tensor, setup) for kind, tensor in _one_of_each_kind(setup).items()}
    made: Made = {}
    layers = {
        index: joined_layer({tensor: by_kind[_kind(tensor, setup)] for tensor in tensors}, setup, made)
        for index, tensors in itertools.groupby(inventory(setup.config), lambda tensor: tensor.layer)
    }
    return assemble(layers, setup, {})


def _kind(tensor: Tensor, setup: Setup) -> Hashable:
    """Tensors of one kind are held alike."""
    return tensor.name, tensor.shape, *(one.format(setup.config, setup.precision) for one in tensor.siblings)


def _one_of_each_kind(setup: Setup) -> dict[Hashable, Tensor]:
    check_divisible(setup.config, setup.mesh.size)
    check_overrides(setup.config, setup.precision)
    kinds: dict[Hashable, Tensor] = {}
    for tensor in inventory(setup.config):
        kinds.setdefault(_kind(tensor, setup), tensor)
    return kinds


def _abstract(tensor: Tensor, setup: Setup) -> Any:
    format = tensor.held_format(*setup.placement)
    whole, shard = _whole_and_shard(tensor, setup)
    if not isinstance(format, BuiltIn) and not format.differs_by_place:
        check_round_trip(format, shard)
    preparation = Preparation(tensor, setup)

    def build() -> Matrix:
        arrays = jax.tree.map(jnp.zeros_like, format.abstract_in_shards(whole, shard))
        return preparation.arranged(Matrix.of(format.stored_as, arrays))

    sharding = NamedSharding(setup.mesh, preparation.spec)
    shapes = jax.tree.map(lambda array: array.update(sharding=sharding), jax.eval_shape(build))
    return preparation.labelled(shapes)


def _whole_and_shard(tensor: Tensor, setup: Setup) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tensor.held_shape(setup.mesh.size), tensor.shard(*setup.placement)


def _cut(tensor: Tensor, matrix: Matrix, setup: Setup) -> Matrix:
    if tensor.role == "vector":
        return matrix
    held = tensor.held_format(*setup.placement)
    format = matrix.weight_format if tensor.keeps_stored_width(held) else held.stored_as
    return with_own_shards(tensor.path, matrix, format, *_whole_and_shard(tensor, setup))
