"""MTP and EAGLE-3: one layer that reads a state and the token after it, and guesses the next token.

The first states are the target's. Each later draft reads the state that the one before it gave.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.backends import matmul
from mkd.config import Eagle3
from mkd.model.context import Context
from mkd.model.decoder import LayerCache, count_clipped, embed, run_layer
from mkd.model.indexer import Selection
from mkd.model.layer import Layer
from mkd.model.residual import Stream
from mkd.phase.sharding import join_columns

Outer = Mapping[str, Any]  # the drafter's tensors outside its layer, with those that it borrows


class Drafted(NamedTuple):
    """What the layer gives for each token."""

    state: Array  # [tokens, hidden], for the next draft
    normed: Array  # for the head
    selection: Selection | None


def first_states(tapped: Array, outer: Outer, context: Context) -> Array:
    """[tokens, hidden], from the target's."""
    shape = context.setup.config.drafter
    if not isinstance(shape, Eagle3):
        return tapped
    if shape.norms_taps == "together":
        tapped = context.rms_norm(tapped, outer["state_norm"])
    if shape.norms_taps == "each":
        taps = enumerate(jnp.split(tapped, len(shape.taps), axis=1))
        tapped = jnp.concatenate([context.rms_norm(x, outer[f"tap_{tap}_norm"]) for tap, x in taps], axis=1)
    return matmul(tapped, outer["fuse"])


def run(
    states: Array,
    next_tokens: Array,
    selection: Selection | None,
    outer: Outer,
    layer: Layer,
    cached: LayerCache,
    context: Context,
) -> tuple[Drafted, LayerCache, Array]:
    """Also gives the cache, and how many of its values were clipped."""
    config, shape = context.setup.config, context.setup.config.drafter
    states = jnp.where(context.table.is_live[:, None], states, 0)
    tokens = context.rms_norm(embed(outer["embedding"], next_tokens, context).x, layer["token_norm"])
    if isinstance(shape, Eagle3):
        normed = context.rms_norm(states, layer["attention_norm"])
        x = normed if shape.norms_residual else states
        attention_input = jnp.concatenate([tokens, normed], axis=1)
    else:
        normed = context.rms_norm(states, outer["state_norm"])
        x = matmul(jnp.concatenate([tokens, normed], axis=1), outer["fuse"])
        attention_input = None
    stream = Stream(x, jnp.zeros_like(x), selection)
    stream, written, saturated, _ = run_layer(stream, layer, cached, context, attention_input)
    x = stream.hidden(config)
    normed = context.rms_norm(x, outer["norm"])
    state = x if isinstance(shape, Eagle3) and not shape.feeds_back_normed else normed
    return Drafted(state, normed, stream.selection), cached | written, count_clipped(saturated, context)


def head(normed: Array, outer: Outer, context: Context) -> Array:
    """Logits [rows, vocab] by the target's ids, so that a draft can use the target's own draw."""
    vocab = context.setup.config.vocab
    logits = join_columns(matmul(normed, outer["head"]), context.setup.mesh)
    if "head_offsets" not in outer:
        return logits[:, :vocab]
    offsets = outer["head_offsets"].astype(jnp.int32)
    ids = jnp.arange(len(offsets)) + offsets
    return jnp.full((len(logits), vocab), -jnp.inf, jnp.float32).at[:, ids].set(logits[:, : len(ids)])
