"""The replies that a caller allows, as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mkd.errors import RequestError
from mkd.text.chat.dialects import END_THINK, TAG, THINK, Dialect
from mkd.text.chat.reply import ReplyForm
from mkd.text.chat.tools import Schema, Tool, Wishes, alternatives

# Spaces are fixed, as templates write them. Given the choice, a small model may write spaces for ever.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_ANY_TEXT, _SPACES = "/(?s:.*)/", "/[ \\n]{1,2}/?"
_DEFINITIONS = {"$defs", "definitions"}
_NOTES = {"type", "title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_OF_A_SIMPLE_OBJECT = _NOTES | _DEFINITIONS | {"properties", "required", "additionalProperties"}
_OF_A_BARE_STRING = _NOTES | {"enum", "const", "minLength", "maxLength"}


def of_reply(wishes: Wishes, form: ReplyForm | None, tokens: Mapping[str, int]) -> str:
    """`tokens` are the tags that are tokens of their own, which no other text can stand for."""
    grammar = _Grammar(tokens)
    dialect = form.parser.dialect if form and form.parser else None
    choices = []
    if wishes.schema is not None and not wishes.forced:
        choices.append(grammar.json(wishes.schema))
    if dialect:
        tools = [wishes.tools[name] for name in wishes.forced or wishes.tools]
        calls, opener = grammar.calls(dialect, tools, wishes.allows_many_calls), dialect.tags[0]
        if wishes.forced or choices:
            choices.append(f"{grammar.literal(opener)} {calls}")
        else:  # the model may answer freely, but a call that it starts is checked
            openers = filter(None, [opener, *dialect.other_openers])
            choices += [_ANY_TEXT, *(f"{grammar.text_up_to(_ANY_TEXT, one)} {calls}" for one in openers)]
    start = grammar.reasoning(form) if form else ""
    return "\n".join([f"start: {start} {_one_of(choices)}", *grammar.rules])


class _Grammar:
    """Each method gives an expression, and may add rules that it needs."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._tokens = tokens

    def reasoning(self, form: ReplyForm) -> str:
        """The model still reasons freely before it answers."""
        spaces = _SPACES if form.trims else ""
        if form.reasoning in ("never", "closed"):
            return spaces if form.reasoning == "closed" else ""
        rest = f"{self.text_up_to(_ANY_TEXT, END_THINK)} {spaces}"
        return rest if form.reasoning == "open" else f"({spaces} {self.literal(THINK)} {rest})?"

    def calls(self, dialect: Dialect, tools: Sequence[Tool], many: bool) -> str:
        """What follows the first tag."""
        head, tail = dialect.full_call.split("$arguments")
        arguments = {tool.name: self._rule(self._arguments(dialect, tool)) for tool in tools}

        def call(head: str) -> str:
            choices = (
                f"{self.literal(head.replace('$name', name))} {rule}" for name, rule in arguments.items()
            )
            return f"{_one_of(list(choices))} {self.literal(tail)}"

        first = call((dialect.before + head).removeprefix(dialect.tags[0]))
        later = f"({call(dialect.between + head)})*" if many else ""
        return f"{first} {later} {self.literal(dialect.after)}"

    def json(self, schema: Schema) -> str:
        try:
            return self._rule("%json " + json.dumps({**schema, **_LAYOUT}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise RequestError(f"a schema must be plain JSON: {error}") from None

    def literal(self, layout: str) -> str:
        parts = [""]
        for part in re.split(rf"({TAG}|\$index)", layout):
            if part in self._tokens or part == "$index":
                parts += [part, ""]
            else:
                parts[-1] += part
        expressions = [json.dumps(part, ensure_ascii=False) if part else "" for part in parts]
        expressions[1::2] = [
            f"<[{self._tokens[tag]}]>" if tag in self._tokens else "/[0-9]{1,4}/" for tag in parts[1::2]
        ]
        return " ".join(expressions)

    def text_up_to(self, text: str, ending: str) -> str:
        """Text that ends where `ending` first appears, and that ending."""
        first, space, rest = ending.partition(">")
        if (first + space).strip() in self._tokens:
            return f"{text} {self.literal(ending)}"
        return f"{self._rule(f'{text} {json.dumps(first + space)}', '[lazy]')} {self.literal(rest)}"

    def _arguments(self, dialect: Dialect, tool: Tool) -> str:
        schema = tool.parameters
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_simple = schema.keys() <= _OF_A_SIMPLE_OBJECT and all(str(key) in properties for key in required)
        if not dialect.argument:  # a small model invents arguments wherever it is allowed to
            closed = {"additionalProperties": False} if is_simple and "properties" in schema else {}
            return self.json({"type": "object", **closed, **schema})
        if not is_simple:
            raise RequestError(
                f"for this model, the parameters of {tool.name} must be a plain list of properties"
            )
        before, after = dialect.argument.split("$value")
        expressions = []
        for key, value in properties.items():
            values = [self._bare_value(one, schema, after) for one in alternatives(value, schema)]
            argument = f"{self.literal(before.replace('$key', str(key)))} {_one_of(values)}"
            expressions.append(argument if key in required else f"({argument})?")
        return " ".join(expressions) or '""'

    def _bare_value(self, schema: Schema, root: Schema, ending: str) -> str:
        if schema.get("type") != "string":
            definitions = {name: root[name] for name in _DEFINITIONS if name in root}
            return f"{self.json({**definitions, **schema})} {self.literal(ending)}"
        if unknown := schema.keys() - _OF_A_BARE_STRING:
            raise RequestError(
                f"this model writes strings bare, so {min(unknown)!r} cannot be enforced on one"
            )
        values: Any = schema.get("enum", [schema["const"]] if "const" in schema else None)
        if isinstance(values, list):
            texts = [json.dumps(value, ensure_ascii=False) for value in values if isinstance(value, str)]
            return f"{_one_of(texts)} {self.literal(ending)}"
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
        if not re.fullmatch(r"\d+,\d*", lengths := f"{shortest},{longest}"):
            raise RequestError("minLength and maxLength must be integers")
        return self.text_up_to(f"/(?s:.{{{lengths}}})/", ending)

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {expression}")
        return name


def _one_of(choices: Sequence[str]) -> str:
    return f"({' | '.join(choices)})"
