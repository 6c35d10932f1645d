"""A caller's JSON schema, reduced to the keywords that a grammar can enforce.

A strict schema is refused if that would change its meaning. Any other loses what cannot be enforced, and so
allows everything that it did before.
"""

import json
import math
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mkd.errors import RequestError

Node = dict[str, Any] | bool  # a reduced subschema
Branch = list[dict[str, Any]]  # a value must fit all of these, whose references and choices are already made

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
MOST_SUBSCHEMAS, LONGEST_PATTERN = 20_000, 4000
_MOST_BRANCHES, _MOST_STEPS = 512, 20_000
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_AS_PYTHON_NAMES_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_AS_PYTHON_NAMES_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}
_BEYOND_A_GRAMMAR = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_BEYOND_A_GRAMMAR |= {"$dynamicRef", "$recursiveRef", "uniqueItems", "propertyNames"}
_BEYOND_A_GRAMMAR |= {"unevaluatedItems", "unevaluatedProperties"}
_FORBID_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    **{name: [True, {}] for name in ("unevaluatedItems", "unevaluatedProperties")},
    **{name: [{}] for name in ("dependencies", "dependentRequired", "dependentSchemas")},
}


class Unenforceable(RequestError):
    """A schema that no grammar can enforce, or that passes one of the limits on size."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the schema cannot be enforced: {reason}")
        self.reason = reason


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value == int(value) and 0 <= value < 2**31


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        return False
    return True


def _are_keys(names: Any) -> bool:
    return all(isinstance(name, str) and _is_json(name) for name in names)


# Keywords that hold no subschema, each with the test of a well-formed value.
_PLAIN: dict[str, Callable[[Any], bool]] = {
    "enum": lambda value: isinstance(value, list) and _is_json(value),
    "const": _is_json,
    "required": lambda value: isinstance(value, list) and _are_keys(value),
    "pattern": lambda value: _are_keys([value]) and len(value) <= LONGEST_PATTERN,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _is_number),
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


class Schema:
    """A JSON schema with only the keywords that a grammar can enforce."""

    def __init__(self, given: Mapping[str, Any], is_strict: bool) -> None:
        self.is_strict = is_strict
        self.has_one_of = False
        self._given, self._count = given, 0
        self._definitions: dict[str, Node] = {}
        self._targets: list[Any] = []  # of references. A target's number is its name among the definitions.
        self._numbers: dict[int, int] = {}  # by a target's identity
        self.root = self._reduced(given)
        for number, target in enumerate(self._targets):  # which grows meanwhile
            self._definitions[str(number)] = self._reduced(target)

    def standalone(self, node: Node) -> dict[str, Any]:
        """With the definitions to which it may refer."""
        return {"allOf": [node], "$defs": self._definitions}

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """A value that fits all of the nodes fits one of these. `oneOf` counts as `anyOf`."""
        found: list[Branch] = []
        unfinished: list[tuple[Branch, list[Node]]] = [([], list(nodes))]
        steps = 0
        while unfinished:
            branch, pending = unfinished.pop()
            steps += 1 + len(branch) // 16 + len(pending) // 16
            if steps > _MOST_STEPS or len(found) > _MOST_BRANCHES:
                raise Unenforceable("its choices make too many combinations")
            if not pending:
                found.append(branch)
                continue
            node, *pending = pending
            if node is False:
                continue
            if node is True or any(node is part for part in branch):
                unfinished.append((branch, pending))
                continue
            pending += node.get("allOf", [])
            if "$ref" in node:
                pending.append(self._definitions[node["$ref"].rpartition("/")[2]])
            choices = [[one, other] for one in node.get("anyOf", [True]) for other in _few_of(node)]
            unfinished += [([*branch, node], pending + choice) for choice in reversed(choices)]
        return found

    def _reduced(self, given: Any) -> Node:
        self._count += 1
        if self._count > MOST_SUBSCHEMAS:
            return self._dropped(f"it has over {MOST_SUBSCHEMAS} subschemas")
        if isinstance(given, bool):
            return given
        if not isinstance(given, Mapping):
            return self._dropped(f"{given!r:.40} is no schema")
        node: dict[str, Any] = {}
        for keyword, value in _in_todays_spelling(given).items():
            if (kept := self._kept(keyword, value)) is not None or (keyword, value) == ("const", None):
                node[keyword] = kept
        self.has_one_of |= "oneOf" in node
        if given.get("nullable") is True and not self.is_strict:  # as OpenAPI allows null
            return {"anyOf": [node, {"type": ["null"]}]}
        return node

    def _kept(self, keyword: str, value: Any) -> Any:
        """None for a keyword that is left out."""
        if keyword in _BEYOND_A_GRAMMAR:
            if value not in _FORBID_NOTHING.get(keyword, []):
                self._dropped(f"a grammar cannot express {keyword!r}")
            return None
        if keyword == "format":  # by itself it only describes
            return value if self.is_strict and value in _FORMATS else None
        if keyword == "$ref":
            return self._reference(value)
        if keyword in ("items", "additionalProperties"):
            return self._reduced(value)
        if keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            if isinstance(value, list):
                return [self._reduced(one) for one in value]
        elif keyword in ("properties", "patternProperties"):
            if isinstance(value, Mapping) and _are_keys(value):
                if keyword == "patternProperties" and not all(map(_PLAIN["pattern"], value)):
                    self._dropped(f"a pattern has over {LONGEST_PATTERN} characters")
                return {key: self._reduced(one) for key, one in value.items()}
        elif keyword == "type":
            names = [str(name) for name in (value if isinstance(value, list) else [value])]
            if set(names := [_AS_PYTHON_NAMES_TYPES.get(name, name) for name in names]) <= TYPES:
                return names
        elif keyword in _COUNTS:
            if _is_count(value):
                return int(value)
        elif keyword not in _PLAIN:
            return None
        elif _PLAIN[keyword](value):
            return value
        self._dropped(f"its {keyword} is malformed or too large: {value!r:.40}")
        return None

    def _reference(self, reference: Any) -> str | None:
        target: Any = self._given
        try:
            start, *path = urllib.parse.unquote(reference).split("/")
            if start != "#":
                raise KeyError(start)
            for step in path:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError, AttributeError):
            self._dropped(f"{reference!r:.80} is no path within it")
            return None
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[id(target)]}"

    def _dropped(self, reason: str) -> bool:
        if self.is_strict:
            raise Unenforceable(reason)
        return True


def _few_of(node: dict[str, Any]) -> list[Node]:
    choices: list[Node] = node.get("oneOf", [True])
    if len(choices) * len(node.get("anyOf", [True])) > _MOST_BRANCHES:
        raise Unenforceable("its choices make too many combinations")
    return choices


def _in_todays_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drafts 4 to 7 have other forms for tuples and exclusive bounds. Some clients send null for no value."""
    schema = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
    return names.get(type(value), "object")


def types_of(branch: Branch) -> set[str]:
    """Every integer is a number, so "number" comes with "integer"."""
    types = set(TYPES)
    for part in branch:
        if "type" in part:
            types &= {*part["type"], "integer"} if "number" in part["type"] else {*part["type"]}
        for values in listed_values([part]):
            types &= {type_of(value) for value in values}
    return types


def listed_values(branch: Branch) -> list[list[Any]]:
    """A value must be in each of these lists."""
    constants = [[part["const"]] for part in branch if "const" in part]
    return constants + [part["enum"] for part in branch if "enum" in part]


def bounds(branch: Branch, what: str) -> tuple[int, int | None]:
    """The least and the most of "Length" or "Items"."""
    least = max((part.get(f"min{what}", 0) for part in branch), default=0)
    return least, min((part[f"max{what}"] for part in branch if f"max{what}" in part), default=None)


def required_keys(branch: Branch) -> list[str]:
    return list(dict.fromkeys(key for part in branch for key in part.get("required", [])))


def named_keys(branch: Branch) -> list[str]:
    """The required ones first."""
    described = [key for part in branch for key in part.get("properties", {})]
    return list(dict.fromkeys(required_keys(branch) + described))


def nodes_of_key(branch: Branch, key: str | None) -> list[Node]:
    """What the key's value must fit, less any `patternProperties`. None is any unnamed key."""
    nodes = []
    for part in branch:
        if key in part.get("properties", {}):
            nodes.append(part["properties"][key])
        elif "additionalProperties" in part and "patternProperties" not in part:
            nodes.append(part["additionalProperties"])
    return nodes


def nodes_of_item(branch: Branch, index: int) -> list[Node]:
    return [
        part["prefixItems"][index] if index < len(part.get("prefixItems", [])) else part.get("items", True)
        for part in branch
    ]
