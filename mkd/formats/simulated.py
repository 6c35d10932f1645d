"""A format's rounding without its storage: a quality experiment in one function."""

import dataclasses
import functools
import inspect
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats.interface import Arrays, Format, KvFormat, Stored, WeightFormat

_PLACES = frozenset({"path", "expert"})


def _places_asked_by(function: Any) -> frozenset[str]:
    """Those of its parameters that are named for a place, and have not been given one."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # a number, or a function with no signature
        return frozenset()
    return _PLACES.intersection(parameters).difference(getattr(function, "keywords", ()))


def told(function: Any, place: Mapping[str, Any]) -> Any:
    asked = {name: place[name] for name in _places_asked_by(function) & place.keys()}
    return functools.partial(function, **asked) if asked else function


@dataclass(frozen=True, eq=False)
class Simulated:
    """Values go through `round_trip` and are then stored wide, so they run on the fastest backend.

    Each instance is a format of its own, whatever its name: none is ever served another's compilation.

    Args:
        round_trip: float32 in, and float32 of the same shape out, written in `jax.numpy`. Weights arrive
            as [..., N, K], one matrix at a time. KV and activations arrive as [..., width], where only the
            last axis may be mixed: the others hold padding and other requests. If it has a parameter
            named `path`, that is told which tensor this is, and one named `expert` whose weights, or None.
        bits: what a value would take in a real format, scales included. Plans and reports count these.
            It may be a function of `path` and `expert`.
    """

    name: str
    round_trip: Callable[..., Any]
    bits: float | Callable[..., float]
    is_placed = False  # it came from `at`
    is_applied_on_reading = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise OptionError(f"a simulated format needs a name, not {self.name!r}")
        if not callable(self.round_trip):
            raise OptionError(f"the round trip of {self.name} must be a function, not {self.round_trip!r}")
        if not self.unknown_places:
            self.bits_of(None)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        bits = "by place" if callable(self.bits) else f"{self.bits:g}"
        return f"{type(self).__name__}({self.name!r}, bits={bits})"

    @functools.cached_property
    def unknown_places(self) -> frozenset[str]:
        """Of "path" and "expert", those that it has yet to be told."""
        return _places_asked_by(self.round_trip) | _places_asked_by(self.bits)

    def at(self, path: str) -> Self:
        """The format of this tensor, such as "layers.3.expert_up". It is always the same instance."""
        if "path" not in self.unknown_places:
            return self
        return self.remembered(
            path, round_trip=told(self.round_trip, {"path": path}), bits=told(self.bits, {"path": path})
        )

    def bits_of(self, expert: int | None) -> float:
        bits = self._for_expert(self.bits, expert)() if callable(self.bits) else self.bits
        return validate.number("bits", bits, 0.01, 64)

    def rounded(self, values: Array, expert: int | None = None) -> Array:
        rounded = jnp.asarray(self._for_expert(self.round_trip, expert)(values))
        if rounded.shape != values.shape or not jnp.issubdtype(rounded.dtype, jnp.floating):
            raise OptionError(
                f"the round trip of {self} must return floats of the shape that it is given, "
                f"{values.shape}, and not {rounded.dtype} of shape {rounded.shape}"
            )
        return rounded.astype(jnp.float32)

    def _for_expert(self, function: Any, expert: int | None) -> Any:
        if "path" in _places_asked_by(function):
            raise OptionError(f"{self} asks for a path; give it one, as in format.at('layers.0.q')")
        return told(function, {"expert": expert})

    def remembered(self, key: Any, **changes: Any) -> Self:
        """Since each instance is a compilation key."""
        made = vars(self).setdefault("_by_place", {})
        if key not in made:
            made[key] = dataclasses.replace(self, **changes)
            vars(made[key])["is_placed"] = True
        return made[key]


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
        return self.simulated.rounded(values)

    def encode(self, values: Array) -> Arrays:
        return self.wide.encode(self.before_storing(values))

    def decode(self, arrays: Arrays) -> Array:
        return self.wide.decode(arrays)

    @property
    def bits(self) -> float:
        return self.simulated.bits_of(None)

    def nominal_bytes(self, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * self.bits / 8)


@dataclass(frozen=True)
class SimulatedWeights(_StoredWide, WeightFormat):
    """A `Simulated` as a format of weights."""

    wide: WeightFormat
    experts: int = 0  # in the tensor, if the format tells them apart

    @property
    def stored_as(self) -> WeightFormat:
        return self.wide

    @property
    def differs_by_place(self) -> bool:
        """It is then run as it stands, since compiling it for each matrix would take far longer."""
        return self.simulated.is_placed or bool(self.simulated.unknown_places)

    @functools.cached_property
    def bits(self) -> float:
        return statistics.fmean(map(self.simulated.bits_of, range(self.experts) or [None]))

    def at(self, path: str, experts: int = 0) -> "SimulatedWeights":
        placed = self.simulated.at(path)
        return SimulatedWeights(placed, self.wide, experts if "expert" in placed.unknown_places else 0)

    def encode(self, values: Array) -> Arrays:
        if self.experts:  # these may be any of them
            raise OptionError(f"{self} differs by expert, so only loading and formats.quantize can apply it")
        return super().encode(values)


@dataclass(frozen=True)
class SimulatedKv(_StoredWide, KvFormat):
    """A `Simulated` as a format of KV."""

    wide: KvFormat

    @property
    def stored_as(self) -> KvFormat:
        return self.wide

    @property
    def cache_policy(self) -> Simulated | None:
        return self.simulated if self.simulated.is_applied_on_reading else None

    def at(self, path: str, experts: int = 0) -> "SimulatedKv":
        return SimulatedKv(self.simulated.at(path), self.wide)

    def before_storing(self, values: Array) -> Array:
        return values if self.cache_policy else super().before_storing(values)
