import dataclasses
import functools
import re

from tests.kernels.harness import after_zeros, everywhere, run_interpreted, runs  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Unsupported
from pallas_kernels.matmul_weight_only import WeightOnlyTiling, choose_tiling, grouped_matmul, matmul
from tests.kernels.compiling import compile_for, on_every_card
from tests.kernels.matmul_cases import (
    abstract_operands,
    assert_product,
    assert_weights_are_not_copied,
    fill_with_nan,
    options_for,
    random_weights,
    slow,
)

# The reference rounds its operands to bfloat16 as the kernel does, which leaves only float32 summation.
TOLERANCE = 1e-5


def rounded(values):
    return values.astype(np.float32).astype(jnp.bfloat16)


@everywhere
@pytest.mark.parametrize(
    ("weight_format", "m", "n", "k", "tiling"),
    [
        # Short last tiles in M, N and K, an uneven split, and stages that are refilled.
        ("int4-32", 3, 96, 576, WeightOnlyTiling(8, 64, 128, stages=2, splits=2)),
        ("fp8-128", 1, 160, 192, None),
        slow("int8-128", 3, 96, 576, None),
        slow("uint4-32", 3, 96, 576, WeightOnlyTiling(8, 64, 128, stages=2, splits=2)),
        slow("uint4-128", 9, 64, 384, WeightOnlyTiling(16, 64, 64, stages=2, splits=1)),
        # One zero point for each of 64 rows is half of the 128 bytes at which TMA's stages must start.
        slow("uint4-128", 32, 64, 384, WeightOnlyTiling(32, 64, 128, stages=2, splits=1)),
        slow("uint4-64-f16", 3, 96, 576, None),
        slow("int8-32-f32", 3, 96, 192, None),
        slow("fp8-1", 3, 96, 576, None),
        slow("fp8-1", 9, 64, 320, WeightOnlyTiling(16, 64, 64, stages=2, splits=2)),
        slow("int4-32", 1, 32, 576, None),
        slow("int4-64", 9, 64, 192, None),
        slow("int4-128", 20, 64, 384, WeightOnlyTiling(16, 64, 256, stages=1, splits=1)),
        slow("int4-128", 130, 192, 256, None),
        slow("fp8-64", 8, 192, 320, WeightOnlyTiling(8, 128, 256, stages=2, splits=1)),
        slow("bf16", 5, 64, 192, None),
        slow("nvfp4", 3, 96, 576, WeightOnlyTiling(8, 64, 256, stages=2, splits=1)),
        slow("mxfp4", 3, 96, 576, WeightOnlyTiling(8, 64, 256, stages=2, splits=1)),
        # One band's wgmma runs on into the next step, while stages are refilled.
        slow("int4-32", 9, 160, 320, WeightOnlyTiling(16, 128, 64, stages=3, splits=1)),
    ],
)
def test_matmul_matches_float64(run, weight_format, m, n, k, tiling, plain_nibbles=False):
    rng = np.random.default_rng(0)
    weights, scales, exact = random_weights(rng, weight_format, (n, k), plain_nibbles)
    x = rng.normal(0, 1e5, (m, k)).astype(np.float32)  # beyond float16's range
    actual = run(matmul, x, weights, scales, tiling=tiling, **options_for(weight_format))
    assert_product(actual, rounded(x), rounded(exact), tolerance=TOLERANCE)


@pytest.mark.slow
@everywhere
def test_int4_need_not_be_arranged(run):
    test_matmul_matches_float64(run, "uint4-64", 3, 64, 192, None, plain_nibbles=True)


@everywhere
@pytest.mark.parametrize(
    ("weight_format", "experts", "tiling"),
    [
        # Expert 3 overflows its tile, and 1 is unused.
        slow("nvfp4", [3, 0, -1, 3, 3, 2, 3, 3, 3, 0, 3, 3, 4, 3], WeightOnlyTiling(8, 64, 128, 2, splits=2)),
        ("int4-128", [3, 0, -1, 3, 3, 2, 3, 3, 3, 0, 3, 3, -1, 3], WeightOnlyTiling(8, 64, 128, 2, splits=2)),
        pytest.param("mxfp4", [3, 0, -1, 3, 2], WeightOnlyTiling(8, 64, 64, 2, 2), marks=pytest.mark.slowest),
        # A tile of 16 runs on into the next expert's rows.
        slow("fp8-128", [2, 0, 3, 4, 0, -1], WeightOnlyTiling(16, 64, 128, 2, splits=1)),
        slow("bf16", [3], None),
        slow("int4-32", [-1, -1], None),
    ],
)
def test_grouped_matmul_matches_float64_with_nan_in_all_that_is_unused(
    run, weight_format, experts, tiling, n=64, k=256
):
    rng = np.random.default_rng(1)
    experts = np.array(experts, np.int32)
    weights, scales, exact = random_weights(rng, weight_format, (4, n, k))
    x = rounded(rng.normal(size=(len(experts), k)))
    x[~np.isin(experts, range(4))] = np.nan
    fill_with_nan(weights, scales, expert=1)
    actual = run(grouped_matmul, x, weights, scales, experts, tiling=tiling, **options_for(weight_format))
    assert_product(actual, x, rounded(exact), experts, tolerance=TOLERANCE)


@pytest.mark.slow
def test_grouped_matmul_runs_inside_shard_map():
    rng = np.random.default_rng(2)
    weights, scales, exact = random_weights(rng, "int4-32", (2, 64, 64))
    x, experts = rounded(rng.normal(size=(2, 64))), np.array([1, 0], np.int32)

    def sharded(*operands, interpret):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("x",))
        kernel = functools.partial(grouped_matmul, interpret=interpret)
        return jax.shard_map(kernel, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)(
            *operands
        )

    actual = run_interpreted(sharded, x, weights, scales, experts)
    assert_product(actual, x, rounded(exact), experts, tolerance=TOLERANCE)


@pytest.mark.slow
def test_the_harness_notices_a_missing_fence(monkeypatch):
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    weights, scales, _ = random_weights(np.random.default_rng(0), "int4-32", (64, 128))
    # No other test uses this tiling, so the broken kernel stays out of their way in jit's cache.
    tiling = WeightOnlyTiling(24, 64, 64, stages=1, splits=1)
    with pytest.raises(Exception, match=r"(?i)\brace\b"):
        run_interpreted(matmul, np.ones((1, 128), np.float32), weights, scales, tiling=tiling)


@runs(interpreted=None, emulated=[pytest.mark.slowest])
def test_the_last_expert_of_a_stack_past_2_to_the_32_elements_is_read(run, much_memory):
    rng = np.random.default_rng(3)
    weights, scales, exact = random_weights(rng, "int4-32", (1, 2048, 7168))
    x = rounded(rng.normal(size=(2, 7168)))
    weights, scales = (after_zeros(383, array) for array in (weights, scales))
    actual = run(grouped_matmul, x, weights, scales, np.int32([383, 383]))
    assert_product(actual, x, rounded(exact[0]), tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("m", "shape"), [(1, (2048, 7168)), (1, (7168, 2048)), (1, (576, 7168)), (8, (48, 2048, 7168))]
)
def test_one_request_fills_the_gpu_even_if_it_meets_only_one_matrix(m, shape):
    jaxpr = jax.make_jaxpr(matmul if len(shape) == 2 else grouped_matmul)(
        *abstract_operands("int4-32", m, shape)
    )
    _, splits, n_tiles = map(int, re.search(r"grid=\((\d+), (\d+), (\d+)\)", str(jaxpr)).groups())
    assert splits * n_tiles >= 132


@pytest.mark.parametrize(
    ("weight_format", "shape", "position", "replacement", "message"),
    [
        ("int4-32", (64, 96), None, None, "K of 64"),
        ("int4-32", (40, 64), None, None, "N must be a multiple of 32"),
        ("int4-128", (64, 576), None, None, "divides K"),
        ("int4-32", (64, 128), 0, ((4, 128), jnp.float16), "x must be float32 or bfloat16"),
        ("int4-32", (64, 128), 0, ((4, 64), jnp.float32), "x's K = 64"),
        ("int4-32", (64, 128), 1, ((64, 128), jnp.int16), "got int16"),
        ("int4-32", (64, 128), 2, ((64, 4), jnp.bfloat16), "arrange_scales"),
        ("nvfp4", (64, 128), 1, ((64, 128), jnp.int4), "NVFP4 needs weights from arrange_codes"),
        ("nvfp4", (64, 128), 2, ((8, 64), jnp.float8_e4m3fn), "a gain"),
        ("mxfp4", (64, 128), 2, ((64, 4), jnp.uint8), r"MXFP4 needs .* scales \[4, 64\]"),
        ("fp8-64", (256, 128), None, None, r"need scales float32\[2, 1\]"),
        ("bf16", (64, 128), 2, ((1, 1), jnp.float32), "scales=None"),
        ("bf16", (2, 64, 128), 3, ((5,), jnp.int32), "an id per row"),
    ],
)
def test_bad_operands_are_refused_by_name(weight_format, shape, position, replacement, message):
    operands = list(abstract_operands(weight_format, 4, shape))
    if replacement:
        operands[position] = jax.ShapeDtypeStruct(*replacement)
    with pytest.raises(Unsupported, match=message):
        jax.eval_shape(matmul if len(shape) == 2 else grouped_matmul, *operands)


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(
    ("weight_format", "m", "shape"),
    [
        ("int4-32", 16384, (48, 7168, 2048)),
        ("int4-32", 8, (384, 2048, 7168)),  # Kimi's experts, past 2^32 elements
        ("nvfp4", 1536, (2048, 7168)),
        pytest.param("mxfp4", 16384, (112, 3072, 3584), marks=pytest.mark.slowest),  # Kimi K3's experts
        ("int4-128", 1, (49280, 1024)),  # Granite's head
        ("int4-128", 384, (64, 2048, 1408)),
        ("int4-32", 64, (2048, 10944)),
        ("int4-32", 32, (1536, 576)),
        ("uint4-32", 8, (384, 2048, 7168)),
        ("uint4-128", 384, (64, 2048, 1408)),
        ("int8-128", 1, (1536, 576)),
        ("int8-128", 2048, (32, 512, 1024)),
        ("uint4-64-f16", 8, (64, 2048, 1408)),
        ("uint4-64-f16", 512, (2048, 4096)),
        ("fp8-1", 8, (160, 1536, 5120)),  # GLM-4.5's experts
        ("fp8-1", 2048, (5120, 12288)),
        ("fp8-128", 16, (576, 7168)),
        ("fp8-64", 512, (10944, 2048)),
        ("bf16", 64, (32, 512, 1024)),
    ],
)
def test_compiles_without_spills_or_a_copy_of_the_weights(card, weight_format, m, shape):
    operands = abstract_operands(weight_format, m, shape)
    kernel = functools.partial(matmul if len(shape) == 2 else grouped_matmul, **options_for(weight_format))
    compiled = compile_for(card, kernel, *operands)
    (report,) = compiled.kernels
    assert report.spill_bytes == 0
    assert not report.wgmma_serialized
    assert all(
        report.opcodes[name] for name in (("HGMMA", "UTMALDG") if card == "h100" else ("HMMA", "LDGSTS"))
    )
    assert_weights_are_not_copied(compiled, operands[1])


@pytest.mark.hopper
def test_the_int4_loop_on_hopper_keeps_to_its_budget():
    """For 64 rows of 256 weights and their scales, which are 9,216 bytes."""
    operands = abstract_operands("int4-32", 8, (18432, 7168))
    assert dataclasses.astuple(choose_tiling(8, operands[1]))[:3] == (8, 64, 256)
    (report,) = compile_for("h100", matmul, *operands).kernels
    assert report.main_loop["HGMMA"] == 256 // 16 and report.main_loop.total() <= 380
