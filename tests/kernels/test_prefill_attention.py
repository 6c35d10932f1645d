import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

import jax

from pallas_kernels.attention_causal import LAUNCH_REGISTERS
from pallas_kernels.attention_prefill import prefill_attention
from tests.kernels.attention_cases import (
    BF16,
    FP8,
    TOLERANCE,
    assert_matches,
    indices,
    random_cache,
    random_queries,
)
from tests.kernels.compiling import compile_for, on_every_card
from tests.kernels.harness import everywhere

slow, slowest = pytest.mark.slow, pytest.mark.slowest


@everywhere
@pytest.mark.parametrize(
    ("dtype", "shape", "kv_heads", "starts", "counts", "splits"),
    [
        pytest.param(
            FP8, (2, 16, 4, 128), 2, (150, 7), (9, 0), 2, id="fp8-split-with-an-empty-row", marks=slow
        ),
        pytest.param(BF16, (2, 64, 3, 64), 1, (0, 61), (40, 64), 1, id="bf16-a-token-straddles-two-blocks"),
        pytest.param(BF16, (1, 16, 8, 128), 1, (368,), (16,), 1, id="bf16-refills-its-buffers", marks=slow),
        pytest.param(FP8, (3, 16, 1, 64), 1, (62, 63, 64), (1, 2, 16), 1, id="fp8-page-edges", marks=slow),
        pytest.param(BF16, (1, 16, 5, 256), 1, (200,), (15,), 1, id="bf16-heads-of-256", marks=slow),
        pytest.param(BF16, (2, 16, 4, 256), 2, (70, 7), (9, 0), 2, id="bf16-256-split", marks=slowest),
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


@slow
@everywhere
def test_wide_keys_and_logsumexps_with_tokens_before_and_after_the_table(run):
    starts, counts = indices(-5, 120), indices(14, 16)
    cache = random_cache([9, 128], BF16, width=192)
    cache.values, cache.table = cache.values[..., :128], cache.table[:, :2]
    q, options = random_queries(2, 16, 2, 192), {"scale": 0.07, "splits": 2, "with_log_totals": True}
    actual, logsumexps = run(prefill_attention, q, *cache.grouped, starts, counts, **options)
    for row, token in np.ndindex(2, 16):
        seen = np.clip(starts[row] + token + 1, 0, 128) if token < counts[row] else 0
        query = q[row, token], cache.slots(row, seen), 0.07
        assert_matches(actual[row, token], cache.attend(*query), BF16)
        if seen:
            expected = cache.logsumexps(*query)
            np.testing.assert_allclose(logsumexps[row, token], expected, rtol=0, atol=TOLERANCE[BF16])
        else:
            assert (logsumexps[row, token] < -1e29).all()


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(
    ("dtype", "q_shape", "kv_heads", "value_dim", "has_windows"),
    [
        pytest.param(BF16, (1, 2048, 8, 192), 8, 128, False, id="kimi-expanded"),
        pytest.param(BF16, (1, 2048, 32, 128), 4, 128, False, id="qwen3-bf16"),
        pytest.param(BF16, (1, 2048, 16, 256), 2, 256, False, id="qwen3.5", marks=slowest),
        pytest.param(FP8, (1, 16, 9, 64), 3, 64, False, id="smollm2-fp8"),
        pytest.param(FP8, (2, 1024, 32, 128), 8, 128, True, id="fp8-windows"),
        pytest.param(BF16, (2, 1024, 32, 128), 8, 128, True, id="bf16-windows", marks=slowest),
    ],
)
def test_real_shapes_compile_with_no_spills(card, dtype, q_shape, kv_heads, value_dim, has_windows):
    rows, *_, head_dim = q_shape
    pages = 2**32 // (kv_heads * 64 * value_dim) + 1  # so that a copy would dwarf every other temporary
    array, by_row = jax.ShapeDtypeStruct, jax.ShapeDtypeStruct((rows,), np.int32)
    compiled = compile_for(
        card,
        lambda windows, *operands: prefill_attention(*operands, windows=windows, scale=0.1),
        by_row if has_windows else None,
        array(q_shape, BF16),
        array((pages, kv_heads, 64, head_dim), dtype),
        array((pages, kv_heads, value_dim, 64), dtype),
        array((rows, 2048), np.int32),
        by_row,
        by_row,
    )
    [report] = compiled.kernels
    assert report.products and not report.spill_bytes and not report.wgmma_serialized
    assert compiled.temporary_bytes < 256 * 2**20
    if card == "h100":  # with fewer, the consumers would wait forever for the registers that they claim
        assert report.registers == LAUNCH_REGISTERS and report.opcodes["USETMAXREG"] >= 2
