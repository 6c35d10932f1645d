"""The gated delta rule, token by token in float32. It reads a state once and writes it once.

A state's columns never mix, so a block holds a few of them in registers. Each warp has whole columns, which
makes every sum a few shuffles, with no shared memory and no barrier.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards, delta_operands, tiles
from pallas_kernels.delta_operands import Tokens
from pallas_kernels.launch import EXACT_PARAMS, Ref, entry_point, kernel, store_uncoalesced

_LANES_DOWN = 16  # a column is spread over half of a warp
_BLOCK_COLUMNS = (32, 16, 8)  # 32 make a line of the cache
_KEY_WIDTHS = range(_LANES_DOWN, 129, _LANES_DOWN)


@entry_point("columns")
def delta_rule(
    states: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    counts: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    *,
    columns: int | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """For each token: `S = diag(exp(log_decay)) S`, `S += beta k (v - S^T k)^T`, and the output is `S^T q`.

    Args:
        states: `[slots, heads, K, V]`, updated in place if it is donated. `K` is a multiple of 16 up to 128,
            and `V` a multiple of 8. Every array of floats is float32.
        sources: `[rows]` int32, the slot that each row starts from. One outside the pool, such as -1, means
            zeros. Rows may share a source.
        targets: `[rows]` int32, the slot that gets each row's last state. One outside the pool gets nothing.
            It may be the row's own source, but no other row's source or target.
        counts: `[rows]` int32. Tokens from `counts[row]` on may hold anything, and give zeros.
        q: `[rows, tokens, heads, K]`.
        k: The same.
        v: `[rows, tokens, heads, V]`.
        log_decay: At most 0. `[rows, tokens, heads, K]` by channel, or `[rows, tokens, heads, 1]` by head.
        beta: `[rows, tokens, heads]`.
        columns: How many of a state's columns a block takes: 8, 16 or 32. By default, the most that still
            give every multiprocessor a block.
        interpret: Run in the race-detecting interpreter.

    Returns:
        The outputs, `[rows, tokens, heads, V]`, and the states.
    """
    tokens = Tokens(counts, q, k, v, log_decay, beta)
    delta_operands.check(states, sources, targets, tokens, _KEY_WIDTHS, min(_BLOCK_COLUMNS))
    rows, _, heads, width = v.shape
    possible = [count for count in _BLOCK_COLUMNS if width % count == 0]
    if columns is None:
        columns = _choose_columns(possible, rows * heads * width)
    if columns not in possible:
        raise ValueError(f"columns must be one of {possible}, got {columns}")
    held = jax.new_ref(states)
    outputs = kernel(
        functools.partial(_run_columns, columns, held),
        out_type=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        grid=(rows, heads, width // columns),
        grid_names=("state_row", "state_head", "state_columns"),
        kernel_name="delta_rule",
        compiler_params=EXACT_PARAMS.replace(reduction_scratch_bytes=0),
    )(sources, targets, tokens)
    return outputs, jax.freeze(held)


def _choose_columns(possible: list[int], all_columns: int) -> int:
    card = cards.current()
    if card.is_interpreted:  # which takes its time over each block
        return possible[0]
    return next((count for count in possible if all_columns >= count * card.multiprocessors), possible[-1])


def _layout(columns: int) -> Any:
    """Each of the four warps takes a quarter of the columns, and each half of its lanes half of those."""
    tiling = plgpu.Tiling(((_LANES_DOWN, columns), (columns // 4,), (columns // 8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def _run_columns(columns: int, states: Ref, sources: Ref, targets: Ref, tokens: Tokens, outputs: Ref) -> None:
    row, head = lax.axis_index("state_row"), lax.axis_index("state_head")
    mine = pl.ds(lax.axis_index("state_columns") * columns, columns)
    source, target, count = sources[row], targets[row], tokens.live(row)
    length, shape, layout = outputs.shape[1], (states.shape[2], columns), _layout(columns)

    def load(array: Ref, layout: Any) -> jax.Array:
        return plgpu.load(array, layout=layout, optimized=False)

    def load_token(token: jax.Array) -> tuple[jax.Array, ...]:
        q, k, v, log_decay = (array.at[row, token, head] for array in tokens[1:5])
        return (
            load(q, layout.reduce(1)),
            load(k, layout.reduce(1)),
            load(v.at[mine], layout.reduce(0)),
            log_decay[0] if tokens.decays_by_head else load(log_decay, layout.reduce(1)),
            tokens.beta[row, token, head],
        )

    def add_token(token: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        state, (q, k, v, log_decay, beta) = carry
        following = load_token(jnp.minimum(token + 1, length - 1))  # early, to hide its latency
        decay = jnp.exp(log_decay)
        state *= decay if tokens.decays_by_head else tiles.spread(decay, state, 0, layout)
        keys = tiles.spread(k, state, 0, layout)
        update = (v - (state * keys).sum(axis=0)) * beta
        state += keys * tiles.spread(update, state, 1, layout)
        output = (state * tiles.spread(q, state, 0, layout)).sum(axis=0)
        store_uncoalesced(outputs.at[row, token, head, mine], output)
        return state, following

    first = load_token(jnp.int32(0))
    state = delta_operands.load_or(
        tiles.filled(shape, 0, layout), states, source, lambda: load(states.at[source, head, :, mine], layout)
    )
    state, _ = lax.fori_loop(0, count, add_token, (state, first))

    @delta_operands.when_in_pool(states, target)
    def _store_state() -> None:
        store_uncoalesced(states.at[target, head, :, mine], state)

    @pl.loop(count, length)
    def _clear_padding(token: jax.Array) -> None:
        store_uncoalesced(outputs.at[row, token, head, mine], tiles.filled((columns,), 0, layout.reduce(0)))
