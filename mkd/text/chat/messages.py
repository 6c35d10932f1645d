"""Messages in every form that OpenAI's API accepts, brought to one form, and the fields sent beside them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mkd.base import validate
from mkd.errors import RequestError

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# What the clients of OpenAI, Moonshot and Z.ai send beside a chat's messages.
FOR_THE_TEMPLATE = ("reasoning_effort", "verbosity", "enable_thinking", "thinking")
# Records, and hints about caching and delivery. None of them changes a reply.
WITHOUT_EFFECT = {"user", "user_id", "request_id", "metadata", "store", "service_tier", "safety_identifier"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
WITHOUT_EFFECT |= {"prediction", "tool_stream"}


class Conversation(NamedTuple):
    """A private copy of what a chat template was given."""

    messages: list[Message]
    variables: dict[str, Any]


def is_message(value: Any) -> bool:
    """A dictionary, or a message object of OpenAI's client."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def checked(messages: Any) -> list[Message]:
    """Messages with no None and with a string for content, since templates print either literally."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list of objects with a role and content")
    result, last_call = [], "call_0"
    for index, given in enumerate(messages):
        message = _checked(index, given)
        # Before there were tools, a turn had one function call, and neither it nor its result had an id.
        if isinstance(function := message.pop("function_call", None), Mapping):
            last_call = f"call_{index}"
            call = {"id": last_call, "type": "function", "function": function}
            message["tool_calls"] = [*message.get("tool_calls", []), call]
        if message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": last_call}
        result.append(message)
    return result


def with_reasoning(text: Any) -> Message:
    return dict.fromkeys(REASONING_FIELDS[:2], text)


def _checked(index: int, given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"message {index} must be an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    may_be_empty = "content" in given or given["role"] in ("assistant", "function")
    content = message.get("content", message.get("refusal", "") if may_be_empty else None)
    if isinstance(content, list) and None not in (texts := [_text_of(part) for part in content]):
        content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise RequestError(f"the content of message {index} must be a string or a list of text parts")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise RequestError(f"the tool_calls of message {index} must be a list of objects")
    if not isinstance(message.get("function_call", {}), Mapping):
        raise RequestError(f"the function_call of message {index} must be an object")
    if calls:
        message["tool_calls"] = [_as_a_function_call(call) for call in calls]
    reasoning = next((message[name] for name in REASONING_FIELDS if name in message), None)
    return message | {"content": content} | ({} if reasoning is None else with_reasoning(reasoning))


def _text_of(part: object) -> str | None:
    text = (
        part.get(part["type"])
        if isinstance(part, Mapping) and part.get("type") in ("text", "refusal")
        else None
    )
    return text if isinstance(text, str) else None


def _as_a_function_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """A custom tool takes one text."""
    if not isinstance(custom := call.get("custom"), Mapping):
        return call
    function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    return {"id": call.get("id"), "type": "function", "function": function}


def template_variables(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, the template's variables as the client named them, with those that these fields stand for."""
    variables = dict(given)

    def add(field: str, name: str, value: Any) -> None:
        if value is not None and variables.setdefault(name, value) != value:
            raise RequestError(f"{field} and the other settings for the chat template disagree about {name}")

    for name, value in fields.items():
        if name != "thinking":
            add(name, name, value)
    if (thinking := fields.get("thinking")) is not None:
        if not isinstance(thinking, Mapping):
            raise RequestError(f'thinking must be an object such as {{"type": "disabled"}}, not {thinking!r}')
        validate.known_names("field in thinking", thinking, ["type", "keep", "clear_thinking"], RequestError)
        kind, keep = thinking.get("type"), thinking.get("keep")
        if kind not in (None, "enabled", "disabled") or keep not in (None, "all"):
            raise RequestError('in thinking, type must be "enabled" or "disabled", and keep "all" or null')
        add("thinking", "enable_thinking", kind and kind == "enabled")
        # Kimi's templates have one name for keeping earlier turns' reasoning, and GLM's the other.
        add("thinking", "clear_thinking", False if keep else thinking.get("clear_thinking"))
        if "clear_thinking" in variables:
            variables.setdefault("preserve_thinking", not variables["clear_thinking"])
    return variables
