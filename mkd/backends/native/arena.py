"""Passing many arrays to a jitted function as one.

A call costs JAX a few microseconds for each array, which for a model's matrices is a tenth of a small decode
step. Arrays kept in an arena are still ordinary arrays, but they share one buffer that can go in their place.
Only the native kernels can read them from there: XLA would copy each slice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Sharding

from mkd.backends.deferred import Packed
from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix

LINE = 256  # bytes. Offsets count lines, so that 32 bits reach a terabyte.


class ArenaSlice(struct.PyTreeNode):
    """Stands for an array while tracing. The offset is a value, so that layers still share one trace."""

    memory: Array  # uint8 [lines, LINE]
    line: Array  # uint32 []
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)


class _Slot(NamedTuple):
    """Where an array lies in an arena."""

    line: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def within(self, memory: Array) -> ArenaSlice:
        return ArenaSlice(memory, np.uint32(self.line), self.shape, self.dtype)  # type: ignore[arg-type]


def aligned_memory(size: int) -> np.ndarray:
    """Bytes that a CPU device takes with no copy. NumPy asks for huge pages, and XLA does not."""
    unaligned = np.empty(size + LINE, np.uint8)
    return unaligned[-unaligned.ctypes.data % LINE :][:size]


class Arena:
    """Host memory that one CPU device reads in place."""

    def __init__(self, sizes: list[int]) -> None:
        """With room for arrays of these many bytes."""
        lines = min(sum(ceil_div(size, LINE) for size in sizes), 2**32)
        self._memory = aligned_memory(lines * LINE)
        self._free_line = 0
        self._kept: dict[int, tuple[Array, _Slot]] = {}  # by id; holding an array stops its id being reused

    def reserve(self, size: int) -> np.ndarray:
        """So many bytes to fill, or none if there is no room."""
        room = self._memory[self._free_line * LINE :][:size]
        if len(room) < size:
            return room[:0]
        self._free_line += ceil_div(size, LINE)
        return room

    def on_device(self, values: np.ndarray, sharding: Sharding) -> Array:
        """With no copy. If they lie in what was reserved, `pack` will find them there."""
        array = jax.device_put(values, sharding)
        offset = values.ctypes.data - self._memory.ctypes.data
        if 0 <= offset < self._free_line * LINE:
            self._kept[id(array)] = array, _Slot(offset // LINE, array.shape, array.dtype)
        return array

    def pack(self, tree: Any, sharding: Sharding, is_read_here: Callable[[Matrix], bool]) -> Packed:
        """An edit may have put a kept array in a matrix whose kernels cannot read it here."""
        slots = []
        for held in jax.tree.leaves(tree, is_leaf=lambda held: isinstance(held, Matrix)):
            kept = self._kept if isinstance(held, Matrix) and is_read_here(held) else {}
            slots += [kept[id(leaf)][1] if id(leaf) in kept else None for leaf in jax.tree.leaves(held)]
        filled = self._memory[: self._free_line * LINE].reshape(-1, LINE)
        return Packed.of(tree, jax.device_put(filled, sharding) if any(slots) else None, slots)
