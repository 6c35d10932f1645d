"""Codes of 8 and 4 bits as 16-bit floats, exactly, in registers and on every card."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import cards, inline

WGMMA = plgpu.Layout.WGMMA


def widen_fp8(codes: jax.Array, dtype: Any) -> jax.Array:
    """An e4m3 tile in wgmma's layout as float16 or float32."""
    if cards.current().has_fp8:
        return codes.astype(dtype)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(codes.shape, jnp.float16, WGMMA)
    )
    def widen(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        word = ir.IntegerType.get_signless(32)
        pairs = (inline.scalar(pair).astype(word, is_signed=False) for pair in inline.bits_of(array).flat)
        return inline.from_pairs([fp8_pair(pair, 0, 1) for pair in pairs], codes.shape, jnp.float16)

    return widen(codes).astype(dtype)


def fp8_pair(word: Any, first: int, second: int) -> ir.Value:
    """Inside `inline_mgpu`: two of a word's e4m3 bytes as a pair of float16."""
    if cards.current().has_fp8:
        text = f"""
            .reg .b32 picked; .reg .b16 low, high;
            prmt.b32 picked, $1, 0, {0x3200 + first + 16 * second};
            mov.b32 {{low, high}}, picked;
            cvt.rn.f16x2.e4m3x2 $0, low;"""
    else:
        # The bits are those of a float16 256 times smaller. Only NaN's are all ones, so only there does
        # adding 1 carry into the exponent's top bit, which makes the float16 a NaN too.
        text = f"""
            .reg .b32 bits, carried, factor;
            prmt.b32 bits, $1, 0, {0x8080 + 0x11 * first + 0x1100 * second};
            shl.b32 bits, bits, 7;
            and.b32 bits, bits, 0xBF80BF80;
            add.u32 carried, bits, 0x00800080;
            lop3.b32 bits, carried, 0x40004000, bits, 0xEA;
            mov.b32 factor, 0x5C005C00;
            mul.rn.f16x2 $0, bits, factor;"""
    return inline.ptx(f"{{{text} }}", word, results=1)[0]
