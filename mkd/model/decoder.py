"""The forward pass, as one device sees it. Prefill and decode differ only in their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.backends import matmul
from mkd.base import naming
from mkd.config import FINAL_STATE, DeltaAttention, Experts, GroupedAttention
from mkd.formats import Pages
from mkd.model import attention, moe, recurrent, residual
from mkd.model.attention import Transforms
from mkd.model.context import Context, Notes, Saturated
from mkd.model.indexer import Selection
from mkd.model.layer import Layer
from mkd.model.residual import Stream
from mkd.model.weights import Weights
from mkd.phase.sharding import KV_AXIS, REPEAT_AXIS, device_index, follows_tokens, join_columns, total

LayerCache = dict[str, Pages]


class Pass(NamedTuple):
    """The results of a forward pass."""

    cache: tuple[LayerCache, ...]
    logits: Array  # [rows, vocab] after each row's last token, or [rows, T, vocab]
    saturated: Array  # how many KV values were clipped
    notes: tuple[Notes | None, ...]  # by layer
    states: Array | None  # [rows, T, taps * hidden], for a drafter


def forward(
    weights: Weights,
    cache: tuple[LayerCache, ...],
    contexts: Sequence[Context],
    tokens: Array,
    *,
    every_position: bool = False,
    taps: Sequence[int] = (),
) -> Pass:
    """Run `tokens` [rows, T]. The states are the inputs of the layers in `taps`."""
    stream, written, notes = embed(weights.outer["embedding"], tokens.ravel(), contexts[0]), [], []
    saturated: Saturated = {}
    streams = [stream]
    for index, (layer, cached, context) in enumerate(zip(weights.layers, cache, contexts, strict=True)):
        is_last = index == len(cache) - 1
        if is_last and tokens.shape[1] > 1 and not (every_position or taps) and context.notes is None:
            context = _for_last_tokens(context, tokens.shape[1])
        with naming.layer(index):
            stream, cached, counts, noted = run_layer(stream, layer, cached, context)
        streams.append(stream)
        written.append(cached)
        notes.append(noted)
        for name, count in counts.items():
            saturated[name] = _add_counts(saturated.get(name), count)
    x = context.by_row(residual.end(stream, weights.outer, context))
    if not every_position:
        x = x[jnp.arange(len(tokens)), jnp.maximum(context.table.rows.counts - 1, 0)]
    states = _tapped(streams, taps, weights.outer, context) if taps else None
    logits = head(x, weights.outer, context)
    return Pass(tuple(written), logits, count_clipped(saturated, context), tuple(notes), states)


def _tapped(streams: Sequence[Stream], taps: Sequence[int], outer: Layer, context: Context) -> Array:
    def state(tap: int) -> Array:
        if tap == FINAL_STATE:
            return context.rms_norm(residual.end(streams[tap], outer, context), outer["norm"])
        return streams[tap].hidden(context.setup.config)

    return context.by_row(jnp.concatenate([state(tap) for tap in taps], axis=1))


def count_clipped(saturated: Saturated, context: Context) -> Array:
    """Over all devices, counting what is repeated once."""
    mesh, counts = context.setup.mesh, {name: count.sum() for name, count in saturated.items()}
    if context.shard:
        counts |= {name: total(n, mesh, REPEAT_AXIS) for name, n in counts.items() if follows_tokens(name)}
    return total(jnp.sum(jnp.stack(list(counts.values()))), mesh, KV_AXIS)


def _for_last_tokens(context: Context, chunk: int) -> Context:
    """The last layer caches every token, but only a row's last needs its experts."""
    is_needed = jnp.arange(chunk) == context.table.rows.counts[:, None] - 1
    return context.replace(table=context.table.replace(is_live=is_needed.ravel()))


def _add_counts(so_far: Array | None, more: Array) -> Array:
    """Element by element while layers count alike, since each sum is a launch on a GPU."""
    if so_far is None:
        return more
    return so_far + more if so_far.shape == more.shape else so_far.sum() + more.sum()


@naming.operation("head")
def head(x: Array, outer: Layer, context: Context) -> Array:
    """Logits [..., vocab] from the stream [..., hidden]."""
    config = context.setup.config
    # Scaled before the head, so that the logits come straight from a kernel and XLA fuses nothing into them.
    normed = context.rms_norm(x.reshape(-1, config.hidden), outer["norm"] * config.logit_scale)
    logits = join_columns(matmul(normed, outer["head"]), context.setup.mesh)[:, : config.vocab]
    return logits.reshape(*x.shape[:-1], config.vocab)


@naming.operation("embedding")
def embed(embedding: Array, tokens: Array, context: Context) -> Stream:
    config, mesh = context.setup.config, context.setup.mesh
    local = tokens - device_index(mesh) * len(embedding)
    is_here = (local >= 0) & (local < len(embedding))
    x = total(jnp.where(is_here[:, None], embedding.at[local].get(mode="clip").astype(jnp.float32), 0), mesh)
    # An id outside the vocabulary faults its row. Padding is zero, which the CPU kernels skip.
    x = jnp.where(((tokens < 0) | (tokens >= config.vocab))[:, None], jnp.nan, x * config.embedding_scale)
    return residual.start(jnp.where(context.table.is_live[:, None], x, 0), context)


def run_layer(
    stream: Stream, layer: Layer, cached: LayerCache, context: Context, attention_input: Array | None = None
) -> tuple[Stream, LayerCache, Saturated, Notes | None]:
    """Attention reads the stream's norm, unless it is given an input of its own."""
    transforms = {name: pages.transform for name, pages in cached.items() if pages.transform}
    plain = {name: pages.replace(transform=None) for name, pages in cached.items()}
    own = jax.tree.map(lambda by_head: _own_heads(by_head, context), transforms)
    stream, written, saturated, notes = _run_layer(stream, layer, plain, own, context, attention_input)
    written |= {name: written[name].replace(transform=transform) for name, transform in transforms.items()}
    return stream, written, saturated, notes


def _own_heads(by_head: Array, context: Context) -> Array:
    if (ways := context.setup.mesh.shape[KV_AXIS]) == 1:
        return by_head
    count = len(by_head) // ways
    return lax.dynamic_slice_in_dim(by_head, lax.axis_index(KV_AXIS) * count, count)


# Jitted so that layers of one shape are traced once. They are unrolled: a scan would copy the cache.
@jax.jit
def _run_layer(
    stream: Stream,
    layer: Layer,
    cached: LayerCache,
    transforms: Transforms,
    context: Context,
    attention_input: Array | None,
) -> tuple[Stream, LayerCache, Saturated, Notes | None]:
    if attention_input is None:
        stream, normed = residual.read(stream, layer, "attention", context)
    else:
        stream, normed = stream._replace(x=stream.hidden(context.setup.config)), attention_input
    context.note(attention_input=normed)
    update, cached, saturated, selection = _attend(
        normed, layer, cached, transforms, stream.selection, context
    )
    stream, normed = residual.read(stream._replace(update=update), layer, "mlp", context)
    stream = stream._replace(update=_feed_forward(normed, layer, context), selection=selection)
    if context.notes is not None:
        context.note(mlp_input=normed, hidden=stream.hidden(context.setup.config))
    return stream, cached, saturated, context.notes


def _attend(
    x: Array,
    layer: Layer,
    cached: LayerCache,
    transforms: Transforms,
    selection: Selection | None,
    context: Context,
) -> tuple[Array, LayerCache, Saturated, Selection | None]:
    shape = context.layer_config.attention
    if isinstance(shape, DeltaAttention):
        update, cached = recurrent.delta(x, layer, cached, context, shape)
        return context.total(update, layer["delta_o"]), cached, {}, selection
    if isinstance(shape, GroupedAttention):
        update, cached, saturated = attention.grouped(x, layer, cached, transforms, context, shape)
    else:
        update, cached, saturated, selection = attention.latent(
            x, layer, cached, transforms, selection, context, shape
        )
    update = context.total(update, layer["o"])
    return update + layer["o_bias"] if "o_bias" in layer else update, cached, saturated, selection


def _feed_forward(x: Array, layer: Layer, context: Context) -> Array:
    if isinstance(experts := context.layer_config.feed_forward, Experts):
        return context.total(moe.mixture(x, layer, context, experts), layer["expert_down"])
    return context.total(moe.mlp(x, layer, context), layer["down"])
