"""The tokens that a matrix is fitted to, and a way to make fewer of them stand for all."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

CHUNK = 512  # tokens at a time, so that every expert uses the same compiled functions
HELD_OUT_CHUNK = 128


class Tokens(NamedTuple):
    """The inputs that reach a matrix, each with its weight in the error."""

    inputs: np.ndarray  # float32 [tokens, hidden]
    weights: np.ndarray  # float32 [tokens]: how much an error in the output matters

    def chunks(self, size: int = CHUNK) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(self.weights), size):
            inputs, weights = self.inputs[first : first + size], self.weights[first : first + size, None]
            if missing := size - len(inputs):
                inputs, weights = (np.pad(array, [(0, missing), (0, 0)]) for array in (inputs, weights))
            yield inputs, weights

    def moment(self) -> Array:
        width = self.inputs.shape[1]
        top, bottom = jnp.zeros((width // 2, width // 2)), jnp.zeros((width - width // 2, width))
        for chunk in self.chunks():
            top, bottom = _add_to_moment(top, bottom, *chunk)
        return _mirrored(top, bottom)


@jax.jit
def _add_to_moment(top: Array, bottom: Array, inputs: Array, weights: Array) -> tuple[Array, Array]:
    """It is symmetric, so its top right quarter is left out."""
    weighted = inputs * weights
    left, right = jnp.split(weighted, [len(top)], axis=1)
    return top + left.T @ left, bottom + right.T @ weighted


@jax.jit
def _mirrored(top: Array, bottom: Array) -> Array:
    return jnp.block([[top, bottom[:, : len(top)].T], [bottom]])


def evenly(inputs: np.ndarray) -> Tokens:
    """Weighted so that their moment is the mean one."""
    return Tokens(inputs, np.full(len(inputs), max(len(inputs), 1) ** -0.5, np.float32))


def by_importance(inputs: np.ndarray, places: np.ndarray, weights: np.ndarray, count: int) -> Tokens:
    """About `count` of `inputs[places]`, weighted so that a sum of squares over them stands for all.

    The heaviest are all kept. Each other one has a chance in proportion to its squared weight.
    """
    masses = weights.astype(np.float64) ** 2
    if np.count_nonzero(masses) <= count:
        return Tokens(inputs[places], weights)
    ascending = np.sort(masses)
    # With the k heaviest kept, the others share count - k places. The right k gives the least to each.
    threshold = (ascending.cumsum()[-count:] / np.arange(1, count + 1)).min()
    chances = np.minimum(masses / threshold, 1)
    is_kept = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0) > 0  # evenly spread, and repeatable
    return Tokens(inputs[places[is_kept]], (weights[is_kept] / np.sqrt(chances[is_kept])).astype(np.float32))
