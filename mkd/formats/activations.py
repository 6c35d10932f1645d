"""What a matmul's input is rounded to. Scales never span rows, so rows stay independent."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import validate
from mkd.formats.blocks import from_blocks, nonzero, to_blocks
from mkd.formats.codes import FP8_MAX, decode_fp8, encode_fp8
from mkd.formats.gradients import straight_through
from mkd.formats.simulated import Simulated
from mkd.formats.weights import FP8_BLOCK

INT8_GROUP = 32


def _largest_value(blocks: Array) -> Array:
    return jnp.abs(blocks).max(-1, keepdims=True)


def _largest_sum(blocks: Array) -> Array:
    """Of the values of one sign, in columns 0, 1, 4 and 5 of an eight, or in the other four."""
    by_sign = jnp.maximum(jnp.concatenate([blocks, -blocks], -1), 0)
    eights = by_sign.reshape(*blocks.shape[:-1], -1, 8)
    pairs = eights[..., :4] + eights[..., 4:]
    return (pairs[..., ::2] + pairs[..., 1::2]).max((-2, -1))[..., None]


def _by_group(
    x: Array,
    width: int,
    limit: float,
    nearest: Callable[[Array], Array],
    size: Callable[[Array], Array] = _largest_value,
) -> Array:
    blocks = to_blocks(x, (1, width))
    scales = nonzero(size(blocks) / limit)
    return from_blocks(nearest(blocks / scales) * scales, x.shape)


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "f32": lambda x: x,
    "bf16": lambda x: lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7),
    "fp8": lambda x: _by_group(x, FP8_BLOCK, FP8_MAX, lambda steps: decode_fp8(encode_fp8(steps))),
    "int8": lambda x: _by_group(x, INT8_GROUP, 127.0, jnp.round),
    # Slightly coarser, so that four products with INT8 weights fit the 16 bits in which AVX2 adds them.
    "int8_bounded": lambda x: _by_group(x, INT8_GROUP, 126.0, jnp.round, _largest_sum),
}


def activation_bits(format: str | Simulated) -> float:
    """A built-in format's scales are left out, since activations are never stored."""
    return format.bits_of(None) if isinstance(format, Simulated) else {"f32": 32, "bf16": 16}.get(format, 8)


def round_activations(x: Array, format: str | Simulated) -> Array:
    """Float32 [..., M, K], rounded."""
    if isinstance(format, Simulated):
        return straight_through(functools.partial(_simulated, format), x)
    return straight_through(ROUNDINGS[validate.choice("activations", format, ROUNDINGS)], x)


def _simulated(format: Simulated, x: Array) -> Array:
    """Padding is zeros, and stays so even if the format divides by them."""
    rounded = format.rounded(x.reshape(-1, x.shape[-1])).reshape(x.shape)
    return jnp.where((x == 0).all(-1, keepdims=True), 0, rounded)
