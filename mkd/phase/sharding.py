"""How a phase spreads over devices: heads, MLP widths, experts and the vocabulary are split.

Any mesh is refolded into two axes, so that KV heads split as far as they divide and repeat beyond that.
With `kv_sharding="tokens"`, the devices that would repeat a head's cache divide its pages instead.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.config import ModelConfig
from mkd.formats import Matrix

KV_AXIS, REPEAT_AXIS = ALL_AXES = "kv", "repeat"
KV_SHARDINGS = ("heads", "tokens")


@dataclass(frozen=True)
class Split:
    """An axis of an array that is divided among all devices, or among the KV heads' devices."""

    axis: int
    over: Literal["all", "kv"] = "all"

    def ways(self, config: ModelConfig, devices: int) -> int:
        return devices if self.over == "all" else math.gcd(config.kv_heads, devices)


def token_ways(config: ModelConfig, devices: int, kv_sharding: str) -> int:
    """Among how many devices a pool's pages are divided."""
    return devices // Split(0, "kv").ways(config, devices) if kv_sharding == "tokens" else 1


def follows_tokens(cached: str) -> bool:
    """Whether pages of this name are divided. Every device needs all index keys, to pick the same tokens."""
    return cached != "index_keys"


def partition(split: Split | None) -> PartitionSpec:
    if split is None:
        return PartitionSpec()
    return PartitionSpec(*[None] * split.axis, ALL_AXES if split.over == "all" else KV_AXIS)


def fold_mesh(devices: Sequence[Any], config: ModelConfig) -> Mesh:
    kv_ways = Split(0, "kv").ways(config, len(devices))
    return Mesh(np.array(devices).reshape(kv_ways, -1), ALL_AXES)


def place(array: Any, mesh: Mesh, spec: PartitionSpec) -> Array:
    """Give each device its shard of an array that every process holds whole."""
    sharding = NamedSharding(mesh, spec)
    if _is_mapped(array):
        array = array.copy()  # a CPU device would adopt the memory, and see later changes to the user's file
    if mesh.is_multi_process:
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
    return jax.device_put(array, sharding)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def per_device(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`function` run on each device's shard. Kernels are opaque to XLA's partitioner, so this is manual."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def on_shards(
    function: Callable[[Any], Any], mesh: Mesh, spec: PartitionSpec, out_spec: PartitionSpec
) -> Callable[[Any], Any]:
    """Like `per_device`, for a function that is also called from within one."""
    is_within = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return function if is_within else per_device(function, mesh, (spec,), out_spec)


@dataclass(frozen=True)
class _UndoByShard:
    """A matrix's `undo_layout`, run on each shard. Equal ones compare equal, as static fields must."""

    undo: Callable[[Matrix], Matrix]
    mesh: Mesh
    spec: PartitionSpec

    def __call__(self, matrix: Matrix) -> Matrix:
        return on_shards(self.undo, self.mesh, self.spec, self.spec)(matrix)


def undone_by_shard(matrix: Matrix, mesh: Mesh, spec: PartitionSpec) -> Matrix:
    """Each device's shard was laid out alone, so that is how the layout must be undone."""
    undo = matrix.undo_layout
    if undo is None or mesh.size == 1:
        return matrix
    return matrix.replace(
        undo_layout=_UndoByShard(undo.undo if isinstance(undo, _UndoByShard) else undo, mesh, spec)
    )


def total(x: Array, mesh: Mesh, axes: str | tuple[str, ...] = ALL_AXES) -> Array:
    return x if mesh.size == 1 else lax.psum(x, axes)


def join_columns(x: Array, mesh: Mesh) -> Array:
    return x if mesh.size == 1 else lax.all_gather(x, ALL_AXES, axis=x.ndim - 1, tiled=True)


def device_index(mesh: Mesh) -> Array | int:
    return 0 if mesh.size == 1 else lax.axis_index(ALL_AXES)
