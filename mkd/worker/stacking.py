"""Passing a model's many small vectors to a jitted function as a few arrays.

A call costs the host time for each array on each device. On an accelerator, XLA folds the slices that take
the stacks apart again into the kernels that read them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mkd.backends.routing import Bias
from mkd.base.interning import interned


class Stacked(struct.PyTreeNode):
    stacks: dict[int, Array]  # by length: the float32 vectors that every device holds whole
    others: tuple[Array, ...]
    # The tree's structure, and for each leaf that is stacked: its length, its row, and whether it is a `Bias`.
    plan: tuple[Any, tuple[tuple[int, int, bool] | None, ...]] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Any) -> "Stacked":
        """Its leaves may be shapes with no data."""
        named, structure = jax.tree.flatten_with_path(tree)
        vectors: dict[int, list[Any]] = {}
        others, places = [], list[tuple[int, int, bool] | None]()
        for path, leaf in named:
            if leaf.ndim == 1 and leaf.dtype == jnp.float32 and leaf.sharding.is_fully_replicated:
                alike = vectors.setdefault(leaf.size, [])
                places.append((leaf.size, len(alike), path[-1] == jax.tree_util.DictKey("router_bias")))
                alike.append(leaf)
            else:
                places.append(None)
                others.append(leaf)
        stacks = {length: _stack(alike) for length, alike in vectors.items()}
        return cls(stacks, tuple(others), interned((structure, tuple(places))))

    def unpack(self) -> Any:
        def vector(length: int, row: int, is_bias: bool) -> Any:
            return Bias(self.stacks[length], np.int32([row])) if is_bias else self.stacks[length][row]

        (structure, places), others = self.plan, iter(self.others)
        return structure.unflatten(vector(*place) if place else next(others) for place in places)


def _stack(vectors: list[Any]) -> Any:
    first = vectors[0]
    if isinstance(first, jax.ShapeDtypeStruct):
        return first.update(shape=(len(vectors), first.size))
    return jnp.stack(vectors)
