"""What both kernels of the gated delta rule take, and how a block finds its row's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention_operands import check_indices
from pallas_kernels.launch import Ref, Unsupported, describe


class Tokens(NamedTuple):
    """Arrays outside a kernel, and references inside."""

    counts: Ref  # [rows]
    q: Ref  # [rows, tokens, heads, key width]
    k: Ref
    v: Ref  # [rows, tokens, heads, value width]
    log_decay: Ref  # as `k`, or with a last axis of 1
    beta: Ref  # [rows, tokens, heads]

    @property
    def decays_by_head(self) -> bool:
        return self.log_decay.shape[3] == 1

    def live(self, row: jax.Array) -> jax.Array:
        return jnp.clip(self.counts[row], 0, self.q.shape[1])


def check(
    states: jax.Array, sources: jax.Array, targets: jax.Array, tokens: Tokens, key_widths: range, side: int
) -> None:
    """The values' width must be a multiple of `side`."""
    counts, q, k, v, log_decay, beta = tokens
    if q.ndim != 4 or v.ndim != 4 or 0 in q.shape + v.shape + states.shape:
        shapes = f"{describe(q)}, {describe(v)} and {describe(states)}"
        raise Unsupported(f"q, v and states must be non-empty arrays of four axes, got {shapes}")
    rows, length, heads, key_width = q.shape
    value_width = v.shape[3]
    expected = {
        "states": (states, (*states.shape[:1], heads, key_width, value_width)),
        "q": (q, q.shape),
        "k": (k, q.shape),
        "v": (v, (rows, length, heads, value_width)),
        "log_decay": (log_decay, (rows, length, heads, 1) if log_decay.shape[3:] == (1,) else q.shape),
        "beta": (beta, (rows, length, heads)),
    }
    for name, (array, shape) in expected.items():
        if (array.dtype, array.shape) != (jnp.float32, shape):
            raise Unsupported(f"{name} must be float32{list(shape)}, got {describe(array)}")
    check_indices(rows, ndim=1, sources=sources, targets=targets, counts=counts)
    if key_width not in key_widths or value_width % side:
        raise Unsupported(
            f"the delta rule needs a key width that is a multiple of {key_widths.step} up to {key_widths[-1]}"
            f", and a value width that is a multiple of {side}, got {key_width} and {value_width}"
        )


def load_or(zeros: Any, states: Ref, slot: jax.Array, load: Callable[[], Any]) -> Any:
    """A branch, since a slot that is not this row's may be another block's to write."""
    return lax.cond(_is_in_pool(states, slot), load, lambda: zeros)


def when_in_pool(states: Ref, slot: jax.Array) -> Callable[..., Any]:
    return pl.when(_is_in_pool(states, slot))


def _is_in_pool(states: Ref, slot: jax.Array) -> jax.Array:
    return (slot >= 0) & (slot < states.shape[0])
