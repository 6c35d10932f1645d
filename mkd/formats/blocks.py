"""Cutting matrices into the blocks that share a scale."""

import jax.numpy as jnp
from jax import Array

from mkd.base.arithmetic import ceil_div


def to_blocks(values: Array, block: tuple[int, int]) -> Array:
    """[..., N, K] as [..., row block, row, column block, column], padded with zeros."""
    *leading, rows, columns = values.shape
    padded = jnp.pad(values, [(0, 0)] * len(leading) + [(0, -rows % block[0]), (0, -columns % block[1])])
    return padded.reshape(*leading, ceil_div(rows, block[0]), block[0], ceil_div(columns, block[1]), block[1])


def from_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    whole = blocks.reshape(*shape[:-2], blocks.shape[-4] * blocks.shape[-3], -1)
    return whole[..., : shape[-2], : shape[-1]]


def nonzero(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)


def scaled_by_block(values: Array, scales: Array, block: tuple[int, int]) -> Array:
    return from_blocks(to_blocks(values, block) * scales[..., :, None, :, None], values.shape)
