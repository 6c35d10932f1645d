"""How often one request's drafts have been right, from which the chance of the next is estimated.

A drafter gives each token a prior: its chance in a request of which nothing is known. Tokens with the same
prior are taken to be of one kind, and each kind's estimate moves from its prior towards what has happened.
"""

from collections.abc import Sequence
from typing import NamedTuple

CERTAIN = 1.0
_WEIGHT_OF_A_PRIOR = 3.0  # in tokens
_MEMORY = 0.95  # what is left of a kind's counts after each token of that kind
_LONGEST_REST = 32  # steps


class Draft(NamedTuple):
    """A guess at a request's next tokens."""

    tokens: Sequence[int] = ()
    priors: Sequence[float] = ()  # that each is right, if those before it are


class Acceptance:
    """It learns from every draft, whether or not a step checked it, since the real tokens come anyway."""

    def __init__(self) -> None:
        self.draft: Draft | None = None  # of the tokens after those known, once one has been asked for
        self.steps_since_accepted = 0
        self._counts: dict[float, tuple[float, float]] = {}  # by prior: tokens that were right, and all
        self._rested = 0

    def chances(self, priors: Sequence[float]) -> list[float]:
        """That each token is right, with all those before it."""
        chances, chance = [], 1.0
        for prior in priors:
            right, tried = self._counts.get(prior, (0, 0))
            chance *= (right + prior * _WEIGHT_OF_A_PRIOR) / (tried + _WEIGHT_OF_A_PRIOR)
            chances.append(chance)
        return chances

    def learn(self, new_tokens: Sequence[int]) -> None:
        draft, self.draft = self.draft or Draft(), None
        self.steps_since_accepted = 0 if len(new_tokens) > 1 else self.steps_since_accepted + 1
        for guess, prior, token in zip(draft.tokens, draft.priors, new_tokens, strict=False):
            right, tried = self._counts.get(prior, (0, 0))
            self._counts[prior] = right * _MEMORY + (guess == token), tried * _MEMORY + 1
            if guess != token:
                break
            self._rested = 0

    def is_due_a_trial(self) -> bool:
        """Asked in each step for which drafting is not worth it. A drafter is tried ever more rarely."""
        self._rested += 1
        return self._rested.bit_count() == 1 or self._rested % _LONGEST_REST == 0
