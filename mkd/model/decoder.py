"""The forward pass, as one device sees it. Prefill and decode differ only in their arguments."""

import jax
import jax.numpy as jnp
from jax import Array

from mkd import backends
from mkd.cache.table import CheckedTable
from mkd.config import GroupedAttention
from mkd.formats import Pages
from mkd.model import attention, moe
from mkd.model.context import Context, Saturated
from mkd.model.indexer import Selection
from mkd.model.weights import Layer, Weights
from mkd.phase.sharding import KV_AXIS, device_index, join_columns, total

LayerCache = dict[str, Pages]


def forward(
    weights: Weights, cache: tuple[LayerCache, ...], table: CheckedTable, tokens: Array
) -> tuple[tuple[LayerCache, ...], Array, Array]:
    """Run `tokens` [rows, T]. Returns the cache, each row's last logits, and the saturated KV count."""
    config, mesh = weights.setup.config, weights.setup.mesh
    context = Context.create(table, weights.setup)
    x = embed(weights.outer["embedding"], tokens.ravel(), context)
    update, selection, written = jnp.zeros_like(x), None, []
    saturated: Saturated = {}
    for layer, cached in zip(weights.layers, cache, strict=True):
        x, update, cached, counts, selection = _layer(x, update, layer, cached, selection, context)
        written.append(cached)
        saturated |= {name: saturated.get(name, 0) + count for name, count in counts.items()}
    x += update.astype(jnp.float32) * config.residual_scale
    last = context.by_row(x)[jnp.arange(len(tokens)), jnp.maximum(table.rows.counts - 1, 0)]
    # Scaled before the head, so that the logits come straight from a kernel and XLA fuses nothing into them.
    last = context.rms_norm(last, weights.outer["norm"] * config.logit_scale)
    logits = join_columns(backends.matmul(last, weights.outer["head"]), mesh)[:, : config.vocab]
    return (
        tuple(written),
        logits,
        total(jnp.sum(jnp.stack([count.sum() for count in saturated.values()])), mesh, KV_AXIS),
    )


def embed(embedding: Array, tokens: Array, context: Context) -> Array:
    config, mesh = context.setup.config, context.setup.mesh
    local = tokens - device_index(mesh) * len(embedding)
    is_here = (local >= 0) & (local < len(embedding))
    x = total(jnp.where(is_here[:, None], embedding.at[local].get(mode="clip").astype(jnp.float32), 0), mesh)
    # An id outside the vocabulary faults its row. Padding is zero, which the CPU kernels skip.
    x = jnp.where(((tokens < 0) | (tokens >= config.vocab))[:, None], jnp.nan, x * config.embedding_scale)
    return jnp.where(context.table.is_live[:, None], x, 0)


# Jitted so that layers of one shape are traced once. They are unrolled: a scan would copy the cache.
@jax.jit
def _layer(
    x: Array, update: Array, layer: Layer, cached: LayerCache, selection: Selection | None, context: Context
) -> tuple[Array, Array, LayerCache, Saturated, Selection | None]:
    """Each half's update is added to `x` along with the norm that follows, so the last is returned."""
    x, normed = context.add_and_norm(x, update, layer["attention_norm"])
    update, cached, saturated, selection = attend(normed, layer, cached, selection, context)
    x, normed = context.add_and_norm(x, update, layer["mlp_norm"])
    return x, feed_forward(normed, layer, context), cached, saturated, selection


def attend(
    x: Array, layer: Layer, cached: LayerCache, selection: Selection | None, context: Context
) -> tuple[Array, LayerCache, Saturated, Selection | None]:
    shape = context.setup.config.attention
    if isinstance(shape, GroupedAttention):
        update, cached, saturated = attention.grouped(x, layer, cached, context, shape)
    else:
        update, cached, saturated, selection = attention.latent(x, layer, cached, selection, context, shape)
    update = context.total(update, layer["o"])
    return update + layer["o_bias"] if "o_bias" in layer else update, cached, saturated, selection


def feed_forward(x: Array, layer: Layer, context: Context) -> Array:
    if (experts := context.setup.config.experts) and "router" in layer:
        return context.total(moe.mixture(x, layer, context, experts), layer["expert_down"])
    return context.total(moe.mlp(x, layer), layer["down"])
