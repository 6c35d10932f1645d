"""Split-KV decode attention for grouped-query models, over FP8, BF16 or integer pages.

A page is the product's left operand, converted in registers. That is why floats' values are stored
transposed. Integers are read as latents are.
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
from pallas_kernels import cards, tiles, token_scales
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import MOST_COLUMNS, Softmax, Split, attend_in_splits, plan_splits
from pallas_kernels.copies import Ring, Window, rows_of_page
from pallas_kernels.integer_pages import IntegerPages, Pool, codes_of
from pallas_kernels.launch import STRIP_ROWS, Ref, Unsupported, entry_point, whole_strips
from pallas_kernels.token_scales import Mixed, Queries, Scales

# A block works through a page serially, so several share a multiprocessor to hide each other's latency.
_BLOCKS_PER_MULTIPROCESSOR = 3
_OTHER_SHARED_BYTES = 9 * 1024  # at most, for queries, weights and reductions, for each 128 columns


@entry_point("scale", "splits", "with_log_totals")
def paged_attention(
    q: jax.Array,
    keys: Pool,
    values: Pool,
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
        q: `[rows, heads, head_dim]`, float32 or bfloat16. `head_dim` is 64, 128 or 256.
        keys: `[pages, kv_heads, 64, head_dim]`, float8_e4m3fn or bfloat16, or `IntegerPages`. Each serves up
            to 16 heads.
        values: `[pages, kv_heads, head_dim, 64]`, of either type, or `IntegerPages`.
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
    if centre and isinstance(keys, IntegerPages):
        raise Unsupported("integer keys take no centre")

    columns = whole_strips(group)
    card = cards.current()
    pools = codes_of(keys), codes_of(values)
    stage_bytes = sum(math.prod(pool.shape[2:]) * pool.dtype.itemsize for pool in pools)
    other_bytes = _OTHER_SHARED_BYTES * pl.cdiv(head_dim, 128)
    room = card.shared_bytes_each(_BLOCKS_PER_MULTIPROCESSOR) - other_bytes
    fewest_stages = 2 if 2 * stage_bytes + other_bytes <= card.shared_bytes else 1
    stages = min(max(room // stage_bytes, fewest_stages), 4)
    # Wide heads, or centring keys for two strips of heads, take more registers than a third block leaves.
    most_blocks = 2 if head_dim > 128 or (centre and columns > STRIP_ROWS) else _BLOCKS_PER_MULTIPROCESSOR
    blocks = min(card.blocks_that_fit(stages * stage_bytes + other_bytes), most_blocks)
    wave = max(card.multiprocessors * blocks // kv_heads, 1)
    scratch_types = (
        tiles.swizzled((columns, head_dim), operands.compute_dtype(keys)),
        token_scales.sums_type(keys, columns),
        *(tiles.swizzled((stages, *pool.shape[2:]), pool.dtype) for pool in pools),
        token_scales.weights_type(values, columns, head_dim),
        Ring.barriers(2, stages),
    )
    mixed, logsumexps = attend_in_splits(
        functools.partial(_attend_to_split, scale),
        scratch_types,
        q.reshape(rows, kv_heads, group, head_dim),
        (keys, values, table, centre, token_scales.query_rotation(keys)),
        plan_splits(lengths, table.shape[1], wave, splits, windows),
        value_width=head_dim,
        name="paged_attention",
        output_rotation=token_scales.output_rotation(values),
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
    split: Split,
    queries: Ref,
    keys: Ref,
    values: Ref,
    table: Ref,
    centre: tuple[Ref, ...],
    rotation: Ref | None,
    query_tile: Ref,
    query_sums: Ref | None,
    key_tiles: Ref,
    value_tiles: Ref,
    weight_tile: Ref,
    page_loaded: Ref | None,
) -> tuple[jax.Array, Softmax]:
    columns, head_dim = query_tile.shape
    row, head, first, steps, *_ = split

    def locate(step: jax.Array) -> list[Window]:
        page = table[row, first + step]
        return [Window(codes_of(pool), (page, head)) for pool in (keys, values)]

    def fetch_scales(step: jax.Array) -> list[Scales]:
        rows = split.live_rows(step, rows_of_page(table[row, first + step] * keys.shape[1] + head))
        return [token_scales.fetch(pool, rows) for pool in (keys, values)]

    ring = Ring((key_tiles, value_tiles), page_loaded, steps, locate)
    ring.start()
    first_scales = fetch_scales(jnp.int32(0))
    factor = tiles.stage_queries(queries, query_tile) * (scale * operands.LOG2_E)
    if isinstance(keys, IntegerPages):
        rotated = Queries.rotated(query_tile, query_sums, rotation, keys)
        factor *= rotated.normaliser

    def score(step: jax.Array, key_tile: Ref, scales: Scales) -> jax.Array:
        if isinstance(keys, IntegerPages):
            return rotated.scores(key_tile, scales)
        page_keys = tiles.load_converted(key_tile, query_tile.dtype)
        if centre:
            page_keys = _with_centre(
                page_keys, centre[0][row, first + step], [a.at[head] for a in centre[1:]]
            )
        return tiles.product(page_keys, query_tile.transpose((1, 0)))

    def attend_to_page(step: jax.Array, carry: tuple[Any, Softmax, list[Scales]]) -> tuple[Any, ...]:
        output, softmax, (key_scales, value_scales) = carry
        live = split.live_tokens(step)
        expired = split.expired_tokens(step)
        ahead = ring.ahead(step)
        next_scales = fetch_scales(split.next_step(step))
        key_tile, value_tile = ring.wait(step)

        softmax, weights, rescale = softmax.add_page(score(step, key_tile, key_scales), factor, live, expired)
        if isinstance(values, IntegerPages):
            output = output.weigh(weights, rescale, value_scales, weight_tile)
            output = output.add_codes(value_tile, rescale, weight_tile)
            ring.release(step, ahead)
            return output, softmax, next_scales
        tiles.store_by_query(weight_tile, weights)
        page_values = _without_dead_slots(tiles.load_converted(value_tile, weight_tile.dtype), live, expired)
        ring.release(step, ahead)  # whose fence also shows the weights to wgmma
        mixed = tiles.product(page_values, weight_tile.transpose((1, 0)))
        return output * tiles.spread(rescale, output, 1) + mixed, softmax, next_scales

    has_integers = isinstance(values, IntegerPages)
    nothing = Mixed.empty(values, columns, head_dim) if has_integers else tiles.filled((head_dim, columns), 0)
    start = nothing, Softmax.empty(columns), first_scales
    output, softmax, _ = lax.fori_loop(0, steps, attend_to_page, start)
    return output.total(values) if has_integers else output, softmax
