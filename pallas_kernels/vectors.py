"""Short vectors that every warp holds whole, so that reducing one takes only shuffles.

Compiled, and not in the interpreter, `jnp.where(vector, scalar, other)` gives unsigned integers. So wherever
a sign matters, in any kernel, the vector is the first case.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards, inline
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


def exchanged(vector: jax.Array, distance: int) -> jax.Array:
    """Float32 `vector[index ^ distance]`, for a power of two. The length is a multiple of 32."""
    if cards.current().is_interpreted:
        return vector.reshape(-1, 2, distance)[:, ::-1].ravel()
    held = layout(len(vector))

    @plgpu.inline_mgpu(arg_types=(held,), return_type=inline.array_type(vector.shape, vector.dtype, held))
    def exchange(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        words = inline.words_of(array)
        if distance >= _LANES:
            words = [words[index ^ distance // _LANES] for index in range(len(words))]
        else:
            text = f"shfl.sync.bfly.b32 $0, $1, {distance}, {_LANES - 1}, -1;"
            words = [inline.ptx(text, word, results=1, touches_memory=True)[0] for word in words]
        return inline.from_words(words, vector.shape, vector.dtype, array.layout)

    return exchange(vector)


def filled(length: int, value: float, dtype: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(length, value, dtype), layout(length))
