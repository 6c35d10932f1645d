"""Grouped-query and latent attention. Both write the step's KV first, then attend over the pages.

Each returns this device's part of the output, the updated cache, and the count of saturated values.
Pages hold vectors as their `KvTransform` leaves them, and attention makes up for that.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.backends.attention import attend, by_device, merge, merge_in_order, with_heads_joined
from mkd.base import naming
from mkd.config import GroupedAttention, LatentAttention
from mkd.formats import Pages, Rows
from mkd.formats.kv_transform import KvTransform
from mkd.model import indexer, policy, pooling
from mkd.model.context import Context, Saturated, Transforms
from mkd.model.indexer import Selection
from mkd.model.layer import Layer
from mkd.model.operations import Projections, project
from mkd.phase.sharding import ALL_AXES, KV_AXIS, REPEAT_AXIS


def grouped(
    x: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transforms: Transforms,
    context: Context,
    shape: GroupedAttention,
) -> tuple[Array, dict[str, Pages], Saturated]:
    projected = Projections(x, layer, context.setup)

    def biased(name: str) -> Array:
        return projected[name] + layer[f"{name}_bias"] if shape.qkv_bias else projected[name]

    def in_heads(flat: Array, name: str) -> Array:
        gain = layer.get(f"{name}_norm")
        if gain is not None and shape.norms_heads_together:
            flat = context.rms_norm_of_shards(flat, gain, ALL_AXES if name == "q" else (KV_AXIS,))
        heads = flat.reshape(len(x), -1, shape.head_dim)
        if gain is not None and not shape.norms_heads_together:
            heads = context.rms_norm(heads, gain)
        return heads.clip(-shape.qkv_limit, shape.qkv_limit) if shape.qkv_limit else heads

    q = biased("q")
    if shape.gates_output:
        q, gate = jnp.unstack(q.reshape(len(x), -1, 2, shape.head_dim), axis=2)
    q, keys = context.rotate(in_heads(q, "q")), context.rotate(in_heads(biased("k"), "k"))
    true_q = q
    centre: Any = 0.0
    balance: Any = 1.0
    if "key_centre" in layer:  # a query's scores all move alike, so its weights stay as they were
        centre, balance = (layer[name].reshape(keys.shape[1:]) for name in ("key_centre", "key_balance"))
        q, keys = q * balance.repeat(q.shape[1] // len(balance), axis=0), (keys - centre) / balance
    cached, saturated = context.write(
        cached, {"keys": keys, "values": in_heads(biased("v"), "v")}, transforms
    )
    rows = [copy.rows for copy in context.copies]
    if of_keys := transforms.get("keys"):
        q = of_keys.to_queries(q)
        if of_keys.rotating:
            rows = [
                one.rows.replace(key_centre=of_keys.rotating, entries=one.entries) for one in context.copies
            ]
    pages = [(cached[copy.key("keys")], cached[copy.key("values")]) for copy in context.copies]
    if cached["keys"].format.cache_policy:
        mixed = policy.attend(true_q, *pages[0], (centre, balance), None, context)
    else:
        mixed = _attend(q, pages, rows, context)
    if "values" in transforms:
        mixed = transforms["values"].undo_mixed(mixed)
    mixed = mixed.reshape(len(x), -1)
    if shape.gates_output:
        mixed *= jax.nn.sigmoid(gate.reshape(mixed.shape))
    context.note(queries=q, mixed_values=mixed)
    return project(mixed, layer, "o"), cached, saturated


def latent(
    x: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transforms: Transforms,
    selection: Selection | None,
    context: Context,
    shape: LatentAttention,
) -> tuple[Array, dict[str, Pages], Saturated, Selection | None]:
    """MLA: a token's keys and values are the up-projections of its one cached latent."""
    rank, own_indexer = shape.kv_rank, context.layer_config.indexer
    projected = Projections(x, layer, context.setup)
    if shape.q_rank:
        q_latent = projected.normed("q_down")
        context.note(query_latent=q_latent)
        from_q_latent = Projections(q_latent, layer, context.setup)
        q = from_q_latent["q_up"]
    else:
        q = projected["q"]
    q = q.reshape(len(x), -1, shape.nope_dim + shape.rope_dim)
    q_plain, q_rotated = q[..., : shape.nope_dim], context.rotate(q[..., shape.nope_dim :])

    compressed = projected.normed("kv_down")
    rotated = context.rotate(projected["kv_down"][:, None, rank:])
    new = {"latents": jnp.concatenate([compressed[:, None], rotated], axis=-1)}
    if "key_centre" in layer:
        new["latents"] -= layer["key_centre"]
    if own_indexer:
        new["index_keys"] = indexer.keys(projected["index_k"][:, None], layer, context, own_indexer)
        if own_indexer.pool > 1:
            parts = jnp.concatenate([new["index_keys"], projected["index_pool"][:, None]], axis=1)
            new["index_keys"], cached = pooling.to_cache(
                parts, layer, cached, transforms, context, own_indexer
            )
    cached, saturated = context.write(cached, new, transforms)

    if own_indexer:
        index_q = indexer.queries(from_q_latent["index_q"], context, own_indexer)
        if of_keys := transforms.get("index_keys"):
            index_q = index_q * of_keys.factors[0]  # any second head holds no keys
        selection = indexer.select(x, index_q, layer, cached["index_keys"], context, own_indexer)

    latents, transform = cached["latents"], transforms.get("latents")
    chunk = context.by_row(x).shape[1]
    if context.setup.expands(chunk, shape, latents, (layer["k_up"], layer["v_up"])):
        values = _attend_expanded(q_plain, q_rotated, layer, latents, transform, context)
    else:
        values = _attend_absorbed(q_plain, q_rotated, layer, cached, transform, selection, context)
    values = values.reshape(len(x), -1)
    if shape.gates_output:
        values *= jax.nn.sigmoid(projected["output_gate"])
    context.note(mixed_values=values)
    return project(values, layer, "o"), cached, saturated, selection


def _attend_absorbed(
    q_plain: Array,
    q_rotated: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transform: KvTransform | None,
    selection: Selection | None,
    context: Context,
) -> Array:
    """Queries move into the latent space, so keys and values are never expanded."""
    q_latent = _per_head(q_plain, layer, "k_up")
    q = jnp.concatenate([q_latent, q_rotated], -1)
    if transform:
        q = transform.to_queries(q)
    rows = [copy.rows for copy in context.copies]
    if selection:
        q = jnp.where(selection.is_damaged[:, None, None], jnp.nan, q)
        rows = [
            one.replace(selected=tokens, has_selected_all=selection.has_all, spans=None)
            for one, tokens in zip(rows, selection.tokens, strict=True)
        ]
    pages = [(cached[copy.key("latents")], q_latent.shape[-1]) for copy in context.copies]
    if cached["latents"].format.cache_policy:
        mixed = policy.attend(q, *pages[0], (layer.get("key_centre", 0.0), 1.0), rows[0].selected, context)
        return _per_head(mixed, layer, "v_up")
    mixed = _attend(q, pages, rows, context)
    return _values_of(mixed, layer, transform)


@naming.operation("attention")
def _attend_expanded(
    q_plain: Array,
    q_rotated: Array,
    layer: Layer,
    latents: Pages,
    transform: KvTransform | None,
    context: Context,
) -> Array:
    """The same result from keys and values, which takes less arithmetic where many queries share them."""
    q = context.by_row(jnp.concatenate([q_plain, q_rotated], -1))
    k_up, v_up, scale = layer["k_up"], layer["v_up"], context.setup.config.softmax_scale
    factors = transform.factors if transform else None
    values = latents.backend.attend_expanded(q, latents, factors, k_up, v_up, context.table.rows, scale)
    if transform or "key_centre" in layer:  # what every held latent lacks, every mean of them lacks too
        values += _values_of(jnp.zeros((1, *k_up.shape[:2]), jnp.float32), layer, transform)
    return values


def _values_of(mixed: Array, layer: Layer, transform: KvTransform | None) -> Array:
    """Each head's values, from its mean of the latents as they are held, [..., heads, rank]."""
    heads, rank = mixed.shape[-2:]
    if transform:
        mixed = transform.undo_mixed(mixed)
    if "key_centre" in layer:  # latents are the values too
        mixed += layer["key_centre"][:rank]
    return _per_head(mixed.reshape(-1, heads, rank), layer, "v_up")


def _per_head(heads: Array, layer: Layer, name: str) -> Array:
    return project(heads.swapaxes(0, 1), layer, name).swapaxes(0, 1)


def _attend(
    q: Array, pages: Sequence[tuple[Pages, Pages | int]], rows: Sequence[Rows], context: Context
) -> Array:
    """Of [tokens, heads, width], over the keys and values of each copy.

    In a split cache, the devices that would repeat a KV head each hold a shard of its tokens instead. They
    gather each other's queries, attend over their own shards with all of them, and send each result back to
    the device of its head.
    """
    scale, devices = context.setup.config.softmax_scale, context.setup.token_ways
    if not (context.shard or context.wide):
        return attend(context.by_row(q), *pages[0], rows[0], scale)
    q = with_heads_joined(lax.all_gather(q, REPEAT_AXIS)) if context.shard else context.by_row(q)
    parts: list[Any] = [
        attend(q, keys, values, its_rows.replace(logsumexp=True, devices=devices), scale)
        for (keys, values), its_rows in zip(pages, rows, strict=True)
    ]
    mixed, logsumexp = merge_in_order(parts, context.exp) if context.wide else parts[0]
    if not context.shard:
        return mixed
    sent = jnp.concatenate([by_device(mixed, devices), by_device(logsumexp, devices)[..., None]], axis=-1)
    received = lax.all_to_all(sent, REPEAT_AXIS, split_axis=0, concat_axis=0)
    return merge(received[..., :-1], received[..., -1])
