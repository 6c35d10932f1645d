"""From a router's logits to each token's experts and their gate weights, in one kernel and with no sort."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import vectors
from pallas_kernels.launch import (
    EXACT_PARAMS,
    Ref,
    Unsupported,
    describe,
    entry_point,
    kernel,
    store_uncoalesced,
)

MOST_EXPERTS = vectors.LONGEST


@dataclass(frozen=True)
class Routing:
    """How a router chooses experts and sets their gate weights."""

    top_k: int
    normalise: bool = True  # the chosen gate weights add up to 1 before `scale`
    scale: float = 1.0
    groups: int = 1  # equal runs of experts, each ranked by the sum of its leaders
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 2  # its best expert, or its best two


@entry_point("routing", "count")
def route(
    logits: jax.Array,
    bias: tuple[jax.Array, jax.Array] | None,
    routing: Routing,
    first: jax.Array,
    count: int,
    *,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Return int32 experts and float32 gate weights, both `[tokens, top_k]` and best first.

    `logits` is float32 `[parts, tokens, experts]`, and is added up over its parts. With no `bias`, gate
    weights are their softmax. With one, they are their sigmoid, and the bias is added for choosing alone. It
    is given as a float32 stack, `[n, experts]`, and its row in that, int32 `[1]`.

    Of equals, the first expert wins. A NaN counts as the best, so that it shows in the gate weights. A
    token's experts are numbered from `first[token]`, and those that then fall outside [0, `count`) become -1.
    """
    if (
        logits.ndim != 3
        or logits.dtype != jnp.float32
        or not routing.top_k <= logits.shape[2] <= MOST_EXPERTS
    ):
        raise Unsupported(
            f"logits must be float32 [parts, tokens, experts], with {routing.top_k} to {MOST_EXPERTS} "
            f"experts, got {describe(logits)}"
        )
    if bias is not None and (bias[0].shape[1:], bias[0].dtype) != (logits.shape[2:], jnp.float32):
        raise Unsupported(f"biases must be float32 [n, {logits.shape[2]}], got {describe(bias[0])}")
    if (first.shape, first.dtype) != (logits.shape[1:2], jnp.int32):
        raise Unsupported(f"first must be int32[{logits.shape[1]}], got {describe(first)}")
    shape = (logits.shape[1], routing.top_k)
    return kernel(
        functools.partial(_route_token, routing, count),
        out_type=(jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)),
        grid=(logits.shape[1],),
        grid_names=("token",),
        kernel_name="route",
        compiler_params=EXACT_PARAMS,  # a small error can change which experts run
    )(logits, bias, first)


def _route_token(
    routing: Routing,
    count: int,
    logits: Ref,
    bias: tuple[Ref, Ref] | None,
    first: Ref,
    chosen: Ref,
    gate_weights: Ref,
) -> None:
    token = lax.axis_index("token")
    ranking = functools.reduce(
        jnp.add, (vectors.load(logits.at[part, token]) for part in range(logits.shape[0]))
    )
    if bias is None:
        scores = jnp.exp(ranking - ranking.max())
        scores /= scores.sum()
    else:
        scores = 1 / (1 + jnp.exp(-ranking))
        ranking = scores + vectors.load(bias[0].at[bias[1][0]])
    # Finite, so that an expert that was taken or shut out ranks below all others.
    ranking = jnp.where(ranking == ranking, jnp.maximum(ranking, jnp.finfo(jnp.float32).min), jnp.inf)
    if routing.groups > 1:
        ranking = _within_best_groups(ranking, routing)

    experts = vectors.indices(len(ranking))
    places = vectors.indices(routing.top_k)
    best = vectors.filled(routing.top_k, 0, jnp.int32)
    weights = vectors.filled(routing.top_k, 0, jnp.float32)
    for place in range(routing.top_k):
        _, expert, ranking = _take_best(ranking)
        local = expert - first[token]
        best = jnp.where(places != place, best, jnp.where((local >= 0) & (local < count), local, -1))
        weights = jnp.where(places == place, jnp.where(experts == expert, scores, 0).sum(), weights)
    if routing.normalise:
        weights /= weights.sum() + 1e-20
    store_uncoalesced(chosen.at[token], best)
    store_uncoalesced(gate_weights.at[token], weights * routing.scale)


def _take_best(ranking: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest value, its first index, and the rest."""
    indices = vectors.indices(len(ranking))
    value = ranking.max()
    index = jnp.where(ranking == value, indices, len(ranking) - 1).min()
    return value, index, jnp.where(indices == index, -jnp.inf, ranking)


def _within_best_groups(ranking: jax.Array, routing: Routing) -> jax.Array:
    experts = vectors.indices(len(ranking))
    groups = vectors.indices(routing.groups)
    size = len(ranking) // routing.groups

    def only(group: jax.Array | int, otherwise: jax.Array | float) -> jax.Array:
        return jnp.where((experts >= group * size) & (experts < (group + 1) * size), ranking, otherwise)

    merits = vectors.filled(routing.groups, 0, jnp.float32)
    for group in range(routing.groups):
        first, _, rest = _take_best(only(group, -jnp.inf))
        merit = first if routing.group_leaders == 1 else first + rest.max()
        merits = jnp.where(groups == group, merit, merits)
    kept = vectors.filled(len(ranking), -jnp.inf, jnp.float32)
    for _ in range(routing.top_groups):
        _, best, merits = _take_best(merits)
        kept = only(best, kept)
    return kept
