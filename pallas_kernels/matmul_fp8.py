"""Block-scaled FP8 x FP8 matmuls on the FP8 tensor cores, `x @ weights.T`, dense or one expert per row.

Built for prefill, where arithmetic is the whole cost. One block stays on each multiprocessor and works
through output tiles. One of its warpgroups only issues TMA loads. Each of the others owns 64 rows of the
tile, and scales its last product while its neighbour uses the tensor cores.

The tensor cores accumulate FP8 products in fewer bits than float32, so every 128 columns, where the scales
change anyway, the product moves to a float32 total in registers.

See `matmul_operands` for the layouts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards
from pallas_kernels.launch import Ref, Unsupported, entry_point, kernel, swizzle_transforms
from pallas_kernels.matmul_operands import FP8_BLOCK_COLUMNS, check_operands
from pallas_kernels.row_tiles import DenseTiles, RowTiles, expected_load, tiles_by_expert
from pallas_kernels.tiles import filled, swizzled

_FP8_MAX = 448.0
_WARPGROUP_ROWS = 64
# Results leave through two small buffers per warpgroup, so that the pipeline can have the rest.
_STORE_COLUMNS = 32


@dataclass(frozen=True)
class Fp8Tiling:
    """How a matmul is cut into tiles. The default is `choose_fp8_tiling`'s; a benchmark can pass others."""

    tile_m: int  # rows of x per tile
    tile_n: int  # rows of the weights per tile
    stages: int  # steps of 128 columns in flight
    band: int = 16  # row tiles that sweep the weights together, sharing them through the L2
    blocks: int = cards.H100.multiprocessors

    def __post_init__(self) -> None:
        sizes_fit = self.tile_m in (64, 128) and self.tile_n in (128, 256)
        if not sizes_fit or min(self.stages, self.band, self.blocks) < 1:
            raise ValueError(
                f"tile_m must be 64 or 128, tile_n 128 or 256, and the rest positive, got {self}"
            )


@entry_point("block_rows", "tiling")
def fp8_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    *,
    block_rows: int = 128,
    tiling: Fp8Tiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return float32 [M, N] from `x` [M, K], rounded by `quantize_activations`, and `weights` [N, K]."""
    _check_fp8_operands(x, weights, scales, None, block_rows)
    tiling = tiling or choose_fp8_tiling(x.shape[0], weights)
    tiles = DenseTiles(x.shape[0], tiling.tile_m)
    return _multiply(x, weights[None], scales[None], tiles, tiling, block_rows)


@entry_point("block_rows", "tiling")
def grouped_fp8_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    experts: jax.Array,
    *,
    block_rows: int = 128,
    tiling: Fp8Tiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Like `fp8_matmul`, but `weights` is [E, N, K] and row m is multiplied by `weights[experts[m]]`.

    Rows come in any order, and only the experts in use are read. An id outside [0, E), such as -1,
    gives a row of zeros.
    """
    _check_fp8_operands(x, weights, scales, experts, block_rows)
    tiling = tiling or choose_fp8_tiling(x.shape[0], weights)
    tiles = tiles_by_expert(experts, weights.shape[0], tiling.tile_m)
    return _multiply(x, weights, scales, tiles, tiling, block_rows)


def quantize_activations(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `x` [M, K] as e4m3, padded with zeros to whole blocks of 128 columns, and its scales.

    The scales are float32 [M, blocks]: a block's largest magnitude over 448, or 1 for a block of zeros.
    """
    rows, k = x.shape
    padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -k % FP8_BLOCK_COLUMNS)))
    blocks = padded.reshape(rows, -1, FP8_BLOCK_COLUMNS)
    scales = jnp.max(jnp.abs(blocks), axis=-1) / _FP8_MAX
    scales = jnp.where(scales == 0, 1.0, scales)
    # The cast turns an overflow into NaN.
    values = jnp.clip(blocks / scales[..., None], -_FP8_MAX, _FP8_MAX).astype(jnp.float8_e4m3fn)
    return values.reshape(rows, -1), scales


def choose_fp8_tiling(rows: int, weights: jax.Array | jax.ShapeDtypeStruct) -> Fp8Tiling:
    """Return the default tiling for `rows` rows of x and weights [N, K] or [E, N, K]."""
    *stack, n, _ = weights.shape
    matrices, rows_per_matrix = expected_load(rows, *stack)
    tile_m = 64 if rows_per_matrix <= 64 else 128
    row_tiles = max(matrices, pl.cdiv(rows, tile_m))

    def duration(tile_n: int) -> int:
        return pl.cdiv(row_tiles * pl.cdiv(n, tile_n), cards.current().multiprocessors) * tile_n

    # A wide tile reads a quarter less from the L2 per product, which is worth a somewhat emptier last wave.
    # In a single wave it has no next tile to overlap its stores with, and JAX 0.11.2 can spill it.
    if 256 < duration(256) <= 4 * duration(128) / 3:
        return Fp8Tiling(tile_m, 256, stages=4)
    return Fp8Tiling(tile_m, 128, stages=5)


def _check_fp8_operands(
    x: jax.Array, weights: jax.Array, scales: jax.Array, experts: jax.Array | None, block_rows: int
) -> None:
    if weights.dtype != jnp.float8_e4m3fn:
        raise Unsupported(f"weights must be float8_e4m3fn, got {weights.dtype}")
    check_operands(x, weights, scales, experts, block_rows)
    if block_rows == 1:
        raise Unsupported("FP8 activations need block_rows of 64 or 128; `matmul` takes a scale for each row")


def _multiply(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    tiles: RowTiles,
    tiling: Fp8Tiling,
    block_rows: int,
) -> jax.Array:
    n = weights.shape[1]
    n_tiles = pl.cdiv(n, tiling.tile_n)
    blocks = min(tiling.blocks, tiles.count * n_tiles)
    multipliers = tiling.tile_m // _WARPGROUP_ROWS
    make_pipeline = functools.partial(_pipeline, weights.shape[2], tiling)

    def block_scaled_matmul(
        x: Ref, x_scales: Ref, weights: Ref, scales: Ref, tables: tuple[Ref, ...], result: Ref, staging: Ref
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")
        tiles_in_use = tiles.count_in_use(tables)

        def multiply_tile(index: jax.Array, buffers: Ref) -> None:
            tile, n_tile = _tile_at(index, tiles_in_use, n_tiles, tiling.band)
            expert, first_row = tiles.locate(tables, tile)
            rows = pl.ds(first_row, tiling.tile_m)
            columns = pl.ds(n_tile * tiling.tile_n, tiling.tile_n)
            first_scale_row = n_tile * (tiling.tile_n // block_rows)
            step = functools.partial(_multiply_step, scales.at[expert], first_scale_row, warpgroup)

            def accumulate_and_store(run_steps: Callable[..., list[jax.Array]]) -> None:
                zeros = filled((_WARPGROUP_ROWS, block_rows), 0)
                totals = run_steps([zeros] * (tiling.tile_n // block_rows))
                own_rows = pl.ds(tile * tiling.tile_m + warpgroup * _WARPGROUP_ROWS, _WARPGROUP_ROWS)
                _store(result.at[own_rows, columns], totals, staging.at[warpgroup])

            make_pipeline(step, accumulate_and_store)(
                x.at[rows], x_scales.at[:, rows], weights.at[expert, columns], allocations=buffers
            )

        # The buffers outlive a tile, so the next tile's loads overlap this one's stores.
        def multiply_tiles(buffers: Ref) -> None:
            each_tile = pl.loop(lax.axis_index("block"), tiles_in_use * n_tiles, step=blocks)
            each_tile(lambda index: multiply_tile(index, buffers))

        buffer_types = make_pipeline(None, None).get_allocations(x, x_scales, weights.at[0])
        pl.run_scoped(multiply_tiles, buffer_types, collective_axes="warpgroup")
        plgpu.wait_smem_to_gmem(0)

    staging_shape = (multipliers, 2, _WARPGROUP_ROWS, _STORE_COLUMNS)
    x_values, x_scales = quantize_activations(tiles.arrange(x))
    result = kernel(
        block_scaled_matmul,
        compiler_params=plgpu.CompilerParams(),
        out_type=jax.ShapeDtypeStruct((tiles.result_rows, n), jnp.float32),
        scratch_types=[swizzled(staging_shape, jnp.float32)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=multipliers + 1,
        thread_name="warpgroup",
    )(x_values, x_scales.T, weights, scales, tiles.tables)
    return tiles.restore(result)


def _tile_at(
    index: jax.Array, row_tiles: jax.Array | int, n_tiles: int, band: int
) -> tuple[jax.Array, jax.Array]:
    """Return the row tile and the N tile to do `index`-th: down a band of row tiles, then across it."""
    band_start = lax.div(index, band * n_tiles) * band
    within_band = lax.rem(index, band * n_tiles)
    height = jnp.minimum(band, row_tiles - band_start)
    return band_start + lax.rem(within_band, height), lax.div(within_band, height)


def _pipeline(k: int, tiling: Fp8Tiling, step: Any, around_steps: Any) -> Any:
    """Return the pipeline over one tile's x, x scales and weights. TMA reads zeros past any edge."""
    transforms = swizzle_transforms(jnp.float8_e4m3fn, k, FP8_BLOCK_COLUMNS)
    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(pl.cdiv(k, FP8_BLOCK_COLUMNS),),
        in_specs=[
            plgpu.BlockSpec((tiling.tile_m, FP8_BLOCK_COLUMNS), lambda i: (0, i), transforms=transforms),
            plgpu.BlockSpec((None, tiling.tile_m), lambda i: (i, 0)),
            plgpu.BlockSpec((tiling.tile_n, FP8_BLOCK_COLUMNS), lambda i: (0, i), transforms=transforms),
        ],
        max_concurrent_steps=tiling.stages,
        num_compute_wgs=tiling.tile_m // _WARPGROUP_ROWS,
        wg_axis="warpgroup",
        memory_registers=40,
        compute_context=around_steps,
    )


def _multiply_step(
    scales: Ref,
    first_scale_row: jax.Array,
    warpgroup: jax.Array,
    indices: tuple[jax.Array],
    x_tile: Ref,
    x_scale_tile: Ref,
    weight_tile: Ref,
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Add 128 columns' worth to `totals`, which has one [64, block_rows] array per block of weights."""
    own_rows = pl.ds(warpgroup * _WARPGROUP_ROWS, _WARPGROUP_ROWS)
    block_rows = totals[0].shape[1]
    shape = (_WARPGROUP_ROWS, block_rows)
    row_scales = plgpu.load(x_scale_tile.at[own_rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

    scale_rows = [first_scale_row + block for block in range(len(totals))]
    last_row = scales.shape[0] - 1
    weight_scales = [
        jnp.where(r <= last_row, scales[jnp.minimum(r, last_row), indices[0]], 0) for r in scale_rows
    ]

    def add_product(block: int, total: jax.Array) -> jax.Array:
        def multiply(accumulator: Ref) -> jax.Array:
            weight_block = weight_tile.at[pl.ds(block * block_rows, block_rows)]
            plgpu.wgmma(accumulator, x_tile.at[own_rows], weight_block.transpose((1, 0)))
            if block == 0:
                # The pipeline would refill the stage without waiting for `row_scales`.
                plgpu.commit_smem()
            return accumulator[...]

        product = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
        total += product * lax.broadcast_in_dim(row_scales * weight_scales[block], shape, (0,))
        return lax.optimization_barrier(total)

    # There are registers for only one product, so each must be added in before the next starts. The
    # optimisation barrier holds LLVM to that. ptxas needs a branch that it cannot fold, and skipping blocks
    # with a zero scale, which include those past N, is one.
    new_totals = [add_product(0, totals[0])]
    for block, total in enumerate(totals[1:], start=1):
        add = functools.partial(add_product, block)
        new_totals.append(lax.cond(weight_scales[block] != 0, add, lambda same: same, total))
    return new_totals


def _store(destination: Ref, totals: list[jax.Array], staging: Ref) -> None:
    """Start storing `totals` side by side. TMA drops whatever lies past the array's edge."""
    pieces = [t[:, i : i + _STORE_COLUMNS] for t in totals for i in range(0, t.shape[1], _STORE_COLUMNS)]
    for i, piece in enumerate(pieces):
        buffer = staging.at[i % 2]
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        buffer[...] = piece
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, destination.at[:, pl.ds(i * _STORE_COLUMNS, _STORE_COLUMNS)])
