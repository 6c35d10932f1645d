"""What Pallas cannot say: single PTX instructions, each lane's own addresses, and registers read another way.

The interpreter runs none of this. What takes no Pallas arrays or references is for use inside `inline_mgpu`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import state
from jax._src.pallas.mosaic_gpu.lowering import register_lowering_rule
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import cards
from pallas_kernels.launch import STRIP_ROWS, Ref, swizzle_transforms

# A 32-bit integer with Python's operators. Unlike a Pallas scalar, it may differ from lane to lane.
Scalar = mgpu.FragmentedArray

SCALAR = plgpu.Layout.WG_SPLAT(())
CHUNK_BYTES = 16  # what a lane copies at once, and what a swizzle keeps together


def ptx(text: str, *operands: Any, results: int = 0, touches_memory: bool = False) -> list[ir.Value]:
    """Run `text`, in which `$0` and on are its 32-bit results and then its operands."""
    word = ir.IntegerType.get_signless(32)
    values = [one.registers.item() if isinstance(one, Scalar) else one for one in operands]
    constraints = ["=r"] * results + [{16: "h", 32: "r", 64: "l"}[mgpu.bitwidth(v.type)] for v in values]
    if touches_memory:
        constraints.append("~{memory}")
    result_type = {0: ir.Type.parse("!llvm.void"), 1: word}.get(results)
    result = llvm.inline_asm(
        result_type or llvm.StructType.get_literal([word] * results),
        values,
        text,
        ",".join(constraints),
        has_side_effects=touches_memory,
    )
    return [result] if results == 1 else [llvm.extractvalue(word, result, [i]) for i in range(results)]


def scalar(value: ir.Value) -> Scalar:
    return Scalar.splat(value, (), is_signed=True)


def thread() -> Scalar:
    """From 0 to 127, within its warpgroup."""
    return scalar(mgpu.thread_idx()) & 127


def words_of(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """Each register's bits, in the low end of a word."""
    bits = mgpu.bitwidth(array.registers.flat[0].type)
    words = [mgpu.utils.bitcast(one, ir.IntegerType.get_signless(bits)) for one in array.registers.flat]
    return words if bits == 32 else [llvm.zext(ir.IntegerType.get_signless(32), word) for word in words]


def from_words(
    words: Sequence[ir.Value], shape: tuple[int, ...], dtype: Any, layout: Any = mgpu.WGMMA_LAYOUT
) -> mgpu.FragmentedArray:
    """The reverse, for floats. In wgmma's layout, words run by 64 rows, then 8 columns, then 8 rows."""
    vector = ir.VectorType.get((layout.vector_length,), mgpu.utils.dtype_to_ir_type(dtype))
    if (bits := mgpu.bitwidth(vector)) < 32:
        words = [arith.trunci(ir.IntegerType.get_signless(bits), word) for word in words]
    registers = np.empty(len(words), object)
    registers[:] = [mgpu.utils.bitcast(word, vector) for word in words]
    return mgpu.FragmentedArray(
        _registers=registers.reshape(layout.registers_shape(shape)), _layout=layout, _is_signed=None
    )


def array_type(shape: tuple[int, ...], dtype: Any, layout: Any = plgpu.Layout.WGMMA) -> Any:
    """The type of an `inline_mgpu` result."""
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)


def relabel(tile: jax.Array, layout: Any, new_layout: Any) -> jax.Array:
    """The same registers in the same order, taken to be in another layout. It costs nothing."""

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=array_type(tile.shape, tile.dtype, new_layout))
    def relabelled(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        new = new_layout.to_mgpu()
        registers = array.registers.reshape(new.registers_shape(tile.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=new, _is_signed=array.is_signed)

    return relabelled(tile)


def synchronise() -> None:
    """Wait for the rest of the warpgroup."""
    if not cards.current().is_interpreted:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def keep_loop_rolled() -> None:
    """Call it first in a loop's body."""
    for_every_lane('.pragma "nounroll";')


def for_every_lane(text: str) -> None:
    """Run PTX that has no operands. The interpreter skips it."""

    def run(_: Any) -> None:
        ptx(text, touches_memory=True)

    if not cards.current().is_interpreted:
        plgpu.inline_mgpu()(run)()


def address_of(array: Ref) -> list[jax.Array]:
    """The low and high words of a whole array's address in global memory.

    `inline_mgpu` cannot be given a kernel's input, since it is taken to write to all its references.
    """
    return _address_of.bind(array)


_address_of = Primitive("address_of")
_address_of.multiple_results = True
_address_of.def_effectful_abstract_eval(
    lambda _: ([jax.core.ShapedArray((), jnp.int32)] * 2, {state.ReadEffect(0)})
)


@register_lowering_rule(_address_of, plgpu.LoweringSemantics.Lane)
def _lower_address_of(_: Any, array: ir.Value) -> list[Scalar]:
    pointer = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(array))
    address = scalar(llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer))
    return [half.astype(ir.IntegerType.get_signless(32), is_signed=True) for half in (address, address >> 32)]


def swizzled_type(tile: Ref) -> Any:
    """The argument type of a tile from `tiles.swizzled`."""
    return plgpu.RefType(swizzle_transforms(tile.dtype, tile.shape[-1]))


class SharedTile:
    """The addresses of a tile in shared memory: plain rows, or strips of 8 rows cut into swizzled pieces."""

    def __init__(self, tile: ir.Value) -> None:
        memory = ir.MemRefType(tile.type)
        self._start = scalar(llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(tile)))
        self._is_swizzled = memory.rank == 4
        self._piece_bytes = memory.shape[-1] * mgpu.bitwidth(memory.element_type) // 8
        self.row_bytes = self._piece_bytes * (memory.shape[1] if self._is_swizzled else 1)
        self.rows = memory.shape[0] * (STRIP_ROWS if self._is_swizzled else 1)

    def address(self, row: Scalar, byte: Scalar, down: int = 0, across: int = 0) -> tuple[Scalar, int]:
        """Of `[row + down, byte + across]`, as a register and a constant. `down` is whole strips."""
        if not self._is_swizzled:
            return self._start + row * self.row_bytes + byte, down * self.row_bytes + across
        size = self._piece_bytes
        byte += across % size
        in_strip = row & STRIP_ROWS - 1
        in_piece = in_strip * size + (byte & size - 1)
        swizzled = in_piece ^ (in_piece >> 7 << 4)
        piece = (row - in_strip) * self.row_bytes + (byte & -size) * STRIP_ROWS
        return self._start + piece + swizzled, down * self.row_bytes + across // size * size * STRIP_ROWS
