"""The logsumexps by which the shards of a split cache are merged, against float64."""

import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

from pallas_kernels import latent_share_attention, paged_attention, selected_attention
from tests.kernels.attention_cases import (
    BF16,
    FP8,
    TOLERANCE,
    assert_matches,
    indices,
    random_cache,
    random_queries,
)
from tests.kernels.harness import everywhere

slow = pytest.mark.slow


def assert_shard_matches(results, cache, q, lengths, scale, dtype):
    mixed, logsumexps = map(np.asarray, results)
    assert_matches(mixed, cache.decode(q, lengths, scale), dtype)
    for row, length in enumerate(lengths):
        if length:
            # A logsumexp's error is its weights' relative error, which comes of rounding the queries.
            wanted = cache.logsumexps(q[row], cache.slots(row, length), scale)
            np.testing.assert_allclose(logsumexps[row], wanted, rtol=0, atol=TOLERANCE[dtype])
        else:
            assert np.isfinite(logsumexps[row]).all() and (logsumexps[row] < -1e29).all()


@everywhere
@pytest.mark.parametrize(
    ("dtype", "gpus", "heads", "width", "value_width", "lengths", "splits"),
    [
        pytest.param(FP8, 2, 3, 128, 64, (0, 130), 2, id="fp8-padded-heads", marks=slow),
        pytest.param(FP8, 8, 8, 576, 512, (70,), None, id="fp8-kimi", marks=slow),
        pytest.param(BF16, 5, 16, 128, 64, (65,), 3, id="bf16-two-tiles-of-heads", marks=slow),
    ],
)
def test_latent(run, dtype, gpus, heads, width, value_width, lengths, splits):
    cache = random_cache(lengths, dtype, width=width, value_width=value_width)
    q, scale = random_queries(len(lengths), gpus * heads, width), width**-0.5
    by_gpu = q.reshape(len(lengths), gpus, heads, width).swapaxes(0, 1)
    options = {"scale": scale, "value_width": value_width, "splits": splits}
    results = run(latent_share_attention, by_gpu, *cache.latent, indices(*lengths), **options)
    by_row = [np.concatenate(np.asarray(result), axis=1) for result in results]
    assert_shard_matches(by_row, cache, q, lengths, scale, dtype)


@slow
@everywhere
def test_grouped(run):
    lengths, q = indices(0, 130), random_queries(2, 12, 64)
    cache = random_cache(lengths, FP8, width=64)
    results = run(paged_attention, q, *cache.grouped, lengths, scale=0.125, splits=2, with_log_totals=True)
    assert_shard_matches(results, cache, q, lengths, 0.125, FP8)


@slow
@everywhere
def test_selected(run):
    counts, q = indices(8, 0), random_queries(2, 9, 128)
    cache = random_cache(counts, FP8, width=128, value_width=64)
    slots = np.stack([cache.slots(0, 8)] * 2).astype(np.int32)
    options = {"scale": 0.1, "value_width": 64, "with_log_totals": True}
    results = run(selected_attention, q, cache.keys, slots, counts, **options)
    assert_shard_matches(results, cache, q, counts, 0.1, FP8)
