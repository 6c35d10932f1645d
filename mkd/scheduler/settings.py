"""What a user may set for one request, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from mkd.base import validate
from mkd.base.validate import Flag, Integer, integers, reals
from mkd.errors import RequestError

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
_COLDEST = 1e-5  # anything less is greedy
_LARGEST_ID = 2**31 - 1


def _pairs(biases: Any) -> list[tuple[Any, Any]]:
    """In JSON, the ids are strings."""
    try:
        return [(int(id) if isinstance(id, str) else id, bias) for id, bias in dict(biases).items()]
    except (TypeError, ValueError):
        raise RequestError("logit_bias must map token ids to numbers") from None


# No other iterable is taken, since a generator would be empty for a call's second prompt.
_LISTED = BeforeValidator(lambda given: tuple(given) if isinstance(given, list | set | frozenset) else given)
_TokenId = Annotated[Integer, integers(0, _LARGEST_ID)]
_TokenIds = Annotated[tuple[_TokenId, ...], Field(strict=True, description="a list of token ids"), _LISTED]
_Biases = Annotated[
    tuple[tuple[_TokenId, Annotated[float, reals(-100, 100)]], ...],
    BeforeValidator(_pairs),
    Field(description="a map from token ids to numbers from -100 to 100"),
]
_Stops = Annotated[
    tuple[Annotated[str, Field(strict=True, min_length=1, max_length=MAX_STOP_LENGTH)], ...],
    Field(strict=True, max_length=MAX_STOPS),
    _LISTED,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(description=f"a string of 1 to {MAX_STOP_LENGTH} characters, or a list of at most {MAX_STOPS}"),
]


@dataclass(frozen=True)
class Settings:
    """How one request's tokens are chosen, and where it ends. docs/api.md says what each field means."""

    max_tokens: Annotated[Integer, integers(1)] = 256
    temperature: Annotated[float, reals(0, 1e6)] = 0.0
    top_p: Annotated[float, reals(0, 1)] = 1.0
    top_k: Annotated[Integer, integers(0, _LARGEST_ID)] = 0
    seed: Annotated[Integer | None, integers(-(2**63), 2**64 - 1)] = None
    stop: _Stops = ()
    ignore_eos: Flag = False
    cache_salt: Annotated[str, Field(strict=True, description="a string")] = ""
    min_p: Annotated[float, reals(0, 1)] = 0.0
    presence_penalty: Annotated[float, reals(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, reals(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, reals(0.01, 100)] = 1.0
    logit_bias: _Biases = ()
    stop_token_ids: _TokenIds = ()
    top_logprobs: Annotated[Integer, integers(0, MAX_TOP_LOGPROBS)] = 0

    @property
    def is_greedy(self) -> bool:
        """Keeping one token is greedy too, even where the best two are tied."""
        return self.temperature < _COLDEST or self.top_k == 1 or not self.top_p

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def changes_logits(self) -> bool:
        return bool(self.is_penalised or self.logit_bias or (self.min_p and not self.is_greedy))

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        return validate.parse(cls, "sampling option", given, RequestError)


SETTING_NAMES = tuple(Settings.__annotations__)
STEERING_SETTINGS = ("repetition_penalty", "frequency_penalty", "presence_penalty", "min_p", "logit_bias")


def seed_of_choice(seed: int | None, index: int) -> int | None:
    """For one of a prompt's `n` choices."""
    return None if seed is None else (seed + index) % 2**64


class Draw(NamedTuple):
    """How a row's token is drawn at random."""

    temperature: float
    top_p: float
    top_k: int
    seed: tuple[int, int]  # two words

    @classmethod
    def of(cls, settings: Settings, seed: int) -> "Draw | None":
        """None for greedy."""
        if settings.is_greedy:
            return None
        return cls(settings.temperature, settings.top_p, settings.top_k, divmod(seed % 2**64, 2**32))
