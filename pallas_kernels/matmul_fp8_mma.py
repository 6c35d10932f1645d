"""The FP8 matmul on every card but Hopper: a block of one warpgroup for each tile, with weights on the left.

Where mma has no FP8 arithmetic, the same values are multiplied as float16.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards, inline, tiles
from pallas_kernels.copies import Ring, Window
from pallas_kernels.launch import (
    LANE_PARAMS,
    Index,
    Ref,
    kernel,
)
from pallas_kernels.matmul_fp8_tiling import Fp8Tiling, tile_at
from pallas_kernels.matmul_operands import FP8_BLOCK_COLUMNS, Stack
from pallas_kernels.row_tiles import RowTiles


def multiply(
    x: jax.Array, x_scales: jax.Array, stack: Stack, row_tiles: RowTiles, tiling: Fp8Tiling
) -> jax.Array:
    """`x` is arranged and e4m3, and its scales are [blocks, rows]. The result is still arranged."""
    n = stack.shape[1]
    n_tiles = pl.cdiv(n, tiling.tile_n)
    if not cards.current().multiplies_fp8:
        x = x.astype(jnp.float16)

    def block_scaled_matmul(
        x: Ref, x_scales: Ref, stack: Stack, tables: tuple[Ref, ...], result: Ref, *buffers: Ref
    ) -> None:
        index = lax.axis_index("tile")
        tiles_in_use = row_tiles.count_in_use(tables)

        @pl.when(index < tiles_in_use * n_tiles)
        def _() -> None:
            tile, n_tile = tile_at(index, tiles_in_use, n_tiles, tiling.band)
            expert, first_row = row_tiles.locate(tables, tile)
            top = n_tile * tiling.tile_n

            def locate(step: jax.Array) -> list[Window]:
                return [
                    Window(x, (), first_row, step * FP8_BLOCK_COLUMNS),
                    Window(x_scales, (), step, first_row, is_swizzled=False),
                    Window(stack.codes, (expert,), top, step * FP8_BLOCK_COLUMNS),
                ]

            ring = Ring(buffers, None, x_scales.shape[0], locate)
            ring.start()
            add_step = functools.partial(_add_step, ring, stack, expert, top)
            total = lax.fori_loop(0, ring.steps, add_step, tiles.filled((tiling.tile_n, tiling.tile_m), 0))
            rows = pl.ds(tile * tiling.tile_m, tiling.tile_m)
            tiles.store_transposed(result.at[rows, pl.ds(top, tiling.tile_n)], total)

    return kernel(
        block_scaled_matmul,
        out_type=jax.ShapeDtypeStruct((row_tiles.result_rows, n_tiles * tiling.tile_n), jnp.float32),
        scratch_types=(
            tiles.swizzled((tiling.stages, tiling.tile_m, FP8_BLOCK_COLUMNS), x.dtype),
            plgpu.SMEM((tiling.stages, 1, tiling.tile_m), jnp.float32),
            tiles.swizzled((tiling.stages, tiling.tile_n, FP8_BLOCK_COLUMNS), stack.codes.dtype),
        ),
        grid=(row_tiles.count * n_tiles,),
        grid_names=("tile",),
        compiler_params=LANE_PARAMS.replace(reduction_scratch_bytes=0),  # so that two blocks fit in 99 KiB
    )(x, x_scales, stack, row_tiles.tables)[:, :n]


def _add_step(
    ring: Ring, stack: Stack, expert: Index, top: jax.Array, step: jax.Array, total: jax.Array
) -> jax.Array:
    inline.keep_loop_rolled()  # a short one would be unrolled whole, and spill
    firsts = range(0, total.shape[0], stack.block_rows)
    weight_scales = [stack.block_scale(expert, top + first, step * FP8_BLOCK_COLUMNS) for first in firsts]
    x_tile, x_scale_tile, weight_tile = ring.wait(step)
    x_scales = plgpu.load(x_scale_tile.at[0], layout=tiles.WGMMA.reduce(0), optimized=False)
    left = (
        weight_tile if weight_tile.dtype == x_tile.dtype else tiles.load_converted(weight_tile, x_tile.dtype)
    )
    blocks = tiles.cut(tiles.product(left, x_tile.transpose((1, 0))), len(firsts))
    ring.release(step)
    scaled = [
        block * tiles.spread(x_scales * scale, block, 1)
        for block, scale in zip(blocks, weight_scales, strict=True)
    ]
    return total + jnp.concatenate(scaled)
