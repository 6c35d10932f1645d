"""Grouped-query and latent attention. Both write the step's KV first, then attend over the pages.

Each returns this device's part of the output, the updated cache, and the count of saturated values.
Pages hold vectors as their `KvTransform` leaves them, and attention makes up for that.
"""

import jax.numpy as jnp
from jax import Array

from mkd import backends
from mkd.config import GroupedAttention, LatentAttention
from mkd.formats import Pages, Rows
from mkd.formats.kv_transform import KvTransform
from mkd.model import indexer
from mkd.model.context import Context, Saturated
from mkd.model.indexer import Selection
from mkd.model.joined import project
from mkd.model.split_attention import over_shards
from mkd.model.weights import Layer
from mkd.phase.sharding import ALL_AXES, KV_AXIS

Transforms = dict[str, KvTransform]  # of the pages that have one, for this device's heads


def grouped(
    x: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transforms: Transforms,
    context: Context,
    shape: GroupedAttention,
) -> tuple[Array, dict[str, Pages], Saturated]:
    projected = project(x, layer, "q", "k", "v")

    def in_heads(name: str) -> Array:
        flat = projected[name].value()
        if shape.qkv_bias:
            flat += layer[f"{name}_bias"]
        gain = layer.get(f"{name}_norm")
        if gain is not None and shape.norms_heads_together:
            flat = context.rms_norm_of_shards(flat, gain, ALL_AXES if name == "q" else (KV_AXIS,))
        heads = flat.reshape(len(x), -1, shape.head_dim)
        if gain is not None and not shape.norms_heads_together:
            heads = context.rms_norm(heads, gain)
        return heads.clip(-shape.qkv_limit, shape.qkv_limit) if shape.qkv_limit else heads

    q, keys = context.rotate(in_heads("q")), context.rotate(in_heads("k"))
    if "key_centre" in layer:  # a query's scores all move alike, so its weights stay as they were
        centre, balance = (layer[name].reshape(keys.shape[1:]) for name in ("key_centre", "key_balance"))
        q, keys = q * balance.repeat(q.shape[1] // len(balance), axis=0), (keys - centre) / balance
    cached, saturated = _write(cached, {"keys": keys, "values": in_heads("v")}, transforms, context)
    rows = _rows(context)
    if of_keys := transforms.get("keys"):
        q = of_keys.to_queries(q)
        if of_keys.rotating:
            rows = rows.replace(key_centre=of_keys.rotating, entries=_entries(context))
    mixed = _attend(q, cached["keys"], cached["values"], rows, context)
    if "values" in transforms:
        mixed = transforms["values"].undo_mixed(mixed)
    mixed = mixed.reshape(len(x), -1)
    context.note(queries=q, mixed_values=mixed)
    return backends.matmul(mixed, layer["o"]), cached, saturated


def latent(
    x: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transforms: Transforms,
    selection: Selection | None,
    context: Context,
    shape: LatentAttention,
) -> tuple[Array, dict[str, Pages], Saturated, Selection | None]:
    """Absorbed MLA: queries move into the latent space, so keys and values are never expanded."""

    def per_head(heads: Array, name: str) -> Array:
        return backends.matmul(heads.swapaxes(0, 1), layer[name]).swapaxes(0, 1)

    rank = shape.kv_rank
    projected = project(x, layer, "q", "q_down", "kv_down", "index_k")
    if shape.q_rank:
        q_latent = context.norm_of(projected["q_down"], layer["q_down_norm"])
        context.note(query_latent=q_latent)
        projected |= project(q_latent, layer, "q_up", "index_q")
    q = (
        projected["q_up" if shape.q_rank else "q"]
        .value()
        .reshape(len(x), -1, shape.nope_dim + shape.rope_dim)
    )
    q = jnp.concatenate(
        [per_head(q[..., : shape.nope_dim], "k_up"), context.rotate(q[..., shape.nope_dim :])], -1
    )

    compressed = context.norm_of(projected["kv_down"].cut(0, rank), layer["kv_down_norm"])
    rotated = context.rotate(projected["kv_down"].cut(rank).value()[:, None])
    new = {"latents": jnp.concatenate([compressed[:, None], rotated], axis=-1)}
    if "key_centre" in layer:
        new["latents"] -= layer["key_centre"]
    if shape.indexer and "index_keys" in cached:
        new["index_keys"] = indexer.keys(projected["index_k"].value()[:, None], layer, context, shape.indexer)
    cached, saturated = _write(cached, new, transforms, context)

    if shape.indexer and "index_keys" in cached:
        index_q = indexer.queries(projected["index_q"].value(), context, shape.indexer)
        if "index_keys" in transforms:
            index_q = transforms["index_keys"].to_queries(index_q)
        selection = indexer.select(x, index_q, layer, cached["index_keys"], context, shape.indexer)
    if "latents" in transforms:
        q = transforms["latents"].to_queries(q)
    if selection is None:
        mixed = _attend(q, cached["latents"], rank, _rows(context), context)
    else:
        mixed = _attend_selected(q, cached["latents"], rank, selection, context)
    if "latents" in transforms:
        mixed = transforms["latents"].undo_mixed(mixed)
    if "key_centre" in layer:  # latents are the values too
        mixed += layer["key_centre"][:rank]
    values = per_head(mixed.reshape(len(x), -1, rank), "v_up").reshape(len(x), -1)
    context.note(mixed_values=values)
    return backends.matmul(values, layer["o"]), cached, saturated, selection


def _write(
    cached: dict[str, Pages], new: dict[str, Array], transforms: Transforms, context: Context
) -> tuple[dict[str, Pages], Saturated]:
    held = {name: one.apply(new[name], context.table.positions) for name, one in transforms.items()}
    return context.write(cached, new | held)


def _rows(context: Context) -> Rows:
    return context.shard.rows if context.shard else context.table.rows


def _entries(context: Context) -> Array:
    """For each page of `_rows`, its place in its sequence."""
    pages = context.table.rows.pages
    if not (shard := context.shard):
        return jnp.broadcast_to(jnp.arange(pages.shape[1], dtype=jnp.int32), pages.shape)
    is_elsewhere = (pages < shard.first_page) | (pages >= shard.end_page)
    entries = jnp.argsort(is_elsewhere, axis=1, stable=True)
    return entries.repeat(len(shard.rows.pages) // len(pages), axis=0)


def _attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, context: Context) -> Array:
    scale = context.setup.config.softmax_scale
    if context.shard:
        return over_shards(lambda gathered: backends.attend_share(gathered, keys, values, rows, scale), q)
    return backends.attend(context.by_row(q), keys, values, rows, scale)


def _attend_selected(q: Array, latents: Pages, rank: int, selection: Selection, context: Context) -> Array:
    q = jnp.where(selection.is_damaged[:, None, None], jnp.nan, q)
    others = latents, rank, selection.slots, selection.counts, context.setup.config.softmax_scale
    if context.shard:
        return over_shards(lambda gathered: backends.attend_selected_share(gathered, *others), q)
    return backends.attend_selected(q, *others)
