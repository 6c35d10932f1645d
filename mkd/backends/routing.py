"""Routing in plain JAX: from a router's logits to each token's experts and their gate weights."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.backends.deferred import StackedVector
from mkd.config import Experts


def route_by_sorting(
    exp: Callable[[Array], Array],
    row_sum: Callable[[Array], Array],
    logits: Array,
    bias: StackedVector | None,
    shape: Experts,
    first: Array,
    count: int,
) -> tuple[Array, Array]:
    logits = logits.sum(0)
    if bias is None:
        top_logits, chosen = lax.top_k(_within_best_groups(logits, shape), shape.top_k)
        gate_weights = exp(top_logits - top_logits[:, :1])
        gate_weights /= row_sum(gate_weights if shape.normalise else exp(logits - top_logits[:, :1]))
    else:
        scores = 1 / (1 + exp(-logits))
        # The bias picks experts, but does not weigh them.
        _, chosen = lax.top_k(_within_best_groups(scores + bias.value(), shape), shape.top_k)
        gate_weights = jnp.take_along_axis(scores, chosen, axis=1)
        if shape.normalise:
            gate_weights /= row_sum(gate_weights) + 1e-20
    if shape.scale != 1:
        gate_weights *= shape.scale
    chosen -= first[:, None]
    return jnp.where((chosen >= 0) & (chosen < count), chosen, -1), gate_weights


def _within_best_groups(ranking: Array, shape: Experts) -> Array:
    if shape.groups == 1:
        return ranking
    grouped = ranking.reshape(len(ranking), shape.groups, -1)
    _, best_groups = lax.top_k(lax.top_k(grouped, shape.group_leaders)[0].sum(-1), shape.top_groups)
    is_open = (best_groups[..., None] == jnp.arange(shape.groups)).any(1)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(ranking.shape)
