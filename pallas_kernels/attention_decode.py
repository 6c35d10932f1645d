"""Split-KV decode attention for grouped-query models, over FP8 or BF16 pages.

A page is wgmma's left operand, converted in registers. That is why values are stored transposed.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import MOST_COLUMNS, Softmax, Split, attend_in_splits, plan_splits
from pallas_kernels.launch import MULTIPROCESSORS, Ref, Unsupported, whole_strips

# A block works through a page serially, so several share a multiprocessor to hide each other's latency.
_BLOCKS_PER_MULTIPROCESSOR = 3


@functools.partial(jax.jit, static_argnames=("scale", "splits", "with_log_totals", "interpret"))
def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    centre: tuple[jax.Array, ...] = (),
    *,
    scale: float,
    windows: jax.Array | None = None,
    splits: int | None = None,
    with_log_totals: bool = False,
    interpret: bool = False,
) -> Any:
    """Attend from one token per row to the first `lengths[row]` tokens of the row's pages.

    Args:
        q: `[rows, heads, head_dim]`, float32 or bfloat16. `head_dim` is 64 or 128.
        keys: `[pages, kv_heads, 64, head_dim]`, float8_e4m3fn or bfloat16. Each serves up to 16 heads.
        values: `[pages, kv_heads, head_dim, 64]`, of the same type.
        table: `[rows, width]` int32 page ids. Entries past a row's length are not read.
        lengths: `[rows]` int32. Slots past a row's length may hold anything. An empty row gives zeros.
        centre: What FP8 keys lack: `amplitude * cos(phase + position * rate)`. It has each table entry's
            place in its sequence, as int32, and then float32 amplitudes, int32 phases and int32 rates, each
            `[kv_heads, head_dim]`. A whole turn is 2^32.
        scale: Multiplies the scores before the softmax.
        windows: `[rows]` int32. A row then attends to only its last `windows[row]` tokens. Pages before those
            are not read, and earlier slots of their first page may hold anything. 0 makes the row empty.
        splits: How many blocks share a row's pages. By default, enough to fill the GPU.
        with_log_totals: Also return the log of each head's sum of exponentials, as a merge needs.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[rows, heads, head_dim]` float32. Logsumexps are `[rows, heads]`, and below -1e29 for an empty row.
    """
    operands.check_queries(q, "rows, heads, head_dim")
    operands.check_grouped_pages(q, keys, values)
    rows, heads, head_dim = q.shape
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, lengths=lengths, windows=windows)
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    if group > MOST_COLUMNS:
        raise Unsupported(f"at most {MOST_COLUMNS} query heads can share a key/value head, got {group}")

    if centre and [array.shape for array in centre] != [table.shape, *[(kv_heads, head_dim)] * 3]:
        raise Unsupported(f"a centre of shapes {[array.shape for array in centre]} does not fit the keys")

    dtype = operands.compute_dtype(keys)
    columns = whole_strips(group)
    stages = 2 if head_dim * keys.dtype.itemsize > 128 else 4  # At most 64 KiB of pages a block.
    wave = max(MULTIPROCESSORS * _BLOCKS_PER_MULTIPROCESSOR // kv_heads, 1)
    scratch_types = (
        tiles.swizzled((columns, head_dim), dtype),
        tiles.swizzled((stages, PAGE_TOKENS, head_dim), keys.dtype),
        tiles.swizzled((stages, head_dim, PAGE_TOKENS), keys.dtype),
        tiles.swizzled((columns, PAGE_TOKENS), dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )
    mixed, logsumexps = attend_in_splits(
        functools.partial(_attend_to_split, scale, interpret),
        scratch_types,
        q.reshape(rows, kv_heads, group, head_dim),
        (keys, values, table, centre),  # type: ignore[arg-type]
        plan_splits(lengths, table.shape[1], wave, splits, windows),
        value_width=head_dim,
        name="paged_attention",
        interpret=interpret,
    )
    mixed = mixed.reshape(q.shape)
    return (mixed, logsumexps.reshape(rows, heads)) if with_log_totals else mixed


def _with_centre(keys: jax.Array, entry: jax.Array, by_column: list[Ref]) -> jax.Array:
    amplitudes, phases, rates = (
        tiles.spread(plgpu.load(vector, layout=tiles.WGMMA.reduce(0), optimized=False), keys, 1)
        for vector in by_column
    )
    positions = entry * PAGE_TOKENS + tiles.indices(keys.shape, 0)
    angles = (phases + positions * rates).astype(jnp.float32) * (math.tau / 2**32)
    return (keys.astype(jnp.float32) + amplitudes * jnp.cos(angles)).astype(keys.dtype)


def _without_dead_slots(values: jax.Array, live: jax.Array, expired: jax.Array | None) -> jax.Array:
    is_partial = live < PAGE_TOKENS
    if expired is not None:
        is_partial |= expired > 0

    def masked() -> jax.Array:
        # The barrier keeps this a branch, and not selects that every page pays for.
        kept = tiles.keep_first(lax.optimization_barrier(values), live, 1, 0)
        return kept if expired is None else tiles.hide_first(kept, expired, 1, 0)

    return lax.cond(is_partial, masked, lambda: values)


def _attend_to_split(
    scale: float,
    interpret: bool,
    split: Split,
    queries: Ref,
    keys: Ref,
    values: Ref,
    table: Ref,
    centre: tuple[Ref, ...],
    query_tile: Ref,
    key_tiles: Ref,
    value_tiles: Ref,
    weight_tile: Ref,
    page_loaded: Ref,
) -> tuple[jax.Array, Softmax]:
    stages, head_dim, _ = value_tiles.shape
    columns = query_tile.shape[0]
    dtype = query_tile.dtype
    row, head, first, steps, *_ = split

    def fetch(page: jax.Array, stage: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(keys.at[page, head], key_tiles.at[stage], page_loaded.at[stage])
        plgpu.copy_gmem_to_smem(values.at[page, head], value_tiles.at[stage], page_loaded.at[stage])

    def multiply(left: jax.Array, right: Ref) -> jax.Array:
        return tiles.product(left, right.transpose((1, 0)), interpret=interpret)

    pl.loop(0, jnp.minimum(steps, stages))(lambda step: fetch(table[row, first + step], step))
    factor = tiles.stage_queries(queries, query_tile) * (scale * operands.LOG2_E)

    def attend_to_page(step: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        output, softmax = carry
        stage = lax.rem(step, stages)
        live = split.live_tokens(step)
        expired = split.expired_tokens(step)
        # Read early, so that the lookup's latency passes while this page is worked on.
        next_page = table[row, first + jnp.minimum(step + stages, steps - 1)]
        plgpu.barrier_wait(page_loaded.at[stage])

        page_keys = tiles.load_converted(key_tiles.at[stage], dtype)
        if centre:
            page_keys = _with_centre(
                page_keys, centre[0][row, first + step], [a.at[head] for a in centre[1:]]
            )
        scores = multiply(page_keys, query_tile)
        softmax, rescale = softmax.add_page(scores, factor, live, weight_tile, expired)
        page_values = _without_dead_slots(tiles.load_converted(value_tiles.at[stage], dtype), live, expired)
        # One fence shows the weights to wgmma and orders this stage's reads before its refill.
        plgpu.commit_smem()
        pl.when(step + stages < steps)(lambda: fetch(next_page, stage))
        return output * tiles.spread(rescale, output, 1) + multiply(page_values, weight_tile), softmax

    return lax.fori_loop(
        0, steps, attend_to_page, (tiles.filled((head_dim, columns), 0), Softmax.empty(columns))
    )
