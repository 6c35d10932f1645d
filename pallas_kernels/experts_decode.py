"""A layer's routed experts for a few tokens, with no sort, no gather and no repeated row.

Reading an expert's weights is the whole cost, so each expert in use multiplies all the tokens, and a token
that did not choose it gets a gate weight of 0. One kernel lists the experts in use. The next applies gate, up
and the gate weights. The last sums over the experts and their width together, as one long matmul.
"""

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
from pallas_kernels.matmul_operands import Scales, check_operands
from pallas_kernels.weight_tiles import Step, TileLoop, WeightOnlyTiling, add_splits, store_transposed

MOST_TOKENS = 64

Stack = tuple[jax.Array, Scales]  # weights and their scales

_TILE_N = 64
_FEWEST_STEPS = 4  # for which a split of K is worth the launch that adds it up
_MOST_SPLITS = 16
_SHARED_BYTES = 100 * 1024  # so that two blocks or more share a multiprocessor


@entry_point("block_rows", "splits")
def decode_experts(
    x: jax.Array,
    gate_up: Stack,
    down: Stack,
    chosen: jax.Array,
    gate_weights: jax.Array,
    *,
    block_rows: tuple[int, int] = (128, 128),
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return the float32 sum over j of `gate_weights[m, j]` times expert `chosen[m, j]` applied to `x[m]`.

    Args:
        x: `[M, H]`, float32 or bfloat16, with at most 64 rows.
        gate_up: Weights `[E, 2 W, H]`, an expert's gate and then its up, and their scales, as for `matmul`.
        down: Weights `[E, H, W]` and their scales.
        chosen: `[M, top_k]` int32. An id outside [0, E), such as -1, adds nothing.
        gate_weights: `[M, top_k]` float32.
        block_rows: The height of an FP8 scale block, in `gate_up` and in `down`.
        splits: How many blocks share each sum. By default, enough to fill the GPU.
        interpret: Run in the race-detecting interpreter.
    """
    _check(x, gate_up, down, chosen, gate_weights, block_rows)
    rounded, experts, mix, count = _prepare(x, chosen, gate_weights, len(down[0]))
    hidden = _gate_and_up(rounded, *gate_up, experts, mix, count, block_rows[0], splits)
    return add_splits(_down(hidden, *down, experts, count, block_rows[1], splits)[:, : len(x)])


def _check(
    x: jax.Array,
    gate_up: Stack,
    down: Stack,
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
    check_operands(x, *gate_up, chosen[:, 0], block_rows[0])
    count, both, hidden = gate_up[0].shape
    if down[0].shape != (count, hidden, both // 2) or both % 2:
        raise Unsupported(
            f"down must be [E, H, W] for gate_up [E, 2 W, H], got {down[0].shape} for {gate_up[0].shape}"
        )
    check_operands(jnp.zeros((len(x), both // 2), x.dtype), *down, chosen[:, 0], block_rows[1])
    if len(x) > MOST_TOKENS:
        raise Unsupported(f"at most {MOST_TOKENS} tokens are multiplied by every expert in use, got {len(x)}")


def _prepare(
    x: jax.Array, chosen: jax.Array, gate_weights: jax.Array, expert_count: int
) -> tuple[jax.Array, ...]:
    """`x` in whole strips of bfloat16, the experts in use, their gate weights by token, and their count."""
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

    return kernel(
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


def _copy_row(source: Ref, destination: Ref) -> None:
    store_uncoalesced(destination, vectors.load_wide(source).astype(destination.dtype))


def choose_expert_tiling(
    rows: int, weights: jax.Array | jax.ShapeDtypeStruct, matrices: int
) -> WeightOnlyTiling:
    """For steps that each take a tile of so many matrices."""
    bits = jax.dtypes.itemsize_bits(weights.dtype)
    tile_k = min(1024 // bits, 256 if rows <= 16 else 128, pl.next_power_of_2(weights.shape[2]))
    stage_bytes = tile_k * (matrices * _TILE_N * bits // 8 + rows * 2)
    return WeightOnlyTiling(rows, _TILE_N, tile_k, stages=min(_SHARED_BYTES // stage_bytes, 4), splits=1)


def _activate(gate: jax.Array, up: jax.Array, mix: jax.Array) -> jax.Array:
    # A select, since an expert may overflow on a token that did not choose it.
    return jnp.where(mix == 0, 0.0, gate / (1 + jnp.exp(-gate)) * up * mix).astype(jnp.bfloat16)


def _gate_and_up(
    x: jax.Array,
    weights: jax.Array,
    scales: Scales,
    experts: jax.Array,
    mix: jax.Array,
    count: jax.Array,
    block_rows: int,
    splits: int | None,
) -> jax.Array:
    """Return bfloat16 `[places, rows, W]`. Places past `count` are left as they were found."""
    places, rows = mix.shape
    width = weights.shape[1] // 2
    tiling = choose_expert_tiling(rows, weights, 2)
    n_tiles = width // _TILE_N
    k_tiles = pl.cdiv(x.shape[1], tiling.tile_k)
    wanted = splits or min(
        2 * cards.current().multiprocessors // (places * n_tiles), k_tiles // _FEWEST_STEPS, _MOST_SPLITS
    )
    steps = pl.cdiv(k_tiles, max(wanted, 1))
    splits = pl.cdiv(k_tiles, steps)

    def gate_and_up(
        x: Ref, weights: Ref, scales: Ref, experts: Ref, mix: Ref, count: Ref, result: Ref
    ) -> None:
        place, split, n_tile = map(lax.axis_index, ("place", "split", "n_tile"))

        @pl.when(place < count[0])
        def _() -> None:
            expert = experts[place]
            columns = pl.ds(n_tile * _TILE_N, _TILE_N)
            gate, up = TileLoop(x, weights, scales, tiling, block_rows).products(
                (n_tile, n_tiles + n_tile), steps, lambda step: Step(0, expert, split * steps + step)
            )
            if splits > 1:
                store_transposed(result.at[split, 0, place, :, columns], gate)
                store_transposed(result.at[split, 1, place, :, columns], up)
            else:
                by_token = plgpu.load(mix.at[place], layout=tiles.WGMMA.reduce(0), optimized=False)
                spread = tiles.spread(by_token, gate, 1)
                store_transposed(result.at[place, :, columns], _activate(gate, up, spread))

    hidden = jax.ShapeDtypeStruct((places, rows, width), jnp.bfloat16)
    result = kernel(
        gate_and_up,
        compiler_params=plgpu.CompilerParams(),
        out_type=jax.ShapeDtypeStruct((splits, 2, *hidden.shape), jnp.float32) if splits > 1 else hidden,
        grid=(places, splits, n_tiles),
        grid_names=("place", "split", "n_tile"),
    )(x, weights, scales, experts, mix, count)
    return _activate(*add_splits(result), mix[..., None]) if splits > 1 else result


def _down(
    hidden: jax.Array,
    weights: jax.Array,
    scales: Scales,
    experts: jax.Array,
    count: jax.Array,
    block_rows: int,
    splits: int | None,
) -> jax.Array:
    """Return float32 `[splits, rows, H]`."""
    places, rows, width = hidden.shape
    n_tiles = weights.shape[1] // _TILE_N
    tiling = choose_expert_tiling(rows, weights, 1)
    k_tiles = pl.cdiv(width, tiling.tile_k)
    splits = splits or max(
        min(4 * cards.current().multiprocessors // n_tiles, places * k_tiles // 2, _MOST_SPLITS), 1
    )

    def down(hidden: Ref, weights: Ref, scales: Ref, experts: Ref, count: Ref, partials: Ref) -> None:
        split = lax.axis_index("split")
        n_tile = lax.axis_index("n_tile")
        first, end = (lax.div(border * count[0] * k_tiles, splits) for border in (split, split + 1))

        def locate(step: jax.Array) -> Step:
            # The pipeline works out places for steps that it will not run.
            place = jnp.minimum(lax.div(first + step, k_tiles), places - 1)
            return Step(place, experts[place], lax.rem(first + step, k_tiles))

        loop = TileLoop(hidden, weights, scales, tiling, block_rows)
        (product,) = loop.products((n_tile,), end - first, locate)
        store_transposed(partials.at[split, :, pl.ds(n_tile * _TILE_N, _TILE_N)], product)

    return kernel(
        down,
        compiler_params=plgpu.CompilerParams(),
        out_type=jax.ShapeDtypeStruct((splits, rows, weights.shape[1]), jnp.float32),
        grid=(splits, n_tiles),
        grid_names=("split", "n_tile"),
    )(hidden.reshape(-1, width), weights, scales, experts, count)
