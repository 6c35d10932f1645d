"""Attention over a cache that is split by tokens, with two collectives.

The devices that would repeat a KV head each hold a shard of its tokens instead. They gather each other's
queries, attend over their own shards with all of them, and send each result back to the device of its head.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.phase.sharding import REPEAT_AXIS


def over_shards(attend_share: Callable[[Array], tuple[Array, Array]], q: Array) -> Array:
    """Map [tokens, heads, width] to [tokens, heads, value width], given a backend's `attend_share`."""
    mixed, logsumexp = attend_share(lax.all_gather(q, REPEAT_AXIS))
    sent = jnp.concatenate([mixed, logsumexp[..., None]], axis=-1)
    received = lax.all_to_all(sent, REPEAT_AXIS, split_axis=0, concat_axis=0)
    outputs = received[..., :-1]
    parts = outputs, jnp.broadcast_to(received[..., -1:], outputs.shape)
    # As one reduction this is one launch. A softmax over the devices would be two or three.
    return lax.reduce(parts, (jnp.float32(0), jnp.finfo(jnp.float32).min), _merged, (0,))[0]


def _merged(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """The output and logsumexp over the tokens of both."""
    peak = jnp.maximum(first[1], second[1])
    weight, other = jnp.exp(first[1] - peak), jnp.exp(second[1] - peak)
    return (first[0] * weight + second[0] * other) / (weight + other), peak + jnp.log(weight + other)
