"""Choosing tokens. Settings are arrays, so no mix of them compiles anything new.

A row's randomness comes from its seed and position alone, and its sums are in integers or in the
backend's fixed order, so neighbours, batch position and replay cannot change its token.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

_COLDEST = 1e-6  # dividing logits by less could overflow float32
_MASS_UNITS = 2**30  # probabilities are summed as multiples of one over this


class Sampler(struct.PyTreeNode):
    """How each row chooses its token."""

    temperature: Array  # float32 [rows]: 0 is greedy
    top_p: Array  # float32 [rows]: 1 keeps everything
    top_k: Array  # int32 [rows]: 0 keeps everything, and 1 is greedy
    seed: Array  # uint32 [rows, 2]
    forced: Array  # int32 [rows], or [rows, T] for each of a decode row's choices: the token to take, or -1
    # False promises that every temperature is 0, and leaves out the part that is slow to compile.
    draws: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def greedy(cls, rows: int) -> "Sampler":
        """Writable NumPy arrays, to be filled in by row."""
        zeros: Any = functools.partial(np.zeros, rows)
        seeds: Any = np.zeros((rows, 2), np.uint32)
        return cls(zeros(np.float32), zeros(np.float32) + 1, zeros(np.int32), seeds, zeros(np.int32) - 1)

    def in_own_dtypes(self) -> "Sampler":
        """Whatever numbers it was built from: under `jax_enable_x64` they are wider by default."""
        dtypes = Sampler.greedy(0).replace(draws=self.draws)
        return jax.tree.map(lambda array, like: jnp.asarray(array, like.dtype), self, dtypes)

    def for_each_choice(self, choices: int) -> "Sampler":
        """With a row for each of every row's choices. One forced token for a row is for its first choice."""
        forced = self.forced.reshape(len(self.forced), -1)
        forced = jnp.pad(forced, ((0, 0), (0, choices - forced.shape[1])), constant_values=-1)
        repeated = jax.tree.map(lambda array: jnp.repeat(array, choices, axis=0), self)
        return repeated.replace(forced=forced.ravel())


def sample(
    logits: Array,
    sampler: Sampler | None,
    positions: Array,
    row_sum: Callable[[Array], Array],
    scores: Array | None = None,
) -> tuple[Array, Array]:
    """Each row's token and its log-probability: the model's own, before temperature. None is greedy.

    Tokens are chosen by `scores`, if those differ from the logits.
    """
    peak = logits.max(-1, keepdims=True)
    shifted = logits - peak
    if scores is None:
        tokens = _tokens(logits == peak, shifted, sampler, positions, row_sum)
    else:
        best = scores.max(-1, keepdims=True)
        tokens = _tokens(scores == best, scores - best, sampler, positions, row_sum)
    chosen = jnp.take_along_axis(shifted, tokens[:, None], axis=1, mode="clip")
    return tokens, (chosen - jnp.log(row_sum(jnp.exp(shifted))))[:, 0]


def _tokens(
    is_best: Array,
    shifted: Array,
    sampler: Sampler | None,
    positions: Array,
    row_sum: Callable[[Array], Array],
) -> Array:
    tokens = greedy = _first_where(is_best)
    if sampler is not None and sampler.draws:
        is_random = (sampler.temperature >= _COLDEST) & (sampler.top_k != 1) & (sampler.forced < 0)
        drawn = lax.cond(is_random.any(), lambda: _draw(shifted, sampler, positions, row_sum), lambda: greedy)
        tokens = jnp.where(is_random, drawn, greedy)
    if sampler is not None:
        tokens = jnp.where(sampler.forced >= 0, sampler.forced, tokens)
    return tokens


def _draw(shifted: Array, sampler: Sampler, positions: Array, row_sum: Callable[[Array], Array]) -> Array:
    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, shifted.shape[1:], jnp.float32, mode="low")

    scaled = shifted / jnp.maximum(sampler.temperature, _COLDEST)[:, None]
    is_cut = ((sampler.top_p < 1) | (sampler.top_k > 0)).any()
    scaled = lax.cond(is_cut, lambda: _truncate(scaled, sampler, row_sum), lambda: scaled)
    return jnp.argmax(scaled + jax.vmap(noise)(sampler.seed, positions), axis=-1).astype(jnp.int32)


def _first_where(is_best: Array) -> Array:
    # A plain minimum vectorises; `argmax` reduces pairs, one at a time on a CPU.
    size = is_best.shape[-1]
    return jnp.where(is_best, jnp.arange(size, dtype=jnp.int32), size - 1).min(-1)


def _truncate(scaled: Array, sampler: Sampler, row_sum: Callable[[Array], Array]) -> Array:
    """Keep the top k, then the fewest of those that hold `top_p` of their mass. Ties stay together."""
    # The bits of a non-negative float sort as the float does.
    distances = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)

    def nearest_holding(amounts: Array, wanted: Array) -> Array:
        limit = lax.platform_dependent(
            distances, amounts, wanted, cpu=least_limit_by_halves, default=least_limit_by_digits
        )
        return distances <= limit[:, None]

    is_kept = lax.cond(
        (sampler.top_k > 0).any(),
        lambda: nearest_holding(jnp.int32(1), sampler.top_k) | (sampler.top_k == 0)[:, None],
        lambda: jnp.ones(scaled.shape, bool),
    )
    weights = jnp.where(is_kept, jnp.exp(scaled), 0)
    masses = jnp.round(weights * (_MASS_UNITS / row_sum(weights))).astype(jnp.int32)
    wanted = jnp.ceil(sampler.top_p * masses.sum(-1)).astype(jnp.int32)
    is_kept &= nearest_holding(masses, wanted) | (sampler.top_p >= 1)[:, None]
    return jnp.where(is_kept, scaled, -jnp.inf)


def least_limit_by_halves(distances: Array, amounts: Array, wanted: Array) -> Array:
    """For each row, the least distance within which `amounts` reach `wanted`. No sort is needed."""

    def halve(bit: Array, limit: Array) -> Array:
        trial = limit | 1 << (30 - bit)
        held = jnp.where(distances < trial[:, None], amounts, 0).sum(-1)
        return jnp.where(held < wanted, trial, limit)

    return lax.fori_loop(0, 31, halve, jnp.zeros(len(distances), jnp.int32))


def least_limit_by_digits(distances: Array, amounts: Array, wanted: Array) -> Array:
    """The same with no loop, four bits at a time: on an accelerator, launches cost more than arithmetic."""
    limit = jnp.zeros(len(distances), jnp.int32)
    for shift in range(28, -1, -4):
        trials = limit[:, None] + (jnp.arange(1, min(16, 2 ** (31 - shift)), dtype=jnp.int32) << shift)
        held = jnp.where(
            distances[:, None] < trials[..., None], jnp.broadcast_to(amounts, distances.shape)[:, None], 0
        ).sum(-1)
        limit += jnp.sum(held < wanted[:, None], axis=1, dtype=jnp.int32) << shift
    return limit
