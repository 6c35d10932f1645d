"""What every kernel needs to launch: the interpreter switch, layouts, and JAX versions' differences."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards

# A Pallas reference. JAX exports no one type that covers both plain and sliced references.
Ref = Any

Index = jax.Array | int

# JAX 0.12.2 moved this, and warns at the old place.
RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion

# Lane semantics take every layout from the source instead of inferring it, which keeps register use fixed.
LANE_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)

EXACT_PARAMS = LANE_PARAMS.replace(approx_math=False)

# Shared memory holds a wgmma operand in strips of 8 rows, so a tile can only start at a multiple of 8.
STRIP_ROWS = 8


class Unsupported(ValueError):
    """A kernel does not take an operand's shape or dtype. The caller may compute the result another way."""


def describe(array: jax.Array | None) -> str:
    """An operand's dtype and shape, for an error message."""
    return "None" if array is None else f"{array.dtype}{list(array.shape)}"


def whole_strips(rows: int) -> int:
    return pl.cdiv(rows, STRIP_ROWS) * STRIP_ROWS


def entry_point(*static: str) -> Callable[[Callable[..., Any]], Any]:
    """Jit a function with these static arguments, whose card is the interpreter if `interpret=True`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def on_its_card(*operands: Any, **options: Any) -> Any:
            with cards.interpreting() if options.get("interpret") else contextlib.nullcontext():
                if (capability := cards.current().capability) < cards.OLDEST:
                    raise Unsupported(f"the kernels need an Ampere GPU or a later one, not {capability}")
                return function(*operands, **options)

        return jax.jit(on_its_card, static_argnames=(*static, "interpret"))

    return decorate


def kernel(body: Callable[..., None], *, compiler_params: Any = LANE_PARAMS, **options: Any) -> Any:
    """`plgpu.kernel`, compiled or in the race-detecting interpreter."""
    interpret = plgpu.InterpretGPUParams(detect_races=True) if cards.current().is_interpreted else None
    return plgpu.kernel(body, compiler_params=compiler_params, interpret=interpret, **options)


def fence_shared() -> None:
    """Show this warpgroup's use of shared memory to wgmma and TMA. The other cards' code needs no fence."""
    if cards.current().is_hopper:
        plgpu.commit_smem()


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
