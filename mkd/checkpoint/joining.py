"""Joining a layer's projections as they load, where their backend asks for that. Stored files never are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd import backends
from mkd.backends import Backend
from mkd.backends.joining import can_join, join
from mkd.formats import Matrix
from mkd.model.inventory import Tensor
from mkd.model.joined import GROUPS, Joined, Part
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import Split, partition, per_device, undone_by_shard

# Joined arrays by the identity of their parts, so that phases which share the parts share the result.
Made = dict[tuple[int, ...], list[Any]]


def joined_layer(values: Mapping[Tensor, Any], setup: Setup, made: Made) -> dict[str, Any]:
    """One layer's tensors by name, with data or without."""
    tensors = {tensor.name: tensor for tensor in values}
    layer = {tensor.name: value for tensor, value in values.items()}
    for group in GROUPS:
        members = [tensors[name] for name in group if name in tensors]
        if len(members) < 2 or any(t.has_column_order(setup.config, setup.precision) for t in members):
            continue
        matrices = [values[tensor] for tensor in members]
        parts = tuple(
            Part(t.name, t.share(*setup.placement)[-2], t.partition(*setup.placement)) for t in members
        )
        if can_join(matrices, [part.rows for part in parts], backends.get(matrices[0].backend)):
            for tensor in members:
                del layer[tensor.name]
            joined = _joined(matrices, parts, setup.mesh, made)
            layer[joined.key] = joined
    return layer


def _joined(matrices: list[Matrix], parts: tuple[Part, ...], mesh: Mesh, made: Made) -> Joined:
    specs = tuple(part.spec for part in parts)
    spec = specs[0] if len(set(specs)) == 1 else partition(Split(0))
    joiner, leaves = _joiner(backends.get(matrices[0].backend), mesh, specs, spec), jax.tree.leaves(matrices)
    key = tuple(map(id, leaves))
    if key not in made:
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            sharding = NamedSharding(mesh, spec)
            made[key] = [
                a.update(sharding=sharding) for a in jax.tree.leaves(jax.eval_shape(joiner, *matrices))
            ]
        else:
            made[key] = jax.tree.leaves(jax.block_until_ready(joiner(*matrices)))
    matrix = jax.tree.unflatten(jax.tree.structure(matrices[0]), made[key])
    return Joined(undone_by_shard(matrix, mesh, spec), parts, spec, mesh)


@functools.cache
def _joiner(
    backend: Backend, mesh: Mesh, specs: tuple[PartitionSpec, ...], spec: PartitionSpec
) -> Callable[..., Matrix]:
    joiner = per_device(lambda *matrices: join(matrices, backend), mesh, specs, spec)
    return jax.jit(joiner, out_shardings=NamedSharding(mesh, spec))
