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


def takes_no_shares(*operands: Any) -> tuple[Array, Array]:
    raise Declined("a cache that is split by tokens needs its attend_share or attend_selected_share")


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
    route: Callable[..., tuple[Array, Array]]
    select: Callable[..., tuple[Array, Array]]
    rms_norm: Callable[[Array, Array, float], Array]
    add_norm: Callable[..., tuple[Array, Array]]
    rotate: Callable[[Array, Array, Array, bool], Array]
    exp: Callable[[Array], Array]
    row_sum: Callable[[Array], Array]
    # How it wants its operands.
    fastest_activations: Callable[[WeightFormat, str, str], str]
    page_layout: Callable[[str, KvFormat], tuple[Any, bool]]
    empty: Callable[[tuple[int, ...], Any], Array]
    arrange: Callable[[Matrix], Matrix] = keep_plain
    # With this, matrices that share an input are joined at load. It is `experts` for a joined gate and up.
    joined_experts: Callable[..., Array] | None = None
    # `matmul`, but with a leading axis of parts that it has yet to add up, which `route` can do for free.
    matmul_in_parts: Callable[[Array, Matrix], Array] | None = None
    rounds_all_reduces: bool = True  # to bfloat16, where it rounds activations as far
    reads_stacked_vectors: bool = False  # so a decode step is given them as a few arrays
    fewest_rows: int = 1  # to which a decode step is padded
    wide_format: str = "f32"  # in which it stores simulated formats
    reads_arena: bool = False
    reads_column_order: bool = False  # of a `Matrix`; otherwise it is given its input in that order
    # Where it can run.
    require: Callable[[Sequence[Any]], None] = runs_anywhere  # raises OptionError for other devices
    needs_self_check: bool = False
    # Set by `replace`.
    base: "Backend | None" = None
    changed: frozenset[str] = frozenset()
    # For a cache that is split by tokens.
    attend_share: Callable[..., tuple[Array, Array]] = takes_no_shares
    attend_selected_share: Callable[..., tuple[Array, Array]] = takes_no_shares
    # Whether attention reads `Rows.key_centre`. Otherwise it is given a wide copy of pages that have one.
    adds_key_centres: bool = False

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
        if "rms_norm" in changes:
            implied["add_norm"] = functools.partial(composed.add_then_norm, changes["rms_norm"])
        if "attend" in changes:
            implied["attend_selected"] = functools.partial(composed.attend_gathered, changes["attend"])
            implied["attend_share"] = (
                takes_no_shares  # the base's would pass over the new function in silence
            )
        if changes.keys() & {"attend", "attend_selected"}:
            implied["attend_selected_share"] = takes_no_shares
        if changes.keys() & {"attend", "attend_share"}:
            implied["adds_key_centres"] = False
        if "attend_share" in changes:
            implied["attend_selected_share"] = functools.partial(
                composed.attend_gathered_share, changes["attend_share"]
            )
        if changes.keys() & {"matmul", "experts"}:
            implied |= {
                "arrange": keep_plain,
                "reads_arena": False,
                "joined_experts": None,
                "matmul_in_parts": None,
            }
        exp, row_sum = changes.get("exp", self.exp), changes.get("row_sum", self.row_sum)
        if changes.keys() & {"exp", "row_sum"}:
            implied["route"] = functools.partial(composed.route_by_sorting, exp, row_sum)
        if changes.keys() & {"page_layout", "row_sum"}:
            # Cached keys are no weights, so a user's own matmul is not asked to take them.
            implied["select"] = functools.partial(composed.select_by_blocks, self.root.matmul, row_sum)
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
