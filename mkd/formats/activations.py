"""What a matmul's input is rounded to. Scales never span rows, so rows stay independent."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import validate
from mkd.formats.blocks import from_blocks, nonzero, to_blocks
from mkd.formats.codes import FP8_MAX, decode_fp8, encode_fp8
from mkd.formats.gradients import straight_through
from mkd.formats.weights import FP8_BLOCK

INT8_GROUP = 32


def _by_group(x: Array, width: int, limit: float, nearest: Callable[[Array], Array]) -> Array:
    blocks = to_blocks(x, (1, width))
    scales = nonzero(jnp.abs(blocks).max(-1, keepdims=True) / limit)
    return from_blocks(nearest(blocks / scales) * scales, x.shape)


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "f32": lambda x: x,
    "bf16": lambda x: lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7),
    "fp8": lambda x: _by_group(x, FP8_BLOCK, FP8_MAX, lambda steps: decode_fp8(encode_fp8(steps))),
    "int8": lambda x: _by_group(x, INT8_GROUP, 127.0, jnp.round),
}


def round_activations(x: Array, name: str) -> Array:
    """Float32 [M, K], rounded."""
    return straight_through(ROUNDINGS[validate.choice("activations", name, ROUNDINGS)], x)
