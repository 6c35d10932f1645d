"""Products in plain JAX, written so that an accelerator stores no float32 copy of its narrow operand.

XLA fuses decoding into a sum, but seldom into a matrix product, whose operands it writes out first. So a GPU
multiplies a few rows by summing, and more rows with 16-bit operands. A CPU always multiplies in float32.
"""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.backend import get_default_device

from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix
from mkd.formats.weights import F32

_FEW_ROWS = 4  # with more, XLA stops fusing some formats into the sum

# While tracing, only a card's name is known. A wrong guess from it costs speed alone.
_BEFORE_AMPERE = re.compile(r"Tesla|Quadro|TITAN|GTX|GeForce RTX 20|NVIDIA T\d")


class Processor(NamedTuple):
    """What decides how a product is written."""

    is_cpu: bool
    is_gpu: bool
    narrow_dtype: Any  # the narrowest float that its matrix products take as it is


def processor_of(array: Array) -> Processor:
    """By the array's mesh, or else the one in use, or else the default device."""
    meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    device = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    kind = (device or get_default_device()).device_kind
    if kind == "cpu":
        return Processor(is_cpu=True, is_gpu=False, narrow_dtype=jnp.float32)
    narrow_dtype = jnp.float16 if _BEFORE_AMPERE.search(kind) else jnp.bfloat16
    return Processor(is_cpu=False, is_gpu=not kind.startswith("TPU"), narrow_dtype=narrow_dtype)


def fuses(matrix: Matrix) -> bool:
    """Whether XLA is known to decode it inside a sum. Any other matrix might be written out or transposed."""
    return isinstance(matrix.format, str) and matrix.layout == "plain" and matrix.order is None


def by_summing(x: Array, weights: Array) -> Array:
    """[..., M, K] by [..., N, K]. It is one reduction for all the rows, so the weights are read once."""
    terms = [row[..., None, :] * weights for row in jnp.unstack(x, axis=-2)]
    zeros = [jnp.float32(0)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (weights.ndim - 1,))
    return jnp.stack(sums, axis=-2)


class Parts(NamedTuple):
    """Float32 rows as 16-bit parts, which add up to 22 bits of them or more."""

    values: Array  # [..., parts, columns]
    scales: Array | float  # [..., 1], of the sum

    @classmethod
    def of(cls, x: Array, dtype: Any, peak: float | None = None) -> "Parts":
        """A `peak` that no value passes saves finding each row's."""
        rest, scales = _in_float16_range(x, peak) if dtype == jnp.float16 else (x, 1.0)
        stored_bits, parts = jnp.finfo(dtype).nmant, []
        for _ in range(ceil_div(22, stored_bits + 1)):
            parts.append(lax.reduce_precision(rest, 8, stored_bits))  # XLA would drop a cast there and back
            rest -= parts[-1]
        return cls(jnp.stack(parts, axis=-2).astype(dtype), scales)

    def einsum(self, subscripts: str, other: Array) -> Array:
        """The parts are the last axis but one of both the first operand and the product."""
        by_part = jnp.einsum(subscripts, self.values, other, preferred_element_type=jnp.float32)
        return by_part.sum(-2) * self.scales


def product(x: Array, matrix: Matrix) -> Array:
    """[..., M, K], already rounded, by [..., N, K]."""
    processor, weights = processor_of(matrix.codes), matrix.dequantize()
    # Only bfloat16 activations may take the faster, rounder path that accelerators default to.
    may_round = matrix.activations == "bf16"
    precision = lax.Precision.DEFAULT if may_round else lax.Precision.HIGHEST
    if processor.is_cpu or matrix.weight_format == F32:
        return _dot(x, weights, precision)
    needs_no_copy = may_round and matrix.format == "bf16" and processor.narrow_dtype == jnp.bfloat16
    if processor.is_gpu and x.shape[-2] <= _FEW_ROWS and fuses(matrix) and not needs_no_copy:
        return by_summing(x, weights)
    return _narrow_dot(x, weights, processor.narrow_dtype) if may_round else _dot(x, weights, precision)


def _dot(x: Array, weights: Array, precision: lax.Precision = lax.Precision.DEFAULT) -> Array:
    return jnp.einsum(
        "...mk,...nk->...mn", x, weights, precision=precision, preferred_element_type=jnp.float32
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _narrow_dot(x: Array, weights: Array, dtype: Any) -> Array:
    if dtype == jnp.bfloat16:
        return _dot(x.astype(dtype), weights.astype(dtype))
    (x, x_scales), (weights, weight_scales) = _in_float16_range(x), _in_float16_range(weights)
    return _dot(x.astype(dtype), weights.astype(dtype)) * x_scales * weight_scales.swapaxes(-1, -2)


@_narrow_dot.defjvp
def _with_wide_gradients(dtype: Any, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """Small gradients would vanish in float16."""
    return _narrow_dot(*primals, dtype), jax.jvp(_dot, primals, tangents)[1]


def _in_float16_range(rows: Array, peak: float | None = None) -> tuple[Array, Array]:
    """Each row divided by a power of two that brings it to the top of float16's range, and those powers."""
    peaks = jnp.float32(peak) if peak else jnp.maximum(jnp.abs(rows).max(-1, keepdims=True), 2.0**-100)
    exponents = (lax.bitcast_convert_type(peaks, jnp.int32) >> 23) - 127 - 14
    return rows * _two_to_the(-exponents), _two_to_the(exponents)


def _two_to_the(exponents: Array) -> Array:
    return lax.bitcast_convert_type((exponents + 127) << 23, jnp.float32)
