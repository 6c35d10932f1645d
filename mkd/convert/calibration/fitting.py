"""Calibrating one projection, or one expert or dense MLP, on the tokens that reach it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.activation import Activation
from mkd.convert.calibration.rounding import Rounded, gptq, learn_scales, nearest
from mkd.convert.calibration.tokens import HELD_OUT_CHUNK, Tokens
from mkd.formats import Matrix
from mkd.formats.weights import FourBit, Int8, Integer

STAGES = ("nearest", "gptq", "optax")
FEWEST_TOKENS = 128  # with fewer, the held-out ones are too few to tell a gain from luck

_PRIOR_TOKENS = 512  # how much the layer's average token counts in an expert's second moment

# How far correlations are distrusted, when there is one token for each column. A few tokens make most of
# each hidden value's moment, and a refit follows chance further than rounding can.
_INPUT_DAMPING, _HIDDEN_DAMPING, _REFIT_DAMPING = 0.3, 1.5, 4.0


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
        moment = _damped(moment, _INPUT_DAMPING / len(fit.weights))
        candidates["gptq"] = [_gptq(target, moment)]
        if steps and isinstance(target.format, FourBit):
            candidates["optax"] = [_learned(candidates["gptq"][0], target, moment, steps)]
    stage, errors = _best(_project, [target], candidates, held_out)
    return Outcome(_packed(candidates[stage]), stage, errors)


class Effort(NamedTuple):
    """What is done for an expert, beyond GPTQ."""

    refits: bool  # its down matrix, to make up for the rounding of gate and up
    steps: int  # of Adam


class Expert:
    """One expert or dense MLP, with the moments that every choice of its formats shares.

    `prior` is the second moment of the whole layer's inputs, for a token of weight one.
    """

    def __init__(
        self,
        weights: Sequence[Array],
        activation: Activation,
        fit: Tokens,
        held_out: Tokens,
        prior: Array,
        effort: Effort,
    ) -> None:
        self._activation = activation
        self._gate, self._up, self._down = weights
        self._gate_and_up = _stacked([self._gate, self._up])
        self._fit, self._held_out, self._prior, self._effort = fit, held_out, prior, effort
        self._hidden_moment: Array | None = None
        self.has_enough_tokens = _is_enough(fit, held_out)

    def calibrate(self, formats: Sequence[Integer | None]) -> Outcome:
        """The best stage on the held-out tokens, so never one that is worse there than plain rounding."""
        gate, up, down = map(Target, (self._gate, self._up, self._down), formats)
        is_stacked = gate.format == up.format  # they share their input, so one pass rounds both
        firsts = [Target(self._gate_and_up, gate.format)] if is_stacked else [gate, up]
        targets = [*firsts, down]
        candidates = {"nearest": list(map(_nearest, targets))}
        if self.has_enough_tokens and any(formats):
            candidates |= self._fitted(firsts, down)
        stage, errors = _best(functools.partial(_mlp, self._activation), targets, candidates, self._held_out)
        *best, last = candidates[stage]
        return Outcome(_packed([*(_halves(best[0]) if is_stacked else best), last]), stage, errors)

    def _fitted(self, firsts: Sequence[Target], down: Target) -> dict[str, list[Held]]:
        problems = [(target, self._input_moment if target.format else None) for target in firsts]
        rounded = [_gptq(*problem) for problem in problems]
        # An INT8 down matrix adds almost no error of its own, so a refit gains most there.
        is_worth_refitting = self._effort.refits or isinstance(down.format, Int8)
        if down.format and is_worth_refitting and any(isinstance(one.format, FourBit) for one in firsts):
            problems.append(self._refitted(down, _stacked(rounded)))
        else:
            problems.append((down, self._moment_for_down() if down.format else None))
        candidates = {"gptq": [*rounded, _gptq(*problems[-1])]}
        if self._effort.steps and any(isinstance(target.format, FourBit) for target, _ in problems):
            candidates["optax"] = [
                _learned(start, *problem, self._effort.steps)
                for start, problem in zip(candidates["gptq"], problems, strict=True)
            ]
        return candidates

    @functools.cached_property
    def _input_moment(self) -> Array:
        weights = self._fit.weights
        moment = self._fit.moment() + self._prior * (_PRIOR_TOKENS * np.mean(weights**2))
        return _damped(moment, _INPUT_DAMPING / (len(weights) + _PRIOR_TOKENS))

    def _refitted(self, down: Target, gate_and_up: Array) -> tuple[Target, Array]:
        """The down matrix that gives the exact output from rounded hidden values, and their moment."""
        moment = drift = jnp.zeros((self._down.shape[1],) * 2)
        for chunk in self._fit.chunks():
            moment, drift = _add_moment_and_drift(
                self._activation, moment, drift, self._gate_and_up, gate_and_up, *chunk
            )
        self._hidden_moment = moment  # rounding barely changes it, so it serves other formats too
        aim = _refit(down.weights, _damped(moment, _REFIT_DAMPING / len(self._fit.weights)), drift)
        return Target(aim, down.format), self._moment_for_down()

    def _moment_for_down(self) -> Array:
        if self._hidden_moment is None:
            self._hidden_moment = jnp.zeros((self._down.shape[1],) * 2)
            for chunk in self._fit.chunks():
                self._hidden_moment = _add_hidden_moment(
                    self._activation, self._hidden_moment, self._gate_and_up, *chunk
                )
        return _damped(self._hidden_moment, _HIDDEN_DAMPING / len(self._fit.weights))


def _is_enough(fit: Tokens, held_out: Tokens) -> bool:
    return len(fit.weights) >= FEWEST_TOKENS and len(held_out.weights) > 0


def _nearest(target: Target) -> Held:
    return nearest(*target) if target.format else target.weights


def _gptq(target: Target, moment: Array | None) -> Held:
    return (
        gptq(target.weights, moment, target.format)
        if target.format and moment is not None
        else _nearest(target)
    )


def _learned(start: Held, target: Target, moment: Array | None, steps: int) -> Held:
    return learn_scales(start, target.weights, moment, steps) if isinstance(target.format, FourBit) else start


def _best(
    apply: Callable[..., Array],
    targets: Sequence[Target],
    candidates: dict[str, list[Held]],
    held_out: Tokens,
) -> tuple[str, dict[str, float]]:
    if len(candidates) == 1:
        return "nearest", {}
    exact = _values([target.weights for target in targets])
    rivals = list(map(_values, candidates.values()))
    by_chunk = []
    for inputs, weights in held_out.chunks(HELD_OUT_CHUNK):
        wanted = apply(*exact, inputs)
        by_chunk.append([_squared_error(apply(*rival, inputs), wanted, weights) for rival in rivals])
    totals = np.sum(jax.device_get(by_chunk), axis=0)
    # An expert that outputs zeros has a singular moment, which gives NaN.
    errors = dict(zip(candidates, np.where(np.isfinite(totals), totals, totals[0]).tolist(), strict=True))
    return min(errors, key=errors.__getitem__), errors


def _values(matrices: Sequence[Held]) -> list[Array]:
    """All but the last as one, so that one compiled function serves every mix of formats."""
    return [_stacked(part) for part in (matrices[:-1], matrices[-1:]) if part]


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
def _damped(moment: Array, damping_per_column: float) -> Array:
    diagonal = jnp.diag(moment)
    return moment + jnp.diag(diagonal * (damping_per_column * len(moment)) + 0.005 * diagonal.mean())


@jax.jit
def _project(matrix: Array, inputs: Array) -> Array:
    return inputs @ matrix.T


def _hidden(activation: Activation, gate_and_up: Array, inputs: Array) -> Array:
    return activation(*jnp.split(_project(gate_and_up, inputs), 2, axis=-1))


@jax.jit(static_argnums=0)
def _mlp(activation: Activation, gate_and_up: Array, down: Array, inputs: Array) -> Array:
    return _project(down, _hidden(activation, gate_and_up, inputs))


@jax.jit(static_argnums=0)
def _add_hidden_moment(
    activation: Activation, moment: Array, gate_and_up: Array, inputs: Array, weights: Array
) -> Array:
    hidden = _hidden(activation, gate_and_up, inputs) * weights
    return moment + hidden.T @ hidden


@jax.jit(static_argnums=0)
def _add_moment_and_drift(
    activation: Activation,
    moment: Array,
    drift: Array,
    exact: Array,
    rounded: Array,
    inputs: Array,
    weights: Array,
) -> tuple[Array, Array]:
    wanted, got = (_hidden(activation, one, inputs) * weights for one in (exact, rounded))
    return moment + got.T @ got, drift + got.T @ (wanted - got)


@jax.jit
def _refit(down: Array, moment: Array, drift: Array) -> Array:
    return down + jax.scipy.linalg.solve(moment, drift @ down.T, assume_a="pos").T


@jax.jit
def _squared_error(got: Array, wanted: Array, weights: Array) -> Array:
    return jnp.sum(((got - wanted) * weights) ** 2)
