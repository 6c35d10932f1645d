"""Which tokens a request's constraint allows next.

A reply that must be JSON or calls follows one grammar throughout. Any other is free until the model opens a
call, and again once that is whole. Forced tokens may leave a call's grammar, and that call is then free too.

A cursor can also look ahead through a draft. It stops wherever it could not be sure of the next mask.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.base.arithmetic import ceil_div
from mkd.text.chat.dialects import TAG
from mkd.text.chat.reply import Opening, Reply
from mkd.text.constraint import Constraint
from mkd.text.schemas.lark import error_of
from mkd.text.stream import TextStream

Banned = np.ndarray | None  # uint32 [vocab / 32], with a bit for each token, the lowest first; None if free
_LONGEST_TAG = 256  # bytes


class DeadEnd(Exception):
    """The tokens so far break a schema, or following it takes more work than llguidance allows."""


class Cursor:
    """Follows one request's tokens through its constraint, and survives an interrupt.

    Each method is given the whole reply so far.
    """

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._progress: _Progress | None = None
        self._masks: dict[tuple[int, ...], Banned] = {}  # by draft, after the progress's own tokens

    def banned_after(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[Banned]:
        """After the reply, and then after each token of the draft, as far as that can stand."""
        return self._walk(tokens, draft, len(draft), takes_forced=False)[1]

    def amend(self, tokens: Sequence[int], draft: Sequence[int], most: int) -> tuple[list[int], list[bool]]:
        """The draft as far as it can stand, and then what the grammar forces. It says which are forced."""
        followed, masks = self._walk(tokens, draft, most, takes_forced=True)
        return followed, [_only_token(mask) is not None for mask in masks[: len(followed)]]

    def _walk(
        self, tokens: Sequence[int], draft: Sequence[int], most: int, takes_forced: bool
    ) -> tuple[list[int], list[Banned]]:
        # Put back only once it is as it should be, so that after an interrupt it starts again.
        progress, self._progress = self._progress, None
        if not progress or progress.taken != len(tokens):
            progress = progress or _Progress(self._constraint)
            for token in tokens[progress.taken :]:
                progress.take(token)
            self._masks = {(): progress.banned()}
        followed: list[int] = []
        masks = [self._masks[()]]
        while len(followed) < most:
            choice = draft[len(followed)] if len(followed) < len(draft) else None
            if takes_forced and (forced := _only_token(masks[-1])) not in (None, choice):
                choice, draft = forced, ()
            if choice is None or _is_banned(choice, masks[-1]) or not progress.try_ahead(choice):
                break
            if (key := (*followed, choice)) not in self._masks:
                try:
                    self._masks[key] = progress.banned_ahead()
                except DeadEnd:  # it is met again if the reply really goes there
                    break
            followed.append(choice)
            masks.append(self._masks[key])
        if progress.turn_back():
            self._progress = progress
        return followed, masks


def _is_banned(token: int, banned: Banned) -> bool:
    return banned is not None and bool(banned[token // 32] >> token % 32 & 1)


def _only_token(banned: Banned) -> int | None:
    if banned is None or len(words := np.flatnonzero(~banned)) != 1:
        return None
    allowed = int(~banned[words[0]])
    return 32 * int(words[0]) + allowed.bit_length() - 1 if allowed.bit_count() == 1 else None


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
        self._end = b""  # of the text, in which a tag may have begun
        self._ahead: list[int] = []  # tokens that are only being tried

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
            self._end = (self._end + self._spelling(token))[-_LONGEST_TAG:]
            self._stream.add(self._constraint.tokenizer.spelling(token))
            if self._reply.opening and self._reply.opening is not before and not self._matcher:
                self._open(self._reply.opening)

    def banned(self) -> Banned:
        form = self._constraint.form
        if self._matcher and self._unsure is not None and self._names_a_tool(self._unsure):
            self._unsure = None
        if self._matcher and self._unsure is None:
            try:
                return self.banned_ahead()
            except DeadEnd:
                if not self._is_in_a_call or (form and form.wishes.has_a_strict_tool):
                    raise
                self._matcher = None  # a loose tool is held only as far as it can be
        return None

    def try_ahead(self, token: int) -> bool:
        """Whether the mask after this allowed token is still the same matcher's, or still free.

        The reply's parser cannot go back, so it is never given such a token.
        """
        if not self._matcher:
            self._ahead.append(token)
            return not self._may_open_a_call()
        if self._unsure is not None or self._matcher.is_stopped():
            return False
        self._ahead.append(token)
        return self._matcher.consume_token(token) and not (self._is_in_a_call and self._matcher.is_stopped())

    def banned_ahead(self) -> Banned:
        if not self._matcher:
            return None
        vocab = self._constraint.vocab
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: ceil_div(vocab, 32)].copy()
        allowed[-1] &= 2 ** (vocab % 32 or 32) - 1
        if self._matcher.is_error() or not allowed.any():
            raise DeadEnd(error_of(self._matcher) or "no token can follow")
        return ~allowed

    def turn_back(self) -> bool:
        """False if it is spoilt."""
        count, self._ahead = len(self._ahead), []
        return not (self._matcher and count) or bool(self._matcher.rollback(count))

    def _may_open_a_call(self) -> bool:
        if not self._reply:
            return False
        if self._reply.awaited is None:
            return True
        text = self._end + b"".join(map(self._spelling, self._ahead))
        tags = (tag.encode(errors="surrogatepass") for tag in self._reply.awaited)
        return any(tag in text[max(len(self._end) - len(tag) + 1, 0) :] for tag in tags)

    def _spelling(self, token: int) -> bytes:
        spelling = self._constraint.tokenizer.spelling(token)
        return spelling if isinstance(spelling, bytes) else spelling.encode(errors="surrogatepass")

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
