"""Checks for the values that users type. Each error names the value and says what it must be.

A function's argument is checked by a call, such as `integer`. A dataclass of options declares each field's
check in its annotation, and `parse` has pydantic apply them.
"""

import difflib
import functools
import io
import json
import math
import numbers
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from mkd.errors import MkdError, OptionError

_Parsed = TypeVar("_Parsed")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    """`value` as one of `allowed`, in any letter case."""
    if isinstance(value, str) and (word := value.strip().lower()) in allowed:
        return word
    raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")


def integer(
    name: str, value: object, low: int, high: float = math.inf, error: type[MkdError] = OptionError
) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise error(f"{name} must be {integers(low, high).description}, not {value!r}")


def number(name: str, value: object, low: float, high: float, error: type[MkdError] = OptionError) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= cast(float, value) <= high:
        return float(value)
    raise error(f"{name} must be {reals(low, high).description}, not {value!r}")


def flag(name: str, value: object, error: type[MkdError] = OptionError) -> bool:
    if isinstance(value, bool):
        return value
    raise error(f"{name} must be true or false, not {value!r}")


def byte_size(name: str, value: object) -> int:
    """A count of bytes, given as an integer or as text such as "2GiB" or "500 MB"."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", value.strip().lower())
    if not match or match[2] not in _UNITS:
        raise OptionError(f'{name} must be a number of bytes or a size such as "2GiB", not {value!r}')
    return integer(name, int(float(match[1]) * _UNITS[match[2]]), 1)


def byte_size_or_zero(name: str, value: object) -> int:
    is_zero = type(value) in (int, str) and re.fullmatch(r"0+\s*([kmgt]i?)?b?", str(value).strip().lower())
    return 0 if is_zero else byte_size(name, value)


def known_names(
    what: str, given: Iterable[str], known: Collection[str], error: type[MkdError] = OptionError
) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(known)}"
            raise error(f"unknown {what} {name!r}; {hint}")


Flag = Annotated[bool, pydantic.Field(strict=True, description="true or false")]
Integer = Annotated[
    pydantic.StrictInt,
    pydantic.BeforeValidator(lambda value: int(value) if isinstance(value, np.integer) else value),
]


def integers(low: int, high: float = math.inf) -> Any:
    if high == math.inf:
        return pydantic.Field(ge=low, description=f"an integer of at least {low}")
    return pydantic.Field(ge=low, le=high, description=f"an integer from {low} to {high}")


def reals(low: float, high: float) -> Any:
    return pydantic.Field(strict=True, ge=low, le=high, description=f"a number from {low:g} to {high:g}")


def checked_by(check: Callable[..., Any], *arguments: Any) -> pydantic.GetPydanticSchema:
    """For a field that is whatever `check(name, value, *arguments)` returns. Its type is not looked into."""
    schema = core_schema.with_info_plain_validator_function(
        lambda value, field: check(field.field_name, value, *arguments)
    )
    return pydantic.GetPydanticSchema(lambda *_: schema)


_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def parse(kind: type[_Parsed], what: str, given: Mapping[str, Any], error: type[MkdError]) -> _Parsed:
    """A dataclass from its fields' values. None stands for the default."""
    known_names(what, given, kind.__annotations__, error)
    try:
        return _adapter(kind).validate_python({name: one for name, one in given.items() if one is not None})
    except pydantic.ValidationError as refusal:
        first = refusal.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), MkdError):
        raise cause
    name = str(first["loc"][0])
    wanted = FieldInfo.from_annotation(kind.__annotations__[name]).description
    raise error(f"{name} must be {wanted}, not {reprlib.repr(first['input'])}")


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A text file as editors save it: UTF-8 or UTF-16, perhaps with a byte order mark, and any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(Path(path).read_bytes()))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from None
