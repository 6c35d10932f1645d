"""Operands with a small step still to be taken. A kernel takes it for free, where XLA would need a launch."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mkd.base.interning import interned


class Sum(NamedTuple):
    """Some columns of a product whose parts have yet to be added up."""

    parts: Array  # [parts, tokens, all columns]
    columns: range

    @classmethod
    def of(cls, parts: Array) -> "Sum":
        return cls(parts, range(parts.shape[-1]))

    def cut(self, start: int, stop: int | None = None) -> "Sum":
        return Sum(self.parts, self.columns[start:stop])

    def value(self) -> Array:
        # Plain additions, which XLA folds into whatever reads the sum.
        parts = self.parts[..., self.columns.start : self.columns.stop].astype(jnp.float32)
        return functools.reduce(jnp.add, parts)


class StackedVector(NamedTuple):
    """A norm's gain or a router's bias, as one row of a stack."""

    stack: Array  # float32 [vectors, length]
    row: Any  # int32 [1]

    @classmethod
    def of(cls, vector: "Array | StackedVector") -> "StackedVector":
        return vector if isinstance(vector, StackedVector) else cls(vector[None], np.zeros(1, np.int32))

    def value(self) -> Array:
        return self.stack[0] if len(self.stack) == 1 else self.stack[self.row[0]]


class Packed(struct.PyTreeNode):
    """A pytree that is quick to pass to a jitted function, since a call costs the host time for each array.

    It is flattened once, and many of its leaves lie together in `memory`: an arena, or stacks of vectors.
    """

    memory: Any
    others: tuple[Array, ...]
    # The tree's structure, and for each leaf a slot that finds it in `memory`, or None if it is in `others`.
    plan: tuple[Any, tuple[Any, ...]] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Any, memory: Any, slots: Sequence[Any]) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(leaf for leaf, slot in zip(leaves, slots, strict=True) if not slot)
        return cls(memory, others, interned((structure, tuple(slots))))

    def unpack(self) -> Any:
        structure, slots = self.plan
        others = iter(self.others)
        return structure.unflatten(slot.within(self.memory) if slot else next(others) for slot in slots)
