"""Storage formats, and the one matrix type that holds them all.

FP8 and INT4 are held as uint8 and converted with integer arithmetic: XLA:CPU copies a whole array to
update a `float8` one, and its own conversions are many times slower.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

FP8_MAX = 448.0
FP8_BLOCK = 128
INT8_GROUP = 32
NVFP4_GROUP = 16
NIBBLE_FORMATS = ("int4", "nvfp4")
STORAGE_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "fp8": jnp.uint8}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_DTYPES = {"fp8": jnp.float32, "int4": jnp.bfloat16, "nvfp4": jnp.uint8}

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
    nvfp4   e2m1 bits, packed likewise                          e4m3 bits per 1 x 16, times `gain`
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
    gain: Array | None = None  # float32 [..., 1, 1]: NVFP4's one scale for each whole matrix

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.codes.shape
        is_packed = self.format in NIBBLE_FORMATS and self.codes.dtype == jnp.uint8
        return (*leading, columns * 2 if is_packed else columns)


def block_of(format: str, group: int) -> tuple[int, int]:
    return {"fp8": (FP8_BLOCK, FP8_BLOCK), "int4": (1, group), "nvfp4": (1, NVFP4_GROUP)}.get(format, (1, 1))


def blank_matrix(shape: tuple[int, ...], format: str, block: tuple[int, int]) -> Matrix:
    """Zeros in the plain layout, for use under `jax.eval_shape`."""
    *leading, columns = shape
    if format in ("f32", "bf16"):
        return Matrix(jnp.zeros(shape, STORAGE_DTYPES[format]), format=format)
    codes = jnp.zeros((*leading, columns // 2) if format in NIBBLE_FORMATS else shape, jnp.uint8)
    blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-columns // block[1]))
    gain = jnp.zeros((*shape[:-2], 1, 1), jnp.float32) if format == "nvfp4" else None
    return Matrix(codes, jnp.zeros(blocks, _SCALE_DTYPES[format]), format, block, gain=gain)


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
    """Round [..., N, K] to the nearest values that `format` can hold. A 4-bit group must divide K."""
    if format in ("f32", "bf16"):
        return Matrix(values.astype(STORAGE_DTYPES[format]), format=format)
    block = block_of(format, group)
    blocks = _blocks(values, block).astype(jnp.float32)
    if format == "fp8":
        scales = _nonzero(jnp.abs(blocks).max(-1).max(-2) / FP8_MAX)
        codes = encode_fp8(blocks / scales[..., :, None, :, None])
        return Matrix(_unblock(codes, values.shape), scales, format, block)
    if format == "nvfp4":
        return _quantize_nvfp4(blocks.reshape(*values.shape[:-1], -1, NVFP4_GROUP))
    groups = blocks.reshape(*values.shape[:-1], -1, group)
    scales = int4_scales(groups)
    return pack_int4(int4_steps(groups, scales.astype(jnp.float32)[..., None]).reshape(values.shape), scales)


def int4_scales(groups: Array, shrink: float | Array = 1.0) -> Array:
    """For [..., group]. The scale's sign puts each group's extreme on -8, so all sixteen codes are used."""
    low, high = groups.min(-1), groups.max(-1)
    return _nonzero((jnp.where(-low > high, low, high) * (shrink / -8)).astype(jnp.bfloat16))


def int4_steps(values: Array, scales: Array) -> Array:
    return jnp.clip(jnp.round(values / scales), -8, 7)


def pack_int4(steps: Array, scales: Array) -> Matrix:
    """From whole numbers [..., N, K] between -8 and 7, and scales [..., N, K / group]."""
    block = (1, steps.shape[-1] // scales.shape[-1])
    return Matrix(_pack(steps + 8), scales.astype(jnp.bfloat16), "int4", block)


def unpack_int4(codes: Array) -> Array:
    """Packed [..., K / 2] as int8 [..., K], from -8 to 7."""
    return _unpack(codes).astype(jnp.int8) - 8


def _pack(nibbles: Array) -> Array:
    pairs = lax.bitcast_convert_type(
        nibbles.astype(jnp.uint8).reshape(*nibbles.shape[:-1], -1, 2), jnp.uint16
    )
    return (pairs | pairs >> 4).astype(jnp.uint8)


def _unpack(codes: Array) -> Array:
    return jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


def _quantize_nvfp4(groups: Array) -> Matrix:
    peaks = jnp.abs(groups).max(-1)
    gain = _nonzero(peaks.max((-2, -1), keepdims=True) / (_E2M1[-1] * FP8_MAX))
    scales = encode_fp8(peaks / _E2M1[-1] / gain)
    sizes = jnp.abs(groups) / _nonzero(decode_fp8(scales) * gain)[..., None]
    nibbles = jnp.where(groups < 0, 8, 0)
    for code, (below, above) in enumerate(itertools.pairwise(_E2M1)):  # ties go to the even code
        nibbles += sizes >= (below + above) / 2 if code % 2 else sizes > (below + above) / 2
    return Matrix(
        _pack(nibbles.reshape(*groups.shape[:-2], -1)), scales, "nvfp4", (1, NVFP4_GROUP), gain=gain
    )


def _decode_e2m1(nibbles: Array) -> Array:
    code = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(code < 4, code / 2, jnp.where(code < 7, code - 2, 6))
    return jnp.where(nibbles > 7, -size, size)


@jax.jit
def dequantize(matrix: Matrix) -> Array:
    """The float32 values of a matrix in the plain layout."""
    if matrix.layout != "plain":
        raise ValueError(f"cannot read a matrix in the {matrix.layout} layout; load it with backend='xla'")
    if matrix.scales is None:
        return matrix.codes.astype(jnp.float32)
    if matrix.gain is not None:
        values, scales = _decode_e2m1(_unpack(matrix.codes)), decode_fp8(matrix.scales) * matrix.gain
    else:
        values = decode_fp8(matrix.codes) if matrix.format == "fp8" else unpack_int4(matrix.codes)
        scales = matrix.scales.astype(jnp.float32)
    return _unblock(_blocks(values, matrix.block) * scales[..., :, None, :, None], matrix.shape)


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
