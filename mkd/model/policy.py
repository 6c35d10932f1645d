"""Attention through a user's `CachePolicy`, in plain JAX.

Each query has a turn of its own, in which the policy sees the sequence up to that query and no further. So a
result depends on positions alone, and not on how tokens were batched into steps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.backends import xla
from mkd.base.arithmetic import ceil_div, round_up
from mkd.config import LatentAttention
from mkd.formats import Pages, Selected
from mkd.formats.gradients import with_gradient_of
from mkd.formats.pages import NO_TOKENS
from mkd.formats.policy import SHORTEST, Cached, CachePolicy
from mkd.model.context import Context

_GROWTH = 4  # of the lengths that a policy is compiled for, so that work follows the position

Balance = tuple[Array | float, Array | float]  # pages hold (keys - the first) / the second


def attend(
    q: Array, keys: Pages, values: Pages | int, balance: Balance, selected: Selected | None, context: Context
) -> Array:
    """Of [tokens, heads, width]. Queries, keys and the result are the model's own, with no balance."""
    table, page_size = context.table, keys.page_size
    longest, lengths = round_up(table.rows.pages.shape[1] * page_size, SHORTEST), [SHORTEST]
    while lengths[-1] < longest:
        lengths.append(min(lengths[-1] * _GROWTH, longest))
    value_width = values if isinstance(values, int) else values.width

    def over(length: int, query: Array, row: Array, position: Array, own: Selected | None) -> Array:
        pages = table.rows.pages[row].at[jnp.arange(ceil_div(length, page_size))].get(mode="clip")
        positions = jnp.arange(length, dtype=jnp.int32)
        is_cached = positions <= position
        if window := context.layer_config.window:
            is_cached &= positions > position - window

        def in_order(held: Pages) -> Array:
            return lax.collapse(held.read(pages).swapaxes(1, 2), 0, 2)[:length]

        k = jnp.where(is_cached[:, None, None], in_order(keys) * balance[1] + balance[0], 0)
        v = None if isinstance(values, int) else jnp.where(is_cached[:, None, None], in_order(values), 0)
        kept = jnp.broadcast_to(is_cached[:, None], k.shape[:2])
        policy = keys.format.cache_policy
        read = _through(policy, Cached(k, v, kept, positions, position, query, policy.layer), context)
        if own is not None:
            slots = pages[positions // page_size] * page_size + positions % page_size
            chosen = jnp.where(jnp.arange(len(own.slots)) < own.counts, own.slots, -1)
            read = read.replace(kept=read.kept & jnp.isin(slots, chosen)[:, None])
        return _attention(query, read, value_width, context.setup.config.softmax_scale)

    def nothing(query: Array, *_: Any) -> Array:
        return jnp.zeros((len(query), value_width), jnp.float32)

    @jax.checkpoint  # or a gradient would keep a copy of the cache for each query
    def turn(one: tuple[Array, ...]) -> Array:
        return lax.switch(one[0], [nothing, *(functools.partial(over, n) for n in lengths)], *one[1:])

    branches = jnp.where(table.is_live, 1 + (table.positions[:, None] >= jnp.array(lengths)).sum(1), 0)
    rows = jnp.arange(len(q)) // context.by_row(q).shape[1]
    return lax.map(turn, (branches, q, rows, table.positions, selected))


def _through(policy: CachePolicy, cached: Cached, context: Context) -> Cached:
    """Gradients pass straight through to the keys and values that it keeps."""
    given = lax.stop_gradient(cached)
    if policy.before_rope:
        given = given.replace(keys=_before_rope(given.keys, given.positions, context))
    read = policy.read(given)
    if policy.before_rope:
        read = read.replace(keys=_after_rope(read.keys, given.positions, context))
    keys, values = jax.tree.map(with_gradient_of, (read.keys, read.values), (cached.keys, cached.values))
    return cached.replace(keys=keys, values=values, kept=read.kept)


def _attention(query: Array, read: Cached, value_width: int, scale: float) -> Array:
    values = read.keys[..., :value_width] if read.values is None else read.values
    kept = read.kept[..., None]
    keys, values = jnp.where(kept, read.keys, 0), jnp.where(kept, values, 0)
    by_head = query.reshape(keys.shape[1], -1, keys.shape[2]) * scale
    scores = jnp.einsum("kgd,skd->kgs", by_head, keys, precision="highest")
    weights = jax.nn.softmax(jnp.where(read.kept.T[:, None], scores, NO_TOKENS))
    return jnp.einsum("kgs,skd->kgd", weights, values, precision="highest").reshape(len(query), -1)


def _rotated_part(positions: Array, context: Context) -> tuple[slice, Array]:
    """Its columns, and its angles [tokens, 1, pairs]."""
    shape, frequencies = context.layer_config.attention, context.layer_config.rope.frequencies
    first = shape.kv_rank if isinstance(shape, LatentAttention) else 0
    angles = positions.astype(jnp.float32)[:, None, None] * jnp.array(frequencies, jnp.float32)
    return slice(first, first + 2 * len(frequencies)), angles


def _before_rope(keys: Array, positions: Array, context: Context) -> Array:
    """RoPE leaves each pair in the two halves, even if it found them side by side."""
    rope, (columns, angles) = context.layer_config.rope, _rotated_part(positions, context)
    cos, sin = jnp.cos(angles) / rope.magnitude, jnp.sin(angles) / rope.magnitude
    first, second = jnp.split(keys[..., columns], 2, axis=-1)
    pairs = jnp.stack(
        [first * cos + second * sin, second * cos - first * sin], -1 if rope.interleaved else -2
    )
    return keys.at[..., columns].set(lax.collapse(pairs, 2))


def _after_rope(keys: Array, positions: Array, context: Context) -> Array:
    rope, (columns, angles) = context.layer_config.rope, _rotated_part(positions, context)
    cos, sin = jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude
    return keys.at[..., columns].set(xla.rotate(keys[..., columns], cos, sin, rope.interleaved))
