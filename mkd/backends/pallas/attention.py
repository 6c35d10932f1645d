"""Attention, writes to the cache, and the selection of tokens, on the Pallas kernels."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends import xla
from mkd.backends.attention import ROW_TILE, attend_by_token, by_device, with_heads_joined
from mkd.backends.backend import Declined
from mkd.backends.pallas.declining import launch
from mkd.backends.pallas.expanded import attend_widened
from mkd.config import DECODE_CHUNK
from mkd.errors import warn_once
from mkd.formats import KvFormat, Pages, Rows
from mkd.formats.kv import BF16_KV, FP8_KV, INT4_KV, INT8_KV
from pallas_kernels.attention_operands import WIDEST_FP8_PREFILL
from pallas_kernels.attention_splits import MOST_COLUMNS
from pallas_kernels.cache_write import write_tokens
from pallas_kernels.indexer import select_tokens
from pallas_kernels.integer_pages import Pool

_FLOATS, _INTEGERS = (BF16_KV, FP8_KV), (INT8_KV, INT4_KV)


def page_layout(name: str, format: KvFormat) -> tuple[Any, bool]:
    # Each page is the left operand of a wgmma, which sums over its last axis. Integers are transposed there.
    is_transposed = name == "values" and format not in _INTEGERS
    return jnp.float8_e4m3fn if format == FP8_KV else format.arrays["codes"].dtype, is_transposed


def write(pages: Pages, page_ids: Array, slots: Array, x: Array, *, interpret: bool) -> tuple[Pages, Array]:
    """Only integers have a kernel, since XLA folds a float's cast into its scatter. They never saturate.

    The interpreter would take too long over a block for each token.
    """
    if pages.format.stored_as in _INTEGERS and not pages.transposed and not interpret:
        with contextlib.suppress(kernels.Unsupported):
            written = write_tokens(pool_of(pages), page_ids, slots, x)
            return pages.replace(arrays=written._asdict()), jnp.int32(0)
    return xla.write(pages, page_ids, slots, x)


def select(
    q: Array, head_weights: Array, keys: Pages, table: Array, visible: Array, top_k: int, *, interpret: bool
) -> tuple[Array, Array]:
    # The keys' scale is positive, so it does not change which tokens score best.
    try:
        return select_tokens(q, head_weights, pool_of(keys), table, visible, top_k=top_k, interpret=interpret)
    except kernels.Unsupported as error:
        warn_once(f"selecting tokens in plain JAX, which is much slower, because {error}")
        return xla.select(q, head_weights, keys, table, visible, top_k)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float, *, interpret: bool) -> Any:
    has_chunks = q.shape[1] > 1 and not rows.selected
    if has_chunks and rows.key_centre is not None:
        return _centred_chunks(q, keys, values, rows, scale, interpret)
    if has_chunks and rows.logsumexp:
        raise Declined("it gives no logsumexp for a chunk of several tokens")
    if has_chunks and isinstance(values, Pages) and not _suit_prefill_kernel(keys, values):
        return _other_chunks(q, keys, values, rows, scale, interpret)
    options: dict[str, Any] = {"scale": scale * keys.scale, "interpret": interpret}
    if isinstance(values, int):
        result = _latent_attention(q, pool_of(keys), rows, value_width=values, **options)
        value_scale = keys.scale
    else:
        result = _grouped_attention(q, keys, values, rows, **options)
        value_scale = values.scale
    return (result[0] * value_scale, result[1]) if rows.logsumexp else result * value_scale


def _centred_chunks(
    q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float, interpret: bool
) -> Any:
    """Only the decode kernel adds a centre to the keys."""
    advice = "which is much slower; give prefill kv='bf16'"
    try:
        result = attend_by_token(functools.partial(attend, interpret=interpret), q, keys, values, rows, scale)
    except Declined:  # only the weights show that keys are centred, which is too late to decline
        warn_once(f"prefill attends to centred FP8 keys in plain JAX, {advice}")
        return xla.attend(q, keys, values, rows, scale)
    if q.shape[1] > ROW_TILE:
        warn_once(f"a long chunk attends to centred FP8 keys token by token, {advice}")
    return result


def _suit_prefill_kernel(keys: Pages, values: Pages) -> bool:
    key_pool, value_pool = pool_of(keys), pool_of(values)
    if isinstance(key_pool, kernels.IntegerPages) or key_pool.dtype != value_pool.dtype:
        return False
    return key_pool.dtype == jnp.bfloat16 or keys.width <= WIDEST_FP8_PREFILL


def _other_chunks(q: Array, keys: Pages, values: Pages, rows: Rows, scale: float, interpret: bool) -> Array:
    """Only the decode kernel reads integers, wide FP8 heads or two formats. Many queries are worth a copy."""
    _, chunk, heads, _ = q.shape
    if chunk > DECODE_CHUNK or heads > MOST_COLUMNS * keys.data.shape[1]:
        return attend_widened(q, keys, values, rows, scale, interpret=interpret)
    return attend_by_token(functools.partial(attend, interpret=interpret), q, keys, values, rows, scale)


def _grouped_attention(q: Array, keys: Pages, values: Pages, rows: Rows, **options: Any) -> Any:
    cached = pool_of(keys), pool_of(values)
    options["windows"] = rows.windows
    if q.shape[1] > 1:
        return launch(kernels.prefill_attention, q, *cached, rows.pages, rows.starts, rows.counts, **options)
    if (centre := rows.key_centre) is not None:
        angles = (lax.bitcast_convert_type(turns, jnp.int32) for turns in (centre.phases, centre.rates))
        options["centre"] = (rows.entries, centre.amplitudes / keys.scale, *angles)
    operands = *cached, rows.pages, _lengths(rows)
    return _by_query(kernels.paged_attention, q, *operands, with_log_totals=rows.logsumexp, **options)


def _latent_attention(q: Array, latents: Pool, rows: Rows, **options: Any) -> Any:
    if rows.windows is not None:
        raise Declined("its latent kernels take no window")
    if rows.selected and rows.has_selected_all is not None and q.shape[1] > 1 and not rows.logsumexp:
        return _partly_dense_attention(q, latents, rows, **options)
    if rows.selected:
        options["with_log_totals"] = rows.logsumexp
        return _by_query(kernels.selected_attention, q, latents, *rows.selected, **options)
    if q.shape[1] > 1:
        operands = latents, rows.pages, rows.starts, rows.counts
        return launch(kernels.latent_prefill_attention, q, *operands, **options)
    if not rows.logsumexp:
        return _by_query(kernels.latent_attention, q, latents, rows.pages, _lengths(rows), **options)
    # This kernel takes and gives heads as the collectives around it do, so that nothing is transposed.
    q = by_device(q, rows.devices)
    results = launch(kernels.latent_share_attention, q, latents, rows.pages, _lengths(rows), **options)
    return jax.tree.map(with_heads_joined, results)


def _partly_dense_attention(q: Array, latents: Pool, rows: Rows, **options: Any) -> Array:
    """Queries that selected all they can see share whole pages. Only the others gather their tokens."""
    assert rows.selected and rows.has_selected_all is not None
    is_dense = rows.has_selected_all
    dense_counts = jnp.where(is_dense, jnp.arange(1, q.shape[1] + 1, dtype=jnp.int32), 0).max(axis=1)
    dense = _latent_attention(q, latents, Rows(rows.pages, rows.starts, dense_counts), **options)
    sparse_counts = jnp.where(is_dense.ravel(), 0, rows.selected.counts)
    sparse = _by_query(kernels.selected_attention, q, latents, rows.selected.slots, sparse_counts, **options)
    return jnp.where(is_dense[..., None, None], dense, sparse)


def _by_query(kernel: Callable[..., Any], q: Array, *operands: Any, **options: Any) -> Any:
    """For a kernel that takes a plain list of queries."""
    results = launch(kernel, q.reshape(-1, *q.shape[2:]), *operands, **options)
    return jax.tree.map(lambda x: x.reshape(*q.shape[:2], *x.shape[1:]), results)


def _lengths(rows: Rows) -> Array:
    return jnp.where(rows.counts > 0, rows.starts + 1, 0)


def pool_of(pages: Pages) -> Pool:
    """As the kernels take them."""
    if pages.format.stored_as in _INTEGERS:
        return kernels.IntegerPages(pages.data, pages.arrays["scales"])
    if pages.format.stored_as not in _FLOATS:
        raise Declined(f"it has no {pages.format} kernels")
    return pages.data
