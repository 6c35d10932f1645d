"""Gradients through rounding. They pass straight through, or raise: a silent zero looks like a result."""

from collections.abc import Callable

import jax
from jax import Array, lax

from mkd.errors import OptionError


def straight_through(rounding: Callable[[Array], Array], values: Array) -> Array:
    """Exactly `rounding(values)`, with the gradient of `values`."""
    return with_gradient_of(rounding(lax.stop_gradient(values)), values)


@jax.custom_jvp
def with_gradient_of(rounded: Array, values: Array) -> Array:
    return rounded


@with_gradient_of.defjvp
def _pass_through(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_gradient_of(*primals), tangents[1]


def refusing_gradients(values: Array, reason: str) -> Array:
    """`values`, which raise if anything differentiates through them."""

    def refuse() -> None:
        raise OptionError(reason)

    return watching_for_gradients(values, refuse)


def watching_for_gradients(values: Array, notice: Callable[[], None]) -> Array:
    """`values` as constants. `notice` is called when JAX asks for their gradient, if it ever does."""
    if not isinstance(values, jax.core.Tracer):
        return values
    watched = jax.custom_jvp(lambda x: x)

    @watched.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        notice()
        return primals[0], lax.full_like(tangents[0], 0)

    return lax.stop_gradient(watched(values))
