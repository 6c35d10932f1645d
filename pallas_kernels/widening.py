"""Codes of 8 and 4 bits as 16-bit floats, exactly, in registers and on every card."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import cards, inline
from pallas_kernels.integer_pages import bits_of
from pallas_kernels.launch import Ref
from pallas_kernels.matmul_operands import deinterleave

WGMMA = plgpu.Layout.WGMMA

# Nibbles come out multiplied by this. Bfloat16 has no factor large enough to make them whole in one step.
NIBBLE_UNIT = 2.0**-6

CODE_UNIT = 2.0**-9  # the same for a cache's codes, which may become float16
MIDDLE_NIBBLE = 8  # is taken from a cache's 4-bit codes, so that their products do not all share a sign

_AND_XOR = 0x6A  # the table with which lop3 gives (a & b) ^ c


def widen_fp8(codes: jax.Array, dtype: Any, layout: Any = WGMMA) -> jax.Array:
    """e4m3 as float16 or float32. `layout` is that of `codes`, and has one or two to a register."""
    if cards.current().has_fp8:
        return codes.astype(dtype)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=inline.array_type(codes.shape, jnp.float16, layout))
    def widen(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = [_fp8_pair_from_bits(bits, 0, 1) for bits in inline.words_of(array)]
        return inline.from_words(pairs, codes.shape, jnp.float16, array.layout)

    return widen(codes).astype(dtype)


def widen_e8m0(codes: jax.Array) -> jax.Array:
    """Uint8 as float32. The least power is read as 0."""
    powers = lax.bitcast_convert_type(codes.astype(jnp.int32) << 23, jnp.float32)
    return powers * 0 + powers  # the code for NaN came out infinite


def widen_bytes(tile: Ref) -> jax.Array:
    """From shared memory to wgmma's layout: int8 as bfloat16, and e4m3 as float32."""
    # Load 32 bits per lane, then shuffle while the values are still narrow.
    codes = plgpu.layout_cast(plgpu.load(tile, layout=plgpu.Layout.WGMMA_UPCAST_2X), WGMMA)
    if codes.dtype != jnp.int8:
        return widen_fp8(codes, jnp.float32)
    if cards.current().capability >= (9, 0):
        return codes.astype(jnp.bfloat16)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=inline.array_type(codes.shape, jnp.bfloat16))
    def widen(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # 128 plus the low seven bits, less 128, or less 256 if the sign bit is set.
        text = f"""{{
            .reg .b32 spread, low, bias, one;
            prmt.b32 spread, $1, 0, 0x4140;
            lop3.b32 low, spread, 0x007F007F, 0x43004300, {_AND_XOR};
            lop3.b32 bias, spread, 0x00800080, 0xC300C300, {_AND_XOR};
            mov.b32 one, {_twice(1)};
            fma.rn.bf16x2 $0, low, one, bias; }}"""
        pairs = [inline.ptx(text, word, results=1)[0] for word in inline.words_of(array)]
        return inline.from_words(pairs, codes.shape, jnp.bfloat16)

    return widen(codes)


def widen_nibbles(tile: Ref, is_e2m1: bool) -> jax.Array:
    """64 rows of interleaved nibbles in shared memory, as bfloat16 `NIBBLE_UNIT`s in wgmma's layout."""
    is_packed = tile.dtype == jnp.uint8
    shape = tile.shape[0], tile.shape[1] * (2 if is_packed else 1)
    if cards.current().is_interpreted:
        codes = tile[...]
        if is_packed:
            codes = _nibbles(codes).astype(jnp.uint4)
        values = lax.bitcast_convert_type(codes, jnp.float4_e2m1fn if is_e2m1 else jnp.int4)
        return deinterleave(values.astype(jnp.bfloat16) * NIBBLE_UNIT)

    layout = plgpu.Layout.MMA_LHS(tile.dtype)  # the four lanes of a row have four words in turn
    text_of = (
        _e2m1_pair if is_e2m1 else functools.partial(_integer_pair, 4, True, 0, jnp.bfloat16, NIBBLE_UNIT)
    )

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=inline.array_type(shape, jnp.bfloat16))
    def widen(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = [
            inline.ptx(text_of(nibble), word, results=1)[0]
            for strips in itertools.batched(inline.words_of(array), 2)
            for nibble in range(4)
            for word in strips
        ]
        return inline.from_words(pairs, shape, jnp.bfloat16)

    return widen(plgpu.load(tile, layout=layout))


def code_pair(word: ir.Value, bits: int, index: int, dtype: Any, middle: int = MIDDLE_NIBBLE) -> ir.Value:
    """Inside `inline_mgpu`: a cache's code at `index` in each half of a word, as a pair of `CODE_UNIT`s.

    `middle` is taken from a 4-bit code.
    """
    is_signed = bits == 8
    text = _integer_pair(bits, is_signed, 0 if is_signed else middle, dtype, CODE_UNIT, index)
    return inline.ptx(text, word, results=1)[0]


def dequantize_codes(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """64 tokens of a cache as bfloat16 in wgmma's layout, rounded once, in `latent_tiles.key_order`.

    `codes` are in the layout `MMA_LHS`. A token's int32 has its scale in the low half, and its offset above.
    """
    bits = bits_of(codes.dtype)
    shape = len(codes), codes.shape[1] * 8 // bits
    if cards.current().is_interpreted:
        scale, offset = (half[:, None] for half in halves_of(scales))
        return ((_nibbles(codes) if bits == 4 else codes) * scale + offset).astype(jnp.bfloat16)

    text = f"""{{
        .reg .b32 scale, offset, factor;
        prmt.b32 scale, $2, 0, 0x1010;
        prmt.b32 offset, $2, 0, 0x3232;
        mov.b32 factor, {_twice(1 / CODE_UNIT)};
        mul.rn.bf16x2 scale, scale, factor;
        fma.rn.bf16x2 $0, $1, scale, offset; }}"""
    layouts = plgpu.Layout.MMA_LHS(codes.dtype), WGMMA.reduce(1)

    @plgpu.inline_mgpu(arg_types=layouts, return_type=inline.array_type(shape, jnp.bfloat16))
    def dequantize(_: Any, array: mgpu.FragmentedArray, by_row: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = [
            inline.ptx(text, code_pair(word, bits, index, jnp.bfloat16, middle=0), of_row, results=1)[0]
            for strips in itertools.batched(inline.words_of(array), 2)
            for index in range(16 // bits)
            for word, of_row in zip(strips, inline.words_of(by_row), strict=True)
        ]
        return inline.from_words(pairs, shape, jnp.bfloat16)

    return dequantize(codes, scales)


def halves_of(words: jax.Array) -> list[jax.Array]:
    """The low and the high bfloat16 in each int32, as float32."""
    return [lax.bitcast_convert_type(bits, jnp.float32) for bits in (words << 16, words & -(2**16))]


def widen_codes(codes: jax.Array, dtype: Any) -> jax.Array:
    """For the interpreter: the values that `code_pair` gives, in the columns' own order."""
    if codes.dtype == jnp.uint8:
        codes = _nibbles(codes).astype(jnp.int8) - MIDDLE_NIBBLE
    return codes.astype(dtype) * CODE_UNIT


def _nibbles(packed: jax.Array) -> jax.Array:
    return jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def _integer_pair(bits: int, is_signed: bool, middle: int, dtype: Any, unit: float, index: int) -> str:
    """A 16-bit float whose high byte is 0 counts its least steps in its low byte, so nibbles share a shift.

    With its top bit flipped, a signed code is its value plus half the range. `middle` is taken from each.
    """
    shift, place = divmod(bits * index, 8)
    top_bit = 1 << bits - 1 if is_signed else 0
    mask, flipped = (0x10001 * each << place for each in (2**bits - 1, top_bit))
    step = float(jnp.finfo(dtype).smallest_normal) * float(jnp.finfo(dtype).eps)
    return f"""{{
        .reg .b32 bits, factor, bias;
        shr.u32 bits, $1, {8 * shift};
        lop3.b32 bits, bits, {mask}, {flipped}, {_AND_XOR};
        mov.b32 factor, {_twice(unit / step / 2**place, dtype)};
        mov.b32 bias, {_twice(-(top_bit + middle) * unit, dtype)};
        fma.rn.{"bf16x2" if dtype == jnp.bfloat16 else "f16x2"} $0, bits, factor, bias; }}"""


def _twice(value: float, dtype: Any = jnp.bfloat16) -> str:
    """As a pair of 16-bit floats."""
    return hex(int(np.array(value, dtype).view(np.uint16)) * 0x10001)


def _e2m1_pair(nibble: int) -> str:
    """Across the border of bfloat16's exponent and mantissa, the bits read 2^126 times too small."""
    shift = 6 - 4 * nibble
    return f"""{{
        .reg .b32 sign, bits, factor, zero;
        shl.b32 sign, $1, {12 - 4 * nibble};
        and.b32 sign, sign, 0x80008000;
        {"shl" if shift > 0 else "shr"}.b32 bits, $1, {abs(shift)};
        lop3.b32 bits, bits, 0x01C001C0, sign, {_AND_XOR};
        mov.b32 factor, {_twice(2.0**126 * NIBBLE_UNIT)};
        mov.b32 zero, 0;
        fma.rn.bf16x2 $0, bits, factor, zero; }}"""


def fp8_pairs(word: ir.Value, order: tuple[int, ...] = (0, 1, 2, 3)) -> list[ir.Value]:
    """Inside `inline_mgpu`: a word's four e4m3 bytes, in this order, as two pairs of float16."""
    if not cards.current().has_fp8:
        return [_fp8_pair_from_bits(word, *pair) for pair in itertools.batched(order, 2)]
    text = f"""{{
        .reg .b32 picked; .reg .b16 low, high;
        prmt.b32 picked, $2, 0, {sum(byte << 4 * place for place, byte in enumerate(order))};
        mov.b32 {{low, high}}, picked;
        cvt.rn.f16x2.e4m3x2 $0, low;
        cvt.rn.f16x2.e4m3x2 $1, high; }}"""
    return inline.ptx(text, word, results=2)


def _fp8_pair_from_bits(word: ir.Value, first: int, second: int) -> ir.Value:
    """The bits are those of a float16 256 times smaller.

    Only a NaN's are all ones, so only there does adding 1 carry into the exponent's top bit, which makes the
    float16 a NaN too.
    """
    text = f"""{{
        .reg .b32 bits, carried, factor;
        prmt.b32 bits, $1, 0, {0x8080 + 0x11 * first + 0x1100 * second};
        shl.b32 bits, bits, 7;
        and.b32 bits, bits, 0xBF80BF80;
        add.u32 carried, bits, 0x00800080;
        lop3.b32 bits, carried, 0x40004000, bits, {_AND_XOR};
        mov.b32 factor, 0x5C005C00;
        mul.rn.f16x2 $0, bits, factor; }}"""
    return inline.ptx(text, word, results=1)[0]
