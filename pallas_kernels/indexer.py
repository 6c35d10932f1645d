"""GLM's indexer: score every cached token for each query, and find the best with no sort.

One kernel scores pages where they lie, with work in proportion to a row's true length, whatever its table's
width. `top_tokens` does the rest.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import cards, tiles, token_scales, top_tokens
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import Split, SplitPlan, for_own_split, plan_splits
from pallas_kernels.copies import ROWS, Ring, Window, rows_of_page
from pallas_kernels.histograms import DIGITS, LOWEST, Histogram
from pallas_kernels.integer_pages import IntegerPages, Pool, codes_of
from pallas_kernels.launch import Ref, Unsupported, entry_point, kernel, store_uncoalesced
from pallas_kernels.tiles import WGMMA
from pallas_kernels.token_scales import Queries, Scales
from pallas_kernels.top_tokens import TILE_PAGES, Counted, Scored

_STAGES = 4
_BLOCKS_PER_MULTIPROCESSOR = 3
_MOST_SCORES = 2**26  # held at once: 256 MiB


@entry_point("top_k")
def select_tokens(
    q: jax.Array,
    head_weights: jax.Array,
    keys: Pool,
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
        keys: `[pages, 1, 64, width]`, float8_e4m3fn or bfloat16, or `IntegerPages`.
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
    parts = top_tokens.count_parts(queries, table.shape[1])
    whole_tiles = jnp.pad(table, ((0, 0), (0, -table.shape[1] % TILE_PAGES)))

    def select(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, head_weights, lengths, table_rows = arrays
        scores, counted = _score(
            q, head_weights, keys, table, table_rows, lengths, counts_first_digit=parts > 1
        )
        scored = Scored(scores, lengths, whole_tiles, table_rows)
        if parts == 1:
            return top_tokens.best_slots(scored, top_k)
        return top_tokens.best_slots_in_parts(scored, top_k, counted, parts)

    lengths = jnp.clip(visible.ravel(), 0, capacity)
    arrays = (
        q.astype(jnp.float32).reshape(queries, heads, width),
        head_weights.reshape(queries, heads),
        lengths,
        # Layers share what depends on the lengths. A bare iota would be launched again for every kernel.
        jnp.where(lengths > 0, jnp.arange(queries, dtype=jnp.int32) // tokens, 0),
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
    keys: Pool,
    table: jax.Array,
    table_rows: jax.Array,
    lengths: jax.Array,
    counts_first_digit: bool,
) -> tuple[jax.Array, Counted]:
    """Return scores as `Scored` holds them, and each block's histogram if that is asked for."""
    dtype = operands.compute_dtype(keys)
    wave = cards.current().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    plan = plan_splits(lengths, table.shape[1], wave, None)
    blocks = len(plan.block_rows)

    def score_tokens(
        q: Ref,
        head_weights: Ref,
        keys: Ref,
        table: Ref,
        table_rows: Ref,
        plan: SplitPlan,
        rotation: Ref | None,
        scores: Ref,
        histograms: list[Ref],
        *scratch: Ref,
    ) -> None:
        query_tile, query_sums, key_tiles, loaded, counts = scratch
        histogram = Histogram(DIGITS[0], counts) if counts_first_digit else None
        block = lax.axis_index("split")

        def score_split(split: Split) -> None:
            row = table_rows[split.row]

            def locate(step: jax.Array) -> list[Window]:
                return [Window(codes_of(keys), (table[row, split.first + step], 0))]

            def fetch_scales(step: jax.Array) -> Scales:
                rows = split.live_rows(step, rows_of_page(table[row, split.first + step]))
                return token_scales.fetch(keys, rows)

            ring = Ring([key_tiles], loaded, split.steps, locate)
            ring.start()
            weights = plgpu.load(head_weights.at[split.row], layout=WGMMA.reduce(0), optimized=False)
            weights *= tiles.stage_queries(q.at[split.row], query_tile)
            if isinstance(keys, IntegerPages):  # the normaliser would not change which tokens score best
                rotated = Queries.rotated(query_tile, query_sums, rotation, keys)
            if histogram:
                histogram.clear()

            def multiply(step: jax.Array, scales: Scales) -> jax.Array:
                ahead = ring.ahead(step)
                (tile,) = ring.wait(step)
                if isinstance(keys, IntegerPages):
                    dots = rotated.scores(tile, scales)
                    ring.release(step, ahead)
                    return dots
                page = tiles.load_converted(tile, dtype)
                ring.release(step, ahead)
                return tiles.product(page, query_tile.transpose((1, 0)))

            def score_page(step: jax.Array, scales: Scales) -> Scales:
                next_scales = fetch_scales(split.next_step(step))
                dots = multiply(step, scales)
                total = (jnp.where(dots < 0, 0.0, dots) * tiles.spread(weights, dots, 1)).sum(axis=1)
                ranks = top_tokens.sortable(total)
                store_uncoalesced(scores.at[split.row, split.first + step], ranks)
                if histogram:
                    histogram.add(tiles.keep_first(ranks, split.live_tokens(step), 0, LOWEST, ROWS), LOWEST)
                return next_scales

            lax.fori_loop(0, split.steps, score_page, fetch_scales(jnp.int32(0)))
            if histogram:
                histogram.store(histograms, block)

        for_own_split(plan, block, jnp.int32(0), score_split)

    pages = pl.cdiv(table.shape[1], TILE_PAGES) * TILE_PAGES
    scores, histograms = kernel(
        score_tokens,
        out_type=(
            jax.ShapeDtypeStruct((len(q), pages, PAGE_TOKENS), jnp.int32),
            DIGITS[0].stored_types(blocks) if counts_first_digit else [],
        ),
        scratch_types=(
            tiles.swizzled(q.shape[1:], dtype),
            token_scales.sums_type(keys, q.shape[1]),
            tiles.swizzled((_STAGES, *codes_of(keys).shape[2:]), keys.dtype),
            Ring.barriers(1, _STAGES),
            DIGITS[0].shared_type() if counts_first_digit else None,
        ),
        grid=(blocks,),
        grid_names=("split",),
    )(q, head_weights, keys, table, table_rows, plan, token_scales.query_rotation(keys))
    return scores, Counted(histograms, plan.first_blocks, plan.block_counts)
