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


class Arena:
    """Host memory that one CPU device reads in place."""

    def __init__(self, sizes: list[int]) -> None:
        """With room for arrays of these many bytes."""
        lines = min(sum(ceil_div(size, LINE) for size in sizes), 2**32)
        unaligned = np.empty((lines + 1) * LINE, np.uint8)
        self._memory = unaligned[-unaligned.ctypes.data % LINE :][: lines * LINE]
        self._free_line = 0
        self._kept: dict[int, tuple[Array, _Slot]] = {}  # by id; holding an array stops its id being reused

    def keep(self, array: Array) -> Array:
        """An equal array inside the arena, or the same one if there is no room."""
        room = self._memory[self._free_line * LINE :][: array.nbytes]
        if len(room) < array.nbytes:
            return array
        view = room.view(array.dtype).reshape(array.shape)
        view[...] = array
        kept = jax.device_put(view, array.sharding)
        self._kept[id(kept)] = kept, _Slot(self._free_line, array.shape, array.dtype)
        self._free_line += ceil_div(array.nbytes, LINE)
        return kept

    def pack(self, tree: Any, sharding: Sharding, is_read_here: Callable[[Matrix], bool]) -> Packed:
        """An edit may have put a kept array in a matrix whose kernels cannot read it here."""
        slots = []
        for held in jax.tree.leaves(tree, is_leaf=lambda held: isinstance(held, Matrix)):
            kept = self._kept if isinstance(held, Matrix) and is_read_here(held) else {}
            slots += [kept[id(leaf)][1] if id(leaf) in kept else None for leaf in jax.tree.leaves(held)]
        filled = self._memory[: self._free_line * LINE].reshape(-1, LINE)
        return Packed.of(tree, jax.device_put(filled, sharding) if any(slots) else None, slots)
