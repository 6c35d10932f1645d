import functools

from tests.kernels.harness import emulated_and_on_gpu, everywhere  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mkd.bench.launches.target import lowering_for
from pallas_kernels import Unsupported, cards
from pallas_kernels.matmul_fp8 import fp8_matmul, grouped_fp8_matmul, quantize_activations
from pallas_kernels.matmul_fp8_tiling import Fp8Tiling, choose_fp8_tiling
from tests.kernels.compiling import compile_for, on_every_card
from tests.kernels.matmul_cases import (
    abstract_operands,
    assert_product,
    assert_weights_are_not_copied,
    options_for,
    random_weights,
    slow,
)


def tolerance(run):
    """Real FP8 tensor cores keep only about 14 bits within a block of 128 columns."""
    return 1e-3 if run.is_on_gpu else 1e-5


def exactly_quantizable(rng, m, k):
    """Return activations that lose nothing to quantisation, with a different scale in every block."""
    values = rng.normal(0, 100, (m, k)).clip(-448, 448).astype(jnp.float8_e4m3fn).astype(np.float32)
    values[:, ::128] = 448
    scales = rng.uniform(0.1, 1000, (m, -(-k // 128))).astype(np.float32)
    return values * scales.repeat(128, axis=1)[:, :k]


@everywhere
@pytest.mark.parametrize(
    ("weight_format", "m", "n", "k", "tiling"),
    [
        # Short last tiles in M, N and K, a block that does two tiles, and stages that are refilled.
        ("fp8-64", 70, 160, 320, Fp8Tiling(64, 128, stages=2, blocks=1)),
        slow("fp8-128", 70, 288, 320, Fp8Tiling(128, 256, stages=2, blocks=1)),
        slow("fp8-64", 1, 160, 128, None),
        # Three row tiles make a full band and a short one.
        slow("fp8-128", 130, 256, 64, Fp8Tiling(64, 128, stages=1, band=2, blocks=4)),
    ],
)
def test_fp8_matmul_matches_float64(run, weight_format, m, n, k, tiling):
    rng = np.random.default_rng(0)
    weights, scales, exact = random_weights(rng, weight_format, (n, k))
    x = exactly_quantizable(rng, m, k)
    actual = run(fp8_matmul, x, weights, scales, tiling=tiling, **options_for(weight_format))
    assert_product(actual, x, exact, tolerance=tolerance(run))


@everywhere
@pytest.mark.parametrize(
    ("loads", "tiling"),
    [
        ({-1: 3, 0: 5, 2: 1, 3: 70}, Fp8Tiling(64, 128, stages=2, blocks=2)),
        slow({0: 67, 3: 2, 4: 1}, Fp8Tiling(128, 256, stages=2)),
        slow({-1: 2}, None),
    ],
)
def test_grouped_fp8_matmul_matches_float64_with_nan_in_all_that_is_unused(
    run, loads, tiling, weight_format="fp8-128", n=160, k=256
):
    rng = np.random.default_rng(1)
    experts = rng.permutation(np.repeat(list(loads), list(loads.values()))).astype(np.int32)
    weights, scales, exact = random_weights(rng, weight_format, (4, n, k))
    x = exactly_quantizable(rng, len(experts), k)
    x[~np.isin(experts, range(4))] = weights[1] = scales[1] = np.nan
    actual = run(grouped_fp8_matmul, x, weights, scales, experts, tiling=tiling, **options_for(weight_format))
    assert_product(actual, x, exact, experts, tolerance=tolerance(run))


@emulated_and_on_gpu
def test_error_does_not_grow_over_a_long_sum_of_positive_terms(run):
    rng = np.random.default_rng(2)
    weights, scales, exact = random_weights(rng, "fp8-128", (128, 18432))
    x = np.abs(exactly_quantizable(rng, 64, 18432))
    actual = run(fp8_matmul, x, np.abs(weights), scales)
    assert_product(actual, x, np.abs(exact), tolerance=tolerance(run))


def test_activations_are_scaled_per_row_and_block_and_stay_finite():
    x = np.random.default_rng(3).normal(size=(3, 192)).astype(np.float32)
    x[0, :128] = 0
    x[1, 128:] *= 1e30
    values, scales = map(np.asarray, jax.jit(quantize_activations)(x))

    largest = np.stack([np.abs(x[:, :128]).max(axis=1), np.abs(x[:, 128:]).max(axis=1)], axis=1)
    np.testing.assert_allclose(scales, np.where(largest == 0, 1, largest / 448), rtol=1e-6)
    expected = (x / scales.repeat(128, axis=1)[:, :192]).astype(jnp.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(values.astype(np.float32), np.pad(expected, ((0, 0), (0, 64))))


def test_weights_that_are_not_fp8_are_refused():
    with pytest.raises(Unsupported, match="must be float8_e4m3fn, got int8"):
        jax.eval_shape(fp8_matmul, *abstract_operands("int8-32", 8, (64, 128)))


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(
    ("weight_format", "m", "shape"),
    [
        ("fp8-128", 12288, (32, 1024, 512)),  # Granite's, whose loop is short enough to unroll
        ("fp8-128", 16384, (384, 2048, 7168)),  # Kimi's experts, past 2^32 elements
        ("fp8-128", 4096, (6144, 12288)),  # GLM's dense layers
        ("fp8-128", 1920, (2048, 2048)),  # one wave of wide tiles, which would spill
        ("fp8-64", 4096, (2048, 10944)),
        ("fp8-128", 512, (576, 7168)),
        ("fp8-128", 512, (64, 2048, 1408)),
    ],
)
def test_compiles_without_spills_or_a_copy_of_the_weights(card, weight_format, m, shape):
    operands = abstract_operands(weight_format, m, shape)
    kernel = fp8_matmul if len(shape) == 2 else grouped_fp8_matmul
    compiled = compile_for(card, functools.partial(kernel, **options_for(weight_format)), *operands)
    (report,) = compiled.kernels
    assert report.spill_bytes == 0
    assert_weights_are_not_copied(compiled, operands[1])
    if card != "h100":
        with lowering_for(card):
            assert report.products and bool(report.opcodes["QMMA"]) == cards.current().multiplies_fp8
        return
    assert report.opcodes["QGMMA"] and report.opcodes["UTMALDG"] and not report.wgmma_serialized
    # Warpgroups trade registers within the block's allocation, and would hang if it were too small.
    wanted = {64: [40, 256], 128: [40, 232, 232]}[choose_fp8_tiling(m, operands[1]).tile_m]
    assert report.registers * len(wanted) >= sum(wanted)
