"""Equal values as one object, so that on every step `jit` can compare its static arguments by identity."""

import functools
from collections.abc import Hashable
from typing import TypeVar, cast

_Value = TypeVar("_Value", bound=Hashable)


@functools.cache
def _first_equal(value: Hashable) -> Hashable:
    return value


def interned(value: _Value) -> _Value:
    return cast(_Value, _first_equal(value))
