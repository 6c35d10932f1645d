"""Matrices and experts on the Pallas kernels. Large unquantised products go to XLA's matmuls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.activation import SILU, Activation
from mkd.backends import xla
from mkd.backends.backend import Declined
from mkd.backends.pallas.declining import launch
from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix, WeightFormat
from mkd.formats.codes import pack_nibbles, unpack_nibbles
from mkd.formats.gradients import refusing_gradients
from mkd.formats.weights import (
    BF16,
    F32,
    FP8_BLOCK,
    INT4_GROUPS,
    E2m1,
    Float,
    FourBit,
    Fp8,
    Integer,
    Mxfp4,
    Nvfp4,
)
from pallas_kernels import cards, matmul_few_rows
from pallas_kernels.experts_decode import MOST_TOKENS, decode_experts
from pallas_kernels.matmul_fp8_tiling import choose_fp8_tiling
from pallas_kernels.matmul_operands import deinterleave, interleave
from pallas_kernels.matmul_weight_only import choose_tiling
from pallas_kernels.weight_tiles import add_splits

_LAYOUT = "pallas"
_SIGNS = 0x88  # of both nibbles
_SMALL_MATMUL = 2**23  # products: a few microseconds' work without tensor cores, which XLA fuses


def fastest_activations(format: WeightFormat, phase: str, platform: str) -> str:
    if format == F32:
        return "f32"
    # Decode is bound by memory, so FP8 tensor cores would cost it accuracy and buy nothing.
    suits_fp8 = isinstance(format, Fp8) and not _scales_each_row(format) and phase == "prefill"
    return "fp8" if suits_fp8 and cards.current().multiplies_fp8 else "bf16"


def _scales_each_row(format: WeightFormat) -> bool:
    """Such scales stream in beside the codes, in the weight-only kernels alone."""
    return isinstance(format, Integer | E2m1) or (isinstance(format, Fp8) and format.rows == 1)


def arrange(matrix: Matrix) -> Matrix:
    if matrix.layout == _LAYOUT:
        return matrix
    matrix, format = matrix.plain(), matrix.weight_format
    if isinstance(format, Float):
        return matrix
    if isinstance(format, Fp8):
        matrix = matrix.replace(codes=lax.bitcast_convert_type(matrix.codes, jnp.float8_e4m3fn))
    elif isinstance(format, Integer):
        if format.group not in INT4_GROUPS:
            raise Declined(f"it has no kernel for groups of {format.group}")
        # The kernels' nibbles are signed, so codes and zero points alike are 8 lower.
        codes = _permuted(matrix.codes ^ _SIGNS, interleave) if isinstance(format, FourBit) else matrix.codes
        zeros = jax.tree.map(lambda zeros: kernels.arrange_scales(zeros.astype(jnp.int8) - 8), matrix.extras)
        matrix = matrix.replace(codes=codes, extras=zeros)
    elif isinstance(format, Nvfp4):
        scales = lax.bitcast_convert_type(matrix.arrays["scales"], jnp.float8_e4m3fn)
        matrix = matrix.replace(codes=_permuted(matrix.codes, interleave), scales=scales)
    elif isinstance(format, Mxfp4):
        matrix = matrix.replace(codes=_permuted(matrix.codes, interleave))
    else:
        raise Declined(f"it has no {format} kernels")
    return _with_scales_turned(matrix).replace(layout=_LAYOUT, undo_layout=_undo_arrange)


def _permuted(nibbles: Array, permute: Callable[[Array], Array]) -> Array:
    if nibbles.shape[-1] % 16:
        raise Declined(f"K must be a multiple of 64, got {2 * nibbles.shape[-1]}")
    return pack_nibbles(permute(unpack_nibbles(nibbles)))


def _with_scales_turned(matrix: Matrix) -> Matrix:
    assert matrix.scales is not None
    is_turned = _scales_each_row(matrix.weight_format)
    return matrix.replace(scales=matrix.scales.swapaxes(-1, -2)) if is_turned else matrix


def _undo_arrange(matrix: Matrix) -> Matrix:
    matrix = _with_scales_turned(matrix)
    if isinstance(matrix.weight_format, Fp8):
        codes = refusing_gradients(matrix.codes, "FP8 codes have no gradient; see mkd.formats.quantize")
        return matrix.replace(codes=lax.bitcast_convert_type(codes, jnp.uint8))
    if isinstance(matrix.weight_format, Nvfp4):
        scales = refusing_gradients(
            matrix.arrays["scales"], "FP8 scales have no gradient; see mkd.formats.quantize"
        )
        matrix = matrix.replace(scales=lax.bitcast_convert_type(scales, jnp.uint8))
    if isinstance(matrix.weight_format, E2m1):
        return matrix.replace(codes=_permuted(matrix.codes, deinterleave))
    is_four_bit = isinstance(matrix.weight_format, FourBit)
    codes = _permuted(matrix.codes, deinterleave) ^ _SIGNS if is_four_bit else matrix.codes
    zeros = jax.tree.map(lambda zeros: (zeros + 8).astype(jnp.uint8).swapaxes(-1, -2), matrix.extras)
    return matrix.replace(codes=codes, extras=zeros)


def scales_of(matrix: Matrix) -> Any:
    """An arranged matrix's, as the kernels take them."""
    if isinstance(matrix.weight_format, Nvfp4):
        gain = 1 / matrix.arrays["divisor"] if matrix.gain is None else matrix.gain
        return matrix.scales, gain[..., 0, 0]
    return (matrix.scales, matrix.extras["zeros"]) if matrix.extras else matrix.scales


def matmul(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    return add_splits(matmul_in_parts(x, matrix, interpret=interpret))


def matmul_in_parts(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    if matrix.weight_format == F32:
        return xla.matmul(x, matrix)[None]
    if matrix.weight_format == BF16:
        return _bf16_matmul_in_parts(x, matrix, interpret)
    kernel: Any = kernels.fp8_matmul if _on_fp8_cores(matrix) else kernels.matmul
    return _multiply(kernel, x, matrix, interpret=interpret)[None]


def experts(
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation = SILU,
    *,
    interpret: bool,
) -> Array:
    return _experts(x, (gate, up), down, chosen, gate_weights, down.shape[0], activation, interpret)


def joined_experts(
    x: Array,
    gate_up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    count: int,
    activation: Activation = SILU,
    *,
    interpret: bool,
) -> Array:
    return _experts(x, (gate_up,), down, chosen, gate_weights, count, activation, interpret)


def _experts(
    x: Array,
    gate_and_up: Sequence[Matrix],
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    count: int,
    activation: Activation,
    interpret: bool,
) -> Array:
    *first, second = matrices = [arrange(matrix) for matrix in (*gate_and_up, down)]
    block_rows = _block_rows(first[0]), _block_rows(second)
    if len(x) > MOST_TOKENS or any(map(_on_fp8_cores, matrices)) or _block_rows(first[-1]) != block_rows[0]:
        local_rows = ceil_div(chosen.size * down.shape[0], count)
        return _sorted_experts(x, first, second, chosen, gate_weights, local_rows, activation, interpret)
    *gate_up, down_stack = ((matrix.codes, scales_of(matrix)) for matrix in matrices)
    options = {"block_rows": block_rows, "all_experts": count, "interpret": interpret}
    return launch(
        decode_experts, x, gate_up, down_stack, chosen, gate_weights, activation=activation, **options
    )


def _sorted_experts(
    x: Array,
    gate_and_up: Sequence[Matrix],
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    local_rows: int,
    activation: Activation,
    interpret: bool,
) -> Array:
    """Tiles are chosen for `local_rows`, the pairs of token and expert that this device can expect."""

    def multiply(rows: Array, stack: Matrix) -> Array:
        is_fp8 = _on_fp8_cores(stack)
        kernel: Any = kernels.grouped_fp8_matmul if is_fp8 else kernels.grouped_matmul
        tiling = (choose_fp8_tiling if is_fp8 else choose_tiling)(local_rows, stack.codes)
        return _multiply(
            functools.partial(kernel, tiling=tiling), rows, stack, chosen.ravel(), interpret=interpret
        )

    rows = jnp.repeat(x, chosen.shape[1], axis=0)
    products = [multiply(rows, stack) for stack in gate_and_up]
    gate, up = products if len(products) == 2 else jnp.split(products[0], 2, axis=1)
    outputs = multiply(activation(gate, up), down)
    return (outputs.reshape(*chosen.shape, -1) * gate_weights[..., None]).sum(1)


def _multiply(kernel: Callable[..., Array], x: Array, matrix: Matrix, *more: Array, interpret: bool) -> Array:
    matrix = arrange(matrix)
    return launch(
        kernel, x, matrix.codes, scales_of(matrix), *more, block_rows=_block_rows(matrix), interpret=interpret
    )


def _block_rows(matrix: Matrix) -> int:
    return matrix.block[0] if isinstance(matrix.weight_format, Fp8) else FP8_BLOCK


def _on_fp8_cores(matrix: Matrix) -> bool:
    if matrix.activations == "fp8" and isinstance(matrix.weight_format, Fp8):
        return True
    if matrix.activations != "bf16":
        raise Declined(f"no kernel multiplies {matrix.format} weights by {matrix.activations} activations")
    return False


def _bf16_matmul_in_parts(x: Array, matrix: Matrix, interpret: bool) -> Array:
    """Float32 input is cut into three bfloat16 terms, which is exact and never widens the weights."""
    if matrix.activations not in ("bf16", "f32"):
        raise Declined(f"no kernel multiplies bf16 weights by {matrix.activations} activations")
    weights, exact = matrix.codes, matrix.activations == "f32"
    if exact and x.size * matrix.shape[-2] <= _SMALL_MATMUL:
        return (x[..., None, :] * weights[..., None, :, :].astype(jnp.float32)).sum(-1)[None]
    by_row, stack = (x[:, None], weights[None]) if x.ndim == 2 else (x.swapaxes(0, 1), weights)
    if matmul_few_rows.suits(by_row, stack, exact):
        parts = matmul_few_rows.few_rows_matmul(by_row, stack, exact=exact, interpret=interpret)
        return parts[:, :, 0] if x.ndim == 2 else parts.swapaxes(1, 2)
    terms = []
    for _ in range(3 if exact else 1):
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = x - terms[-1]
    stacked = jnp.stack(terms).astype(jnp.bfloat16)
    return jnp.einsum("t...mk,...nk->t...mn", stacked, weights, preferred_element_type=jnp.float32)
