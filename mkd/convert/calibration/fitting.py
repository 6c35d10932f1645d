"""Calibrating one projection, or one expert or dense MLP, on the tokens that reach it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.convert.calibration.rounding import Rounded, gptq, learn_scales, nearest
from mkd.formats import Matrix
from mkd.formats.weights import FourBit, Integer

STAGES = ("nearest", "gptq", "optax")
FEWEST_TOKENS = 128  # with fewer, the held-out ones are too few to tell a gain from luck

_CHUNK = 512  # tokens at a time, so that every expert uses the same compiled functions
_PRIOR_TOKENS = 512  # how much the layer's average token counts in an expert's second moment


class Tokens(NamedTuple):
    """The inputs that reach a matrix, each with its weight in the error."""

    inputs: np.ndarray  # float32 [tokens, hidden]
    weights: np.ndarray  # float32 [tokens]: how much an error in the output matters

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(self.weights), _CHUNK):
            inputs, weights = self.inputs[first : first + _CHUNK], self.weights[first : first + _CHUNK, None]
            padding = [(0, _CHUNK - len(inputs)), (0, 0)]
            yield np.pad(inputs, padding), np.pad(weights, padding)

    def moment(self) -> Array:
        return sum((_moment(*chunk) for chunk in self.chunks()), jnp.float32(0))


class Target(NamedTuple):
    """A matrix to round, and the format to round it to."""

    weights: Array  # float32 [N, K]
    format: Integer | None  # None is not calibrated, and is taken as exact


Held = Rounded | Array


class Outcome(NamedTuple):
    """The matrices from the best stage of calibration, and every stage's error."""

    matrices: list[Matrix | None]  # one for each target
    stage: str
    errors: dict[str, float]  # by stage: weighted squared error of the output on held-out tokens


def calibrate_projection(target: Target, fit: Tokens, held_out: Tokens, moment: Array, steps: int) -> Outcome:
    """The best stage on `held_out`. `moment` is that of `fit`, which several projections may share."""
    candidates = {"nearest": [_nearest(target)]}
    if _is_enough(fit, held_out):
        moment = _damped(moment, len(fit.weights))
        candidates["gptq"] = [_gptq(target, moment)]
        if steps and isinstance(target.format, FourBit):
            candidates["optax"] = [_learned(candidates["gptq"][0], target, moment, steps)]
    stage, errors = _best(_project, [target], candidates, held_out)
    return Outcome(_packed(candidates[stage]), stage, errors)


def calibrate_expert(
    gate: Target, up: Target, down: Target, fit: Tokens, held_out: Tokens, prior: Array, steps: int
) -> Outcome:
    """The best stage on `held_out`, so never one that is worse there than rounding to nearest.

    `prior` is the second moment of the whole layer's inputs, for a token of weight one.
    """
    is_stacked = gate.format == up.format  # they share their input, so one pass rounds both
    firsts = [Target(jnp.concatenate([gate.weights, up.weights]), gate.format)] if is_stacked else [gate, up]
    targets = [*firsts, down]
    candidates = {"nearest": list(map(_nearest, targets))}
    if _is_enough(fit, held_out):
        moment = fit.moment() + prior * (_PRIOR_TOKENS * np.mean(fit.weights**2))
        moment = _damped(moment, len(fit.weights) + _PRIOR_TOKENS)
        rounded = [_gptq(target, moment) for target in firsts]
        hidden_moment, aim = _aim_for_down(firsts, rounded, down, fit)
        candidates["gptq"] = [*rounded, _gptq(aim, hidden_moment)]
        if steps and any(isinstance(target.format, FourBit) for target in targets):
            problems = [*((target, moment) for target in firsts), (aim, hidden_moment)]
            candidates["optax"] = [
                _learned(start, *problem, steps)
                for start, problem in zip(candidates["gptq"], problems, strict=True)
            ]
    stage, errors = _best(_mlp, targets, candidates, held_out)
    *best, last = candidates[stage]
    return Outcome(_packed([*(_halves(best[0]) if is_stacked else best), last]), stage, errors)


def _is_enough(fit: Tokens, held_out: Tokens) -> bool:
    return len(fit.weights) >= FEWEST_TOKENS and len(held_out.weights) > 0


def _nearest(target: Target) -> Held:
    return nearest(*target) if target.format else target.weights


def _gptq(target: Target, moment: Array) -> Held:
    return gptq(target.weights, moment, target.format) if target.format else target.weights


def _learned(start: Held, target: Target, moment: Array, steps: int) -> Held:
    return learn_scales(start, target.weights, moment, steps) if target.format else start


def _aim_for_down(
    firsts: Sequence[Target], rounded: Sequence[Held], down: Target, fit: Tokens
) -> tuple[Array, Target]:
    """The down matrix refitted to give the exact output from rounded hidden values, with their moment."""
    moment, drift = jnp.float32(0), jnp.float32(0)
    if not down.format:
        return moment, down
    exact, values = _stacked([target.weights for target in firsts]), _stacked(rounded)
    for chunk in fit.chunks():
        moment, drift = _add_hidden_moments(moment, drift, exact, values, *chunk)
    moment = _damped(moment, len(fit.weights))
    return moment, Target(_refit(down.weights, moment, drift), down.format)


def _best(
    apply: Callable[..., Array],
    targets: Sequence[Target],
    candidates: dict[str, list[Held]],
    held_out: Tokens,
) -> tuple[str, dict[str, float]]:
    if len(candidates) == 1:
        return "nearest", {}
    exact, rivals = [target.weights for target in targets], list(candidates.values())
    totals = np.sum([_errors(apply, exact, rivals, *chunk) for chunk in held_out.chunks()], axis=0)
    # An expert that outputs zeros has a singular moment, which gives NaN.
    errors = dict(zip(candidates, np.where(np.isfinite(totals), totals, totals[0]).tolist(), strict=True))
    return min(errors, key=errors.__getitem__), errors


@jax.jit
def _stacked(matrices: Sequence[Held]) -> Array:
    return jnp.concatenate([one.values() if isinstance(one, Rounded) else one for one in matrices])


@jax.jit
def _halves(both: Held) -> list[Held]:
    return [jax.tree.map(lambda array, at=half: jnp.split(array, 2)[at], both) for half in (0, 1)]


@jax.jit
def _packed(matrices: Sequence[Held]) -> list[Matrix | None]:
    return [one.packed() if isinstance(one, Rounded) else None for one in matrices]


@jax.jit
def _moment(inputs: Array, weights: Array) -> Array:
    return (inputs * weights).T @ (inputs * weights)


@jax.jit
def _damped(moment: Array, tokens: int) -> Array:
    """The fewer the tokens for each column, the less their correlations are trusted."""
    diagonal = jnp.diag(moment)
    return moment + jnp.diag(diagonal * (0.3 * len(moment) / tokens) + 0.005 * diagonal.mean())


def _project(matrices: Sequence[Held], inputs: Array) -> Array:
    return inputs @ _stacked(matrices).T


def _hidden(gate_and_up: Sequence[Held], inputs: Array) -> Array:
    gate, up = jnp.split(_project(gate_and_up, inputs), 2, axis=-1)
    return jax.nn.silu(gate) * up


def _mlp(matrices: Sequence[Held], inputs: Array) -> Array:
    return _project(matrices[-1:], _hidden(matrices[:-1], inputs))


@jax.jit
def _add_hidden_moments(
    moment: Array, drift: Array, exact: Array, rounded: Array, inputs: Array, weights: Array
) -> tuple[Array, Array]:
    wanted, got = _hidden([exact], inputs) * weights, _hidden([rounded], inputs) * weights
    return moment + got.T @ got, drift + got.T @ (wanted - got)


@jax.jit
def _refit(down: Array, moment: Array, drift: Array) -> Array:
    return down + jax.scipy.linalg.solve(moment, drift @ down.T, assume_a="pos").T


@functools.partial(jax.jit, static_argnums=0)
def _errors(
    apply: Callable[..., Array], exact: list[Array], rivals: list[list[Held]], inputs: Array, weights: Array
) -> Array:
    wanted = apply(exact, inputs)
    return jnp.stack([jnp.sum(((apply(rival, inputs) - wanted) * weights) ** 2) for rival in rivals])
