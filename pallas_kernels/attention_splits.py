"""The frame of the decode kernels: rows are cut into splits by their true lengths, and merged again.

A decode step has few queries for each key/value head, and a product wants 64 rows on the left. So a page is
the left operand and the queries are 8 or 16 columns: every tile here is the transpose of the textbook one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hadamard, inline, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS, check_splits
from pallas_kernels.copies import ROWS
from pallas_kernels.launch import Ref, kernel, store_uncoalesced
from pallas_kernels.tiles import WGMMA

MOST_COLUMNS = 16
MERGED_WIDTH = 64  # output columns that one block merges

_FEWEST_PAGES = 3  # for each split. With fewer, its output is a large part of the bytes that it moves.
_MERGED_AT_ONCE = 8  # so that their loads are in flight together


class SplitPlan(NamedTuple):
    """Which block does what. It depends on lengths and windows alone, so layers that are alike share one."""

    block_rows: Any  # int32 [blocks]: the number of rows for a block with nothing to do
    first_blocks: Any  # int32 [rows]
    block_counts: Any  # int32 [rows]
    lengths: Any  # int32 [rows]
    window_starts: Any  # int32 [rows]: the first position that is seen. None without windows.


class Split(NamedTuple):
    """One block's work: `steps` pages of a row, from table entry `first` on. There is at least one."""

    row: jax.Array
    group: jax.Array  # of query heads
    first: jax.Array
    steps: jax.Array
    length: jax.Array  # of the whole row, in tokens
    window_start: jax.Array | None

    def live_tokens(self, step: jax.Array) -> jax.Array:
        """At least 64 for a whole page."""
        return self.length - (self.first + step) * PAGE_TOKENS

    def expired_tokens(self, step: jax.Array) -> jax.Array | None:
        """How many of a page's slots lie before the window, if there is one. At most 0 for a whole page."""
        if self.window_start is None:
            return None
        return self.window_start - (self.first + step) * PAGE_TOKENS

    def next_step(self, step: jax.Array) -> jax.Array:
        """The last has itself."""
        return jnp.minimum(step + 1, self.steps - 1)

    def live_rows(self, step: jax.Array, rows: jax.Array) -> jax.Array:
        """A step's 64 rows of a pool, as a `Gather` takes them: with -1 for each dead token."""
        rows = tiles.keep_first(rows, self.live_tokens(step), 0, -1, ROWS)
        expired = self.expired_tokens(step)
        return rows if expired is None else tiles.hide_first(rows, expired, 0, -1, ROWS)


class Softmax(NamedTuple):
    """The online softmax's state. Summing over tokens crosses warps, so that waits until the end."""

    totals: jax.Array  # [64, columns]
    peak: jax.Array  # [columns]

    @classmethod
    def empty(cls, columns: int) -> "Softmax":
        return cls(
            tiles.filled((PAGE_TOKENS, columns), 0), tiles.filled((columns,), tiles.NO_LOGIT, WGMMA.reduce(0))
        )

    def add_page(
        self,
        scores: jax.Array,
        factor: jax.Array,
        live: jax.Array,
        expired: jax.Array | None = None,
    ) -> tuple["Softmax", jax.Array, jax.Array]:
        """Returns the new state, the page's weights, and what rescales the output."""
        logits = tiles.keep_first(scores * tiles.spread(factor, scores, 1), live, 0, -jnp.inf)
        if expired is not None:
            logits = tiles.hide_first(logits, expired, 0, -jnp.inf)
        weights, rescale, peak = tiles.softmax_step(logits, self.peak, query_axis=1)
        return Softmax(self.totals * tiles.spread(rescale, weights, 1) + weights, peak), weights, rescale


def plan_splits(
    lengths: jax.Array, table_width: int, wave: int, splits: int | None, windows: jax.Array | None = None
) -> SplitPlan:
    """Blocks of about equal work, or `splits` for each row. The GPU holds `wave` blocks at once."""
    rows = len(lengths)
    lengths = jnp.clip(lengths, 0, table_width * PAGE_TOKENS)
    pages = pl.cdiv(lengths, PAGE_TOKENS)
    window_starts = None
    if windows is not None:
        window_starts = lengths - jnp.clip(windows, 0, lengths)
        pages = jnp.where(window_starts < lengths, pages - window_starts // PAGE_TOKENS, 0)
    if splits is None and rows >= 2 * wave:
        splits = 1
    if splits is None:
        # Rounding up costs each row a block at most, so take enough whole waves for that to be a small part.
        blocks = wave * pl.cdiv(4 * rows, wave)
        pages_each = jnp.maximum(pl.cdiv(pages.sum(), blocks - rows), _FEWEST_PAGES)
        counts = pl.cdiv(pages, pages_each)
        blocks = min(blocks, rows * pl.cdiv(table_width, _FEWEST_PAGES))
    else:
        check_splits(rows, splits)
        counts = jnp.minimum(pages, splits)
        blocks = rows * splits
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    block_rows = jnp.sum(jnp.arange(blocks)[:, None] >= ends, axis=1, dtype=jnp.int32)
    return SplitPlan(block_rows, ends - counts, counts, lengths, window_starts)


def for_own_split(plan: SplitPlan, block: jax.Array, group: jax.Array, run: Callable[[Split], None]) -> None:
    """Inside a kernel, call `run` if the plan gives this block any work."""
    row = plan.block_rows[block]

    @pl.when(row < plan.lengths.shape[0])
    def _() -> None:
        length = plan.lengths[row]
        index = block - plan.first_blocks[row]
        count = plan.block_counts[row]
        pages = tiles.divide_up(length, PAGE_TOKENS)
        if plan.window_starts is None:
            first, steps = _even_part(pages, index, count)
            run(Split(row, group, first, steps, length, None))
        else:
            window_start = plan.window_starts[row]
            skipped = lax.div(window_start, PAGE_TOKENS)
            first, steps = _even_part(pages - skipped, index, count)
            run(Split(row, group, skipped + first, steps, length, window_start))


def _even_part(pages: jax.Array, index: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first page of one of `count` parts, and how many it has."""
    first = lax.div(index * pages, count)
    return first, lax.div((index + 1) * pages, count) - first


def attend_in_splits(
    attend: Callable[..., tuple[jax.Array, Softmax]],
    scratch_types: Sequence[Any],
    q: jax.Array,
    operands: tuple[Any, ...],
    plan: SplitPlan,
    *,
    value_width: int,
    name: str,
    output_layout: Any = WGMMA,
    output_rotation: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Map `q`, `[rows, groups, heads of a group, width]`, to outputs of `value_width`, and their logsumexps.

    `attend(split, queries, *operands, *scratch)` returns an unnormalised output, `[value_width, columns]`.
    Its registers are stored as if they were in `output_layout`. The merge multiplies each 64 of its rows by
    `output_rotation`, if there is one.
    """
    rows, groups, heads, _ = q.shape
    queries = jnp.pad(q.astype(jnp.float32), ((0, 0), (0, 0), (0, -heads % 8), (0, 0)))
    blocks = len(plan.block_rows)
    columns = queries.shape[2]
    partials = kernel(
        functools.partial(_run_block, attend, output_layout),
        out_type=(
            jax.ShapeDtypeStruct((blocks, groups, value_width, columns), jnp.float32),
            jax.ShapeDtypeStruct((blocks, groups, columns), jnp.float32),
        ),
        scratch_types=(scratch_types,),
        grid=(blocks, groups),
        grid_names=("split", "head_group"),
        kernel_name=name,
    )(queries, operands, plan)
    merged, logsumexps = kernel(
        _merge,
        out_type=(
            jax.ShapeDtypeStruct((rows, groups, columns, value_width), jnp.float32),
            jax.ShapeDtypeStruct((rows, groups, columns), jnp.float32),
        ),
        scratch_types=(hadamard.output_scratch(output_rotation, columns),),
        grid=(value_width // MERGED_WIDTH, groups, rows),
        grid_names=("value_piece", "head_group", "merged_row"),
        kernel_name="merge_splits",
    )(*partials, plan.first_blocks, plan.block_counts, output_rotation)
    return merged[:, :, :heads], logsumexps[:, :, :heads]


def _run_block(
    attend: Callable[..., tuple[jax.Array, Softmax]],
    output_layout: Any,
    queries: Ref,
    operands: tuple[Ref, ...],
    plan: SplitPlan,
    outputs: Ref,
    logsumexps: Ref,
    scratch: Sequence[Ref],
) -> None:
    block = lax.axis_index("split")
    group = lax.axis_index("head_group")

    def run(split: Split) -> None:
        output, softmax = attend(split, queries.at[split.row, group], *operands, *scratch)
        normaliser, logsumexp = tiles.softmax_finish(softmax.totals.sum(axis=0), softmax.peak)
        output *= tiles.spread(normaliser, output, 1)
        if output_layout != WGMMA:
            output = inline.relabel(output, WGMMA, output_layout)
        store_uncoalesced(outputs.at[block, group], output)
        store_uncoalesced(logsumexps.at[block, group], logsumexp)

    for_own_split(plan, block, group, run)


def _merge(
    outputs: Ref,
    logsumexps: Ref,
    first_blocks: Ref,
    block_counts: Ref,
    rotation: Ref | None,
    merged: Ref,
    merged_logsumexps: Ref,
    scratch: list[Ref],
) -> None:
    piece, group, row = (lax.axis_index(name) for name in ("value_piece", "head_group", "merged_row"))
    values = pl.ds(piece * MERGED_WIDTH, MERGED_WIDTH)
    first = first_blocks[row]

    def load(split: jax.Array) -> tuple[jax.Array, Ref]:
        output = plgpu.load(outputs.at[first + split, group, values], layout=WGMMA, optimized=False)
        return output, logsumexps.at[first + split, group]

    merge_into(
        merged.at[row, group],
        merged_logsumexps.at[row, group],
        piece,
        load,
        block_counts[row],
        outputs.shape[0],
        functools.partial(hadamard.rotate_output, rotation, scratch),
    )


def merge_into(
    merged: Ref,
    merged_logsumexps: Ref,
    piece: jax.Array,
    load: Callable[[jax.Array], tuple[jax.Array, Ref]],
    count: jax.Array,
    most: int,
    finish: Callable[[jax.Array], jax.Array],
) -> None:
    """Merge `count` splits, which is at most `most`, into one piece of `merged`, `[columns, value_width]`.

    `load(split)` gives that piece of its output, `[MERGED_WIDTH, columns]`, and where its logsumexps are.
    `finish` is applied to the merged piece.
    """
    columns = merged.shape[0]
    at_once = min(_MERGED_AT_ONCE, most)

    def add_splits(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, total, peak = carry
        for offset in range(at_once):
            index = turn * at_once + offset
            part, logsumexps = load(jnp.minimum(index, count - 1))
            logsumexp = plgpu.load(logsumexps, layout=WGMMA.reduce(0), optimized=False)
            new_peak = jnp.maximum(peak, logsumexp)
            rescale = jnp.exp2(peak - new_peak)
            weight = jnp.exp2(logsumexp - new_peak) * jnp.where(index < count, 1.0, 0.0)
            output = output * tiles.spread(rescale, output, 1) + part * tiles.spread(weight, output, 1)
            total = total * rescale + weight
            peak = new_peak
        return output, total, peak

    total = tiles.filled((columns,), 0, WGMMA.reduce(0))
    peak = tiles.filled((columns,), tiles.NO_LOGIT, WGMMA.reduce(0))
    start = tiles.filled((MERGED_WIDTH, columns), 0), total, peak
    output, total, peak = lax.fori_loop(0, tiles.divide_up(count, at_once), add_splits, start)
    normaliser, logsumexp = tiles.softmax_finish(total, peak)
    output *= tiles.spread(normaliser, output, 1)
    values = pl.ds(piece * MERGED_WIDTH, MERGED_WIDTH)
    tiles.store_transposed(merged.at[:, values], finish(output))
    pl.when(piece == 0)(lambda: store_uncoalesced(merged_logsumexps, tiles.natural_logsumexps(logsumexp)))
