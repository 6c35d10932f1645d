"""The JSON texts that fit a schema, with an object's keys in any order.

llguidance's own translation fixes that order, so a model that starts with a later key could never give an
earlier one. It is used here for strings and numbers, and for what only a strict schema needs.
"""

import decimal
import functools
import json
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from mkd.text.schemas.lark import Compiled, Rules, one_of, quoted
from mkd.text.schemas.schema import (
    TYPES,
    Branch,
    Node,
    Schema,
    Unenforceable,
    bounds,
    listed_values,
    named_keys,
    nodes_of_item,
    nodes_of_key,
    required_keys,
    type_of,
    types_of,
)

# Where an object may have keys that its schema does not name. "last" is after the required ones.
OtherKeys = Literal["anywhere", "last", "never"]

# Given a free choice of spaces, a small model may write them for ever.
_COMMA, _COLON = "/, ?/", "/: ?/"
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LAYOUT |= {"json_allow_general_unicode_escapes": True}
_HEX = "[0-9a-fA-F]"
_CODE_POINT = (
    rf"[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_ANY_OF_TYPE = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]{0,199})/",
    "number": r"/-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[0-9]{1,2}))?/",  # always finite
    "string": rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u({_CODE_POINT})))*"/',
}
# With only the escapes that JSON needs, or a named key could pass for another.
_KEY = r'/"([^"\\\x00-\x1f]|\\(["\\bfnrt]|u00[01][0-9a-f]|u007f))*"/'
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LIMITS = {"string": ("minLength", "maxLength", "pattern", "format"), "integer": _OF_NUMBERS}
_LIMITS |= {"number": _OF_NUMBERS}
_UNSATISFIABLE = "Unsatisfiable"  # in llguidance's error
_OF_WHOLE_OBJECTS = ("patternProperties", "minProperties", "maxProperties")
_TRACKED_KEYS, _MOST_KEYS = 64, 500  # a rule's parameter has 64 bits, and the parser's rows a limit
_DEEPEST, _MOST_CHARACTERS, _MOST_SECONDS = 32, 4 << 20, 10


class JsonGrammar:
    """Each method gives an expression, or None if no value fits. It may add rules that it needs."""

    def __init__(self, rules: Rules, schema: Schema, started: float) -> None:
        """`started` is by `time.monotonic`. It is shared by all the schemas of a request."""
        self.rules, self.schema, self._started = rules, schema, started
        self._values: dict[tuple[int, ...], str | None] = {}  # by their nodes' identities
        self._depth = 0

    def value(self, nodes: Iterable[Node]) -> str | None:
        nodes = [node for node in nodes if node is not True and node != {}]
        if (key := tuple(map(id, nodes))) in self._values:
            return self._values[key]
        if nodes and self._depth >= _DEEPEST:
            return self._beyond_us(nodes)
        name = self._values[key] = self.rules.new_name()  # first, since a schema may hold itself
        self._depth += 1
        try:
            choices = [one for branch in self.schema.branches(nodes) for one in self.choices(branch, TYPES)]
        except Unenforceable:
            self._require_room()
            choices = list(filter(None, [self._beyond_us(nodes)]))
        finally:
            self._depth -= 1
        self.rules.define(name, one_of(choices) if choices else self.rules.terminal('"a" & "b"'))
        self._values[key] = name if choices else None
        return self._values[key]

    def choices(self, branch: Branch, types: Collection[str]) -> list[str]:
        """For the branch's values of these types."""
        self._require_room()
        types = types_of(branch).intersection(types)
        if listed_values(branch):
            return list(filter(None, [self._listed(branch, types)]))
        if "number" in types:
            types.discard("integer")
        containers = {"array": self._array, "object": self.object}
        found = (
            containers[one](branch) if one in containers else self.scalar(branch, one)
            for one in sorted(types)
        )
        return list(filter(None, found))

    def scalar(self, branch: Branch, kind: str) -> str | None:
        limits = [{name: part[name] for name in _LIMITS.get(kind, ()) if name in part} for part in branch]
        if not any(limits):
            return self.rules.terminal(_ANY_OF_TYPE[kind])
        try:
            return self._translated({"allOf": [{"type": kind}, *filter(None, limits)]})
        except Unenforceable:
            if self.schema.is_strict:
                raise
        # A pattern with lookarounds, say, or a divisor with too many digits.
        simpler = [{name: one[name] for name in one.keys() - {"pattern", "multipleOf"}} for one in limits]
        return self.scalar(simpler if simpler != limits else [], kind)

    def object(self, branch: Branch, others: OtherKeys = "anywhere") -> str | None:
        if not self.has_plain_keys(branch):
            return self._beyond_us([{"type": ["object"]}, *branch])
        members = self.members(branch, functools.partial(self.pair, branch), _COMMA, others)
        return members and self.rules.rule(f'"{{" {members} "}}"')

    def pair(self, branch: Branch, key: str | None) -> str | None:
        """None is any key that the branch does not name."""
        if not (value := self.value(nodes_of_key(branch, key))):
            return None
        if key is not None:
            return f"{quoted(quoted(key))} {_COLON} {value}"
        if not (named := [quoted(quoted(one)) for one in named_keys(branch)]):
            return f"{self.rules.terminal(_ANY_OF_TYPE['string'])} {_COLON} {value}"
        return f"{self.rules.terminal(f'{_KEY} & ~{one_of(named)}')} {_COLON} {value}"

    def has_plain_keys(self, branch: Branch) -> bool:
        """Whether `members` can do all that is asked of it."""
        if len(named_keys(branch)) > _MOST_KEYS:
            return False
        has_more = any(name in part for part in branch for name in _OF_WHOLE_OBJECTS)
        return not self.schema.is_strict or not (has_more or len(required_keys(branch)) > _TRACKED_KEYS)

    def members(
        self, branch: Branch, pair: Callable[[str | None], str | None], separator: str, others: OtherKeys
    ) -> str | None:
        """An object's pairs in any order. The rules' parameter has a bit for each key written."""
        required = required_keys(branch)
        pairs = {key: pair(key) for key in [*named_keys(branch), *([] if others == "never" else [None])]}
        if not all(pairs[key] for key in required):
            return None
        first, later = self.rules.new_name(), self.rules.new_name()
        steps = []
        once_complete = f" %if is_ones([0:{min(len(required), _TRACKED_KEYS)}])" if required else ""
        for bit, (key, written) in enumerate(pairs.items()):
            if written and key is not None and bit < _TRACKED_KEYS:
                steps.append(f"{self.rules.rule(written)} {later}::set_bit({bit}) %if bit_clear({bit})")
            elif written:
                condition = once_complete if key is None and others == "last" else ""
                steps.append(f"{self.rules.rule(written)} {later}::_{condition}")
        if not steps:
            return '""'
        ending = f'""{once_complete}'
        self.rules.define(f"{first}::_", " | ".join([*steps, ending]))
        self.rules.define(f"{later}::_", " | ".join([*(f"{separator} {step}" for step in steps), ending]))
        return f"{first}::0x0"

    def listed_strings(self, branch: Branch) -> list[str]:
        """Those of an enum that fit the rest of the branch too."""
        strings = [value for value in listed_values(branch)[0] if isinstance(value, str)]
        rest = Compiled(f"start: {_as_rule(_listing(branch, {'string'}, has_limits=True))}")
        if rest.error and _UNSATISFIABLE not in rest.error:
            if self.schema.is_strict:
                raise Unenforceable(rest.error)
            return strings
        return [value for value in strings if rest.accepts(quoted(value))]

    def _listed(self, branch: Branch, types: set[str]) -> str | None:
        if not types:
            return None
        if self.schema.is_strict and types & {"array", "object"}:
            return self._beyond_us([{"type": sorted(types)}, *branch])
        try:
            return self._translated(_listing(branch, types, has_limits=True))
        except Unenforceable:
            if self.schema.is_strict:
                raise
            return self._translated(_listing(branch, types, has_limits=False))

    def _array(self, branch: Branch) -> str | None:
        least, most = bounds(branch, "Items")
        count = max([1, *(len(part.get("prefixItems", [])) for part in branch)])
        *items, rest = (self.value(nodes_of_item(branch, index)) for index in range(count + 1))
        if None in [*items, rest]:
            possible = [*items, rest].index(None)
            most = possible if most is None else min(most, possible)
        if most is not None and least > most:
            return None
        after = '""'
        if most is None or most > count:
            after = f"({_COMMA} {rest}){{{max(least - count, 0)},{'' if most is None else most - count}}}"
        for index, item in reversed(list(enumerate(items[:most]))):
            optional = "?" if index >= least else ""
            after = self.rules.rule(f"({_COMMA if index else ''} {item} {after}){optional}")
        return self.rules.rule(f'"[" {after} "]"')

    def _beyond_us(self, nodes: Sequence[Node]) -> str | None:
        """Strictness is worth a fixed order of keys. Otherwise any value will do."""
        if self.schema.is_strict:
            return self._translated(self.schema.standalone({"allOf": nodes}))
        return self.value([])

    def _translated(self, schema: Mapping[str, Any]) -> str | None:
        rule = _as_rule(schema)
        error = _error_in_a_short_rule(rule) if len(rule) < 1000 else _error_in(rule)
        if _UNSATISFIABLE in error:
            return None
        if error:
            raise Unenforceable(error)
        return self.rules.rule(rule)

    def _require_room(self) -> None:
        if self.rules.characters > _MOST_CHARACTERS or time.monotonic() > self._started + _MOST_SECONDS:
            raise Unenforceable(f"its grammar takes over {_MOST_CHARACTERS >> 20} MiB or {_MOST_SECONDS} s")


def in_the_schemas_order(schema: Schema) -> str:
    """The body of a rule for a whole schema, as llguidance translates it."""
    return _as_rule(schema.standalone(schema.root))


def require_exclusive_choices(schema: Schema) -> None:
    """`oneOf` is `anyOf` only if no value fits two of its choices. llguidance refuses it if unsure."""
    if schema.has_one_of and (error := _error_in(in_the_schemas_order(schema))):
        raise Unenforceable(error)


def canonical(value: Any) -> str:
    """The JSON text that these grammars take if the value fits. Bounded numbers may have no exponent."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {canonical(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(canonical, value)) + "]"
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value)) if type_of(value) == "integer" else f"{decimal.Decimal(repr(value)):f}"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


def _listing(branch: Branch, types: set[str], has_limits: bool) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [{"enum": values} for values in listed_values(branch)]
    parts.append({"type": sorted(types)})
    if has_limits:
        names = (*_LIMITS["string"], *_OF_NUMBERS)
        parts += [{name: part[name] for name in names if name in part} for part in branch]
    return {"allOf": list(filter(None, parts))}


def _as_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _error_in(rule: str) -> str:
    return Compiled(f"start: {rule}").error


_error_in_a_short_rule = functools.lru_cache(1024)(_error_in)
