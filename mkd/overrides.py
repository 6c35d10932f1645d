"""Exceptions to a precision: which paths take another format, by the first pattern that matches."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from mkd.errors import OptionError
from mkd.formats import CachePolicy, KvFormat, Simulated, WeightFormat, kv_format, weight_format
from mkd.formats.conformance import check_declaration
from mkd.formats.kv import KV_FORMATS
from mkd.formats.simulated import SimulatedKv, SimulatedWeights
from mkd.formats.weights import INT4_GROUPS, WEIGHT_FORMATS, FourBit

Choice = str | WeightFormat | KvFormat | Simulated

# Such as "int4-128", for a group that is not the precision's own.
_WITH_GROUP = {
    f"{name}-{group}": weight_format(name, group)
    for name in WEIGHT_FORMATS
    for group in INT4_GROUPS
    if isinstance(weight_format(name), FourBit)
}
_NAMES = tuple(dict.fromkeys([*WEIGHT_FORMATS, *KV_FORMATS, *_WITH_GROUP]))


class Overrides(dict[str, Choice]):
    """A dictionary that cannot change, and whose order counts.

    A pattern passes over what its format cannot hold, so "layers.3.*" with uint4 leaves that layer's cache.
    """

    def __init__(self, rules: Iterable[tuple[str, Choice]] = (), wide: str = "f32") -> None:
        super().__init__(rules)
        self.wide = wide  # the float format in which simulated ones are stored

    @classmethod
    def parse(cls, given: Any) -> "Overrides":
        if isinstance(given, Overrides):
            return given
        if not isinstance(given, Mapping | None):
            raise OptionError(f"overrides must be a dictionary from patterns to formats, not {given!r}")
        return cls(_rule(pattern, choice) for pattern, choice in (given or {}).items())

    def for_matrix(self, path: str, group: int, *, only_by_name: bool = False) -> WeightFormat | None:
        """With `only_by_name`, a pattern counts only if it ends in the path's own last word."""
        for pattern, choice in self.items():
            if matches(pattern, path, only_by_name) and (format := self.as_weight_format(choice, group)):
                return format
        return None

    def for_cache(self, path: str) -> KvFormat | None:
        for pattern, choice in self.items():
            if matches(pattern, path) and (format := self.as_kv_format(choice)):
                return format
        return None

    def as_weight_format(self, choice: Choice, group: int) -> WeightFormat | None:
        if isinstance(choice, CachePolicy):
            return None
        if isinstance(choice, Simulated):
            return SimulatedWeights(choice, weight_format(self.wide))
        if isinstance(choice, str):
            return weight_format(choice, group) if choice in WEIGHT_FORMATS else _WITH_GROUP.get(choice)
        return choice if isinstance(choice, WeightFormat) else None

    def as_kv_format(self, choice: Choice) -> KvFormat | None:
        if isinstance(choice, Simulated):
            return SimulatedKv(choice, kv_format(self.wide))
        if isinstance(choice, str):
            return KV_FORMATS.get(choice)
        return choice if isinstance(choice, KvFormat) else None

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Mapping) and list(self.items()) == list(other.items())
        return is_alike and self.wide == getattr(other, "wide", self.wide)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Overrides, (list(self.items()), self.wide)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("overrides cannot change; make a new Precision")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def matches(pattern: str, path: str, only_by_name: bool = False) -> bool:
    is_named = pattern.rpartition(".")[2] == path.rpartition(".")[2]
    return (is_named or not only_by_name) and fnmatch.fnmatchcase(path, pattern)


def _rule(pattern: Any, choice: Any) -> tuple[str, Choice]:
    if not isinstance(pattern, str) or not pattern.strip():
        raise OptionError(f"an override's pattern must be text such as 'layers.0.*', not {pattern!r}")
    pattern = pattern.strip()
    if isinstance(choice, Mapping):
        raise OptionError(
            f"the override {pattern!r} is a table, and not a format; in TOML, put the whole pattern in "
            'quotes, as in "layers.0.q" = "int8"'
        )
    if isinstance(choice, WeightFormat | KvFormat):
        check_declaration(choice)
        named: dict[Choice, str] = {format: name for name, format in _WITH_GROUP.items()}
        return pattern, named.get(choice, choice)
    if isinstance(choice, Simulated):
        return pattern, choice
    if not isinstance(choice, str) or choice.strip().lower() not in _NAMES:
        raise OptionError(
            f"the override {pattern!r} must be one of {', '.join(_NAMES)}, or a format from mkd.formats, "
            f"not {choice!r}"
        )
    return pattern, choice.strip().lower()
