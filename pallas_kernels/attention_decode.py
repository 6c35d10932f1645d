"""Split-KV decode attention for grouped-query models, over FP8 or BF16 pages.

A decode step has few queries per key/value head, and wgmma wants 64 rows on the left. So the page is the
left operand, converted in registers, and the group's queries are 8 or 16 columns: every tile here is the
transpose of the textbook one. That is why values are stored transposed.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import attention_tiles as tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_tiles import WGMMA
from pallas_kernels.launch import MULTIPROCESSORS, Ref, interpret_params, store_uncoalesced

_MAX_GROUP = 16

# A block works through a page serially, so several share a multiprocessor to hide each other's latency.
_BLOCKS_PER_MULTIPROCESSOR = 3


@functools.partial(jax.jit, static_argnames=("scale", "splits", "interpret"))
def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float,
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Attend from one token per row to the first `lengths[row]` tokens of the row's pages.

    Args:
        q: `[rows, heads, head_dim]`, float32 or bfloat16. `head_dim` is 64 or 128.
        keys: `[pages, kv_heads, 64, head_dim]`, float8_e4m3fn or bfloat16. Each serves up to 16 heads.
        values: `[pages, kv_heads, head_dim, 64]`, of the same type.
        table: `[rows, width]` int32 page ids. Entries past a row's length are not read.
        lengths: `[rows]` int32. Slots past a row's length may hold anything. An empty row gives zeros.
        scale: Multiplies the scores before the softmax.
        splits: How many blocks share a row's pages. By default, enough to fill the GPU.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[rows, heads, head_dim]` float32.
    """
    operands.check_queries(q, "rows, heads, head_dim")
    operands.check_grouped_pages(q, keys, values)
    rows, heads, head_dim = q.shape
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, lengths=lengths)
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    if group > _MAX_GROUP:
        raise ValueError(f"at most {_MAX_GROUP} query heads can share a key/value head, got {group}")

    dtype = operands.compute_dtype(keys)
    queries, factors = operands.prepare_queries(q.reshape(rows, kv_heads, group, head_dim), dtype, scale, 8)
    columns = queries.shape[2]
    stages = 2 if head_dim * keys.dtype.itemsize > 128 else 4  # At most 64 KiB of pages a block.
    wave = MULTIPROCESSORS * _BLOCKS_PER_MULTIPROCESSOR
    splits = operands.choose_splits(
        splits, rows=rows, row_blocks=kv_heads, wave=wave, table_width=table.shape[1]
    )
    outputs, log_totals = plgpu.kernel(
        functools.partial(_attend_to_split, interpret=interpret),
        out_type=(
            jax.ShapeDtypeStruct((rows, splits, kv_heads, head_dim, columns), jnp.float32),
            jax.ShapeDtypeStruct((rows, splits, kv_heads, columns), jnp.float32),
        ),
        scratch_types=(
            tiles.swizzled((columns, head_dim), dtype),
            tiles.swizzled((stages, PAGE_TOKENS, head_dim), keys.dtype),
            tiles.swizzled((stages, head_dim, PAGE_TOKENS), keys.dtype),
            tiles.swizzled((columns, PAGE_TOKENS), dtype),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ),
        grid=(rows, splits, kv_heads),
        grid_names=("decode_row", "split", "kv_head"),
        kernel_name="paged_attention",
        compiler_params=tiles.COMPILER_PARAMS,
        interpret=interpret_params(interpret),
    )(queries, factors, keys, values, table, lengths)
    merged = operands.merge_splits(outputs.swapaxes(3, 4)[:, :, :, :group], log_totals[..., :group])
    return merged.reshape(q.shape)


def _attend_to_split(
    queries: Ref,
    factors: Ref,
    keys: Ref,
    values: Ref,
    table: Ref,
    lengths: Ref,
    outputs: Ref,
    log_totals: Ref,
    query_tile: Ref,
    key_tiles: Ref,
    value_tiles: Ref,
    weight_tile: Ref,
    queries_loaded: Ref,
    page_loaded: Ref,
    *,
    interpret: bool,
) -> None:
    row, split, head = (lax.axis_index(name) for name in ("decode_row", "split", "kv_head"))
    stages, head_dim, _ = value_tiles.shape
    columns, dtype = query_tile.shape[0], query_tile.dtype
    length = jnp.minimum(lengths[row], table.shape[1] * PAGE_TOKENS)
    first, steps = tiles.split_pages(length, split, outputs.shape[1])

    def fetch(page: jax.Array, stage: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(keys.at[page, head], key_tiles.at[stage], page_loaded.at[stage])
        plgpu.copy_gmem_to_smem(values.at[page, head], value_tiles.at[stage], page_loaded.at[stage])

    def multiply(left: jax.Array, right: Ref) -> jax.Array:
        return tiles.product(left, right.transpose((1, 0)), interpret=interpret)

    plgpu.copy_gmem_to_smem(queries.at[row, head], query_tile, queries_loaded)
    pl.loop(0, jnp.minimum(steps, stages))(lambda step: fetch(table[row, first + step], step))
    factor = plgpu.load(factors.at[row, head], layout=WGMMA.reduce(0), optimized=False)
    plgpu.barrier_wait(queries_loaded)

    def attend_to_page(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, totals, peak = carry
        stage = lax.rem(step, stages)
        live = length - (first + step) * PAGE_TOKENS
        # Read early, so that the lookup's latency passes while this page is worked on.
        next_page = table[row, first + jnp.minimum(step + stages, steps - 1)]
        plgpu.barrier_wait(page_loaded.at[stage])

        scores = multiply(_load_converted(key_tiles.at[stage], dtype), query_tile)
        logits = tiles.keep_first(scores * tiles.spread(factor, scores, 1), live, 0, -jnp.inf)
        weights, rescale, peak = tiles.softmax_step(logits, peak, query_axis=1)
        weight_tile.transpose((1, 0))[...] = plgpu.layout_cast(
            weights.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED
        )
        page_values = _load_converted(value_tiles.at[stage], dtype)
        # The barrier keeps this a branch, and not selects that every page pays for.
        page_values = lax.cond(
            live < PAGE_TOKENS,
            lambda: tiles.keep_first(lax.optimization_barrier(page_values), live, 1, 0),
            lambda: page_values,
        )
        # One fence shows the weights to wgmma and orders this stage's reads before its refill.
        plgpu.commit_smem()
        pl.when(step + stages < steps)(lambda: fetch(next_page, stage))

        output = output * tiles.spread(rescale, output, 1) + multiply(page_values, weight_tile)
        # Summing over tokens crosses warps, so it waits until after the loop.
        return output, totals * tiles.spread(rescale, totals, 1) + weights, peak

    nothing_seen = (
        tiles.filled((head_dim, columns), 0),
        tiles.filled((PAGE_TOKENS, columns), 0),
        tiles.filled((columns,), tiles.NO_LOGIT, WGMMA.reduce(0)),
    )
    output, totals, peak = lax.fori_loop(0, steps, attend_to_page, nothing_seen)
    normaliser, log_total = tiles.softmax_finish(totals.sum(axis=0), peak)
    store_uncoalesced(outputs.at[row, split, head], output * tiles.spread(normaliser, output, 1))
    store_uncoalesced(log_totals.at[row, split, head], log_total)


def _load_converted(tile: Ref, dtype: jnp.dtype) -> jax.Array:
    if tile.dtype == dtype:
        return plgpu.load(tile, layout=WGMMA)
    return plgpu.layout_cast(plgpu.load(tile, layout=plgpu.Layout.WGMMA_UPCAST_2X), WGMMA).astype(dtype)
