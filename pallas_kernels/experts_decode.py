"""A layer's routed experts for a few tokens, with no sort, no gather and no repeated row.

Reading an expert's weights is the whole cost, so each expert in use multiplies all the tokens, and a token
that did not choose it gets a gate weight of 0. One kernel lists the experts in use. The next applies gate, up
and the gate weights. The last sums over the experts and their width together, as one long matmul.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards, tiles, vectors
from pallas_kernels.launch import (
    Ref,
    Unsupported,
    entry_point,
    kernel,
    store_uncoalesced,
    whole_strips,
)
from pallas_kernels.matmul_operands import Scales, Stack, bits_of, check_operands, shape_of
from pallas_kernels.tiles import store_transposed
from pallas_kernels.weight_tiles import Rows, Step, TileLoop, WeightOnlyTiling, add_splits, stages_and_blocks

MOST_TOKENS = 64

Weights = tuple[jax.Array, Scales]
Activation = Callable[[jax.Array, jax.Array], jax.Array]

_TILE_N = 64
_FEWEST_STEPS = 2  # for which a split of K is worth the launch that adds it up
_MOST_SPLITS = 16


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(gate) * gate * up


@entry_point("activation", "block_rows", "all_experts", "splits")
def decode_experts(
    x: jax.Array,
    gate_up: Sequence[Weights],
    down: Weights,
    chosen: jax.Array,
    gate_weights: jax.Array,
    *,
    activation: Activation = swiglu,
    block_rows: tuple[int, int] = (128, 128),
    all_experts: int | None = None,
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return the float32 sum over j of `gate_weights[m, j]` times expert `chosen[m, j]` applied to `x[m]`.

    Args:
        x: `[M, H]`, float32 or bfloat16, with at most 64 rows.
        gate_up: Gate and up, `[E, W, H]`, with scales as for `matmul`, or the two joined, `[E, 2 W, H]`.
            Four-bit weights come from `arrange_codes`.
        down: Weights `[E, H, W]` and their scales.
        chosen: `[M, top_k]` int32. An id outside [0, E), such as -1, adds nothing.
        gate_weights: `[M, top_k]` float32.
        activation: An elementwise function of gate and up, which is traced inside a kernel.
        block_rows: The height of an FP8 scale block, in `gate_up` and in `down`.
        all_experts: How many the tokens chose from, if this device has only some.
        splits: How many blocks share each sum. By default, enough to fill the GPU.
        interpret: Run in the race-detecting interpreter.
    """
    _check(x, gate_up, down, chosen, gate_weights, block_rows)
    first = [Stack.of(*weights, block_rows[0]) for weights in gate_up]
    second = Stack.of(*down, block_rows[1])
    held = second.shape[0]
    rounded, in_use = _prepare(x, chosen, gate_weights, held)
    # Up to half of a step's rows are padding, which chooses no expert.
    busy = min(pl.cdiv(pl.cdiv(len(x), 2) * chosen.shape[1] * held, all_experts or held), held)
    hidden = _gate_and_up(rounded, first, second.gain, activation, in_use, busy, splits)
    return add_splits(_down(hidden, second, in_use, busy, splits)[:, : len(x)])


class _InUse(NamedTuple):
    """The experts that some token chose. They take the first `count` places."""

    experts: Any  # int32 [places]
    mix: Any  # float32 [places, rows]: each token's gate weight
    count: Any  # int32 [1]


def _check(
    x: jax.Array,
    gate_up: Sequence[Weights],
    down: Weights,
    chosen: jax.Array,
    gate_weights: jax.Array,
    block_rows: tuple[int, int],
) -> None:
    if (
        chosen.ndim != 2
        or chosen.shape != gate_weights.shape
        or len(chosen) != len(x)
        or gate_weights.dtype != jnp.float32
    ):
        raise Unsupported(
            f"chosen and float32 gate_weights must be [{len(x)}, top_k],"
            f" got {chosen.shape} and {gate_weights.shape}"
        )
    count, hidden, width = shape_of(down[0])
    for weights, scales in gate_up:
        check_operands(x, weights, scales, chosen[:, 0], block_rows[0])
        if shape_of(weights) != (count, 2 * width // len(gate_up), hidden):
            raise Unsupported(f"gate and up {weights.shape} do not fit down {down[0].shape}")
    check_operands(jnp.zeros((len(x), width), x.dtype), *down, chosen[:, 0], block_rows[1])
    if any(weights.dtype == jnp.int4 for weights, _ in (*gate_up, down)):
        raise Unsupported("int4 weights must come from arrange_codes")
    if len(x) > MOST_TOKENS:
        raise Unsupported(f"at most {MOST_TOKENS} tokens are multiplied by every expert in use, got {len(x)}")


def _prepare(
    x: jax.Array, chosen: jax.Array, gate_weights: jax.Array, expert_count: int
) -> tuple[jax.Array, _InUse]:
    """`x` in whole strips of bfloat16, and the experts in use."""
    tokens, top_k = chosen.shape
    places = min(chosen.size, expert_count)
    rows = whole_strips(tokens)

    def list_experts(
        x: Ref, chosen: Ref, gate_weights: Ref, rounded: Ref, experts: Ref, mix: Ref, count: Ref
    ) -> None:
        place = lax.axis_index("place")
        ids = vectors.indices(expert_count)
        # A row of padding repeats the last token, with gate weights of 0.
        pl.loop(place, rows, step=places)(
            lambda row: _copy_row(x.at[jnp.minimum(row, tokens - 1)], rounded.at[row])
        )

        def mark(token: jax.Array, used: jax.Array) -> jax.Array:
            for choice in range(top_k):
                used = jnp.where(ids != chosen[token, choice], used, 1)
            return used

        used = lax.fori_loop(0, tokens, mark, vectors.filled(expert_count, 0, jnp.int32))
        # Bisect for the last id with no more than `place` used ids below it.
        expert = jnp.int32(0)
        for bit in reversed(range(expert_count.bit_length())):
            trial = expert + (1 << bit)
            expert = jnp.where(jnp.where(ids < trial, used, 0).sum() <= place, trial, expert)

        def add_token(token: jax.Array, found: jax.Array) -> jax.Array:
            weight = sum(
                jnp.where(chosen[token, c] == expert, gate_weights[token, c], 0.0) for c in range(top_k)
            )
            return jnp.where(vectors.indices(rows) == token, weight, found)

        store_uncoalesced(
            mix.at[place], lax.fori_loop(0, tokens, add_token, vectors.filled(rows, 0, jnp.float32))
        )
        experts[place] = expert
        total = used.sum()

        @pl.when(place == 0)
        def _() -> None:
            count[0] = total

    rounded, *in_use = kernel(
        list_experts,
        out_type=(
            jax.ShapeDtypeStruct((rows, x.shape[1]), jnp.bfloat16),
            jax.ShapeDtypeStruct((places,), jnp.int32),
            jax.ShapeDtypeStruct((places, rows), jnp.float32),
            jax.ShapeDtypeStruct((1,), jnp.int32),
        ),
        grid=(places,),
        grid_names=("place",),
    )(x, chosen, gate_weights)
    return rounded, _InUse(*in_use)


def _copy_row(source: Ref, destination: Ref) -> None:
    store_uncoalesced(destination, vectors.load_wide(source).astype(destination.dtype))


def choose_expert_tiling(
    rows: int, weights: jax.Array | jax.ShapeDtypeStruct, matrices: int
) -> WeightOnlyTiling:
    """For steps that each take a tile of so many matrices."""
    bits = bits_of(weights)
    tile_k = min(1024 // bits, 256 if rows <= 16 else 128, pl.next_power_of_2(shape_of(weights)[2]))
    stages, _ = stages_and_blocks(rows, matrices * _TILE_N, tile_k, bits)
    return WeightOnlyTiling(rows, _TILE_N, tile_k, stages, splits=1)


def _activate(activation: Activation, gate: jax.Array, up: jax.Array, mix: jax.Array) -> jax.Array:
    # A select, since an expert may overflow on a token that did not choose it.
    return jnp.where(mix == 0, 0.0, activation(gate, up) * mix).astype(jnp.bfloat16)


def _gate_and_up(
    x: jax.Array,
    stacks: list[Stack],
    down_gain: jax.Array | None,
    activation: Activation,
    in_use: _InUse,
    busy: int,
    splits: int | None,
) -> jax.Array:
    """Return bfloat16 `[places, rows, W]`, with anything in the unused places. About `busy` are used.

    Down sums over all the experts at once, so its gain is applied here, with the gate weights.
    """
    places, rows = in_use.mix.shape
    width = stacks[0].shape[1] * len(stacks) // 2
    tiling = choose_expert_tiling(rows, max(stacks, key=lambda stack: stack.bits).codes, 2)
    n_tiles = width // _TILE_N
    k_tiles = pl.cdiv(x.shape[1], tiling.tile_k)
    # A split costs a launch, so it is for when a quarter of the multiprocessors would have no work.
    filled = busy * n_tiles / cards.current().multiprocessors
    to_fill = int(2 / filled) if filled < 0.75 else 1
    wanted = splits or min(to_fill, k_tiles // _FEWEST_STEPS, _MOST_SPLITS)
    steps = pl.cdiv(k_tiles, max(wanted, 1))
    splits = pl.cdiv(k_tiles, steps)

    def gate_and_up(x: Ref, stacks: list[Stack], down_gain: Ref | None, in_use: _InUse, result: Ref) -> None:
        place, split, n_tile = map(lax.axis_index, ("place", "split", "n_tile"))

        @pl.when(place < in_use.count[0])
        def _() -> None:
            expert = in_use.experts[place]
            columns = pl.ds(n_tile * _TILE_N, _TILE_N)
            first_of_up = n_tiles if len(stacks) == 1 else 0
            operands = Rows(stacks[0], n_tile), Rows(stacks[-1], first_of_up + n_tile)
            loop = TileLoop(x, operands, tiling, lambda step: Step(0, expert, split * steps + step))
            gate, up = loop.products(steps)
            gate = _with_gain(gate, expert, stacks[0].gain)
            up = _with_gain(up, expert, stacks[-1].gain)
            if splits > 1:
                store_transposed(result.at[split, 0, place, :, columns], gate)
                store_transposed(result.at[split, 1, place, :, columns], up)
            else:
                by_token = plgpu.load(in_use.mix.at[place], layout=tiles.WGMMA.reduce(0), optimized=False)
                spread = tiles.spread(_with_gain(by_token, expert, down_gain), gate, 1)
                store_transposed(result.at[place, :, columns], _activate(activation, gate, up, spread))

    hidden = jax.ShapeDtypeStruct((places, rows, width), jnp.bfloat16)
    result = kernel(
        gate_and_up,
        out_type=jax.ShapeDtypeStruct((splits, 2, *hidden.shape), jnp.float32) if splits > 1 else hidden,
        grid=(places, splits, n_tiles),
        grid_names=("place", "split", "n_tile"),
    )(x, stacks, down_gain, in_use)
    if splits == 1:
        return result
    gate, up = add_splits(result)
    mix = _with_gain(in_use.mix[..., None], in_use.experts[:, None, None], down_gain)
    return _activate(activation, gate, up, mix)


def _with_gain(values: jax.Array, expert: jax.Array, gain: Ref | jax.Array | None) -> jax.Array:
    return values if gain is None else values * gain[expert]


def _down(hidden: jax.Array, stack: Stack, in_use: _InUse, busy: int, splits: int | None) -> jax.Array:
    """Return float32 `[splits, rows, H]`."""
    _, rows, width = hidden.shape
    n_tiles = stack.shape[1] // _TILE_N
    tiling = choose_expert_tiling(rows, stack.codes, 1)
    k_tiles = pl.cdiv(width, tiling.tile_k)
    to_fill = 4 * cards.current().multiprocessors // n_tiles
    splits = splits or max(min(to_fill, busy * k_tiles // _FEWEST_STEPS, _MOST_SPLITS), 1)

    def down(hidden: Ref, stack: Stack, experts: Ref, count: Ref, partials: Ref) -> None:
        split = lax.axis_index("split")
        n_tile = lax.axis_index("n_tile")
        first, end = (lax.div(border * count[0] * k_tiles, splits) for border in (split, split + 1))

        def locate(step: jax.Array) -> Step:
            place = lax.div(first + step, k_tiles)
            return Step(place * rows, experts[place], lax.rem(first + step, k_tiles))

        (product,) = TileLoop(hidden, [Rows(stack, n_tile)], tiling, locate).products(end - first)
        store_transposed(partials.at[split, :, pl.ds(n_tile * _TILE_N, _TILE_N)], product)

    return kernel(
        down,
        out_type=jax.ShapeDtypeStruct((splits, rows, stack.shape[1]), jnp.float32),
        grid=(splits, n_tiles),
        grid_names=("split", "n_tile"),
    )(hidden.reshape(-1, width), stack, in_use.experts, in_use.count)
