"""What a user may set for one request, checked."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_COLDEST = 1e-5  # anything less is greedy
_LARGEST_ID = 2**31 - 1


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
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()

    @property
    def is_greedy(self) -> bool:
        """Keeping one token is greedy too, even where the best two are tied."""
        return self.temperature < _COLDEST or self.top_k == 1 or not self.top_p

    @property
    def changes_logits(self) -> bool:
        is_penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(is_penalised or self.logit_bias or (self.min_p and not self.is_greedy))

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        validate.known_names("sampling option", given, SETTING_NAMES, RequestError)
        asked = cls(**{name: value for name, value in given.items() if value is not None})
        if not isinstance(asked.cache_salt, str):
            raise RequestError(f"cache_salt must be a string, not {asked.cache_salt!r}")
        return cls(
            validate.integer("max_tokens", asked.max_tokens, 1, error=RequestError),
            validate.number("temperature", asked.temperature, 0, 1e6, RequestError),
            validate.number("top_p", asked.top_p, 0, 1, RequestError),
            validate.integer("top_k", asked.top_k, 0, 2**31 - 1, RequestError),
            None
            if asked.seed is None
            else validate.integer("seed", asked.seed, -(2**63), 2**64 - 1, RequestError),
            _stops(asked.stop),
            validate.flag("ignore_eos", asked.ignore_eos, RequestError),
            asked.cache_salt,
            validate.number("min_p", asked.min_p, 0, 1, RequestError),
            validate.number("presence_penalty", asked.presence_penalty, -2, 2, RequestError),
            validate.number("frequency_penalty", asked.frequency_penalty, -2, 2, RequestError),
            validate.number("repetition_penalty", asked.repetition_penalty, 0.01, 100, RequestError),
            _biases(asked.logit_bias),
            _stop_tokens(asked.stop_token_ids),
        )


SETTING_NAMES = tuple(setting.name for setting in dataclasses.fields(Settings))


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    """In JSON, the ids are strings."""
    try:
        pairs = [(int(id) if isinstance(id, str) else id, bias) for id, bias in dict(given).items()]
    except (TypeError, ValueError):
        raise RequestError("logit_bias must map token ids to numbers") from None
    return tuple(
        (
            validate.integer("an id in logit_bias", id, 0, _LARGEST_ID, RequestError),
            validate.number("a logit_bias", bias, -100, 100, RequestError),
        )
        for id, bias in pairs
    )


def _stop_tokens(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | set | frozenset):
        raise RequestError(f"stop_token_ids must be a list of token ids, not {given!r}")
    return tuple(
        validate.integer("an id in stop_token_ids", id, 0, _LARGEST_ID, RequestError) for id in given
    )


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise RequestError(f"stop must be a string or a list of at most {MAX_STOPS} strings")
    if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters")
    return tuple(stops)
