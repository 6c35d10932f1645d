"""A request as its user sees it: what was asked, and what has been generated."""

import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mkd.base.display import html_fields
from mkd.errors import Fault
from mkd.scheduler.settings import Draw, Settings
from mkd.scheduler.steering import Steering
from mkd.scheduler.work import PrefillResult
from mkd.text.chat.messages import Conversation
from mkd.text.chat.reply import Field, Reply, ReplyForm
from mkd.text.chat.tools import ToolCall
from mkd.text.stream import TextStream

FinishReason = Literal["stop", "length", "tool_calls", "aborted", "cancelled"]
Observer = Callable[[int, np.ndarray], Any]  # takes a token's index, and the logits from which it was chosen


@dataclass(frozen=True)
class Completion:
    """The output of a request that has ended."""

    text: str  # without control tokens, the stop string, reasoning or tool calls
    token_ids: list[int]  # with the token that ended it
    logprobs: list[float]  # the model's own, before temperature
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    faults: list[Fault]  # also those that a replay repaired
    # Seconds from submission to each token. Two completions are equal whatever their times.
    token_times: list[float] = field(default_factory=list, compare=False, repr=False)
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # On request, for each token: the likeliest ids at its position, in order, with their log-probabilities.
    top_logprobs: list[dict[int, float]] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message

    def _repr_html_(self) -> str:
        fields = {
            **({"reasoning_content": self.reasoning_content} if self.reasoning_content else {}),
            "text": self.text,
            **{
                f"call {n}": f"{call.name} {call.arguments}"
                for n, call in enumerate(self.tool_calls, start=1)
            },
            "finish_reason": self.finish_reason,
            "tokens": f"{len(self.prompt_token_ids)} in the prompt, {len(self.token_ids)} new",
            "faults": "\n".join(map(str, self.faults)) or "none",
        }
        return html_fields("Completion", fields)


class Likeliest(NamedTuple):
    """One position's `top_logprobs`, in arrays, which take a fraction of a dictionary's memory."""

    tokens: "array[int]"
    logprobs: "array[float]"

    @classmethod
    def of(cls, logits: np.ndarray, count: int, chosen: int, chosen_logprob: float) -> "Likeliest":
        """The chosen token has one log-probability wherever it appears, since clients compare them."""
        shifted = logits - logits.max()
        tokens = np.argpartition(-shifted, min(count, len(logits)) - 1)[:count]
        tokens = tokens[np.lexsort((tokens, -shifted[tokens]))]
        logprobs = (shifted[tokens] - np.log(np.exp(shifted).sum())).astype(np.float64)
        logprobs[tokens == chosen] = chosen_logprob
        return cls(array("i", tokens.tolist()), array("d", logprobs.tolist()))

    def to_dict(self) -> dict[int, float]:
        return dict(zip(self.tokens, self.logprobs, strict=True))


@dataclass(frozen=True)
class Event:
    """What a request has gained since its last event."""

    request: "Request"
    token_ids: list[int]
    logprobs: list[float]
    text: str  # that has become final
    observations: list[Any]  # what its `observe` returned for each of these tokens, if it has one
    finish_reason: FinishReason | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each once it is whole
    # The request's tokens, by index, that make up the text, the reasoning and the calls of this event.
    token_fields: list[tuple[int, Field]] = field(default_factory=list)
    likeliest: list[Likeliest] = field(default_factory=list)

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        return [one.to_dict() for one in self.likeliest]


class Place(NamedTuple):
    """How much of a request's output has been reported."""

    tokens: int = 0
    pieces_of_text: int = 0
    pieces_of_reasoning: int = 0
    calls: int = 0
    token_fields: int = 0


@dataclass
class Export:
    """Marks a request that is prefilled for another process, to which its pages go."""

    first_entries: Sequence[int]  # for each cache group
    result: PrefillResult | None = None  # set before the request gets its token


class Request:
    """The handle that `Engine.submit` returns.

    Read `id`, `prompt_token_ids`, `token_ids`, `logprobs`, `top_logprobs`, `token_times`, `text`,
    `reasoning_content`, `tool_calls`, `observations`, `cached_tokens`, `faults` and `finish_reason`, which is
    None until the request ends.
    """

    def __init__(
        self,
        id: int,
        prompt: list[int],
        settings: Settings,
        seed: int,
        end_tokens: frozenset[int] = frozenset(),
        spelling: Callable[[int], bytes | str] = lambda token: b"",
        forced: Sequence[int] = (),
        unspoken: int = 0,
        observe: Observer | None = None,
        reply_form: ReplyForm | None = None,
        steering: Steering | None = None,
    ) -> None:
        self.id = id
        self.prompt_token_ids = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.likeliest: list[Likeliest] = []
        self.token_times: list[float] = []
        self.observations: list[Any] = []
        self.cached_tokens = 0  # of the prompt, found in the prefix cache
        self.faults: list[Fault] = []
        self.finish_reason: FinishReason | None = None

        self.settings = settings
        self.steering = steering
        self.draw = Draw.of(settings, seed)
        self.forced = forced  # the first tokens, taken instead of sampling
        self.observe = observe
        self._reply_form = reply_form
        self.unspoken = unspoken  # forced tokens that are really the prompt's, and so no part of the text
        self._start_text()
        self.group: Hashable = None  # the engine is shared evenly among groups
        self.affinity: str | None = None  # requests with the same one prefer the same prefill process
        self.is_idle = False  # it only fills the prefix cache, and runs only while nothing else would
        self.conversation: Conversation | None = None  # that it replies to, if its reply is to be prefilled
        self.export: Export | None = None
        self.submitted_at = 0.0
        self.end_tokens = {*settings.stop_token_ids, *(() if settings.ignore_eos else end_tokens)}
        self._spelling = spelling
        self._reported = Place()

    def __repr__(self) -> str:
        prompt, state = len(self.prompt_token_ids), self.finish_reason or "running"
        return f"<Request {self.id}: {prompt} prompt tokens, {len(self.token_ids)} new, {state}>"

    @property
    def text(self) -> str:
        return "".join(self.stream.pieces)

    @property
    def reasoning_content(self) -> str:
        return "".join(self.stream.reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self.stream.calls)

    @property
    def token_fields(self) -> list[tuple[int, Field]]:
        return list(self.stream.token_fields)

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        return [one.to_dict() for one in self.likeliest]

    @property
    def wants_logits(self) -> bool:
        return self.observe is not None or self.settings.top_logprobs > 0

    def ban(self, banned: np.ndarray, vocab: int) -> None:
        """For a prefill process, which is sent a grammar's first mask and not the grammar."""
        self.steering = Steering(self.settings, self.prompt_token_ids, vocab, banned=banned)

    def record(self, token: int, logprob: float, logits: np.ndarray | None) -> None:
        likeliest = None
        if self.settings.top_logprobs and logits is not None:  # before an observer can change them
            likeliest = Likeliest.of(logits, self.settings.top_logprobs, token, logprob)
        if self.observe and logits is not None:
            try:
                self.observations.append(self.observe(len(self.token_ids), logits))
            except Exception:
                self.end_early("cancelled")  # or it would fail again in every later step
                raise
        if likeliest:
            self.likeliest.append(likeliest)
        self.logprobs.append(logprob)
        self.token_times.append(time.perf_counter() - self.submitted_at)
        self.token_ids.append(token)  # last, since `repair` trusts only this list
        self._spell(token, len(self.token_ids))

    def _spell(self, token: int, count: int) -> None:
        if count <= self.unspoken:
            return
        is_end = token in self.end_tokens
        is_last = count == self.settings.max_tokens
        if is_end:
            self.stream.close(self._spelling(token))
        else:
            self.stream.add(self._spelling(token))
            if is_last:
                self.stream.close()
        if is_end or self.stream.has_stopped:
            self._finish("tool_calls" if self.tool_calls else "stop")
        elif is_last:
            self._finish("length")

    def _start_text(self) -> None:
        reply = Reply(self._reply_form, self.prompt_token_ids) if self._reply_form else None
        self.stream = TextStream(self.settings.stop, reply, self.unspoken)

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.steering = None  # a grammar's state is large, and the request may be kept

    def end_early(self, reason: FinishReason) -> None:
        self.stream.close()
        self._finish(reason)

    def repair(self) -> None:
        """Rebuild everything that follows from the tokens, after an interrupt at any point of `record`."""
        for by_token in (self.logprobs, self.likeliest, self.token_times, self.observations):
            del by_token[len(self.token_ids) :]
        self._start_text()
        for count, token in enumerate(self.token_ids, start=1):
            self._spell(token, count)

    def next_event(self) -> Event:
        event, self._reported = self.event_since(self._reported)
        return event

    def event_since(self, place: Place) -> tuple[Event, Place]:
        stream = self.stream
        event = Event(
            self,
            self.token_ids[place.tokens :],
            self.logprobs[place.tokens :],
            "".join(stream.pieces[place.pieces_of_text :]),
            self.observations[place.tokens :],
            self.finish_reason,
            "".join(stream.reasoning[place.pieces_of_reasoning :]),
            stream.calls[place.calls :],
            stream.token_fields[place.token_fields :],
            self.likeliest[place.tokens :],
        )
        texts = len(stream.pieces), len(stream.reasoning)
        return event, Place(len(self.token_ids), *texts, len(stream.calls), len(stream.token_fields))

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
            self.reasoning_content,
            self.tool_calls,
            self.top_logprobs,
        )
