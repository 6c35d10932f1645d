"""Attention over selected tokens, for any backend that can attend over pages."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.formats.kv import Pages, Rows

_TOKEN_TILE = 16  # bounds the gathered copy, which is `top_k` latents for each token


def attend_gathered(
    attend: Callable[..., Array],
    q: Array,
    latents: Pages,
    value_width: int,
    slots: Array,
    counts: Array,
    scale: float,
) -> Array:
    """Copy each token's selection into one page of its own, still encoded, and attend over that."""
    tokens = q.shape[0]
    tile = min(_TOKEN_TILE, tokens)
    pool = latents.data.reshape(-1, latents.width)

    def attend_tile(arguments: tuple[Array, Array, Array]) -> Array:
        queries, chosen, used = arguments
        gathered = latents.replace(data=pool[chosen][:, None])
        rows = Rows(jnp.arange(tile)[:, None], jnp.maximum(used - 1, 0), jnp.minimum(used, 1))
        return attend(queries[:, None], gathered, value_width, rows, scale)[:, 0]

    def tiled(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % tile)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, tile, *x.shape[1:])

    output = lax.map(attend_tile, (tiled(q), tiled(slots), tiled(counts)))
    return output.reshape(-1, *output.shape[2:])[:tokens]
