"""The Hadamard rotation that spreads a vector's few large values over all of its columns."""

import math

import jax.numpy as jnp
from jax import Array

WIDEST_BLOCK = 128


def rotation_block(width: int) -> int:
    """Columns are rotated in runs of the largest power of two that divides the width."""
    return math.gcd(width, WIDEST_BLOCK)


def rotate(values: Array) -> Array:
    """Of the last axis. It is its own inverse.

    Sums and differences, unlike a matmul, round alike at any batch size and in the native kernels.
    """
    shape, block = values.shape, rotation_block(values.shape[-1])
    for stage in range(block.bit_length() - 1):
        pairs = values.reshape(*shape[:-1], -1, 2, 1 << stage)
        first, second = pairs[..., 0, :], pairs[..., 1, :]
        values = jnp.stack([first + second, first - second], axis=-2).reshape(shape)
    return values * block**-0.5
