"""A backend is a value with one function for each operation. `mkd.backends.xla` has their signatures."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from mkd.activation import SILU, Activation
from mkd.backends import composed
from mkd.base import validate
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, WeightFormat
from mkd.formats.pages import ATTENTION_OPTIONS


class Declined(OptionError):
    """Raise this from an operation that cannot take its operands, with the reason.

    Operations are traced before a model loads. What a backend declines goes to the one it was made from.
    """


def with_activation(experts: Callable[..., Array], activation: Activation) -> Callable[..., Array]:
    """An `experts` with no parameter of that name has SiLU built in, and declines any other."""
    if "activation" in inspect.signature(experts).parameters:
        return partial(experts, activation=activation)
    if activation != SILU:
        raise Declined("its experts function has no `activation` parameter")
    return experts


def keep_plain(matrix: Matrix) -> Matrix:
    return matrix


def runs_anywhere(devices: Sequence[Any]) -> None:
    pass


class Fused(NamedTuple):
    """Products that save launches. With these, matrices that share an input are joined at load."""

    # `matmul`, but with a leading axis of parts that it has yet to add up, which a norm does for free.
    matmul_in_parts: Callable[[Array, Matrix], Array]
    # `experts` for a joined gate and up. It is also told how many experts there are on all devices.
    experts: Callable[..., Array]


class Traits(NamedTuple):
    """What suits the devices and kernels of a built-in backend, and so of any that is made from it."""

    wide_format: str = "f32"  # in which it stores simulated formats
    fewest_rows: int = 1  # to which a decode step is padded
    rounds_all_reduces: bool = True  # to bfloat16, where it rounds activations as far
    reads_stacked_vectors: bool = False  # so a decode step is given them as a few arrays
    # It follows a `Matrix`'s column order and simulated activations. Otherwise its input comes that way.
    prepares_inputs: bool = False
    needs_self_check: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    """Each instance is its own compilation key, so a changed function is never served an old compilation."""

    name: str
    matmul: Callable[[Array, Matrix], Array]
    experts: Callable[..., Array]
    write: Callable[..., tuple[Pages, Array]]
    attend: Callable[..., Any]
    attention_options: frozenset[str]  # the options of `Rows` that `attend` honours
    route: Callable[..., tuple[Array, Array]]
    select: Callable[..., tuple[Array, Array]]
    delta_rule: Callable[..., tuple[Array, Array]]
    sinkhorn: Callable[..., Array]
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
    # The built-in backends set these.
    fused: Fused | None = None
    # `(q, latents, factors, k_up, v_up, rows, scale)`: latent attention and both its up-projections, for long
    # chunks. `q` is [rows, queries, heads, nope + rope], and the result [rows, queries, heads, value]. Each
    # latent is what the pages hold, times the `factors` of its columns unless those are None.
    attend_expanded: Callable[..., Array] | None = None
    traits: Traits = dataclasses.field(default_factory=Traits)
    require: Callable[[Sequence[Any]], None] = runs_anywhere  # raises OptionError for other devices
    # `replace` sets these.
    base: "Backend | None" = None
    changed: frozenset[str] = frozenset()

    def replace(self, *, adds_key_centres: bool = False, **changes: Any) -> "Backend":
        """A new backend with some parts replaced, and with them whatever rests on those.

        So a new `matmul` serves the experts too and gets its matrices in the plain layout, and a new `attend`
        is given no options, unless you also replace those. `adds_key_centres` adds the option "key_centre".
        """
        self._check(changes)
        changes.setdefault("name", f"modified {self.name}")
        new = dataclasses.replace(self, **changes, base=self)
        following = {
            part: value for part, rests_on, value in _dependent_parts(new) if rests_on & changes.keys()
        }
        new = dataclasses.replace(new, **following | changes)
        options = frozenset(new.attention_options)
        if adds_key_centres:
            options |= {"key_centre"}
        return dataclasses.replace(new, attention_options=options, changed=frozenset(changes))

    def _check(self, changes: dict[str, Any]) -> None:
        settable = [field.name for field in dataclasses.fields(self) if field.name not in ("base", "changed")]
        validate.known_names("part of a backend", changes, settable)
        for name, value in changes.items():
            may_be_none = name == "attend_expanded" and value is None
            if callable(getattr(self, name)) and not callable(value) and not may_be_none:
                raise OptionError(f"a backend's {name} must be a function, not {value!r}")
        options = changes.get("attention_options", ())
        if not isinstance(options, set | frozenset | list | tuple):
            raise OptionError(f"a backend's attention_options must be a set of names, not {options!r}")
        validate.known_names("attention option", options, sorted(ATTENTION_OPTIONS))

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


def _dependent_parts(backend: Backend) -> list[tuple[str, set[str], Any]]:
    """Each with the parts that it rests on, and what it becomes when one of those is replaced."""
    # Cached keys are no weights, so a user's own matmul is not asked to take them.
    select = partial(composed.select_by_blocks, backend.root.matmul, backend.row_sum)
    sinkhorn = partial(composed.sinkhorn_by_sweeps, backend.exp, backend.row_sum)
    return [
        ("experts", {"matmul"}, partial(composed.experts_by_tiles, backend.matmul)),
        ("arrange", {"matmul", "experts"}, keep_plain),
        ("fused", {"matmul", "experts"}, None),
        ("attend_expanded", {"matmul", "attend"}, None),
        ("attention_options", {"attend"}, frozenset()),
        ("add_norm", {"rms_norm"}, partial(composed.add_then_norm, backend.rms_norm)),
        ("route", {"exp", "row_sum"}, partial(composed.route_by_sorting, backend.exp, backend.row_sum)),
        ("sinkhorn", {"exp", "row_sum"}, sinkhorn),
        ("select", {"page_layout", "row_sum"}, select),
    ]
