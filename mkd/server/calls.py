"""The body of an HTTP call, as engine requests. No field that could change the output is ignored."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.engine import Engine
from mkd.errors import RequestError
from mkd.scheduler.request import Observer, Request
from mkd.scheduler.settings import Settings
from mkd.server.errors import ApiError, bad_field
from mkd.text.prompts import is_many

MAX_CHOICES, MAX_TOP_LOGPROBS = 256, 20

_SAMPLING = ("temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "cache_salt")
_COMMON = {*_SAMPLING, "model", "max_tokens", "n", "stream", "stream_options", "logprobs"}
_OF_CHAT = _COMMON | {"messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"}
_OF_COMPLETION = _COMMON | {"prompt", "echo"}
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "parallel_tool_calls"),
}
# Unsupported, but many clients send them with the value that turns them off.
_OFF: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens")},
    "repetition_penalty": [1],
    "best_of": [1],
    "logit_bias": [{}],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}


@dataclass(frozen=True)
class Choice:
    prompt: list[int]
    request: Request | None  # None where only the echo is wanted
    echo: str | None
    scoring: Request | None  # gives the echoed prompt's log-probabilities


@dataclass(frozen=True)
class Call:
    is_chat: bool
    choices: list[Choice]
    choices_per_prompt: int
    top_logprobs: int | None  # None for no log-probabilities at all
    is_streamed: bool
    streams_usage: bool


def parse_call(llm: Engine, model: str, body: bytes, is_chat: bool) -> Call:
    """Tokenises, so it may be slow. It changes nothing in the engine, and may run on any thread."""
    fields = _fields(body, _OF_CHAT if is_chat else _OF_COMPLETION)
    if fields.get("model", model) != model:
        raise ApiError(404, f"this server has only the model {model!r}", "model_not_found", "model")
    stream_options = fields.get("stream_options", {})
    if not isinstance(stream_options, dict):
        raise bad_field("stream_options", "must be an object")
    is_streamed, streams_usage = _flag(fields, "stream"), _flag(stream_options, "include_usage")
    top, is_echoed = _top_logprobs(fields, is_chat), _flag(fields, "echo")
    limit_name = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
    limit = _integer(fields, limit_name, 0 if is_echoed else 1, 2**31, None if is_chat else 16)
    if fields.get("max_tokens", limit) != limit:
        raise bad_field("max_tokens", "and max_completion_tokens disagree")
    sampling = _sampling(fields)
    prompts, template = _chat_prompt(fields) if is_chat else _completion_prompts(fields)
    copies = _integer(fields, "n", 1, MAX_CHOICES, 1)
    if len(prompts) * copies > (most := min(MAX_CHOICES, llm.sizes.max_queue)):
        raise bad_field("prompt" if copies == 1 else "n", f"asks for more than {most} choices in one call")

    choices, observe = [], functools.partial(_likeliest, top) if top else None
    group = object()  # however many choices a call has, it gets one call's share of the engine
    for prompt in prompts:
        tokens = llm.tokenize(prompt, template=template)
        count = max(llm.sizes.longest_request - len(tokens), 1) if limit is None else limit
        echo = _as_text(llm, prompt) if is_echoed else None
        for copy in range(copies):
            seed = None if sampling.seed is None else (sampling.seed + copy) % 2**64
            asked: dict[str, Any] = vars(sampling) | {"max_tokens": count, "seed": seed}
            request = llm.prepare(tokens, observe=observe, group=group, **asked) if count else None
            is_scored = is_echoed and top is not None and len(tokens) > 1
            scoring = _scoring(llm, tokens, sampling, observe, group) if is_scored else None
            choices.append(Choice(tokens, request, echo, scoring))
    return Call(is_chat, choices, copies, top, is_streamed, streams_usage)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return given


def _fields(body: bytes, supported: set[str]) -> dict[str, Any]:
    fields = {name: value for name, value in json_object(body).items() if value is not None}
    for name in sorted(fields.keys() - supported - _WITHOUT_EFFECT):
        if fields[name] not in _OFF.get(name, ()):
            raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
    return fields


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(fields.get(name), bool | None):
        raise bad_field(name, "must be true or false")
    return bool(fields.get(name))


def _integer(fields: dict[str, Any], name: str, low: int, high: int, default: int | None) -> Any:
    try:
        return validate.integer(name, fields[name], low, high, RequestError) if name in fields else default
    except RequestError as error:
        raise ApiError(400, str(error), param=name) from None


def _top_logprobs(fields: dict[str, Any], is_chat: bool) -> int | None:
    if not is_chat:
        return _integer(fields, "logprobs", 0, MAX_TOP_LOGPROBS, None)
    top = _integer(fields, "top_logprobs", 0, MAX_TOP_LOGPROBS, 0)
    if top and not _flag(fields, "logprobs"):
        raise bad_field("top_logprobs", "needs logprobs to be true")
    return top if _flag(fields, "logprobs") else None


def _sampling(fields: dict[str, Any]) -> Settings:
    given = {"temperature": 1.0} | {name: fields[name] for name in _SAMPLING if name in fields}
    if given.get("top_k") == -1:  # how other servers spell "keep every token"
        del given["top_k"]
    for name, value in given.items():
        try:
            Settings.parse({name: value})
        except RequestError as error:
            raise ApiError(400, str(error), param=name) from None
    return Settings.parse(given)


def _chat_prompt(fields: dict[str, Any]) -> tuple[list[Any], dict[str, Any] | None]:
    messages, template = fields.get("messages"), fields.get("chat_template_kwargs", {})
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        raise bad_field("messages", "must be a non-empty list of objects with a role and content")
    if not all(isinstance(m.get("role"), str) and m["role"] in _ROLES for m in messages):
        raise bad_field("messages", f"may have only the roles {', '.join(_ROLES)}")
    if not isinstance(template, dict) or template.keys() & {"messages", "tools"}:
        raise bad_field("chat_template_kwargs", "must be an object, without messages or tools")
    return [[message | {"role": _ROLES[message["role"]]} for message in messages]], template


def _completion_prompts(fields: dict[str, Any]) -> tuple[list[Any], dict[str, Any] | None]:
    prompts = fields["prompt"] if is_many(fields.get("prompt")) else [fields.get("prompt")]
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise bad_field("prompt", "must be text, token ids, or a list of either")
    return prompts, None


def _as_text(llm: Engine, prompt: str | list[int]) -> str:
    return prompt if isinstance(prompt, str) else llm.tokenizer.decode(prompt) if llm.tokenizer else ""


def _scoring(
    llm: Engine, tokens: list[int], sampling: Settings, observe: Observer | None, group: object
) -> Request:
    """Prefill gives no logits but its last, so the prompt goes through decode, as in `Engine.score`."""
    settings: dict[str, Any] = {
        "max_tokens": len(tokens) - 1,
        "ignore_eos": True,
        "cache_salt": sampling.cache_salt,
    }
    return llm.prepare(tokens[:1], forced=tokens[1:], observe=observe, group=group, **settings)


def _likeliest(count: int, index: int, logits: np.ndarray) -> list[tuple[int, float]]:
    shifted = logits - logits.max()
    tokens = np.argpartition(-shifted, min(count, len(logits)) - 1)[:count]
    tokens = tokens[np.lexsort((tokens, -shifted[tokens]))]
    return list(zip(tokens.tolist(), (shifted[tokens] - np.log(np.exp(shifted).sum())).tolist(), strict=True))
