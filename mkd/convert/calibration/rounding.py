"""INT4 codes and scales for one matrix that keep its outputs, and not its weights, close.

Everything here minimises the sum over rows of e H e, where e is a row's error and H is the second moment
of the matrix's inputs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mkd.formats.codes import int4_scales, int4_steps

_SHRINKS = (1.06, 1.0, 0.96, 0.92, 0.88, 0.84, 0.78)
_BLOCK = 32  # columns rounded between two matmuls; it divides every INT4 group
_LEARNING_RATE = 0.006  # of a scale's logarithm


class Rounded(NamedTuple):
    steps: Array  # float32 [N, K], whole numbers from -8 to 7
    scales: Array  # float32 [N, K / group], exact in bfloat16

    def values(self) -> Array:
        return (self.steps.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(self.steps.shape)


@functools.partial(jax.jit, static_argnums=1)
def nearest(weights: Array, group: int) -> Rounded:
    """What `formats.quantize` gives."""
    groups = weights.reshape(len(weights), -1, group)
    scales = int4_scales(groups).astype(jnp.float32)
    return Rounded(int4_steps(groups, scales[..., None]).reshape(weights.shape), scales)


@functools.partial(jax.jit, static_argnums=2)
def gptq(weights: Array, moment: Array, group: int) -> Rounded:
    """Round a column at a time, busiest input first, and let the later ones make up for its error.

    The method is GPTQ's (Frantar et al., 2022). Scales are fixed first, so groups stay contiguous.
    """
    scales = _weighted_scales(weights, jnp.diag(moment), group)
    order = jnp.argsort(jnp.diag(moment))  # rounded from the last to the first
    lower = jnp.linalg.cholesky(moment[order][:, order])
    feedback = (jnp.tril(lower, -1) / jnp.diag(lower)).T  # [k, j]: how column j's error moves column k
    columns, sizes = weights.T[order], scales.T[order // group]

    def round_block(errors: Array, first: Array) -> tuple[Array, Array]:
        rows, exact, size = (lax.dynamic_slice_in_dim(a, first, _BLOCK) for a in (feedback, columns, sizes))
        aims, within = exact + rows @ errors, lax.dynamic_slice_in_dim(rows, first, _BLOCK, axis=1)

        def round_column(recent: Array, k: Array) -> tuple[Array, Array]:
            steps = int4_steps(aims[k] + within[k] @ recent, size[k])
            return recent.at[k].set(exact[k] - steps * size[k]), steps

        recent, steps = lax.scan(round_column, jnp.zeros_like(exact), jnp.arange(_BLOCK), reverse=True)
        return lax.dynamic_update_slice_in_dim(errors, recent, first, 0), steps

    _, steps = lax.scan(round_block, jnp.zeros_like(columns), jnp.arange(0, len(order), _BLOCK), reverse=True)
    return Rounded(steps.reshape(columns.shape)[jnp.argsort(order)].T, scales)


def _weighted_scales(weights: Array, importance: Array, group: int) -> Array:
    """For each group, the clipping that costs least where its inputs are large."""
    groups, importance = weights.reshape(len(weights), -1, group), importance.reshape(-1, group)

    def attempt(shrink: Array) -> tuple[Array, Array]:
        scales = int4_scales(groups, shrink).astype(jnp.float32)[..., None]
        return scales[..., 0], ((groups - int4_steps(groups, scales) * scales) ** 2 * importance).sum(-1)

    scales, costs = lax.map(attempt, jnp.array(_SHRINKS))
    return jnp.take_along_axis(scales, costs.argmin(0)[None], axis=0)[0]


@functools.partial(jax.jit, static_argnums=3)
def learn_scales(start: Rounded, weights: Array, moment: Array, steps: int) -> Rounded:
    """Adam on the scales, with the codes held."""
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), b1=0.7, b2=0.95, eps=1e-20)
    moment /= jnp.trace(moment)

    def loss(changes: Array) -> Array:
        error = Rounded(start.steps, start.scales * jnp.exp(changes)).values() - weights
        # H is symmetric, so this has half the true gradient for one matmul in place of two.
        return jnp.vdot(error, lax.stop_gradient(error @ moment))

    def update(_: Array, carried: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        changes, state = carried
        updates, state = optimiser.update(jax.grad(loss)(changes), state)
        return changes + updates, state

    zeros = jnp.zeros_like(start.scales)
    changes, _ = lax.fori_loop(0, steps, update, (zeros, optimiser.init(zeros)))
    return Rounded(start.steps, lax.reduce_precision(start.scales * jnp.exp(changes), 8, 7))
