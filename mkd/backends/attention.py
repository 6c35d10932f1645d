"""Attention with options, on a backend that may not know them all.

An option that a backend does not declare is never passed to it. It is composed from plain attention where
that is possible, and otherwise the backend counts as declining.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.backends.backend import Backend, Declined
from mkd.errors import OptionError
from mkd.formats import Pages, Rows, Selected, kv_format
from mkd.formats.pages import slot_positions

_COMPOSED = frozenset({"key_centre", "selected", "spans"})
_QUERY_TILE = 16  # bounds the gathered copy, which is `top_k` latents for each query
ROW_TILE = 256  # bounds the copies of the table, where each query has a row of its own


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Any:
    """As `mkd.backends.xla.attend`, on the backend of the pages."""
    backend: Backend = keys.backend
    lacking = rows.options - backend.attention_options
    if declined := sorted(lacking - _COMPOSED):
        raise Declined(f"its attention_options do not include {' or '.join(declined)}")
    if backend.attend is not backend.root.attend:  # it might change the selection, and pass the rows on
        rows = rows.replace(has_selected_all=None)
    if "key_centre" in lacking:
        assert isinstance(values, Pages)
        keys, values, rows = _with_key_centre_added(keys, values, rows)
    if "selected" in lacking:
        result = attend_gathered(backend.attend, q, keys, values, rows, scale)
    elif "spans" in lacking:
        result = attend_by_token(
            functools.partial(_attend_in_span, backend.attend), q, keys, values, rows, scale
        )
    else:
        result = backend.attend(q, keys, values, rows, scale)
    if rows.logsumexp and not isinstance(result, tuple):
        raise OptionError(f"the {backend} backend's attend must return (output, logsumexp) if rows.logsumexp")
    return result


def attend_gathered(
    attend: Callable[..., Any], q: Array, latents: Pages, value_width: Pages | int, rows: Rows, scale: float
) -> Any:
    """Copy each query's selected tokens into one page of its own, still encoded, and attend over that."""
    assert rows.selected is not None and isinstance(value_width, int)
    tile = min(_QUERY_TILE, len(rows.selected.counts))
    by_slot = {
        name: array.reshape(-1, array.shape[-1]) for name, array in latents.orient(latents.arrays).items()
    }

    def attend_tile(queries: Array, selected: Selected) -> Any:
        slots, used = selected
        gathered = latents.replace(
            arrays=latents.orient({name: array[slots][:, None] for name, array in by_slot.items()})
        )
        pages = jnp.arange(tile)[:, None]
        own_rows = Rows(pages, jnp.maximum(used - 1, 0), jnp.minimum(used, 1), logsumexp=rows.logsumexp)
        return attend(queries, gathered, value_width, own_rows, scale)

    return _in_tiles(attend_tile, q, rows.selected, tile)


def attend_by_token(
    attend: Callable[..., Any], q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float
) -> Any:
    """Give each query a row of its own, for an `attend` that takes one query in a row."""
    row_count, chunk = q.shape[:2]
    if chunk == 1:
        return attend(q, keys, values, rows, scale)

    def attend_tile(queries: Array, where: tuple[Array, Array, Array, Selected | None, Array | None]) -> Any:
        row, starts, counts, selected, spans = where
        pages, entries, windows = jax.tree.map(lambda x: x[row], (rows.pages, rows.entries, rows.windows))
        own_rows = rows.replace(
            pages=pages, starts=starts, counts=counts, entries=entries, windows=windows, selected=selected
        )
        return attend(queries, keys, values, own_rows.replace(spans=spans), scale)

    rows = rows.replace(has_selected_all=None)
    row, offset = jnp.divmod(jnp.arange(row_count * chunk, dtype=jnp.int32), chunk)
    is_used = offset < rows.counts[row]
    starts = jnp.where(is_used, rows.starts[row] + offset, 0)
    spans = None if rows.spans is None else rows.spans.reshape(-1, 1, 2)
    where = row, starts, is_used.astype(jnp.int32), rows.selected, spans
    return _in_tiles(attend_tile, q, where, min(ROW_TILE, len(row)))


def _attend_in_span(
    attend: Callable[..., Any], q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float
) -> Any:
    """For one query in a row. Its span becomes a sequence of its own, at whose end it stands."""
    assert rows.spans is not None
    rows = without_first_pages(rows, rows.spans[:, 0, 0], keys.page_size)
    assert rows.spans is not None
    last = jnp.minimum(rows.starts, rows.spans[:, 0, 1] * keys.page_size - 1)
    sees_any, windows = (rows.counts > 0) & (last >= 0), rows.windows
    if windows is not None:
        windows -= rows.starts - last
        sees_any &= windows > 0
        windows = jnp.maximum(windows, 1)
    starts, counts = jnp.where(sees_any, last, 0), sees_any.astype(jnp.int32)
    return attend(
        q, keys, values, rows.replace(starts=starts, counts=counts, windows=windows, spans=None), scale
    )


def without_first_pages(rows: Rows, skipped: Array, page_size: int) -> Rows:
    """The same rows, less so many pages of each that no query sees, so that work follows what is seen."""
    kept = skipped[:, None] + jnp.arange(rows.pages.shape[1])
    pages, entries = jax.tree.map(
        lambda by_entry: jnp.take_along_axis(by_entry, kept, axis=1, mode="clip"), (rows.pages, rows.entries)
    )
    spans = None if rows.spans is None else jnp.maximum(rows.spans - skipped[:, None, None], 0)
    return rows.replace(pages=pages, entries=entries, starts=rows.starts - skipped * page_size, spans=spans)


@functools.cache
def with_a_row_for_each_token(backend: Backend) -> Backend:
    """Always the same instance, since each is a compilation key."""
    return dataclasses.replace(backend, attend=functools.partial(attend_by_token, backend.attend))


def _in_tiles(attend_tile: Callable[[Array, Any], Any], q: Array, by_query: Any, tile: int) -> Any:
    """`attend_tile` is given `tile` queries, one to a row, and their part of each array in `by_query`."""
    count = q.shape[0] * q.shape[1]

    def tiled(x: Array) -> Array:
        return jnp.pad(x, [(0, -count % tile)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, tile, *x.shape[1:])

    def by_row(tiles: Array) -> Array:
        each = tiles.shape[3:]
        return tiles.reshape(-1, *each)[:count].reshape(*q.shape[:2], *each)

    tiles = jax.tree.map(tiled, (q.reshape(count, 1, *q.shape[2:]), by_query))
    return jax.tree.map(by_row, lax.map(lambda one: attend_tile(*one), tiles))


def _with_key_centre_added(keys: Pages, values: Pages, rows: Rows) -> tuple[Pages, Pages, Rows]:
    """A wide copy of every row's pages, with whole keys."""
    assert rows.key_centre is not None and rows.entries is not None
    backend: Backend = keys.backend
    wide = kv_format(backend.traits.wide_format)
    page_ids = rows.pages.ravel()

    def copy(name: str, vectors: Array) -> Pages:
        dtype, transposed = backend.page_layout(name, wide)
        pages = Pages({"codes": jnp.empty(0, dtype)}, wide, transposed=transposed, backend=backend)
        return pages.replace(arrays=pages.orient(pages.encode(vectors)))

    centres = rows.key_centre.at(slot_positions(rows.entries.ravel(), keys.page_size)).swapaxes(1, 2)
    table = jnp.arange(page_ids.size, dtype=jnp.int32).reshape(rows.pages.shape)
    return (
        copy("keys", keys.read(page_ids) + centres),
        copy("values", values.read(page_ids)),
        rows.replace(pages=table, key_centre=None, entries=None),
    )


def by_device(x: Array, devices: int) -> Array:
    """[rows, 1, every device's heads, ...] as [devices, rows, heads, ...]."""
    return x.reshape(len(x), devices, -1, *x.shape[3:]).swapaxes(0, 1)


def with_heads_joined(x: Array) -> Array:
    """The reverse of `by_device`. XLA cancels one against the other."""
    return x.swapaxes(0, 1).reshape(x.shape[1], 1, -1, *x.shape[3:])


def merge_in_order(
    parts: Sequence[tuple[Array, Array]], exp: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """As `merge` for a few outputs, each with its logsumexp. Its rounding does not depend on their shape."""
    logsumexps = jnp.stack([logsumexp for _, logsumexp in parts])
    peak = lax.stop_gradient(logsumexps.max(0))
    weights = exp(logsumexps - peak)
    # Rounded, or XLA would fuse these products with their sum for some shapes and not for others.
    weighted = [
        lax.reduce_precision(output * weight[..., None], exponent_bits=8, mantissa_bits=22)
        for (output, _), weight in zip(parts, weights, strict=True)
    ]
    mass = functools.reduce(operator.add, weights)
    return functools.reduce(operator.add, weighted) / mass[..., None], peak + jnp.log(mass)


def merge(outputs: Array, logsumexps: Array) -> Array:
    """Attention over all the tokens, from its results over parts of them, which lie along the first axis."""

    def both(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        peak = jnp.maximum(first[1], second[1])
        weight, other = jnp.exp(first[1] - peak), jnp.exp(second[1] - peak)
        return (first[0] * weight + second[0] * other) / (weight + other), peak + jnp.log(weight + other)

    parts = outputs, jnp.broadcast_to(logsumexps[..., None], outputs.shape)
    # As one reduction this is one launch. A softmax over the parts would be two or three.
    return lax.reduce(parts, (jnp.float32(0), jnp.finfo(jnp.float32).min), both, (0,))[0]
