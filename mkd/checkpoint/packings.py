"""The ways in which other libraries store a quantised matrix, each read into one of mkd's formats.

No code or scale changes its value. Nibbles move, and a scale that spans more than mkd's block is repeated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import ml_dtypes
import numpy as np

from mkd.base.arithmetic import ceil_div
from mkd.checkpoint.names import module_of
from mkd.checkpoint.tensor_files import FLOATS, TensorFiles
from mkd.errors import CheckpointError
from mkd.formats import Matrix
from mkd.formats.weights import (
    FP8_BLOCK,
    INT4_GROUPS,
    INT8_BLOCK,
    BuiltIn,
    DividedNvfp4,
    FourBit,
    Fp8,
    Int4,
    Int8,
    Mxfp4,
    Nvfp4,
    OrderedUint4,
    Uint4,
)

Shape = tuple[int, ...]
Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None is the whole side
Reader = Callable[[], Matrix]

_MIDDLE = 8  # the zero point of a symmetric 4-bit format
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight outputs


class Packing(Protocol):
    """One library's way to store a quantised matrix in tensors."""

    def format(self, name: str, shape: Shape) -> BuiltIn: ...

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        """Takes the matrix's tensors from `files` now, and reads them when called."""
        ...


@dataclass(frozen=True)
class Bytes:
    """FP8 or INT8 codes under the weight's own name."""

    kind: Literal["fp8", "int8"]
    block: Block

    def format(self, name: str, shape: Shape) -> BuiltIn:
        rows, columns = self.block
        if self.kind == "fp8":
            return Fp8(rows or FP8_BLOCK, columns or FP8_BLOCK)
        return Int8(math.gcd(columns or INT8_BLOCK, INT8_BLOCK))

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        codes = files.take(name, shape, ("F8_E4M3" if self.kind == "fp8" else "I8",))
        # DeepSeek's and transformers' "_scale_inv" multiplies too, despite its name.
        suffix = "_scale_inv" if f"{name}_scale_inv" in files else "_scale"
        scales = _scales(files, name + suffix, shape, self.block)
        files.take_if_zero(f"{name}_zero_point")

        def read() -> Matrix:
            spread = _spread(scales(), shape, self.block, format)
            held = spread.astype(np.float32) if self.kind == "fp8" else spread
            return Matrix.of(format, {"codes": codes.read(), "scales": held})

        return read


@dataclass(frozen=True)
class Words:
    """compressed-tensors' `pack-quantized`: codes plus half their range, in 32-bit words along each row."""

    bits: int
    block: Block
    has_zeros: bool = False
    is_ordered: bool = False

    def format(self, name: str, shape: Shape) -> BuiltIn:
        if self.bits == 8:
            return Bytes("int8", self.block).format(name, shape)
        return _four_bit(name, shape, self.block[1], self.has_zeros, self.is_ordered)

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        *leading, rows, columns = shape
        words = files.take(f"{name}_packed", (*leading, rows, ceil_div(columns * self.bits, 32)), ("I32",))
        scales = _scales(files, f"{name}_scale", shape, self.block)
        groups = _blocks(shape, self.block)[-1]
        files.skip(f"{name}_shape")
        zeros = group_of_column = None
        if self.has_zeros:
            zeros = files.take(f"{name}_zero_point", (*leading, ceil_div(rows, 8), groups), ("I32",))
        else:
            files.take_if_zero(f"{name}_zero_point")
        if self.is_ordered:
            group_of_column = files.take(f"{name}_g_idx", (columns,), ("I32", "I64"))

        def read() -> Matrix:
            codes = words.read().view(np.uint8)
            if not isinstance(format, FourBit):
                steps = (codes[..., :columns] ^ 0x80).view(np.int8)
                spread = _spread(scales(), shape, self.block, format)
                return Matrix.of(format, {"codes": steps, "scales": spread})
            points = None
            if zeros:
                points = _nibbles(zeros.read().swapaxes(-1, -2)).swapaxes(-1, -2)[..., :rows, :]
            indices = group_of_column.read() if group_of_column else None
            return _four_bit_matrix(name, format, self.block, codes, scales(), points, indices)

        return read


@dataclass(frozen=True)
class Gptq:
    """Transposed, with words along the columns. Version 1 holds each zero point less one."""

    group: int | None
    is_symmetric: bool
    is_ordered: bool
    # AutoGPTQ adds one to each nibble. GPTQModel adds it to whole words, so that a zero point of 0 carries.
    zero_offset: Literal["none", "by nibble", "by word"]

    def format(self, name: str, shape: Shape) -> FourBit:
        return _four_bit(name, shape, self.group, not self.is_symmetric, self.is_ordered)

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        module = module_of(name)
        rows, columns = shape
        groups = ceil_div(columns, self.group or columns)
        words = files.take(f"{module}.qweight", (columns // 8, rows), ("I32",))
        zeros = files.take(f"{module}.qzeros", (groups, ceil_div(rows, 8)), ("I32",))
        scales = files.take(f"{module}.scales", (groups, rows), FLOATS)
        has_indices = self.is_ordered or f"{module}.g_idx" in files
        group_of_column = files.take(f"{module}.g_idx", (columns,), ("I32", "I64")) if has_indices else None

        def read() -> Matrix:
            offset = np.uint32(0x11111111 if self.zero_offset == "by word" else 0)
            points = _nibbles(zeros.read().view(np.uint32) + offset)
            if self.zero_offset == "by nibble":
                points += 1
            codes = np.ascontiguousarray(words.read().T).view(np.uint8)
            indices = group_of_column.read() if group_of_column else None
            block = (1, self.group)
            return _four_bit_matrix(name, format, block, codes, scales.read().T, points.T[:rows], indices)

        return read


@dataclass(frozen=True)
class Awq:
    """Version `gemm`: transposed, with words along the rows, in a shuffled order."""

    group: int | None

    def format(self, name: str, shape: Shape) -> FourBit:
        return _four_bit(name, shape, self.group, has_zeros=True, is_ordered=False)

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        module = module_of(name)
        rows, columns = shape
        groups = ceil_div(columns, self.group or columns)
        words = files.take(f"{module}.qweight", (columns, ceil_div(rows, 8)), ("I32",))
        zeros = files.take(f"{module}.qzeros", (groups, ceil_div(rows, 8)), ("I32",))
        scales = files.take(f"{module}.scales", (groups, rows), FLOATS)

        def by_row(packed: np.ndarray) -> np.ndarray:
            nibbles = _nibbles(packed).reshape(len(packed), -1, 8)[..., _AWQ_PLACES]
            return nibbles.reshape(len(packed), -1).T[:rows]

        def read() -> Matrix:
            codes, points = _paired(by_row(words.read())), by_row(zeros.read())
            return _four_bit_matrix(name, format, (1, self.group), codes, scales.read().T, points, None)

        return read


@dataclass(frozen=True)
class Fp4:
    """NVFP4. compressed-tensors divides by the scale of the whole matrix, and ModelOpt multiplies."""

    divides: bool

    def format(self, name: str, shape: Shape) -> BuiltIn:
        return DividedNvfp4() if self.divides else Nvfp4()

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        suffixes = ("_packed", "_global_scale") if self.divides else ("", "_scale_2")
        codes = files.take(name + suffixes[0], format.arrays["codes"].shape(shape), ("U8",))
        scales = files.take(f"{name}_scale", format.arrays["scales"].shape(shape), ("F8_E4M3",))
        whole = _scales(files, name + suffixes[1], shape, (None, None))
        held_as = "divisor" if self.divides else "gain"
        return lambda: Matrix.of(
            format, {"codes": codes.read(), "scales": scales.read(), held_as: whole().astype(np.float32)}
        )


@dataclass(frozen=True)
class Microscaled:
    """compressed-tensors' MXFP4, whose bytes are mkd's own."""

    def format(self, name: str, shape: Shape) -> BuiltIn:
        if short := Mxfp4().short_block(shape):
            raise CheckpointError(f"tensor {name} has {short[0]}, and MXFP4 needs multiples of {short[1]}")
        return Mxfp4()

    def reader(self, files: TensorFiles, name: str, shape: Shape) -> Reader:
        format = self.format(name, shape)
        codes = files.take(f"{name}_packed", format.arrays["codes"].shape(shape), ("U8",))
        scales = files.take(f"{name}_scale", format.arrays["scales"].shape(shape), ("U8", "F8_E8M0"))
        return lambda: Matrix.of(format, {"codes": codes.read(), "scales": scales.read().view(np.uint8)})


def _blocks(shape: Shape, block: Block) -> Shape:
    counts = [ceil_div(side, size or side) for side, size in zip(shape[-2:], block, strict=True)]
    return (*shape[:-2], *counts)


def _scales(files: TensorFiles, name: str, shape: Shape, block: Block) -> Callable[[], np.ndarray]:
    """Libraries differ in which axes of length 1 they keep."""
    blocks = _blocks(shape, block)
    entry = files.take(name, blocks, (*FLOATS, "F8_E8M0"), ignoring_unit_axes=True)

    def read() -> np.ndarray:
        scales = entry.read().reshape(blocks)
        return scales.astype(np.float32) if scales.dtype == ml_dtypes.float8_e8m0fnu else scales

    return read


def _spread(by_block: np.ndarray, shape: Shape, block: Block, format: BuiltIn) -> np.ndarray:
    for axis, stored, held in zip((-2, -1), block, format.block, strict=True):
        if stored != held:
            by_block = by_block.take(np.arange(0, shape[axis], held) // (stored or shape[axis]), axis)
    return np.ascontiguousarray(by_block)


def _four_bit(name: str, shape: Shape, group: int | None, has_zeros: bool, is_ordered: bool) -> FourBit:
    held = math.gcd(group or shape[-1], shape[-1], INT4_GROUPS[-1])
    if held not in INT4_GROUPS:
        raise CheckpointError(
            f"tensor {name} has {shape[-1]} columns in groups of {group or shape[-1]}, "
            f"and mkd needs multiples of {INT4_GROUPS[0]}"
        )
    return (OrderedUint4 if is_ordered else Uint4 if has_zeros else Int4)(held)


def _four_bit_matrix(
    name: str,
    format: FourBit,
    block: Block,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    group_of_column: np.ndarray | None,
) -> Matrix:
    """From codes that are two to a byte, and scales and zero points for each `block`."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    arrays = {"codes": codes, "scales": _spread(scales, shape, block, format)}
    if isinstance(format, Uint4):
        points = np.full(scales.shape, _MIDDLE, np.uint8) if zeros is None else zeros
        arrays["zeros"] = _spread(points, shape, block, format)
    elif zeros is not None and (zeros != _MIDDLE).any():
        raise CheckpointError(
            f"config.json calls {name} symmetric, but it has zero points other than {_MIDDLE}; "
            "its sym or checkpoint_format is wrong"
        )
    if group_of_column is not None:
        if isinstance(format, OrderedUint4):
            order = np.argsort(group_of_column, kind="stable").astype(np.int32)
            group_of_column = group_of_column[order]
            arrays["codes"] = _paired(_nibbles(codes)[..., order])
            arrays["order"] = np.broadcast_to(order, (*shape[:-2], 1, len(order))).copy()
        if (group_of_column != np.arange(shape[-1]) // (block[1] or shape[-1])).any():
            raise CheckpointError(
                f"the g_idx of {name} is not what config.json's desc_act and group size imply"
            )
    return Matrix.of(format, arrays)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    """Along the last axis, lowest first."""
    pairs = np.ascontiguousarray(packed).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def _paired(nibbles: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
