"""A caller's nested values, copied within a size and a depth, so that what follows is bounded too."""

from collections.abc import Callable, Mapping
from typing import Any

from mkd.errors import ContextError, RequestError

DEEPEST = 64
_CHARACTERS_PER_VALUE = 4


def bounded_copy(value: Any, room: int, what: str) -> Any:
    """As dictionaries and lists, of at most about `room` characters."""
    left = room

    def copy(value: Any, depth: int) -> Any:
        nonlocal left
        left -= _CHARACTERS_PER_VALUE + (len(value) if isinstance(value, str) else 0)
        if left < 0:
            raise ContextError(f"{what} hold over {room} characters, far over max_context")
        if depth > DEEPEST:
            raise RequestError(f"{what} are nested more than {DEEPEST} deep")
        if hasattr(value, "model_dump") and not isinstance(value, type):
            value = value.model_dump()
        if isinstance(value, Mapping):
            return {copy(key, depth): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    return copy(value, 0)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


def with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value, key=str)}
    return [with_sorted_keys(item) for item in value] if isinstance(value, list) else value
