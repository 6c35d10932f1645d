"""A backend is a value with one function for each operation. `mkd.backends.xla` has their signatures."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from mkd.backends import composed
from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, WeightFormat


class Declined(OptionError):
    """Raise this from an operation that cannot take its operands, with the reason.

    Operations are traced before a model loads. What a backend declines goes to the one it was made from.
    """


def keep_plain(matrix: Matrix) -> Matrix:
    return matrix


def runs_anywhere(devices: Sequence[Any]) -> None:
    pass


@dataclass(frozen=True, eq=False)
class Backend:
    """Each instance is its own compilation key, so a changed function is never served an old compilation."""

    name: str
    matmul: Callable[[Array, Matrix], Array]
    experts: Callable[..., Array]
    write: Callable[..., tuple[Pages, Array]]
    attend: Callable[..., Array]
    attend_selected: Callable[..., Array]
    rms_norm: Callable[[Array, Array, float], Array]
    rotate: Callable[[Array, Array, Array, bool], Array]
    exp: Callable[[Array], Array]
    row_sum: Callable[[Array], Array]
    # How it wants its operands.
    fastest_activations: Callable[[WeightFormat, str, str], str]
    page_layout: Callable[[str, KvFormat], tuple[Any, bool]]
    empty: Callable[[tuple[int, ...], Any], Array]
    arrange: Callable[[Matrix], Matrix] = keep_plain
    wide_format: str = "f32"  # in which it stores simulated formats
    reads_arena: bool = False
    # Where it can run.
    require: Callable[[Sequence[Any]], None] = runs_anywhere  # raises OptionError for other devices
    needs_self_check: bool = False
    # Set by `replace`.
    base: "Backend | None" = None
    changed: frozenset[str] = frozenset()

    def replace(self, **changes: Any) -> "Backend":
        """A new backend with some functions replaced, and with them whatever rests on those.

        So a new `matmul` serves the experts too, a new `attend` serves selected tokens too, and a new
        `matmul` or `experts` gets its matrices in the plain layout, unless you also replace those.
        """
        settable = [field.name for field in dataclasses.fields(self) if field.name not in ("base", "changed")]
        validate.known_names("part of a backend", changes, settable)
        for name, value in changes.items():
            if callable(getattr(self, name)) and not callable(value):
                raise OptionError(f"a backend's {name} must be a function, not {value!r}")
        implied: dict[str, Any] = {"name": f"modified {self.name}"}
        if "matmul" in changes:
            implied["experts"] = functools.partial(composed.experts_by_tiles, changes["matmul"])
        if "attend" in changes:
            implied["attend_selected"] = functools.partial(composed.attend_gathered, changes["attend"])
        if changes.keys() & {"matmul", "experts"}:
            implied |= {"arrange": keep_plain, "reads_arena": False}
        return dataclasses.replace(self, **implied | changes, base=self, changed=frozenset(changes))

    @property
    def root(self) -> "Backend":
        """The backend that this one was first made from."""
        return self.base.root if self.base else self

    def offering(self, parts: frozenset[str]) -> Iterator["Backend"]:
        """This backend and its bases, nearest first, but for those that changed none of `parts`."""
        if not self.base or self.changed & parts:
            yield self
        if self.base:
            yield from self.base.offering(parts)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Backend {self.name}>"
