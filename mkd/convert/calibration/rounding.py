"""Integer codes and scales for one matrix that keep its outputs, and not its weights, close.

Everything here minimises the sum over rows of e H e, where e is a row's error and H is the second moment
of the matrix's inputs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from mkd.formats import Matrix
from mkd.formats.weights import FourBit, Grid, Integer

_SHRINKS = (1.06, 1.04, 1.02, 1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.88, 0.86, 0.83, 0.78)
_PANEL = 128  # columns rounded between two large matmuls
_RUN = 8  # and between two small ones
_ROWS = 256  # whose scales are learned at a time, which bounds memory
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


class _Columns(NamedTuple):
    """Some columns of a matrix, which are rounded from the last to the first."""

    places: Array  # [columns]: where they are in the matrix
    exact: Array  # [columns, N]
    aims: Array  # [columns, N]: moved to make up for every column that was rounded before these
    feedback: Array  # [k, j]: how column j's error moves column k
    costs: Array  # [columns]: of missing an aim, once the columns still to be rounded have made up for it


_Rounder = Callable[[_Columns], tuple[Array, Any]]  # gives the errors [columns, N], and its own results


@functools.partial(jax.jit, static_argnums=2)
def gptq(weights: Array, moment: Array, format: Integer) -> Rounded:
    """Round a column at a time, busiest input first, and let the later ones make up for its error.

    The method is GPTQ's (Frantar et al., 2022).
    """
    if isinstance(format, FourBit):
        return _round_by_groups(weights, moment, format)
    grid = format.grid(format.in_groups(weights))
    by_group = Grid(*(field.T for field in grid))

    def round_column(column: _Columns) -> tuple[Array, Array]:
        return _round_to(Grid(*(field[column.places // format.group] for field in by_group)), column)

    order = jnp.argsort(jnp.diag(moment))
    round_all = _in_parts(_PANEL, _in_parts(_RUN, _in_parts(1, round_column)))
    _, steps = round_all(_in_order(weights, moment, order))
    return Rounded(_in_place(steps, order), grid, format)


def _round_by_groups(weights: Array, moment: Array, format: FourBit) -> Rounded:
    """Groups go whole, so that each one's grid is chosen for the values that it has when its turn comes."""

    def round_group(group: _Columns) -> tuple[Array, tuple[Array, Grid]]:
        grid = _cheapest_grid(group, format)
        errors, steps = _in_parts(_RUN, _in_parts(1, functools.partial(_round_to, grid)))(group)
        return errors, (steps, grid)

    activity = format.in_groups(jnp.diag(moment))
    groups = jnp.argsort(activity.max(1))
    order = (groups[:, None] * format.group + jnp.argsort(activity)[groups]).ravel()
    round_all = _in_parts(_PANEL, _in_parts(format.group, round_group))
    _, (steps, grid) = round_all(_in_order(weights, moment, order))
    return Rounded(_in_place(steps, order), Grid(*(_in_place(field, groups) for field in grid)), format)


def _in_order(weights: Array, moment: Array, order: Array) -> _Columns:
    lower = lax.linalg.cholesky(moment[order][:, order], symmetrize_input=False)
    feedback = (jnp.tril(lower, -1) / jnp.diag(lower)).T
    return _Columns(order, weights.T[order], weights.T[order], feedback, jnp.diag(lower) ** 2)


def _in_place(stacked: Array, order: Array) -> Array:
    """[..., N] in the order of rounding, as [N, columns or groups] in the matrix's."""
    return stacked.reshape(len(order), -1)[jnp.argsort(order)].T


def _round_to(grid: Grid, columns: _Columns) -> tuple[Array, Array]:
    steps = grid.nearest_steps(columns.aims)
    return columns.exact - steps * grid.scales, steps


def _in_parts(most: int, round_part: _Rounder) -> _Rounder:
    """Rounds up to `most` columns at a time and stacks the results. Nested, it leaves the work to matmuls."""

    def round_whole(whole: _Columns) -> tuple[Array, Any]:
        size = math.gcd(most, len(whole.places))
        count = len(whole.places) // size

        def part(array: Array, index: Array, axis: int = 0) -> Array:
            return lax.dynamic_slice_in_dim(array, index * size, size, axis, allow_negative_indices=False)

        def round_next(errors: Array, index: Array) -> tuple[Array, Any]:
            places, exact, aims, feedback, costs = (part(array, index) for array in whole)
            if size < _PANEL:
                aims += feedback @ errors
            else:  # large enough that it pays to skip the errors that are still zero
                aims = lax.fori_loop(
                    index + 1, count, lambda j, aims: aims + part(feedback, j, 1) @ part(errors, j), aims
                )
            new, results = round_part(_Columns(places, exact, aims, part(feedback, index, 1), costs))
            return lax.dynamic_update_slice_in_dim(errors, new, index * size, 0), results

        return lax.scan(round_next, jnp.zeros_like(whole.exact), jnp.arange(count), reverse=True)

    return round_whole


def _cheapest_grid(group: _Columns, format: FourBit) -> Grid:
    """For each row of the matrix, the clipping that costs least."""
    grids = jax.vmap(format.grid, (None, 0))(group.aims.T, jnp.array(_SHRINKS))

    def add_column(k: Array, totals: Array) -> Array:
        aims = group.aims[k]
        return totals + group.costs[k] * (aims - grids.nearest_steps(aims) * grids.scales) ** 2

    cheapest = lax.fori_loop(0, format.group, add_column, jnp.zeros_like(grids.scales)).argmin(0)
    return Grid(*(jnp.take_along_axis(field, cheapest[None], axis=0)[0] for field in grids))


@functools.partial(jax.jit, static_argnums=3)
def learn_scales(start: Rounded, weights: Array, moment: Array, steps: int) -> Rounded:
    """Adam on the scales, with the codes held. At eight bits, bfloat16 is too coarse for it to gain."""
    if not isinstance(start.format, FourBit):
        return start
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), b1=0.7, b2=0.95, eps=1e-20)
    moment /= jnp.trace(moment)
    in_groups = start.format.in_groups
    moment_by_group = moment.reshape(-1, start.format.group, len(moment))

    def learn_rows(values: Array, error: Array) -> Array:
        # A row's loss is a quadratic in its scales, so no step needs a matmul of the matrix's size.
        grouped = in_groups(values)

        def by_scale(pull: Array) -> Array:
            return jnp.einsum("ngk,ngk->ng", in_groups(pull), grouped)

        slope = by_scale(error @ moment)
        curvature = lax.map(lambda one: by_scale(one[0] @ one[1]), (grouped.swapaxes(0, 1), moment_by_group))

        def loss(changes: Array) -> Array:
            growth = jnp.expm1(changes)
            return jnp.vdot(growth, 2 * slope + (curvature * growth.T[..., None]).sum(0))

        def update(_: Array, carried: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
            changes, state = carried
            updates, state = optimiser.update(jax.grad(loss)(changes), state)
            return changes + updates, state

        zeros = jnp.zeros_like(slope)
        return lax.fori_loop(0, steps, update, (zeros, optimiser.init(zeros)))[0]

    values = start.values()
    rows = math.gcd(_ROWS, len(values))
    batches = [array.reshape(-1, rows, len(moment)) for array in (values, values - weights)]
    changes = lax.map(lambda batch: learn_rows(*batch), batches).reshape(start.grid.scales.shape)
    return start.with_scales(lax.reduce_precision(start.grid.scales * jnp.exp(changes), 8, 7))
