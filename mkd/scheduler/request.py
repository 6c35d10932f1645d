"""A request: what was asked, what has been generated, and where its KV is."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mkd.base import validate
from mkd.base.display import html_fields
from mkd.errors import Fault, RequestError
from mkd.scheduler.allocator import Lease
from mkd.scheduler.holding import Holding
from mkd.text.stream import TextStream

FinishReason = Literal["stop", "length", "aborted", "cancelled"]

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_COLDEST = 1e-6  # dividing logits by less could overflow float32


@dataclass(frozen=True)
class Settings:
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    cache_salt: str = ""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        validate.known_names(
            "sampling option", given, [f.name for f in dataclasses.fields(cls)], RequestError
        )
        asked = cls(**{name: value for name, value in given.items() if value is not None})
        temperature = validate.number("temperature", asked.temperature, 0, 1e6, RequestError)
        if 0 < temperature < _COLDEST:
            raise RequestError(
                f"temperature must be 0 (greedy) or at least {_COLDEST:g}, not {temperature:g}"
            )
        if not isinstance(asked.cache_salt, str):
            raise RequestError(f"cache_salt must be a string, not {asked.cache_salt!r}")
        return cls(
            validate.integer("max_tokens", asked.max_tokens, 1, error=RequestError),
            temperature,
            validate.number("top_p", asked.top_p, 0, 1, RequestError),
            validate.integer("top_k", asked.top_k, 0, 2**31 - 1, RequestError),
            None
            if asked.seed is None
            else validate.integer("seed", asked.seed, -(2**63), 2**64 - 1, RequestError),
            _stops(asked.stop),
            validate.flag("ignore_eos", asked.ignore_eos, RequestError),
            asked.cache_salt,
        )


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise RequestError(f"stop must be a string or a list of at most {MAX_STOPS} strings")
    if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters")
    return tuple(stops)


@dataclass(frozen=True)
class Completion:
    text: str  # without control tokens or the stop string
    token_ids: list[int]  # with the token that ended it
    logprobs: list[float]  # the model's own, before temperature
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    faults: list[Fault]  # also those that a replay repaired

    def _repr_html_(self) -> str:
        fields = {
            "text": self.text,
            "finish_reason": self.finish_reason,
            "tokens": f"{len(self.prompt_token_ids)} in the prompt, {len(self.token_ids)} new",
            "faults": "\n".join(map(str, self.faults)) or "none",
        }
        return html_fields("Completion", fields)


class Request:
    """The handle that `Engine.submit` returns.

    Read `id`, `prompt_token_ids`, `token_ids`, `logprobs`, `text`, `faults` and `finish_reason`, which is
    None until the request ends. The other attributes belong to the scheduler.
    """

    def __init__(
        self,
        id: int,
        prompt: list[int],
        sampling: Settings,
        seed: int,
        end_tokens: frozenset[int],
        token_bytes: Callable[[int], bytes],
        forced: Sequence[int] = (),
    ) -> None:
        self.id = id
        self.prompt_token_ids = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.faults: list[Fault] = []
        self.finish_reason: FinishReason | None = None

        self.settings = sampling
        self.seed_words = divmod(seed % 2**64, 2**32)
        self.forced = forced  # the first tokens, taken instead of sampling
        self.unspoken = 0  # forced tokens that are really the prompt's, and so no part of the text
        self.summarise_logits: Callable[[np.ndarray], Any] | None = None
        self.logit_summaries: list[Any] = []
        self.stream = TextStream(sampling.stop)
        self.holding: Holding | None = None
        self.computed = 0  # tokens, prompt first, that the model has processed since the last admission
        self.prefix_keys: list[bytes] = []
        self.cached_tokens = 0
        self.intercept_handoff: Callable[[Sequence[Lease]], bool] | None = None  # the seam for `mkd.faults`
        self._end_tokens = frozenset() if sampling.ignore_eos else end_tokens
        self._token_bytes = token_bytes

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

    @property
    def next_input(self) -> int:
        """The token that the next decode step takes: during a replay, an old one."""
        return self.token_ids[self.computed - len(self.prompt_token_ids)]

    @property
    def next_forced(self) -> int:
        return self.forced[len(self.token_ids)] if len(self.token_ids) < len(self.forced) else -1

    def compute_prefix_keys(self, page_size: int) -> None:
        """A chained 256-bit hash for each full page of the prompt."""
        tokens = np.array(self.prompt_token_ids, np.uint32)
        key, keys = hashlib.sha256(self.settings.cache_salt.encode(errors="surrogatepass")).digest(), []
        for end in range(page_size, len(tokens) + 1, page_size):
            key = hashlib.sha256(key + tokens[end - page_size : end].tobytes()).digest()
            keys.append(key)
        self.prefix_keys = keys

    def record(self, token: int, logprob: float, logits: np.ndarray | None) -> None:
        if self.summarise_logits and logits is not None:
            self.logit_summaries.append(self.summarise_logits(logits))
        self.logprobs.append(logprob)
        self.token_ids.append(token)  # last, since `repair` trusts only this list
        self._spell(token, len(self.token_ids))

    def _spell(self, token: int, count: int) -> None:
        if count <= self.unspoken:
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
        del self.logprobs[len(self.token_ids) :], self.logit_summaries[len(self.token_ids) :]
        self.stream = TextStream(self.settings.stop)
        for count, token in enumerate(self.token_ids, start=1):
            self._spell(token, count)

    def completion(self) -> Completion:
        assert self.finish_reason
        tokens, prompt = list(self.token_ids), list(self.prompt_token_ids)
        return Completion(
            self.text, tokens, list(self.logprobs), prompt, self.finish_reason, list(self.faults)
        )
