import functools

from tests.kernels.harness import everywhere  # isort: skip

import jax
import numpy as np
import pytest

from pallas_kernels import indexer
from pallas_kernels.indexer import select_tokens
from tests.kernels.attention_cases import BF16, FP8, random_cache
from tests.kernels.compiling import compile_for


def case(dtype, visible, heads=8, width=64):
    """Small whole numbers, so that every score is exact, many tie, and both signs and zeros occur."""
    rng, visible = np.random.default_rng(0), np.array(visible, np.int32)
    cache = random_cache(visible.max(1), dtype, width=width)
    cache.keys[...] = np.round(cache.keys.astype(np.float32) / 2)
    q = rng.integers(-2, 3, (*visible.shape, heads, width)).astype(np.float32)
    return cache, q, rng.integers(-1, 2, q.shape[:3]).astype(np.float32), visible


def assert_selected(slots, cache, q, head_weights, visible, top_k):
    for (row, token), length in np.ndenumerate(visible):
        seen = cache.slots(row, length)
        keys = cache.keys[seen // 64, 0, seen % 64].astype(float)
        scores = np.maximum(keys @ q[row, token].T, 0) @ head_weights[row, token]
        best = seen[np.sort(np.argsort(-scores, kind="stable")[:top_k])]
        assert slots[row, token].tolist() == best.tolist() + [0] * (top_k - len(best))


@everywhere
@pytest.mark.parametrize(
    ("dtype", "visible", "top_k"),
    [
        pytest.param(FP8, [[150], [0], [9]], 100, id="fp8-decode"),
        pytest.param(BF16, [[63, 64, 65]], 64, id="bf16-prefill", marks=pytest.mark.slow),
        pytest.param(FP8, [[4200]], 2048, id="fp8-three-tiles", marks=pytest.mark.slowest),
    ],
)
def test_matches_float64_and_gives_ties_to_the_earlier_token(run, dtype, visible, top_k, heads=8, width=64):
    cache, q, head_weights, visible = case(dtype, visible, heads, width)
    slots, is_damaged = run(select_tokens, q, head_weights, *cache.latent, visible, top_k=top_k)
    assert_selected(slots, cache, q, head_weights, visible, top_k)
    assert not is_damaged.any()


@pytest.mark.slow
@everywhere
def test_queries_in_batches_and_a_nan_that_only_later_ones_see(run, monkeypatch):
    monkeypatch.setattr(indexer, "_MOST_SCORES", 2 * 128)
    cache, q, head_weights, visible = case(FP8, [[20, 21, 22]])
    cache.keys[cache.table[0, 0], 0, 21, 3] = np.nan
    slots, is_damaged = run(select_tokens, q, head_weights, *cache.latent, visible, top_k=5)
    assert is_damaged.tolist() == [[False, False, True]]
    assert_selected(slots, cache, q, head_weights, visible[:, :2], 5)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "card",
    ["h100", *(pytest.param(card, marks=pytest.mark.slowest) for card in ("a100", "l4", "b200", "rtx5090"))],
)
@pytest.mark.parametrize(
    ("dtype", "queries", "kernels", "most_mib"),
    [(FP8, (16, 1), 4, 90), (BF16, (1, 2048), 2, 400)],
    ids=["decode", "prefill"],
)
def test_compiles_for_a_million_tokens_without_spills_and_in_bounded_memory(
    card, dtype, queries, kernels, most_mib
):
    array = jax.ShapeDtypeStruct
    compiled = compile_for(
        card,
        functools.partial(select_tokens, top_k=2048),
        array((*queries, 32, 128), np.float32),
        array((*queries, 32), np.float32),
        array((20000, 1, 64, 128), dtype),
        array((queries[0], 16384), np.int32),
        array(queries, np.int32),
    )
    assert len(compiled.kernels) == kernels and not any(report.spill_bytes for report in compiled.kernels)
    assert compiled.temporary_bytes < most_mib * 2**20
