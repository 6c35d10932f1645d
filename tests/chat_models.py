"""Templates that write each family's turns as its own template does, over a tokenizer of bytes."""

import json

from tests.models import copy_with_tokenizer, edit_json
from tests.tokenizer_kinds import added

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 6},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
                "unit": {"enum": ["C", "F"]},
                "hourly": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
                "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
            "$defs": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}},
        },
    },
}
NOW = {"type": "function", "function": {"name": "get"}}
TOOLS = [WEATHER, NOW]


def _template(assistant, prompt=""):
    return (
        "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}{% endif %}"
        "{% for m in messages %}"
        "{% if m.role == 'assistant' %}<|assistant|>" + assistant + "{% else %}<|user|>"
        "{{ m.tool_call_id or '' }}{{ m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


def _each_call(body):
    return "{% for c in m.tool_calls %}" + body + "{% endfor %}"


def _each_argument(layout, value="v if v is string else v | tojson"):
    body = layout.replace("KEY", "{{ k }}").replace("VALUE", "{{ " + value + " }}")
    return "{% for k, v in c.function.arguments.items() %}" + body + "{% endfor %}"


_NEWLINE = "{{ '\\n' }}"
_ARGUMENTS = "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
_KIMI_TAGS = ["tool_calls_section_begin", "tool_call_begin", "tool_call_argument_begin", "tool_call_end"]
_KIMI_TAGS = [f"<|{name}|>" for name in [*_KIMI_TAGS, "tool_calls_section_end"]]
_THINK, _CALL = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
_GLM_TAGS = [*_THINK, *_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]

_CODER_CALLS = _each_call(
    "{{ '\\n' if m.content or not loop.first }}<tool_call>\n<function={{ c.function.name }}>\n"
    + _each_argument(
        "<parameter=KEY>\nVALUE\n</parameter>\n", "v | tojson if v is iterable and v is not string else v"
    )
    + "</function>\n</tool_call>"
)

# The architecture, the template, and its tags.
FAMILIES = {
    "granite": ("granitemoe", _template("{# <|tool_call|> #}{{ m.content }}"), ["<|tool_call|>"]),
    "kimi": (
        "kimi_k2",
        _template(
            "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
            "{% if m.tool_calls %}<|tool_calls_section_begin|>"
            + _each_call(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _ARGUMENTS + "<|tool_call_end|>"
            )
            + "<|tool_calls_section_end|>{% endif %}",
            "<think>{% if thinking is false %}</think>{% endif %}",
        ),
        [*_THINK, *_KIMI_TAGS],
    ),
    "glm 4.5": (
        "glm4_moe",
        _template(
            "\n<think>{{ m.reasoning_content }}</think>{{ '\\n' + m.content if m.content }}"
            + _each_call(
                _NEWLINE
                + "<tool_call>{{ c.function.name }}"
                + _NEWLINE
                + _each_argument("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")
                + "</tool_call>"
            )
        ),
        _GLM_TAGS,
    ),
    "glm 5": (
        "glm_moe_dsa",
        _template(
            "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
            + _each_call(
                "<tool_call>{{ c.function.name }}"
                + _each_argument("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")
                + "</tool_call>"
            ),
            "{{ '</think>' if enable_thinking is false else '<think>' }}",
        ),
        _GLM_TAGS,
    ),
    "qwen": (
        "qwen3_moe",
        _template(
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
            + _each_call(
                "{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
                '{"name": "{{ c.function.name }}", "arguments": ' + _ARGUMENTS + "}\n</tool_call>"
            )
        ),
        [*_THINK, *_CALL],
    ),
    "qwen coder": (
        "qwen3_moe",
        _template("{{ m.content + '\\n' if m.content }}" + _CODER_CALLS),
        _CALL,
    ),
}
# Its calls are Qwen3-Coder's, and its prompt opens the reasoning.
QWEN_3_5 = _template(
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content + '\\n' if m.content }}" + _CODER_CALLS,
    "<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}",
)

_JSON = '{"city": "12", "days": 3, "hourly": true, "hours": [1, 2]}'
ARGUMENTS = json.loads(_JSON)
_GLM = "".join(
    f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
    for key, value in {"city": "12", "days": "3", "hourly": "true", "hours": "[1, 2]"}.items()
)
_CODER = "".join(
    f"<parameter={key}>\n{value}\n</parameter>\n"
    for key, value in {"city": "12", "days": "3", "hourly": "True", "hours": "[1, 2]"}.items()
)
# What each would write to say "Sí <b>", perhaps after thinking, and then to call both tools.
REPLIES = {
    "granite": f'Sí <b><|tool_call|>[{{"name": "get_weather", "arguments": {_JSON}}}, '
    f'{{"name": "get", "arguments": {{}}}}]',
    "kimi": "Hm 🙂</think>Sí <b><|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
    "<|tool_call_begin|>functions.get:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "glm 4.5": f"\n<think>Hm 🙂</think>\nSí <b>\n"
    f"<tool_call>get_weather\n{_GLM}</tool_call>\n<tool_call>get\n</tool_call>",
    "glm 5": f"Hm 🙂</think>Sí <b><tool_call>get_weather{''.join(_GLM.splitlines())}</tool_call>"
    "<tool_call>get</tool_call>",
    "qwen": f"<think>\nHm 🙂\n</think>\n\nSí <b>\n"
    f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    "qwen coder": f"Sí <b>\n\n<tool_call>\n<function=get_weather>\n{_CODER}</function>\n</tool_call>\n"
    "<tool_call>\n<function=get>\n</function>\n</tool_call>",
}


def chat_model(family, folder, tags="visible"):
    """Its tags are `visible` tokens, `special` ones, or plain `text`. Only five fit the tiny weights."""
    architecture, template, names = FAMILIES[family]
    copy_with_tokenizer(architecture, folder)
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    if tags != "text":
        tokens += [added(259 + n, name, tags == "special") for n, name in enumerate(names)]
    edit_json(folder / "tokenizer.json", added_tokens=tokens)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder
