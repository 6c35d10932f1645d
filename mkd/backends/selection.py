"""An indexer's choice of tokens in plain JAX, kept as a running list so that memory stays bounded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix, Pages
from mkd.formats.kv import BF16_KV, FP8_KV

_BLOCK = 1024  # cached tokens scored at a time


def select_by_blocks(
    matmul: Callable[[Array, Matrix], Array],
    row_sum: Callable[[Array], Array],
    q: Array,
    head_weights: Array,
    keys: Pages,
    table: Array,
    visible: Array,
    top_k: int,
) -> tuple[Array, Array]:
    (rows, tokens, heads, width), page_size = q.shape, keys.page_size
    block_pages = min(max(_BLOCK // page_size, 1), table.shape[1])
    block = block_pages * page_size
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % block_pages)))
    activations = "bf16" if keys.format.stored_as in (BF16_KV, FP8_KV) else "f32"

    def add_block(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        page_ids = lax.dynamic_slice_in_dim(table, index * block_pages, block_pages, axis=1)
        cached = Matrix(keys.read(page_ids).reshape(rows, block, -1), activations=activations)
        dots = matmul(q.reshape(rows, -1, width), cached).reshape(rows, tokens, heads, block)
        scores = row_sum((jax.nn.relu(dots) * head_weights[..., None]).swapaxes(2, 3))[..., 0]
        # A damaged key ranks first, so that it cannot be passed over without a trace.
        scores = jnp.where(jnp.isnan(scores), jnp.inf, jnp.where(scores == 0, 0, scores))
        scores = jnp.where(index * block + jnp.arange(block) < visible[..., None], scores, -jnp.inf)
        slots = (page_ids[..., None] * page_size + jnp.arange(page_size)).reshape(rows, 1, block)
        top_scores, kept = lax.top_k(jnp.concatenate([best[0], scores], axis=-1), top_k)
        candidates = jnp.concatenate([best[1], jnp.broadcast_to(slots, scores.shape)], axis=-1)
        return top_scores, jnp.take_along_axis(candidates, kept, axis=-1)

    nothing = jnp.full((rows, tokens, top_k), -jnp.inf, jnp.float32)
    blocks = ceil_div(visible.max(), block)
    scores, slots = lax.fori_loop(0, blocks, add_block, (nothing, jnp.zeros(nothing.shape, jnp.int32)))
    return jnp.where(scores > -jnp.inf, slots, 0), scores[..., 0] == jnp.inf
