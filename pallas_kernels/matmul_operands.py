"""The layouts that the matmul kernels take, and the checks on them.

Weights are [N out, K in], or [E, N, K] for a stack of experts, and their dtype names the format:

    int4           scales [.., K / group, N], one per row and group of 32, 64 or 128 columns
                   or those scales and int8 zero points of the same shape, as a pair: (q - zero) * scale
    int8           scales [.., ceil(K / group), N], likewise; the last group may be short
    float8_e4m3fn  float32 scales [.., ceil(N / block_rows), ceil(K / 128)]; the last blocks may be short
                   or with block_rows = 1, [.., ceil(K / 128), N], for the weight-only kernels alone
    bfloat16       no scales

Integer weights' scales are bfloat16, float16 or float32. The first are the cheapest to apply.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Unsupported, describe

FP8_BLOCK_COLUMNS = 128
INT4_GROUPS = (32, 64, 128)
_INTEGER_SCALES = (jnp.bfloat16, jnp.float16, jnp.float32)

Scales = jax.Array | tuple[jax.Array, jax.Array] | None


def arrange_scales(scales: jax.Array) -> jax.Array:
    """Turn a checkpoint's scales into the kernels' layout. Call it once, when the weights are loaded.

    Integer weights' 16-bit scales and zero points (int8) go from [.., N, K / group] to
    [.., K / group, N]: TMA needs rows that are a multiple of 16 bytes long, and K / group can be odd.
    Float32 is taken for FP8's block scales, and returned as it is; swap the axes of any other yourself.
    """
    return jnp.swapaxes(scales, -1, -2) if scales.dtype in (jnp.bfloat16, jnp.float16, jnp.int8) else scales


def group_size(columns: int, groups: int) -> int | None:
    """How many columns share an integer matrix's scale, or None if no size that the kernels take fits."""
    return next((group for group in INT4_GROUPS if pl.cdiv(columns, group) == groups), None)


def check_operands(
    x: jax.Array, weights: jax.Array, scales: Scales, experts: jax.Array | None, block_rows: int
) -> None:
    """Raise Unsupported unless the kernels can multiply these. `experts` is None for a dense matmul."""
    if x.ndim != 2 or x.shape[0] == 0 or x.dtype not in (jnp.float32, jnp.bfloat16):
        raise Unsupported(f"x must be float32 or bfloat16 [M, K] with M > 0, got {describe(x)}")
    rank, layout = (2, "[N, K]") if experts is None else (3, "[E, N, K]")
    if weights.ndim != rank or weights.size == 0 or weights.shape[-1] != x.shape[1]:
        raise Unsupported(f"weights must be {layout} with x's K = {x.shape[1]}, got {describe(weights)}")
    if experts is not None and (experts.shape != x.shape[:1] or experts.dtype != jnp.int32):
        raise Unsupported(f"experts must be int32[{x.shape[0]}], an id per row of x, got {describe(experts)}")
    n, k = weights.shape[-2:]
    if n % 32 or k % 64:
        raise Unsupported(f"N must be a multiple of 32 and K of 64, got N = {n} and K = {k}")
    _check_scales(weights, scales, block_rows)


def _check_scales(weights: jax.Array, scales: Scales, block_rows: int) -> None:
    *stack, n, k = weights.shape
    if isinstance(scales, tuple):
        scales, zeros = scales
        if weights.dtype != jnp.int4 or zeros.dtype != jnp.int8 or zeros.shape != scales.shape:
            raise Unsupported(
                f"zero points go with int4 weights, and must be int8{list(scales.shape)} as the scales are;"
                f" got {describe(zeros)} for {describe(weights)}"
            )
    if weights.dtype in (jnp.int4, jnp.int8):
        groups = [group for group in INT4_GROUPS if k % group == 0 or weights.dtype == jnp.int8]
        shapes = [(*stack, pl.cdiv(k, group), n) for group in groups]
        if scales is None or scales.dtype not in _INTEGER_SCALES or scales.shape not in shapes:
            raise Unsupported(
                f"weights {describe(weights)} need float scales [.., K / group, N] from arrange_scales,"
                f" for a group in {INT4_GROUPS} that for int4 divides K, got {describe(scales)}"
            )
    elif weights.dtype == jnp.float8_e4m3fn:
        if block_rows not in (1, 64, 128):
            raise Unsupported(f"block_rows must be 1, 64 or 128, got {block_rows}")
        across = pl.cdiv(k, FP8_BLOCK_COLUMNS)
        shape = (*stack, across, n) if block_rows == 1 else (*stack, pl.cdiv(n, block_rows), across)
        if scales is None or scales.dtype != jnp.float32 or scales.shape != shape:
            raise Unsupported(
                f"weights {describe(weights)} in blocks of {block_rows} x {FP8_BLOCK_COLUMNS} need scales"
                f" float32{list(shape)}, got {describe(scales)}"
            )
    elif weights.dtype != jnp.bfloat16:
        raise Unsupported(f"weights must be int4, int8, float8_e4m3fn or bfloat16, got {weights.dtype}")
    elif scales is not None:
        raise Unsupported(f"bfloat16 weights take scales=None, got {describe(scales)}")
