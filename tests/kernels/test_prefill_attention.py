import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

from pallas_kernels.attention_prefill import prefill_attention
from tests.kernels.attention_cases import BF16, FP8, assert_matches, indices, random_cache, random_queries
from tests.kernels.harness import everywhere

slow = pytest.mark.slow


@everywhere
@pytest.mark.parametrize(
    ("dtype", "shape", "kv_heads", "starts", "counts", "splits"),
    [
        pytest.param(BF16, (2, 64, 3, 64), 1, (0, 61), (40, 64), 1, id="bf16-a-token-straddles-two-blocks"),
        pytest.param(
            FP8, (2, 16, 4, 128), 2, (120, 7), (9, 0), 2, id="fp8-split-with-an-empty-row", marks=slow
        ),
        pytest.param(BF16, (1, 16, 8, 128), 1, (368,), (16,), 1, id="bf16-refills-its-buffers", marks=slow),
        pytest.param(FP8, (3, 16, 1, 64), 1, (62, 63, 64), (1, 2, 16), 1, id="fp8-page-edges", marks=slow),
    ],
)
def test_matches_float64(run, dtype, shape, kv_heads, starts, counts, splits):
    starts, counts = indices(*starts), indices(*counts)
    cache = random_cache(starts + counts, dtype, kv_heads=kv_heads, width=shape[-1])
    q, scale = random_queries(*shape), shape[-1] ** -0.5
    q[np.arange(shape[1]) >= counts[:, None]] = np.nan
    actual = run(prefill_attention, q, *cache.grouped, starts, counts, scale=scale, splits=splits)
    assert_matches(actual, cache.prefill(q, starts, counts, scale), dtype)


@slow
@everywhere
def test_a_nan_key_reaches_the_tokens_that_see_it(run):
    starts, counts = indices(60), indices(12)
    cache = random_cache(starts + counts, BF16, width=64)
    cache.keys[cache.table[0, 1], 0, 2, 0] = np.nan
    q = random_queries(1, 16, 2, 64, dtype=BF16)
    actual = run(prefill_attention, q, *cache.grouped, starts, counts, scale=0.125, splits=1)
    assert np.flatnonzero(np.isnan(actual).any(axis=(0, 2, 3))).tolist() == list(range(6, 12))
    assert_matches(actual, cache.prefill(q, starts, counts, 0.125), BF16)
