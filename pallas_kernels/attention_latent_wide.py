"""Latent attention on Hopper, for 64 queries at a time: prefill, and decode with many heads.

An output of 64 x 512 floats is more than one warpgroup's registers hold, so each of a block's two consumers
sums half of the columns. Only the leader computes scores; it hands each page's weights to the follower in
shared memory. Integers are dequantised on their way there, and stay rotated.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import cards, hadamard, latent_tiles, tiles, token_scales
from pallas_kernels.attention_causal import (
    LAUNCH_REGISTERS,
    SPARE_REGISTERS,
    TILE_QUERIES,
    Block,
    BlockKernel,
    attend_in_blocks,
    run_blocks,
)
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_ring import CONSUMERS
from pallas_kernels.attention_splits import MERGED_WIDTH, merge_into
from pallas_kernels.integer_pages import IntegerPages, Pool
from pallas_kernels.launch import Ref, RefUnion, kernel, store_uncoalesced
from pallas_kernels.tiles import WGMMA

# At width 576, two pages and the queries take 216 of a multiprocessor's 227 KiB.
_STAGES = 2

# Output columns that a consumer writes at once: both consumers' strips fit where the queries were.
_STRIP = 128

_COLUMNS = 8  # heads in a block of the small kernels on each side of a shard's attention


def takes(pages: Pool) -> bool:
    """Outputs are merged 64 columns at a time, so no more may be rotated together. Those of 576 are not."""
    is_rotated_widely = isinstance(pages, IntegerPages) and pages.rotated_together > hadamard.SIDE
    return cards.current().is_hopper and not is_rotated_widely


def _output_rotation(pages: Pool) -> jax.Array | None:
    """Normalised. Values are the very tile that keys are, so they are in the keys' order."""
    if not isinstance(pages, IntegerPages):
        return None
    signs = hadamard.signs(np.arange(hadamard.SIDE), latent_tiles.key_order(pages.bits), jnp.bfloat16)
    return signs * hadamard.SIDE**-0.5


def attend_to_chunks(
    q: jax.Array,
    pages: Pool,
    table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    scale: float,
    value_width: int,
    splits: int | None,
) -> jax.Array:
    """For `latent_prefill_attention`."""
    _, tokens, heads, _ = q.shape
    if (rotation := _output_rotation(pages)) is not None:
        q = hadamard.each_run_times(q, rotation)
    mixed = attend_in_blocks(
        _latent_kernel(pages, value_width),
        q,
        (pages,),
        table,
        starts,
        counts,
        query_multiple=_query_multiple(tokens * heads),
        scale=scale,
        splits=splits,
    )[..., :value_width]
    return mixed if rotation is None else hadamard.each_run_times(mixed, rotation.T)


def _query_multiple(queries: int) -> int:
    """A decode row of a few heads moves only those, and leaves the rest of the tile undefined."""
    return 8 if queries < TILE_QUERIES else TILE_QUERIES


def _latent_kernel(pages: Pool, value_width: int) -> BlockKernel:
    """Its outputs may be wider than `value_width`."""
    dtype = operands.widened_dtype(pages)
    half = max(64, value_width // CONSUMERS)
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
    consume = functools.partial(_consume)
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
) -> None:
    query_tiles, output_tiles = queries_then_outputs
    strip = output_tiles.shape[2]
    half = block.outputs.shape[1] // CONSUMERS
    moved = min(TILE_QUERIES, block.queries.shape[0])
    mine = pl.ds(block.first_query, moved)

    def add_values(consumer: int, step: jax.Array, output: jax.Array, rescale: jax.Array) -> jax.Array:
        values = block.ring.keys(step).at[:, pl.ds(consumer * half, half)]
        output *= tiles.spread(rescale, output, 0)
        output = tiles.product(weight_tile, values, onto=output)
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


def attend_by_gpu(
    q: jax.Array,
    pages: Pool,
    table: jax.Array,
    lengths: jax.Array,
    scale: float,
    value_width: int,
    splits: int | None,
) -> tuple[jax.Array, jax.Array]:
    """For `latent_share_attention`.

    One small kernel on each side converts between the order by GPU and the latent kernel's, while it rounds
    the queries or merges the splits. XLA would take several.
    """
    gpus, rows, heads, _ = q.shape
    q = jnp.pad(q.astype(jnp.float32), ((0, 0), (0, 0), (0, -heads % _COLUMNS), (0, 0)))
    lengths = jnp.clip(lengths, 0, table.shape[1] * PAGE_TOKENS)
    queries, factors = _listed_queries(q, pages, scale)
    inputs = queries, factors, (pages,), table, lengths - 1, jnp.ones_like(lengths), None
    partials = run_blocks(_latent_kernel(pages, value_width), inputs, 1, gpus * q.shape[2], splits)
    rotation = _output_rotation(pages)
    mixed, logsumexps = kernel(
        _merge_by_gpu,
        out_type=(
            jax.ShapeDtypeStruct((*q.shape[:3], value_width), jnp.float32),
            jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
        ),
        scratch_types=(hadamard.output_scratch(rotation, _COLUMNS),),
        grid=(value_width // MERGED_WIDTH, gpus * q.shape[2] // _COLUMNS, rows),
        grid_names=("value_piece", "head_group", "merged_row"),
        kernel_name="merge_by_gpu",
    )(*partials, lengths, rotation)
    return mixed[:, :, :heads], logsumexps[:, :, :heads]


def _listed_queries(q: jax.Array, pages: Pool, scale: float) -> tuple[jax.Array, jax.Array]:
    """What `prepare_queries` gives, but that the padding, which the latent kernel masks, is not written."""
    gpus, rows, heads, width = q.shape
    count = gpus * heads
    dtype, rotation = operands.widened_dtype(pages), token_scales.query_rotation(pages)
    return kernel(
        functools.partial(_list_queries, scale),
        out_type=(
            jax.ShapeDtypeStruct((rows, 1, count + -count % _query_multiple(count), width), dtype),
            jax.ShapeDtypeStruct((rows, 1, count + -count % TILE_QUERIES), jnp.float32),
        ),
        scratch_types=(None if rotation is None else tiles.swizzled((_COLUMNS, width), rotation.dtype),),
        grid=(count // _COLUMNS, rows),
        grid_names=("head_group", "query_row"),
        kernel_name="list_queries",
    )(q, rotation)


def _own_heads(heads_of_each: int) -> tuple[pl.Slice, jax.Array, pl.Slice]:
    """This block's heads in the list of all, and then their GPU and their place among that GPU's."""
    group = lax.axis_index("head_group")
    groups_of_each = heads_of_each // _COLUMNS
    among_own = pl.ds(lax.rem(group, groups_of_each) * _COLUMNS, _COLUMNS)
    return pl.ds(group * _COLUMNS, _COLUMNS), lax.div(group, groups_of_each), among_own


def _list_queries(
    scale: float, q: Ref, rotation: Ref | None, queries: Ref, factors: Ref, tile: Ref | None
) -> None:
    row = lax.axis_index("query_row")
    listed, gpu, heads = _own_heads(q.shape[2])
    if rotation is None:
        rounded, factor = tiles.round_queries(q.at[gpu, row, heads], queries.dtype)
    else:
        factor = tiles.stage_queries(q.at[gpu, row, heads], tile) * hadamard.SIDE**-0.5
        rotated = jnp.concatenate(hadamard.rotated_queries(tile, rotation, hadamard.SIDE))
        rounded = tiles.for_transposing(rotated.astype(queries.dtype))
    store_uncoalesced(queries.at[row, 0, listed].transpose((1, 0)), rounded)
    store_uncoalesced(factors.at[row, 0, listed], factor * (scale * operands.LOG2_E))


def _merge_by_gpu(
    outputs: Ref,
    logsumexps: Ref,
    lengths: Ref,
    rotation: Ref | None,
    merged: Ref,
    merged_logsumexps: Ref,
    scratch: list[Ref],
) -> None:
    piece = lax.axis_index("value_piece")
    row = lax.axis_index("merged_row")
    listed, gpu, heads = _own_heads(merged.shape[2])
    splits = outputs.shape[1]
    values = pl.ds(piece * MERGED_WIDTH, MERGED_WIDTH)
    # Only the first few splits of a short row have pages; see `split_pages`.
    pages = tiles.divide_up(lengths[row], PAGE_TOKENS)
    pages_each = jnp.maximum(tiles.divide_up(pages, splits), 1)
    count = lax.div(pages + pages_each - 1, pages_each)

    def load(split: jax.Array) -> tuple[jax.Array, Ref]:
        output = tiles.load_transposed(outputs.at[row, split, 0, listed, values])
        return plgpu.layout_cast(output, tiles.WGMMA), logsumexps.at[row, split, 0, listed]

    merge_into(
        merged.at[gpu, row, heads],
        merged_logsumexps.at[gpu, row, heads],
        piece,
        load,
        count,
        splits,
        functools.partial(hadamard.rotate_output, rotation, scratch),
    )
