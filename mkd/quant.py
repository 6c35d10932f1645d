"""Storage formats, and the one matrix type that holds them all.

FP8 and INT4 are held as uint8 and converted with integer arithmetic: XLA:CPU copies a whole array to
update a `float8` one, and its own conversions are many times slower.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

FP8_MAX = 448.0
FP8_BLOCK = 128
INT8_GROUP = 32
STORAGE_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "fp8": jnp.uint8, "int4": jnp.uint8}

Encoding = tuple[str, tuple[int, int]]  # a format and its scale block


class Matrix(struct.PyTreeNode):
    """A matrix [N out, K in], or a stack of them, as `codes` times one scale per `block`.

    ======  ==================================================  ===================================
    format  codes                                               scales
    ======  ==================================================  ===================================
    f32     float32 [..., N, K]                                 None
    bf16    bfloat16 [..., N, K]                                None
    fp8     e4m3 bits, uint8 [..., N, K]                        float32, usually per 128 x 128
    int4    q + 8, even column low, uint8 [..., N, K / 2]       bfloat16 or float32, per 1 x group
    ======  ==================================================  ===================================

    Blocks start at index 0 and the last may be short. The table holds while `layout` is "plain"; a
    backend may permute the same bytes for its kernels, and then names the layout.
    """

    codes: Array
    scales: Array | None = None
    format: str = struct.field(pytree_node=False, default="f32")
    block: tuple[int, int] = struct.field(pytree_node=False, default=(1, 1))
    layout: str = struct.field(pytree_node=False, default="plain")
    backend: str = struct.field(pytree_node=False, default="xla")  # which one multiplies by it
    activations: str = struct.field(pytree_node=False, default="f32")  # what its input is rounded to

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.codes.shape
        is_packed = self.format == "int4" and self.codes.dtype == jnp.uint8
        return (*leading, columns * 2 if is_packed else columns)


def block_of(format: str, group: int) -> tuple[int, int]:
    return {"fp8": (FP8_BLOCK, FP8_BLOCK), "int4": (1, group)}.get(format, (1, 1))


def blank_matrix(shape: tuple[int, ...], format: str, block: tuple[int, int]) -> Matrix:
    """Zeros in the plain layout, for use under `jax.eval_shape`."""
    *leading, columns = shape
    codes = jnp.zeros((*leading, columns // 2) if format == "int4" else shape, STORAGE_DTYPES[format])
    if format in ("f32", "bf16"):
        return Matrix(codes, format=format)
    blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-columns // block[1]))
    return Matrix(codes, jnp.zeros(blocks, jnp.float32 if format == "fp8" else jnp.bfloat16), format, block)


def encode_fp8(values: Array) -> Array:
    """The e4m3 bits nearest to float32 `values`. Overflow saturates; NaN stays NaN."""
    magnitude = jnp.minimum(jnp.abs(values), FP8_MAX)
    bits = lax.bitcast_convert_type(magnitude, jnp.int32)
    ties_to_even = 0x7FFFF + ((bits >> 20) & 1)
    normal = ((bits + ties_to_even) >> 20) - ((127 - 7) << 3)
    subnormal = jnp.round(magnitude * 2**9).astype(jnp.int32)
    code = jnp.where(jnp.isnan(values), 0x7F, jnp.where(magnitude < 2**-6, subnormal, normal))
    return (code | jnp.where(jnp.signbit(values), 0x80, 0)).astype(jnp.uint8)


def decode_fp8(codes: Array) -> Array:
    codes = codes.astype(jnp.int32)
    magnitude = codes & 0x7F
    normal = lax.bitcast_convert_type((magnitude + ((127 - 7) << 3)) << 20, jnp.float32)
    value = jnp.where(magnitude < 8, magnitude.astype(jnp.float32) * 2**-9, normal)
    return jnp.where(magnitude == 0x7F, jnp.nan, jnp.where(codes > 0x7F, -value, value))


def _blocks(values: Array, block: tuple[int, int]) -> Array:
    """[..., N, K] as [..., row block, row, column block, column], padded with zeros."""
    *leading, rows, columns = values.shape
    padded = jnp.pad(values, [(0, 0)] * len(leading) + [(0, -rows % block[0]), (0, -columns % block[1])])
    return padded.reshape(*leading, -(-rows // block[0]), block[0], -(-columns // block[1]), block[1])


def _unblock(blocks: Array, shape: tuple[int, ...]) -> Array:
    whole = blocks.reshape(*shape[:-2], blocks.shape[-4] * blocks.shape[-3], -1)
    return whole[..., : shape[-2], : shape[-1]]


def _nonzero(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)


@functools.partial(jax.jit, static_argnames=("format", "group"))
def quantize(values: Array, format: str, group: int = 32) -> Matrix:
    """Round [..., N, K] to the nearest values that `format` can hold. For INT4, `group` must divide K."""
    if format in ("f32", "bf16"):
        return Matrix(values.astype(STORAGE_DTYPES[format]), format=format)
    block = block_of(format, group)
    blocks = _blocks(values, block).astype(jnp.float32)
    if format == "fp8":
        scales = _nonzero(jnp.abs(blocks).max(-1).max(-2) / FP8_MAX)
        codes = encode_fp8(blocks / scales[..., :, None, :, None])
        return Matrix(_unblock(codes, values.shape), scales, format, block)
    # The scale's sign puts each group's extreme on -8, so that all sixteen codes are used.
    low, high = blocks.min((-3, -1)), blocks.max((-3, -1))
    scales = _nonzero((jnp.where(-low > high, low, high) / -8).astype(jnp.bfloat16))
    steps = jnp.round(blocks / scales.astype(jnp.float32)[..., :, None, :, None])
    nibbles = (jnp.clip(steps, -8, 7) + 8).astype(jnp.uint8).reshape(*values.shape[:-1], -1, 2)
    pairs = lax.bitcast_convert_type(nibbles, jnp.uint16)
    return Matrix((pairs | pairs >> 4).astype(jnp.uint8), scales, format, block)


def unpack_int4(codes: Array) -> Array:
    """Packed [..., K / 2] as int8 [..., K], from -8 to 7."""
    nibbles = jnp.stack([codes & 15, codes >> 4], axis=-1)
    return nibbles.reshape(*codes.shape[:-1], -1).astype(jnp.int8) - 8


@jax.jit
def dequantize(matrix: Matrix) -> Array:
    """The float32 values of a matrix in the plain layout."""
    if matrix.layout != "plain":
        raise ValueError(f"cannot read a matrix in the {matrix.layout} layout; load it with backend='xla'")
    if matrix.scales is None:
        return matrix.codes.astype(jnp.float32)
    values = decode_fp8(matrix.codes) if matrix.format == "fp8" else unpack_int4(matrix.codes)
    scales = matrix.scales.astype(jnp.float32)[..., :, None, :, None]
    return _unblock(_blocks(values, matrix.block) * scales, matrix.shape)


def round_activations(x: Array, format: str) -> Array:
    """Float32 [M, K] rounded to `format`. Scales never span rows, so rows stay independent."""
    if format == "f32":
        return x
    if format == "bf16":
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    width, limit = (FP8_BLOCK, FP8_MAX) if format == "fp8" else (INT8_GROUP, 127.0)
    blocks = _blocks(x, (1, width))
    scales = _nonzero(jnp.abs(blocks).max(-1, keepdims=True) / limit)
    steps = decode_fp8(encode_fp8(blocks / scales)) if format == "fp8" else jnp.round(blocks / scales)
    return _unblock(steps * scales, x.shape)
