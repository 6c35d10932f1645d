"""A dialect's calls, and the replies that a caller allows, as grammars."""

import functools
import itertools
import re
import time
from collections.abc import Mapping

from mkd.text.chat.dialects import END_THINK, TAG, THINK, Dialect
from mkd.text.chat.parameters import Parameters
from mkd.text.chat.renderer import Reasoning
from mkd.text.schemas.json_grammar import JsonGrammar, OtherKeys, in_the_schemas_order
from mkd.text.schemas.lark import ANY_TEXT, Compiled, Rules, one_of, quoted
from mkd.text.schemas.schema import (
    TYPES,
    Branch,
    Node,
    Schema,
    Unenforceable,
    bounds,
    listed_values,
    named_keys,
    nodes_of_key,
    types_of,
)

_SPACES = "/[ \\n]{1,2}/?"
_ANY_KEY = r"/[^<>\s]([^<>\n]*[^<>\s])?/"
_WORDS = {"null": None, "true": True, "false": False}


class Grammar:
    """Each method gives an expression, and may add rules that it needs."""

    def __init__(self, tokens: Mapping[str, int], started: float) -> None:
        """`tokens` are the tags that are tokens of their own, which no other text can stand for."""
        self.rules = Rules()
        self._tokens, self._started = tokens, started

    def reply(
        self, reasoning: Reasoning, trims: bool, answer: Schema | None, opener: str, calls: str | None
    ) -> str:
        """Free reasoning, then JSON or calls. `calls` follows the `opener`, which also ends reasoning."""
        choices = [self.rules.rule(in_the_schemas_order(answer))] if answer else []
        if calls:
            choices.append(f"{self.literal(opener)} {calls}")
        spaces = _SPACES if trims and reasoning != "never" else ""
        direct = f"{spaces} {one_of(choices)}"
        if reasoning in ("never", "closed"):
            return direct
        reasoned = [f"{self._text_up_to(END_THINK)} {direct}"]
        if calls:
            reasoned.append(f"{self._text_up_to(opener)} {calls}")
        if reasoning == "open":
            return one_of(reasoned)
        return f"{spaces} ({self.literal(THINK)} {one_of(reasoned)} | {one_of(choices)})"

    def arguments(self, dialect: Dialect, parameters: Parameters) -> str:
        values = JsonGrammar(self.rules, parameters.schema, self._started)
        choices = []
        for branch in parameters.branches:
            others = _other_keys(branch, parameters.schema.is_strict)
            if dialect.argument:
                choices.append(self._tagged(dialect, values, branch, others))
            elif listed_values(branch):
                choices += values.choices(branch, ["object"])
            else:
                choices.append(values.object(branch, others))
        if not any(choices):
            raise Unenforceable("no arguments fit it")
        return self.rules.rule(one_of(list(filter(None, choices))))

    def any_arguments(self, dialect: Dialect) -> str:
        values = JsonGrammar(self.rules, Schema({}, is_strict=False), time.monotonic())
        rule = self._tagged(dialect, values, [], "anywhere") if dialect.argument else values.object([])
        assert rule
        return rule

    def calls(
        self, dialect: Dialect, arguments: Mapping[str, str], many: bool, may_name_last: bool
    ) -> tuple[str, str]:
        """What follows the first tag: as far as one opener reaches, and for all of a reply's calls."""
        layouts = dialect.full_calls if may_name_last else [dialect.full_call]

        def call(start: str, opener: str) -> str:
            choices = []
            for layout, (name, rule) in itertools.product(layouts, arguments.items()):
                head, tail = (start + layout).removeprefix(opener).replace("$name", name).split("$arguments")
                choices.append(f"{self.literal(head)} {rule} {self.literal(tail)}")
            return self.rules.rule(one_of(choices))

        first = call(dialect.before, dialect.tags[0])
        later = f"{call(dialect.between, '')}*" if many else ""
        every = self.rules.rule(f"{first} {later} {self.literal(dialect.after)}")
        return every if dialect.after else first, every

    def literal(self, layout: str) -> str:
        parts = [""]
        for part in re.split(rf"({TAG}|\$index)", layout):
            if part in self._tokens or part == "$index":
                parts += [part, ""]
            else:
                parts[-1] += part
        expressions = [quoted(part) if part else "" for part in parts]
        expressions[1::2] = [
            f"<[{self._tokens[tag]}]>" if tag in self._tokens else "/[0-9]{1,4}/" for tag in parts[1::2]
        ]
        return " ".join(expressions)

    def _text_up_to(self, tag: str) -> str:
        """Text that ends where the tag first appears, and that tag."""
        if tag in self._tokens:
            return f"{ANY_TEXT} {self.literal(tag)}"
        return self.rules.rule(f"{ANY_TEXT} {quoted(tag)}", "[lazy]")

    def _tagged(self, dialect: Dialect, values: JsonGrammar, branch: Branch, others: OtherKeys) -> str | None:
        if not values.has_plain_keys(branch) or listed_values(branch):
            raise Unenforceable("this model's arguments must be a plain list of properties")
        before_key, after_key, ending = re.split(r"\$key|\$value", dialect.argument)

        def pair(key: str | None) -> str | None:
            if not (value := self._bare_value(values, nodes_of_key(branch, key), ending)):
                return None
            unnamed = "".join(f" & ~{quoted(one)}" for one in named_keys(branch))
            written = self.rules.terminal(_ANY_KEY + unnamed) if key is None else quoted(key)
            return f"{self.literal(before_key)} {written} {self.literal(after_key)} {value}"

        return values.members(branch, pair, "", others)

    def _bare_value(self, values: JsonGrammar, nodes: list[Node], ending: str) -> str | None:
        """A value, in which a string has no quotes, and its ending."""
        is_strict = values.schema.is_strict
        try:
            branches = values.schema.branches(nodes)
        except Unenforceable:
            if is_strict:
                raise
            branches = [[]]
        texts, others = [], []
        for branch in branches:
            texts += _bare_strings(values, branch) + _words(branch)
            others += values.choices(branch, TYPES - {"string", "null", "boolean"})
        has_open_strings = any("string" in types_of(one) and not listed_values(one) for one in branches)
        if ANY_TEXT in texts:
            others = []
        elif has_open_strings and not is_strict:
            texts += _swallowed(one_of(texts), branches) if texts and others else []
        choices = [f"{one_of(others)} {self.literal(ending)}"] if others else []
        if texts:
            choices.append(self._bare_text(one_of(texts), ending, has_open_strings and not is_strict))
        return self.rules.rule(one_of(choices)) if choices else None

    def _bare_text(self, text: str, ending: str, may_end_in_its_line: bool) -> str:
        closer = ending.strip()
        if closer in self._tokens:
            return f"{self.rules.terminal(text)} {self.literal(ending)}"
        before, after = ending.split(closer)
        end = quoted(closer + after)
        newline = quoted(before) + "?" * may_end_in_its_line if before else ""
        return self.rules.rule(self.rules.terminal(f"{text} {newline} {end}"), "[lazy]")


def _other_keys(branch: Branch, is_strict: bool) -> OtherKeys:
    """A schema that is silent allows them. But one that comes early is a misnamed required key."""
    mentioned = {keyword for part in branch for keyword in part}
    if "properties" not in mentioned or mentioned & {"additionalProperties", "patternProperties"}:
        return "anywhere"
    return "never" if is_strict else "last"


def _swallowed(strings: str, branches: list[Branch]) -> list[str]:
    """The lexer takes the longest match, so it may read another value's start as a string.

    So that it forbids no such value, it is given them as text, with no check of what they hold.
    """
    types = {kind for branch in branches for kind in types_of(branch)}
    lexer, texts = Compiled(f"start: TEXT\nTEXT: {strings}"), []
    for kind, start in {"array": "[", "object": "{"}.items():
        if kind in types and lexer.matcher().consume_token(ord(start)):
            texts.append(f"{quoted(start)} {ANY_TEXT}")
    if "integer" in types and any(bounds(branch, "Length")[0] > 1 for branch in branches):
        texts.append("/-?[0-9][0-9.eE+-]*/")
    return texts


def _words(branch: Branch) -> list[str]:
    """Of null, true and false, those that fit."""
    types, words = types_of(branch), []
    for word, value in _WORDS.items():
        is_listed = all(any(one is value for one in listed) for listed in listed_values(branch))
        if is_listed and ("null" if value is None else "boolean") in types:
            words += [quoted(word), quoted(str(value))]  # some templates print them as Python does
    return words


def _bare_strings(values: JsonGrammar, branch: Branch) -> list[str]:
    if "string" not in types_of(branch):
        return []
    if listed_values(branch):
        return [quoted(value) for value in values.listed_strings(branch)]
    if not values.scalar(branch, "string"):
        return []
    least, most = bounds(branch, "Length")
    limits = [f"/(?s:.{{{least},{'' if most is None else most}}})/"] if least or most is not None else []
    patterns = [_as_regex(part["pattern"]) for part in branch if "pattern" in part]
    if values.schema.is_strict and None in patterns:
        raise Unenforceable("this model writes strings bare, so a pattern's ^ and $ must be at its ends")
    if values.schema.is_strict and any("format" in part for part in branch):
        raise Unenforceable("this model writes strings bare, so 'format' cannot be enforced on one")
    limits += filter(None, patterns)
    return [f"({' & '.join(limits)})" if limits else ANY_TEXT]


@functools.lru_cache(256)
def _as_regex(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, and its classes are ASCII. A lexeme matches a whole text."""
    pieces = re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    is_at_start, is_at_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    pieces = pieces[is_at_start : len(pieces) - is_at_end]
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece in ("^", "$") or (piece == "|" and not depth and (is_at_start or is_at_end)):
            return None
    spellings = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\D": "[^0-9]"}
    spellings |= {r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
    body = re.sub(r"(?s)\\.|[/\n]", lambda found: spellings.get(found[0], found[0]), "".join(pieces))
    regex = f"/{'' if is_at_start else '(?s:.*)'}({body}){'' if is_at_end else '(?s:.*)'}/"
    return None if Compiled(f"start: {regex}").error else regex
