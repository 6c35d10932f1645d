import functools

import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

import jax

from pallas_kernels.attention_decode import paged_attention
from tests.kernels.attention_cases import (
    BF16,
    FP8,
    add_centre,
    assert_matches,
    indices,
    random_cache,
    random_queries,
)
from tests.kernels.harness import everywhere, no_races


@everywhere
@pytest.mark.parametrize(
    ("dtype", "q_dtype", "heads", "kv_heads", "head_dim", "lengths", "splits"),
    [
        pytest.param(FP8, np.float32, 6, 2, 64, (0, 63, 65), None, id="fp8-ragged"),
        pytest.param(BF16, BF16, 12, 1, 128, (1, 64, 200), 1, id="bf16-refills-its-buffers"),
        pytest.param(
            FP8, BF16, 16, 1, 128, (128, 330), 1, id="fp8-refills-its-buffers", marks=pytest.mark.slow
        ),
        pytest.param(FP8, BF16, 8, 1, 256, (130,), 1, id="fp8-heads-of-256", marks=pytest.mark.slow),
        pytest.param(BF16, BF16, 18, 2, 256, (0, 130), 1, id="bf16-heads-of-256", marks=pytest.mark.slowest),
    ],
)
def test_matches_float64(run, dtype, q_dtype, heads, kv_heads, head_dim, lengths, splits):
    cache = random_cache(lengths, dtype, kv_heads=kv_heads, width=head_dim)
    q, scale = random_queries(len(lengths), heads, head_dim, dtype=q_dtype), head_dim**-0.5
    actual = run(paged_attention, q, *cache.grouped, indices(*lengths), scale=scale, splits=splits)
    assert_matches(actual, cache.decode(q, lengths, scale), dtype)


@everywhere
@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_a_centre_is_added_at_each_keys_position(run, head_dim):
    lengths = (70, 3)
    cache, q = random_cache(lengths, FP8, kv_heads=2, width=head_dim), random_queries(2, 4, head_dim)
    stored = cache.grouped
    centre = add_centre(cache, np.int32([[5, 9000, 0], [17, 0, 0]]))
    actual = run(paged_attention, q, *stored, indices(*lengths), centre, scale=0.06, splits=1)
    assert_matches(actual, cache.decode(q, lengths, 0.06), FP8)


@everywhere
def test_a_nan_in_a_live_slot_reaches_only_its_row(run):
    lengths = indices(70, 70, 70)
    cache = random_cache(lengths, FP8, width=64)
    cache.keys[cache.table[0, 1], 0, 5, 3] = np.nan
    cache.values[cache.table[1, 0], 0, 9, 7] = np.nan
    q = random_queries(3, 2, 64)
    actual = run(paged_attention, q, *cache.grouped, lengths, scale=0.125, splits=2)
    assert np.isnan(actual).any(axis=(1, 2)).tolist() == [True, True, False]
    assert_matches(actual, cache.decode(q, lengths, 0.125), FP8)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("magnitude", [1e7, 1e-9])
def test_queries_may_lie_outside_float16s_range(run, magnitude):
    cache = random_cache([40], FP8, width=64)
    q, scale = random_queries(1, 2, 64) * np.float32(magnitude), 0.125 / magnitude
    q[0, 1] = 0
    actual = run(paged_attention, q, *cache.grouped, indices(40), scale=scale, splits=1)
    assert_matches(actual, cache.decode(q, [40], scale), FP8)


@pytest.mark.slow
def test_runs_inside_shard_map():
    cache, q = random_cache([70], BF16, kv_heads=2, width=64), random_queries(1, 4, 64)
    # One device: the interpreter's final check fails while a second device is still in its kernel.
    mesh, by_head = jax.sharding.Mesh(jax.devices("cpu")[:1], ("heads",)), jax.P(None, "heads")
    kernel = functools.partial(paged_attention, scale=0.125, splits=1, interpret=True)
    in_specs = (by_head, by_head, by_head, jax.P(), jax.P())
    sharded = jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)
    with no_races():
        actual = jax.block_until_ready(jax.jit(sharded)(q, *cache.grouped, indices(70)))
    assert_matches(actual, cache.decode(q, [70], 0.125), BF16)
