"""Long chunks attend over a bfloat16 copy of their keys and values, made a block of context at a time.

Latents are expanded to keys and values, and other pages are widened.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends.attention import merge_in_order
from mkd.backends.pallas.declining import launch
from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix, Pages, Rows
from mkd.formats.pages import NO_TOKENS

_BLOCK_PAGES = 32  # bounds the copy

# From page ids, bfloat16 keys and values as `prefill_attention` takes them.
CopyPages = Callable[[Array], tuple[Array, Array]]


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

    def expand(page_ids: Array) -> tuple[Array, Array]:
        held = latents.read(page_ids)[:, 0]
        whole = (held if factors is None else held * factors).astype(jnp.bfloat16)
        compressed, rotated = whole[..., :rank], whole[:, None, :, rank:]
        keys = jnp.concatenate(
            [jnp.einsum("psc,hcd->phsd", compressed, to_keys), rotated.repeat(heads, 1)], -1
        )
        return keys, jnp.einsum("psc,hdc->phds", compressed, to_values)

    return _attend_in_blocks(q, expand, value_dim, latents.page_size, rows, scale, interpret)


def attend_widened(
    q: Array, keys: Pages, values: Pages, rows: Rows, scale: float, *, interpret: bool
) -> Array:
    """Grouped attention over pages of any formats."""

    def widen(page_ids: Array) -> tuple[Array, Array]:
        wide_keys, wide_values = (pages.read(page_ids).astype(jnp.bfloat16) for pages in (keys, values))
        return wide_keys, wide_values.swapaxes(2, 3)

    return _attend_in_blocks(q, widen, values.width, keys.page_size, rows, scale, interpret)


def _attend_in_blocks(
    q: Array, copy: CopyPages, value_dim: int, page_size: int, rows: Rows, scale: float, interpret: bool
) -> Array:
    block_pages = min(_BLOCK_PAGES, rows.pages.shape[1])
    block = block_pages * page_size
    block_table = jnp.arange(block_pages, dtype=jnp.int32)[None]
    options: dict[str, Any] = {"scale": scale, "with_log_totals": True, "interpret": interpret}

    def attend_to_row(row: tuple[Array, Array, Array, Array, Array | None]) -> Array:
        queries, table, start, count, window = row
        windows = None if window is None else window[None]

        def add_block(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            pages = copy(lax.dynamic_slice_in_dim(table, index * block_pages, block_pages))
            operands = queries[None], *pages, block_table, start[None] - index * block, count[None]
            more = launch(kernels.prefill_attention, *operands, windows=windows, **options)
            return merge_in_order([so_far, more], jnp.exp)

        shape = 1, *queries.shape[:2]
        nothing = jnp.zeros((*shape, value_dim), jnp.float32), jnp.full(shape, NO_TOKENS, jnp.float32)
        length = jnp.where(count > 0, jnp.minimum(start + count, len(table) * page_size), 0)
        first = 0 if window is None else jnp.maximum(start + 1 - window, 0) // block
        return lax.fori_loop(first, ceil_div(length, block), add_block, nothing)[0][0]

    tables = jnp.pad(rows.pages, ((0, 0), (0, -rows.pages.shape[1] % block_pages)))
    return lax.map(attend_to_row, (q.astype(jnp.bfloat16), tables, rows.starts, rows.counts, rows.windows))
