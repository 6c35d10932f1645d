"""Passing a model's many small vectors to a jitted function as a few arrays.

A call costs the host time for each array on each device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd import backends
from mkd.backends import native
from mkd.backends.deferred import Packed, StackedVector
from mkd.backends.native.arena import Arena
from mkd.formats import Matrix
from mkd.model.weights import Weights

# Those that the decoder hands to a kernel as they are. XLA would compile a slice of any other once a layer.
_STACKED = ("attention_norm", "mlp_norm", "q_down_norm", "kv_down_norm", "router_bias")


class _Slot(NamedTuple):
    """Where a vector lies: in the stack of those of its length."""

    length: int
    row: int

    def within(self, stacks: dict[int, Array]) -> StackedVector:
        return StackedVector(stacks[self.length], np.array([self.row], np.int32))


def stacked(weights: Weights) -> Packed:
    """Its leaves may be shapes with no data."""
    vectors: dict[int, list[Any]] = {}
    slots: list[_Slot | None] = []
    for path, leaf in jax.tree.leaves_with_path(weights):
        if getattr(path[-1], "key", None) in _STACKED:
            alike = vectors.setdefault(leaf.size, [])
            slots.append(_Slot(leaf.size, len(alike)))
            alike.append(leaf)
        else:
            slots.append(None)
    return Packed.of(weights, {length: _stack(alike) for length, alike in vectors.items()}, slots)


def packed(weights: Weights, arena: Arena) -> Packed:
    """As few arrays as the backend can take them in."""
    if weights.setup.backend.traits.reads_stacked_vectors:
        return stacked(weights)
    return arena.pack(weights, NamedSharding(weights.setup.mesh, PartitionSpec()), _is_read_in_an_arena)


def _is_read_in_an_arena(matrix: Matrix) -> bool:
    is_native = native.reads_arena(matrix.backend) and matrix.layout != "plain"
    return is_native and not backends.needs_prepared_input(matrix)


def _stack(vectors: list[Any]) -> Any:
    abstract = [vector for vector in vectors if isinstance(vector, jax.ShapeDtypeStruct)]
    return abstract[0].update(shape=(len(vectors), vectors[0].size)) if abstract else jnp.stack(vectors)
