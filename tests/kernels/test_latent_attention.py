import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

from pallas_kernels import latent_attention, latent_prefill_attention, selected_attention
from tests.kernels.attention_cases import BF16, FP8, assert_matches, indices, random_cache, random_queries
from tests.kernels.harness import everywhere

slow, slowest = pytest.mark.slow, pytest.mark.slowest


@everywhere
@pytest.mark.parametrize(
    ("dtype", "heads", "width", "value_width", "lengths", "splits"),
    [
        pytest.param(FP8, 8, 576, 512, (0, 129), 1, id="fp8-a-stage-is-refilled"),
        pytest.param(FP8, 9, 128, 64, (300, 1), None, id="fp8-splits-by-length", marks=slow),
        pytest.param(FP8, 20, 576, 512, (0, 129), 1, id="fp8-many-heads", marks=slow),
        pytest.param(BF16, 4, 128, 64, (63, 64, 65), 2, id="bf16-page-edges", marks=slow),
        pytest.param(BF16, 64, 576, 512, (1, 200), 1, id="bf16-full-width", marks=slow),
        pytest.param(FP8, 72, 320, 256, (70,), 1, id="fp8-two-blocks-of-heads", marks=slow),
        pytest.param(FP8, 8, 512, 512, (70,), 1, id="fp8-no-rope", marks=slowest),
    ],
)
def test_decode_matches_float64(run, dtype, heads, width, value_width, lengths, splits):
    cache = random_cache(lengths, dtype, width=width, value_width=value_width)
    q, scale = random_queries(len(lengths), heads, width), width**-0.5
    options = {"scale": scale, "value_width": value_width, "splits": splits}
    actual = run(latent_attention, q, *cache.latent, indices(*lengths), **options)
    assert_matches(actual, cache.decode(q, lengths, scale), dtype)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "shape", "value_width", "starts", "counts", "splits"),
    [
        pytest.param(BF16, (2, 16, 5, 192), 128, (0, 55), (0, 16), 1, id="bf16-a-token-straddles-two-blocks"),
        pytest.param(BF16, (1, 16, 8, 576), 512, (120,), (15,), 2, id="bf16-full-width", marks=slow),
        pytest.param(BF16, (1, 8, 8, 512), 512, (60,), (7,), 1, id="bf16-no-rope", marks=slowest),
    ],
)
def test_prefill_matches_float64(run, dtype, shape, value_width, starts, counts, splits):
    starts, counts = indices(*starts), indices(*counts)
    cache = random_cache(starts + counts, dtype, width=shape[-1], value_width=value_width)
    q, scale = random_queries(*shape, dtype=BF16), shape[-1] ** -0.5
    options = {"scale": scale, "value_width": value_width, "splits": splits}
    actual = run(latent_prefill_attention, q, *cache.latent, starts, counts, **options)
    assert_matches(actual, cache.prefill(q, starts, counts, scale), dtype)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "width", "value_width", "selected", "counts"),
    [
        pytest.param(FP8, 192, 64, 8, (8, 0, 3), id="fp8-rows-of-192-bytes"),
        pytest.param(FP8, 128, 64, 8, (5,), id="fp8-rows-of-128-bytes", marks=slow),
        pytest.param(BF16, 128, 64, 128, (128, 65), id="bf16-two-pages", marks=slow),
        pytest.param(FP8, 512, 512, 67, (67, 64), id="fp8-no-rope-and-three-more-slots", marks=slowest),
    ],
)
def test_selected_matches_float64(run, dtype, width, value_width, selected, counts):
    cache = random_cache([256], dtype, width=width, value_width=value_width)
    rng = np.random.default_rng(2)
    slots = np.zeros((len(counts), selected), np.int32)
    for query, count in enumerate(counts):
        slots[query, :count] = rng.choice(cache.slots(0, 256), count, replace=False)
    slots[0, :2] = 64, 64 * len(cache.keys) - 1  # beside the page of NaN, and at the pool's very end
    q = random_queries(len(counts), 4, width)
    actual = run(
        selected_attention, q, cache.keys, slots, indices(*counts), scale=0.1, value_width=value_width
    )
    expected = np.array([cache.attend(q[n], slots[n, :count], 0.1) for n, count in enumerate(counts)])
    assert_matches(actual, expected, dtype)


@slow
@everywhere
def test_a_nan_in_a_live_slot_reaches_only_its_row(run):
    lengths = indices(70, 70)
    cache = random_cache(lengths, FP8, width=192, value_width=128)
    cache.keys[cache.table[0, 1], 0, 5, 150] = np.nan
    q = random_queries(2, 2, 192)
    actual = run(latent_attention, q, *cache.latent, lengths, scale=0.07, value_width=128, splits=2)
    assert np.isnan(actual[0]).all()
    assert_matches(actual, cache.decode(q, lengths, 0.07), FP8)
