"""What a call may say. A field is honoured, harmless, or refused by name, and null is the same as none."""

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from mkd.scheduler.settings import MAX_TOP_LOGPROBS
from mkd.server.errors import ApiError
from mkd.text.chat.messages import WITHOUT_EFFECT

MAX_CHOICES, MAX_BIASES = 256, 1024

_Body = TypeVar("_Body", bound="Body")
_Item = TypeVar("_Item")
# Without this, a list of a million bad items would make a million errors.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Integer = Annotated[
    int,
    pydantic.BeforeValidator(
        lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
    ),
]
_WITHOUT_EFFECT = {*WITHOUT_EFFECT, "parallel_tool_calls"}
# Unsupported, but many clients send them with the value that turns them off.
_OFF: dict[str, list[Any]] = {
    "min_tokens": [0],
    "best_of": [1],
    "length_penalty": [1],
    "use_beam_search": [False],
    "suffix": [""],
    "echo": [False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}


class _Strict(BaseModel):
    """A JSON object whose values are never converted to another type."""

    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    """A body's `stream_options`."""

    include_usage: bool | None = None


class Message(_Strict):
    """A chat message. All but its role is the chat template's business."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]


class Sampling(_Strict):
    """The JSON types of a request's settings. The engine checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: _Integer | None = None
    min_p: float | None = None
    seed: _Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_BIASES)] | None = None
    stop: str | _List[str] | None = None
    stop_token_ids: Annotated[_List[_Integer], Field(max_length=MAX_BIASES)] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None


class Body(Sampling):
    """The fields that completions and chats share."""

    model: str | None = None
    max_tokens: Annotated[_Integer, Field(ge=0, le=2**31)] | None = None
    n: Annotated[_Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    do_sample: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None
    prompt_cache_key: Any = None  # only a hint, so no value is refused


class CompletionBody(Body):
    """The body of `POST /v1/completions`."""

    prompt: str | _List[int] | _List[str | _List[int]]
    echo: bool = False
    logprobs: Annotated[_Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


class ChatBody(Body):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[_List[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[_Integer, Field(ge=1, le=2**31)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[_Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: _List[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    hold_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    enable_thinking: bool | None = None
    thinking: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: _List[dict[str, Any]] | None = None


def json_object(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return given


def parse_body(kind: type[_Body], body: bytes, most_messages: int) -> _Body:
    fields = {name: value for name, value in json_object(body).items() if value is not None}
    for name in fields.keys() - kind.model_fields.keys() - _WITHOUT_EFFECT:
        if fields[name] not in _OFF.get(name, ()):
            raise ApiError(400, f"{name[:100]} is not supported", "unsupported_parameter", name[:100])
    if isinstance(fields.get("messages"), list) and len(fields["messages"]) > most_messages:
        problem = f"there are {len(fields['messages'])} messages, but max_context is {most_messages} tokens"
        raise ApiError(400, problem, "context_length_exceeded", "messages")
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as refusal:
        errors = refusal.errors(include_input=False)
        field, *inner = errors[0]["loc"]
        # Of a union, each member has an error of its own, and its type's name in the path.
        is_union = any(error["loc"][0] == field and error["loc"][1:2] != tuple(inner[:1]) for error in errors)
        path = str(field) if is_union else ".".join(map(str, errors[0]["loc"]))
        reasons = dict.fromkeys(error["msg"] for error in errors if error["loc"][0] == field)
        raise ApiError(400, f"{path}: {', or '.join(reasons)}", param=str(field)) from None
