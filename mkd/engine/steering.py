"""Choosing a token on the host, for a request whose logits are changed by its own history or a grammar.

The step itself stays as it is for every other request. The draw is the step's own function on one row, so
a seed means the same here, and neighbours still cannot change a token.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mkd.base import jax_settings
from mkd.model.sampler import Sampler, sample
from mkd.scheduler.settings import Draw, Settings
from mkd.text.constraint import Constraint
from mkd.text.cursor import Cursor


class Steering:
    """Chooses one request's tokens, after its biases, penalties and grammar."""

    def __init__(
        self, settings: Settings, seed: int, prompt: Sequence[int], constraint: Constraint | None
    ) -> None:
        self._settings, self._draw, self._prompt = settings, Draw.of(settings, seed), prompt
        self._cursor = Cursor(constraint) if constraint else None

    def __call__(self, logits: np.ndarray, generated: Sequence[int], unspoken: int) -> int:
        """The first `unspoken` tokens count as the prompt's."""
        settings, scores, reply = self._settings, logits.astype(np.float32), generated[unspoken:]
        for token, bias in settings.logit_bias:
            scores[token] += bias
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.unique([*self._prompt, *generated])
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if reply and (settings.frequency_penalty or settings.presence_penalty):
            seen, counts = np.unique(reply, return_counts=True)
            scores[seen] -= settings.frequency_penalty * counts + settings.presence_penalty
        if self._cursor:
            scores[~self._cursor.allowed_after(reply)] = -np.inf
        if not self._draw:
            return int(scores.argmax())
        if settings.min_p:
            scores[scores < scores.max() + self._draw.temperature * math.log(settings.min_p)] = -np.inf
        return _drawn(scores, self._draw, len(self._prompt) + len(generated))


def warm_up(vocab: int) -> None:
    _drawn(np.zeros(vocab, np.float32), Draw(1.0, 1.0, 0, (0, 0)), 0)


_sample = jax.jit(functools.partial(sample, row_sum=functools.partial(jnp.sum, axis=-1, keepdims=True)))


@jax_settings.running
def _drawn(scores: np.ndarray, draw: Draw, position: int) -> int:
    sampler = Sampler.greedy(1)
    sampler.temperature[0], sampler.top_p[0], sampler.top_k[0], sampler.seed[0] = draw
    return int(np.asarray(_sample(scores[None], sampler, np.array([position], np.int32))[0])[0])
