"""GLM's sparse-attention indexer: a small scorer, with its own paged keys, that picks what to attend to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd import backends
from mkd.base.arithmetic import ceil_div
from mkd.config import Indexer
from mkd.formats import Matrix, Pages
from mkd.formats.kv import BF16_KV, FP8_KV
from mkd.model.context import Context
from mkd.model.weights import Layer

_NORM_EPS = 1e-6
_BLOCK = 1024  # cached tokens scored at a time


class Selection(NamedTuple):
    slots: Array  # int32 [tokens, top_k]: page * page_size + offset, best first
    counts: Array  # int32 [tokens]: how many are in use
    is_damaged: Array  # bool [tokens]: some score was not a number


def keys(x: Array, layer: Layer, context: Context) -> Array:
    projected = backends.matmul(x, layer["index_k"])[:, None]
    centred = projected - context.row_sum(projected) / projected.shape[-1]
    return context.rotate(context.rms_norm(centred, layer["index_k_norm"], _NORM_EPS) + layer["index_k_bias"])


def select(
    x: Array, q_latent: Array, layer: Layer, index_keys: Pages, context: Context, shape: Indexer
) -> Selection:
    """Each token's best `top_k` earlier tokens, kept as a running list so that memory stays bounded."""
    table, page_size = context.table, index_keys.page_size
    q = context.rotate(
        backends.matmul(q_latent, layer["index_q"]).reshape(len(x), shape.heads, shape.head_dim)
    )
    head_shares = context.by_row(
        backends.matmul(x, layer["index_heads"]) * (shape.heads * shape.head_dim) ** -0.5
    )
    rows, tokens, _ = head_shares.shape
    visible = context.by_row(jnp.where(table.is_live, table.positions + 1, 0))
    block_pages = min(max(_BLOCK // page_size, 1), table.rows.pages.shape[1])
    block = block_pages * page_size
    pages = jnp.pad(table.rows.pages, ((0, 0), (0, -table.rows.pages.shape[1] % block_pages)))
    # Cached keys are no weights, so a user's own matmul is not asked to take them.
    backend = context.setup.backend.root
    activations = "bf16" if index_keys.format.stored_as in (BF16_KV, FP8_KV) else "f32"

    def add_block(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        page_ids = lax.dynamic_slice_in_dim(pages, index * block_pages, block_pages, axis=1)
        cached = Matrix(
            index_keys.read(page_ids).reshape(rows, block, -1), backend=backend, activations=activations
        )
        dots = backends.matmul(q.reshape(rows, -1, shape.head_dim), cached).reshape(
            rows, tokens, shape.heads, block
        )
        scores = context.row_sum((jax.nn.relu(dots) * head_shares[..., None]).swapaxes(2, 3))[..., 0]
        # A damaged key ranks first, so that it cannot be passed over without a trace.
        scores = jnp.where(jnp.isnan(scores), jnp.inf, jnp.where(scores == 0, 0, scores))
        scores = jnp.where(index * block + jnp.arange(block) < visible[..., None], scores, -jnp.inf)
        slots = (page_ids[..., None] * page_size + jnp.arange(page_size)).reshape(rows, 1, block)
        top_scores, kept = lax.top_k(jnp.concatenate([best[0], scores], axis=-1), shape.top_k)
        candidates = jnp.concatenate([best[1], jnp.broadcast_to(slots, scores.shape)], axis=-1)
        return top_scores, jnp.take_along_axis(candidates, kept, axis=-1)

    nothing = jnp.full((rows, tokens, shape.top_k), -jnp.inf, jnp.float32)
    blocks = ceil_div(visible.max(), block)
    scores, slots = lax.fori_loop(0, blocks, add_block, (nothing, jnp.zeros(nothing.shape, jnp.int32)))
    return Selection(
        jnp.where(scores > -jnp.inf, slots, 0).reshape(len(x), -1),
        jnp.minimum(visible, shape.top_k).ravel(),
        (scores[..., 0] == jnp.inf).ravel(),
    )
