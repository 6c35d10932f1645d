"""What kernels do with tiles in wgmma's layout: loads, masks, products and the online softmax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from pallas_kernels import cards, inline, launch
from pallas_kernels.attention_operands import LOG2_E, PAGE_TOKENS, power_of_two_below
from pallas_kernels.launch import Ref
from pallas_kernels.widening import widen_fp8

WGMMA = plgpu.Layout.WGMMA

# Finite, so that a query that has seen only masked logits gets weights of 0 and not exp2(-inf + inf).
NO_LOGIT = -1e30

# Weights peak at 2^14 instead of 1, so that in float16 the small ones of a long row do not round to zero.
_WEIGHT_EXPONENT = 14.0

_LANES_IN_A_COLUMN = 32  # of a tile of 64 rows
LANE_BITS = 0b110  # those of a column's index that depend on the lane


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory that TMA can fill and that wgmma and register loads read with no bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=launch.swizzle_transforms(dtype, shape[-1]))


def divide_up(count: jax.Array, divisor: int) -> jax.Array:
    return lax.div(count + (divisor - 1), divisor)


def split_pages(length: jax.Array, split: jax.Array, splits: int) -> tuple[jax.Array, jax.Array]:
    """Return the first table entry of one split of a row, and how many it has (possibly none)."""
    pages = divide_up(length, PAGE_TOKENS)
    pages_each = divide_up(pages, splits)
    first = split * pages_each
    return first, jnp.maximum(jnp.minimum(pages_each, pages - first), 0)


def filled(shape: tuple[int, ...], value: float, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def indices(shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def spread(vector: jax.Array, like: jax.Array, axis: int, layout: Any = WGMMA) -> jax.Array:
    """Broadcast `vector` so that it runs along `axis` of the tile `like`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, like.shape, [axis]), layout)


def lane_sums(tile: jax.Array) -> jax.Array:
    """Float32 `[64, columns]` summed over each lane's own two rows, which takes half the registers.

    The `[columns]` result differs from lane to lane. It may be scaled and added to, and then `sum_of_lanes`
    completes the sum.
    """
    if cards.current().is_interpreted:
        return tile.sum(axis=0) / _LANES_IN_A_COLUMN
    layout = WGMMA.reduce(0)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=inline.array_type(tile.shape[1:], tile.dtype, layout))
    def add_rows(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        sums = [arith.addf(*rows) for rows in array.registers.reshape(-1, 2)]
        return inline.from_words(sums, tile.shape[1:], tile.dtype, layout.to_mgpu())

    return add_rows(tile)


def sum_of_lanes(sums: jax.Array) -> jax.Array:
    both_rows = spread(sums, filled((2 * _LANES_IN_A_COLUMN, len(sums)), 0), 1)
    return both_rows.sum(axis=0) / 2


def keep_first(tile: jax.Array, live: jax.Array, axis: int, fill: float, layout: Any = WGMMA) -> jax.Array:
    """Replace all but the first `live` slots along `axis`. It selects, since dead slots may hold NaN."""
    return jnp.where(indices(tile.shape, axis, layout) < live, tile, jnp.asarray(fill, tile.dtype))


def hide_first(tile: jax.Array, dead: jax.Array, axis: int, fill: float, layout: Any = WGMMA) -> jax.Array:
    """As `keep_first`, but replace the first `dead` slots."""
    return jnp.where(indices(tile.shape, axis, layout) >= dead, tile, jnp.asarray(fill, tile.dtype))


def for_transposing(tile: jax.Array) -> jax.Array:
    """In the layout that can be stored through a transposed reference."""
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def load_transposed(source: Ref) -> jax.Array:
    """From global memory, in the layout of `for_transposing`."""
    return plgpu.load(source.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)


def store_transposed(destination: Ref, tile: jax.Array) -> None:
    """To global memory."""
    launch.store_uncoalesced(destination.transpose((1, 0)), for_transposing(tile))


def store_by_query(destination: Ref, tile: jax.Array) -> None:
    """Round `[n, queries]` into shared memory as `[queries, n]`, to be a product's right operand."""
    destination.transpose((1, 0))[...] = for_transposing(tile.astype(destination.dtype))


def cut(tile: jax.Array, count: int) -> list[jax.Array]:
    """Into so many bands of rows. Mosaic has no `jnp.split`."""
    rows = len(tile) // count
    return [tile[top : top + rows] for top in range(0, len(tile), rows)]


def load_converted(tile: Ref, dtype: Any, optimized: bool = True) -> jax.Array:
    """A page in shared memory, or some of its columns, as wgmma's left operand."""
    if tile.dtype == dtype:
        return plgpu.load(tile, layout=WGMMA, optimized=optimized)
    packed = plgpu.load(tile, layout=plgpu.Layout.WGMMA_UPCAST_2X, optimized=optimized)
    return widen_fp8(plgpu.layout_cast(packed, WGMMA), dtype)


def stage_queries(queries: Ref, query_tile: Ref) -> jax.Array:
    """Round float32 `[columns, width]` queries into shared memory, as `prepare_queries` does outside.

    Returns the `[columns]` factors by which their scores must be multiplied.
    """
    rounded, factor = round_queries(queries, query_tile.dtype)
    query_tile.transpose((1, 0))[...] = rounded
    launch.fence_shared()
    return factor


def round_queries(queries: Ref, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """In the layout of `for_transposing`, with their factors."""
    loaded = load_transposed(queries)
    factor = filled((queries.shape[0],), 1, WGMMA.reduce(0))
    if dtype == jnp.float16:
        q = plgpu.layout_cast(loaded, WGMMA)
        power_of_two = power_of_two_below(jnp.abs(q).max(axis=0))
        loaded = for_transposing(q * spread(1.0 / power_of_two, q, 1))
        factor = power_of_two
    return loaded.astype(dtype), factor


def softmax_step(logits: jax.Array, peak: jax.Array, query_axis: int) -> tuple[jax.Array, ...]:
    """Return a page's unnormalised weights, the factor that rescales all earlier ones, and the new peak."""
    new_peak = jnp.maximum(peak, logits.max(axis=1 - query_axis))
    weights = jnp.exp2(logits - spread(new_peak - _WEIGHT_EXPONENT, logits, query_axis))
    return weights, jnp.exp2(peak - new_peak), new_peak


def softmax_finish(total: jax.Array, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return what normalises each query's output, and the base-2 log of its total, less a constant."""
    # Only a query that saw no token has a total under 1. Its output is 0 already and its peak NO_LOGIT.
    total = jnp.maximum(total, 1.0)
    return 1.0 / total, peak + jnp.log(total) * LOG2_E


def natural_logsumexps(logsumexps: jax.Array) -> jax.Array:
    """From those of `softmax_finish`: the log of the sum of the exponentials of each query's scores."""
    return (logsumexps - _WEIGHT_EXPONENT) * (1 / LOG2_E)


def product(left: Ref, right: Ref, *, onto: jax.Array | None = None) -> jax.Array:
    """`onto + left @ right` in float32. `right` is in shared memory, and `left` there or in registers.

    Tensor cores truncate as they accumulate. A caller with registers to spare adds the product itself.
    """
    return sum_of_products([(left, right)], onto=onto)


def sum_of_products(pairs: Sequence[tuple[Ref, Ref]], *, onto: jax.Array | None = None) -> jax.Array:
    """As `product`, for several pairs of one shape. Hopper waits only for the last."""
    card = cards.current()
    shape = pairs[0][0].shape[0], pairs[0][1].shape[1]
    if not card.is_hopper:
        total = filled(shape, 0) if onto is None else onto
        for left, right in pairs:
            total = _mma(left, right, total)
        return total
    if card.is_interpreted and jax.__version_info__ < (0, 12):
        # That interpreter has no wgmma with a register operand or a starting value.
        widened = [[operand[...].astype(jnp.float32) for operand in pair] for pair in pairs]
        plgpu.commit_smem()
        return sum((jnp.dot(*pair) for pair in widened), filled(shape, 0) if onto is None else onto)

    def accumulate(accumulator: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)

    def multiply(accumulator: Ref) -> jax.Array:
        accumulate(accumulator)
        return accumulator[...]

    if onto is not None:
        return pl.run_state(accumulate)(plgpu.ACC.init(onto))
    return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))


def start_product(accumulator: Ref, left: jax.Array, right: Ref) -> None:
    """On Hopper, issue `accumulator += left @ right`, with `left` in registers."""
    if not cards.current().is_interpreted or jax.__version_info__ >= (0, 12):
        plgpu.wgmma(accumulator, left, right)
        return

    # The interpreter in JAX 0.11 takes the left operand only from shared memory.
    def through_shared_memory(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, staged, right)
        plgpu.wgmma_wait(0)

    pl.run_scoped(through_shared_memory, plgpu.SMEM(left.shape, left.dtype))


def _mma(left: Ref, right: Ref, onto: jax.Array) -> jax.Array:
    """With a warp for each 16 rows, mma's operands lie in the registers as wgmma's do."""
    layout = plgpu.Layout.MMA_LHS(left.dtype)
    if isinstance(left, jax.Array) and not isinstance(jax.typeof(left), jax.ref.AbstractRef):
        left = inline.relabel(left, WGMMA, layout)
    else:
        left = plgpu.load(left, layout=layout)
    return plgpu.mma(onto, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(left.dtype)))
