"""Reading a dialect's tool calls from marked text. A tag that is a token counts only as that token."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from mkd.text import marks
from mkd.text.chat.dialects import TAG, Dialect
from mkd.text.chat.tools import NAME, Tool, alternatives

_FIELDS = {
    "$name": f"(?P<name>{NAME})",
    "$index": r"(?P<index>\d+)",
    "$key": r"(?P<key>[^<>\n\ud800-\ud802]+)",
}
_TYPES = {"null": (type(None),), "boolean": (bool,), "integer": (int,), "number": (int, float)}
_TYPES |= {"array": (list,), "object": (dict,)}
_AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}  # and so some templates do


class Parsed(NamedTuple):
    name: str
    arguments: str
    id: str  # or "" if the dialect has none
    end: int


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json, strict=False)


class CallParser:
    def __init__(self, dialect: Dialect, tools: Mapping[str, Tool], as_marked: Callable[[str], str]) -> None:
        """`as_marked` gives a tag as it appears in marked text."""
        self.dialect, self._tools, self._as_marked = dialect, tools, as_marked
        head, tail = re.split(r"\$json|\$arguments", dialect.call)
        opener = dialect.tags[0]
        self.openers = [as_marked(opener), *filter(None, dialect.other_openers)]
        # An opener is matched by the reader, so the first call's pattern starts after it.
        self._first = self._pattern((dialect.before + head).removeprefix(opener))
        self._later = self._pattern(dialect.between + head)
        self._argument, self._tail = self._pattern(dialect.argument), self._pattern(tail)
        self.closer = self._pattern(dialect.after)

    def parse(self, text: str, is_first: bool) -> Parsed | None:
        """The call with which `text` starts, if it is whole and well formed."""
        if not (head := (self._first if is_first else self._later).match(text)):
            return None
        start = len(text) - len(text[head.end() :].lstrip())
        try:
            if "$json" in self.dialect.call:
                name, arguments, end = _json_call(text, start)
            elif self.dialect.argument:
                name, (arguments, end) = head["name"], self._tagged_arguments(head["name"], text, start)
            else:
                name, (arguments, end) = head["name"], _json_object(text, start)
        except (ValueError, RecursionError):
            return None
        if not (tail := self._tail.match(text, end)):
            return None
        id = self.dialect.id and self.dialect.id.replace("$index", head["index"]).replace("$name", name)
        return Parsed(name, marks.spelled(arguments), id, tail.end())

    def _tagged_arguments(self, name: str, text: str, end: int) -> tuple[str, int]:
        root = self._tools[name].parameters if name in self._tools else {}
        arguments = {}
        while found := self._argument.match(text, end):
            key, end = found["key"].strip(), found.end()
            kinds = [one.get("type") for one in alternatives(root.get("properties", {}).get(key), root)]
            arguments[key] = _typed(marks.spelled(found["value"]), kinds)
        return json.dumps(arguments, ensure_ascii=False, allow_nan=False), end

    def _pattern(self, layout: str) -> re.Pattern[str]:
        """Spaces are free between a layout's parts, except beside a value, where they would be part of it."""
        sides = []
        for side in re.split(r"\n?\$value\n?", layout):
            parts = re.findall(rf"{TAG}|\$[a-z]+|<?[^\s<$]+", side)
            sides.append(r"\s*".join(_FIELDS.get(part) or re.escape(self._as_marked(part)) for part in parts))
        newline = r"\n?" if "\n$value" in layout else ""
        return re.compile(
            r"\s*" * bool(sides[0]) + f"{newline}(?P<value>.*?){newline}".join(sides), re.DOTALL
        )


def _json_object(text: str, start: int) -> tuple[str, int]:
    """As the model wrote it, so that it renders back to the same tokens."""
    value, end = _JSON.raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    try:
        json.loads(text[start:end])
    except ValueError:  # a string holds a raw line break, which a client's parser would refuse
        return json.dumps(value, ensure_ascii=False), end
    return text[start:end], end


def _json_call(text: str, start: int) -> tuple[str, str, int]:
    call, end = _JSON.raw_decode(text, start)
    if (
        not isinstance(call, dict)
        or not isinstance(name := call.get("name"), str)
        or not re.fullmatch(NAME, name)
    ):
        raise ValueError("not a call")
    if "arguments" not in call and call.keys() != {"name"}:
        raise ValueError("its arguments are under another name, and would be lost")
    arguments = call.get("arguments", {})
    if isinstance(arguments, str):
        return name, _json_object(arguments.strip(), 0)[0], end
    for key in re.finditer(r'(?<!\\)"arguments"\s*:\s*', text[start:end]):
        if _JSON.raw_decode(text, start + key.end())[0] == arguments:
            return name, _json_object(text, start + key.end())[0], end
    return name, _json_object(json.dumps(arguments), 0)[0], end


def _typed(text: str, kinds: list[Any]) -> Any:
    """Strings are written bare and all else as JSON, so only the schema can tell "5" from 5."""
    try:
        value = _JSON.decode(_AS_PYTHON_PRINTS.get(text, text))
    except (ValueError, RecursionError):
        return text
    if "string" in kinds:
        return value if any(type(value) in _TYPES.get(str(kind), ()) for kind in kinds) else text
    return text if isinstance(value, str) else value
