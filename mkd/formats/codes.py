"""Numbers of 8 and 4 bits.

They are held as uint8 and converted with integer arithmetic: XLA:CPU copies a whole array to update a
`float8` one, and its own conversions are many times slower.
"""

import itertools

import jax.numpy as jnp
from jax import Array, lax

FP8_MAX = 448.0
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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


def encode_bf16(values: Array) -> Array:
    """The bits, as uint16. On AVX2, LLVM aborts on some transposes of narrow bfloat16 arrays."""
    bits = lax.bitcast_convert_type(lax.reduce_precision(values, 8, 7), jnp.uint32)
    return (bits >> 16).astype(jnp.uint16)


def decode_bf16(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes.astype(jnp.uint32) << 16, jnp.float32)


def unpack_int4(codes: Array) -> Array:
    """Packed [..., K / 2] as int8 [..., K], from -8 to 7."""
    return unpack_nibbles(codes).astype(jnp.int8) - 8


def pack_nibbles(nibbles: Array) -> Array:
    pairs = lax.bitcast_convert_type(
        nibbles.astype(jnp.uint8).reshape(*nibbles.shape[:-1], -1, 2), jnp.uint16
    )
    return (pairs | pairs >> 4).astype(jnp.uint8)


def unpack_nibbles(codes: Array) -> Array:
    # With `stack`, or with constant shifts, XLA would store the unpacked codes in a GPU's memory.
    shifts = 4 * lax.broadcasted_iota(codes.dtype, (*codes.shape, 2), codes.ndim)
    return (codes[..., None] >> shifts & 15).reshape(*codes.shape[:-1], -1)


def encode_e2m1(sizes: Array, is_negative: Array) -> Array:
    nibbles = jnp.where(is_negative, 8, 0)
    for code, (below, above) in enumerate(itertools.pairwise(E2M1)):  # ties go to the even code
        nibbles += sizes >= (below + above) / 2 if code % 2 else sizes > (below + above) / 2
    return nibbles


def decode_e8m0(codes: Array) -> Array:
    """2 to the power of `codes - 127`, and NaN for 255. The least is subnormal, so it is read as 0."""
    codes = codes.astype(jnp.int32)
    return jnp.where(codes == 0xFF, jnp.nan, lax.bitcast_convert_type(codes << 23, jnp.float32))


def decode_e2m1(nibbles: Array) -> Array:
    codes = nibbles.astype(jnp.int32)
    size = codes & 7
    bits = jnp.where(size < 2, size * (126 << 23), (size + (126 << 1)) << 22)  # code 1 is subnormal: 0.5
    return lax.bitcast_convert_type(bits | (codes & 8) << 28, jnp.float32)
