"""Weight-only matmuls, `x @ weights.T`: INT4, FP8 or bfloat16 weights, dense or one expert per row.

Built for decode, where reading the weights is the whole cost. wgmma's left operand has at least 64 rows
and may sit in registers, while its right operand can be as narrow as 8. So the kernel computes the
transpose, `weights @ x.T`: the weights are dequantised to bfloat16 in registers, and one token is padded
to 8 rather than 64. A block is one warpgroup; several share a multiprocessor and hide each other's waits.

See `matmul_operands` for the layouts.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import MULTIPROCESSORS, Ref, interpret_params, wgmma_from_registers
from pallas_kernels.matmul_operands import FP8_BLOCK_COLUMNS, check_operands, swizzled
from pallas_kernels.row_tiles import DenseTiles, RowTiles, expected_load, tiles_by_expert

# A block's fixed cost, in pipeline steps. An estimate, not a measurement.
_STEPS_TO_START_AND_STORE = 3


@dataclass(frozen=True)
class WeightOnlyTiling:
    """How a matmul is cut into blocks. The default is `choose_tiling`'s; a benchmark can pass others."""

    tile_m: int  # rows of x per block
    tile_n: int  # rows of the weights per block
    tile_k: int  # columns per pipeline step
    stages: int  # steps in flight
    splits: int  # the most blocks that K is shared between; their results are summed afterwards

    def __post_init__(self) -> None:
        sizes_fit = (
            self.tile_m in range(8, 129, 8) and self.tile_n in (64, 128) and self.tile_k in (64, 128, 256)
        )
        if not sizes_fit or self.stages < 1 or self.splits < 1:
            raise ValueError(
                "tile_m must be a multiple of 8 up to 128, tile_n 64 or 128, tile_k 64, 128 or 256,"
                f" and stages and splits positive, got {self}"
            )


@functools.partial(jax.jit, static_argnames=("block_rows", "tiling", "interpret"))
def matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array | None,
    *,
    block_rows: int = 128,
    tiling: WeightOnlyTiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return float32 [M, N] from `x` [M, K] and `weights` [N, K].

    `x` and the dequantised weights are rounded to bfloat16, and their products summed in float32.
    `block_rows` is the height of an FP8 scale block; other formats ignore it.
    """
    check_operands(x, weights, scales, None, block_rows)
    tiling = tiling or choose_tiling(x.shape[0], weights)
    tiles = DenseTiles(x.shape[0], tiling.tile_m)
    scales = None if scales is None else scales[None]
    return _multiply(x, weights[None], scales, tiles, tiling, block_rows, interpret)


@functools.partial(jax.jit, static_argnames=("block_rows", "tiling", "interpret"))
def grouped_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array | None,
    experts: jax.Array,
    *,
    block_rows: int = 128,
    tiling: WeightOnlyTiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Like `matmul`, but `weights` is [E, N, K] and row m is multiplied by `weights[experts[m]]`.

    Rows come in any order, and only the experts in use are read. An id outside [0, E), such as -1,
    gives a row of zeros.
    """
    check_operands(x, weights, scales, experts, block_rows)
    tiling = tiling or choose_tiling(x.shape[0], weights)
    tiles = tiles_by_expert(experts, weights.shape[0], tiling.tile_m)
    return _multiply(x, weights, scales, tiles, tiling, block_rows, interpret)


def choose_tiling(rows: int, weights: jax.Array | jax.ShapeDtypeStruct) -> WeightOnlyTiling:
    """Return the default tiling for `rows` rows of x and weights [N, K] or [E, N, K]."""
    *stack, n, k = weights.shape
    matrices, rows_per_matrix = expected_load(rows, *stack)
    tile_m = min(max(pl.next_power_of_2(rows_per_matrix), 8), 128)
    # Every block reads its rows of x from the L2 afresh; with many rows, fewer and taller blocks read less.
    tile_n = 128 if tile_m >= 64 and n > 64 else 64
    # 128 bytes of each weight row per step, as long as they fit in registers beside the accumulator.
    bits = jax.dtypes.itemsize_bits(weights.dtype)
    tile_k = min(1024 // bits, {128: 64, 64: 128}.get(tile_m, 256), pl.next_power_of_2(k))

    blocks_per_multiprocessor = 4 if tile_m <= 16 else 2
    stage_bytes = tile_k * (tile_n * bits // 8 + tile_m * 2)
    stages = min(max(208 * 1024 // blocks_per_multiprocessor // stage_bytes, 2), 4)

    n_tiles, steps = pl.cdiv(n, tile_n), pl.cdiv(k, tile_k)
    blocks = max(matrices, pl.cdiv(rows, tile_m)) * n_tiles
    blocks_per_wave = blocks_per_multiprocessor * MULTIPROCESSORS
    if blocks >= 2 * blocks_per_wave:
        return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, splits=1)

    def duration(splits: int) -> int:
        waves = pl.cdiv(blocks * splits, blocks_per_wave)
        return waves * (pl.cdiv(steps, splits) + _STEPS_TO_START_AND_STORE)

    # Split K to fill the GPU, but not so far that the partial results outweigh the weights. Of a single
    # request's experts, perhaps only one is on this device, so with few rows one tile has to fill it.
    most = max(min(k * bits // (64 * tile_m), steps), 1)
    fewest = min(pl.cdiv(MULTIPROCESSORS, n_tiles), most) if rows <= 16 else 1
    return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, min(range(fewest, most + 1), key=duration))


def _multiply(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array | None,
    tiles: RowTiles,
    tiling: WeightOnlyTiling,
    block_rows: int,
    interpret: bool,
) -> jax.Array:
    _, n, k = weights.shape
    steps = pl.cdiv(k, tiling.tile_k)
    steps_per_split = pl.cdiv(steps, tiling.splits)
    splits = pl.cdiv(steps, steps_per_split)

    def weight_only_matmul(x: Ref, weights: Ref, scales: Ref, tables: tuple[Ref, ...], partials: Ref) -> None:
        tile, split, n_tile = map(lax.axis_index, ("tile", "split", "n_tile"))

        @pl.when(tile < tiles.count_in_use(tables))
        def _() -> None:
            expert, first_row = tiles.locate(tables, tile)
            place = _Place(expert, first_row, n_tile, split * steps_per_split, steps_per_split)
            accumulate = functools.partial(
                _accumulate, x, weights, scales, place, tiling, block_rows, interpret
            )
            product = pl.run_scoped(accumulate, plgpu.ACC((tiling.tile_n, tiling.tile_m), jnp.float32))
            rows = pl.ds(tile * tiling.tile_m, tiling.tile_m)
            _store_transposed(partials.at[split, rows, pl.ds(n_tile * tiling.tile_n, tiling.tile_n)], product)

    partials = plgpu.kernel(
        weight_only_matmul,
        out_type=jax.ShapeDtypeStruct((splits, tiles.result_rows, n), jnp.float32),
        grid=(tiles.count, splits, pl.cdiv(n, tiling.tile_n)),
        grid_names=("tile", "split", "n_tile"),
        interpret=interpret_params(interpret),
    )(tiles.arrange(x.astype(jnp.bfloat16)), weights, scales, tiles.tables)
    # Restoring before the sum touches only the rows that were asked for.
    return jax.vmap(tiles.restore)(partials).sum(axis=0)


@dataclass(frozen=True)
class _Place:
    """The part of the matmul that one block computes."""

    expert: jax.Array | int
    first_row: jax.Array
    n_tile: jax.Array
    first_step: jax.Array
    steps: int


def _accumulate(
    x: Ref,
    weights: Ref,
    scales: Ref,
    place: _Place,
    tiling: WeightOnlyTiling,
    block_rows: int,
    interpret: bool,
    accumulator: Ref,
) -> jax.Array:
    """Return the block's share of `weights @ x.T`, [tile_n, tile_m]. TMA reads zeros past any edge."""
    tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
    k = weights.shape[-1]
    sources = [x.at[pl.ds(place.first_row, tile_m)], weights.at[place.expert]]
    specs = [
        plgpu.BlockSpec(
            (tile_m, tile_k),
            lambda step: (0, place.first_step + step),
            transforms=swizzled(x.dtype, k, tile_k),
        ),
        plgpu.BlockSpec(
            (tile_n, tile_k),
            lambda step: (place.n_tile, place.first_step + step),
            transforms=swizzled(weights.dtype, k, tile_k),
        ),
    ]
    if weights.dtype == jnp.int4:
        group = k // scales.shape[1]
        steps_per_group = pl.cdiv(group, tile_k)
        sources.append(scales.at[place.expert])
        specs.append(
            plgpu.BlockSpec(
                (pl.cdiv(tile_k, group), tile_n),
                lambda step: (lax.div(place.first_step + step, steps_per_group), place.n_tile),
            )
        )

    def multiply_step(indices: tuple[jax.Array], x_tile: Ref, weight_tile: Ref, *scale_tile: Ref) -> None:
        if weights.dtype == jnp.int4:
            left = _dequantize_int4(weight_tile, *scale_tile)
        elif weights.dtype == jnp.float8_e4m3fn:
            corner = (place.n_tile * tile_n, (place.first_step + indices[0]) * tile_k)
            left = _dequantize_fp8(weight_tile, scales.at[place.expert], corner, block_rows)
        else:
            left = plgpu.load(weight_tile, layout=plgpu.Layout.WGMMA)
        wgmma_from_registers(accumulator, left, x_tile.transpose((1, 0)), interpret=interpret)
        # The pipeline refills this stage next, and waits for neither the register loads nor the wgmma.
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()

    plgpu.emit_pipeline(
        multiply_step, grid=(place.steps,), in_specs=specs, max_concurrent_steps=tiling.stages
    )(*sources)
    return accumulator[...]


def _dequantize_int4(weight_tile: Ref, scale_tile: Ref) -> jax.Array:
    values = _load_for_wgmma(weight_tile, plgpu.Layout.WGMMA_UPCAST_4X).astype(jnp.bfloat16)
    groups, rows = scale_tile.shape
    row_layout = plgpu.Layout.WGMMA.reduce(1)
    group_scales = [plgpu.load(scale_tile.at[g], layout=row_layout, optimized=False) for g in range(groups)]
    group_shape = (rows, values.shape[1] // groups)
    return values * jnp.concatenate(
        [lax.broadcast_in_dim(s, group_shape, (0,)) for s in group_scales], axis=1
    )


def _dequantize_fp8(
    weight_tile: Ref, scales: Ref, corner: tuple[jax.Array, jax.Array], block_rows: int
) -> jax.Array:
    """`scales` is the whole matrix's, in global memory, and `corner` the tile's first row and column."""
    # Hopper has no conversion from FP8 to bfloat16, so the scale may as well be applied in float32.
    values = _load_for_wgmma(weight_tile, plgpu.Layout.WGMMA_UPCAST_2X).astype(jnp.float32)
    rows, columns = values.shape

    def scaled_block(row: int, column: int) -> jax.Array:
        # Past the edge the weights are zero, so any scale will do.
        scale = scales[
            jnp.minimum(lax.div(corner[0] + row, block_rows), scales.shape[0] - 1),
            jnp.minimum(lax.div(corner[1] + column, FP8_BLOCK_COLUMNS), scales.shape[1] - 1),
        ]
        return values[row : row + block_rows, column : column + FP8_BLOCK_COLUMNS] * scale

    blocks = [
        [scaled_block(row, column) for column in range(0, columns, FP8_BLOCK_COLUMNS)]
        for row in range(0, rows, block_rows)
    ]
    return jnp.block(blocks).astype(jnp.bfloat16)


def _load_for_wgmma(tile: Ref, packed_layout: Any) -> jax.Array:
    """Load 32 bits per lane, then shuffle into wgmma's layout while the values are still narrow."""
    return plgpu.layout_cast(plgpu.load(tile, layout=packed_layout), plgpu.Layout.WGMMA)


def _store_transposed(destination: Ref, value: jax.Array) -> None:
    """Store `value.T` through shared memory, so that TMA drops whatever lies past the array's edge."""

    def through_shared_memory(staged: Ref) -> None:
        staged.transpose((1, 0))[...] = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, destination)
        plgpu.wait_smem_to_gmem(0)

    transforms = swizzled(value.dtype, destination.shape[1])
    pl.run_scoped(through_shared_memory, plgpu.SMEM(destination.shape, value.dtype, transforms=transforms))
