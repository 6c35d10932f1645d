"""Which tokens a request's constraint allows next.

A reply that must be JSON or calls follows one grammar throughout. Any other is free until the model opens a
call, and again once that is whole. Forced tokens may leave a call's grammar, and that call is then free too.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.text.chat.dialects import TAG
from mkd.text.chat.reply import Opening, Reply
from mkd.text.constraint import Constraint
from mkd.text.schemas.lark import error_of
from mkd.text.stream import TextStream


class DeadEnd(Exception):
    """The tokens so far break a schema, or following it takes more work than llguidance allows."""


class Cursor:
    """Follows one request's tokens through its constraint, and survives an interrupt."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._progress: _Progress | None = None

    def allowed_after(self, tokens: Sequence[int]) -> np.ndarray:
        """bool [vocab]. The tokens are the whole reply so far."""
        # Put back only once it has caught up, so that after an interrupt it starts again.
        progress, self._progress = self._progress or _Progress(self._constraint), None
        for token in tokens[progress.taken :]:
            progress.take(token)
        allowed = progress.allowed()
        self._progress = progress
        return allowed


class _Progress:
    """The state of the grammar and of the reply after the first `taken` tokens."""

    def __init__(self, constraint: Constraint) -> None:
        self.taken = 0
        self._constraint = constraint
        self._matcher: Any = constraint.reply.matcher() if constraint.reply else None
        self._is_in_a_call = False  # and the matcher is that call's
        self._unsure: str | None = None  # what such a call has written, until it names a tool
        self._reply = Reply(constraint.form, ()) if constraint.form and constraint.calls else None
        self._stream = TextStream((), self._reply)

    def take(self, token: int) -> None:
        self.taken += 1
        if self._matcher and not self._matcher.consume_token(token):
            form = self._constraint.form
            if not self._is_in_a_call and not (form and form.wishes.requires_a_call):
                raise DeadEnd(error_of(self._matcher))
            self._matcher = None
        if self._matcher and self._is_in_a_call:
            if self._matcher.is_stopped():
                self._matcher = None
            elif self._unsure is not None:
                self._unsure += self._constraint.tokenizer.token_bytes(token).decode(errors="replace")
        if self._reply:
            before = self._reply.opening
            self._stream.add(self._constraint.tokenizer.spelling(token))
            if self._reply.opening and self._reply.opening is not before and not self._matcher:
                self._open(self._reply.opening)

    def allowed(self) -> np.ndarray:
        vocab, form = self._constraint.vocab, self._constraint.form
        if self._matcher and self._unsure is not None and self._names_a_tool(self._unsure):
            self._unsure = None
        if self._matcher and self._unsure is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=vocab, bitorder="little") > 0
            if not self._matcher.is_error() and allowed.any():
                return allowed
            if not self._is_in_a_call or (form and form.wishes.has_a_strict_tool):
                raise DeadEnd(error_of(self._matcher) or "no token can follow")
            self._matcher = None  # a loose tool is held only as far as it can be
        return np.ones(vocab, bool)

    def _open(self, opening: Opening) -> None:
        """The token that completed the opener may have gone on, perhaps with spaces that the layout lacks."""
        assert self._constraint.calls
        for written in (opening.written, opening.written.strip()):
            matcher = self._constraint.calls.matcher()
            if matcher.consume_tokens(self._tokens_of(written)):
                self._matcher, self._is_in_a_call = matcher, True
                self._unsure = None if opening.is_sure else written
                return

    def _tokens_of(self, text: str) -> list[int]:
        tokenizer, tokens = self._constraint.tokenizer, []
        for part in re.split(f"({TAG})", text):
            is_a_token = part in tokenizer.guarded
            tokens += (
                [tokenizer.added[part].id]
                if is_a_token
                else self._constraint.vocabulary.greedy_tokenize(part)
            )
        return tokens

    def _names_a_tool(self, written: str) -> bool:
        """The text fits the grammar, so any name that has ended is a tool's."""
        form = self._constraint.form
        assert form and form.call_tags
        dialect = form.call_tags.dialect
        before, after = (dialect.before + dialect.full_call).removeprefix(dialect.tags[0]).split("$name")
        return after[0] in written[len(before) :]
