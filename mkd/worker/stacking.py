"""Passing a model's many small vectors to a jitted function as a few arrays.

A call costs the host time for each array on each device.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.deferred import StackedVector
from mkd.backends.native.arena import Arena, Packed
from mkd.base.interning import interned
from mkd.model.weights import Weights

# Those that the decoder hands to a kernel as they are. XLA would compile a slice of any other once a layer.
_STACKED = ("attention_norm", "mlp_norm", "q_down_norm", "kv_down_norm", "router_bias")


class Stacked(struct.PyTreeNode):
    stacks: dict[int, Array]  # by the length of their vectors
    others: tuple[Array, ...]
    # The tree's structure, and each stacked leaf's length and row.
    plan: tuple[Any, tuple[tuple[int, int] | None, ...]] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Any) -> "Stacked":
        """Its leaves may be shapes with no data."""
        named, structure = jax.tree.flatten_with_path(tree)
        vectors: dict[int, list[Any]] = {}
        others, places = [], list[tuple[int, int] | None]()
        for path, leaf in named:
            if getattr(path[-1], "key", None) in _STACKED:
                alike = vectors.setdefault(leaf.size, [])
                places.append((leaf.size, len(alike)))
                alike.append(leaf)
            else:
                places.append(None)
                others.append(leaf)
        stacks = {length: _stack(alike) for length, alike in vectors.items()}
        return cls(stacks, tuple(others), interned((structure, tuple(places))))

    def unpack(self) -> Any:
        (structure, places), others = self.plan, iter(self.others)
        return structure.unflatten(
            StackedVector(self.stacks[place[0]], np.array([place[1]], np.int32)) if place else next(others)
            for place in places
        )


def packed(weights: Weights, arena: Arena) -> Packed | Stacked:
    """As few arrays as the backend can take them in."""
    if weights.setup.backend.reads_stacked_vectors:
        return Stacked.of(weights)
    return arena.pack(weights, NamedSharding(weights.setup.mesh, PartitionSpec()))


def _stack(vectors: list[Any]) -> Any:
    abstract = [vector for vector in vectors if isinstance(vector, jax.ShapeDtypeStruct)]
    return abstract[0].update(shape=(len(vectors), vectors[0].size)) if abstract else jnp.stack(vectors)
