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
    selection, written = None, []
    saturated: Saturated = {}
    for layer, cached in zip(weights.layers, cache, strict=True):
        x, cached, counts, selection = _layer(x, layer, cached, selection, context)
        written.append(cached)
        saturated |= {name: saturated.get(name, 0) + count for name, count in counts.items()}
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
    x: Array, layer: Layer, cached: LayerCache, selection: Selection | None, context: Context
) -> tuple[Array, LayerCache, Saturated, Selection | None]:
    x, cached, saturated, selection = add_attention(x, layer, cached, selection, context)
    return add_feed_forward(x, layer, context), cached, saturated, selection


def add_attention(
    x: Array, layer: Layer, cached: LayerCache, selection: Selection | None, context: Context
) -> tuple[Array, LayerCache, Saturated, Selection | None]:
    config = context.setup.config
    normed = context.rms_norm(x, layer["attention_norm"])
    if isinstance(config.attention, GroupedAttention):
        update, cached, saturated = attention.grouped(normed, layer, cached, context, config.attention)
    else:
        update, cached, saturated, selection = attention.latent(
            normed, layer, cached, selection, context, config.attention
        )
    update = context.total(update, layer["o"])
    x += (update + layer["o_bias"] if "o_bias" in layer else update) * config.residual_scale
    return x, cached, saturated, selection


def add_feed_forward(x: Array, layer: Layer, context: Context) -> Array:
    config = context.setup.config
    normed = context.rms_norm(x, layer["mlp_norm"])
    if config.experts and "router" in layer:
        update = context.total(moe.mixture(normed, layer, context, config.experts), layer["expert_down"])
    else:
        update = context.total(moe.mlp(normed, layer), layer["down"])
    return x + update * config.residual_scale
