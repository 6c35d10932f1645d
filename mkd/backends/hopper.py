"""The Hopper backend: `pallas_kernels` behind the signatures of `mkd.backends.xla`.

Unquantised dense matrices go to cuBLAS through XLA, and the light elementwise operations stay in XLA.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends import xla
from mkd.backends.backend import Backend, Declined
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, Rows, WeightFormat
from mkd.formats.codes import pack_nibbles, unpack_int4
from mkd.formats.kv import BF16_KV, FP8_KV
from mkd.formats.weights import BF16, F32, FP8_BLOCK, Float, Fp8, Int4

_LAYOUT = "hopper"


def require(devices: Sequence[Any], *, interpret: bool) -> None:
    kind = devices[0].device_kind
    if not interpret:
        if getattr(devices[0], "compute_capability", None) != "9.0":
            raise OptionError(f"the Pallas kernels need a Hopper GPU, and the device is {kind}")
    elif devices[0].platform != "cpu":
        raise OptionError(f"the interpret backend runs on CPUs, and the device is {kind}")
    elif len(devices) > 1:
        raise OptionError("the interpret backend runs on one device, as JAX's interpreter does")


def fastest_activations(format: WeightFormat, phase: str, platform: str) -> str:
    if format == F32:
        return "f32"
    # Decode is bound by memory, so FP8 tensor cores would cost it accuracy and buy nothing.
    return "fp8" if isinstance(format, Fp8) and phase == "prefill" else "bf16"


def arrange(matrix: Matrix) -> Matrix:
    if matrix.layout == _LAYOUT:
        return matrix
    matrix, format = matrix.plain(), matrix.weight_format
    if isinstance(format, Float):
        return matrix
    if isinstance(format, Fp8):
        matrix = matrix.replace(codes=lax.bitcast_convert_type(matrix.codes, jnp.float8_e4m3fn))
    elif isinstance(format, Int4):
        if matrix.scales is None or matrix.scales.dtype != jnp.bfloat16:
            raise Declined(
                "the Pallas INT4 kernel needs bfloat16 scales, unlike this checkpoint's; use backend='xla'"
            )
        codes = unpack_int4(matrix.codes).astype(jnp.int4)
        matrix = matrix.replace(codes=codes, scales=kernels.arrange_scales(matrix.scales))
    else:
        raise Declined(f"it has no {format} kernels")
    return matrix.replace(layout=_LAYOUT, undo_layout=_undo_arrange)


def _undo_arrange(matrix: Matrix) -> Matrix:
    if isinstance(matrix.weight_format, Fp8):
        return matrix.replace(codes=lax.bitcast_convert_type(matrix.codes, jnp.uint8))
    assert matrix.scales is not None
    codes = pack_nibbles(matrix.codes.astype(jnp.int8) + 8)
    return matrix.replace(codes=codes, scales=matrix.scales.swapaxes(-1, -2))


def page_layout(name: str, format: KvFormat) -> tuple[Any, bool]:
    # Each page is the left operand of a wgmma, which sums over its last axis.
    return jnp.float8_e4m3fn if format == FP8_KV else format.arrays["codes"].dtype, name == "values"


def matmul(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    if matrix.weight_format == F32:
        return xla.matmul(x, matrix)
    if matrix.weight_format == BF16:
        return _bf16_matmul(x, matrix)
    kernel: Any = kernels.fp8_matmul if _on_fp8_cores(matrix) else kernels.matmul
    return _multiply(kernel, x, matrix, interpret=interpret)


def experts(
    x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, shares: Array, *, interpret: bool
) -> Array:
    def multiply(rows: Array, stack: Matrix) -> Array:
        kernel: Any = kernels.grouped_fp8_matmul if _on_fp8_cores(stack) else kernels.grouped_matmul
        return _multiply(kernel, rows, stack, chosen.ravel(), interpret=interpret)

    rows = jnp.repeat(x, chosen.shape[1], axis=0)
    outputs = multiply(jax.nn.silu(multiply(rows, gate)) * multiply(rows, up), down)
    return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(1)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float, *, interpret: bool) -> Array:
    options: dict = {"scale": scale * keys.scale, "interpret": interpret}
    decode: Any
    prefill: Any
    if isinstance(values, int):
        decode, prefill = kernels.latent_attention, kernels.latent_prefill_attention
        cached, value_scale, options["value_width"] = [_codes(keys)], keys.scale, values
    else:
        decode, prefill = kernels.paged_attention, kernels.prefill_attention
        cached, value_scale = [_codes(keys), _codes(values)], values.scale
    if q.shape[1] > 1:
        return _launch(prefill, q, *cached, rows.pages, rows.starts, rows.counts, **options) * value_scale
    lengths = jnp.where(rows.counts > 0, rows.starts + 1, 0)
    return _launch(decode, q[:, 0], *cached, rows.pages, lengths, **options)[:, None] * value_scale


def attend_selected(
    q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float, *, interpret: bool
) -> Array:
    options = {"scale": scale * latents.scale, "value_width": value_width, "interpret": interpret}
    return latents.scale * _launch(kernels.selected_attention, q, _codes(latents), slots, counts, **options)


def _launch(kernel: Callable[..., Array], *operands: Any, **options: Any) -> Array:
    try:
        return kernel(*operands, **options)
    except ValueError as error:  # how the kernels refuse a shape or a dtype
        raise Declined(str(error)) from None


def _multiply(kernel: Callable[..., Array], x: Array, matrix: Matrix, *more: Array, interpret: bool) -> Array:
    matrix = arrange(matrix)
    block_rows = matrix.block[0] if isinstance(matrix.weight_format, Fp8) else FP8_BLOCK
    return _launch(kernel, x, matrix.codes, matrix.scales, *more, block_rows=block_rows, interpret=interpret)


def _codes(pages: Pages) -> Array:
    if pages.format.stored_as not in (BF16_KV, FP8_KV):
        raise Declined(f"it has no {pages.format} kernels")
    return pages.data


def _on_fp8_cores(matrix: Matrix) -> bool:
    if matrix.activations == "fp8" and isinstance(matrix.weight_format, Fp8):
        return True
    if matrix.activations != "bf16":
        raise Declined(f"no kernel multiplies {matrix.format} weights by {matrix.activations} activations")
    return False


def _bf16_matmul(x: Array, matrix: Matrix) -> Array:
    """Float32 input is cut into three bfloat16 terms, which is exact and never widens the weights."""
    if matrix.activations not in ("bf16", "f32"):
        raise Declined(f"no kernel multiplies bf16 weights by {matrix.activations} activations")
    terms = []
    for _ in range(3 if matrix.activations == "f32" else 1):
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = x - terms[-1]
    stacked = jnp.stack(terms).astype(jnp.bfloat16)
    products = jnp.einsum("t...mk,...nk->t...mn", stacked, matrix.codes, preferred_element_type=jnp.float32)
    return products.sum(0)


def _backend(name: str, interpret: bool) -> Backend:
    return dataclasses.replace(
        xla.BACKEND,
        name=name,
        matmul=functools.partial(matmul, interpret=interpret),
        experts=functools.partial(experts, interpret=interpret),
        attend=functools.partial(attend, interpret=interpret),
        attend_selected=functools.partial(attend_selected, interpret=interpret),
        fastest_activations=fastest_activations,
        page_layout=page_layout,
        arrange=arrange,
        wide_format=BF16.name,
        require=functools.partial(require, interpret=interpret),
        needs_self_check=True,
    )


BACKENDS = {"pallas": _backend("pallas", interpret=False), "interpret": _backend("interpret", interpret=True)}
