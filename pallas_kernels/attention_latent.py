"""Absorbed multi-head latent attention (MLA) over FP8, BF16 or integer pages, and the choice of its kernel.

Every head reads the same cached row, whose first `value_width` columns are also its value. Hopper can
multiply a page by 64 queries at once. Other cards take the kernel for a few heads, which fits in 99 KiB.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import attention_latent_decode as narrow
from pallas_kernels import attention_latent_wide as wide
from pallas_kernels import attention_operands as operands
from pallas_kernels.attention_splits import MOST_COLUMNS
from pallas_kernels.integer_pages import Pool
from pallas_kernels.launch import entry_point


@entry_point("scale", "value_width", "splits")
def latent_attention(
    q: jax.Array,
    pages: Pool,
    table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Attend from one token per row to the first `lengths[row]` tokens of the row's pages.

    Args:
        q: `[rows, heads, width]`, float32 or bfloat16. `width` is a multiple of 64 from 128 to 576.
        pages: `[pages, 1, 64, width]`, float8_e4m3fn or bfloat16, or `IntegerPages`.
        table: `[rows, table_width]` int32 page ids. Entries past a row's length are not read.
        lengths: `[rows]` int32. Slots past a row's length may hold anything. An empty row gives zeros.
        scale: Multiplies the scores before the softmax.
        value_width: 64, 128, 256 or 512.
        splits: How many blocks share a row's pages. By default, enough to fill the GPU.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[rows, heads, value_width]` float32.
    """
    operands.check_queries(q, "rows, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    operands.check_indices(len(q), ndim=2, table=table)
    operands.check_indices(len(q), ndim=1, lengths=lengths)
    options = scale, value_width, splits
    if q.shape[1] > MOST_COLUMNS and wide.takes(pages):
        return wide.attend_to_chunks(q[:, None], pages, table, lengths - 1, jnp.ones_like(lengths), *options)[
            :, 0
        ]
    return narrow.attend_to_pages(q, pages, table, lengths, *options)[0]


@entry_point("scale", "value_width", "splits")
def latent_prefill_attention(
    q: jax.Array,
    pages: Pool,
    table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Attend from token `t` of a row to positions 0 to `starts[row] + t`, which are already in its pages.

    `q` is `[rows, tokens, heads, width]`, and the result `[rows, tokens, heads, value_width]` float32.
    `starts` and `counts` are `[rows]` int32; tokens from `counts[row]` on are padding and give zeros.
    The other arguments are those of `latent_attention`.
    """
    operands.check_queries(q, "rows, tokens, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    rows, tokens = q.shape[:2]
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, starts=starts, counts=counts)
    options = scale, value_width, splits
    if wide.takes(pages):
        return wide.attend_to_chunks(q, pages, table, starts, counts, *options)
    offsets = jnp.arange(tokens, dtype=jnp.int32)
    lengths = jnp.where(offsets < counts[:, None], starts[:, None] + offsets + 1, 0)
    mixed, _ = narrow.attend_to_pages(q.reshape(-1, *q.shape[2:]), pages, table, lengths.ravel(), *options)
    return mixed.reshape(*q.shape[:3], value_width)


@entry_point("scale", "value_width", "splits")
def latent_share_attention(
    q: jax.Array,
    pages: Pool,
    table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    splits: int | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """As `latent_attention`, over one GPU's shard of a cache that is split by tokens.

    `q` is `[gpus, rows, heads of each, width]`: every GPU's heads attend here. Queries arrive by GPU from an
    all-gather, and results leave by GPU for an all-to-all.

    Returns:
        The outputs, `[gpus, rows, heads of each, value_width]`, and the log of each head's sum of
        exponentials. Both are float32. An empty row gives zeros, and a log below -1e29.
    """
    operands.check_queries(q, "gpus, rows, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    gpus, rows, heads, _ = q.shape
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, lengths=lengths)
    options = scale, value_width, splits
    if wide.takes(pages):
        return wide.attend_by_gpu(q, pages, table, lengths, *options)
    listed = q.swapaxes(0, 1).reshape(rows, gpus * heads, -1)
    results = narrow.attend_to_pages(listed, pages, table, lengths, *options)
    return jax.tree.map(lambda x: x.reshape(rows, gpus, heads, *x.shape[2:]).swapaxes(0, 1), results)


@entry_point("scale", "value_width", "with_log_totals")
def selected_attention(
    q: jax.Array,
    pages: Pool,
    slots: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    with_log_totals: bool = False,
    interpret: bool = False,
) -> Any:
    """Attend from each query to the first `counts[query]` of its `slots`, read where they lie in the pool.

    Args:
        q: `[queries, heads, width]`, float32 or bfloat16. `width` is a multiple of 64 from 128 to 576.
        pages: `[pages, 1, 64, width]`, float8_e4m3fn or bfloat16, or `IntegerPages`.
        slots: `[queries, selected]` int32, each `page * 64 + offset`, in any order.
        counts: `[queries]` int32. Later slots are not read. A count of 0 gives zeros.
        scale: Multiplies the scores before the softmax.
        value_width: 64, 128, 256 or 512.
        with_log_totals: Also return the log of each head's sum of exponentials, as a merge needs.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[queries, heads, value_width]` float32. Logsumexps are `[queries, heads]`, and below -1e29 for
        a count of 0.
    """
    operands.check_queries(q, "queries, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    operands.check_indices(len(q), ndim=2, slots=slots)
    operands.check_indices(len(q), ndim=1, counts=counts)
    mixed, logsumexps = narrow.attend_to_slots(q, pages, slots, counts, scale, value_width)
    return (mixed, logsumexps) if with_log_totals else mixed
