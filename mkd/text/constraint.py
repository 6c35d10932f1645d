"""Which tokens a grammar allows next, from llguidance."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.errors import RequestError, needing_extra
from mkd.text.tokenizer import Tokenizer


class DeadEnd(Exception):
    """The tokens so far break the grammar, or following it takes more work than llguidance allows."""


class Constraint:
    """A compiled grammar. It never changes, and each request follows it with a `Cursor` of its own."""

    def __init__(self, matcher: Any, vocab: int) -> None:
        self._matcher, self.vocab = matcher, vocab
        self._copying = threading.Lock()

    def new_matcher(self) -> Any:
        with self._copying:
            return self._matcher.deep_copy()


class Cursor:
    def __init__(self, constraint: Constraint) -> None:
        self._constraint, self._matcher, self._taken = constraint, None, 0

    def allowed_after(self, tokens: Sequence[int]) -> np.ndarray:
        """bool [vocab]. The tokens are the whole reply so far."""
        # Put back only once it has caught up, so that after an interrupt it starts again.
        matcher, self._matcher = self._matcher, None
        if matcher is None:
            matcher, self._taken = self._constraint.new_matcher(), 0
        matcher.consume_tokens(list(tokens[self._taken :]))
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise DeadEnd(_reason(matcher))
        self._taken = len(tokens)
        self._matcher = matcher
        return (
            np.unpackbits(np.frombuffer(bits, np.uint8), count=self._constraint.vocab, bitorder="little") > 0
        )


class Constraints:
    """Compiles grammars for one model, on any thread."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int], vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._end_tokens = sorted(token for token in end_tokens if 0 <= token < vocab)
        self.compile = functools.lru_cache(8)(self._compile)

    def _compile(self, grammar: str) -> Constraint:
        with needing_extra("grammar"):
            import llguidance
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"the schema cannot be enforced: {_reason(matcher)}")
        return Constraint(matcher, self._vocab)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        if not self._end_tokens:
            raise RequestError("this model has no end token, so nothing could end a constrained reply")
        words = _Words(self._tokenizer, self._end_tokens, self._vocab)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(words), eos_token=self._end_tokens)


def _reason(matcher: Any) -> str:
    return str(matcher.get_error().strip().partition("\n")[0][:300])


class _Words:
    """A tokenizer, as llguidance reads one. Its special tokens never match text in a grammar."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: list[int], vocab: int) -> None:
        self._encode = tokenizer.encode_plain
        self.eos_token_id, self.bos_token_id = end_tokens[0], None
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab)]
        special = {tokenizer.added[name].id for name in tokenizer.guarded} | set(end_tokens)
        self.special_token_ids = sorted(token for token in special if token < vocab)
        for token in self.special_token_ids:
            self.tokens[token] = f"<{token}>".encode()

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
