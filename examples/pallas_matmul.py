import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import mkd


def kernel(x, codes, scales, out):
    steps = jnp.stack([codes[...] & 15, codes[...] >> 4], -1).astype(jnp.float32) - 8
    weights = steps.reshape(*scales.shape, -1) * scales[...].astype(jnp.float32)[..., None]
    out[...] = x[...] @ weights.reshape(len(weights), -1).T


def matmul(x, matrix):
    if matrix.format != "int4" or x.ndim != 2:
        raise mkd.backends.Declined("it takes one INT4 matrix")
    out = jax.ShapeDtypeStruct((len(x), matrix.shape[0]), jnp.float32)
    return pl.pallas_call(kernel, out, interpret=True)(x, matrix.codes, matrix.scales)


MINE = mkd.backends.get("native").replace(name="mine", matmul=matmul, fastest_activations=lambda *_: "f32")
