"""Projections that share an input. A backend may hold them as one matrix, and multiply by that once."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import struct
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from mkd import backends
from mkd.backends.deferred import Sum
from mkd.backends.joining import part_of
from mkd.formats import Matrix
from mkd.phase.sharding import on_shards, undone_by_shard

# Of each, those that a layer has. `kv_down` is last because its rows may end inside a block of scales.
GROUPS = (
    ("q", "k", "v", "q_down", "index_k", "kv_down"),
    ("q_up", "index_q"),
    *((f"{prefix}gate", f"{prefix}up") for prefix in ("", "shared_", "expert_")),
)


class Part(NamedTuple):
    name: str
    rows: int  # on one device
    spec: PartitionSpec  # of the part by itself


class Joined(struct.PyTreeNode):
    """On each device, `matrix` is that device's shard of each part in turn."""

    matrix: Matrix
    parts: tuple[Part, ...] = struct.field(pytree_node=False)
    spec: PartitionSpec = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts)

    @property
    def key(self) -> str:
        """Its name in a layer."""
        return "+".join(self.names)

    @property
    def borders(self) -> list[int]:
        return [0, *itertools.accumulate(part.rows for part in self.parts)]

    def part(self, name: str) -> Matrix:
        """A copy."""
        index = self.names.index(name)
        first, (_, rows, spec), backend = (
            self.borders[index],
            self.parts[index],
            backends.get(self.matrix.backend),
        )
        cut = on_shards(lambda whole: part_of(whole, first, rows, backend), self.mesh, self.spec, spec)
        return undone_by_shard(jax.jit(cut)(self.matrix), self.mesh, spec)


def holder(layer: Mapping[str, Any], name: str) -> Joined | None:
    return next((held for held in layer.values() if isinstance(held, Joined) and name in held.names), None)


def project(x: Array, layer: Mapping[str, Any], *names: str) -> dict[str, Sum]:
    """`x` times each of these matrices that the layer has."""
    products: dict[str, Sum] = {}
    for name in names:
        if name in layer.keys():  # noqa: SIM118 (a Layer also contains the parts of what is joined)
            products[name] = Sum.of(backends.matmul_in_parts(x, layer[name]))
        elif name not in products and (joined := holder(layer, name)):
            whole = Sum.of(backends.matmul_in_parts(x, joined.matrix))
            pieces = itertools.starmap(whole.cut, itertools.pairwise(joined.borders))
            products = dict(zip(joined.names, pieces, strict=True)) | products
    return products
