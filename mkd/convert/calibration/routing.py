"""Which tokens each expert of a layer is fitted to, and how much work it is worth."""

import numpy as np

from mkd.base.arithmetic import round_up
from mkd.convert.calibration.activations import Observed
from mkd.convert.calibration.fitting import Effort
from mkd.convert.calibration.tokens import CHUNK, HELD_OUT_CHUNK, Tokens, by_importance, evenly

# Experts are ranked by their weight in the layer's output, and these fractions of them get more work.
_HEAVY, _HEAVIEST = 1 / 4, 1 / 8
# A router gives most of an expert's tokens little weight, so one in so many can stand for them all.
_HEAVY_THINNING, _LIGHT_THINNING = 2, 3
_FEWEST_THINNED = 1024


class Routing:
    """A layer's tokens, by the expert that they go to. A dense MLP is one heavy expert that gets them all."""

    def __init__(self, observed: Observed, is_held_out: np.ndarray, experts: int | None) -> None:
        self._inputs = observed["expert_input" if experts and "expert_input" in observed else "mlp_input"]
        self._is_held_out = is_held_out
        # Later layers normalise the stream, so an error counts relative to its size.
        weights = (np.mean(observed["hidden"] ** 2, axis=-1, keepdims=True) + 1e-12) ** -0.5
        self._weights = weights * observed["shares"] if experts else weights
        self._chosen = observed["experts"] if experts else np.zeros(weights.shape, int)
        self._is_routed = bool(experts)
        masses = np.bincount(self._chosen.ravel(), self._weights.ravel() ** 2, experts or 1)
        self._fraction_heavier = np.argsort(np.argsort(-masses)) / len(masses)
        self.prior = evenly(self._inputs[~is_held_out]).moment()

    def count(self, expert: int) -> int:
        return int((self._chosen == expert).sum())

    def tokens(self, expert: int) -> tuple[Tokens, Tokens]:
        """Those to fit it to, and those that are held out."""
        (places, weights), held_out = (
            self._of(expert, ~self._is_held_out),
            self._of(expert, self._is_held_out),
        )
        if not self._is_routed:
            return Tokens(self._inputs[places], weights), Tokens(self._inputs[held_out[0]], held_out[1])
        thinned = len(places) // (_HEAVY_THINNING if self._is_heavy(expert) else _LIGHT_THINNING)
        count = round_up(max(thinned, _FEWEST_THINNED, self._inputs.shape[1]), CHUNK)  # padding costs as much
        fit = by_importance(self._inputs, places, weights, count)
        return fit, by_importance(self._inputs, *held_out, HELD_OUT_CHUNK)

    def effort(self, expert: int, steps: int) -> Effort:
        is_heaviest = self._fraction_heavier[expert] < _HEAVIEST
        return Effort(refits=self._is_heavy(expert), steps=steps if is_heaviest else 0)

    def _is_heavy(self, expert: int) -> bool:
        return self._fraction_heavier[expert] < _HEAVY

    def _of(self, expert: int, is_wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of its tokens, and their weights."""
        places, slots = np.nonzero((self._chosen == expert) & is_wanted[:, None])
        return places, self._weights[places, slots]
