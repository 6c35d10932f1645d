"""Where each lane needs an address of its own: tallies, running sums, and stores to computed places.

Pallas has none of them, so each is PTX, with a stand-in for the interpreter. All values are int32.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels import cards, inline
from pallas_kernels.copies import ROWS
from pallas_kernels.inline import SCALAR, Scalar
from pallas_kernels.launch import Ref

# A tile in which each thread has the 16 values after those of the thread before it.
TILE = 32, 64
IN_ORDER = plgpu.Layout.TILED(
    plgpu.Tiling((TILE, (8, 16), (4,))), warp_dims=(-5,), lane_dims=(-3, -4), vector_dim=-1
)

_LANES = 32
_WARPS = 4
_WORD_BYTES = 4
WARP_TOTALS = plgpu.SMEM((_WARPS,), jnp.int32)


def tally(counts: Ref, bins: jax.Array, is_counted: jax.Array) -> None:
    """Add 1 to a vector in shared memory at each of `bins`: a tile `IN_ORDER`, or a vector in `ROWS`."""
    if cards.current().is_interpreted:
        counts[...] = counts[...].at[jnp.where(is_counted, bins, counts.shape[0])].add(1, mode="drop")
        return
    layout = IN_ORDER if bins.shape == TILE else ROWS

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def add(_: Any, memory: ir.Value, bins: mgpu.FragmentedArray, flags: mgpu.FragmentedArray) -> None:
        start = _shared_address(memory)
        for index, flag in zip(_own_values(bins), _own_values(flags), strict=True):
            if layout is ROWS:  # four lanes hold each value
                flag = ((inline.thread() & 3) == 0).select(flag, 0)
            _run_if(flag, "red.shared.add.u32 [$1], 1;", start + index * _WORD_BYTES)

    add(counts, bins, is_counted.astype(jnp.int32))


def finish_tallies() -> None:
    """Before the counts are read."""
    if not cards.current().is_interpreted:
        inline.synchronise()


def scatter(destination: Ref, places: jax.Array, values: jax.Array, is_stored: jax.Array) -> None:
    """Store values in a vector in global memory, at places that all differ. The tiles are `IN_ORDER`."""
    if cards.current().is_interpreted:
        places = jnp.where(is_stored, places, destination.shape[0])
        destination[...] = destination[...].at[places].set(values, mode="drop")
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), IN_ORDER, IN_ORDER, IN_ORDER))
    def store(_: Any, memory: ir.Value, *tiles: mgpu.FragmentedArray) -> None:
        long = ir.IntegerType.get_signless(64)
        pointer = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(memory))
        start = inline.scalar(llvm.ptrtoint(long, pointer))
        for place, value, flag in zip(*map(_own_values, tiles), strict=True):
            address = start + place.astype(long, is_signed=True) * _WORD_BYTES
            _run_if(flag, "st.global.b32 [$1], $2;", address, value)

    store(destination, places, values, is_stored.astype(jnp.int32))


def sums_before(tile: jax.Array, warp_totals: Ref) -> tuple[jax.Array, jax.Array]:
    """For each value of a tile `IN_ORDER`, the sum of all before it. And the whole tile's sum."""
    if cards.current().is_interpreted:
        return jnp.cumsum(tile).reshape(TILE) - tile, tile.sum()
    types = plgpu.ShapeDtypeStruct(TILE, tile.dtype, IN_ORDER), plgpu.ShapeDtypeStruct((), tile.dtype, SCALAR)

    @plgpu.inline_mgpu(arg_types=(IN_ORDER, plgpu.RefType()), return_type=types)
    def add_up(_: Any, array: mgpu.FragmentedArray, memory: ir.Value) -> tuple[mgpu.FragmentedArray, Scalar]:
        *in_thread, thread_total = itertools.accumulate(_own_values(array))
        in_warp = _sum_up_to_lane(thread_total)
        before_warp, total = _sum_over_warps(in_warp, _shared_address(memory))
        before_thread = before_warp + in_warp - thread_total
        return _with_values(array, [before_thread, *(before_thread + one for one in in_thread)]), total

    return add_up(tile, warp_totals)


def _sum_up_to_lane(value: Scalar) -> Scalar:
    for step in range(_LANES.bit_length() - 1):
        text = f"""{{
            .reg .pred exists; .reg .b32 earlier;
            shfl.sync.up.b32 earlier|exists, $1, {2**step}, 0, -1;
            selp.b32 $0, earlier, 0, exists; }}"""
        value += inline.scalar(inline.ptx(text, value, results=1, touches_memory=True)[0])
    return value


def _sum_over_warps(value: Scalar, scratch: Scalar) -> tuple[Scalar, Scalar]:
    """Of each warp's last lane: the sum over the warps before this one, and over all."""
    warp = inline.thread() >> _LANES.bit_length() - 1
    is_last = (inline.thread() & _LANES - 1) == _LANES - 1
    flag = is_last.astype(ir.IntegerType.get_signless(32), is_signed=True)
    _run_if(flag, "st.shared.b32 [$1], $2;", scratch + warp * _WORD_BYTES, value)
    mgpu.warpgroup_barrier()
    loaded = inline.ptx("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", scratch, results=4, touches_memory=True)
    mgpu.warpgroup_barrier()  # before the scratch is used again
    *running, total = itertools.accumulate(map(inline.scalar, loaded))
    before = total * 0
    for last_warp, through_it in enumerate(running):
        before = (warp > last_warp).select(through_it, before)
    return before, total


def _run_if(flag: Scalar, text: str, *operands: Scalar) -> None:
    """In `text`, the operands are `$1` and on."""
    guarded = f"{{ .reg .pred runs; setp.ne.b32 runs, $0, 0; @runs {text} }}"
    inline.ptx(guarded, flag, *operands, touches_memory=True)


def _shared_address(memory: ir.Value) -> Scalar:
    return inline.scalar(llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memory)))


def _own_values(array: mgpu.FragmentedArray) -> list[Scalar]:
    return [
        inline.scalar(vector.extract(register, [], [index]))
        for register in array.registers.flat
        for index in range(register.type.shape[0])
    ]


def _with_values(like: mgpu.FragmentedArray, values: list[Scalar]) -> mgpu.FragmentedArray:
    words = [value.registers.item() for value in values]
    length = len(words) // like.registers.size
    registers = np.empty_like(like.registers)
    for index, register in enumerate(like.registers.flat):
        registers.flat[index] = vector.from_elements(register.type, words[index * length :][:length])
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=True)
