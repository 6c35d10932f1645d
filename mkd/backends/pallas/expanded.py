"""Latent attention over keys and values that are expanded from the cache, a block of context at a time."""

import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends.pallas.declining import launch
from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix, Pages, Rows

_BLOCK_PAGES = 32  # bounds the expanded copy
_NO_TOKENS = -1e30  # as a logsumexp


def attend_expanded(
    q: Array,
    latents: Pages,
    factors: Array | None,
    k_up: Matrix,
    v_up: Matrix,
    rows: Rows,
    scale: float,
    *,
    interpret: bool,
) -> Array:
    """As `Backend.attend_expanded`. Latents, weights, keys and values are each rounded to bfloat16."""
    to_keys, to_values = (matrix.dequantize().astype(jnp.bfloat16) for matrix in (k_up, v_up))
    heads, value_dim, rank = to_values.shape
    block_pages = min(_BLOCK_PAGES, rows.pages.shape[1])
    block = block_pages * latents.page_size
    block_table = jnp.arange(block_pages, dtype=jnp.int32)[None]

    def expand(page_ids: Array) -> tuple[Array, Array]:
        held = latents.read(page_ids)[:, 0]
        whole = (held if factors is None else held * factors).astype(jnp.bfloat16)
        compressed, rotated = whole[..., :rank], whole[:, None, :, rank:]
        keys = jnp.concatenate(
            [jnp.einsum("psc,hcd->phsd", compressed, to_keys), rotated.repeat(heads, 1)], -1
        )
        return keys, jnp.einsum("psc,hdc->phds", compressed, to_values)

    def attend_to_row(row: tuple[Array, Array, Array, Array]) -> Array:
        queries, table, start, count = row

        def add_block(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            pages = expand(lax.dynamic_slice_in_dim(table, index * block_pages, block_pages))
            operands = queries[None], *pages, block_table, start[None] - index * block, count[None]
            more = launch(
                kernels.prefill_attention, *operands, scale=scale, with_log_totals=True, interpret=interpret
            )
            return _merged(so_far, more)

        shape = 1, len(queries), heads
        nothing = jnp.zeros((*shape, value_dim), jnp.float32), jnp.full(shape, _NO_TOKENS, jnp.float32)
        length = jnp.where(count > 0, jnp.minimum(start + count, len(table) * latents.page_size), 0)
        return lax.fori_loop(0, ceil_div(length, block), add_block, nothing)[0][0]

    tables = jnp.pad(rows.pages, ((0, 0), (0, -rows.pages.shape[1] % block_pages)))
    return lax.map(attend_to_row, (q.astype(jnp.bfloat16), tables, rows.starts, rows.counts))


def _merged(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each is an output and its logsumexp."""
    logsumexp = jnp.logaddexp(first[1], second[1])
    weight, other = (jnp.exp(part[1] - logsumexp)[..., None] for part in (first, second))
    return first[0] * weight + second[0] * other, logsumexp
