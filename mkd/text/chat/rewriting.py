"""A conversation rewritten for a template that refuses it, or would leave some of it out. No text is lost."""

import json
from collections.abc import Mapping
from typing import Any

from mkd.text.chat.messages import Message


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """At the start. Turns that one speaker takes in a row are joined."""
    systems = [message for message in messages if message["role"] == "system"]
    return _joined(systems + [message for message in messages if message["role"] != "system"])


def with_tools_as_text(messages: list[Message]) -> list[Message]:
    return _joined([_calls_as_text(_result_as_text(message)) for message in messages])


def with_results_as_text(messages: list[Message]) -> list[Message]:
    return _joined([_result_as_text(message) for message in messages])


def as_a_dialogue(messages: list[Message]) -> list[Message]:
    """The user and the assistant by turns, and the user first."""
    turns = [
        one | {"role": "user"} if one["role"] == "system" else one for one in with_tools_as_text(messages)
    ]
    return _joined(turns if turns[0]["role"] == "user" else [{"role": "user", "content": ""}, *turns])


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"Result of the tool call: {message['content']}"}


def _calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    lines = [message["content"], *(_described(call.get("function", call)) for call in message["tool_calls"])]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}


def _described(function: Any) -> str:
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return json.dumps(function, ensure_ascii=False, default=str)
    return (
        f'{{"name": {json.dumps(function.get("name"), default=str)}, "arguments": {function["arguments"]}}}'
    )


def _joined(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(filter(None, (one["content"] for one in run)))} for run in runs]
