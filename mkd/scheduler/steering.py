"""One request's biases, penalties, `min_p` and grammar, as the arrays that a step applies to its logits."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mkd.cache.receipt import host_logits_word, steering_word
from mkd.scheduler.settings import STEERING_SETTINGS, Settings
from mkd.scheduler.work import RowSteering
from mkd.text.cursor import Banned, Cursor

_NEVER_STEERED = 1  # as a word, it matches no receipt


class Steering:
    """It also remembers what it last asked of a step, which that step's receipt must confirm."""

    def __init__(
        self,
        settings: Settings,
        prompt: Sequence[int],
        vocab: int,
        cursor: Cursor | None = None,
        banned: Banned = None,
    ) -> None:
        """With no `cursor`, the `banned` tokens are the same at every choice."""
        self.cursor, self._banned = cursor, banned
        self._settings, self._prompt, self._vocab = settings, prompt, vocab
        min_p = 0 if settings.is_greedy else settings.min_p
        penalties = settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty
        self._penalties = np.array([*penalties, min_p], np.float32)
        self._words: dict[int, int] = {}  # by the token's index

    @property
    def settings(self) -> Mapping[str, Any]:
        return {name: getattr(self._settings, name) for name in STEERING_SETTINGS}

    def for_row(
        self, generated: Sequence[int], unspoken: int, draft: Sequence[int], choices: int
    ) -> RowSteering | None:
        """For a row that makes so many choices, of which only those up to the draft's end may stand.

        The first `unspoken` tokens count as the prompt's. None leaves the step's own choices as they are.
        """
        reply = generated[unspoken:]
        banned = self.cursor.banned_after(reply, draft) if self.cursor else [self._banned] * (len(draft) + 1)
        if (
            not self._settings.changes_logits
            and len(banned) == choices
            and all(one is None for one in banned)
        ):
            self._words = dict.fromkeys(range(len(generated), len(generated) + choices), 0)
            return None
        row = RowSteering(banned, self._biases, self._uses(generated[:unspoken], reply), self._penalties)
        of_the_row = [_word(array) for array in row[1:]]
        words = (steering_word(_word(mask), *of_the_row) for mask in banned)
        self._words = dict(enumerate(words, start=len(generated)))
        return row

    def word(self, index: int) -> int:
        """Of the choice of the new token with this index."""
        return self._words.get(index, _NEVER_STEERED)

    @functools.cached_property
    def _biases(self) -> np.ndarray | None:
        if not self._settings.logit_bias:
            return None
        biases = np.zeros(self._vocab, np.float32)
        for token, bias in self._settings.logit_bias:
            biases[token] += bias
        return biases

    @functools.cached_property
    def _prompt_tokens(self) -> np.ndarray:
        return np.unique(self._prompt)

    def _uses(self, unspoken: Sequence[int], reply: Sequence[int]) -> np.ndarray | None:
        if not self._settings.is_penalised:
            return None
        uses = 2 * np.bincount(np.array(reply, np.intp), minlength=self._vocab).astype(np.int32)
        uses[self._prompt_tokens] |= 1
        uses[list(unspoken)] |= 1
        return uses


def _word(array: np.ndarray | None) -> int:
    return 0 if array is None else host_logits_word(array)
