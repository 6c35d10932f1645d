"""Whatever history or field a client sends, the template gets a form that it can print."""

import pytest

import mkd
from mkd.text.chat.messages import template_variables
from tests.chat_models import FAMILIES
from tests.replies import ASK, called, opened, rendered, tool

EACH = "{% for m in messages %}"
SHOW = "[{{ m.role }}:{{ m.content }}]{% endfor %}"
REFUSE = "{{ raise_exception('no') }}{% endif %}"


def prompt(template, family="qwen", **asked):
    tokenizer, reader = opened(family, template=template)
    return tokenizer.decode(reader.read(ASK, asked.pop("variables", None), **asked).token_ids)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "arguments", ['{"port": "Lei', '["Lei"]', "Lei", '{"Lei": "\\ud83d"}', "[" * 1500 + "Lei"]
)
def test_arguments_that_are_no_json_object_stay_in_the_history(family, arguments):
    assert "Lei" in rendered(family, called(arguments))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_openais_messages_is_shown(family):
    custom = {"id": "c", "type": "custom", "custom": {"name": "shell", "input": "4th"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "1"}, {"type": "text", "text": "st"}]},
        {"role": "assistant", "function_call": {"name": "old", "arguments": '{"a": "2nd"}'}},
        {"role": "function", "name": "old", "content": "3rd"},
        {"role": "assistant", "tool_calls": [custom]},
        {"role": "tool", "tool_call_id": "c", "content": []},
        {"role": "assistant", "content": None, "refusal": "5th"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "6th"}]},
        {"role": "assistant"},
    ]
    text = rendered(family, messages)
    places = [text.index(word) for word in ("1\nst", "2nd", "3rd", "4th", "5th", "6th")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH + SHOW, "[system:S][user:U][user:V][assistant:A][system:T][user:W]"),
        (
            EACH + "{% if m.role == 'system' and not loop.first %}" + REFUSE + SHOW,
            "[system:S\n\nT][user:U\n\nV][assistant:A][user:W]",
        ),
        (
            "{{ messages[0].content }}{% for m in messages if m.role != 'system' %}" + SHOW,
            "S\n\nT[user:U\n\nV][assistant:A][user:W]",
        ),
        (
            EACH + "{% if m.role != loop.cycle('user', 'assistant') %}" + REFUSE + SHOW,
            "[user:S\n\nU\n\nV][assistant:A][user:T\n\nW]",
        ),
    ],
)
def test_turns_that_a_template_refuses_or_drops_are_rewritten(template, expected):
    roles = ["system", "user", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "SUVATW", strict=True)]
    assert rendered("qwen", messages, template) == expected


def test_a_template_that_knows_no_tools_is_told_of_calls_and_results_in_text():
    assert rendered("qwen", called("{}"), "{% for m in messages if m.role != 'tool' %}" + SHOW) == (
        '[user:Weather?][assistant:{"name": "tide", "arguments": {}}][user:Result of the tool call: low]'
    )


def test_a_partial_message_is_continued():
    messages = [*ASK, {"role": "assistant", "content": "It is", "partial": True}]
    assert rendered("qwen", messages, EACH + SHOW) == "[user:Weather?][assistant:It is"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "max"),
        ({"reasoning_effort": "none"}, "off max"),
        ({"reasoning_effort": "low"}, "high"),
        ({"reasoning_effort": "xhigh"}, "max"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "off high"),
        ({"thinking": {"type": "enabled", "clear_thinking": False}}, "kept preserved max"),
        ({"thinking": {"type": "enabled", "keep": "all"}, "verbosity": "low"}, "kept preserved max"),
    ],
)
def test_each_vendors_fields_for_reasoning_reach_the_template(fields, expected):
    template = (
        "{{ 'off ' if enable_thinking is false }}{{ 'kept ' if clear_thinking is false }}"
        "{{ 'preserved ' if preserve_thinking }}{{ 'high' if reasoning_effort == 'high' else 'max' }}"
    )
    assert prompt(template, variables=template_variables(fields, {})) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "max"),
        ({"reasoning_effort": "none"}, "low"),
        ({"thinking": {"type": "disabled"}}, "low"),
        ({"enable_thinking": False, "reasoning_effort": "medium"}, "high"),
    ],
)
def test_a_model_that_always_reasons_is_turned_down_as_far_as_it_goes(fields, expected):
    """As GLM 5.3, which has levels and no switch."""
    template = "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}"
    assert prompt(template, variables=template_variables(fields, {})) == expected


@pytest.mark.parametrize(
    ("thinking", "message"),
    [({"type": "auto"}, "type must be"), ({"budget": 9}, "budget"), ({"type": "disabled"}, "disagree")],
)
def test_a_thinking_field_that_cannot_be_honoured_is_refused(thinking, message):
    with pytest.raises(mkd.RequestError, match=message):
        template_variables({"thinking": thinking}, {"enable_thinking": True})


def test_the_date_can_be_fixed():
    assert prompt("{{ strftime_now('%d %m %Y') }}", variables={"now": "2001-02-03"}) == "03 02 2001"


def test_kimi_is_given_its_tools_as_typescript_or_failing_that_as_json():
    template = "{# <|tool_call_begin|> #}{{ tools_ts_str or tools | tojson }}"
    find = tool(
        "find",
        ["query"],
        query={"type": "string", "description": "What <think>", "minLength": 1},
        limit={"type": "integer", "default": 5},
        kinds={"type": "array", "items": {"enum": ["a", None]}},
    )
    find["function"]["description"] = "Search."
    assert prompt(template, "kimi", tools=[find, {"name": "now"}]) == (
        "# Tools\n\n## functions\nnamespace functions {\n// Search.\ntype find = (_: {\n"
        "  // What <think>\n  // minLength: 1\n  query: string,\n"
        '  kinds?: Array<"a" | None>,\n  // Default: 5\n  limit?: number\n'
        "}) => any;\ntype now = (_: {}) => any;\n}\n"
    )
    assert prompt(template, "kimi", tools=[tool("f", x={"not": {}})]).startswith('[{"function"')
