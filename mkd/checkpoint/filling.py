"""Making one tensor as one phase holds it, from stored batches: a few experts at a time, or a whole matrix.

`add` may be called on any thread. `finished` is called on the loader's own, in the order of the inventory, so
that every process of a mesh runs the programs that span it in the same order.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.backends.native import build, loading
from mkd.backends.native.arena import Arena, aligned_memory
from mkd.backends.native.panels import labelled_as_panels
from mkd.checkpoint.conversion import Conversion
from mkd.checkpoint.preparing import Preparation
from mkd.checkpoint.source import requantize
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import Fp8
from mkd.model.inventory import Tensor
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import ALL_AXES, per_device, place


class InHostMemory:
    """For one CPU device, which adopts the memory.

    Each batch is written once, to where it stays. XLA would write it to fresh memory twice, in small pages.
    """

    def __init__(
        self, conversion: Conversion, sharding: NamedSharding, is_in_panels: bool, arena: Arena
    ) -> None:
        self._conversion, self._sharding = conversion, sharding
        self._is_in_panels, self._arena = is_in_panels, arena
        # Now, since a place in the arena is part of each compiled step, and must not depend on timing.
        shapes = conversion.held_format.abstract(conversion.whole)
        self._rooms = {name: arena.reserve(one.size * one.dtype.itemsize) for name, one in shapes.items()}

    def add(self, start: int, stored: Matrix) -> None:
        if self._encoded_natively(start, stored):
            return
        matrix = self._conversion.ready_to_cut(stored)
        target = self._target(start, matrix)
        if self._is_in_panels:
            loading.lay_out(matrix, target)
        else:
            for name, array in matrix.arrays.items():
                target[name][...] = array

    def finished(self) -> Matrix:
        matrix = jax.tree.map(lambda array: self._arena.on_device(array, self._sharding), self._whole)
        return labelled_as_panels(matrix, build.load().panel) if self._is_in_panels else matrix

    def _encoded_natively(self, start: int, stored: Matrix) -> bool:
        format, values = self._conversion.format, np.asarray(stored.codes)
        if not self._is_in_panels or not loading.can_encode(stored.weight_format, format):
            return False
        if not (padding := self._conversion.whole[0] - self._conversion.tensor.shape[0]):
            return loading.encode(values, format, self._target(start, _shaped(format, values.shape)))
        if not isinstance(format, Fp8):  # whose scales the padding shares; others' must be zero
            return False
        # A vocabulary is large, so only its last block of rows is copied to be padded.
        target, blocks = (
            self._target(start, _shaped(format, self._conversion.whole)),
            len(values) // format.rows,
        )
        rows, (codes, scales) = blocks * format.rows, (target["codes"], target["scales"])
        last = np.pad(values[rows:], [(0, padding), (0, 0)])
        is_done = loading.encode(values[:rows], format, {"codes": codes[:rows], "scales": scales[:blocks]})
        return is_done and loading.encode(last, format, {"codes": codes[rows:], "scales": scales[blocks:]})

    def _target(self, start: int, batch: Matrix) -> dict[str, np.ndarray]:
        """Where a batch goes. The first tells the types, since a checkpoint may bring wider scales."""
        if not start:
            arrays = {name: self._room_for(name, array) for name, array in batch.arrays.items()}
            self._whole = Matrix.of(batch.weight_format, arrays)
        whole: dict[str, Any] = self._whole.arrays
        return {name: whole[name][start : start + array.shape[0]] for name, array in batch.arrays.items()}

    def _room_for(self, name: str, batch: Any) -> np.ndarray:
        shape = (self._conversion.whole[0], *batch.shape[1:]) if self._conversion.is_stack else batch.shape
        size, room = math.prod(shape) * batch.dtype.itemsize, self._rooms[name]
        return (room[:size] if size <= len(room) else aligned_memory(size)).view(batch.dtype).reshape(shape)


class OnDevices:
    """Each device gets its shard of a batch as it is stored, and converts it.

    Where a shard would end inside a block, the batch is converted on one device and then cut.
    """

    def __init__(self, conversion: Conversion, mesh: Mesh, preparation: Preparation) -> None:
        self._conversion, self._mesh, self._preparation = conversion, mesh, preparation
        self._sharding = NamedSharding(mesh, preparation.spec)
        self._pieces: dict[jax.Device, list[Matrix]] = {}

    def add(self, start: int, stored: Matrix) -> None:
        if not start:
            self._pieces = {}
        if self._conversion.can_be_by_shard(stored):
            matrices = [
                _requantized_by_shard(one, self._conversion.format) for one in self._placed(start, stored)
            ]
        else:
            matrices = list(self._placed(start, self._conversion.ready_to_cut(stored)))
        # Waiting keeps the reader from running ahead and filling memory with its input.
        for matrix in jax.block_until_ready(matrices):
            for device, shard in _shards(matrix).items():
                self._pieces.setdefault(device, []).append(shard)

    def finished(self) -> Matrix:
        shards = [
            _concatenated(*pieces) if len(pieces) > 1 else pieces[0] for pieces in self._pieces.values()
        ]
        self._pieces = {}
        matrix = jax.tree.map(self._whole, *shards)
        del shards
        return jax.block_until_ready(self._preparation.arranged(matrix))

    def _whole(self, *shards: jax.Array) -> jax.Array:
        shape = tuple(side * ways for side, ways in zip(shards[0].shape, self._conversion.ways, strict=True))
        return jax.make_array_from_single_device_arrays(shape, self._sharding, shards)

    def _placed(self, start: int, batch: Matrix) -> Iterator[Matrix]:
        """On this process's devices alone."""
        mesh, shape = self._mesh, self._conversion.whole
        is_dealt_out = self._conversion.is_stack and self._conversion.ways[0] > 1
        if is_dealt_out and batch.shape[0] < shape[0]:
            for device, index in self._sharding.addressable_devices_indices_map(shape).items():
                if index and start in range(shape[0])[index[0]]:
                    yield _put(batch, Mesh(np.array([[device]]), ALL_AXES), PartitionSpec())
            return
        placed = _put(batch, mesh, self._sharding.spec)
        yield from _shards(placed).values() if mesh.is_multi_process else [placed]


Filling = InHostMemory | OnDevices


def filling(tensor: Tensor, setup: Setup, preparation: Preparation, arena: Arena | None) -> Filling:
    conversion, mesh = Conversion(tensor, setup), setup.mesh
    is_one_cpu = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
    if not is_one_cpu or tensor.role == "vector" or not (preparation.is_plain or preparation.is_in_panels):
        return OnDevices(conversion, mesh, preparation)
    if not arena or not preparation.suits_an_arena:
        arena = Arena([])
    return InHostMemory(conversion, NamedSharding(mesh, preparation.spec), preparation.is_in_panels, arena)


def _shaped(format: WeightFormat, shape: tuple[int, ...]) -> Matrix:
    return Matrix.of(format, format.abstract(shape))


def _put(matrix: Matrix, mesh: Mesh, spec: PartitionSpec) -> Matrix:
    return jax.tree.map(functools.partial(place, mesh=mesh, spec=spec), matrix)


def _shards(matrix: Matrix) -> dict[jax.Device, Matrix]:
    arrays, structure = jax.tree.flatten(matrix)
    return {
        shards[0].device: jax.tree.unflatten(structure, [shard.data for shard in shards])
        for shards in zip(*(array.addressable_shards for array in arrays), strict=True)
    }


@jax.jit
def _concatenated(*batches: Matrix) -> Matrix:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


def _requantized_by_shard(stored: Matrix, format: WeightFormat) -> Matrix:
    sharding: Any = stored.codes.sharding
    if len(sharding.device_set) == 1:
        return requantize(stored, format, 0)
    return _requantizer(format, sharding)(stored)


@functools.cache
def _requantizer(format: WeightFormat, sharding: NamedSharding) -> jax.stages.Wrapped:
    mesh: Any = sharding.mesh
    on_each = per_device(lambda shard: requantize(shard, format, 0), mesh, (sharding.spec,), sharding.spec)
    return jax.jit(on_each, out_shardings=sharding)
