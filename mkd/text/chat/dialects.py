"""How models write tool calls, as data. One layout serves the parser, the grammar and the history."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
TAG = r"<[^<>$]+>"
_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_NAME_LAST = '{"arguments": $arguments, "name": "$name"}'


@dataclass(frozen=True)
class Dialect:
    """The layout in which one kind of model writes tool calls."""

    sign: str  # a chat template that holds this text writes this dialect
    # With $name, $arguments and perhaps $index. Or with $json, an object that has name and arguments.
    call: str
    argument: str = ""  # with $key and $value. Without it, the arguments are one JSON object.
    before: str = ""  # all of a turn's calls
    between: str = ""
    after: str = ""
    id: str = ""  # with $name and $index, if the model writes a call's id itself
    other_openers: tuple[str, ...] = ()  # a later part of the layout, or what models write for the first tag
    other_closers: tuple[str, ...] = ()  # that go with those
    may_lack_an_opener: bool = False  # if the calls start the reply
    template_adds_spaces: bool = True  # around reasoning and before calls, so they are no part of either
    sorts_tools: bool = False  # by their keys, before the template sees them

    @property
    def full_call(self) -> str:
        return self.call.replace("$json", _JSON_CALL)

    @property
    def full_calls(self) -> list[str]:
        """With every order of a JSON call's keys. Granite often writes the name last."""
        return list(dict.fromkeys([self.full_call, self.call.replace("$json", _NAME_LAST)]))

    @property
    def tags(self) -> list[str]:
        """The first opens the calls."""
        return re.findall(TAG, self.before + self.call + self.argument + self.after)

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.tags[0], *self.other_openers)

    def skipped_by(self, opener: str) -> str:
        """The layout after the first tag, as far as this opener's end."""
        before, found, _ = (self.before + self.call).removeprefix(self.tags[0]).partition(opener)
        return before + found if found else ""

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From names and JSON texts, for a template that leaves this to its caller."""
        assert not self.argument and not self.id
        head, tail = self.full_call.split("$arguments")
        written = (head.replace("$name", json.dumps(name)[1:-1]) + text + tail for name, text in calls)
        return self.before + self.between.join(written) + self.after


GRANITE = Dialect(
    "<|tool_call|>",
    "$json",
    before="<|tool_call|>[",
    between=", ",
    after="]",
    other_openers=("<tool_call>",),
    other_closers=("</tool_call>",),
    may_lack_an_opener=True,
    template_adds_spaces=False,
)
KIMI = Dialect(
    "<|tool_call_begin|>",
    "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
    id="functions.$name:$index",
    other_openers=("<|tool_call_begin|>",),
    template_adds_spaces=False,
    sorts_tools=True,
)
GLM_4_7 = Dialect(
    "</arg_key><arg_value>",
    "<tool_call>$name$arguments</tool_call>",
    argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
)
GLM_4_5 = Dialect(
    "<arg_value>",
    "<tool_call>$name\n$arguments</tool_call>",
    argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    between="\n",
)
QWEN_CODER = Dialect(
    "<function=",
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    argument="<parameter=$key>\n$value\n</parameter>\n",
    between="\n",
    other_openers=("<function=",),
)
QWEN_JSON = Dialect("<tool_call>", "<tool_call>\n$json\n</tool_call>", between="\n")

# The first whose sign a template has is its own.
GLM, QWEN = (GLM_4_7, GLM_4_5), (QWEN_CODER, QWEN_JSON)
