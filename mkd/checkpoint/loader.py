"""Building weights on their devices a tensor at a time, so that no wide copy is ever kept."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd import backends
from mkd.backends import Backend
from mkd.backends.backend import keep_plain
from mkd.backends.native.arena import Arena
from mkd.cache.scales import KvScales
from mkd.checkpoint.joining import Made, joined_layer
from mkd.checkpoint.shards import abstract_with_own_shards, with_own_shards
from mkd.checkpoint.source import Source, convert
from mkd.config import Precision
from mkd.errors import OptionError
from mkd.formats import Matrix, WeightFormat
from mkd.formats.conformance import check_round_trip
from mkd.formats.weights import BuiltIn
from mkd.model.inventory import Tensor, check_divisible, check_overrides, inventory
from mkd.model.kv_ranges import decides_ranges, fitted, layer_ranges
from mkd.model.weights import Weights, assemble
from mkd.phase.phase_setup import MatrixUse, Setup
from mkd.phase.sharding import per_device, place, undone_by_shard


def load_weights(
    source: Source,
    setups: Sequence[Setup],
    arena: Arena,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]],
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
            kv_scales = fitted(config, kv_scales, index, layer_ranges(config, deciding))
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
        backend = _backend_of(tensor, setup)
        spec = tensor.partition(*setup.placement)
        key = (_held_format(tensor, setup), setup.mesh, spec, backend and backend.arrange)
        if key not in placed:
            put = functools.partial(place, mesh=setup.mesh, spec=spec)
            matrix = jax.tree.map(put, _cut(tensor, _converted(tensor, stored, setup), setup))
            # Waiting keeps the reader from running ahead and filling memory with its input.
            placed[key] = jax.block_until_ready(_arranged(tensor, matrix, setup, backend))
            is_whole = not tensor.has_column_order(setup.config, setup.precision)  # else XLA slices it
            if arena and setup is setups[0] and is_whole and _suits_an_arena(placed[key], backend, setup):
                placed[key] = jax.tree.map(arena.keep, placed[key])
        held.append(_labelled(tensor, placed[key], setup, backend))
    return held


def _converted(tensor: Tensor, stored: Matrix, setup: Setup) -> Matrix:
    format = tensor.format(setup.config, setup.precision)
    matrix = convert(tensor, stored, format)
    # The vocabulary's padding is never read, so a format may divide by its zeros.
    if not isinstance(format, BuiltIn) and not jnp.isfinite(matrix.dequantize()[: tensor.shape[0]]).all():
        raise OptionError(f"in the format {format}, {tensor.path} has values that are not finite")
    return matrix


def arena_for(abstract: Weights) -> Arena:
    """Room for the matrices that kernels can read from an arena. Most backends have none."""
    matrices = [
        matrix
        for _, matrix in abstract.matrices()
        if _suits_an_arena(matrix, backends.get(matrix.backend), abstract.setup)
    ]
    return Arena([leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(matrices)])


def _suits_an_arena(matrix: Matrix, backend: Backend | None, setup: Setup) -> bool:
    return bool(backend and backend.reads_arena) and setup.mesh.size == 1 and matrix.layout != "plain"


def matrix_uses(setup: Setup) -> list[MatrixUse]:
    """Every distinct way in which a step multiplies by a weight."""
    return list(dict.fromkeys(_use(t, setup) for t in _one_of_each_kind(setup).values() if t.is_multiplied))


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
    format, (whole, shard) = _held_format(tensor, setup), _whole_and_shard(tensor, setup)
    if not isinstance(format, BuiltIn):
        check_round_trip(format, shard)
    backend = _backend_of(tensor, setup)

    def build() -> Matrix:
        arrays = abstract_with_own_shards(format, whole, shard)
        blank = Matrix.of(format.stored_as, {name: jnp.zeros(*array) for name, array in arrays.items()})
        return _arranged(tensor, blank, setup, backend)

    sharding = NamedSharding(setup.mesh, tensor.partition(*setup.placement))
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), jax.eval_shape(build)
    )
    return _labelled(tensor, shapes, setup, backend)


def _held_format(tensor: Tensor, setup: Setup) -> WeightFormat:
    return tensor.held_format(*setup.placement)


def _whole_and_shard(tensor: Tensor, setup: Setup) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tensor.held_shape(setup.mesh.size), tensor.share(*setup.placement)


def _cut(tensor: Tensor, matrix: Matrix, setup: Setup) -> Matrix:
    if tensor.role == "vector":
        return matrix
    held = _held_format(tensor, setup)
    format = matrix.weight_format if tensor.keeps_stored_width(held) else held.stored_as
    return with_own_shards(tensor.path, matrix, format, *_whole_and_shard(tensor, setup))


def _use(tensor: Tensor, setup: Setup) -> MatrixUse:
    # A layer's three stacks of experts are one operation, so all go by the gate.
    shard = tensor.share(*setup.placement)
    if tensor.name == "expert_down":
        shard = shard[0], shard[2], shard[1]
    return MatrixUse(_held_format(tensor, setup).stored_as, shard, tensor.is_expert, tensor.role == "router")


def _backend_of(tensor: Tensor, setup: Setup) -> Backend | None:
    if not tensor.is_multiplied:
        return None
    return setup.matrix_backend([_use(one, setup) for one in tensor.siblings], tensor.name)


def _arranged(tensor: Tensor, matrix: Matrix, setup: Setup, backend: Backend | None) -> Matrix:
    if not backend or backend.arrange is keep_plain:
        return matrix
    return _arranger(backend, setup.mesh, tensor.partition(*setup.placement))(matrix)


@functools.cache
def _arranger(backend: Backend, mesh: Mesh, spec: PartitionSpec) -> Callable[[Matrix], Matrix]:
    arrange = per_device(lambda matrix: backend.arrange(matrix), mesh, (spec,), spec)
    return jax.jit(arrange, out_shardings=NamedSharding(mesh, spec))


def _labelled(tensor: Tensor, matrix: Matrix, setup: Setup, backend: Backend | None) -> Any:
    if not backend:
        return matrix.codes
    use = dataclasses.replace(_use(tensor, setup), format=matrix.weight_format)
    return undone_by_shard(matrix, setup.mesh, tensor.partition(*setup.placement)).replace(
        backend=backends.label(backend), activations=setup.matrix_case(use, backend).activations
    )
