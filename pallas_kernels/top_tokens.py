"""The slots of each query's `top_k` best tokens, by radix selection: exact, in the row's order, with no sort.

Histograms of three digits give the lowest score that is chosen, and one more pass lists the tokens. With many
queries, one block does all that for each. With few, a row is cut into parts, each with a block, and each pass
is a kernel that adds up the histograms of the one before. So no block waits for another, and the work is the
same however the scores are spread. It is in proportion to a row's true length, whatever its table's width.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards, histograms, scatters, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.histograms import DIGITS, LOWEST, Cut, Digit, Histogram, Total
from pallas_kernels.launch import Index, Ref, kernel
from pallas_kernels.scatters import IN_ORDER, TILE

TILE_PAGES = TILE[0]  # read at a time
_TILE_TOKENS = TILE_PAGES * PAGE_TOKENS

_BLOCKS_PER_MULTIPROCESSOR = 4
_FEWEST_PARTS = 8  # for which two more launches should pay
_MOST_PARTS = DIGITS[-1].blocks_at_once

_INFINITY = 0x7F800000  # as a float32's bits
_TIED_BITS = 16  # one sum counts both: tokens above the cut below this bit, and those at it above


class Scored(NamedTuple):
    """Each query's tokens."""

    scores: Any  # `sortable`, [queries, whole tiles of pages, 64]. Past a query's length it is undefined.
    lengths: Any  # int32 [queries]
    table: Any  # int32 [rows, as many pages]
    table_rows: Any  # int32 [queries]


class Counted(NamedTuple):
    """The histograms of one digit that a kernel's blocks stored."""

    histograms: Sequence[Any]  # of `Digit.stored_types`
    first_blocks: Any  # int32 [queries]
    block_counts: Any  # int32 [queries]
    floors: Any = None  # int32 [queries]. None for the first digit.

    def total(self, digit: Digit, query: jax.Array) -> Total:
        coarse, fine = self.histograms
        return Total(digit, coarse, fine, self.first_blocks[query], self.block_counts[query])

    def floor(self, query: jax.Array) -> Index:
        return LOWEST if self.floors is None else self.floors[query]


def sortable(scores: jax.Array) -> jax.Array:
    """Integers that sort as the floats do. Both zeros tie, and a NaN ranks first, with infinity.

    They start at `LOWEST`, which leaves the first digit's last bin to those two.
    """
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    signed = jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return jnp.where(scores == scores, signed, _INFINITY) + (LOWEST + _INFINITY)


def count_parts(queries: int, table_width: int) -> int:
    """How many blocks may share a query's tokens."""
    wave = cards.current().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    parts = min(wave // queries, pl.cdiv(table_width, TILE_PAGES), _MOST_PARTS)
    return parts if parts >= _FEWEST_PARTS else 1


def best_slots(scored: Scored, top_k: int) -> tuple[jax.Array, jax.Array]:
    """Return `[queries, top_k]` slots, and each query's count of scores that are NaN or infinity."""
    return kernel(
        _select_whole_row,
        out_type=_result_types(scored, top_k),
        scratch_types=(scatters.WARP_TOTALS,),
        grid=scored.lengths.shape,
        grid_names=("query",),
        kernel_name="best_slots",
    )(scored)


def best_slots_in_parts(
    scored: Scored, top_k: int, first: Counted, parts: int
) -> tuple[jax.Array, jax.Array]:
    """As `best_slots`, given histograms of the first digit."""
    queries = len(scored.lengths)
    each_query = jax.ShapeDtypeStruct((queries,), jnp.int32)
    counted = first
    for earlier_digit, digit in itertools.pairwise(DIGITS):
        counted = kernel(
            functools.partial(_count_part, top_k, parts, earlier_digit, digit),
            out_type=Counted(digit.stored_types(queries * parts), each_query, each_query, each_query),
            scratch_types=(digit.shared_type(),),
            grid=(queries, parts),
            grid_names=("query", "part"),
            kernel_name="count_digit",
        )(scored, counted)
    return kernel(
        functools.partial(_list_part, parts),
        out_type=_result_types(scored, top_k),
        scratch_types=(scatters.WARP_TOTALS,),
        grid=(queries, parts + 1),
        grid_names=("query", "part"),
        kernel_name="list_slots",
    )(scored, first, counted)


def _result_types(scored: Scored, top_k: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    queries = len(scored.lengths)
    return jax.ShapeDtypeStruct((queries, top_k), jnp.int32), jax.ShapeDtypeStruct((queries,), jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Row:
    """Inside a kernel, the tokens of the block's query."""

    scored: Scored
    query: jax.Array
    length: jax.Array
    wanted: jax.Array

    @classmethod
    def own(cls, scored: Scored, top_k: int) -> "_Row":
        query = lax.axis_index("query")
        length = scored.lengths[query]
        return cls(scored, query, length, jnp.minimum(length, top_k))

    @property
    def tile_count(self) -> jax.Array:
        return tiles.divide_up(self.length, _TILE_TOKENS)

    def parts_with_work(self, parts: int) -> jax.Array:
        return jnp.minimum(self.tile_count, parts)

    def span(self, part: jax.Array, parts: int) -> tuple[jax.Array, jax.Array]:
        """The first tile of a part that has work, and the one after its last."""
        count = self.parts_with_work(parts)
        return lax.div(part * self.tile_count, count), lax.div((part + 1) * self.tile_count, count)

    def scores(self, tile: jax.Array) -> jax.Array:
        """Those past the row's end are the lowest and the latest, so they are never chosen."""
        stored = self.scored.scores.at[self.query, pl.ds(tile * TILE_PAGES, TILE_PAGES)]
        scores = plgpu.load(stored, layout=IN_ORDER, optimized=False)
        return jnp.where(_positions() < self.length - tile * _TILE_TOKENS, scores, LOWEST)

    def slots(self, tile: jax.Array) -> jax.Array:
        entries = self.scored.table.at[
            self.scored.table_rows[self.query], pl.ds(tile * TILE_PAGES, TILE_PAGES)
        ]
        pages = plgpu.load(entries, layout=IN_ORDER.reduce(1), optimized=False)
        starts = plgpu.layout_cast(lax.broadcast_in_dim(pages * PAGE_TOKENS, TILE, [0]), IN_ORDER)
        return starts + tiles.indices(TILE, 1, IN_ORDER)


def _positions() -> jax.Array:
    return tiles.indices(TILE, 0, IN_ORDER) * PAGE_TOKENS + tiles.indices(TILE, 1, IN_ORDER)


def _select_whole_row(scored: Scored, slots: Ref, damaged: Ref, warp_totals: Ref) -> None:
    row = _Row.own(scored, slots.shape[1])
    span = 0, row.tile_count

    def settle(digit: Digit, floor: Index, counts: Ref) -> Cut:
        histogram = Histogram(digit, counts)
        _count(row, span, histogram, floor)
        if digit == DIGITS[0]:
            damaged[row.query] = histograms.count_in_last_bin(histogram)
        return histograms.find_cut(histogram, floor, row.wanted)

    floor: Index = LOWEST
    for digit in DIGITS:
        cut = pl.run_scoped(functools.partial(settle, digit, floor), digit.shared_type())
        floor = cut.floor
    _list(row, span, cut, (jnp.int32(0), jnp.int32(0)), slots.at[row.query], warp_totals)
    _zero_from(row.wanted, slots.at[row.query])


def _count_part(
    top_k: int,
    parts: int,
    earlier_digit: Digit,
    digit: Digit,
    scored: Scored,
    earlier: Counted,
    *results_and_scratch: Any,
) -> None:
    *results, counts = results_and_scratch
    counted = Counted(*results)
    row = _Row.own(scored, top_k)
    query = row.query
    part = lax.axis_index("part")

    @pl.when(part < row.parts_with_work(parts))
    def _() -> None:
        cut = histograms.find_cut(earlier.total(earlier_digit, query), earlier.floor(query), row.wanted)
        histogram = Histogram(digit, counts)
        _count(row, row.span(part, parts), histogram, cut.floor)
        histogram.store(counted.histograms, query * parts + part)

        @pl.when(part == 0)
        def _() -> None:
            counted.first_blocks[query] = query * parts
            counted.block_counts[query] = row.parts_with_work(parts)
            counted.floors[query] = cut.floor


def _list_part(
    parts: int, scored: Scored, first: Counted, last: Counted, slots: Ref, damaged: Ref, warp_totals: Ref
) -> None:
    row = _Row.own(scored, slots.shape[1])
    query = row.query
    part = lax.axis_index("part")

    @pl.when(part < row.parts_with_work(parts))
    def _() -> None:
        total = last.total(DIGITS[-1], query)
        cut = histograms.find_cut(total, last.floor(query), row.wanted)
        earlier = histograms.count_above_and_in(dataclasses.replace(total, count=part), cut)
        _list(row, row.span(part, parts), cut, earlier, slots.at[query], warp_totals)

    @pl.when(part == parts)  # one more block, which runs for an empty row too
    def _() -> None:
        damaged[query] = histograms.count_in_last_bin(first.total(DIGITS[0], query))
        _zero_from(row.wanted, slots.at[query])


def _count(row: _Row, span: tuple[Index, Index], histogram: Histogram, floor: Index) -> None:
    histogram.clear()
    pl.loop(*span)(lambda tile: histogram.add(row.scores(tile), floor))


def _list(
    row: _Row,
    span: tuple[Index, Index],
    cut: Cut,
    earlier: tuple[jax.Array, jax.Array],
    slots: Ref,
    warp_totals: Ref,
) -> None:
    """Store the slots chosen from these tiles. `earlier` counts prior tokens above the cut, and at it."""

    def add_marks(counts: tuple[jax.Array, jax.Array], marks: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (marks & 2**_TIED_BITS - 1) + counts[0], (marks >> _TIED_BITS) + counts[1]

    def list_tile(tile: jax.Array, earlier: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores, candidates = row.scores(tile), row.slots(tile)
        is_above = scores > cut.floor
        is_tied = scores == cut.floor
        marks = is_above.astype(jnp.int32) + (is_tied.astype(jnp.int32) << _TIED_BITS)
        marks_before, all_marks = scatters.sums_before(marks, warp_totals)
        above, tied = add_marks(earlier, marks_before)
        is_chosen = is_above | is_tied & (tied < cut.room)
        scatters.scatter(slots, above + jnp.minimum(tied, cut.room), candidates, is_chosen)
        return add_marks(earlier, all_marks)

    lax.fori_loop(*span, list_tile, earlier)


def _zero_from(first: jax.Array, slots: Ref) -> None:
    (top_k,) = slots.shape

    @pl.loop(0, tiles.divide_up(top_k - first, _TILE_TOKENS))
    def _(tile: jax.Array) -> None:
        places = _positions() + (first + tile * _TILE_TOKENS)
        scatters.scatter(
            slots, places, plgpu.layout_cast(jnp.zeros(TILE, jnp.int32), IN_ORDER), places < top_k
        )
