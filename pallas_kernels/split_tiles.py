"""Float32 tiles multiplied on the tensor cores as two bfloat16 parts, which keep 16 bits and the whole range.

A product takes three of bfloat16, since that of the two low parts is too small to matter.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.launch import Ref, fence_shared, store_uncoalesced

SIDE = 64
SHAPE = SIDE, SIDE


class Parts(NamedTuple):
    """Of a tile, in registers or in shared memory."""

    high: Ref
    low: Ref


def scratch_type(*stages: int) -> Parts:
    return Parts(*[tiles.swizzled((*stages, *SHAPE), jnp.bfloat16)] * 2)


def split(tile: jax.Array) -> Parts:
    # Without the barrier, values are rounded one at a time, by a far slower instruction.
    high = lax.optimization_barrier(tile.astype(jnp.bfloat16))
    return Parts(high, (tile - high.astype(jnp.float32)).astype(jnp.bfloat16))


def store(shared: Parts, tile: jax.Array, *, transposed: bool = False) -> None:
    """To shared memory, ready to be multiplied."""
    for destination, part in zip(shared, split(tile), strict=True):
        if transposed:
            tiles.store_by_query(destination, part)
        else:
            destination[...] = part
    fence_shared()


def write(destination: Ref, tile: jax.Array, shared: Parts, *, transposed: bool = False) -> None:
    """To `[2, 64, 64]` in global memory. It goes through shared memory, so that lanes write whole lines."""
    store(shared, tile, transposed=transposed)
    layout: Any = plgpu.Layout.SMEM_GMEM_COPY(SHAPE, jnp.bfloat16, swizzle=128)
    for index, part in enumerate(shared):
        store_uncoalesced(destination.at[index], plgpu.load(part, layout=layout))


def times_transposed(left: Parts | jax.Array, right: Parts, *, onto: jax.Array | None = None) -> jax.Array:
    """`onto + left @ right.T`, with `right` in shared memory. A plain `left` is exact in bfloat16."""
    high, low = (part.transpose((1, 0)) for part in right)
    if isinstance(left, Parts):
        return tiles.sum_of_products([(left.low, high), (left.high, low), (left.high, high)], onto=onto)
    return tiles.sum_of_products([(left, low), (left, high)], onto=onto)
