"""Replies as real models write them: slips that are taken, and texts that must never become a wrong call."""

import json
import sys

import pytest

from mkd.text.chat.reply import Reply
from mkd.text.stream import TextStream
from tests.replies import ASK, calls_of, opened, parsed, tool, with_parameters, written

TOOLS = [tool("tide", ["port"], port="string"), tool("save", ["path", "body"], path="string", body="string")]
TOOLS.append(tool("now"))
TIDE, SAVE, NOW = ("tide", {"port": "Leith"}), ("save", {"path": "a", "body": "hi"}), ("now", {})
SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, ARGUMENTS, CLOSE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
PORT = '{"port": "Leith"}'


def read_reply(family, text, tools=TOOLS, tags="visible", **how):
    """It is the same streamed or whole. Reasoning is off unless the text opens it."""
    tokenizer, reader = opened(family, tags)
    is_open = family in ("kimi", "glm 5") and text.startswith("<think>")
    read = reader.read(ASK, {"thinking": is_open}, tools=tools, hold_tool_calls=False)
    tokens = tokenizer.encode(text.removeprefix("<think>") if is_open else text)
    reply = parsed(tokenizer, read, tokens, **how)
    assert reply == parsed(tokenizer, read, tokens, set(), **how)
    return reply


def without(text, *parts):
    for part in parts:
        assert part in text
        text = text.replace(part, "", 1)
    return text


@pytest.mark.parametrize("tags", ["visible", "text"])
@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("granite", f'<|tool_call|>{{"name": "tide", "arguments": {PORT}}}', [TIDE]),
        ("granite", f'<tool_call>[{{"name": "tide", "parameters": {PORT}}}]</tool_call>', [TIDE]),
        ("granite", f'<|tool_call|>[{{"name": "now"}}, {{"name": "tide", "arguments": {PORT}}}', [NOW, TIDE]),
        (
            "granite",
            '<|tool_call|>[{"type": "function", "function": {"name": "now", "arguments": ""}}]',
            [NOW],
        ),
        ("granite", f'<tool_call>[{{"name": "tide", "arguments": {PORT}, "label": "sea"}}]', [TIDE]),
        ("kimi", f"{BEGIN}functions.tide:0{ARGUMENTS}{PORT}{CLOSE}", [TIDE]),
        ("kimi", f"{SECTION}{BEGIN} tide:0 {ARGUMENTS} {PORT} {END_SECTION}", [TIDE]),
        (
            "kimi",
            f"{SECTION}{BEGIN}functions.tide{PORT}{BEGIN}functions.now:1{CLOSE}{END_SECTION}",
            [TIDE, NOW],
        ),
        ("kimi", f"{SECTION}{BEGIN}functions.now:0{ARGUMENTS}{CLOSE}", [NOW]),
        ("qwen", without(written("qwen", *TIDE), "</tool_call>") + written("qwen", *NOW), [TIDE, NOW]),
        ("qwen", without(written("qwen", *TIDE), "}"), [TIDE]),
        ("qwen", written("qwen", *TIDE).replace("}}", "}}}"), [TIDE]),
        ("qwen", '<tool_call>{"name": "functions.now", "arguments": null}\n{"name": "now"}', [NOW, NOW]),
        ("glm 5", without(written("glm 5", *SAVE), "</tool_call>"), [SAVE]),
        ("glm 5", without(written("glm 5", *SAVE), "</arg_value>"), [SAVE]),
        ("glm 5", without(written("glm 5", *TIDE), "</arg_value>") + written("glm 5", *SAVE), [TIDE, SAVE]),
        ("glm 5", without(written("glm 5", *TIDE), "<arg_value>"), [TIDE]),
        ("glm 5", written("glm 4.5", *SAVE) + "<tool_call>now", [SAVE, NOW]),
        ("qwen coder", without(written("qwen coder", *TIDE), "<tool_call>\n"), [TIDE]),
        (
            "qwen coder",
            without(written("qwen coder", *TIDE), "<tool_call>", "</tool_call>") * 2,
            [TIDE, TIDE],
        ),
        ("qwen coder", without(written("qwen coder", *SAVE), "</parameter>\n"), [SAVE]),
        ("qwen coder", without(written("qwen coder", *TIDE), "</parameter>\n"), [TIDE]),
        ("qwen coder", without(written("qwen coder", *TIDE), "</function>\n"), [TIDE]),
        ("qwen coder", written("qwen coder", *SAVE).replace("\n", ""), [SAVE]),
    ],
)
def test_a_slip_is_taken(family, text, calls, tags):
    reply = read_reply(family, f"Checking.{text}", tags=tags)
    assert (reply.text, calls_of(reply)) == ("Checking.", calls)


@pytest.mark.parametrize("family", ["granite", "kimi", "qwen", "glm 4.5", "glm 5", "qwen coder"])
def test_a_value_may_quote_any_tag_or_a_whole_call(family):
    inner = written(family, *SAVE)
    tags = opened(family)[1].read(ASK, tools=TOOLS).reply_form.call_tags.dialect.tags
    bodies = [
        f"a {tag} b" for tag in [*tags, "</think>", "<parameter=path>", "<arg_key>path</arg_key>"]
    ] + tags
    bodies += [inner, f"Say\n{inner}\nand then\n{inner}\n", f"End with {inner[inner.rindex('hi') + 2 :]} so"]
    for body in bodies:
        call = ("save", {"body": body, "path": "a"})
        reply = read_reply(family, written(family, *call) + written(family, *NOW) + " Done")
        assert (calls_of(reply), reply.text.strip()) == ([call, NOW], "Done")


@pytest.mark.parametrize("family", ["granite", "kimi", "qwen", "glm 5", "qwen coder"])
def test_a_reply_that_is_cut_short_gives_no_part_of_a_call(family):
    call = ("save", {"path": "a", "body": f"Say {written(family, *NOW)} or {written(family, *TIDE)} so"})
    tokenizer, reader = opened(family)
    read = reader.read(ASK, {"thinking": False}, tools=TOOLS)
    tokens = tokenizer.encode(written(family, *call))
    for end in range(len(tokens)):
        assert calls_of(parsed(tokenizer, read, tokens[:end], is_cut=True)) in ([], [call])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite", '<tool_call>[{"name": "save", "arguments": {"path": "a"}}, "body": "hi"}]'),
        ("qwen", '<tool_call>{"name": "save", "arguments": {"path": "a"}, "body": "hi"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "name": "tide"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "tide", "description": "d", "parameters": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now"} would do it'),
        ("qwen", '<tool_call>{"name": "tide", "arguments": {"port": 1e999}}</tool_call>'),
        ("kimi", f"{SECTION}{BEGIN}call_17{ARGUMENTS}{PORT}{CLOSE}"),
        ("glm 5", "<tool_call>now is how one starts"),
        (
            "glm 5",
            written("glm 5", *TIDE).replace(
                "</tool_call>", "<arg_key>port</arg_key><arg_value>Ayr</arg_value>"
            ),
        ),
        ("qwen coder", written("qwen coder", *TIDE).partition("th\n")[0]),
        ("qwen coder", without(written("qwen coder", "tide", {"port": "Leith", "day": 1}), "</parameter>\n")),
        ("glm 5", without(written("glm 5", "tide", {"port": "Leith", "day": 1}), "</arg_value>")),
        ("qwen coder", "<function=print>\n</function>"),
    ],
)
def test_what_may_not_have_been_meant_stays_text(family, text):
    reply = read_reply(family, text)
    assert (reply.tool_calls, reply.text) == ([], text)


@pytest.mark.parametrize("family", ["kimi", "glm 5", "qwen"])
def test_a_call_ends_reasoning_unless_it_was_only_a_draft(family):
    call = written(family, *TIDE)
    for ending in ("", "</think>", "\n</think>\n"):
        reply = read_reply(family, f"<think>Look.{call}{ending}")
        assert (reply.reasoning_content, reply.text, calls_of(reply)) == ("Look.", "", [TIDE])
    reply = read_reply(family, f"<think>Try {call} or not.</think>No.{written(family, *NOW)}")
    assert (reply.reasoning_content, reply.text, calls_of(reply)) == (f"Try {call} or not.", "No.", [NOW])
    assert calls_of(read_reply(family, f"<think>Try {call}</think>{call}")) == [TIDE]


def test_a_stop_string_is_for_the_answer_alone():
    reply = read_reply("glm 5", "<think>Six.\n\nSo.</think>Seven\n\nNext", stops=["\n\n"])
    assert (reply.reasoning_content, reply.text) == ("Six.\n\nSo.", "Seven")
    reply = read_reply("qwen coder", f"Go{written('qwen coder', *TIDE)}a\nb", stops=["\n"])
    assert (reply.text, calls_of(reply)) == ("Goa", [TIDE])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"$ref": "#/$defs/name"}], "description": "d"}, "12", "12"),
        ({"anyOf": [{"anyOf": [{"oneOf": [{"$ref": "#/$defs/name"}]}]}, {"type": "null"}]}, "true", "true"),
        ({"$ref": "#/allOf/0/properties/other"}, "[1]", "[1]"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["C", None]}, '"C"', "C"),
        ({"type": ["string", "integer"], "minimum": 10}, "5", "5"),
        ({"type": ["string", "integer"], "minimum": 10}, "15", 15),
        ({"type": ["string", "array"], "items": {"type": "string"}}, "[1]", "[1]"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "maxLength": 1}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({}, "1.5", 1.5),
    ],
)
def test_a_bare_values_type_is_found_however_the_schema_is_composed(schema, text, value):
    properties = {"x": schema, "other": {"type": "string"}}
    parameters = {"allOf": [{"properties": properties}], "$defs": {"name": {"type": "string"}}}
    reply = read_reply("qwen coder", written("qwen coder", "f", {"x": text}), [with_parameters(parameters)])
    assert reply.tool_calls[0].arguments == json.dumps({"x": value})


def test_each_token_is_listed_under_the_field_that_has_its_text():
    tokenizer, reader = opened("qwen")
    read, call = reader.read(ASK, tools=TOOLS), written("qwen", *NOW)
    stream, tokens = (
        TextStream(["!"], Reply(read.reply_form, [])),
        tokenizer.encode(f"<think>\né\n</think>\n\nO K\n{call}a!"),
    )
    for token in tokens:
        stream.add(tokenizer.spelling(token))
    texts = {
        field: tokenizer.decode([tokens[index] for index, its in stream.token_fields if its == field])
        for field in ("reasoning_content", "content", "tool_calls")
    }
    assert texts == {"reasoning_content": "é", "content": "O Ka", "tool_calls": call}


@pytest.mark.parametrize(
    ("family", "start", "piece"),
    [
        ("qwen coder", "<tool_call>\n<function=save>\n<parameter=body>\n", "abc "),
        ("qwen coder", "<tool_call>\n<function=save>\n<parameter=body>\n", "</parameter></function> "),
        ("qwen coder", "", "<function=save><parameter=body>"),
        ("qwen coder", "", "<function=tide><parameter=port>a</parameter></function> and "),
        ("qwen", '<tool_call>{"name": "save", "arguments": {"body": "', '}\\"'),
        ("qwen", "<think>", '<tool_call>{"name": "now"}</tool_call> or '),
        ("qwen", "<tool_call>", " "),
        ("granite", "Hi", " "),
    ],
)
def test_the_work_of_reading_grows_as_the_reply_does(family, start, piece):
    read = opened(family, "text")[1].read(ASK, tools=TOOLS)

    def work(count):
        """Calls, and the characters that they return."""
        done = 0

        def profile(frame, event, result):
            nonlocal done
            done += 1 + (len(result) if event == "return" and isinstance(result, str) else 0)

        stream = TextStream(["stop"], Reply(read.reply_form, []))
        sys.setprofile(profile)
        try:
            for text in [start, *[piece] * count]:
                stream.add(text.encode())
            stream.close(b"")
        finally:
            sys.setprofile(None)
        return done

    assert work(400) < 4.5 * work(100)
