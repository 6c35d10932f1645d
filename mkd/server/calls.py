"""The body of an HTTP call, as engine requests.

A setting that a call leaves out is the model's own, from generation_config.json, or OpenAI's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.engine import Engine
from mkd.errors import CheckpointError, RequestError, warn_once
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings, seed_of_choice
from mkd.server.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, Sampling
from mkd.server.errors import ApiError, bad_field, require_model
from mkd.text.chat.messages import FOR_THE_TEMPLATE, template_variables
from mkd.text.prompts import PROMPT_OPTIONS, ReadPrompt, is_many

_COMPLETION_TOKENS, _FEW_CHOICES = 16, 16
OPENAI_DEFAULTS: Mapping[str, Any] = {"temperature": 1.0}
_TAKEN = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LACKING = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
}
_LACKING |= dict.fromkeys(["begin_suppress_tokens", "bad_words_ids"], 0)


@dataclass(frozen=True)
class Choice:
    """One of the completions that a call asks for, with the requests that make it."""

    prompt: list[int]
    request: Request | None  # None where only the echo is wanted
    echo: str | None
    scoring: Request | None  # gives the echoed prompt's log-probabilities


@dataclass(frozen=True)
class Call:
    """A checked call: its choices, and the form that its response takes."""

    is_chat: bool
    choices: list[Choice]
    choices_per_prompt: int
    top_logprobs: int | None  # None for no log-probabilities at all
    is_streamed: bool
    streams_usage: bool


@dataclass(frozen=True)
class CallReader:
    """Turns bodies into calls, within one server's defaults and limits."""

    llm: Engine
    model: str
    defaults: Mapping[str, Any]
    max_reply: int  # tokens and listed alternatives, over all of a call's choices

    def read(self, body: ChatBody | CompletionBody, tenant: str, session: str | None = None) -> Call:
        """Tokenises, so it may be slow. It changes nothing in the engine, and may run on any thread.

        `session` is from a header, and wins over the body's `prompt_cache_key`.
        """
        hint = session or body.prompt_cache_key
        affinity = f"{tenant}{hint}" if hint else None
        require_model(body.model, self.model)
        is_echoed = isinstance(body, CompletionBody) and body.echo
        top, limit = _top_logprobs(body), _token_limit(body, is_echoed)
        sampling = self._sampling(body, tenant, top or 0)
        prompts, asked = _prompts(body), _asked(body)
        if len(prompts) * body.n > (most := min(MAX_CHOICES, self.llm.sizes.max_queue)):
            raise bad_field(
                "prompt" if body.n == 1 else "n", f"asks for more than {most} choices in one call"
            )
        choices, size = list[Choice](), 0
        group = object()  # however many choices a call has, it gets one call's share of the engine
        for prompt in prompts:
            read = self.llm.read(prompt, **asked)
            tokens = read.token_ids
            count = self._room_after(tokens) if limit is None else limit
            echoed = len(tokens) if is_echoed else 0
            size += body.n * (min(count, self.llm.max_context) + echoed) * (1 + (top or 0))
            if size > self.max_reply:
                problem = f"the reply could hold over {self.max_reply} tokens and alternatives"
                raise ApiError(
                    400, f"{problem}; lower max_tokens, n or the log-probabilities", "reply_too_large"
                )
            echo = self._as_text(prompt) if is_echoed else None
            for copy in range(body.n):
                seed = seed_of_choice(sampling.seed, copy)
                settings: dict[str, Any] = vars(sampling) | {"max_tokens": count, "seed": seed}
                settings["affinity"] = affinity
                request = self.llm.prepare(read, group=group, **settings) if count else None
                is_scored = is_echoed and top is not None and len(tokens) > 1
                scoring = self._scoring(read, sampling, group) if is_scored else None
                choices.append(Choice(tokens, request, echo, scoring))
        with_usage = bool(body.stream_options.include_usage)
        return Call(isinstance(body, ChatBody), choices, body.n, top, body.stream, with_usage)

    def _sampling(self, body: Body, tenant: str, top_logprobs: int) -> Settings:
        given = {name: value for name in Sampling.model_fields if (value := getattr(body, name)) is not None}
        # As other servers spell "keep every token" and "any seed".
        given |= {name: plain for name, plain in {"top_k": 0, "seed": None}.items() if given.get(name) == -1}
        for name, value in given.items():
            try:
                Settings.parse({name: value})
            except RequestError as error:
                raise ApiError(400, str(error), param=name) from None
        if not body.do_sample:
            given["temperature"] = 0
        given["cache_salt"] = tenant + given.get("cache_salt", "")
        return Settings.parse({**self.defaults, **given, "top_logprobs": top_logprobs})

    def _room_after(self, prompt: list[int]) -> int:
        room = max(self.llm.sizes.longest_request - len(prompt), 1)
        return min(room, self.defaults.get("max_tokens", room))

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.llm.tokenizer.decode(prompt) if self.llm.tokenizer else ""

    def _scoring(self, read: ReadPrompt, sampling: Settings, group: object) -> Request:
        """Prefill gives no logits but its last, so the prompt goes through decode, as in `Engine.score`."""
        first, *others = read.token_ids
        settings: dict[str, Any] = {"ignore_eos": True, "cache_salt": sampling.cache_salt, "group": group}
        settings["top_logprobs"] = sampling.top_logprobs
        return self.llm.prepare([first], forced=others, max_tokens=len(others), **settings)


def is_slow_to_read(body: ChatBody | CompletionBody) -> bool:
    """However short it is, since it may compile a grammar or make many requests."""
    has_grammar = body.response_format not in (None, {"type": "text"})
    has_grammar |= isinstance(body, ChatBody) and bool(body.tools)
    return has_grammar or body.n * len(_prompts(body)) > _FEW_CHOICES


def _top_logprobs(body: ChatBody | CompletionBody) -> int | None:
    if isinstance(body, CompletionBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs logprobs to be true")
    return body.top_logprobs if body.logprobs else None


def _token_limit(body: ChatBody | CompletionBody, is_echoed: bool) -> int | None:
    if body.max_tokens == 0 and not is_echoed:
        raise bad_field("max_tokens", "must be at least 1")
    if isinstance(body, CompletionBody):
        return _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise bad_field("max_tokens", "and max_completion_tokens disagree")
    return body.max_completion_tokens or body.max_tokens


def _prompts(body: ChatBody | CompletionBody) -> list[Any]:
    if isinstance(body, CompletionBody):
        return list(body.prompt) if is_many(body.prompt) else [body.prompt]
    return [[{"role": message.role, **(message.model_extra or {})} for message in body.messages]]


def _asked(body: ChatBody | CompletionBody) -> dict[str, Any]:
    """For `Engine.read`."""
    if isinstance(body, CompletionBody):
        return {"response_format": body.response_format}
    if body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise bad_field("chat_template_kwargs", "may hold neither messages nor tools")
    names = ("add_generation_prompt", "continue_final_message", "documents", *FOR_THE_TEMPLATE)
    variables = template_variables({name: getattr(body, name) for name in names}, body.chat_template_kwargs)
    return {name: variables if name == "template" else getattr(body, name) for name in PROMPT_OPTIONS}


def model_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {**OPENAI_DEFAULTS, **{name: config[name] for name in _TAKEN if config.get(name) is not None}}
    if defaults.get("top_k") == -1:
        del defaults["top_k"]
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    if config.get("stop_strings"):
        defaults["stop"] = config["stop_strings"]
    if isinstance(suppressed := config.get("suppress_tokens"), list):
        defaults["logit_bias"] = dict.fromkeys(map(str, suppressed), -100)
    try:
        Settings.parse(defaults)
    except RequestError as error:
        raise CheckpointError(
            f"in generation_config.json, {error}; --no-model-defaults leaves it unread"
        ) from None
    if lacking := [name for name, off in _LACKING.items() if config.get(name) and config[name] != off]:
        warn_once(f"generation_config.json sets {', '.join(lacking)}, which mkd does not apply")
    return defaults
