"""Attention over INT8 and INT4 pages, against float64 on the values that the codes stand for."""

from tests.kernels.harness import after_zeros, everywhere, runs  # isort: skip

import jax
import numpy as np
import pytest

import mkd
from mkd.backends.pallas import expanded
from mkd.formats import Pages, Rows, kv_format
from pallas_kernels import (
    IntegerPages,
    latent_attention,
    latent_prefill_attention,
    latent_share_attention,
    paged_attention,
    selected_attention,
)
from pallas_kernels.indexer import select_tokens
from tests.kernels.attention_cases import (
    BF16,
    FP8,
    TOLERANCE,
    assert_matches,
    indices,
    random_cache,
    random_queries,
)

slow, slowest = pytest.mark.slow, pytest.mark.slowest
FLOATS = {"fp8": FP8, "bf16": BF16}
# Queries are rounded to 11 bits, before and after their rotation, and these scores are a few units large.
LOGSUMEXP_ERROR = 2e-3


def hadamard(width):
    matrix = np.ones((1, 1))
    while width % (2 * len(matrix)) == 0 and len(matrix) < 128:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return np.kron(np.eye(width // len(matrix)), matrix)


def stored(vectors, format, transposes=False):
    """Returns pages for a kernel, and puts what they stand for in `vectors`. NaN gets NaN scales."""
    if format in FLOATS:
        pages = vectors.astype(FLOATS[format])
        vectors[...] = pages.astype(float)
        return pages.swapaxes(2, 3).copy() if transposes else pages
    is_dead, width = np.isnan(vectors).any(-1), vectors.shape[-1]
    arrays = jax.jit(kv_format(format).encode)(np.float32(np.where(is_dead[..., None], 1, vectors)))
    codes, scales = np.array(arrays["codes"]), np.array(arrays["scales"])
    scales[is_dead] = 0x7FC0
    by_span, spans = scales.view(BF16).astype(float), np.arange(width) // 128
    if format == "int8":
        rotated = codes * by_span[..., spans]
    else:
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(vectors.shape)
        rotated = nibbles * by_span[..., 2 * spans] + by_span[..., 2 * spans + 1]
    vectors[...] = rotated @ hadamard(width)
    return IntegerPages(codes, scales)


def uneven_cache(lengths, **shape):
    """Tokens, and spans within them, differ in size, so that a scale in the wrong place shows."""
    cache, rng = random_cache(lengths, float, **shape), np.random.default_rng(3)
    spans = np.arange(shape["width"]) // 128
    for pool in (cache.keys,) if "value_width" in shape else (cache.keys, cache.values):
        pool *= rng.uniform(0.5, 1.5, (*pool.shape[:3], spans[-1] + 1))[..., spans]
    return cache


def assert_logsumexps_match(actual, cache, q, slots, scale, error=LOGSUMEXP_ERROR):
    for row, seen in enumerate(slots):
        if len(seen):
            keys = cache.keys[seen // 64, :, seen % 64].repeat(q.shape[1] // cache.keys.shape[1], axis=1)
            expected = np.logaddexp.reduce(scale * np.einsum("hd,shd->hs", q[row], keys), axis=1)
            np.testing.assert_allclose(actual[row], expected, atol=error, rtol=0)
        else:
            assert np.isfinite(actual[row]).all() and (actual[row] < -1e29).all()


@everywhere
@pytest.mark.parametrize(
    ("formats", "heads", "kv_heads", "head_dim", "lengths", "windows", "splits"),
    [
        pytest.param("int4 int4", 4, 2, 128, (0, 135), (9, 70), None, id="int4-in-a-window"),
        pytest.param("int8 int8", 3, 1, 64, (1, 65), None, 2, id="int8", marks=slow),
        pytest.param("int4 int4", 12, 1, 64, (330,), None, 1, id="int4-refills-its-buffers", marks=slowest),
        pytest.param("int8 int4", 16, 1, 128, (64, 200), None, None, id="int8-and-int4", marks=slowest),
        pytest.param("int4 int4", 8, 1, 256, (70,), None, 1, id="int4-heads-of-256", marks=slowest),
        pytest.param("int8 int8", 8, 1, 256, (70,), None, 1, id="int8-heads-of-256", marks=slowest),
        pytest.param("fp8 int8", 2, 1, 128, (70,), (40,), 1, id="fp8-and-int8", marks=slowest),
        pytest.param("int4 bf16", 2, 1, 64, (70,), None, 1, id="int4-and-bf16", marks=slowest),
        pytest.param("fp8 bf16", 2, 1, 64, (70,), None, 1, id="fp8-and-bf16", marks=slowest),
    ],
)
def test_grouped_decode_matches_float64(run, formats, heads, kv_heads, head_dim, lengths, windows, splits):
    cache, (of_keys, of_values) = uneven_cache(lengths, kv_heads=kv_heads, width=head_dim), formats.split()
    if windows:
        windows = indices(*windows)
        cache.expire(lengths - windows)
    pools = stored(cache.keys, of_keys), stored(cache.values, of_values, transposes=True)
    q, scale = random_queries(len(lengths), heads, head_dim), head_dim**-0.5
    options = {"scale": scale, "windows": windows, "splits": splits, "with_log_totals": True}
    mixed, logsumexps = run(paged_attention, q, *pools, cache.table, indices(*lengths), **options)
    assert_matches(mixed, cache.decode(q, lengths, scale, windows), BF16)
    slots = [cache.slots(row, length, windows) for row, length in enumerate(lengths)]
    assert_logsumexps_match(logsumexps, cache, q, slots, scale)


@runs(interpreted=[slowest], emulated=[slowest])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_any_magnitude_is_taken_and_a_live_nan_reaches_only_its_row(run, format):
    lengths = indices(5, 5, 5, 5, 5, 5)
    cache, q = uneven_cache(lengths, width=64), random_queries(6, 2, 64)
    cache.keys[cache.table[0, 0], 0, 3] = cache.values[cache.table[1, 0], 0, 4] = np.nan
    for row, magnitude in ((2, 1e9), (3, 1e-9)):
        cache.keys[cache.table[row, 0]] *= magnitude
        cache.values[cache.table[row, 0]] *= magnitude
        q[row] /= magnitude
    cache.values[cache.table[4, 0], 0, :5, 1:] = 0  # rotated, these are constant: an offset and no scale
    cache.values[cache.table[5, 0], 0, :5] = 0
    pools = stored(cache.keys, format), stored(cache.values, format)
    mixed = run(paged_attention, q, *pools, cache.table, lengths, scale=0.125)
    assert np.isnan(mixed).any(axis=(1, 2)).tolist() == [True, True] + [False] * 4
    assert_matches(mixed, cache.decode(q, lengths, 0.125), BF16)


@runs(interpreted=[slowest])
@pytest.mark.parametrize(
    ("format", "gpus", "heads", "width", "value_width", "lengths", "splits"),
    [
        pytest.param("int4", 2, 4, 576, 512, (0, 129), 1, id="int4-a-stage-is-refilled"),
        pytest.param("int8", 1, 2, 576, 512, (65,), 2, id="int8", marks=slowest),
        pytest.param("int4", 3, 8, 128, 64, (300, 1), None, id="int4-values-in-half-a-run", marks=slowest),
        pytest.param("int8", 1, 9, 384, 256, (64,), 1, id="int8-runs-of-128", marks=slowest),
        pytest.param("int4", 1, 2, 192, 64, (70,), 1, id="int4-values-in-half-a-span", marks=slowest),
    ],
)
def test_a_shard_of_latents_matches_float64(run, format, gpus, heads, width, value_width, lengths, splits):
    cache = uneven_cache(lengths, width=width, value_width=value_width)
    pages, q, scale = (
        stored(cache.keys, format),
        random_queries(gpus, len(lengths), heads, width),
        width**-0.5,
    )
    options = {"scale": scale, "value_width": value_width, "splits": splits}
    results = run(latent_share_attention, q, pages, cache.table, indices(*lengths), **options)
    q, mixed, logsumexps = (np.concatenate(list(by_gpu), axis=1) for by_gpu in (q, *results))
    assert_matches(mixed, cache.decode(q, lengths, scale), BF16)
    slots = [cache.slots(row, length) for row, length in enumerate(lengths)]
    # Hopper dequantises these to bfloat16, and goes on as it does with such pages.
    assert_logsumexps_match(logsumexps, cache, q, slots, scale, TOLERANCE[BF16])


@runs(interpreted=[slowest])
@pytest.mark.parametrize(("format", "heads"), [("int4", 9), pytest.param("int8", 8, marks=slowest)])
def test_latent_decode_matches_float64(run, format, heads, width=576, value_width=512):
    cache, q = uneven_cache([130], width=width, value_width=value_width), random_queries(1, heads, width)
    pages, options = stored(cache.keys, format), {"scale": width**-0.5, "value_width": value_width}
    mixed = run(latent_attention, q, pages, cache.table, indices(130), splits=1, **options)
    assert_matches(mixed, cache.decode(q, [130], width**-0.5), BF16)


@runs(interpreted=[slowest], emulated=[slowest])
def test_many_heads_and_chunks_of_latents_match_float64(run):
    starts, counts = indices(62, 0), indices(3, 1)
    cache = uneven_cache(starts + counts, width=192, value_width=128)
    pages, q = stored(cache.keys, "int4"), random_queries(2, 3, 20, 192)
    options = {"scale": 0.07, "value_width": 128}
    expected = cache.prefill(q, starts, counts, 0.07)
    mixed = run(latent_prefill_attention, q, pages, cache.table, starts, counts, **options)
    assert_matches(mixed, expected, BF16)
    assert_matches(
        run(latent_attention, q[:, 0], pages, cache.table, starts + 1, **options), expected[:, 0], BF16
    )


@runs(interpreted=[slowest], emulated=[slowest])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_selected_latents_match_float64(run, format):
    cache, counts = uneven_cache([256], width=192, value_width=128), indices(70, 0, 3)
    pages, q, rng = stored(cache.keys, format), random_queries(3, 4, 192), np.random.default_rng(2)
    slots = np.zeros((3, 70), np.int32)
    for query, count in enumerate(counts):
        slots[query, :count] = rng.choice(cache.slots(0, 256), count, replace=False)
    slots[0, :2] = 64, 64 * len(cache.keys) - 1  # beside the page of NaN, and at the pool's very end
    options = {"scale": 0.07, "value_width": 128, "with_log_totals": True}
    mixed, logsumexps = run(selected_attention, q, pages, slots, counts, **options)
    used = [slots[query, :count] for query, count in enumerate(counts)]
    assert_matches(mixed, np.array([cache.attend(*one, 0.07) for one in zip(q, used, strict=True)]), BF16)
    assert_logsumexps_match(logsumexps, cache, q, used, 0.07)


@runs(interpreted=None, emulated=[slowest])
def test_pages_past_2_to_the_32_bytes_are_read(run, much_memory):
    cache, q = uneven_cache([70], width=576, value_width=512), random_queries(1, 1, 2, 576)
    pages = stored(cache.keys, "int8")
    skipped = 2**32 // pages.codes[0].size + 1
    pages = IntegerPages(*(after_zeros(skipped, array) for array in pages))
    operands, expected = (pages, cache.table + skipped, indices(70)), cache.decode(q[0], [70], 0.04)
    assert_matches(run(latent_attention, q[0], *operands, scale=0.04), expected, BF16)
    assert_matches(run(latent_share_attention, q, *operands, scale=0.04)[0][0], expected, BF16)


@runs(interpreted=[slowest], emulated=[slowest])
@pytest.mark.parametrize(("format", "width"), [("int4", 128), ("int8", 64)])
def test_the_indexer_chooses_the_best_tokens(run, format, width):
    visible, top_k = np.int32([[330], [0], [9]]), 100
    cache = uneven_cache(visible[:, 0], width=width)
    keys, q, head_weights = (
        stored(cache.keys, format),
        random_queries(3, 1, 8, width),
        random_queries(3, 1, 8),
    )
    slots, is_damaged = run(select_tokens, q, head_weights, keys, cache.table, visible, top_k=top_k)
    assert not is_damaged.any() and not slots[1].any()
    assert slots[2, 0].tolist() == cache.slots(2, 9).tolist() + [0] * (top_k - 9)
    seen = cache.slots(0, 330)
    scores = np.maximum(cache.keys[seen // 64, 0, seen % 64] @ q[0, 0].T, 0) @ head_weights[0, 0]
    is_chosen = np.isin(seen, slots[0, 0])
    assert is_chosen.sum() == top_k
    assert scores[is_chosen].min() > scores[~is_chosen].max() - 2**-10 * scores.std()


@runs(interpreted=[slow], emulated=[slowest])
@pytest.mark.parametrize(
    ("formats", "chunk", "starts", "counts", "windows"),
    [
        pytest.param("int8 int4", 65, (200, 0), (65, 0), (60, 60), id="widened-in-a-window"),
        pytest.param("int4 int4", 65, (100, 3), (40, 65), None, id="widened", marks=slowest),
        pytest.param("int4 int8", 3, (62, 0), (3, 1), (20, 20), id="token-by-token", marks=slowest),
    ],
)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_the_backend_attends_from_chunks(run, formats, chunk, starts, counts, windows, monkeypatch):
    monkeypatch.setattr(expanded, "_BLOCK_PAGES", 2)
    starts, counts, windows = indices(*starts), indices(*counts), windows and indices(*windows)
    cache, q = uneven_cache(starts + counts, width=64), random_queries(2, chunk, 2, 64)
    if windows is not None:
        cache.expire(starts + 1 - windows)
    keys, values = (
        Pages(stored(vectors, format)._asdict(), kv_format(format))
        for vectors, format in zip((cache.keys, cache.values), formats.split(), strict=True)
    )
    with run.kernels():
        attend = jax.jit(lambda *operands: mkd.backends.get(run.backend).attend(*operands, 0.125))
        mixed = np.asarray(attend(q, keys, values, Rows(cache.table, starts, counts, windows=windows)))
    # A wide copy rounds its keys and values too, which is twice as many roundings.
    assert_matches(
        mixed, cache.prefill(q, starts, counts, 0.125, windows), BF16, roundings=4 if chunk > 64 else 2
    )
