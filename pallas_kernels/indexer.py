"""GLM's indexer: score every cached token for each query, and find the best with no sort.

The kernel here scores pages where they lie, and the one in `top_slots` chooses. Both do work in proportion
to a row's true length, whatever its table's width.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import attention_tiles as tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import Split, SplitPlan, for_own_split, plan_splits
from pallas_kernels.attention_tiles import WGMMA
from pallas_kernels.launch import (
    LANE_PARAMS,
    MULTIPROCESSORS,
    Ref,
    Unsupported,
    interpret_params,
    store_uncoalesced,
)
from pallas_kernels.top_slots import TILE_PAGES, best_slots, sortable

_STAGES, _BLOCKS_PER_MULTIPROCESSOR = 4, 3
_MOST_SCORES = 2**26  # held at once: 256 MiB


@functools.partial(jax.jit, static_argnames=("top_k", "interpret"))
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
    queries, capacity = rows * tokens, table.shape[1] * PAGE_TOKENS

    def select(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, head_weights, lengths, table_rows = arrays
        scores = _score(q, head_weights, keys, table, table_rows, lengths, interpret)
        return best_slots(scores, table, table_rows, lengths, top_k, interpret)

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
        slots, damaged = slots.reshape(-1, top_k)[:queries], damaged.ravel()[:queries]
    return slots.reshape(rows, tokens, top_k), damaged.reshape(rows, tokens) > 0


def _score(
    q: jax.Array,
    head_weights: jax.Array,
    keys: jax.Array,
    table: jax.Array,
    table_rows: jax.Array,
    lengths: jax.Array,
    interpret: bool,
) -> jax.Array:
    """Return int32 `[queries, pages, 64]`. What lies past a query's length is undefined."""
    dtype = operands.compute_dtype(keys)
    plan = plan_splits(lengths, table.shape[1], MULTIPROCESSORS * _BLOCKS_PER_MULTIPROCESSOR, None)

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
            entries = table.at[table_rows[split.row]]

            def fetch(step: jax.Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.copy_gmem_to_smem(
                    keys.at[entries[split.first + step], 0], key_tiles.at[stage], loaded.at[stage]
                )

            pl.loop(0, jnp.minimum(split.steps, _STAGES))(fetch)
            weights = plgpu.load(head_weights.at[split.row], layout=WGMMA.reduce(0), optimized=False)
            weights *= tiles.stage_queries(q.at[split.row], query_tile)

            @pl.loop(0, split.steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(loaded.at[stage])
                page = tiles.load_converted(key_tiles.at[stage], dtype)
                plgpu.commit_smem()  # orders this stage's reads before its refill
                pl.when(step + _STAGES < split.steps)(lambda: fetch(step + _STAGES))
                dots = tiles.product(page, query_tile.transpose((1, 0)), interpret=interpret)
                total = (jnp.where(dots < 0, 0.0, dots) * tiles.spread(weights, dots, 1)).sum(axis=1)
                store_uncoalesced(scores.at[split.row, split.first + step], sortable(total))

        for_own_split(plan, lax.axis_index("split"), jnp.int32(0), score_split)

    pages = pl.cdiv(table.shape[1], TILE_PAGES) * TILE_PAGES
    return plgpu.kernel(
        score_tokens,
        out_type=jax.ShapeDtypeStruct((len(q), pages, PAGE_TOKENS), jnp.int32),
        scratch_types=(
            tiles.swizzled(q.shape[1:], dtype),
            tiles.swizzled((_STAGES, *keys.shape[2:]), keys.dtype),
            plgpu.Barrier(num_barriers=_STAGES),
        ),
        grid=(len(plan.block_rows),),
        grid_names=("split",),
        compiler_params=LANE_PARAMS,
        interpret=interpret_params(interpret),
    )(q, head_weights, keys, table, table_rows, plan)
