"""Checks for the values that users type, shared by engine options and sampling settings."""

import difflib
import io
import json
import math
import numbers
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, cast

from mkd.errors import MkdError, OptionError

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
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise error(f"{name} must be an integer {bounds}, not {value!r}")


def number(name: str, value: object, low: float, high: float, error: type[MkdError] = OptionError) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= cast(float, value) <= high:
        return float(value)
    raise error(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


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


def known_names(
    what: str, given: Iterable[str], known: Collection[str], error: type[MkdError] = OptionError
) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(known)}"
            raise error(f"unknown {what} {name!r}; {hint}")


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
