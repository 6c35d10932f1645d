"""What a user may set for one request, checked."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError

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
