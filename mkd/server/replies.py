"""Updates as OpenAI's completion and chat objects. A whole reply is made like a chunk, from all at once.

A list with an item for each token is an iterator, so that a large reply is never held whole.
"""

import codecs
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mkd.scheduler.request import Likeliest
from mkd.server.calls import Call
from mkd.server.engine_thread import Update
from mkd.text.tokenizer import Tokenizer

_Scored = tuple[int, float | None]  # a token, and its log-probability if it has one


class ResponseWriter:
    """Writes one call's response, whole or in chunks."""

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer | None) -> None:
        self._call, self._tokenizer = call, tokenizer
        kind = "text_completion"
        if call.is_chat:
            kind = "chat.completion.chunk" if call.is_streamed else "chat.completion"
        self._heading = {
            "id": ("chatcmpl-" if call.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._calls_sent: dict[int, int] = {}  # by choice, once it has begun
        self._offsets: dict[int, _Offsets] = defaultdict(lambda: _Offsets(tokenizer))

    def is_large(self, updates: Iterable[Update]) -> bool:
        """Too much to write on the event loop."""
        top = self._call.top_logprobs
        each = 4 if top is None else 100 * (1 + top)  # about so many characters for a token
        return sum(len(update.token_ids) for update in updates) * each > 32 << 10

    def whole(self, updates: Iterable[Update]) -> dict[str, Any]:
        by_choice: list[list[Update]] = [[] for _ in self._call.choices]
        for update in updates:
            by_choice[update.choice].append(update)
        return self.usage() | {"choices": [self._choice(some) for some in by_choice]}

    def chunk(self, update: Update) -> dict[str, Any]:
        usage = {"usage": None} if self._call.streams_usage else {}
        return self._heading | {"choices": [self._choice([update])], **usage}

    def usage(self) -> dict[str, Any]:
        """Only once every request has ended. A prompt counts once, however many choices it has."""
        choices = self._call.choices
        firsts = choices[:: self._call.choices_per_prompt]
        prompt = sum(len(choice.prompt) for choice in firsts)
        cached = sum(choice.request.cached_tokens for choice in firsts if choice.request)
        new = sum(len(choice.request.token_ids) for choice in choices if choice.request)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return self._heading | {"choices": [], "usage": counts | details}

    def _choice(self, updates: Sequence[Update]) -> dict[str, Any]:
        """An echo, what was generated, or both."""
        last, is_chat = updates[-1], self._call.is_chat
        choice: dict[str, Any] = {"index": last.choice, "logprobs": None, "finish_reason": last.finish_reason}
        if self._call.top_logprobs is not None:
            choice["logprobs"] = self._chat_logprobs(last) if is_chat else self._text_logprobs(updates)
        if not is_chat:
            return choice | {"text": "".join(update.text for update in updates)}
        return choice | {"delta" if self._call.is_streamed else "message": self._message(last)}

    def _message(self, update: Update) -> dict[str, Any]:
        message: dict[str, Any] = {} if update.choice in self._calls_sent else {"role": "assistant"}
        message["content"] = update.text
        if update.reasoning:
            message["reasoning_content"] = update.reasoning
        sent = self._calls_sent.get(update.choice, 0)
        self._calls_sent[update.choice] = sent + len(update.calls)
        if update.calls and self._call.is_streamed:
            message["tool_calls"] = [
                {"index": n, **call.to_dict()} for n, call in enumerate(update.calls, sent)
            ]
        elif update.calls:
            message |= {
                "content": update.text or None,
                "tool_calls": [call.to_dict() for call in update.calls],
            }
        return message

    def _chat_logprobs(self, update: Update) -> dict[str, Any]:
        """A list for each field of the message. A token is listed only once its text is sent."""
        request = self._call.choices[update.choice].request
        assert request

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
            return {"token": self._name(token), "logprob": logprob, "bytes": list(data)}

        def entries(field: str) -> Iterator[dict[str, Any]]:
            for index in (index for index, its_field in update.token_fields if its_field == field):
                chosen = request.token_ids[index], request.logprobs[index]
                others = _scored(request.likeliest[index] if request.likeliest else None)
                yield entry(*chosen) | {"top_logprobs": [entry(*one) for one in others]}

        fields = dict.fromkeys(["content", *(field for _, field in update.token_fields)])
        return {field: entries(field) for field in fields}

    def _text_logprobs(self, updates: Sequence[Update]) -> dict[str, Any]:
        offsets = self._offsets[updates[0].choice]
        return {
            "tokens": (self._name(token) for update in updates for token in update.token_ids),
            "token_logprobs": (logprob for update in updates for logprob in update.logprobs),
            "top_logprobs": (
                None if chosen[1] is None else {self._name(id): value for id, value in [*likeliest, chosen]}
                for chosen, likeliest in _with_likeliest(updates)
            ),
            "text_offset": (offset for update in updates for offset in offsets.of(update)),
        }

    def _name(self, token: int) -> str:
        return (self._tokenizer.token_name(token) if self._tokenizer else "") or f"token_id:{token}"


def as_json(value: Any) -> str:
    return json.dumps(value, default=list)


def json_parts(value: Any) -> Iterator[str]:
    """The same text as `as_json`, an iterator's item at a time."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from json_parts(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from json_parts(item) if isinstance(value, list) else [json.dumps(item)]
        yield "]"
    else:
        yield json.dumps(value)


def _with_likeliest(updates: Sequence[Update]) -> Iterator[tuple[_Scored, list[_Scored]]]:
    for update in updates:
        for index, chosen in enumerate(zip(update.token_ids, update.logprobs, strict=True)):
            yield chosen, _scored(update.likeliest[index] if update.likeliest else None)


def _scored(likeliest: Likeliest | None) -> list[_Scored]:
    return list(likeliest.to_dict().items()) if likeliest else []


class _Offsets:
    """The character of a choice's text at which each token starts."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def of(self, update: Update) -> Iterator[int]:
        for data in self._as_echoed(update) if update.is_echo else map(self._bytes, update.token_ids):
            yield self._characters
            self._characters += len(self._decoder.decode(data))
        if update.is_echo:
            self._decoder.reset()
            self._characters = len(update.text)

    def _as_echoed(self, update: Update) -> Iterator[bytes]:
        """A prompt's own text names its control tokens, and lacks what the tokenizer put in."""
        text, at = update.text.encode(), 0
        for token in update.token_ids:
            data = self._bytes(token)
            name = self._tokenizer.token_name(token).encode() if self._tokenizer and not data else data
            spellings = (name, name.removeprefix(b" "))
            found = next((one for one in spellings if text.startswith(one, at)), text[at : at + len(data)])
            at += len(found)
            yield found

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""
