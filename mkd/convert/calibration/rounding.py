"""Integer codes and scales for one matrix that keep its outputs, and not its weights, close.

Everything here minimises the sum over rows of e H e, where e is a row's error and H is the second moment
of the matrix's inputs.
"""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from mkd.formats import Matrix
from mkd.formats.weights import FourBit, Grid, Integer

_SHRINKS = (1.06, 1.0, 0.96, 0.92, 0.88, 0.84, 0.78)
_BLOCK = 32  # columns rounded between two matmuls
_LEARNING_RATE = 0.006  # of a scale's logarithm


class Rounded(struct.PyTreeNode):
    """A matrix as integer steps on a grid, before it is packed."""

    steps: Array  # float32 [N, K], whole numbers
    grid: Grid  # each field is [N, groups]
    format: Integer = struct.field(pytree_node=False)

    def values(self) -> Array:
        scaled = self.format.in_groups(self.steps) * self.grid.scales[..., None]
        return scaled.reshape(len(scaled), -1)[:, : self.steps.shape[1]]

    def with_scales(self, scales: Array) -> "Rounded":
        return self.replace(grid=self.grid._replace(scales=scales))

    def packed(self) -> Matrix:
        return Matrix.of(self.format, self.format.pack(self.steps, self.grid))


@functools.partial(jax.jit, static_argnums=1)
def nearest(weights: Array, format: Integer) -> Rounded:
    """What `formats.quantize` gives."""
    return Rounded(*format.nearest(weights), format)


@functools.partial(jax.jit, static_argnums=2)
def gptq(weights: Array, moment: Array, format: Integer) -> Rounded:
    """Round a column at a time, busiest input first, and let the later ones make up for its error.

    The method is GPTQ's (Frantar et al., 2022). Grids are fixed first, so groups stay contiguous.
    """
    grid = _weighted_grid(weights, jnp.diag(moment), format)
    block = math.gcd(_BLOCK, len(moment))
    order = jnp.argsort(jnp.diag(moment))  # rounded from the last to the first
    lower = jnp.linalg.cholesky(moment[order][:, order])
    feedback = (jnp.tril(lower, -1) / jnp.diag(lower)).T  # [k, j]: how column j's error moves column k
    columns, by_group = weights.T[order], Grid(*(field.T for field in grid))

    def round_block(errors: Array, first: Array) -> tuple[Array, Array]:
        rows, exact, places = (lax.dynamic_slice_in_dim(a, first, block) for a in (feedback, columns, order))
        aims, within = exact + rows @ errors, lax.dynamic_slice_in_dim(rows, first, block, axis=1)

        def round_column(recent: Array, k: Array) -> tuple[Array, Array]:
            its_grid = Grid(*(field[places[k] // format.group] for field in by_group))
            steps = its_grid.nearest_steps(aims[k] + within[k] @ recent)
            return recent.at[k].set(exact[k] - steps * its_grid.scales), steps

        recent, steps = lax.scan(round_column, jnp.zeros_like(exact), jnp.arange(block), reverse=True)
        return lax.dynamic_update_slice_in_dim(errors, recent, first, 0), steps

    _, steps = lax.scan(round_block, jnp.zeros_like(columns), jnp.arange(0, len(order), block), reverse=True)
    return Rounded(steps.reshape(columns.shape)[jnp.argsort(order)].T, grid, format)


def _weighted_grid(weights: Array, importance: Array, format: Integer) -> Grid:
    """For each group, the clipping that costs least where its inputs are large. Eight bits need none."""
    groups, importance = format.in_groups(weights), format.in_groups(importance)
    if not isinstance(format, FourBit):
        return format.grid(groups)

    def attempt(shrink: Array) -> tuple[Grid, Array]:
        grid = format.grid(groups, shrink)
        spread = Grid(*(field[..., None] for field in grid))
        return grid, ((groups - spread.nearest_steps(groups) * spread.scales) ** 2 * importance).sum(-1)

    grids, costs = lax.map(attempt, jnp.array(_SHRINKS))
    return Grid(*(jnp.take_along_axis(field, costs.argmin(0)[None], axis=0)[0] for field in grids))


@functools.partial(jax.jit, static_argnums=3)
def learn_scales(start: Rounded, weights: Array, moment: Array, steps: int) -> Rounded:
    """Adam on the scales, with the codes held. At eight bits, bfloat16 is too coarse for it to gain."""
    if not isinstance(start.format, FourBit):
        return start
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), b1=0.7, b2=0.95, eps=1e-20)
    moment /= jnp.trace(moment)

    def loss(changes: Array) -> Array:
        error = start.with_scales(start.grid.scales * jnp.exp(changes)).values() - weights
        # H is symmetric, so this has half the true gradient for one matmul in place of two.
        return jnp.vdot(error, lax.stop_gradient(error @ moment))

    def update(_: Array, carried: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        changes, state = carried
        updates, state = optimiser.update(jax.grad(loss)(changes), state)
        return changes + updates, state

    zeros = jnp.zeros_like(start.grid.scales)
    changes, _ = lax.fori_loop(0, steps, update, (zeros, optimiser.init(zeros)))
    return start.with_scales(lax.reduce_precision(start.grid.scales * jnp.exp(changes), 8, 7))
