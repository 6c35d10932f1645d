"""Which tokens each expert of a layer is fitted to, and how much work it is worth."""

import numpy as np

from mkd.base.arithmetic import ceil_div
from mkd.convert.calibration.activations import Observed
from mkd.convert.calibration.fitting import Effort
from mkd.convert.calibration.tokens import CHUNK, HELD_OUT_CHUNK, Tokens, by_importance, evenly

_HEAVY_EVERY = 4  # one expert in so many is heavy: those with the most weight in the layer's output
# A router gives most of an expert's tokens little weight, so one in so many can stand for them all.
_HEAVY_THINNING, _LIGHT_THINNING = 2, 3
_FEWEST_THINNED = 1024


class Routing:
    """A layer's tokens, by the expert that they go to. A dense MLP is one heavy expert that gets them all."""

    def __init__(self, observed: Observed, is_held_out: np.ndarray, experts: int | None) -> None:
        self._inputs, self._is_held_out = observed["mlp_input"], is_held_out
        # Later layers normalise the stream, so an error counts relative to its size.
        weights = (np.mean(observed["hidden"] ** 2, axis=-1, keepdims=True) + 1e-12) ** -0.5
        self._weights = weights * observed["shares"] if experts else weights
        self._chosen = observed["experts"] if experts else np.zeros(weights.shape, int)
        self._is_routed = bool(experts)
        masses = np.bincount(self._chosen.ravel(), self._weights.ravel() ** 2, experts or 1)
        self._heavy = set(np.argsort(-masses)[: ceil_div(len(masses), _HEAVY_EVERY)].tolist())
        self.prior = evenly(self._inputs[~is_held_out]).moment()

    def count(self, expert: int) -> int:
        return int((self._chosen == expert).sum())

    def tokens(self, expert: int) -> tuple[Tokens, Tokens]:
        """Those to fit it to, and those that are held out."""
        fewest = max(_FEWEST_THINNED, self._inputs.shape[1])
        fit = self._thinned(expert, ~self._is_held_out, fewest, CHUNK)
        return fit, self._thinned(expert, self._is_held_out, HELD_OUT_CHUNK, HELD_OUT_CHUNK)

    def effort(self, expert: int, steps: int, has_four_bits: bool) -> Effort:
        """INT8's squared error is under a hundredth of four bits', so beside those it matters little."""
        if expert in self._heavy:
            return Effort(rounds_int8=True, refits=True, steps=steps)
        return Effort(rounds_int8=not has_four_bits, refits=False, steps=0)

    def _thinned(self, expert: int, is_wanted: np.ndarray, fewest: int, chunk: int) -> Tokens:
        places, ranks = np.nonzero((self._chosen == expert) & is_wanted[:, None])
        count = len(places)
        if self._is_routed:
            count //= _HEAVY_THINNING if expert in self._heavy else _LIGHT_THINNING
        count = ceil_div(max(count, fewest), chunk) * chunk  # padding would cost as much
        return by_importance(self._inputs, places, self._weights[places, ranks], count)
