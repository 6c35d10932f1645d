"""What every kernel needs to launch: the interpreter switch, layouts, and JAX versions' differences."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# A Pallas reference. JAX exports no one type that covers both plain and sliced references.
Ref = Any

# JAX 0.12.2 moved this, and warns at the old place.
RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion

# Lane semantics take every layout from the source instead of inferring it, which keeps register use fixed.
LANE_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)

EXACT_PARAMS = LANE_PARAMS.replace(approx_math=False)

# Shared memory holds a wgmma operand in strips of 8 rows, so a tile can only start at a multiple of 8.
STRIP_ROWS = 8

# Multiprocessors on an H100 SXM or an H200. A grid with fewer blocks leaves bandwidth unused.
MULTIPROCESSORS = 132


class Unsupported(ValueError):
    """A kernel does not take an operand's shape or dtype. The caller may compute the result another way."""


def describe(array: jax.Array | None) -> str:
    """An operand's dtype and shape, for an error message."""
    return "None" if array is None else f"{array.dtype}{list(array.shape)}"


def whole_strips(rows: int) -> int:
    return pl.cdiv(rows, STRIP_ROWS) * STRIP_ROWS


def interpret_params(interpret: bool) -> Any:
    """Return `plgpu.kernel`'s `interpret` argument: the race-detecting interpreter, or None to compile."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


def wgmma_from_registers(accumulator: Ref, left: jax.Array, right: Ref, *, interpret: bool) -> None:
    """Issue `accumulator += left @ right`, with `left` in registers and `right` in shared memory."""
    if not interpret or jax.__version_info__ >= (0, 12):
        plgpu.wgmma(accumulator, left, right)
        return

    # The interpreter in JAX 0.11 takes the left operand only from shared memory.
    def through_shared_memory(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, staged, right)
        plgpu.wgmma_wait(0)

    pl.run_scoped(through_shared_memory, plgpu.SMEM(left.shape, left.dtype))


def store_uncoalesced(destination: Ref, value: jax.Array) -> None:
    """Store registers to global memory in whatever layout they have, which JAX 0.12 wants spelled out."""
    if value.shape == (1,):  # JAX 0.12 would refuse it as uncoalesced even so, but takes a scalar
        destination[0] = value.sum()
    elif hasattr(plgpu, "store"):
        plgpu.store(destination, value, optimized=False)
    else:
        destination[...] = value


def swizzle_transforms(dtype: Any, *widths: int) -> tuple[Any, Any]:
    """Return the shared-memory transforms with the widest swizzle that divides every one of `widths`.

    TMA fills whole swizzle tiles past an array's edge with zeros but cannot fetch part of one, so
    `widths` holds the width in elements of both the array and the block that is copied.
    """
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle_bytes = next(size for size in (128, 64, 32) if all(w * bits % (8 * size) == 0 for w in widths))
    tiling = plgpu.TilingTransform((STRIP_ROWS, 8 * swizzle_bytes // bits))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle_bytes)  # type: ignore[abstract]
