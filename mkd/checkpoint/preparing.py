"""Preparing weights for their backends, as they load or with no data. Stored files are never prepared.

Each matrix goes to the first backend that takes it, and is laid out as that backend asks. It may then be
moved into an arena, or joined to the others that share its input. No value changes.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.backends import Backend, native
from mkd.backends.backend import keep_plain
from mkd.backends.joining import can_join, join
from mkd.backends.native import build
from mkd.backends.native.arena import Arena
from mkd.formats import Matrix, Simulated
from mkd.formats.conformance import check_activations
from mkd.model.inventory import Tensor
from mkd.model.layer import Joined, JoinedPart
from mkd.model.weights import Weights
from mkd.phase.phase_setup import MatrixUse, Setup
from mkd.phase.sharding import Split, partition, per_device, undone_by_shard

# Of each, those that a layer has are joined. `kv_down` is last because its rows may end inside a block.
_GROUPS = (
    ("q", "k", "v", "q_down", "index_k", "kv_down"),
    ("q_up", "index_q"),
    ("delta_q", "delta_k", "delta_v", "delta_gate"),
    *((f"{prefix}gate", f"{prefix}up") for prefix in ("", "shared_", "expert_")),
)

# Joined arrays by the identity of their parts, so that phases which share the parts share the result.
Made = dict[tuple[int, ...], list[Any]]


class Preparation:
    """What is done to one tensor for one phase. Vectors and the embedding have no backend, and need none."""

    def __init__(self, tensor: Tensor, setup: Setup) -> None:
        self._tensor = tensor
        self._setup = setup
        self.spec = tensor.partition(*setup.placement)
        self._backend: Backend | None = None
        if tensor.is_multiplied:
            uses = [matrix_use(one, setup) for one in tensor.siblings]
            self._backend = setup.matrix_backend(uses, tensor.name)

    @property
    def placement(self) -> Hashable:
        """Phases for which this is equal can hold the tensor in the same buffers."""
        setup = self._setup
        # Two formats that round differently may be cut to the same blocks on a mesh.
        formats = (
            self._tensor.format(setup.config, setup.precision),
            self._tensor.held_format(*setup.placement),
        )
        return formats, setup.mesh, self.spec, self._backend and self._backend.arrange

    @property
    def is_plain(self) -> bool:
        """Whether `arranged` is sure to change nothing."""
        if not self._backend or self._backend.arrange is keep_plain:
            return True
        return self._backend.arrange is native.arrange and not self.is_in_panels

    @property
    def is_in_panels(self) -> bool:
        """Whether `arranged` gives the native kernels' layout."""
        if not self._backend or self._backend.arrange is not native.arrange:
            return False
        return self._tensor.shard(*self._setup.placement)[-2] % build.load().panel == 0

    @property
    def suits_an_arena(self) -> bool:
        """Whether its kernels can read it there."""
        if self._tensor.has_prepared_input(self._setup.config, self._setup.precision):  # XLA slices it
            return False
        is_native = self._backend is not None and native.reads_arena(self._backend)
        return is_native and self.is_in_panels and self._setup.mesh.size == 1

    def arranged(self, matrix: Matrix) -> Matrix:
        if not self._backend or self.is_plain:
            return matrix
        return _arranger(self._backend, self._setup.mesh, self.spec)(matrix)

    def labelled(self, arranged: Matrix) -> Any:
        """As a `Layer` takes it: a bare array, or a matrix that says how it is multiplied."""
        if not self._backend:
            return arranged.codes
        use = dataclasses.replace(matrix_use(self._tensor, self._setup), format=arranged.weight_format)
        activations: str | Simulated = self._setup.matrix_case(use, self._backend).activations
        if isinstance(asked := self._setup.precision.activations, Simulated) and not use.is_router:
            activations = asked.at(self._tensor.path)
            check_activations(activations, self._tensor.shard(*self._setup.placement)[-1])
        matrix = undone_by_shard(arranged, self._setup.mesh, self.spec)
        return matrix.replace(backend=self._backend, activations=activations)


def matrix_use(tensor: Tensor, setup: Setup) -> MatrixUse:
    # A layer's three stacks of experts are one operation, so all go by the gate.
    shard = tensor.shard(*setup.placement)
    if tensor.name == "expert_down":
        shard = shard[0], shard[2], shard[1]
    format = tensor.held_format(*setup.placement).stored_as
    return MatrixUse(format, shard, tensor.is_expert, tensor.role == "router")


@functools.cache
def _arranger(backend: Backend, mesh: Mesh, spec: PartitionSpec) -> Callable[[Matrix], Matrix]:
    arrange = per_device(lambda matrix: backend.arrange(matrix), mesh, (spec,), spec)
    return jax.jit(arrange, out_shardings=NamedSharding(mesh, spec))


def arena_for(abstract: Weights) -> Arena:
    """Room for the matrices that kernels can read from an arena. Most backends have none."""
    matrices = [
        matrix
        for _, matrix in abstract.matrices()
        if native.reads_arena(matrix.backend) and matrix.layout != "plain" and abstract.setup.mesh.size == 1
    ]
    return Arena([leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(matrices)])


def joined_layer(values: Mapping[Tensor, Any], setup: Setup, made: Made) -> dict[str, Any]:
    """One layer's tensors by name, with data or without."""
    tensors = {tensor.name: tensor for tensor in values}
    layer = {tensor.name: value for tensor, value in values.items()}
    for group in _GROUPS:
        members = [tensors[name] for name in group if name in tensors]
        if len(members) < 2 or any(t.has_prepared_input(setup.config, setup.precision) for t in members):
            continue
        matrices = [values[tensor] for tensor in members]
        parts = tuple(
            JoinedPart(t.name, t.shard(*setup.placement)[-2], t.partition(*setup.placement)) for t in members
        )
        if can_join(matrices, [part.rows for part in parts], matrices[0].backend):
            for tensor in members:
                del layer[tensor.name]
            joined = _joined(matrices, parts, setup.mesh, made)
            layer[joined.key] = joined
    return layer


def _joined(matrices: list[Matrix], parts: tuple[JoinedPart, ...], mesh: Mesh, made: Made) -> Joined:
    specs = tuple(part.spec for part in parts)
    spec = specs[0] if len(set(specs)) == 1 else partition(Split(0))
    joiner, leaves = _joiner(matrices[0].backend, mesh, specs, spec), jax.tree.leaves(matrices)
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
