"""Building weights on their devices, several tensors at a time, so that no wide copy is ever kept.

Each thread takes one tensor from its files to its devices, so one thread's reading overlaps another's
converting. Tensors are finished in order, and a tensor begins only if the host has room for it.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from mkd.backends.native.arena import Arena
from mkd.base import jax_settings, threads
from mkd.cache.scales import KvScales
from mkd.checkpoint.filling import Filling, filling
from mkd.checkpoint.preparing import Made, Preparation, joined_layer, matrix_use
from mkd.checkpoint.source import ParallelSource, Source, batch_values, slice_of
from mkd.checkpoint.stacks import UnlikeExpertsError
from mkd.config import Precision
from mkd.formats import Matrix
from mkd.formats.conformance import check_round_trip
from mkd.formats.weights import BuiltIn
from mkd.model.inventory import Tensor, check_divisible, check_overrides, inventory
from mkd.model.kv_ranges import decides_ranges, fitted, layer_ranges
from mkd.model.weights import Weights, assemble
from mkd.phase.phase_setup import MatrixUse, Setup

Track = Callable[[Sequence[Tensor]], Iterable[Tensor]]  # shows progress

MOST_THREADS = 16
HOST_BYTES_PER_THREAD = 512 << 20  # of what has been read and is not yet a weight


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
    loads = (
        _Load(source, tensor, setups, arena, decode if decides_ranges(tensor) else None)
        for tensor in inventory(config)
    )
    count = min(max(threads.usable_cores(), 2), MOST_THREADS)
    with contextlib.closing(threads.in_order(loads, count, count * HOST_BYTES_PER_THREAD)) as done:
        for index, tensors in itertools.groupby(track(inventory(config)), lambda tensor: tensor.layer):
            values = {}
            for tensor in tensors:
                load = next(done)
                values[tensor] = load.held()
                if load.deciding:
                    deciding[tensor.name] = load.deciding
            made: Made = {}
            for which, setup in enumerate(setups):
                own = {tensor: held[which] for tensor, held in values.items()}
                layers[which][index] = joined_layer(own, setup, made)
            if index is not None:
                kv_scales = fitted(config, kv_scales, index, layer_ranges(config, index, deciding))
                deciding = {}
    return [assemble(held, setup, kv_scales) for held, setup in zip(layers, setups, strict=True)]


def load_tensor(source: Source, tensor: Tensor, setups: Sequence[Setup]) -> list[Any]:
    """The tensor as each setup holds it."""
    load = _Load(source, tensor, setups)
    load.run(threading.Event())
    return load.held()


class _Load:
    """One tensor on its way from a source to each setup: a `threads.Job`."""

    def __init__(
        self,
        source: Source,
        tensor: Tensor,
        setups: Sequence[Setup],
        arena: Arena | None = None,
        fitted_to: Precision | None = None,
    ) -> None:
        self._source, self._tensor = source, tensor
        self._formats = [tensor.format(setup.config, setup.precision) for setup in setups]
        # A user's code stays on the user's thread, and is given whole tensors.
        self.is_for_any_thread = all(isinstance(format, BuiltIn) for format in self._formats)
        self._experts_at_once = _experts_at_once(tensor, setups) if self.is_for_any_thread else None
        if fitted_to:
            self._formats.append(tensor.format(source.config, fitted_to))
        self._is_deciding = fitted_to is not None
        self.deciding: Matrix | None = None  # what `fitted_to` is made from
        self._preparations = [Preparation(tensor, setup) for setup in setups]
        placements = [preparation.placement for preparation in self._preparations]
        # For each setup, the first that holds it alike.
        self._firsts = list(map(placements.index, placements))
        self._fillings: dict[int, Filling] = {
            which: filling(tensor, setups[which], self._preparations[which], None if which else arena)
            for which in sorted(set(self._firsts))
        }
        self._stored = None if isinstance(source, ParallelSource) else source.read(tensor, self._formats)
        self.size = self._host_bytes()

    def run(self, stop: threading.Event) -> None:
        try:
            self._fill(self._batches(self._streaming_source()), stop)
        except UnlikeExpertsError:
            self._fill(self._batches(None), stop)

    def held(self) -> list[Any]:
        finished = {which: one.finished() for which, one in self._fillings.items()}
        pairs = zip(self._preparations, self._firsts, strict=True)
        return [preparation.labelled(finished[first]) for preparation, first in pairs]

    @jax_settings.running
    def _fill(self, batches: Iterable[tuple[int, Sequence[Matrix]]], stop: threading.Event) -> None:
        for start, batch in batches:
            if stop.is_set():
                return
            for which, one in self._fillings.items():
                one.add(start, batch[which])

    def _batches(self, streaming: ParallelSource | None) -> Iterator[tuple[int, Sequence[Matrix]]]:
        """Each with the first expert that it holds, and then for each format."""
        tensor, count = self._tensor, self._experts_at_once
        if streaming and count:
            for index, batch in enumerate(streaming.read_experts(tensor, count)):
                yield index * count, [batch] * len(self._formats)
            return
        stored, self._stored = self._stored or self._source.read(tensor, self._formats), None
        if self._is_deciding:
            self.deciding = stored[-1]
        if not count:
            yield 0, stored
            return
        for start in range(0, tensor.shape[0], count):
            yield start, [slice_of(matrix, start, count) for matrix in stored]

    def _streaming_source(self) -> ParallelSource | None:
        source = self._source
        can_stream = isinstance(source, ParallelSource) and source.is_stored_by_expert(self._tensor)
        return source if can_stream and self._experts_at_once else None  # type: ignore[return-value]

    def _host_bytes(self) -> int:
        """What is yet to be read is taken to be BF16. Of a stream, the scales wait for its hash."""
        if self._stored:
            return sum({id(array): array.nbytes for array in jax.tree.leaves(self._stored)}.values())
        values = math.prod(self._tensor.shape)
        if self._experts_at_once and self._streaming_source():
            return 2 * values * self._experts_at_once // self._tensor.shape[0] + values // 16
        return 2 * values


def _experts_at_once(tensor: Tensor, setups: Sequence[Setup]) -> int | None:
    """Batches are all alike, so one program converts them, and experts that are dealt out share a device."""
    if len(tensor.shape) < 3:
        return None
    most = min(batch_values(setup.mesh.local_devices) for setup in setups) // math.prod(tensor.shape[1:])
    if tensor.shape[0] <= most:
        return tensor.shape[0]
    common = math.gcd(*(tensor.shard(*setup.placement)[0] for setup in setups))
    return max((count for count in range(1, most + 1) if common % count == 0), default=1)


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
    whole, shard = tensor.held_shape(setup.mesh.size), tensor.shard(*setup.placement)
    if not isinstance(format, BuiltIn) and not format.differs_by_place:
        check_round_trip(format, shard)
    preparation = Preparation(tensor, setup)

    def build() -> Matrix:
        arrays = jax.tree.map(jnp.zeros_like, format.abstract_in_shards(whole, shard))
        return preparation.arranged(Matrix.of(format.stored_as, arrays))

    sharding = NamedSharding(setup.mesh, preparation.spec)
    shapes = jax.tree.map(lambda array: array.update(sharding=sharding), jax.eval_shape(build))
    return preparation.labelled(shapes)
