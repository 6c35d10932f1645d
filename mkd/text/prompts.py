"""What users pass as a prompt, as checked token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.errors import RequestError
from mkd.text.tokenizer import Messages, Tokenizer

Prompt = str | Sequence[int] | np.ndarray | Messages

# Tokenising is the slow part, so text that could hardly fit is refused before it.
_CHARACTERS_PER_TOKEN = 64


class PromptReader:
    def __init__(self, tokenizer: Tokenizer | None, vocab: int, max_context: int) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._max_context = max_context

    def tokens(
        self, prompt: Any, what: str = "prompt", template: Mapping[str, Any] | None = None
    ) -> list[int]:
        prompt = as_lists(prompt)
        if isinstance(prompt, str):
            tokenizer = self._tokenizer_for(prompt, what)
            ids = tokenizer.encode(prompt, continuation=what == "continuation") if prompt else []
        elif template is not None or is_messages(prompt):
            ids = self._tokenizer_for(str(prompt), what).encode_chat(prompt, **(template or {}))
        elif isinstance(prompt, list | tuple | range):
            ids = prompt  # type: ignore[assignment]
        else:
            raise RequestError(f"a {what} is text, token ids or chat messages, not {type(prompt).__name__}")
        if not ids:
            raise RequestError(f"the {what} is empty")
        if len(ids) > self._max_context:
            raise RequestError(f"the {what} has {len(ids)} tokens, but max_context is {self._max_context}")
        if all(type(token) is int for token in ids) and min(ids) >= 0 and max(ids) < self._vocab:
            return list(ids)
        return [validate.integer("a token id", token, 0, self._vocab - 1, RequestError) for token in ids]

    def _tokenizer_for(self, text: str, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "this model has no tokenizer.json or tiktoken.model, so prompts must be token ids"
            )
        if len(text) > self._max_context * _CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"the {what} has {len(text)} characters, far over max_context of {self._max_context} tokens"
            )
        return self._tokenizer


def as_lists(value: Any) -> Any:
    """NumPy and JAX arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def is_many(prompts: Any) -> bool:
    """Whether this is a list of prompts, and not one prompt that is itself a list."""
    if not isinstance(prompts, list | tuple) or not prompts:
        return False
    return isinstance(as_lists(prompts[0]), str | list | tuple | range)
