"""Typed access to a config.json, so that a bad value is named instead of crashing something later."""

import sys
from collections.abc import Mapping
from typing import Any

from mkd.base import validate
from mkd.errors import CheckpointError

_REQUIRED: Any = object()


class Fields:
    """One object of a config.json, whose values are checked as they are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        """A null counts as absent."""
        value = self._values.get(name)
        if value is None and default is _REQUIRED:
            raise CheckpointError(f"config.json has no {name}")
        return default if value is None else value

    def integer(self, name: str, default: Any = _REQUIRED, low: int = 1) -> int:
        return validate.integer(f"config.json's {name}", self.get(name, default), low, 2**31, CheckpointError)

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        value = self.get(name, default)
        return validate.number(f"config.json's {name}", value, sys.float_info.min, 1e30, CheckpointError)

    def optional_integer(self, name: str) -> int | None:
        return None if self.get(name) is None else self.integer(name)

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def flag(self, name: str, default: bool = False) -> bool:
        return validate.flag(f"config.json's {name}", self.get(name, default), CheckpointError)

    def section(self, name: str) -> dict[str, Any]:
        section = self.get(name, {})
        if not isinstance(section, dict):
            raise CheckpointError(f"config.json's {name} must be an object, not {section!r}")
        return section

    def texts(self, name: str) -> list[str]:
        texts = self.get(name, [])
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise CheckpointError(f"config.json's {name} must be a list of strings, not {texts!r}")
        return texts

    def layers_of_kind(
        self, name: str, layers: int, wanted: tuple[str, ...], others: tuple[str, ...]
    ) -> tuple[int, ...]:
        """From a list, or a string, with an entry for each layer."""
        kinds = self.get(name)
        if (
            not isinstance(kinds, list | str)
            or len(kinds) != layers
            or any(kind not in wanted + others for kind in kinds)
        ):
            raise CheckpointError(
                f"config.json's {name} must say {wanted[0]} or {others[0]} for {layers} layers"
            )
        return tuple(layer for layer, kind in enumerate(kinds) if kind in wanted)

    def only(self, name: str, *supported: Any) -> None:
        """Refuse any value but `supported`. An absent field passes."""
        value = self.get(name)
        if value is not None and value not in supported:
            raise CheckpointError(f"config.json sets {name} to {value!r}, which mkd does not support")
