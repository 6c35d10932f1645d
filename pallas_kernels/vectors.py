"""Short vectors that every warp holds whole, so that reducing one takes only shuffles.

Compiled, and not in the interpreter, `jnp.where(vector, scalar, other)` gives unsigned integers. So wherever
a sign matters, in any kernel, the vector is the first case.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Ref

_LANES = 32
_WARPS = 4
THREADS = _LANES * _WARPS
LONGEST = 1024  # 32 registers


def layout(length: int) -> Any:
    lanes = math.gcd(length, _LANES)
    repeats = (plgpu.Replicated(_LANES // lanes),) if lanes < _LANES else ()
    tiling, spread = (((lanes,), (1,)), (-2,)) if lanes > 1 else (((1,),), ())
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiling),
        warp_dims=(plgpu.Replicated(_WARPS),),
        lane_dims=(*repeats, *spread),
        vector_dim=-1,
    )


def load(vector: Ref) -> jax.Array:
    return plgpu.load(vector, layout=layout(vector.shape[0]), optimized=False)


def load_wide(vector: Ref) -> jax.Array:
    """Spread over all the threads instead, if there is enough for each."""
    length = vector.shape[0]
    if length % THREADS:
        return load(vector)
    strided = plgpu.Layout.WG_STRIDED((length,), vec_size=math.gcd(length // THREADS, 4))
    return plgpu.load(vector, layout=strided, optimized=False)


def indices(length: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=layout(length))


def filled(length: int, value: float, dtype: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(length, value, dtype), layout(length))
