"""What every kernel needs to launch: the interpreter switch and the differences between JAX versions."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# A Pallas reference. JAX exports no one type that covers both plain and sliced references.
Ref = Any

# Multiprocessors on an H100 SXM or an H200. A grid with fewer blocks leaves bandwidth unused.
MULTIPROCESSORS = 132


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
    if hasattr(plgpu, "store"):
        plgpu.store(destination, value, optimized=False)
    else:
        destination[...] = value
