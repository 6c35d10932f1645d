"""Latent attention over the tokens that an indexer selected for each query, as in GLM 5.

Hopper's TMA cannot gather rows. So XLA gathers each query's tokens, still in the pool's type, into pages of
their own, and the latent kernel reads those. Queries go in batches, to bound that temporary.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import attention_operands as operands
from pallas_kernels.attention_latent import latent_attention
from pallas_kernels.attention_operands import PAGE_TOKENS

# 144 MiB of BF16 at 2048 tokens a query. The kernel then has two blocks a query, 128 in all.
_BATCH = 64


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "batch", "interpret"))
def selected_attention(
    q: jax.Array,
    pages: jax.Array,
    slots: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    batch: int = _BATCH,
    interpret: bool = False,
) -> jax.Array:
    """Attend from each query to the first `counts[query]` of its `slots`.

    Args:
        q: `[queries, heads, width]`, float32 or bfloat16. `width` is a multiple of 64 from 128 to 576.
        pages: `[pages, 1, 64, width]`, float8_e4m3fn or bfloat16.
        slots: `[queries, selected]` int32, each `page * 64 + offset`, in any order.
        counts: `[queries]` int32. Later slots may name any token, even NaN. A count of 0 gives zeros.
        scale: Multiplies the scores before the softmax.
        value_width: 64, 128, 256 or 512.
        batch: The most queries whose tokens are gathered at once.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[queries, heads, value_width]` float32.
    """
    operands.check_queries(q, "queries, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    queries, heads, width = q.shape
    operands.check_indices(queries, ndim=2, slots=slots)
    operands.check_indices(queries, ndim=1, counts=counts)
    if batch < 1:
        raise ValueError(f"batch must be at least 1, got {batch}")
    counts = jnp.minimum(counts, slots.shape[1])
    slots = jnp.pad(slots, ((0, 0), (0, -slots.shape[1] % PAGE_TOKENS)))
    batches = -(-queries // batch)
    batch = -(-queries // batches)

    def in_batches(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, batches * batch - queries)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(batches, batch, *array.shape[1:])

    def attend(arrays: tuple[jax.Array, ...]) -> jax.Array:
        q, slots, counts = arrays
        tokens = jnp.take(pages.reshape(-1, width), slots, axis=0, mode="clip")
        gathered = tokens.reshape(-1, 1, PAGE_TOKENS, width)
        table = jnp.arange(len(gathered), dtype=jnp.int32).reshape(batch, -1)
        return latent_attention(
            q, gathered, table, counts, scale=scale, value_width=value_width, interpret=interpret
        )

    outputs = lax.map(attend, (in_batches(q), in_batches(slots), in_batches(counts)))
    return outputs.reshape(-1, heads, value_width)[:queries]
