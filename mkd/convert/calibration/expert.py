"""Calibrating one expert, or one dense MLP, on the tokens that reach it."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.convert.calibration.rounding import Rounded, gptq, learn_scales, nearest

STAGES = ("nearest", "gptq", "optax")
FEWEST_TOKENS = 128  # with fewer, the held-out ones are too few to tell a gain from luck

_CHUNK = 512  # tokens at a time, so that every expert uses the same compiled functions
_PRIOR_TOKENS = 512  # how much the layer's average token counts in an expert's second moment


class Tokens(NamedTuple):
    inputs: np.ndarray  # float32 [tokens, hidden]
    weights: np.ndarray  # float32 [tokens]: how much an error in the output matters

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(self.weights), _CHUNK):
            inputs, weights = self.inputs[first : first + _CHUNK], self.weights[first : first + _CHUNK, None]
            padding = [(0, _CHUNK - len(inputs)), (0, 0)]
            yield np.pad(inputs, padding), np.pad(weights, padding)

    def moment(self) -> Array:
        return sum((_moment(*chunk) for chunk in self.chunks()), jnp.float32(0))


class Outcome(NamedTuple):
    gate_up: Rounded  # the two matrices stacked, since they share their input
    down: Rounded
    stage: str
    errors: dict[str, float]  # by stage: weighted squared error of the output on held-out tokens


def calibrate_expert(
    gate_up: Array, down: Array, fit: Tokens, held_out: Tokens, prior: Array, group: int, steps: int
) -> Outcome:
    """The best stage on `held_out`, so never one that is worse there than rounding to nearest.

    `prior` is the second moment of the whole layer's inputs, for a token of weight one.
    """
    candidates = {"nearest": (nearest(gate_up, group), nearest(down, group))}
    seen = len(fit.weights)
    if seen < FEWEST_TOKENS or not len(held_out.weights):
        return Outcome(*candidates["nearest"], "nearest", {})

    moment = _damped(fit.moment() + prior * (_PRIOR_TOKENS * np.mean(fit.weights**2)), seen + _PRIOR_TOKENS)
    first = gptq(gate_up, moment, group)
    # The down matrix aims at the exact output from the rounded hidden values, to undo some of their error.
    rounded = first.values()
    hidden_moment, drift = jnp.float32(0), jnp.float32(0)
    for chunk in fit.chunks():
        hidden_moment, drift = _add_hidden_moments(hidden_moment, drift, gate_up, rounded, *chunk)
    hidden_moment = _damped(hidden_moment, seen)
    aim = _refit(down, hidden_moment, drift)
    second = gptq(aim, hidden_moment, group)
    candidates["gptq"] = first, second
    if steps:
        candidates["optax"] = (
            learn_scales(first, gate_up, moment, steps),
            learn_scales(second, aim, hidden_moment, steps),
        )

    rivals = list(candidates.values())
    totals = np.sum([_errors(gate_up, down, rivals, *chunk) for chunk in held_out.chunks()], axis=0)
    # An expert that outputs zeros has a singular moment, which gives NaN.
    errors = dict(zip(candidates, np.where(np.isfinite(totals), totals, totals[0]).tolist(), strict=True))
    best = min(errors, key=errors.__getitem__)
    return Outcome(*candidates[best], best, errors)


@jax.jit
def _moment(inputs: Array, weights: Array) -> Array:
    return (inputs * weights).T @ (inputs * weights)


@jax.jit
def _damped(moment: Array, tokens: int) -> Array:
    """The fewer the tokens for each column, the less their correlations are trusted."""
    diagonal = jnp.diag(moment)
    return moment + jnp.diag(diagonal * (0.3 * len(moment) / tokens) + 0.005 * diagonal.mean())


def _hidden(gate_up: Array, inputs: Array) -> Array:
    gate, up = jnp.split(inputs @ gate_up.T, 2, axis=-1)
    return jax.nn.silu(gate) * up


@jax.jit
def _add_hidden_moments(
    moment: Array, drift: Array, exact: Array, rounded: Array, inputs: Array, weights: Array
) -> tuple[Array, Array]:
    wanted, got = _hidden(exact, inputs) * weights, _hidden(rounded, inputs) * weights
    return moment + got.T @ got, drift + got.T @ (wanted - got)


@jax.jit
def _refit(down: Array, moment: Array, drift: Array) -> Array:
    return down + jax.scipy.linalg.solve(moment, drift @ down.T, assume_a="pos").T


@jax.jit
def _errors(
    gate_up: Array, down: Array, rivals: list[tuple[Rounded, Rounded]], inputs: Array, weights: Array
) -> Array:
    exact = _hidden(gate_up, inputs) @ down.T
    outputs = (_hidden(first.values(), inputs) @ second.values().T for first, second in rivals)
    return jnp.stack([jnp.sum(((output - exact) * weights) ** 2) for output in outputs])
