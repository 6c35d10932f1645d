"""What a caller may ask of a reply: tools to call, and a schema to follow. The forms are OpenAI's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError
from mkd.text.chat.plain_data import bounded_copy

NAME = r"[\w.-]{1,128}"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made to one of the request's tools."""

    id: str
    name: str
    arguments: str  # a JSON object

    def to_dict(self) -> dict[str, Any]:
        """As in the `tool_calls` of a message."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any]
    is_strict: bool
    given: Mapping[str, Any]  # for the template


@dataclass(frozen=True)
class Wishes:
    """A request's tools, `tool_choice` and `response_format`, checked."""

    tools: Mapping[str, Tool]
    allowed: tuple[str, ...]  # the tools that the reply may call
    requires_a_call: bool
    allows_many_calls: bool
    holds_loose_tools: bool  # to as much of their schemas as can be enforced
    schema: Mapping[str, Any] | None  # of the answer

    @property
    def constrains_the_reply(self) -> bool:
        """From its start, and not only within calls."""
        return self.requires_a_call or self.schema is not None

    @property
    def has_a_strict_tool(self) -> bool:
        return any(self.tools[name].is_strict for name in self.allowed)

    @property
    def holds_calls(self) -> bool:
        is_restricted = len(self.allowed) < len(self.tools)
        return bool(self.tools) and (self.holds_loose_tools or self.has_a_strict_tool or is_restricted)

    @classmethod
    def parse(
        cls,
        room: int,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
        response_format: Any = None,
        hold_tool_calls: Any = None,
    ) -> "Wishes":
        tools, response_format = bounded_copy([tools, response_format], room, "the tools and response_format")
        if not isinstance(tools, list | None):
            raise RequestError("tools must be a list of functions")
        known = {tool.name: tool for tool in map(_tool, tools or [])}
        if len(known) < len(tools or []):
            raise RequestError("two tools have the same name")
        allowed, is_required, is_named = _choice(tool_choice, known)
        many = _is_on("parallel_tool_calls", parallel_tool_calls) and not is_named
        holds = _is_on("hold_tool_calls", hold_tool_calls) or is_required
        return cls(known if allowed else {}, allowed, is_required, many, holds, _schema(response_format))


def _is_on(name: str, given: Any) -> bool:
    return given is None or validate.flag(name, given, RequestError)


def _tool(given: Any) -> Tool:
    is_function = isinstance(given, dict) and given.get("type", "function") == "function"
    function = given.get("function", given) if is_function else None
    if not isinstance(function, dict):
        raise RequestError('each of the tools must be {"type": "function", "function": {"name": ..., ...}}')
    name, parameters = function.get("name"), function.get("parameters") or _NO_PARAMETERS
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise RequestError(f"a tool's name has up to 128 letters, digits, dots, - and _, unlike {name!r}")
    is_object = isinstance(parameters, dict) and parameters.get("type", "object") == "object"
    if not is_object or not isinstance(parameters.get("properties", {}), dict):
        raise RequestError(f"the parameters of the tool {name} must be the JSON schema of an object")
    if not isinstance(parameters.get("required", []), list):
        raise RequestError(f"in the parameters of the tool {name}, required must be a list")
    return Tool(name, parameters, function.get("strict") is True, given)


def _choice(choice: Any, tools: Mapping[str, Tool]) -> tuple[tuple[str, ...], bool, bool]:
    """The tools that may be called, whether one must be, and whether just one call was asked for."""
    if choice in (None, "auto", "none"):
        return () if choice == "none" else tuple(tools), False, False
    mode, names, is_named = choice, list(tools), False
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        mode, listed = (
            allowed.get(key) if isinstance(allowed, Mapping) else None for key in ("mode", "tools")
        )
        names = list(map(_name_in, listed)) if isinstance(listed, list) else [""]
    elif isinstance(choice, Mapping):
        mode, names, is_named = "required", [_name_in(choice)], True
    if mode not in ("auto", "required") or not all(names):
        raise RequestError(
            'tool_choice must be auto, none, required, {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
        )
    if mode == "required" and not (tools and names):
        raise RequestError("tool_choice asks for a call, but there are no tools")
    validate.known_names("tool in tool_choice", names, tools, RequestError)
    return tuple(dict.fromkeys(names)), mode == "required", is_named


def _name_in(choice: Any) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else ""


def _schema(given: Any) -> Mapping[str, Any] | None:
    kind = given.get("type") if isinstance(given, dict) else given and "other"
    if given is None or kind == "text":
        return None
    if kind == "json_object" and given.keys() == {"type"}:
        return {"type": "object"}
    described = given.get("json_schema") if kind == "json_schema" else None
    if not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
        raise RequestError(
            'response_format must be {"type": "text"}, {"type": "json_object"} or '
            '{"type": "json_schema", "json_schema": {"schema": {...}}}'
        )
    return described["schema"]
