"""An export as one array of bytes, which can go to a process that has another mesh."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.base.arithmetic import bucket_for
from mkd.cache.digest import token_hash
from mkd.cache.handoff import Handoff
from mkd.cache.kv_cache import Cache
from mkd.cache.table import RowFaults

Exported = tuple[Handoff, RowFaults, Array]  # what `export_with_counts` returns
# A handoff moves in parts that are padded to so many pages, which bounds compilation and memory.
PART_PAGES = [1, 4, 16]


class Part(NamedTuple):
    """Pages of one of decode's cache groups that move together."""

    group: int
    entries: range  # padding included


def parts_of(entries_by_group: Sequence[range]) -> list[Part]:
    parts, most = [], PART_PAGES[-1]
    for group, entries in enumerate(entries_by_group):
        for first in entries[::most]:
            pages = bucket_for(min(entries.stop - first, most), PART_PAGES)
            parts.append(Part(group, range(first, first + pages)))
    return parts


def abstract_export(destination: Cache, pages: int) -> Exported:
    def array(dtype: Any, *shape: int) -> Array:
        return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[return-value]

    layers = tuple(
        {
            name: jax.tree.map(lambda a: array(a.dtype, pages, *a.shape[1:]), held.arrays)
            for name, held in layer.items()
        }
        for layer in destination.layers
    )
    faults = RowFaults(
        array(jnp.int32, 1), array(jnp.int32, 1), array(jnp.uint32, 1, 3), array(jnp.uint32, 1, 3)
    )
    return Handoff(layers, array(jnp.uint32, pages), array(jnp.uint32, pages)), faults, array(jnp.int32, 3)


def byte_count(abstract: Exported) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(abstract))


def serialise(exported: Exported) -> Array:
    return jnp.concatenate(
        [lax.bitcast_convert_type(leaf, jnp.uint8).ravel() for leaf in jax.tree.leaves(exported)]
    )


def deserialise(payload: Array, abstract: Exported) -> Exported:
    leaves, structure = jax.tree.flatten(abstract)
    arrays, start = [], 0
    for leaf in leaves:
        width = leaf.dtype.itemsize
        end = start + math.prod(leaf.shape) * width
        shaped = payload[start:end].reshape((*leaf.shape, width) if width > 1 else leaf.shape)
        arrays.append(lax.bitcast_convert_type(shaped, leaf.dtype))
        start = end
    return jax.tree.unflatten(structure, arrays)


@jax.jit
def checksum(payload: Array) -> Array:
    """A sum of a hash of each byte and its place. A change to any one byte is sure to change it."""
    return token_hash(payload.astype(jnp.uint32), jnp.arange(len(payload), dtype=jnp.uint32), "prefill").sum()
