"""A recurrent layer's two uses of its slot: the convolution's last inputs, and the delta rule's state.

A slot is overwritten, so it must never take a token that does not stand. Where some may not, as with drafts,
a layer leaves its slot alone and returns a log of updates. `settle` applies those that stood.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.base import naming
from mkd.config import DECODE_CHUNK
from mkd.formats import Pages
from mkd.formats.interface import Arrays
from mkd.formats.kv import F32_KV
from mkd.formats.pages import Slots
from mkd.model.context import Context

Log = dict[str, tuple[Array, ...]]  # of one layer, by what it is for. Each array is [rows, T, heads, ...].


class Unsettled(NamedTuple):
    """In a layer's cache, in place of state that has yet to take the step's tokens."""

    held: Pages
    log: tuple[Array, ...]


@naming.operation("convolution")
def convolve(x: Array, taps: Array, cached: dict[str, Any], context: Context) -> tuple[Array, dict[str, Any]]:
    """Causally, over [tokens, key heads, columns]. `taps` is [width, key heads, columns], oldest first."""
    held, slots = cached["conv_inputs"], _slots_of(context)
    earlier = held.decode(_read(held, slots)).swapaxes(1, 2)
    inputs = jnp.concatenate([earlier, context.by_row(x)], axis=1)
    chunk = inputs.shape[1] - earlier.shape[1]
    kept = Unsettled(held, (inputs,)) if context.logs_updates else _with_last_inputs(held, slots, inputs)
    if chunk > DECODE_CHUNK:  # or XLA puts off every layer's write, and holds their inputs until the end
        kept, taps = lax.optimization_barrier((kept, taps))
    terms = jnp.stack([inputs[:, first : first + chunk] * tap for first, tap in enumerate(taps)], axis=-1)
    return context.row_sum(terms).reshape(x.shape), cached | {"conv_inputs": kept}


@naming.operation("delta_rule")
def delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, cached: dict[str, Any], context: Context
) -> tuple[Array, dict[str, Any]]:
    """As `mkd.backends.xla.delta_rule`, but each operand is [tokens, heads, ...]."""
    held, slots = cached["state"], _slots_of(context)
    q, *updates = (context.by_row(operand) for operand in (q, k, v, log_decay, beta))
    if context.logs_updates:
        slots = slots._replace(targets=jnp.full_like(slots.targets, len(held.data)))
    outputs, held = _apply(held, slots, q, *updates)
    kept = Unsettled(held, tuple(updates)) if context.logs_updates else held
    return outputs.reshape(v.shape), cached | {"state": kept}


def without_logs(layers: Sequence[dict[str, Any]]) -> tuple[tuple[dict[str, Pages], ...], tuple[Log, ...]]:
    """The caches that a forward pass gave, and apart from them each layer's log."""
    caches = tuple(
        {name: one.held if isinstance(one, Unsettled) else one for name, one in cached.items()}
        for cached in layers
    )
    logs = tuple(
        {name: one.log for name, one in cached.items() if isinstance(one, Unsettled)} for cached in layers
    )
    return caches, logs


# Jitted so that layers of one shape are traced once.
@jax.jit
def settle(cached: dict[str, Pages], log: Log, slots: Slots) -> dict[str, Pages]:
    """One layer's slots after each row's first `slots.counts` logged tokens."""
    k, *others = log["state"]
    _, state = _apply(cached["state"], slots, k, k, *others)  # no output is wanted, so any queries will do
    return {
        "state": state,
        "conv_inputs": _with_last_inputs(cached["conv_inputs"], slots, *log["conv_inputs"]),
    }


def _slots_of(context: Context) -> Slots:
    assert context.table.slots
    return context.table.slots


def _read(held: Pages, slots: Slots) -> Arrays:
    """Still encoded, [rows, heads, ...]. A slot that is yet to be written may hold anything."""
    zeros = held.encode(jnp.zeros((*held.data.shape[1:3], held.width), jnp.float32))
    return _by_row(slots.sources >= 0, held.gather(slots.sources), zeros)


def _written(held: Pages, slots: Slots, new: Arrays) -> Pages:
    arrays = {
        name: array.at[slots.targets].set(new[name], mode="drop") for name, array in held.arrays.items()
    }
    return held.replace(arrays=arrays)


def _by_row(is_first: Array, first: Arrays, second: Arrays) -> Arrays:
    return {name: jnp.where(is_first[:, None, None, None], first[name], second[name]) for name in first}


def _with_last_inputs(held: Pages, slots: Slots, inputs: Array) -> Pages:
    last = slots.counts[:, None] + jnp.arange(held.data.shape[2])
    kept = jnp.take_along_axis(inputs, last[..., None, None], axis=1, mode="clip")
    return _written(held, slots, held.encode(kept.swapaxes(1, 2)))


def _apply(held: Pages, slots: Slots, *operands: Array) -> tuple[Array, Pages]:
    """A narrow state is rounded after every token, so that no result depends on where a chunk ends."""
    if held.format == F32_KV:
        outputs, states = held.backend.delta_rule(held.data, *slots, *operands)
        return outputs, held.replace(arrays={"codes": states})
    rows, chunk = operands[0].shape[:2]
    own = jnp.arange(rows, dtype=jnp.int32)

    def take_token(encoded: Arrays, token: tuple[Array, ...]) -> tuple[Arrays, Array]:
        is_live, *its_operands = token
        output, states = held.backend.delta_rule(
            held.decode(encoded), own, own, is_live.astype(jnp.int32), *(one[:, None] for one in its_operands)
        )
        return _by_row(is_live, held.encode(held.format.before_storing(states)), encoded), output[:, 0]

    by_token = jnp.arange(chunk)[:, None] < slots.counts, *(one.swapaxes(0, 1) for one in operands)
    encoded, outputs = lax.scan(take_token, _read(held, slots), by_token)
    return outputs.swapaxes(0, 1), _written(held, slots, encoded)
