"""What a format implements: its arrays, `encode` and `decode`. All else follows from those."""

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from mkd.base.arithmetic import ceil_div
from mkd.errors import OptionError

Arrays = dict[str, Array]


class Stored(NamedTuple):
    """One array of a format: `count` elements of `dtype` for each block of `rows` x `columns` values.

    None stands for a whole side of the matrix. A block's elements lie side by side in the last axis.
    """

    dtype: Any
    columns: int | None = 1
    rows: int | None = 1
    count: int = 1  # type: ignore[assignment]

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """The array's shape, for values of this one."""
        shape = list(values)
        shape[-1] = ceil_div(values[-1], self.columns or values[-1]) * self.count
        if self.rows != 1:
            shape[-2] = ceil_div(values[-2], self.rows or values[-2])
        return tuple(shape)


class Format(abc.ABC):
    """A format is part of the key of every compilation that uses it, so it cannot change once it is made."""

    name: str
    is_nominal = False  # whether `nominal_bytes` is a claim, and not the size of the arrays

    @property
    @abc.abstractmethod
    def arrays(self) -> Mapping[str, Stored]:
        """By name. One is `codes`, which has a row for each row of values."""

    @abc.abstractmethod
    def encode(self, values: Array) -> Arrays:
        """From float32, with any number of leading axes. It is traced, so write it in `jax.numpy`."""

    @abc.abstractmethod
    def decode(self, arrays: Arrays) -> Array:
        """Back to float32."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"a format cannot change, and {name} is already set; make a new one")
        object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return self.name

    def at(self, path: str, experts: int = 0) -> Self:
        """The format of one tensor, which may be a stack of so many experts. Only a simulated one differs."""
        return self

    def stored_bytes(self, shape: tuple[int, ...]) -> int:
        """What values of this shape take in memory."""
        return sum(
            math.prod(stored.shape(shape)) * jnp.dtype(stored.dtype).itemsize
            for stored in self.arrays.values()
        )

    def nominal_bytes(self, shape: tuple[int, ...]) -> int:
        """What plans and reports count."""
        return self.stored_bytes(shape)

    def abstract(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """The arrays for values of this shape, without data."""
        return {
            name: jax.ShapeDtypeStruct(stored.shape(shape), stored.dtype)
            for name, stored in self.arrays.items()
        }

    def columns_in(self, code_columns: int) -> int:
        """How many values a row of so many codes holds."""
        codes = self.arrays["codes"]
        return code_columns // codes.count * (codes.columns or 1)

    def short_block(self, shape: tuple[int, ...]) -> tuple[str, int] | None:
        """If blocks do not fill `shape` exactly: the side that they leave short, in words, and their size."""
        for stored in self.arrays.values():
            if shape[-1] % (stored.columns or 1):
                return f"{shape[-1]} columns", stored.columns or 1
            if stored.rows not in (1, None) and shape[-2] % stored.rows:
                return f"{shape[-2]} rows", stored.rows
        return None

    def require_whole_blocks(self, subject: str, shape: tuple[int, ...]) -> None:
        if short := self.short_block(shape):
            side, block = short
            raise OptionError(f"{subject} has {side}, which is no multiple of {self}'s block of {block}")


class WeightFormat(Format):
    """For matrices [..., N out, K in]. Each block must decode from its own elements alone."""

    @property
    def differs_by_place(self) -> bool:
        """Whether it is a simulation that is told its path or its expert."""
        return False

    def for_shard(self, subject: str, whole: tuple[int, ...], shard: tuple[int, ...]) -> "WeightFormat":
        """The format in which each device's shard of a matrix stands alone. Raises if there is none."""
        self.require_whole_blocks(subject, whole)
        if short := self.short_block(shard):
            raise OptionError(f"{subject} has {short[0]} a device, which would split a block of {self}")
        return self

    def abstract_in_shards(self, whole: tuple[int, ...], shard: tuple[int, ...]) -> dict[str, Any]:
        """The arrays of a matrix whose shards each stand alone, without data."""
        ways = [side // part for side, part in zip(whole, shard, strict=True)]
        return {
            name: array.update(shape=tuple(side * way for side, way in zip(array.shape, ways, strict=True)))
            for name, array in self.abstract(shard).items()
        }

    def can_adopt(self, other: "WeightFormat") -> bool:
        """Whether a matrix in `other` can be held in this format with its codes as they are."""
        return other == self

    @property
    def stored_as(self) -> "WeightFormat":
        """The format that kernels see."""
        return self


class KvFormat(Format):
    """For vectors [..., width]: one head of one token. Each must be encoded from itself alone."""

    largest = math.inf  # values past it are counted as saturated; `encode` should clip them
    takes_stored_scales = False  # whether values are first divided by the checkpoint's KV scales

    @property
    def stored_as(self) -> "KvFormat":
        """The format that kernels see."""
        return self

    @property
    def cache_policy(self) -> Any:
        """The `CachePolicy` through which attention reads it, if any."""
        return None

    def before_storing(self, values: Array) -> Array:
        """What `stored_as` is given to encode."""
        return values
