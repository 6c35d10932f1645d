"""A checksum of what a page holds, which its stamp does not cover."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from mkd.cache.digest import mix
from mkd.cache.table import Stamps
from mkd.phase.sharding import REPEAT_AXIS, device_index, total

_ODD = 0x9E3779B1


def page_checksums(arrays: Sequence[Array], stamps: Array, pages: Array, mesh: Mesh) -> Array:
    """uint32 for each page, from one device's shards of a cache group's arrays.

    It is a sum over every device's copy, of a hash of each value and its place. So a change to any one value
    is sure to change it. The stamp counts too, but for its generation, which a page gets anew when it moves.
    """
    device = jnp.uint32(device_index(mesh))
    salts = mix(mix(device) + jnp.arange(1 + len(arrays), dtype=jnp.uint32))
    terms = [_hashed(carried_stamps(stamps, pages), mix(device))]
    for number, array in enumerate(arrays, start=1):
        is_split = len(array) < len(stamps)
        local = pages - lax.axis_index(REPEAT_AXIS) * len(array) if is_split else pages
        hashed = _hashed(array.at[local].get(mode="clip"), salts[number])
        terms.append(jnp.where(((local >= 0) & (local < len(array)))[:, None], hashed, 0))
    # Arrays of one size are added value by value first, since each reduction is several kernels.
    by_shape = itertools.groupby(sorted(terms, key=jnp.shape), jnp.shape)
    sums = [functools.reduce(jnp.add, alike).sum(axis=1, dtype=jnp.uint32) for _, alike in by_shape]
    return total(functools.reduce(jnp.add, sums), mesh)


def carried_stamps(stamps: Array, pages: Array) -> Array:
    """[pages, 2]: digests and lengths. With the check off none is kept, yet 0 would mark padding."""
    found = Stamps.of(stamps[pages])
    return jnp.stack([found.digest, jnp.maximum(found.length, 1)], axis=1)


@jax.jit  # so that arrays of one kind are traced once
def _hashed(by_page: Array, salt: Array) -> Array:
    words = _as_words(by_page).reshape(len(by_page), -1)
    places = jnp.arange(words.shape[1], dtype=jnp.uint32) * jnp.uint32(_ODD) + salt
    return mix(words + places)


def _as_words(values: Array) -> Array:
    """Their bits, in any dtype that a user's format may have."""
    if jnp.iscomplexobj(values):
        values = jnp.stack([values.real, values.imag], axis=-1)
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = lax.bitcast_convert_type(values, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(values.dtype)}"))
    return values.astype(jnp.uint32)
