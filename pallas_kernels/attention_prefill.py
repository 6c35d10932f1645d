"""Causal flash attention for grouped-query models, over FP8 or BF16 pages.

Each of a block's two consumers has its own 64 queries. They share every page. On Hopper, while one is in its
softmax the other has the tensor cores.

The output of a head of 256 does not fit in a consumer's registers, nor two tiles of its queries in 99 KiB. So
there both consumers score the same 64 queries, and each sums half of the values' columns.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import cards, tiles
from pallas_kernels.attention_causal import (
    LAUNCH_REGISTERS,
    SPARE_REGISTERS,
    TILE_QUERIES,
    Block,
    BlockKernel,
    attend_in_blocks,
)
from pallas_kernels.attention_ring import CONSUMERS
from pallas_kernels.launch import Ref, entry_point, store_uncoalesced

_MOST_STAGES = 4
_MOST_SUMMED = 128  # columns of the values, by one consumer


@entry_point("scale", "splits", "with_log_totals")
def prefill_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    windows: jax.Array | None = None,
    splits: int | None = None,
    with_log_totals: bool = False,
    interpret: bool = False,
) -> Any:
    """Attend from token `t` of a row to positions 0 to `starts[row] + t` of the row's pages.

    Args:
        q: `[rows, tokens, heads, head_dim]`, float32 or bfloat16. `head_dim` is 64 or 128, or with
            bfloat16 pages 192 or 256.
        keys: `[pages, kv_heads, 64, head_dim]`, float8_e4m3fn or bfloat16, with these tokens already in.
        values: `[pages, kv_heads, value_dim, 64]`, of the same type. `value_dim` is 64 or 128, or with
            bfloat16 pages 256.
        table: `[rows, width]` int32 page ids. Entries past `starts + counts` tokens are not read.
        starts: `[rows]` int32, the position of each row's first token. It need not begin a page. A token
            at a negative position gives zeros, and one past the table's end sees the whole table.
        counts: `[rows]` int32. Tokens from `counts[row]` on are padding and give zeros.
        scale: Multiplies the scores before the softmax.
        windows: `[rows]` int32. A token then sees only the last `windows[row]` positions, its own included.
            Pages before the window of a row's first token are not read, and earlier slots of that window's
            first page may hold anything. 0 gives zeros.
        splits: How many blocks share the pages that a query sees. By default, enough to fill the GPU.
        with_log_totals: Also return the log of each query's sum of exponentials, as a merge needs.
        interpret: Run in the race-detecting interpreter.

    Returns:
        `[rows, tokens, heads, value_dim]` float32. Logsumexps are `[rows, tokens, heads]`, and below -1e29
        for padding and for a token that sees nothing.
    """
    operands.check_queries(q, "rows, tokens, heads, head_dim")
    operands.check_prefill_pages(q, keys, values)
    head_dim, value_dim = q.shape[-1], values.shape[2]
    query_tiles = 1 if max(head_dim, value_dim) == 2 * _MOST_SUMMED else CONSUMERS
    block_queries = query_tiles * TILE_QUERIES
    card = cards.current()
    room = card.shared_bytes - 2 * block_queries * head_dim
    stages = min(room // (2 * operands.PAGE_TOKENS * (head_dim + value_dim)), _MOST_STAGES)
    scratch_types = (
        tiles.swizzled((query_tiles, TILE_QUERIES, head_dim), operands.compute_dtype(keys)),
        plgpu.Barrier(num_barriers=query_tiles) if card.is_hopper else None,
        None if card.is_hopper or query_tiles == 1 else plgpu.SMEM((CONSUMERS, block_queries), jnp.float32),
    )
    consume = functools.partial(_consume)
    return attend_in_blocks(
        BlockKernel("prefill_attention", consume, scratch_types, block_queries, value_dim, stages),
        q,
        (keys, values),
        table,
        starts,
        counts,
        windows=windows,
        query_multiple=block_queries,
        scale=scale,
        splits=splits,
        with_log_totals=with_log_totals,
    )


def _consume(
    block: Block, warpgroup: jax.Array, query_tiles: Ref, loaded: Ref | None, factors: Ref | None
) -> None:
    shares_queries, width = query_tiles.shape[0] == 1, block.outputs.shape[1]
    if shares_queries:
        tile, columns = jnp.int32(0), pl.ds(warpgroup * (width // CONSUMERS), width // CONSUMERS)
    else:
        tile, columns = warpgroup, pl.ds(0, width)
    once_for_each_tile = pl.when(warpgroup == 0 if shares_queries else True)
    first_query = block.first_query + tile * TILE_QUERIES
    queries, query_tile = block.queries.at[pl.ds(first_query, TILE_QUERIES)], query_tiles.at[tile]
    if loaded is None:

        @once_for_each_tile
        def _() -> None:  # the wait for the first page shows it to the other consumer
            layout = plgpu.Layout.SMEM_GMEM_COPY(query_tile.shape, query_tile.dtype, swizzle=128)
            query_tile[...] = plgpu.load(queries, layout=layout, optimized=False)

        # Read in place, they would share their offsets with the logsumexps, which would then be spilled.
        if factors is not None:
            factors[warpgroup] = block.factors[...]
            block = dataclasses.replace(block, factors=factors.at[warpgroup])
    else:
        plgpu.set_max_registers(LAUNCH_REGISTERS + SPARE_REGISTERS // CONSUMERS // 8 * 8, action="increase")
        once_for_each_tile(lambda: plgpu.copy_gmem_to_smem(queries, query_tile, loaded.at[tile]))
        plgpu.barrier_wait(loaded.at[tile])

    def add_values(step: jax.Array, output: jax.Array, weights: jax.Array, rescale: jax.Array) -> jax.Array:
        values = block.ring.transposed_values(step).at[columns].transpose((1, 0))
        if loaded is None and query_tile.shape[1] > 128:
            # No registers are left for a second sum. Such pages are bfloat16, which rounds far more than mma.
            return tiles.product(weights, values, onto=output * tiles.spread(rescale, output, 0))
        page_output = tiles.product(weights, values)
        block.ring.release(step)
        return output * tiles.spread(rescale, output, 0) + page_output

    output, normaliser, logsumexp = block.softmax_over_pages(
        query_tiles, tile, tiles.filled((TILE_QUERIES, columns.size), 0), add_values
    )
    # Or the queries' addresses would be kept through the loop for this, and spilled.
    mine = pl.ds(lax.optimization_barrier(first_query), TILE_QUERIES)
    store_uncoalesced(block.outputs.at[mine, columns], block.normalise(output, normaliser, first_query))
    once_for_each_tile(lambda: store_uncoalesced(block.logsumexps.at[mine], logsumexp))
