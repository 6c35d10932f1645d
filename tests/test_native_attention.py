"""Native attention over spans of pages and over integer codes, against NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from mkd.backends import native
from mkd.formats import Rows
from mkd.formats.kv_transform import RotatingCentre
from tests.test_ops import TOLERANCE, assert_close, expired, normal, paged

SCALE = 0.1


def visible(rows, queries, tokens, page_size):
    """Bool [rows, queries, tokens]."""
    token, offset = np.arange(tokens), np.arange(queries)[:, None]
    position = rows.starts[:, None, None] + offset
    seen = (token <= position) & (offset < rows.counts[:, None, None])
    if rows.windows is not None:
        seen &= token > position - rows.windows[:, None, None]
    if rows.spans is not None:
        seen &= (rows.spans[..., :1] <= token // page_size) & (token // page_size < rows.spans[..., 1:])
    return seen


def with_nan_in(page_ids, pages):
    arrays = {name: np.array(array, order="C") for name, array in pages.arrays.items()}
    for array in arrays.values():
        array.view(np.uint8)[page_ids] = 0xFF
    return pages.replace(arrays=jax.tree.map(jnp.asarray, arrays))


def check(q, keys, values, k, v, rows):
    """Against float64 over the stored `k` and `v`, and then each query by itself, bit for bit.

    Latents have no `values`.
    """
    attend = jax.jit(lambda q, rows: native.attend(q, keys, values or v.shape[-1], rows, SCALE))
    mixed, logsumexps = map(np.asarray, attend(q, rows))
    seen = visible(rows, q.shape[1], k.shape[1], keys.page_size)
    wanted = np.zeros(mixed.shape)
    for row, query, head in np.ndindex(q.shape[:3]):
        where = row, seen[row, query], head * k.shape[2] // q.shape[2]
        scores = k[where] @ q[row, query, head] * SCALE
        if scores.size:
            wanted[row, query, head] = scipy.special.softmax(scores) @ v[where]
            assert abs(logsumexps[row, query, head] - scipy.special.logsumexp(scores)) < 1e-5
        else:
            assert -np.inf < logsumexps[row, query, head] < -1e29 and not mixed[row, query, head].any()
    assert_close(mixed, wanted, TOLERANCE["native"])
    for query in range(q.shape[1]):
        spans = None if rows.spans is None else rows.spans[:, query, None]
        own = rows.replace(starts=rows.starts + query, counts=(rows.counts - query).clip(0, 1), spans=spans)
        for alone, together in zip(attend(q[:, query, None], own), (mixed, logsumexps), strict=True):
            np.testing.assert_array_equal(alone[:, 0], together[:, query])


@pytest.mark.parametrize(("format", "window"), [("bf16", None), ("int4", 21)])
def test_a_query_sees_its_span_of_pages_and_no_nan_outside_every_span(format, window):
    queries, page_size, shape = 40, 8, (5, 96, 2, 32)
    starts, counts = np.int32([(0, 40), (50, 40), (43, 37), (70, 1), (0, 0)]).T
    entry = (starts[:, None] + np.arange(queries)) // page_size
    # All but the last two pages, those two, every third page, an inverted span, and no query.
    firsts = 0 * entry[0], entry[1] - 1, entry[2] // 3 * 3, entry[3], entry[4]
    ends = entry[0] - 1, entry[1] + 9, entry[2] // 3 * 3 + 1, entry[3] - 2, entry[4] + 1
    table = np.random.default_rng(0).permutation(60).reshape(5, 12).astype(np.int32)
    windows = None if window is None else np.full(5, window, np.int32)
    spans = np.stack([firsts, ends], -1).astype(np.int32)
    rows = Rows(table, starts, counts, windows=windows, spans=spans, logsumexp=True)
    keys, k = paged("native", "keys", format, normal(0, *shape), table, starts + counts, page_size)
    values, v = paged("native", "values", format, normal(1, *shape), table, starts + counts, page_size)
    is_seen = visible(rows, queries, 96, page_size).reshape(5, queries, 12, page_size).any((1, 3))
    keys, values = (with_nan_in(table[~is_seen], pages) for pages in (keys, values))
    check(normal(2, 5, queries, 4, 32), keys, values, k, v, rows)


def test_spans_of_another_shape_are_refused():
    table, one = np.int32([[0]]), np.int32([1])
    pool, _ = paged("native", "latents", "f32", normal(0, 1, 8, 1, 8), table, one, 8)
    with pytest.raises(ValueError, match="attend cannot take shapes"):
        native.attend(
            normal(1, 1, 2, 1, 8), pool, 8, Rows(table, one, one, spans=np.int32([[[0, 1]]])), SCALE
        )


@pytest.mark.parametrize(
    ("format", "group", "page_size", "width", "latent_value_width"),
    [
        ("int4", 2, 64, 64, None),
        ("int4", 3, 7, 138, None),
        pytest.param("int8", 1, 48, 160, None, marks=pytest.mark.slow),
        pytest.param("int4", 1, 16, 576, 512, marks=pytest.mark.slow),
        pytest.param("int8", 4, 5, 576, 512, marks=pytest.mark.slow),
        pytest.param("int4", 4, 32, 256, None, marks=pytest.mark.slow),
    ],
)
def test_integer_codes_give_the_same_bits_to_few_queries_and_to_many(
    format, group, page_size, width, latent_value_width
):
    """A query by itself reads the codes, and a chunk reads a float32 copy of them."""
    lengths, windows = np.int32([(3 * page_size - 1, 999), (2 * page_size + 3, page_size), (2, 999)]).T
    counts, table = np.minimum(lengths, 7), np.int32([[4, 0, 8], [2, 7, 3], [6, 1, 5]])
    rows = Rows(table, lengths - counts, counts, windows=windows, logsumexp=True)

    def cached(name, seed):
        # Each token has a size of its own, so that another's scale would show.
        vectors = normal(seed, 3, 3 * page_size, 2, width) * normal(seed + 1, 3, 3 * page_size, 2, 1)
        pages, stored = paged("native", name, format, vectors, table, lengths, page_size)
        return expired(pages, table, rows.starts + 1 - windows), stored

    keys, k = cached("latents" if latent_value_width else "keys", 0)
    values, v = (None, k[..., :latent_value_width]) if latent_value_width else cached("values", 2)
    check(normal(4, 3, 7, 2 * group, width) * (64 / width) ** 0.5, keys, values, k, v, rows)


def test_integer_keys_get_their_centre_back():
    table, length, shape = np.int32([[1, 0]]), np.int32([29]), (1, 32, 2, 16)
    keys, k = paged("native", "keys", "int4", normal(0, *shape), table, length, 16)
    values, v = paged("native", "values", "int4", normal(1, *shape), table, length, 16)
    phases, rates = np.random.default_rng(2).integers(2**32, size=(2, 2, 16), dtype=np.uint32)
    centre = RotatingCentre(normal(3, 2, 16), phases, rates)
    k += centre.amplitudes * np.cos((phases + np.arange(32)[:, None, None] * rates) * (2 * np.pi / 2**32))
    rows = Rows(table, length - 5, np.int32([5]), centre, np.int32([[0, 1]]), logsumexp=True)
    check(normal(4, 1, 5, 4, 16), keys, values, k, v, rows)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_nan_in_an_integer_value_that_is_seen_reaches_the_output(format):
    table, length, vectors = np.int32([[0]]), np.int32([9]), normal(0, 1, 16, 2, 16)
    keys, _ = paged("native", "keys", format, vectors, table, length, 16)
    vectors[0, 3, 1, 5] = np.nan
    values, _ = paged("native", "values", format, vectors, table, length, 16)
    mixed = native.attend(normal(1, 1, 1, 2, 16), keys, values, Rows(table, length - 1, np.int32([1])), SCALE)
    assert np.isfinite(mixed[0, 0, 0]).all() and np.isnan(mixed[0, 0, 1]).all()
