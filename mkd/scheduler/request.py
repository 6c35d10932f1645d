"""A request: what was asked, what has been generated, and where its KV is."""

import hashlib
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mkd.base.display import html_fields
from mkd.errors import Fault
from mkd.scheduler.holding import Holding
from mkd.scheduler.ledger import Ledger
from mkd.scheduler.plans import Answer, Draw
from mkd.scheduler.settings import Settings
from mkd.text.stream import TextStream

FinishReason = Literal["stop", "length", "aborted", "cancelled"]
Observer = Callable[[int, np.ndarray], Any]  # takes a token's index, and the logits from which it was chosen


@dataclass(frozen=True)
class Completion:
    text: str  # without control tokens or the stop string
    token_ids: list[int]  # with the token that ended it
    logprobs: list[float]  # the model's own, before temperature
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    faults: list[Fault]  # also those that a replay repaired
    # Seconds from submission to each token. Two completions are equal whatever their times.
    token_times: list[float] = field(default_factory=list, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"token_times": []} | state)  # an older pickle has none

    def _repr_html_(self) -> str:
        fields = {
            "text": self.text,
            "finish_reason": self.finish_reason,
            "tokens": f"{len(self.prompt_token_ids)} in the prompt, {len(self.token_ids)} new",
            "faults": "\n".join(map(str, self.faults)) or "none",
        }
        return html_fields("Completion", fields)


@dataclass(frozen=True)
class Event:
    """What a request has gained since its last event."""

    request: "Request"
    token_ids: list[int]
    logprobs: list[float]
    text: str  # that has become final
    observations: list[Any]  # what its `observe` returned for each of these tokens, if it has one
    finish_reason: FinishReason | None


@dataclass
class Export:
    """Marks a request that is prefilled for another process, to which its pages go."""

    first_entry: int
    answer: Answer | None = None  # set before the request gets its token


class Request:
    """The handle that `Engine.submit` returns.

    Read `id`, `prompt_token_ids`, `token_ids`, `logprobs`, `token_times`, `text`, `observations`,
    `cached_tokens`, `faults` and `finish_reason`, which is None until the request ends. The other attributes
    belong to the scheduler.
    """

    def __init__(
        self,
        id: int,
        prompt: list[int],
        settings: Settings,
        seed: int,
        end_tokens: frozenset[int] = frozenset(),
        token_bytes: Callable[[int], bytes] = lambda token: b"",
        forced: Sequence[int] = (),
        unspoken: int = 0,
        observe: Observer | None = None,
    ) -> None:
        self.id = id
        self.prompt_token_ids = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.token_times: list[float] = []
        self.observations: list[Any] = []
        self.cached_tokens = 0  # of the prompt, found in the prefix cache
        self.faults: list[Fault] = []
        self.finish_reason: FinishReason | None = None

        self.settings = settings
        self.draw = Draw.of(settings, seed)
        self.forced = forced  # the first tokens, taken instead of sampling
        self.observe = observe
        self.ledger = Ledger(prompt, self.token_ids, forced, self.draw)
        self.stream = TextStream(settings.stop)
        self.group: Hashable = None  # the engine is shared evenly among groups
        self.export: Export | None = None
        self.submitted_at = 0.0
        self.holding: Holding | None = None
        self.evictions = 0  # times that it has left its stage, other than for the next
        self.computed = 0  # tokens, prompt first, whose KV is in the holding
        self.prefix_keys: list[bytes] = []
        self.may_share_decode_pages = True
        self._unspoken = unspoken  # forced tokens that are really the prompt's, and so no part of the text
        self._end_tokens = frozenset() if settings.ignore_eos else end_tokens
        self._token_bytes = token_bytes
        self._tokens_reported = self._pieces_reported = 0

    def __repr__(self) -> str:
        prompt, state = len(self.prompt_token_ids), self.finish_reason or "running"
        return f"<Request {self.id}: {prompt} prompt tokens, {len(self.token_ids)} new, {state}>"

    @property
    def text(self) -> str:
        return "".join(self.stream.pieces)

    @property
    def known(self) -> int:
        return len(self.prompt_token_ids) + len(self.token_ids)

    @property
    def most_cached(self) -> int:
        """The last token is never fed back, so it needs no KV."""
        return len(self.prompt_token_ids) + self.settings.max_tokens - 1

    def token_at(self, position: int) -> int:
        """A generated token, by its position after the prompt's start."""
        return self.token_ids[position - len(self.prompt_token_ids)]

    def forced_after(self, cached: int) -> int:
        """The token to take, or -1, in a step that leaves so many cached. A replay's choices are dropped."""
        if not self.forced:
            return -1
        index = max(len(self.token_ids), cached - len(self.prompt_token_ids))
        return self.forced[index] if index < len(self.forced) else -1

    def note_cached(self, tokens: int) -> None:
        if not self.token_ids:  # a replay finds its own pages
            self.cached_tokens = tokens

    def compute_prefix_keys(self, page_size: int) -> None:
        """A chained 256-bit hash for each full page of the prompt."""
        tokens = np.array(self.prompt_token_ids, np.uint32)
        key, keys = hashlib.sha256(self.settings.cache_salt.encode(errors="surrogatepass")).digest(), []
        for end in range(page_size, len(tokens) + 1, page_size):
            key = hashlib.sha256(key + tokens[end - page_size : end].tobytes()).digest()
            keys.append(key)
        self.prefix_keys = keys

    def record(self, token: int, logprob: float, logits: np.ndarray | None) -> None:
        if self.observe and logits is not None:
            try:
                self.observations.append(self.observe(len(self.token_ids), logits))
            except Exception:
                self.end_early("cancelled")  # or it would fail again in every later step
                raise
        self.logprobs.append(logprob)
        self.token_times.append(time.perf_counter() - self.submitted_at)
        self.token_ids.append(token)  # last, since `repair` trusts only this list
        self._spell(token, len(self.token_ids))

    def _spell(self, token: int, count: int) -> None:
        if count <= self._unspoken:
            return
        is_end = token in self._end_tokens
        is_last = is_end or count == self.settings.max_tokens
        self.stream.add(b"" if is_end else self._token_bytes(token), is_last)
        if is_last or self.stream.has_stopped:
            self.finish_reason = "stop" if is_end or self.stream.has_stopped else "length"

    def end_early(self, reason: FinishReason) -> None:
        self.stream.add(b"", is_last=True)
        self.finish_reason = reason

    def repair(self) -> None:
        """Rebuild everything that follows from the tokens, after an interrupt at any point of `record`."""
        for by_token in (self.logprobs, self.token_times, self.observations):
            del by_token[len(self.token_ids) :]
        self.stream = TextStream(self.settings.stop)
        for count, token in enumerate(self.token_ids, start=1):
            self._spell(token, count)

    def next_event(self) -> Event:
        new, text = slice(self._tokens_reported, None), "".join(self.stream.pieces[self._pieces_reported :])
        event = Event(
            self, self.token_ids[new], self.logprobs[new], text, self.observations[new], self.finish_reason
        )
        self._tokens_reported, self._pieces_reported = len(self.token_ids), len(self.stream.pieces)
        return event

    def completion(self) -> Completion:
        assert self.finish_reason
        tokens, prompt = list(self.token_ids), list(self.prompt_token_ids)
        return Completion(
            self.text,
            tokens,
            list(self.logprobs),
            prompt,
            self.finish_reason,
            list(self.faults),
            list(self.token_times),
        )
