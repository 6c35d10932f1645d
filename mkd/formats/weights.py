"""The built-in weight formats."""

import abc
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats import codes
from mkd.formats.blocks import from_blocks, nonzero, scaled_by_block, to_blocks
from mkd.formats.interface import Arrays, Stored, WeightFormat

FP8_BLOCK = INT8_BLOCK = 128
INT4_GROUPS = (32, 64, 128)
_NVFP4_GROUP, _MXFP4_GROUP = 16, 32


class BuiltIn(WeightFormat):
    """Its name and its block say all about it, and are what a `Matrix` or a stored checkpoint keeps."""

    @property
    def block(self) -> tuple[int, int]:
        scales = self.arrays.get("scales", Stored(None))
        return scales.rows or 1, scales.columns or 1


@dataclass(frozen=True)
class Float(BuiltIn):
    """Plain floats, with no scale."""

    name: str
    dtype: Any

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(self.dtype)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": values.astype(self.dtype)}

    def decode(self, arrays: Arrays) -> Array:
        return arrays["codes"].astype(jnp.float32)


@dataclass(frozen=True)
class Fp8(BuiltIn):
    """e4m3 bits, with a float32 scale for each block. Blocks start at index 0, and the last may be short."""

    rows: int = FP8_BLOCK
    columns: int = FP8_BLOCK
    name = "fp8"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8), "scales": Stored(jnp.float32, self.columns, self.rows)}

    def encode(self, values: Array) -> Arrays:
        blocks = to_blocks(values, self.block).astype(jnp.float32)
        scales = nonzero(jnp.abs(blocks).max(-1).max(-2) / codes.FP8_MAX)
        bits = codes.encode_fp8(blocks / scales[..., :, None, :, None])
        return {"codes": from_blocks(bits, values.shape), "scales": scales}

    def decode(self, arrays: Arrays) -> Array:
        scales = arrays["scales"].astype(jnp.float32)
        return scaled_by_block(codes.decode_fp8(arrays["codes"]), scales, self.block)

    def for_shard(self, subject: str, whole: tuple[int, ...], shard: tuple[int, ...]) -> WeightFormat:
        """Where a shard ends inside a block, blocks are cut finer and their scales repeat."""
        rows = self.rows if shard[-2] == whole[-2] else math.gcd(self.rows, shard[-2])
        columns = self.columns if shard[-1] == whole[-1] else math.gcd(self.columns, shard[-1])
        return Fp8(rows, columns)


class Grid(NamedTuple):
    """The values that each group can hold: its scale times a whole number from `lowest` to `highest`."""

    scales: Array  # float32, and exact in bfloat16
    lowest: Array
    highest: Array

    def nearest_steps(self, values: Array) -> Array:
        return jnp.clip(jnp.round(values / self.scales), self.lowest, self.highest)


def _as_scales(steps: Array) -> Array:
    return nonzero(steps.astype(jnp.bfloat16)).astype(jnp.float32)


@dataclass(frozen=True)
class Integer(BuiltIn):
    """Whole numbers, with a scale for each group of columns.

    Scales are bfloat16, unless a checkpoint brought float16 or float32 ones.
    """

    group: int

    @abc.abstractmethod
    def grid(self, groups: Array, shrink: float | Array = 1.0) -> Grid:
        """For [..., group], with fields [...]. A `shrink` below 1 clips the extremes, for finer steps."""

    @abc.abstractmethod
    def pack(self, steps: Array, grid: Grid) -> Arrays:
        """From whole numbers [..., N, K] on a grid [..., N, groups]."""

    def in_groups(self, values: Array) -> Array:
        """[..., K] as [..., groups, group], padded with zeros."""
        padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % self.group)]
        return jnp.pad(values, padding).reshape(*values.shape[:-1], -1, self.group)

    def nearest(self, values: Array) -> tuple[Array, Grid]:
        groups = self.in_groups(values.astype(jnp.float32))
        grid = self.grid(groups)
        steps = Grid(*(field[..., None] for field in grid)).nearest_steps(groups)
        return steps.reshape(*values.shape[:-1], -1)[..., : values.shape[-1]], grid

    def encode(self, values: Array) -> Arrays:
        return self.pack(*self.nearest(values))


@dataclass(frozen=True)
class Int8(Integer):
    """From -127 to 127. The last group may be short."""

    group: int = INT8_BLOCK
    name = "int8"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.int8), "scales": Stored(jnp.bfloat16, self.group)}

    def grid(self, groups: Array, shrink: float | Array = 1.0) -> Grid:
        scales = _as_scales(jnp.abs(groups).max(-1) * (shrink / 127))
        return Grid(scales, jnp.full_like(scales, -127), jnp.full_like(scales, 127))

    def pack(self, steps: Array, grid: Grid) -> Arrays:
        return {"codes": steps.astype(jnp.int8), "scales": grid.scales.astype(jnp.bfloat16)}

    def decode(self, arrays: Arrays) -> Array:
        steps, scales = arrays["codes"].astype(jnp.float32), arrays["scales"].astype(jnp.float32)
        return scaled_by_block(steps, scales, self.block)

    def for_shard(self, subject: str, whole: tuple[int, ...], shard: tuple[int, ...]) -> WeightFormat:
        """Where a shard ends inside a group, groups are cut finer and their scales repeat."""
        return self if shard[-1] == whole[-1] else Int8(math.gcd(self.group, shard[-1]))


@dataclass(frozen=True)
class FourBit(Integer):
    """Two codes to a byte, the even column in the low bits. Groups must fill the matrix."""

    group: int = 32

    def encode(self, values: Array) -> Arrays:
        self.require_whole_blocks("the matrix", values.shape)
        return super().encode(values)

    def for_shard(self, subject: str, whole: tuple[int, ...], shard: tuple[int, ...]) -> WeightFormat:
        """Where a shard ends inside a group, groups are cut finer and their scales repeat."""
        self.require_whole_blocks(subject, whole)
        finer = type(self)(max(math.gcd(self.group, shard[-1]), INT4_GROUPS[0]))
        return WeightFormat.for_shard(finer, subject, whole, shard)

    def can_adopt(self, other: WeightFormat) -> bool:
        return isinstance(other, FourBit) and type(other) is type(self) and other.group % self.group == 0


@dataclass(frozen=True)
class Int4(FourBit):
    """From -8 to 7, held as that plus 8."""

    name = "int4"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8, columns=2), "scales": Stored(jnp.bfloat16, self.group)}

    def grid(self, groups: Array, shrink: float | Array = 1.0) -> Grid:
        """The scale's sign puts each group's extreme on -8, so all sixteen codes are used."""
        low, high = groups.min(-1), groups.max(-1)
        scales = _as_scales(jnp.where(-low > high, low, high) * (shrink / -8))
        return Grid(scales, jnp.full_like(scales, -8), jnp.full_like(scales, 7))

    def pack(self, steps: Array, grid: Grid) -> Arrays:
        return {"codes": codes.pack_nibbles(steps + 8), "scales": grid.scales.astype(jnp.bfloat16)}

    def decode(self, arrays: Arrays) -> Array:
        scales = arrays["scales"].astype(jnp.float32)
        return scaled_by_block(codes.unpack_int4(arrays["codes"]), scales, self.block)


@dataclass(frozen=True)
class Uint4(FourBit):
    """A code from 0 to 15, less its group's zero point, which is a whole number too."""

    name = "uint4"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {
            "codes": Stored(jnp.uint8, columns=2),
            "scales": Stored(jnp.bfloat16, self.group),
            "zeros": Stored(jnp.uint8, self.group),
        }

    def grid(self, groups: Array, shrink: float | Array = 1.0) -> Grid:
        """Sixteen codes that span each group, and zero."""
        low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
        scales = _as_scales((high - low) * (shrink / 15))
        zeros = jnp.clip(jnp.round(7.5 - (high + low) / 2 / scales), 0, 15)
        return Grid(scales, -zeros, 15 - zeros)

    def pack(self, steps: Array, grid: Grid) -> Arrays:
        nibbles = (self.in_groups(steps) - grid.lowest[..., None]).reshape(steps.shape)
        return {
            "codes": codes.pack_nibbles(nibbles),
            "scales": grid.scales.astype(jnp.bfloat16),
            "zeros": (-grid.lowest).astype(jnp.uint8),
        }

    def decode(self, arrays: Arrays) -> Array:
        nibbles = codes.unpack_nibbles(arrays["codes"]).astype(jnp.float32)
        steps = self.in_groups(nibbles) - arrays["zeros"].astype(jnp.float32)[..., None]
        return (steps * arrays["scales"].astype(jnp.float32)[..., None]).reshape(nibbles.shape)


@dataclass(frozen=True)
class OrderedUint4(Uint4):
    """UINT4 in activation order, as GPTQ makes it: stored column j is the matrix's column `order[j]`."""

    @property
    def arrays(self) -> dict[str, Stored]:
        return super().arrays | {"order": Stored(jnp.int32, rows=None)}

    def pack(self, steps: Array, grid: Grid) -> Arrays:
        *leading, _, columns = steps.shape
        order = jnp.broadcast_to(jnp.arange(columns, dtype=jnp.int32), (*leading, 1, columns))
        return super().pack(steps, grid) | {"order": order}

    def decode(self, arrays: Arrays) -> Array:
        return jnp.take_along_axis(super().decode(arrays), jnp.argsort(arrays["order"]), axis=-1)

    def for_shard(self, subject: str, whole: tuple[int, ...], shard: tuple[int, ...]) -> WeightFormat:
        if shard[-1] != whole[-1]:
            raise OptionError(
                f"{subject} is stored in activation order, so its columns cannot be split over devices; "
                "give it another format with an override"
            )
        return super().for_shard(subject, whole, shard)


class E2m1(BuiltIn):
    """Four-bit floats packed as INT4's codes are, with a byte of scale for each group of columns."""

    @abc.abstractmethod
    def _group_scales(self, arrays: Arrays) -> Array:
        """Float32 [..., N, groups]."""

    def decode(self, arrays: Arrays) -> Array:
        values = codes.decode_e2m1(codes.unpack_nibbles(arrays["codes"]))
        return scaled_by_block(values, self._group_scales(arrays), self.block)

    def _in_groups(self, values: Array) -> Array:
        self.require_whole_blocks("the matrix", values.shape)
        return values.astype(jnp.float32).reshape(*values.shape[:-1], -1, self.block[1])

    def _nearest_codes(self, groups: Array, scales: Array) -> Array:
        nibbles = codes.encode_e2m1(jnp.abs(groups) / nonzero(scales)[..., None], groups < 0)
        return codes.pack_nibbles(nibbles.reshape(*groups.shape[:-2], -1))


@dataclass(frozen=True)
class Mxfp4(E2m1):
    """A power of two for each 32 columns, held as e8m0 bits."""

    name = "mxfp4"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8, columns=2), "scales": Stored(jnp.uint8, _MXFP4_GROUP)}

    def encode(self, values: Array) -> Arrays:
        """As in compressed-tensors, a group's peak comes to at least 3.5 and less than 7 times its scale."""
        groups = self._in_groups(values)
        peaks = jnp.abs(groups).max(-1)
        exponents = (lax.bitcast_convert_type(peaks, jnp.int32) + (1 << 21)) >> 23  # rounded up from 1.75
        scales = jnp.where(jnp.isfinite(peaks), jnp.maximum(exponents - 2, 0), 0xFF).astype(jnp.uint8)
        return {"codes": self._nearest_codes(groups, codes.decode_e8m0(scales)), "scales": scales}

    def _group_scales(self, arrays: Arrays) -> Array:
        return codes.decode_e8m0(arrays["scales"])


@dataclass(frozen=True)
class Nvfp4(E2m1):
    """An e4m3 scale for each 16 columns, and a gain for each matrix."""

    name = "nvfp4"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {
            "codes": Stored(jnp.uint8, columns=2),
            "scales": Stored(jnp.uint8, _NVFP4_GROUP),
            "gain": Stored(jnp.float32, columns=None, rows=None),
        }

    def encode(self, values: Array) -> Arrays:
        groups = self._in_groups(values)
        peaks = jnp.abs(groups).max(-1)
        gain = nonzero(peaks.max((-2, -1), keepdims=True) / (codes.E2M1[-1] * codes.FP8_MAX))
        scales = codes.encode_fp8(peaks / codes.E2M1[-1] / gain)
        packed = self._nearest_codes(groups, codes.decode_fp8(scales) * gain)
        return {"codes": packed, "scales": scales, "gain": gain}

    def _group_scales(self, arrays: Arrays) -> Array:
        return codes.decode_fp8(arrays["scales"]) * arrays["gain"]


@dataclass(frozen=True)
class DividedNvfp4(Nvfp4):
    """With a divisor in place of the gain, as compressed-tensors has. Its reciprocal would be rounded."""

    @property
    def arrays(self) -> dict[str, Stored]:
        arrays = super().arrays
        arrays["divisor"] = arrays.pop("gain")
        return arrays

    def encode(self, values: Array) -> Arrays:
        arrays = super().encode(values)
        arrays["divisor"] = 1 / arrays.pop("gain")
        return arrays

    def _group_scales(self, arrays: Arrays) -> Array:
        scales = codes.decode_fp8(arrays["scales"])
        # Without the barrier, XLA multiplies by the reciprocal after all.
        return scales / lax.optimization_barrier(jnp.broadcast_to(arrays["divisor"], scales.shape))


F32, BF16 = Float("f32", jnp.float32), Float("bf16", jnp.bfloat16)

# Each from its block.
_BUILT_IN: dict[str, Callable[[int, int], BuiltIn]] = {
    "f32": lambda rows, columns: F32,
    "bf16": lambda rows, columns: BF16,
    "fp8": Fp8,
    "int8": lambda rows, columns: Int8(columns),
    "int4": lambda rows, columns: Int4(columns),
    "uint4": lambda rows, columns: Uint4(columns),
    "nvfp4": lambda rows, columns: Nvfp4(),
    "mxfp4": lambda rows, columns: Mxfp4(),
}
WEIGHT_FORMATS = tuple(_BUILT_IN)


def with_block(name: str, block: tuple[int, int], arrays: Container[str] = ()) -> BuiltIn:
    """The names of a matrix's `arrays` tell the variants of one format apart."""
    if name == OrderedUint4.name and "order" in arrays:
        return OrderedUint4(block[1])
    if name == DividedNvfp4.name and "divisor" in arrays:
        return DividedNvfp4()
    return _BUILT_IN[validate.choice("a weight format", name, _BUILT_IN)](*block)


def weight_format(name: str, group: int = 32) -> BuiltIn:
    """The built-in format of this name. `group` is the number of columns that share a 4-bit scale."""
    name = validate.choice("a weight format", name, _BUILT_IN)
    blocks = {Fp8.name: (FP8_BLOCK, FP8_BLOCK), Int8.name: (1, INT8_BLOCK)}
    return with_block(name, blocks.get(name, (1, group)))


def is_variant(format: BuiltIn) -> bool:
    """Whether it differs from what its name and group give. Only a published checkpoint brings those."""
    return format != weight_format(format.name, format.block[1])


def as_variant(asked: WeightFormat, variant: BuiltIn | None) -> WeightFormat:
    """Asking for "fp8" where a tensor is stored in some kind of FP8 keeps its codes, and so for each name."""
    if not variant or not isinstance(asked, BuiltIn) or asked.name != variant.name:
        return asked
    if isinstance(asked, FourBit) and isinstance(variant, FourBit):
        return asked if variant.group % asked.group else type(variant)(asked.group)
    return variant
