"""Absorbed multi-head latent attention (MLA) over FP8 or BF16 pages: prefill, and decode with many heads.

Every head reads the same cached row, whose first `value_width` columns are also its value. An output of
64 x 512 floats is more than one warpgroup's registers hold, so each of a block's two consumers sums half of
the columns. Only the leader computes scores; it hands each page's weights to the follower in shared memory.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import attention_tiles as tiles
from pallas_kernels.attention_causal import (
    LAUNCH_REGISTERS,
    SPARE_REGISTERS,
    TILE_QUERIES,
    Block,
    BlockKernel,
    attend_in_blocks,
)
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_ring import CONSUMERS
from pallas_kernels.attention_tiles import WGMMA
from pallas_kernels.launch import Ref, RefUnion, store_uncoalesced

# At width 576, two pages and the queries take 216 of a multiprocessor's 227 KiB.
_STAGES = 2

# Output columns that a consumer writes at once: both consumers' strips fit where the queries were.
_STRIP = 128


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "splits", "interpret"))
def latent_prefill_attention(
    q: jax.Array,
    pages: jax.Array,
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
    _, tokens, heads, _ = q.shape
    return attend_in_blocks(
        latent_kernel(pages, value_width, interpret),
        q,
        (pages,),
        table,
        starts,
        counts,
        query_multiple=query_multiple(tokens * heads),
        scale=scale,
        splits=splits,
        interpret=interpret,
    )[..., :value_width]


def query_multiple(queries: int) -> int:
    """A decode row of a few heads moves only those, and leaves the rest of the tile undefined."""
    return 8 if queries < TILE_QUERIES else TILE_QUERIES


def latent_kernel(pages: jax.Array, value_width: int, interpret: bool) -> BlockKernel:
    """Its outputs may be wider than `value_width`."""
    dtype, half = operands.compute_dtype(pages), max(64, value_width // CONSUMERS)
    scratch_types = (
        # Outputs leave through the memory that held the queries.
        RefUnion(
            tiles.swizzled((1, TILE_QUERIES, pages.shape[3]), dtype),
            tiles.swizzled((CONSUMERS, TILE_QUERIES, min(half, _STRIP)), jnp.float32),
        ),
        tiles.swizzled((TILE_QUERIES, PAGE_TOKENS), dtype),
        plgpu.SMEM((TILE_QUERIES,), jnp.float32),
        *[plgpu.Barrier()] * 3,
    )
    consume = functools.partial(_consume, interpret=interpret)
    return BlockKernel("latent_attention", consume, scratch_types, TILE_QUERIES, CONSUMERS * half, _STAGES)


def _consume(
    block: Block,
    warpgroup: jax.Array,
    queries_then_outputs: Ref,
    weight_tile: Ref,
    multipliers: Ref,
    queries_loaded: Ref,
    handed_over: Ref,
    taken: Ref,
    *,
    interpret: bool,
) -> None:
    query_tiles, output_tiles = queries_then_outputs
    strip = output_tiles.shape[2]
    half = block.outputs.shape[1] // CONSUMERS
    moved = min(TILE_QUERIES, block.queries.shape[0])
    mine = pl.ds(block.first_query, moved)

    def add_values(consumer: int, step: jax.Array, output: jax.Array, rescale: jax.Array) -> jax.Array:
        values = block.ring.keys(step).at[:, pl.ds(consumer * half, half)]
        output *= tiles.spread(rescale, output, 0)
        output = tiles.product(weight_tile, values, onto=output, interpret=interpret)
        block.ring.release(step)
        return output

    def write(consumer: int, output: jax.Array, normaliser: jax.Array) -> None:
        staged = output_tiles.at[consumer]
        for left in range(0, half, strip):
            staged[...] = block.normalise(output[:, left : left + strip], normaliser, block.first_query)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                staged.at[:moved], block.outputs.at[mine, pl.ds(consumer * half + left, strip)]
            )
            plgpu.wait_smem_to_gmem(0)

    # The leader hands over once a page, with the weights and their rescale, and last with the normaliser.
    def hand_over(multiplier: jax.Array, weights: jax.Array | None = None) -> None:
        plgpu.barrier_wait(taken)
        store_uncoalesced(multipliers, multiplier)
        if weights is not None:
            weight_tile[...] = weights
        plgpu.commit_smem()
        plgpu.barrier_arrive(handed_over)

    def take_next() -> jax.Array:
        plgpu.barrier_arrive(taken)
        plgpu.barrier_wait(handed_over)
        return plgpu.load(multipliers, layout=WGMMA.reduce(1), optimized=False)

    def lead() -> None:
        def hand_over_and_add(
            step: jax.Array, output: jax.Array, weights: jax.Array, rescale: jax.Array
        ) -> jax.Array:
            hand_over(rescale, weights)
            return add_values(0, step, output, rescale)

        plgpu.set_max_registers(LAUNCH_REGISTERS + SPARE_REGISTERS, action="increase")
        plgpu.copy_gmem_to_smem(block.queries.at[mine], query_tiles.at[0, :moved], queries_loaded)
        plgpu.barrier_wait(queries_loaded)
        output, normaliser, logsumexp = block.softmax_over_pages(
            query_tiles, jnp.int32(0), tiles.filled((TILE_QUERIES, half), 0), hand_over_and_add
        )
        hand_over(normaliser)
        store_uncoalesced(block.logsumexps.at[pl.ds(block.first_query, TILE_QUERIES)], logsumexp)
        write(0, output, normaliser)

    def follow() -> None:
        def add_page(step: jax.Array, output: jax.Array) -> jax.Array:
            block.ring.wait(step)
            return add_values(1, step, output, take_next())

        # No change, but ptxas ignores every warpgroup's limit unless each states one.
        plgpu.set_max_registers(LAUNCH_REGISTERS, action="increase")
        output = lax.fori_loop(0, block.ring.steps, add_page, tiles.filled((TILE_QUERIES, half), 0))
        write(1, output, take_next())

    lax.cond(warpgroup == 0, lead, follow)
