"""Updates as OpenAI's completion and chat objects. A whole reply is made like a chunk, from all at once."""

import codecs
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mkd.server.calls import Call
from mkd.server.engine_thread import Token, Update
from mkd.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, call: Call, model: str, tokenizer: Tokenizer | None) -> None:
        self._call, self._tokenizer = call, tokenizer
        kind = "chat.completion" + ".chunk" * call.is_streamed if call.is_chat else "text_completion"
        self._heading = {
            "id": ("chatcmpl-" if call.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._offsets: dict[int, _Offset] = defaultdict(_Offset)

    def whole(self, updates: Iterable[Update]) -> dict[str, Any]:
        merged = [Update(index, "", [], None) for index in range(len(self._call.choices))]
        for index, text, tokens, reason in updates:
            merged[index] = Update(index, merged[index].text + text, merged[index].tokens + tokens, reason)
        return self.usage() | {"choices": [self._choice(update) for update in merged]}

    def chunk(self, update: Update) -> dict[str, Any]:
        usage = {"usage": None} if self._call.streams_usage else {}
        return self._heading | {"choices": [self._choice(update)], **usage}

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

    def _choice(self, update: Update) -> dict[str, Any]:
        choice = {"index": update.choice, "logprobs": None, "finish_reason": update.finish_reason}
        is_chat = self._call.is_chat
        if self._call.top_logprobs is not None:
            choice["logprobs"] = self._chat_logprobs(update) if is_chat else self._text_logprobs(update)
        if not is_chat:
            return choice | {"text": update.text}
        role = {} if update.choice in self._begun else {"role": "assistant"}
        self._begun.add(update.choice)
        return choice | {"delta" if self._call.is_streamed else "message": {**role, "content": update.text}}

    def _chat_logprobs(self, update: Update) -> Any:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*one) for one in _likeliest(token)]}
            for token in update.tokens
        ]
        return {"content": content}

    def _text_logprobs(self, update: Update) -> Any:
        def rivals(token: Token) -> dict[str, float | None]:
            return {self._name(id): value for id, value in [*token.likeliest, (token.id, token.logprob)]}

        tokens, offset = update.tokens, self._offsets[update.choice]
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else rivals(token) for token in tokens],
            "text_offset": [offset.advance(self._bytes(token.id)) for token in tokens],
        }

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        return (self._tokenizer.token_name(token) if self._tokenizer else "") or f"token_id:{token}"


def _likeliest(token: Token) -> list[tuple[int, float | None]]:
    """The chosen token has one log-probability wherever it appears, since clients compare them."""
    return [(id, token.logprob if id == token.id else value) for id, value in token.likeliest]


class _Offset:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def advance(self, data: bytes) -> int:
        """Where the token with these bytes starts."""
        start = self._characters
        self._characters += len(self._decoder.decode(data))
        return start
