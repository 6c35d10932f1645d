"""Calls that are held to their schemas, in every dialect. `jsonschema` is the judge."""

import itertools
import json
import random
import subprocess
import sys

import jsonschema
import pytest

import mkd
from mkd.text.cursor import Cursor
from tests.chat_models import FAMILIES, NOW, REPLIES, TOOLS
from tests.models import END
from tests.replies import (
    ASK,
    VOCAB,
    allowed_after,
    as_allowed,
    calls_of,
    generated,
    is_allowed,
    opened,
    parsed,
    tool,
    with_parameters,
    written,
)

pytestmark = pytest.mark.slow

every_family = pytest.mark.parametrize("family", FAMILIES)
OPENERS = {"granite": "<|tool_call|>", "kimi": "<|tool_calls_section_begin|>"}
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    7,
    -3,
    12,
    2.5,
    "",
    "C",
    "F",
    "7",
    "auto",
    "null",
    "é [1]",
    "ab12",
    "a\nb",
]
KEYS = ["a", "ab", "b", "c d"]
WORDS = [key + ending for key in KEYS for ending in ('"', ">", "</arg_key>")]
LEAVES = [
    {},
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null", ["string", "null"])),
    {"type": ["integer", "string"], "maxLength": 1, "minimum": 7},
    {"enum": ["C", "F", None]},
    {"enum": ["auto", 1, "7"]},
    {"type": "string", "enum": ["C", "auto", 1], "maxLength": 2},
    {"const": False},
    {"type": "string", "minLength": 1, "maxLength": 4},
    {"type": "string", "pattern": "^[a-z]{2}\\d+$"},
    {"type": "integer", "minimum": 0, "maximum": 9, "anyOf": [{"maximum": 2}, {"minimum": 7}]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
    {"oneOf": [{"type": "boolean"}, {"type": "integer", "multipleOf": 3}]},
    {"allOf": [{"$ref": "#/$defs/unit"}], "description": "d"},
    {"$ref": "#/$defs/tree"},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
]
BEYOND_A_GRAMMAR = [
    {"type": "array", "uniqueItems": True},
    {"type": "string", "format": "uri", "minLength": 1},
    {"type": "string", "pattern": "^(?!C)"},
    {"not": {"type": "integer"}},
    {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 1}]},
    {"type": "object", "patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False},
    {"if": {"type": "string"}, "then": {"maxLength": 1}},
]
DEFINITIONS = {
    "unit": {"type": "string", "enum": ["C", "F"]},
    "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
}


def a_schema(dice, leaves, depth=2):
    kind = dice.choice(["leaf", "leaf", "array", "tuple", "object", "anyOf"]) if depth else "leaf"
    inner = [a_schema(dice, leaves, depth - 1) for _ in range(2)] if kind != "leaf" else []
    if kind == "array":
        return {
            "type": "array",
            "items": inner[0],
            "minItems": dice.randrange(2),
            "maxItems": dice.randrange(1, 4),
        }
    if kind == "tuple":
        return {"type": "array", "prefixItems": inner, "items": False, "minItems": dice.randrange(3)}
    if kind == "object":
        return an_object(dice, leaves, depth - 1)
    return {"anyOf": inner} if inner else dice.choice(leaves)


def an_object(dice, leaves, depth):
    keys = dice.sample(KEYS, dice.randrange(1, 4))
    schema = {"type": "object", "properties": {key: a_schema(dice, leaves, depth) for key in keys}}
    others = dice.choice([{}, {"additionalProperties": False}, {"additionalProperties": {"type": "integer"}}])
    return schema | {"required": keys[: dice.randrange(3)]} | others


def some_parameters(dice, leaves):
    one, other = (an_object(dice, leaves, 1) for _ in range(2))
    whole = dice.choice([one, one, {"anyOf": [one, other]}, {"allOf": [{"$ref": "#/$defs/all"}]}])
    return whole | {"$defs": DEFINITIONS | {"all": one}}


def a_value(dice, depth=2):
    kind = dice.randrange(6) if depth else 2
    if kind == 0:
        return [a_value(dice, depth - 1) for _ in range(dice.randrange(3))]
    return some_arguments(dice, depth - 1) if kind == 1 else dice.choice(SCALARS)


def some_arguments(dice, depth=2):
    return {key: a_value(dice, depth) for key in dice.sample([*KEYS, "z"], dice.randrange(4))}


def start_of(family):
    """These prompts end within reasoning."""
    return "</think>" if family in ("kimi", "glm 5") else ""


@every_family
@pytest.mark.parametrize("is_strict", [False, True])
def test_whatever_a_model_writes_once_it_opens_a_call_fits_the_schema(family, is_strict):
    dice, finished, leaves = random.Random(f"{family} {is_strict}"), 0, LEAVES
    if not is_strict and ("glm" in family or "coder" in family):
        # Where a bare "[" may start a short string or a list, a loose tool is held to neither.
        leaves = [one for one in LEAVES if "maxLength" not in one]
    for seed in range(15):
        tokenizer, reader = opened(family, "text" if seed % 3 == 0 else "visible")
        parameters = some_parameters(dice, leaves)
        read = reader.read(ASK, tools=[with_parameters(parameters, is_strict)], parallel_tool_calls=False)
        start = tokenizer.encode(start_of(family) + OPENERS.get(family, "<tool_call>"))
        if (tokens := generated(read, start, seed, WORDS))[-1] == END:
            finished += 1
            ((_, arguments),) = calls_of(parsed(tokenizer, read, tokens[:-1]))
            jsonschema.validate(arguments, parameters)
    assert finished > 10


@every_family
def test_a_loose_tool_is_never_refused_and_no_valid_call_to_it_is_forbidden(family):
    (tokenizer, reader), dice, tried = opened(family), random.Random(family), 0
    for _ in range(20):
        parameters = some_parameters(dice, LEAVES + BEYOND_A_GRAMMAR)
        judge, read = (
            jsonschema.Draft202012Validator(parameters),
            reader.read(ASK, tools=[with_parameters(parameters)]),
        )
        valid = filter(judge.is_valid, (some_arguments(dice) for _ in range(200)))
        for arguments in sorted(valid, key=len)[-3:]:
            tried += 1
            orders = (
                written(family, "f", dict(pairs)) for pairs in itertools.permutations(arguments.items())
            )
            assert any(is_allowed(tokenizer, read, start_of(family) + call) for call in orders), parameters
            text = start_of(family) + written(family, "f", arguments)
            ((_, found),) = calls_of(parsed(tokenizer, read, tokenizer.encode(text)))
            assert written(family, "f", found) == written(family, "f", arguments)
    assert tried > 30


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_arguments_come_in_any_order_and_a_loose_tool_is_taken_beside_a_strict_one(family, choice):
    tokenizer, reader = opened(family)
    inner = {"type": "object", "properties": {"x": {}, "y": {}}, "required": ["x", "y"]}
    loose = tool("find", ["url"], url={"type": "string", "format": "uri", "not": {"const": ""}}, at=inner)
    read = reader.read(ASK, tools=[with_parameters(inner, strict=True), loose], tool_choice=choice)

    def allows(name, **arguments):
        return is_allowed(tokenizer, read, start_of(family) + written(family, name, arguments))

    assert allows("find", at={"y": 1, "x": 2}, url="no uri") and allows("f", y=1, x=2)
    assert allows("find", url="u", more=1) and not allows("find", link="u", url="u")
    assert not allows("find", at={"y": 1}, url="u") and not allows("find", at={"y": 1, "x": 2})


@pytest.mark.parametrize("family", ["granite", "qwen"])
def test_the_name_may_come_last_and_is_then_that_of_a_tool_which_the_arguments_fit(family):
    tokenizer, reader = opened(family)
    read = reader.read(ASK, tools=[tool(f"f{n}", [f"x{n}"], **{f"x{n}": {}}) for n in range(200)])
    call = written(family, "f7", {"x7": 1}).replace('"name": "f7", ', "")
    assert is_allowed(tokenizer, read, call.replace("}}", '}, "name": "f7"}'))
    assert not is_allowed(tokenizer, read, call.replace("}}", '}, "name": "f8"}'))


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("granite", "Sure. <tool_call>"),
        ("granite", '[{"name": "get_weather"'),
        ("kimi", "No closer<|tool_calls_section_begin|>"),
        ("kimi", "</think><|tool_call_begin|>"),
        ("glm 5", "No closer<tool_call>"),
        ("qwen", "<think>No closer<tool_call>"),
        ("qwen coder", "Checking.\n<function=get_weather>"),
    ],
)
def test_a_call_is_held_however_it_opens(family, start):
    tokenizer, reader = opened(family)
    read = reader.read(ASK, tools=TOOLS[:1], parallel_tool_calls=False)
    tokens = generated(read, tokenizer.encode(start), 0)
    ((_, arguments),) = calls_of(parsed(tokenizer, read, tokens[:-1]))
    jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite", '[{"name": "Ada", "age": 3}]'),
        ("qwen", "A call starts with `<tool_call>`."),
        ("qwen coder", "Llama writes <function=name> instead."),
    ],
)
def test_text_that_only_mentions_a_call_is_free(family, text):
    tokenizer, reader = opened(family)
    read = reader.read(ASK, tools=TOOLS)
    assert is_allowed(tokenizer, read, text) and parsed(tokenizer, read, tokenizer.encode(text)).text == text


@every_family
@pytest.mark.parametrize("tags", ["visible", "text"])
@pytest.mark.parametrize("asked", [{}, {"tool_choice": "required"}], ids=["free at first", "held throughout"])
def test_looking_ahead_through_any_draft_gives_the_masks_of_one_token_at_a_time(family, tags, asked):
    tokenizer, reader = opened(family, tags)
    read, dice = reader.read(ASK, tools=TOOLS, **asked), random.Random(0)
    text = (
        start_of(family) + written(family, "get_weather", {"city": "é", "days": 3})
        if asked
        else REPLIES[family]
    )
    tokens, plain, drafting = tokenizer.encode(text), Cursor(read.constraint), Cursor(read.constraint)
    wanted = [allowed_after(plain, tokens[:at]) for at in range(len(tokens) + 1)]
    at = looked_ahead = 0
    while at < len(tokens):
        right = tokens[at : at + dice.randint(0, 7)]
        drafting.amend(tokens[:at], [*right, dice.randrange(VOCAB), *dice.choices(tokens, k=3)], 15)
        masks = drafting.banned_after(tokens[:at], right)
        assert all((as_allowed(mask) == wanted[at + n]).all() for n, mask in enumerate(masks))
        at, looked_ahead = at + len(masks), looked_ahead + len(masks) - 1
    assert looked_ahead > len(tokens) / 2


@every_family
def test_forced_tokens_may_leave_the_grammar_and_the_next_call_is_held_again(family):
    tokenizer, reader = opened(family)
    cursor = Cursor(reader.read(ASK, tools=TOOLS).constraint)
    text = start_of(family) + written(family, "get_weather", {"days": 99})
    assert allowed_after(cursor, tokenizer.encode(text)).all()
    assert not allowed_after(cursor, tokenizer.encode(text + OPENERS.get(family, "<tool_call>")))[END]


@every_family
def test_a_strict_call_that_forced_tokens_made_unfit_is_no_call(family):
    tokenizer, reader = opened(family)
    parameters = {"properties": {"n": {"type": "number", "maximum": 1e-6}}}
    read = reader.read(ASK, tools=[with_parameters(parameters, strict=True)])
    for n, calls in {1e-7: [("f", {"n": 1e-7})], 5: []}.items():
        text = start_of(family) + written(family, "f", {"n": n})
        assert calls_of(parsed(tokenizer, read, tokenizer.encode(text))) == calls


def test_holding_can_be_turned_off_but_not_for_what_was_asked_for():
    tokenizer, reader = opened("qwen")
    assert reader.read(ASK, tools=TOOLS, hold_tool_calls=False).constraint is None
    strict = with_parameters({"properties": {"n": {"type": "integer"}}}, strict=True)
    read = reader.read(ASK, tools=[*TOOLS, strict], hold_tool_calls=False)
    assert is_allowed(tokenizer, read, written("qwen", "get_weather", {"days": 99}))
    assert not is_allowed(tokenizer, read, written("qwen", "f", {"n": "x"}))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limits_the_calls_and_leaves_the_prompt_alone(mode):
    tokenizer, reader = opened("qwen")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [NOW]}}
    read = reader.read(ASK, tools=TOOLS, tool_choice=choice)
    assert read.token_ids == reader.read(ASK, tools=TOOLS).token_ids
    assert is_allowed(tokenizer, read, written("qwen", "get", {}))
    assert not is_allowed(tokenizer, read, written("qwen", "get_weather", {"city": "A", "days": 1}))
    assert is_allowed(tokenizer, read, "Hello") == (mode == "auto")


@pytest.mark.parametrize("value", [one for one in BEYOND_A_GRAMMAR if "patternProperties" not in one])
def test_a_strict_tool_is_refused_by_name_for_what_cannot_be_enforced(value):
    with pytest.raises(mkd.RequestError, match="strict tool f cannot be enforced"):
        opened("glm 5")[1].read(ASK, tools=[with_parameters({"properties": {"x": value}}, strict=True)])


@pytest.mark.parametrize(
    "value",
    [
        {"type": "any"},
        {"type": "string", "minLength": "3", "required": True, "pattern": "("},
        {"$ref": "https://example.com/other.json"},
        {"$ref": "#/properties/x"},
        {"anyOf": 3, "items": 4, "enum": "ab", "x-guidance": 1, "maximum": float("inf")},
        {"type": "str", "nullable": True, "allOf": []},
        None,
    ],
)
def test_a_malformed_loose_schema_allows_what_it_cannot_describe(value):
    for family in ("qwen", "qwen coder"):
        tokenizer, reader = opened(family)
        read = reader.read(ASK, tools=[tool("f", ["x"], x=value)])
        assert is_allowed(tokenizer, read, written(family, "f", {"x": "a"}))
        assert not is_allowed(tokenizer, read, written(family, "f", {}))


@pytest.mark.parametrize("word", ["cafe\u0301", "10 k\u2126"])
def test_a_schemas_text_is_written_exactly_under_a_tokenizer_that_normalises(word):
    tokenizer, reader = opened("qwen", normalizer="NFKC")
    read = reader.read(
        [1], response_format={"type": "json_schema", "json_schema": {"schema": {"enum": [word]}}}
    )
    assert json.loads(tokenizer.decode(generated(read, [], 0))) == word


HUGE_SCHEMAS = """
import mkd
from tests.replies import allowed_after
from tests.replies import ASK, opened, tool, with_parameters

def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": links | {f"d{length}": {"type": "integer"}}}

for schema in [
    chain(9000, lambda next: {"type": "object", "properties": {"a": next}}),
    chain(19000, lambda next: next),
    chain(40, lambda next: {"allOf": [{"properties": {"a": next, "b": next}}] * 2}),
    {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]},
    {"properties": {"x": {"type": "string", "pattern": "a?b*" * 20000}}},
    {"properties": {"x": {"type": "array", "minItems": 10**9}}},
]:
    for family in ("qwen", "glm 5"):
        reader = opened(family, max_context=2**16)[1]
        reader.read(ASK, tools=[with_parameters(schema)])
    for asked in [
        {"tools": [with_parameters(schema, strict=True)]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]:
        try:
            reader.read(ASK, **asked)
        except mkd.RequestError:
            pass
"""


def test_no_schema_kills_the_process_and_no_loose_tool_is_too_large():
    subprocess.run([sys.executable, "-c", HUGE_SCHEMAS], check=True, timeout=300)
