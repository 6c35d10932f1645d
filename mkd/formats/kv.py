"""The built-in KV formats."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mkd.base import validate
from mkd.formats import codes
from mkd.formats.blocks import nonzero
from mkd.formats.interface import Arrays, KvFormat, Stored

WIDEST_BLOCK = 128


@dataclass(frozen=True)
class FloatKv(KvFormat):
    """Plain floats, with no scale."""

    name: str
    dtype: Any

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(self.dtype)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": values.astype(self.dtype)}

    def decode(self, arrays: Arrays) -> Array:
        return arrays["codes"].astype(jnp.float32)


@dataclass(frozen=True)
class Fp8Kv(KvFormat):
    """e4m3 bits, with no scale for each token, so a pool holds exactly twice BF16's tokens."""

    name = "fp8"
    largest = codes.FP8_MAX
    takes_stored_scales = True

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": codes.encode_fp8(values)}

    def decode(self, arrays: Arrays) -> Array:
        return codes.decode_fp8(arrays["codes"])


def rotate(values: Array) -> Array:
    """The Hadamard rotation, which spreads a vector's few large values over its columns. It undoes itself.

    Columns are rotated in runs of the largest power of two that divides the width. Sums and differences,
    unlike a matmul, round alike at any batch size and in the native kernels.
    """
    shape, block = values.shape, math.gcd(values.shape[-1], WIDEST_BLOCK)
    for stage in range(block.bit_length() - 1):
        pairs = values.reshape(*shape[:-1], -1, 2, 1 << stage)
        first, second = pairs[..., 0, :], pairs[..., 1, :]
        values = jnp.stack([first + second, first - second], axis=-2).reshape(shape)
    return values * block**-0.5


class RotatedKv(KvFormat):
    """Whole numbers after a Hadamard rotation, with a bfloat16 scale for each 128 columns or fewer.

    That is one scale for a head of a token. A latent vector has several, which keeps its rotary part, often
    much the larger, from setting the steps of the rest.
    """

    def short_block(self, shape: tuple[int, ...]) -> tuple[str, int] | None:
        together = self.arrays["codes"].columns or 1
        return (f"{shape[-1]} columns", together) if shape[-1] % together else None

    def encode(self, values: Array) -> Arrays:
        rotated = rotate(values)
        spans = [
            rotated[..., first : first + WIDEST_BLOCK] for first in range(0, values.shape[-1], WIDEST_BLOCK)
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *map(self._encode_span, spans))

    @abc.abstractmethod
    def _encode_span(self, values: Array) -> Arrays: ...


def _by_column(by_span: Array, width: int) -> Array:
    return jnp.repeat(codes.decode_bf16(by_span), min(WIDEST_BLOCK, width), axis=-1)[..., :width]


@dataclass(frozen=True)
class Int8Kv(RotatedKv):
    """A code from -127 to 127, times the scale."""

    name = "int8"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.int8), "scales": Stored(jnp.uint16, WIDEST_BLOCK)}

    def _encode_span(self, values: Array) -> Arrays:
        scales = codes.encode_bf16(jnp.abs(values).max(-1, keepdims=True) * (1 / 127))
        steps = jnp.round(values / nonzero(codes.decode_bf16(scales)))
        return {"codes": jnp.clip(steps, -127, 127).astype(jnp.int8), "scales": scales}

    def decode(self, arrays: Arrays) -> Array:
        steps = arrays["codes"].astype(jnp.float32)
        return rotate(steps * _by_column(arrays["scales"], steps.shape[-1]))


@dataclass(frozen=True)
class Int4Kv(RotatedKv):
    """A code from 0 to 15, times the scale, plus an offset. The even column is in a byte's low bits."""

    name = "int4"

    @property
    def arrays(self) -> dict[str, Stored]:
        scale_and_offset = Stored(jnp.uint16, WIDEST_BLOCK, count=2)
        return {"codes": Stored(jnp.uint8, columns=2), "scales": scale_and_offset}

    def _encode_span(self, values: Array) -> Arrays:
        low, high = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
        scales = codes.encode_bf16(jnp.concatenate([(high - low) * (1 / 15), low], -1))
        scale, offset = jnp.split(codes.decode_bf16(scales), 2, axis=-1)
        steps = jnp.round((values - offset) / nonzero(scale))
        return {"codes": codes.pack_nibbles(jnp.clip(steps, 0, 15)), "scales": scales}

    def decode(self, arrays: Arrays) -> Array:
        steps = codes.unpack_nibbles(arrays["codes"]).astype(jnp.float32)
        scale, offset = (_by_column(arrays["scales"][..., at::2], steps.shape[-1]) for at in (0, 1))
        return rotate(steps * scale + offset)


INT8_KV, INT4_KV = Int8Kv(), Int4Kv()
F32_KV, BF16_KV, FP8_KV = FloatKv("f32", jnp.float32), FloatKv("bf16", jnp.bfloat16), Fp8Kv()
KV_FORMATS: dict[str, KvFormat] = {
    format.name: format for format in (F32_KV, BF16_KV, FP8_KV, INT8_KV, INT4_KV)
}


def kv_format(name: str) -> KvFormat:
    """The built-in format of this name."""
    return KV_FORMATS[validate.choice("a KV format", name, KV_FORMATS)]
