"""The Hopper backend: `pallas_kernels` behind the signatures of `mkd.backends.xla`.

Unquantised dense matrices go to cuBLAS through XLA, and the light elementwise operations stay in XLA.
What a kernel cannot take raises ValueError while tracing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends import xla
from mkd.errors import OptionError
from mkd.formats.kv import Pages, Rows
from mkd.formats.weights import FP8_BLOCK, STORAGE_DTYPES, Matrix, unpack_int4


@dataclass(frozen=True)
class Hopper:
    interpret: bool

    exp = staticmethod(xla.exp)
    row_sum = staticmethod(xla.row_sum)
    rms_norm = staticmethod(xla.rms_norm)
    rotate = staticmethod(xla.rotate)
    write = staticmethod(xla.write)

    @staticmethod
    def fastest_activations(format: str, phase: str, platform: str) -> str:
        # Decode is bound by memory, so FP8 tensor cores would cost it accuracy and buy nothing.
        return "f32" if format == "f32" else "fp8" if (format, phase) == ("fp8", "prefill") else "bf16"

    @staticmethod
    def arrange(matrix: Matrix) -> Matrix:
        if matrix.scales is None:
            return matrix
        if matrix.format == "fp8":
            return matrix.replace(
                codes=lax.bitcast_convert_type(matrix.codes, jnp.float8_e4m3fn), layout="hopper"
            )
        if matrix.scales.dtype != jnp.bfloat16:
            raise OptionError(
                "the Pallas INT4 kernel needs bfloat16 scales, unlike this checkpoint's; use backend='xla'"
            )
        codes = unpack_int4(matrix.codes).astype(jnp.int4)
        return matrix.replace(codes=codes, scales=kernels.arrange_scales(matrix.scales), layout="hopper")

    @staticmethod
    def page_layout(name: str, format: str) -> tuple[jnp.dtype, bool]:
        # Each page is the left operand of a wgmma, which sums over its last axis.
        return jnp.dtype(jnp.float8_e4m3fn if format == "fp8" else STORAGE_DTYPES[format]), name == "values"

    def matmul(self, x: Array, matrix: Matrix) -> Array:
        if matrix.format == "f32":
            return xla.matmul(x, matrix)
        if matrix.format == "bf16":
            return _bf16_matmul(x, matrix)
        kernel: Callable[..., Array] = kernels.fp8_matmul if _on_fp8_cores(matrix) else kernels.matmul
        return kernel(
            x, matrix.codes, matrix.scales, block_rows=_block_rows(matrix), interpret=self.interpret
        )

    def experts(
        self, x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, shares: Array
    ) -> Array:
        def multiply(rows: Array, stack: Matrix) -> Array:
            kernel: Callable[..., Array]
            kernel = kernels.grouped_fp8_matmul if _on_fp8_cores(stack) else kernels.grouped_matmul
            return kernel(
                rows,
                stack.codes,
                stack.scales,
                chosen.ravel(),
                block_rows=_block_rows(stack),
                interpret=self.interpret,
            )

        rows = jnp.repeat(x, chosen.shape[1], axis=0)
        outputs = multiply(jax.nn.silu(multiply(rows, gate)) * multiply(rows, up), down)
        return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(1)

    def attend(self, q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Array:
        options: dict = {"scale": scale * keys.scale, "interpret": self.interpret}
        decode: Any
        prefill: Any
        if isinstance(values, int):
            decode, prefill = kernels.latent_attention, kernels.latent_prefill_attention
            pools, value_scale, options["value_width"] = [keys.data], keys.scale, values
        else:
            decode, prefill = kernels.paged_attention, kernels.prefill_attention
            pools, value_scale = [keys.data, values.data], values.scale
        if q.shape[1] > 1:
            return prefill(q, *pools, rows.pages, rows.starts, rows.counts, **options) * value_scale
        lengths = jnp.where(rows.counts > 0, rows.starts + 1, 0)
        return decode(q[:, 0], *pools, rows.pages, lengths, **options)[:, None] * value_scale

    def attend_selected(
        self, q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float
    ) -> Array:
        return latents.scale * kernels.selected_attention(
            q,
            latents.data,
            slots,
            counts,
            scale=scale * latents.scale,
            value_width=value_width,
            interpret=self.interpret,
        )


def _on_fp8_cores(matrix: Matrix) -> bool:
    if matrix.activations not in ("bf16", "fp8" if matrix.format == "fp8" else "bf16"):
        raise ValueError(f"no kernel multiplies {matrix.format} weights by {matrix.activations} activations")
    return matrix.activations == "fp8"


def _block_rows(matrix: Matrix) -> int:
    return matrix.block[0] if matrix.format == "fp8" else FP8_BLOCK


def _bf16_matmul(x: Array, matrix: Matrix) -> Array:
    """Float32 input is cut into three bfloat16 terms, which is exact and never widens the weights."""
    if matrix.activations not in ("bf16", "f32"):
        raise ValueError(f"no kernel multiplies bf16 weights by {matrix.activations} activations")
    terms = []
    for _ in range(3 if matrix.activations == "f32" else 1):
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = x - terms[-1]
    stacked = jnp.stack(terms).astype(jnp.bfloat16)
    return jnp.einsum("t...mk,...nk->t...mn", stacked, matrix.codes, preferred_element_type=jnp.float32).sum(
        0
    )
