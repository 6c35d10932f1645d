"""The frame of the kernels whose queries are wgmma's rows: grouped-query prefill and latent attention.

A row's queries for one key/value head form a list, token by token, with `group` heads to a token. A block
takes a run of that list and one split of the pages that the run can see. The kernel's own `consume` runs on
two warpgroups. On Hopper a third streams pages into a ring of 16-bit tiles. On other cards the two fetch the
pages themselves.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import cards, launch, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_relay import PageRelay
from pallas_kernels.attention_ring import CONSUMERS, PageRing
from pallas_kernels.integer_pages import Pool
from pallas_kernels.launch import LANE_PARAMS, Ref
from pallas_kernels.tiles import WGMMA

# The queries that one warpgroup multiplies at once.
TILE_QUERIES = 64

_MMA_COLUMNS = 64

# Each warpgroup starts with 168 registers a thread. The producer gives some up, and the consumers may claim
# that many between them, in eights. A claim for more would wait forever.
LAUNCH_REGISTERS = 168
SPARE_REGISTERS = 72


@dataclass(frozen=True)
class Block:
    """One block's work. The references are cut down to its row, key/value head and split."""

    queries: Ref  # [queries, width]
    factors: Ref  # of this block's queries alone
    outputs: Ref  # [queries, value_width]
    logsumexps: Ref  # [queries]
    ring: PageRing | PageRelay
    first_query: jax.Array
    live_queries: jax.Array
    group: int
    # The position of the row's first query, counted from the start of this split.
    start: jax.Array
    window: jax.Array | None

    def softmax_over_pages(
        self, query_tiles: Ref, tile: jax.Array, output: Any, add_values: Callable[..., Any]
    ) -> tuple[Any, jax.Array, jax.Array]:
        """Run the online softmax for `query_tiles[tile]`; return `output`, its normaliser and logsumexp.

        For each page, `add_values(step, output, weights, rescale)` returns the new output.
        """
        first_query = self.first_query + tile * TILE_QUERIES
        factor = plgpu.load(
            self.factors.at[pl.ds(tile * TILE_QUERIES, TILE_QUERIES)], layout=WGMMA.reduce(1), optimized=False
        )

        def attend_to_page(step: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            output, total, peak = carry
            self.ring.wait(step)
            # Or the compiler would hoist a descriptor per 16 columns out of the loop, and spill them.
            query_tile = query_tiles.at[lax.optimization_barrier(tile)]
            scores = _scores(query_tile, self.ring.keys(step))
            logits = scores * tiles.spread(factor, scores, 0)
            # The first of this tile's queries that may see the page's first key. Each later key adds a group.
            first_reader = (step * PAGE_TOKENS - self.start) * self.group - first_query
            logits = lax.cond(
                first_reader + (PAGE_TOKENS - 1) * self.group > 0,
                lambda: _hide_later_keys(logits, first_reader, self.group),
                lambda: logits,
            )
            if self.window is not None:
                logits = _hide_expired_keys(logits, first_reader + self.window * self.group, self.group)
            weights, rescale, peak = tiles.softmax_step(logits, peak, query_axis=0)
            total = total * rescale + weights.sum(axis=1)
            return add_values(step, output, weights.astype(query_tile.dtype), rescale), total, peak

        total = tiles.filled((TILE_QUERIES,), 0, WGMMA.reduce(1))
        peak = tiles.filled((TILE_QUERIES,), tiles.NO_LOGIT, WGMMA.reduce(1))
        output, total, peak = lax.fori_loop(0, self.ring.steps, attend_to_page, (output, total, peak))
        normaliser, logsumexp = tiles.softmax_finish(total, peak)
        # Padding may hold NaN, which must not reach the merge.
        live = self.live_queries - first_query
        return output, normaliser, tiles.keep_first(logsumexp, live, 0, tiles.NO_LOGIT, WGMMA.reduce(1))

    def normalise(self, output: jax.Array, normaliser: jax.Array, first_query: jax.Array) -> jax.Array:
        output *= tiles.spread(normaliser, output, 0)
        return tiles.keep_first(output, self.live_queries - first_query, 0, 0)


def _scores(queries: Ref, keys: Ref) -> jax.Array:
    if cards.current().is_hopper:
        return tiles.product(queries, keys.transpose((1, 0)))
    # mma's operands pass through the registers, which cannot hold a wide head's all at once.
    scores = tiles.filled((TILE_QUERIES, PAGE_TOKENS), 0)
    for left in range(0, keys.shape[1], _MMA_COLUMNS):
        columns = pl.ds(left, _MMA_COLUMNS)
        scores = tiles.product(queries.at[:, columns], keys.at[:, columns].transpose((1, 0)), onto=scores)
    return scores


def _hide_later_keys(logits: jax.Array, first_reader: jax.Array, group: int) -> jax.Array:
    return jnp.where(_has_reached(logits, first_reader, group), logits, -jnp.inf)


def _hide_expired_keys(logits: jax.Array, first_past: jax.Array, group: int) -> jax.Array:
    """`first_past` is the first of the tile's queries whose window has moved past the page's first key."""
    return lax.cond(
        first_past < TILE_QUERIES,
        lambda: jnp.where(_has_reached(logits, first_past, group), -jnp.inf, logits),
        lambda: logits,
    )


def _has_reached(logits: jax.Array, first: jax.Array, group: int) -> jax.Array:
    """Whether each query has reached each key. Query `first` reaches one, and each later token one more."""
    query, slot = tiles.indices(logits.shape, 0), tiles.indices(logits.shape, 1)
    # The barrier keeps a mask in its branch, which most pages skip.
    lead = query - lax.optimization_barrier(first)
    # This is `slot * group <= lead`, with constants on the left, so that no slot needs a register.
    return (slot & ~tiles.LANE_BITS) * group <= lax.optimization_barrier(
        lead - (slot & tiles.LANE_BITS) * group
    )


class BlockKernel(NamedTuple):
    """What differs between the kernels of this frame."""

    name: str
    consume: Callable[..., None]  # (block, warpgroup, *scratch) writes a block's outputs and logsumexps
    scratch_types: Sequence[Any]
    block_queries: int
    value_width: int
    stages: int  # of Hopper's ring


def attend_in_blocks(
    kernel: BlockKernel,
    q: jax.Array,
    pools: tuple[Pool, ...],
    table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    windows: jax.Array | None = None,
    query_multiple: int,
    scale: float,
    splits: int | None,
    with_log_totals: bool = False,
) -> Any:
    """Map `q`, `[rows, tokens, heads, width]`, to `[rows, tokens, heads, value_width]`, and its logsumexps.

    `pools` are the keys and, unless those serve as values too, the transposed values. The list of queries is
    padded to a multiple of `query_multiple`; the factors and logsumexps always cover whole blocks.
    """
    rows, tokens, heads, width = q.shape
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, starts=starts, counts=counts, windows=windows)
    kv_heads = pools[0].shape[1]
    group = heads // kv_heads
    listed = q.reshape(rows, tokens, kv_heads, group, width).swapaxes(1, 2).reshape(rows, kv_heads, -1, width)
    dtype = operands.widened_dtype(pools[0])
    queries, factors = operands.prepare_queries(listed, dtype, scale, query_multiple)
    factors = jnp.pad(factors, ((0, 0), (0, 0), (0, -factors.shape[2] % kernel.block_queries)))
    outputs, logsumexps = run_blocks(
        kernel, (queries, factors, pools, table, starts, counts, windows), tokens, group, splits
    )
    outputs, logsumexps = outputs[:, :, :, : tokens * group], logsumexps[..., : tokens * group]

    def by_token(listed: jax.Array) -> jax.Array:
        each = listed.shape[3:]
        return (
            listed.reshape(rows, kv_heads, tokens, group, *each).swapaxes(1, 2).reshape(*q.shape[:3], *each)
        )

    merged = by_token(operands.merge_splits(outputs, logsumexps))
    if not with_log_totals:
        return merged
    peak = logsumexps.max(axis=1)
    totals = tiles.natural_logsumexps(peak + jnp.log2(jnp.exp2(logsumexps - peak[:, None]).sum(axis=1)))
    # Exactly a constant: XLA may round a product differently in two places, which a merge would magnify.
    return merged, by_token(jnp.where(peak <= tiles.NO_LOGIT, tiles.NO_LOGIT, totals))


def run_blocks(
    kernel: BlockKernel, inputs: tuple[Any, ...], tokens: int, group: int, splits: int | None
) -> tuple[jax.Array, jax.Array]:
    """Each split's outputs and logsumexps, `[rows, splits, kv_heads, queries, ...]`.

    `inputs` are the prepared queries and their factors, the pools, the table, the starts, the counts, and the
    windows or None.
    """
    queries, factors, pools, table, *_ = inputs
    rows, kv_heads, listed, _ = queries.shape
    runs = factors.shape[2] // kernel.block_queries
    splits = operands.choose_splits(
        splits,
        rows=rows,
        row_blocks=kv_heads * runs,
        wave=cards.current().multiprocessors,
        table_width=table.shape[1],
    )
    if cards.current().is_hopper:
        ring_types, warpgroups = PageRing.scratch_types(pools, queries.dtype, kernel.stages), CONSUMERS + 1
    else:
        ring_types, warpgroups = PageRelay.scratch_types(pools, queries.dtype), CONSUMERS
    return launch.kernel(
        functools.partial(_run_block, consume=kernel.consume, group=group, tokens=tokens, runs=runs),
        out_type=(
            jax.ShapeDtypeStruct((rows, splits, kv_heads, listed, kernel.value_width), jnp.float32),
            jax.ShapeDtypeStruct((rows, splits, kv_heads, factors.shape[2]), jnp.float32),
        ),
        scratch_types=(ring_types, kernel.scratch_types),
        grid=(rows, splits, kv_heads, runs),
        grid_names=("query_row", "split", "kv_head", "query_run"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=kernel.name,
        # No reduction here crosses warps, and the latent kernel needs the memory.
        compiler_params=LANE_PARAMS.replace(reduction_scratch_bytes=0),
    )(*inputs)


def _run_block(
    queries: Ref,
    factors: Ref,
    pools: tuple[Ref, ...],
    table: Ref,
    starts: Ref,
    counts: Ref,
    windows: Ref | None,
    outputs: Ref,
    logsumexps: Ref,
    ring_scratch: tuple[Any, ...],
    scratch: Sequence[Ref],
    *,
    consume: Callable[..., None],
    group: int,
    tokens: int,
    runs: int,
) -> None:
    row, split, head, run, warpgroup = (
        lax.axis_index(name) for name in ("query_row", "split", "kv_head", "query_run", "warpgroup")
    )
    block_queries = factors.shape[2] // runs
    # Later queries see more pages. Starting them first leaves short blocks to fill the last wave.
    first_query = (runs - 1 - run) * block_queries
    start = starts[row]
    count = jnp.minimum(counts[row], tokens)
    end = start + jnp.minimum(count, tiles.divide_up(first_query + block_queries, group))
    visible = jnp.where(first_query < count * group, jnp.clip(end, 0, table.shape[1] * PAGE_TOKENS), 0)
    if windows is None:
        window = None
        first_page, steps = tiles.split_pages(visible, split, outputs.shape[1])
        expired = None
    else:
        # No longer than the row, so that counting it in queries cannot overflow.
        window = jnp.clip(windows[row], 0, start + count)
        window_start = start + 1 - window  # of the row's first query
        block_start = jnp.clip(window_start + lax.div(first_query, group), 0, visible)
        skipped = lax.div(block_start, PAGE_TOKENS)
        first_page, steps = tiles.split_pages(visible - skipped * PAGE_TOKENS, split, outputs.shape[1])
        first_page += skipped
        expired = window_start - first_page * PAGE_TOKENS
    live = visible - first_page * PAGE_TOKENS

    def page_at(step: jax.Array) -> jax.Array:
        return table[row, first_page + step]

    def consume_from(ring: PageRing | PageRelay) -> None:
        block = Block(
            queries=queries.at[row, head],
            factors=factors.at[row, head, pl.ds(first_query, block_queries)],
            outputs=outputs.at[row, split, head],
            logsumexps=logsumexps.at[row, split, head],
            ring=ring,
            first_query=first_query,
            live_queries=count * group,
            group=group,
            start=start - first_page * PAGE_TOKENS,
            window=window,
        )
        consume(block, warpgroup, *scratch)

    if not cards.current().is_hopper:
        buffers, arrivals = ring_scratch
        relay = PageRelay(buffers, arrivals or buffers, pools, head, page_at, steps, live, expired, warpgroup)
        relay.start()
        consume_from(relay)
        return

    buffers, filled, released = ring_scratch
    ring = PageRing(buffers, filled, released, steps)

    @pl.when(warpgroup == CONSUMERS)
    def _produce() -> None:
        plgpu.set_max_registers(LAUNCH_REGISTERS - SPARE_REGISTERS, action="decrease")
        ring.stream(pools, head, page_at, live, expired)

    pl.when(warpgroup < CONSUMERS)(lambda: consume_from(ring))
