"""Messages as clients send them, put in the form that one template reads.

Templates disagree on how a tool call is given, and most drop one in silence if it is given otherwise. So
each is tried on a small conversation, and gets the form that it showed.
"""

import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mkd.errors import RequestError
from mkd.text.chat.dialects import END_THINK, THINK, Dialect
from mkd.text.chat.messages import ROLES, Message, with_reasoning
from mkd.text.chat.plain_data import bounded_copy
from mkd.text.chat.template import Template

_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_PROBE = "xprobex"


class History:
    """Puts conversations in the form that one template shows, which it learns by probing the template."""

    def __init__(self, template: Template, dialect: Dialect | None) -> None:
        self._template, self._dialect = template, dialect
        self._shows_call = functools.cache(self._probe_call)
        self._shows_role = functools.lru_cache(64)(self._probe_role)

    def versions(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The conversation, and then ever plainer forms of it for a template that refuses that."""
        if "developer" not in self._template.source:
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        roles = [message["role"] for message in messages]
        for index, role in enumerate(roles):
            if role not in ROLES and not self._shows_role(role):
                raise RequestError(
                    f"the chat template would leave out message {index}, whose role is {role!r}"
                )
        if "tool" in roles and not self._shows_results:
            messages = _with_results_as_text(messages)
        if "system" not in roles or self._shows_role("system"):
            if "system" not in roles[1:] or self._shows_later_system_messages:
                yield messages
            yield (gathered := _with_one_system_message(messages))
            yield _with_tools_as_text(gathered)
        yield _as_a_dialogue(messages)

    def adapted(self, messages: list[Message], hide: Callable[[Any], Any]) -> list[Message]:
        """`hide` is for the strings within a call, once they have the form that the template will see."""
        if self._dialect and self._dialect.id:
            messages = _with_own_ids(messages, self._dialect.id)
        return [
            self._with_calls_shown(index, message, hide) if "tool_calls" in message else message
            for index, message in enumerate(messages)
        ]

    def with_reasoning_apart(self, message: Message) -> Message:
        """A client that knows nothing of reasoning sends it back within the content."""
        reasoning, found, answer = message["content"].partition(END_THINK)
        is_apart = message["role"] != "assistant" or "reasoning_content" in message
        if is_apart or not found or "reasoning_content" not in self._template.source:
            return message
        reasoning = reasoning.rpartition(THINK)[2]
        if not self._dialect or self._dialect.template_adds_spaces:
            reasoning, answer = reasoning.strip("\n"), answer.lstrip("\n")
        return message | with_reasoning(reasoning) | {"content": answer}

    def _with_calls_shown(self, index: int, message: Message, hide: Callable[[Any], Any]) -> Message:
        calls, text = message["tool_calls"], message["content"]
        functions = [call.get("function", call) for call in calls]
        if not all(isinstance(one, Mapping) and isinstance(one.get("name"), str) for one in functions):
            return message | {"tool_calls": hide(calls)}  # a form of the template's own
        is_text = isinstance(functions[0].get("arguments"), str)
        forms = [
            (content, as_text)
            for content in (["."] if text else ["", None])
            for as_text in (is_text, not is_text)
        ]
        for content, as_text in forms:
            if self._shows_call(content, as_text):
                converted = [_converted(call, as_text) for call in calls]
                return message | {"content": text or content, "tool_calls": hide(converted)}
        if self._dialect and not self._dialect.argument and not self._dialect.id:
            pairs = [(hide(one["name"]), hide(_converted(one, True)["arguments"])) for one in functions]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return others | {"content": text + self._dialect.write(pairs)}
        if all(self._shows_call(*form) is None for form in forms):  # nothing was learnt
            return message | {"tool_calls": hide([_converted(call, False) for call in calls])}
        raise RequestError(f"the chat template would leave out the tool calls of message {index}")

    def _probe_call(self, content: str | None, as_text: bool) -> bool | None:
        """None if the template rejects it."""
        arguments = {f"{_PROBE}key": f"{_PROBE}value"}
        function = {"name": f"{_PROBE}name", "arguments": json.dumps(arguments) if as_text else arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        text = self._template.probe(
            _QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}
        )
        if text is None:
            return None
        if as_text:
            return json.dumps(arguments) in text
        return f"{_PROBE}value" in text and repr(arguments) not in text

    @functools.cached_property
    def _shows_results(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": _PROBE}
        text = self._template.probe(_QUESTION, _ANSWER | {"tool_calls": [call]}, result)
        return text is None or _PROBE in text

    @functools.cached_property
    def _shows_later_system_messages(self) -> bool:
        first, later = ({"role": "system", "content": text} for text in (f"{_PROBE}1", f"{_PROBE}2"))
        text = self._template.probe(first, _QUESTION, _ANSWER, later, _QUESTION)
        return text is None or (first["content"] in text and later["content"] in text)

    def _probe_role(self, role: str) -> bool:
        message = {"role": role, "content": _PROBE}
        texts = self._template.probe(message, _QUESTION), self._template.probe(_QUESTION, message)
        return any(text is None or _PROBE in text for text in texts)


def _converted(call: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _converted(call["function"], as_text)}
    arguments = call.get("arguments") or {}
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif isinstance(arguments, str) and not as_text:
        arguments = _as_an_object(arguments)
    return {**call, "arguments": arguments}


def _as_an_object(text: str) -> dict[str, Any]:
    """A call's arguments may be any text, such as JSON that was cut short. That is shown as one argument."""
    try:
        value = bounded_copy(json.loads(text.strip() or "{}"), sys.maxsize, "the arguments")
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half of a character
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


def _with_own_ids(messages: list[Message], layout: str) -> list[Message]:
    """Where a call's name is only in its id, an id from elsewhere is replaced, and in its result too."""
    replaced: dict[str, str] = {}
    count, result = 0, []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", []):
            function, given = call.get("function"), str(call.get("id"))
            stem = layout.replace("$name", str(function.get("name") if isinstance(function, Mapping) else ""))
            is_own = re.fullmatch(re.escape(stem).replace(r"\$index", r"\d+"), given)
            replaced[given] = given if is_own else stem.replace("$index", str(count))
            calls.append({**call, "id": replaced[given]})
            count += 1
        if calls:
            message = message | {"tool_calls": calls}
        if (answered := str(message.get("tool_call_id"))) in replaced:
            message = message | {"tool_call_id": replaced[answered]}
        result.append(message)
    return result


# A conversation rewritten for a template that refuses it, or would leave some of it out. No text is lost.


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """At the start. Turns that one speaker takes in a row are joined."""
    systems = [message for message in messages if message["role"] == "system"]
    return _joined(systems + [message for message in messages if message["role"] != "system"])


def _with_tools_as_text(messages: list[Message]) -> list[Message]:
    return _joined([_calls_as_text(_result_as_text(message)) for message in messages])


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    return _joined([_result_as_text(message) for message in messages])


def _as_a_dialogue(messages: list[Message]) -> list[Message]:
    """The user and the assistant by turns, and the user first."""
    turns = [
        one | {"role": "user"} if one["role"] == "system" else one for one in _with_tools_as_text(messages)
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
