"""A format's rounding without its storage: a quality experiment in one function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats.interface import Arrays, Format, KvFormat, Stored, WeightFormat


@dataclass(frozen=True, eq=False)
class Simulated:
    """Values go through `round_trip` and are then stored wide, so they run on the fastest backend.

    Each instance is a format of its own, whatever its name: none is ever served another's compilation.

    Args:
        round_trip: float32 in, and float32 of the same shape out, written in `jax.numpy`. Weights arrive
            as [..., N, K], one matrix at a time. KV arrives as [..., width], where only the last axis
            may be mixed: the others hold padding and other requests.
        bits: what a value would take in a real format, scales included. Plans and reports count these.
    """

    name: str
    round_trip: Callable[[Array], Array]
    bits: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise OptionError(f"a simulated format needs a name, not {self.name!r}")
        if not callable(self.round_trip):
            raise OptionError(f"the round trip of {self.name} must be a function, not {self.round_trip!r}")
        validate.number("bits", self.bits, 0.01, 64)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Simulated({self.name!r}, bits={self.bits:g})"


@dataclass(frozen=True)
class _StoredWide(Format):
    """A simulated format's rounded values, in the arrays of a wide one."""

    simulated: Simulated
    wide: Format
    is_nominal = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.simulated.name

    @property
    def arrays(self) -> Mapping[str, Stored]:
        return self.wide.arrays

    def before_storing(self, values: Array) -> Array:
        rounded = jnp.asarray(self.simulated.round_trip(values))
        if rounded.shape != values.shape or not jnp.issubdtype(rounded.dtype, jnp.floating):
            raise OptionError(
                f"the round trip of {self} must return floats of the shape that it is given, "
                f"{values.shape}, and not {rounded.dtype} of shape {rounded.shape}"
            )
        return rounded.astype(jnp.float32)

    def encode(self, values: Array) -> Arrays:
        return self.wide.encode(self.before_storing(values))

    def decode(self, arrays: Arrays) -> Array:
        return self.wide.decode(arrays)

    def nominal_bytes(self, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * self.simulated.bits / 8)


@dataclass(frozen=True)
class SimulatedWeights(_StoredWide, WeightFormat):
    """A `Simulated` as a format of weights."""

    wide: WeightFormat

    @property
    def stored_as(self) -> WeightFormat:
        return self.wide


@dataclass(frozen=True)
class SimulatedKv(_StoredWide, KvFormat):
    """A `Simulated` as a format of KV."""

    wide: KvFormat

    @property
    def stored_as(self) -> KvFormat:
        return self.wide
