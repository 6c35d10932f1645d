"""The FP8 matmul on Hopper.

One block stays on each multiprocessor and works through output tiles. One of its warpgroups only issues TMA
loads. Each of the others owns 64 rows of the tile, and scales its last product while its neighbour uses the
tensor cores.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Ref, kernel, swizzle_transforms
from pallas_kernels.matmul_fp8_tiling import Fp8Tiling, tile_at
from pallas_kernels.matmul_operands import FP8_BLOCK_COLUMNS, Stack
from pallas_kernels.row_tiles import RowTiles
from pallas_kernels.tiles import filled, swizzled

_WARPGROUP_ROWS = 64
# Results leave through two small buffers per warpgroup, so that the pipeline can have the rest.
_STORE_COLUMNS = 32


def multiply(
    x: jax.Array, x_scales: jax.Array, stack: Stack, tiles: RowTiles, tiling: Fp8Tiling
) -> jax.Array:
    """`x` is arranged and e4m3, and its scales are [blocks, rows]. The result is still arranged."""
    weights, scales, block_rows = stack.codes, stack.scales, stack.block_rows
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
            tile, n_tile = tile_at(index, tiles_in_use, n_tiles, tiling.band)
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
    return kernel(
        block_scaled_matmul,
        compiler_params=plgpu.CompilerParams(),
        out_type=jax.ShapeDtypeStruct((tiles.result_rows, n), jnp.float32),
        scratch_types=[swizzled(staging_shape, jnp.float32)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=multipliers + 1,
        thread_name="warpgroup",
    )(x, x_scales, weights, scales, tiles.tables)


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
