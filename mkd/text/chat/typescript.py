"""Tools as the TypeScript-like declarations on which Kimi K2.5 and later were trained.

The layout is Moonshot's, oddities included: Python's literals, and `interface` for any definition.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_INDENT = "  "
_LIMITS = {"string": ("maxLength", "minLength", "pattern"), "array": ("maxItems", "minItems")}
_LIMITS |= dict.fromkeys(["number", "integer"], ("maximum", "minimum"))
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_IN_A_UNION |= {name: name for name in ("string", "number", "boolean", "null")}


def declarations(tools: Sequence[Any]) -> str | None:
    """None if a schema has no such form. The template then lists JSON, as with Moonshot's code."""
    try:
        functions = [_Function(tool.get("function", tool)).declaration() for tool in tools]
    except (LookupError, TypeError, AttributeError):
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n"


class _Function:
    """Writes one tool's declaration, and collects the definitions that it refers to."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self._function = function
        self._definitions: dict[str, Any] = {}
        self._refers_to_itself = False

    def declaration(self) -> str:
        parameters = self._function.get("parameters") or {}
        argument, lines = self._object(parameters, ""), []
        if self._refers_to_itself:
            fields = [self._field(parameters, name, _INDENT) for name in parameters.get("properties", {})]
            argument, lines = "parameters", [f"interface parameters {_braced(fields, '')}"]
        for name, schema in list(self._definitions.items()):
            lines.append(
                f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}"
            )
        signature = f"type {self._function['name']} = (_: {argument}) => any;"
        return "\n".join([*lines, _comment(self._function.get("description"), "") + signature])

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or not schema:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(choice, indent) for choice in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(
                f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"]
            )
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_IN_A_UNION[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            items, inner = schema.get("items") or {}, indent + _INDENT
            if notes := _notes(items, inner):
                return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
            return f"Array<{self._type(items, indent)}>"
        return "number" if kind == "integer" else str(kind)

    def _reference(self, path: str) -> str:
        if path == "#":
            self._refers_to_itself = True
            return "parameters"
        name = path.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise KeyError(path)
        return name

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        required, inner = set(schema.get("required", [])), indent + _INDENT
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _field(self, owner: Mapping[str, Any], name: str, indent: str) -> str:
        schema = owner["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = (
                repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{indent}// Default: {shown}\n"
        mark = "" if name in owner.get("required", []) else "?"
        return f"{notes}{indent}{name}{mark}: {self._type(schema, indent)}"


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    is_simple = not schema.keys() & {"$ref", "anyOf", "enum"}
    names = _LIMITS.get(str(schema.get("type")), ()) if is_simple else ()
    limits = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
