"""GLM's indexer: score every cached token for each query, and find the best with no sort.

One kernel scores pages where they lie. In the next, a block has one query. It bisects for the score of the
`top_k`-th token, numbers the tokens that reach it, and looks up the slot that has each number. The last two
are products with matrices of ones and zeros, so nothing is scattered. Both kernels do work in proportion to a
row's true length, whatever its table's width.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import cards, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import Split, SplitPlan, for_own_split, plan_splits
from pallas_kernels.copies import Ring, Window
from pallas_kernels.launch import (
    Ref,
    Unsupported,
    entry_point,
    fence_shared,
    kernel,
    store_uncoalesced,
)
from pallas_kernels.tiles import WGMMA

_STAGES = 4
_BLOCKS_PER_MULTIPROCESSOR = 3
_MOST_SCORES = 2**26  # held at once: 256 MiB

_TILE_PAGES = 64  # read at a time
_SQUARE = _TILE_PAGES, PAGE_TOKENS
_RUN = 64  # slots looked up at a time

_LOWEST = -(2**31)
_DAMAGED = int(np.float32(np.inf).view(np.int32))
_TIED_BITS = 13  # one sum counts both: tokens above the threshold below this bit, and those at it above


@entry_point("top_k")
def select_tokens(
    q: jax.Array,
    head_weights: jax.Array,
    keys: jax.Array,
    table: jax.Array,
    visible: jax.Array,
    *,
    top_k: int,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Choose the `top_k` tokens with the highest sum over heads of `head_weights * relu(q . key)`.

    Args:
        q: `[rows, tokens, heads, width]`, float32 or bfloat16: 8 to 64 heads in eights, of width 64 or 128.
        head_weights: `[rows, tokens, heads]` float32.
        keys: `[pages, 1, 64, width]`, float8_e4m3fn or bfloat16.
        table: `[rows, table_width]` int32 page ids.
        visible: `[rows, tokens]` int32: how many of its row's tokens each query chooses from.
        top_k: How many to choose. Of equal scores, the earlier token wins.
        interpret: Run in the race-detecting interpreter.

    Returns:
        Slots, `page * 64 + offset`, as int32 `[rows, tokens, top_k]` in the row's order, with zeros from
        `visible` on. And bool `[rows, tokens]`: whether some score was NaN or infinite.
    """
    operands.check_queries(q, "rows, tokens, heads, width")
    operands.check_index_keys(q, keys)
    operands.check_indices(len(q), ndim=2, table=table, visible=visible)
    rows, tokens, heads, width = q.shape
    if head_weights.shape != q.shape[:3] or head_weights.dtype != jnp.float32 or visible.shape[1] != tokens:
        raise Unsupported(f"head_weights must be float32{list(q.shape[:3])}, and visible {list(q.shape[:2])}")
    queries = rows * tokens
    capacity = table.shape[1] * PAGE_TOKENS

    def select(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, head_weights, lengths, table_rows = arrays
        scores = _score(q, head_weights, keys, table, table_rows, lengths)
        return _best_slots(scores, table, table_rows, lengths, top_k)

    arrays = (
        q.astype(jnp.float32).reshape(queries, heads, width),
        head_weights.reshape(queries, heads),
        jnp.clip(visible.ravel(), 0, capacity),
        jnp.arange(queries, dtype=jnp.int32) // tokens,
    )
    batches = pl.cdiv(queries, max(_MOST_SCORES // capacity, 1))
    if batches == 1:
        slots, damaged = select(arrays)
    else:
        padding = -queries % batches
        padded = [jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
        slots, damaged = lax.map(select, tuple(a.reshape(batches, -1, *a.shape[1:]) for a in padded))
        slots = slots.reshape(-1, top_k)[:queries]
        damaged = damaged.ravel()[:queries]
    return slots.reshape(rows, tokens, top_k), damaged.reshape(rows, tokens) > 0


def _score(
    q: jax.Array,
    head_weights: jax.Array,
    keys: jax.Array,
    table: jax.Array,
    table_rows: jax.Array,
    lengths: jax.Array,
) -> jax.Array:
    """Return int32 `[queries, pages, 64]`. What lies past a query's length is undefined."""
    dtype = operands.compute_dtype(keys)
    plan = plan_splits(
        lengths, table.shape[1], cards.current().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, None
    )

    def score_tokens(
        q: Ref,
        head_weights: Ref,
        keys: Ref,
        table: Ref,
        table_rows: Ref,
        plan: SplitPlan,
        scores: Ref,
        *scratch: Ref,
    ) -> None:
        query_tile, key_tiles, loaded = scratch

        def score_split(split: Split) -> None:
            row = table_rows[split.row]
            ring = Ring(
                [key_tiles],
                loaded,
                split.steps,
                lambda step: [Window(keys, (table[row, split.first + step], 0))],
            )
            ring.start()
            weights = plgpu.load(head_weights.at[split.row], layout=WGMMA.reduce(0), optimized=False)
            weights *= tiles.stage_queries(q.at[split.row], query_tile)

            @pl.loop(0, split.steps)
            def _(step: jax.Array) -> None:
                ahead = ring.ahead(step)
                page = tiles.load_converted(ring.wait(step)[0], dtype)
                ring.release(step, ahead)
                dots = tiles.product(page, query_tile.transpose((1, 0)))
                total = (jnp.where(dots < 0, 0.0, dots) * tiles.spread(weights, dots, 1)).sum(axis=1)
                store_uncoalesced(scores.at[split.row, split.first + step], _sortable(total))

        for_own_split(plan, lax.axis_index("split"), jnp.int32(0), score_split)

    pages = pl.cdiv(table.shape[1], _TILE_PAGES) * _TILE_PAGES
    return kernel(
        score_tokens,
        out_type=jax.ShapeDtypeStruct((len(q), pages, PAGE_TOKENS), jnp.int32),
        scratch_types=(
            tiles.swizzled(q.shape[1:], dtype),
            tiles.swizzled((_STAGES, *keys.shape[2:]), keys.dtype),
            Ring.barriers(1, _STAGES),
        ),
        grid=(len(plan.block_rows),),
        grid_names=("split",),
    )(q, head_weights, keys, table, table_rows, plan)


def _sortable(scores: jax.Array) -> jax.Array:
    """Integers that sort as the floats do. Both zeros give 0, so that they tie, and a NaN ranks first."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(scores == scores, jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _DAMAGED)


def _best_slots(
    scores: jax.Array,
    table: jax.Array,
    table_rows: jax.Array,
    lengths: jax.Array,
    top_k: int,
) -> tuple[jax.Array, jax.Array]:
    """Return `[queries, top_k]` slots in the row's order, and each query's count of damaged scores.

    `scores` is `_sortable`, `[queries, whole tiles of pages, 64]`.
    """
    queries, pages, _ = scores.shape
    slots, damaged = kernel(
        functools.partial(_choose, top_k),
        out_type=(
            jax.ShapeDtypeStruct((queries, pl.cdiv(top_k, _RUN) * _RUN), jnp.int32),
            jax.ShapeDtypeStruct((queries,), jnp.int32),
        ),
        scratch_types=(*[tiles.swizzled(_SQUARE, jnp.bfloat16)] * 3, plgpu.SMEM((2, _TILE_PAGES), jnp.int32)),
        grid=(queries,),
        grid_names=("query",),
        kernel_name="best_slots",
    )(scores, jnp.pad(table, ((0, 0), (0, pages - table.shape[1]))), table_rows, lengths)
    return slots[:, :top_k], damaged


def _choose(
    top_k: int,
    scores: Ref,
    table: Ref,
    table_rows: Ref,
    lengths: Ref,
    slots: Ref,
    damaged: Ref,
    square: Ref,
    up_to: Ref,
    before: Ref,
    borders: Ref,
) -> None:
    query = lax.axis_index("query")
    length = lengths[query]
    tile_count = tiles.divide_up(length, _TILE_PAGES * PAGE_TOKENS)
    down = tiles.indices(_SQUARE, 0)
    across = tiles.indices(_SQUARE, 1)

    def tile_at(index: jax.Array) -> jax.Array:
        held = plgpu.load(
            scores.at[query, pl.ds(index * _TILE_PAGES, _TILE_PAGES)], layout=WGMMA, optimized=False
        )
        return jnp.where(
            down * PAGE_TOKENS + across < length - index * _TILE_PAGES * PAGE_TOKENS, held, _LOWEST
        )

    def counts_reaching(*limits: Any) -> list[jax.Array]:
        def add_tile(index: jax.Array, counts: list[jax.Array]) -> list[jax.Array]:
            tile = tile_at(index)
            return [count + _row_counts(tile >= limit) for count, limit in zip(counts, limits, strict=True)]

        return [count.sum() for count in lax.fori_loop(0, tile_count, add_tile, [_zeros()] * len(limits))]

    def settle_two_bits(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        threshold, unit = state
        for count in counts_reaching(
            threshold + unit, threshold + unit + unit, threshold + unit + unit + unit
        ):
            threshold += jnp.where(count >= top_k, unit, 0)
        return threshold, lax.div(unit, 4)

    # The largest score that `top_k` tokens reach. In a shorter row it stays below them all.
    threshold, _ = lax.fori_loop(0, 16, settle_two_bits, (jnp.int32(_LOWEST), jnp.int32(2**30)))
    above, damaged[query] = counts_reaching(threshold + 1, _DAMAGED)
    room_for_ties = jnp.minimum(length, top_k) - above

    upper_triangle = _as_operand(down <= across)
    lower_triangle = _as_operand(across < down)
    up_to[...] = upper_triangle
    before[...] = lower_triangle
    pl.loop(0, slots.shape[1], step=_RUN)(
        lambda first: store_uncoalesced(slots.at[query, pl.ds(first, _RUN)], _zeros())
    )

    def add_tile(index: jax.Array, earlier: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        def add_counts(marks: jax.Array) -> tuple[jax.Array, jax.Array]:
            return earlier[0] + (marks & 2**_TIED_BITS - 1), earlier[1] + (marks >> _TIED_BITS)

        def chosen(better: jax.Array, tied: jax.Array) -> jax.Array:
            return better + jnp.minimum(tied, room_for_ties)

        tile = tile_at(index)
        marks = jnp.where(tile > threshold, 1, jnp.where(tile == threshold, 2**_TIED_BITS, 0))
        square[...] = _as_operand(marks)
        fence_shared()
        on_earlier_pages = tiles.product(before, square).astype(jnp.int32).sum(axis=1)
        running = tiles.product(square, up_to).astype(jnp.int32) + tiles.spread(on_earlier_pages, tile, 0)
        starts = chosen(*add_counts(on_earlier_pages))
        numbers = chosen(*add_counts(running))
        square[...] = _as_operand(numbers - tiles.spread(starts, tile, 0))
        store_uncoalesced(borders.at[0], starts)
        store_uncoalesced(borders.at[1], numbers.max(axis=1))
        fence_shared()
        through = add_counts(marks.sum(axis=1).sum())
        page_ids = table.at[table_rows[query], pl.ds(index * _TILE_PAGES, _TILE_PAGES)]
        runs = lax.div(chosen(*earlier), _RUN), tiles.divide_up(chosen(*through), _RUN)
        _look_up(slots.at[query], runs, square, borders, page_ids)
        return through

    lax.fori_loop(0, tile_count, add_tile, (jnp.int32(0), jnp.int32(0)))


def _look_up(
    slots: Ref,
    runs: tuple[jax.Array, jax.Array],
    counts_in_page: Ref,
    borders: Ref,
    page_ids: Ref,
) -> None:
    """Fill in the slots on this tile's pages. Page p has numbers `borders[0, p]` to `borders[1, p]`."""
    down = tiles.indices(_SQUARE, 0)
    starts, ends, ids = (
        tiles.spread(plgpu.load(vector, layout=WGMMA.reduce(0), optimized=False), down, 1)
        for vector in (borders.at[0], borders.at[1], page_ids)
    )

    @pl.loop(*runs)
    def _(run: jax.Array) -> None:
        destination = slots.at[pl.ds(run * _RUN, _RUN)]
        number = down + run * _RUN
        from_earlier_tiles = plgpu.load(destination, layout=WGMMA.reduce(1), optimized=False)
        is_on_page = (starts <= number) & (number < ends)
        counts = tiles.product(_as_operand(is_on_page), counts_in_page).astype(jnp.int32)
        within_page = jnp.where(is_on_page, number - starts + 1, 0).sum(axis=1)  # 0 if not in this tile
        offsets = _row_counts(counts < tiles.spread(within_page, down, 0))
        pages = jnp.where(is_on_page, ids, 0).sum(axis=1)
        store_uncoalesced(destination, from_earlier_tiles + pages * PAGE_TOKENS + offsets)


def _zeros() -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(_TILE_PAGES, jnp.int32), WGMMA.reduce(1))


def _row_counts(flags: jax.Array) -> jax.Array:
    return jnp.where(flags, 1, 0).sum(axis=1)


def _as_operand(whole_numbers: jax.Array) -> jax.Array:
    if whole_numbers.dtype == jnp.bool_:
        return jnp.where(whole_numbers, 1.0, 0.0).astype(jnp.bfloat16)
    return whole_numbers.astype(jnp.float32).astype(jnp.bfloat16)
