"""Messages as clients send them, put in the form that one template reads.

Templates disagree on how a tool call is given, and most drop one in silence if it is given otherwise. So
each is tried on a small conversation, and gets the form that it showed.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mkd.errors import RequestError
from mkd.text.chat.dialects import END_THINK, THINK, Dialect
from mkd.text.chat.template import Template

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_QUESTION, _PROBE = {"role": "user", "content": "?"}, "xprobex"


def is_message(value: Any) -> bool:
    """A dictionary, or a message object of OpenAI's client."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def checked(messages: Any) -> list[Message]:
    """Messages with no None and with a string for content, since templates print either literally."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list of objects with a role and content")
    return [_checked(index, message) for index, message in enumerate(messages)]


def _checked(index: int, given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"message {index} must be an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if "content" in given or "tool_calls" in given else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"the content of message {index} must be a string or a list of text parts")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise RequestError(f"the tool_calls of message {index} must be a list of objects")
    if "function_call" in message:
        raise RequestError(f"message {index} has a function_call; give it in tool_calls")
    if not calls:
        message.pop("tool_calls", None)
    reasoning = next((message[name] for name in REASONING_FIELDS if name in message), None)
    return message | {"content": content} | ({} if reasoning is None else _with_reasoning(reasoning))


def _with_reasoning(text: Any) -> Message:
    return dict.fromkeys(REASONING_FIELDS[:2], text)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


class History:
    def __init__(self, template: Template, dialect: Dialect | None) -> None:
        self._template, self._dialect = template, dialect
        self._shows_call = functools.cache(self._probe_call)
        self._shows_role = functools.lru_cache(64)(self._probe_role)

    def adapted(self, messages: list[Message], hide: Callable[[Any], Any]) -> list[Message]:
        """`hide` is for the strings within a call, once they have the form that the template will see."""
        for index, message in enumerate(messages):
            if message["role"] not in ROLES and not self._shows_role(message["role"]):
                raise RequestError(
                    f"the chat template would leave out message {index}, whose role is {message['role']!r}"
                )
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
        return message | _with_reasoning(reasoning) | {"content": answer}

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
                converted = [_converted(index, call, as_text) for call in calls]
                return message | {"content": text or content, "tool_calls": hide(converted)}
        if self._dialect and not self._dialect.argument and not self._dialect.id:
            pairs = [
                (hide(one["name"]), hide(_converted(index, one, True)["arguments"])) for one in functions
            ]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return others | {"content": text + self._dialect.write(pairs)}
        if all(self._shows_call(*form) is None for form in forms):  # nothing was learnt
            return message | {"tool_calls": hide([_converted(index, call, False) for call in calls])}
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

    def _probe_role(self, role: str) -> bool:
        message = {"role": role, "content": _PROBE}
        texts = self._template.probe(message, _QUESTION), self._template.probe(_QUESTION, message)
        return any(text is None or _PROBE in text for text in texts)


def _converted(index: int, call: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _converted(index, call["function"], as_text)}
    arguments = call.get("arguments") or {}
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif isinstance(arguments, str) and not as_text:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise RequestError(f"the arguments of a tool call in message {index} must be a JSON object")
    return {**call, "arguments": arguments}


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
