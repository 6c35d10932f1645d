"""What a caller may ask of a reply: tools to call, and a schema to follow. The forms are OpenAI's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError
from mkd.text.chat.plain_data import bounded_copy

NAME = r"[\w.-]{1,128}"
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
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
    name: str
    parameters: Schema
    is_strict: bool
    given: Mapping[str, Any]  # for the template


@dataclass(frozen=True)
class Wishes:
    tools: Mapping[str, Tool]
    forced: tuple[str, ...]  # the reply must call some of these, if there are any
    allows_many_calls: bool
    schema: Schema | None  # of the answer

    @property
    def needs_a_grammar(self) -> bool:
        is_strict = any(tool.is_strict for tool in self.tools.values())
        return is_strict or bool(self.forced) or self.schema is not None

    @classmethod
    def parse(
        cls,
        room: int,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
        response_format: Any = None,
    ) -> "Wishes":
        tools, response_format = bounded_copy([tools, response_format], room, "the tools and response_format")
        if not isinstance(tools, list | None):
            raise RequestError("tools must be a list of functions")
        known = {tool.name: tool for tool in map(_tool, tools or [])}
        if len(known) < len(tools or []):
            raise RequestError("two tools have the same name")
        many = parallel_tool_calls is None or validate.flag(
            "parallel_tool_calls", parallel_tool_calls, RequestError
        )
        forced, is_named = _forced(tool_choice, known), isinstance(tool_choice, Mapping)
        return cls(
            {} if tool_choice == "none" else known, forced, many and not is_named, _schema(response_format)
        )


def _tool(given: Any) -> Tool:
    is_function = isinstance(given, dict) and given.get("type", "function") == "function"
    function = given.get("function", given) if is_function else None
    if not isinstance(function, dict):
        raise RequestError('each of the tools must be {"type": "function", "function": {"name": ..., ...}}')
    name, parameters = (
        function.get("name"),
        function.get("parameters") or {"type": "object", "properties": {}},
    )
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise RequestError(f"a tool's name has up to 128 letters, digits, dots, - and _, unlike {name!r}")
    is_object = isinstance(parameters, dict) and parameters.get("type", "object") == "object"
    if not is_object or not isinstance(parameters.get("properties", {}), dict):
        raise RequestError(f"the parameters of the tool {name} must be the JSON schema of an object")
    if not isinstance(parameters.get("required", []), list):
        raise RequestError(f"in the parameters of the tool {name}, required must be a list")
    return Tool(name, parameters, function.get("strict") is True, given)


def _forced(choice: Any, tools: Mapping[str, Tool]) -> tuple[str, ...]:
    if choice in (None, "auto", "none"):
        return ()
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if choice != "required" and not isinstance(name, str):
        raise RequestError(
            'tool_choice must be auto, none, required or {"type": "function", "function": {"name": ...}}'
        )
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools")
    if name is None:
        return tuple(tools)
    validate.known_names("tool in tool_choice", [name], tools, RequestError)
    return (name,)


def _schema(given: Any) -> Schema | None:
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


def alternatives(schema: Any, root: Schema, depth: int = 4) -> list[Schema]:
    """The simple schemas of which a value matches one: each has at most one type, and no reference."""
    if not isinstance(schema, dict) or not depth:
        return [schema if isinstance(schema, dict) else {}]
    if found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", str(schema.get("$ref"))):
        definitions = root.get(found[1])
        if isinstance(definitions, dict) and found[2] in definitions:
            return alternatives(definitions[found[2]], root, depth - 1)
    if isinstance(choices := schema.get("anyOf", schema.get("oneOf")), list) and depth > 2:
        return [one for choice in choices for one in alternatives(choice, root, depth - 1)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": kind} for kind in schema["type"]]
    values = schema.get("enum", [schema["const"]] if "const" in schema else None)
    if "type" not in schema and isinstance(values, list) and all(isinstance(value, str) for value in values):
        return [schema | {"type": "string"}]
    return [schema]
