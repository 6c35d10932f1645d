"""The layouts that the matmul kernels take, and the checks on them.

Weights are [N out, K in], or [E, N, K] for a stack of experts, and their dtype names the format:

    int4           scales [.., K / group, N], one per row and group of 32, 64 or 128 columns
                   or those scales and int8 zero points of the same shape, as a pair: (q - zero) * scale
    uint8          [.., N, K / 2] from `arrange_codes`: INT4, with scales as above
                   or NVFP4, with a pair: e4m3 scales [.., K / 16, N] and a float32 gain [..] for each matrix
                   or MXFP4, with e8m0 scales as uint8 [.., K / 32, N]
    int8           scales [.., ceil(K / group), N], as for int4; the last group may be short
    float8_e4m3fn  float32 scales [.., ceil(N / block_rows), ceil(K / 128)]; the last blocks may be short
                   or with block_rows = 1, [.., ceil(K / 128), N], for the weight-only kernels alone
    bfloat16       no scales

Integer weights' scales are bfloat16, float16 or float32. The first are the cheapest to apply.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import Index, Unsupported, describe

FP8_BLOCK_COLUMNS = 128
INT4_GROUPS = (32, 64, 128)
NVFP4_GROUP = 16
MXFP4_GROUP = 32
_INTEGER_SCALES = (jnp.bfloat16, jnp.float16, jnp.float32)

Scales = jax.Array | tuple[jax.Array, jax.Array] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Checked weights of any format, [E, N, ..]. Inside a kernel the fields are references."""

    codes: Any
    scales: Any
    zeros: Any
    gain: Any  # [E]
    block_rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weights: jax.Array, scales: Scales, block_rows: int) -> "Stack":
        """One matrix becomes a stack of one."""
        scales, second = _as_pair(scales)
        zeros, gain = (None, second) if _is_nvfp4(scales) else (second, None)
        stack = cls(weights, scales, zeros, gain, block_rows)
        return stack if weights.ndim == 3 else jax.tree.map(lambda array: array[None], stack)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.codes)

    @property
    def bits(self) -> int:
        return bits_of(self.codes)

    @property
    def codes_in_element(self) -> int:
        return self.shape[-1] // self.codes.shape[-1]

    @property
    def is_nvfp4(self) -> bool:
        return self.gain is not None

    @property
    def is_e2m1(self) -> bool:
        return self.is_nvfp4 or _is_mxfp4(self.scales)

    @property
    def by_group(self) -> list[Any]:
        """The arrays with a value for each row and group of columns."""
        if self.codes.dtype == jnp.float8_e4m3fn and self.block_rows > 1:
            return []
        return [array for array in (self.scales, self.zeros) if array is not None]

    @property
    def group(self) -> int:
        """How many columns share a scale."""
        if self.is_nvfp4:
            return NVFP4_GROUP
        if self.codes.dtype == jnp.float8_e4m3fn:
            return FP8_BLOCK_COLUMNS
        return next(group for group in INT4_GROUPS if pl.cdiv(self.shape[-1], group) == self.scales.shape[1])

    def block_scale(self, expert: Index, row: Index, column: Index) -> jax.Array:
        """Of an FP8 weight. Past the edge the weights are zero, so any scale will do."""
        _, down, across = self.scales.shape
        return self.scales[
            expert,
            jnp.minimum(lax.div(row, self.block_rows), down - 1),
            jnp.minimum(lax.div(column, FP8_BLOCK_COLUMNS), across - 1),
        ]


def shape_of(weights: Any) -> tuple[int, ...]:
    """With K counted in weights, however they are packed."""
    *leading, columns = weights.shape
    return *leading, 2 * columns if weights.dtype == jnp.uint8 else columns


def bits_of(weights: Any) -> int:
    return 4 if weights.dtype == jnp.uint8 else jax.dtypes.itemsize_bits(weights.dtype)


def _as_pair(scales: Scales) -> tuple[Any, Any]:
    return scales if isinstance(scales, tuple) else (scales, None)


def _is_nvfp4(scales: jax.Array | None) -> bool:
    return scales is not None and scales.dtype == jnp.float8_e4m3fn


def _is_mxfp4(scales: jax.Array | None) -> bool:
    return scales is not None and scales.dtype == jnp.uint8


def interleave(columns: jax.Array) -> jax.Array:
    """In each 32 columns, put 8j + 2q + h at 8q + 4h + j: in word q, as the j-th nibble of its half h.

    One shift and one mask then give a lane two neighbouring columns, where the tensor cores want them.
    """
    return jnp.moveaxis(columns.reshape(*columns.shape[:-1], -1, 4, 8), -2, -1).reshape(columns.shape)


def deinterleave(columns: jax.Array) -> jax.Array:
    return jnp.moveaxis(columns.reshape(*columns.shape[:-1], -1, 8, 4), -2, -1).reshape(columns.shape)


def arrange_codes(weights: jax.Array) -> jax.Array:
    """Turn int4 or float4_e2m1fn weights, [.., N, K], into uint8 [.., N, K / 2]. Call it once, at load."""
    if weights.dtype not in (jnp.int4, jnp.float4_e2m1fn) or weights.ndim < 2 or weights.shape[-1] % 32:
        raise Unsupported(
            f"weights must be int4 or float4_e2m1fn [.., N, K], with K in 32s, got {describe(weights)}"
        )
    nibbles = interleave(lax.bitcast_convert_type(weights, jnp.uint4).astype(jnp.uint8))
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def arrange_scales(scales: jax.Array) -> jax.Array:
    """Turn a checkpoint's scales into the kernels' layout. Call it once, when the weights are loaded.

    Integer weights' 16-bit scales, their zero points (int8), and NVFP4's and MXFP4's scales go from
    [.., N, K / group] to [.., K / group, N]: TMA needs rows that are a multiple of 16 bytes long, and
    K / group can be odd.
    Float32 is taken for FP8's block scales, and returned as it is; swap the axes of any other yourself.
    """
    is_by_group = scales.dtype in (jnp.bfloat16, jnp.float16, jnp.int8, jnp.uint8, jnp.float8_e4m3fn)
    return jnp.swapaxes(scales, -1, -2) if is_by_group else scales


def check_operands(
    x: jax.Array, weights: jax.Array, scales: Scales, experts: jax.Array | None, block_rows: int
) -> None:
    """Raise Unsupported unless the kernels can multiply these. `experts` is None for a dense matmul."""
    if x.ndim != 2 or x.shape[0] == 0 or x.dtype not in (jnp.float32, jnp.bfloat16):
        raise Unsupported(f"x must be float32 or bfloat16 [M, K] with M > 0, got {describe(x)}")
    rank, layout = (2, "[N, K]") if experts is None else (3, "[E, N, K]")
    if weights.ndim != rank or weights.size == 0 or shape_of(weights)[-1] != x.shape[1]:
        raise Unsupported(f"weights must be {layout} with x's K = {x.shape[1]}, got {describe(weights)}")
    if experts is not None and (experts.shape != x.shape[:1] or experts.dtype != jnp.int32):
        raise Unsupported(f"experts must be int32[{x.shape[0]}], an id per row of x, got {describe(experts)}")
    n, k = shape_of(weights)[-2:]
    if n % 32 or k % 64:
        raise Unsupported(f"N must be a multiple of 32 and K of 64, got N = {n} and K = {k}")
    _check_scales(weights, scales, block_rows)


def _check_scales(weights: jax.Array, given: Scales, block_rows: int) -> None:
    *stack, n, k = shape_of(weights)
    scales, second = _as_pair(given)
    if _is_nvfp4(scales):
        _check_nvfp4(weights, scales, second)
        return
    if _is_mxfp4(scales):
        _check_mxfp4(weights, scales, second)
        return
    if second is not None and (bits_of(weights), second.dtype, second.shape) != (4, jnp.int8, scales.shape):
        raise Unsupported(
            f"zero points go with int4 weights, and must be int8{list(scales.shape)} as the scales are;"
            f" got {describe(second)} for {describe(weights)}"
        )
    if weights.dtype in (jnp.int4, jnp.uint8, jnp.int8):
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
        raise Unsupported(
            f"weights must be int4, int8, float8_e4m3fn, bfloat16 or arranged uint8, got {weights.dtype}"
        )
    elif scales is not None:
        raise Unsupported(f"bfloat16 weights take scales=None, got {describe(scales)}")


def _check_nvfp4(weights: jax.Array, scales: jax.Array, gain: jax.Array | None) -> None:
    *stack, n, k = shape_of(weights)
    shape = *stack, k // NVFP4_GROUP, n
    is_gain_right = gain is not None and (gain.dtype, list(gain.shape)) == (jnp.float32, stack)
    if weights.dtype != jnp.uint8 or scales.shape != shape or not is_gain_right:
        raise Unsupported(
            f"NVFP4 needs weights from arrange_codes, scales {list(shape)} from arrange_scales and a gain"
            f" float32{stack}, got {describe(weights)}, {describe(scales)} and {describe(gain)}"
        )


def _check_mxfp4(weights: jax.Array, scales: jax.Array, second: jax.Array | None) -> None:
    *stack, n, k = shape_of(weights)
    shape = *stack, k // MXFP4_GROUP, n
    if weights.dtype != jnp.uint8 or scales.shape != shape or second is not None:
        raise Unsupported(
            f"MXFP4 needs weights from arrange_codes and only scales {list(shape)} from arrange_scales,"
            f" got {describe(weights)}, {describe(scales)} and {describe(second)}"
        )
