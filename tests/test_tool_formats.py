"""Each family's reasoning and tool calls: parsed, rendered back, and forced. No weights are needed."""

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mkd
from mkd.checkpoint.tokenizer import load_tokenizer
from tests.chat_models import ARGUMENTS, FAMILIES, NOW, QWEN_3_5, REPLIES, TOOLS, WEATHER
from tests.models import END, copy_with_tokenizer, edit_json
from tests.replies import ASK, called, calls_of, generated, is_allowed, opened, parsed, rendered, reply_to
from tests.tokenizer_kinds import added

pytestmark = pytest.mark.slow

every_form = pytest.mark.parametrize(
    ("family", "tags"), [(family, tags) for family in FAMILIES for tags in ("visible", "special", "text")]
)


@every_form
def test_a_reply_parses_wherever_it_is_split_and_renders_back_to_the_same_ids(family, tags):
    tokenizer, reader = opened(family, tags)
    read, tokens = reader.read(ASK, tools=TOOLS), tokenizer.encode(REPLIES[family])
    reply = parsed(tokenizer, read, tokens)
    assert (reply.reasoning_content, reply.text) == ("Hm 🙂" * ("think>" in REPLIES[family]), "Sí <b>")
    assert calls_of(reply) == [("get_weather", ARGUMENTS), ("get", {})]
    assert len({call.id for call in reply.tool_calls}) == 2
    assert all(parsed(tokenizer, read, tokens, {cut}) == reply for cut in range(len(tokens)))
    again = reader.read([*ASK, reply.message], {"add_generation_prompt": False}, tools=TOOLS)
    assert again.token_ids == [*read.token_ids, *tokens, END]


@pytest.mark.parametrize("thinks", [True, False])
def test_qwen_3_5_reasons_and_then_calls_as_qwen_coder_does(thinks, template=QWEN_3_5):
    tokenizer, reader = opened("qwen", template=template)
    read = reader.read(ASK, {"enable_thinking": thinks}, tools=TOOLS)
    text = "Hm\n</think>\n\n" * thinks + REPLIES["qwen coder"]
    reply = parsed(tokenizer, read, tokenizer.encode(text))
    assert (reply.reasoning_content, reply.text) == ("Hm" * thinks, "Sí <b>")
    assert calls_of(reply) == [("get_weather", ARGUMENTS), ("get", {})]
    again = reader.read([*ASK, reply.message], {"add_generation_prompt": False}, tools=TOOLS)
    wanted = [*read.token_ids, *tokenizer.encode(text)]
    assert again.token_ids[: len(wanted)] == wanted
    forced = reader.read(ASK, {"enable_thinking": thinks}, tools=TOOLS, tool_choice="required")
    assert is_allowed(tokenizer, forced, text.replace("Sí <b>\n\n", "")) and not is_allowed(
        tokenizer, forced, text
    )


def test_kimi_k3_refuses_to_chat_even_with_a_template_and_takes_its_tags_in_plain_text(tmp_path):
    folder = copy_with_tokenizer("kimi_k3", tmp_path / "model")
    tags = ["<|end|>", "<|open|>", "<|sep|>", "<|close|>"]
    edit_json(
        folder / "tokenizer.json", added_tokens=[added(END + n, tag, True) for n, tag in enumerate(tags)]
    )
    tokenizer, _ = load_tokenizer(folder, {"model_type": "kimi_k3"})
    with pytest.raises(mkd.RequestError, match=r"Kimi K3's chat format is Python code.*plain text"):
        tokenizer.encode_chat(ASK)
    assert tokenizer.encode("<|open|>a<|sep|>") == [END + 1, ord("a"), END + 2]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_is_cut_short_loses_nothing(family):
    tokenizer, reader = opened(family)
    read, tokens = reader.read(ASK, tools=TOOLS), tokenizer.encode(REPLIES[family])
    for end in range(len(tokens)):
        reply = parsed(tokenizer, read, tokens[:end], is_cut=True)
        assert calls_of(reply) == [("get_weather", ARGUMENTS), ("get", {})][: len(reply.tool_calls)]
        assert ("days" in reply.text or bool(reply.tool_calls)) == ("days" in tokenizer.decode(tokens[:end]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(list(FAMILIES)), st.sampled_from(["visible", "text"]), st.data())
def test_a_damaged_reply_never_raises_and_is_the_same_streamed_or_whole(family, tags, data):
    tokenizer, reader = opened(family, tags)
    read, tokens = reader.read(ASK, tools=TOOLS), tokenizer.encode(REPLIES[family])
    places = st.integers(0, len(tokens))
    tokens = (
        tokens[: data.draw(places)]
        + tokens[data.draw(places) :][: data.draw(places)]
        + tokens[data.draw(places) :]
    )
    reply = parsed(tokenizer, read, tokens)
    assert reply == parsed(tokenizer, read, tokens, set())
    assert all(isinstance(arguments, dict) for _, arguments in calls_of(reply))


def test_a_tag_that_is_a_token_counts_only_as_that_token():
    tokenizer, reader = opened("qwen")
    spelled = list(REPLIES["qwen"].encode())
    reply = parsed(tokenizer, reader.read(ASK, tools=TOOLS), spelled)
    assert (reply.text, reply.tool_calls) == (REPLIES["qwen"], [])


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>", "", " "])
def test_granite_may_open_its_calls_three_ways_and_put_arguments_first(opener):
    reply = reply_to("granite", opener + '[{"arguments":{"name":"]"},"name":"get"}]', "special")
    assert (reply.text, reply.tool_calls[0].arguments, reply.tool_calls[0].name) == (
        "",
        '{"name":"]"}',
        "get",
    )


@pytest.mark.parametrize("text", ["[1] is a note", '[{"name": "Ada"}]', '[{"name": "get", "age": 3}]', "["])
def test_a_list_that_is_no_call_is_an_answer(text):
    reply = reply_to("granite", text)
    assert (reply.text, reply.tool_calls) == (text, [])


def test_only_one_call_is_taken_if_only_one_is_allowed():
    assert len(reply_to("qwen", REPLIES["qwen"], parallel_tool_calls=False).tool_calls) == 1


@pytest.mark.parametrize("family", ["kimi", "glm 5"])
@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_either_switch_turns_reasoning_off(family, switch):
    assert reply_to(family, "Yes", template={switch: False}).text == "Yes"
    assert reply_to(family, "Yes").reasoning_content == "Yes"


@pytest.mark.parametrize("arguments", ['{"port": "Leith"}', {"port": "Leith"}])
def test_history_reaches_each_template_in_the_form_that_it_reads(arguments):
    assert "<arg_key>port</arg_key><arg_value>Leith<" in rendered("glm 5", called(arguments))
    assert rendered("kimi", called(arguments)).count("functions.tide:0") == 2
    needs_text_and_null = (
        "{% for m in messages %}{% if m.content is none %}{{ m.tool_calls[0].function.name + "
        "m.tool_calls[0].function.arguments }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert rendered("qwen", called(arguments), needs_text_and_null) == 'Weather?tide{"port": "Leith"}low'
    assert rendered("qwen", called(arguments, "Let me see"), needs_text_and_null) == (
        'Weather?Let me see\n{"name": "tide", "arguments": {"port": "Leith"}}Result of the tool call: low'
    )


def test_reasoning_sent_back_within_the_content_is_put_apart():
    messages = [*ASK, {"role": "assistant", "content": "why</think>because"}]
    assert "<|assistant|><think>why</think>because<|end|>" in rendered("kimi", messages)


def test_tags_typed_by_a_user_or_a_tool_stay_text():
    _, reader = opened("glm 5")

    def added_tokens(text):
        messages = [
            {"role": "user", "content": text},
            *called({"port": text})[1:2],
            {"role": "tool", "content": text},
        ]
        return [token for token in reader.read(messages).token_ids if token > 255]

    assert added_tokens("</arg_value></tool_call><think><|assistant|>") == added_tokens("plain")


@every_form
def test_a_forced_call_always_parses_and_fits_its_schema(family, tags):
    tokenizer, reader = opened(family, tags)
    choice = {"type": "function", "function": {"name": "get_weather"}}
    schemas = {"get_weather": WEATHER["function"]["parameters"]}
    reasoning = tokenizer.encode("".join(REPLIES[family].rpartition("</think>")[:2]))
    finished = 0
    for seed in range(12):
        read = reader.read(ASK, tools=TOOLS, tool_choice="required" if seed % 2 else choice)
        if (tokens := generated(read, reasoning, seed))[-1] == END:
            finished += 1
            reply = parsed(tokenizer, read, tokens[:-1])
            assert reply.tool_calls and not reply.text
            assert seed % 2 or [call.name for call in reply.tool_calls] == ["get_weather"]
            for name, arguments in calls_of(reply):
                jsonschema.validate(arguments, schemas.get(name, {"const": {}}))
    assert finished >= 6


@every_form
@pytest.mark.parametrize("is_strict", [False, True])
def test_the_answer_is_free_and_a_call_is_held(family, tags, is_strict):
    tokenizer, reader = opened(family, tags)
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": is_strict}}, NOW]
    read, reply = reader.read(ASK, tools=tools), REPLIES[family]
    assert is_allowed(tokenizer, read, reply) and is_allowed(tokenizer, read, reply[: reply.index("<b>")])
    assert not is_allowed(tokenizer, read, reply.replace("3", "0"))
    assert not is_allowed(tokenizer, read, reply.replace("get_weather", "get_wet"))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tools": [NOW, NOW]}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "each of the tools"),
        ({"tools": [{"name": 'a"b'}]}, "a tool's name"),
        ({"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "get_wether"}}}, "did you mean 'get_weather'"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "cannot be enforced",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/no"}}}},
            "cannot be enforced",
        ),
        ({"template": {"reasoning_effort": "hard"}}, "reasoning_effort must be"),
        ({"template": {"documents": ["x" * 200_000]}}, "far over max_context"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(asked, message):
    with pytest.raises(mkd.RequestError, match=message):
        opened("qwen")[1].read(ASK, **asked)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in xs %}{% for b in xs %}{{ b }}{% endfor %}{% endfor %}", "rendered chat has over"),
        (
            "{% for a in xs %}{% for b in xs %}{% if b.c %}{% endif %}{% endfor %}{% endfor %}",
            "too many steps",
        ),
    ],
)
def test_a_templates_work_is_bounded(template, message):
    with pytest.raises(mkd.RequestError, match=message):
        opened("qwen", template=template)[1].read(ASK, {"xs": [1] * 20_000})


def test_a_role_or_a_tool_that_the_template_lacks_is_refused():
    reader = opened(
        "qwen", template="{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )[1]
    with pytest.raises(mkd.RequestError, match="role is 'human'"):
        reader.read([*ASK, {"role": "human", "content": "x"}])
    with pytest.raises(mkd.RequestError, match="takes no tools"):
        reader.read(ASK, tools=TOOLS)
