"""A call's arguments as JSON text, from the forms in which models write them. None means no call."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from mkd.text.chat.parameters import Parameters
from mkd.text.chat.plain_data import DEEPEST
from mkd.text.schemas.schema import TYPES, type_of

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}  # and so some templates do
_LONGEST_PYTHON_LITERAL = 10_000


def _not_json(text: str) -> NoReturn:
    raise ValueError(text)


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _not_json(text)


_JSON = json.JSONDecoder(parse_constant=_not_json, parse_float=_finite, strict=False)


def _decoded(text: str) -> Any:
    """Raises ValueError for what is not JSON, or is nested too deep for a history to take back."""
    try:
        value = _JSON.decode(text)
    except RecursionError:
        _not_json(text)
    level = [value]
    for _ in range(DEEPEST):
        containers = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        if not (level := [item for items in containers for item in items]):
            return value
    _not_json(text)


def as_an_object(text: str) -> str | None:
    """As the model wrote it, so that it renders back to the same tokens."""
    try:
        value = _decoded(text)
    except ValueError:
        return None
    if not isinstance(value, dict):
        return None
    try:
        json.loads(text)
    except ValueError:  # a string holds a raw line break, which a client's parser would refuse
        return json.dumps(value, ensure_ascii=False)
    return text


def of_a_named_call(text: str, tools: Mapping[str, Parameters]) -> tuple[str, str] | None:
    """The name too, from an object that holds both."""
    if not (members := _members(text)):
        return None
    if "function" in members and members.keys() <= {"function", "type", "id"}:  # as in OpenAI's messages
        members = _members(members["function"]) or {}
    name = _JSON.decode(members.get("name", "null"))
    field = "parameters" if members.keys() == {"name", "parameters"} else "arguments"
    others = members.keys() - {"name", field}
    if not isinstance(name, str) or (field not in members and others - {"type", "id"}):
        return None  # its arguments are under another name
    written = members.get(field, "null")
    if written.startswith('"'):
        written = _JSON.decode(written).strip()
    if (found := as_an_object("{}" if written in ("null", "") else written)) is None:
        return None
    # Models add keys of their own, such as a label. But an argument that is put there would be lost.
    misplaced = others & tools[name].keys if name in tools else set()
    return None if misplaced - json.loads(found).keys() else (name, found)


def _members(text: str) -> dict[str, str] | None:
    """Each value as it was written. None unless this is an object with no key twice."""
    if as_an_object(text) is None:
        return None
    at, texts = 1, []
    while text[at := _BETWEEN_VALUES.match(text, at).end()] != "}":  # type: ignore[union-attr]
        end = _JSON.raw_decode(text, at)[1]
        texts.append(text[at:end])
        at = end
    members = dict(zip(map(_JSON.decode, texts[::2]), texts[1::2], strict=True))
    return members if 2 * len(members) == len(texts) else None


def of_bare_values(pairs: list[tuple[str, str]], tool: Parameters | None) -> str | None:
    written = dict(pairs)
    # A named key with two values may have been quoted within one. Of any other, the last stands, as in JSON.
    if any(written[key] != text for key, text in pairs if not tool or key in tool.keys):
        return None
    return json.dumps({key: _typed(key, text, tool) for key, text in written.items()}, ensure_ascii=False)


def _typed(key: str, text: str, tool: Parameters | None) -> Any:
    """Strings are written bare and all else as JSON, so only the schema can tell "5" from 5."""
    types = (tool.types(key) if tool else None) or TYPES
    readings = [text]
    try:
        value = _decoded(_AS_PYTHON_PRINTS.get(text.strip(), text))
        readings.insert(1 if isinstance(value, str) else 0, value)
    except ValueError:
        if "string" not in types:
            readings += _as_python_literal(text)
    typed = [one for one in readings if type_of(one) in types]
    if len(typed) > 1 and tool:
        return next((one for one in typed if tool.allow(key, one)), typed[0])
    return (typed or readings)[0]


def _as_python_literal(text: str) -> list[Any]:
    """A list or a dictionary with single quotes, say."""
    if len(text) > _LONGEST_PYTHON_LITERAL:
        return []
    try:
        return [_decoded(json.dumps(ast.literal_eval(text.strip())))]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []
