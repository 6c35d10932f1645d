"""Every tiling that a chooser can return, and every width that a kernel takes, compiled and emulated.

Each case is one of the kernels' own tests. It keeps what decides the compiled code, and is otherwise as small
as it can be while it still has a short last tile and refills its stages.
"""

from tests.kernels.harness import OLDER_CARDS, run_emulated_on  # isort: skip

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
import pytest

import mkd
from mkd.bench import shapes
from mkd.bench.launches.target import lowering_for
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from pallas_kernels import matmul_few_rows
from pallas_kernels.experts_decode import MOST_TOKENS, choose_expert_tiling
from pallas_kernels.matmul_fp8_tiling import choose_fp8_tiling
from pallas_kernels.matmul_weight_only import choose_tiling
from pallas_kernels.routing import Routing
from tests.kernels import (
    test_attention_logsumexp,
    test_decode_attention,
    test_decode_experts,
    test_few_rows_matmul,
    test_fp8_matmul,
    test_indexer,
    test_integer_attention,
    test_latent_attention,
    test_norm,
    test_prefill_attention,
    test_routing,
    test_weight_only_matmul,
)
from tests.kernels.attention_cases import BF16, FP8
from tests.kernels.matmul_cases import FORMATS

pytestmark = pytest.mark.sweep

ROWS = sorted({2**power + more for power in range(16) for more in (0, 1)})
# What none of the four models has: few rows of weights, few columns, and rows that end inside 128 bytes.
ODD_SHAPES = [(64, 1024), (256, 64), (256, 128), (256, 576), (256, 1408)]
PAGE_TYPES = pytest.mark.parametrize("dtype", [FP8, BF16], ids=["fp8", "bf16"])


@pytest.fixture(params=["h100", *OLDER_CARDS])
def run(request):
    """The choosers too are asked for this card."""
    with lowering_for(request.param):
        yield run_emulated_on[request.param]


@functools.cache
def model_shapes():
    """Of every matrix and stack of experts in Granite, Qwen3-30B, Kimi and GLM, on 1 GPU and on 8."""
    found = set()
    for name, shape in shapes.MODELS.items():
        config, precision = parse_config(shapes.cut(shape, 2)), mkd.Precision("int4", rest="int4")
        for gpus in {1, shapes.SERVED_ON.get(name, (1,))[0]}:
            mesh = fold_mesh(jax.devices("cpu")[:gpus], config)
            weights = abstract_weights(Setup(config, "decode", precision, mesh, mkd.backends.get("pallas")))
            found |= {m.codes.sharding.shard_shape(m.shape) for _, m in weights.matrices()}
    return sorted(found)


def abstract(weight_format, shape):
    return jax.ShapeDtypeStruct(shape, FORMATS[weight_format][0])


def takes(weight_format, shape):
    is_four_bit = jax.dtypes.itemsize_bits(FORMATS[weight_format][0]) == 4
    return not (shape[-2] % 32 or shape[-1] % 64 or (is_four_bit and shape[-1] % FORMATS[weight_format][3]))


def cut_down(k, columns):
    """At most about so many columns, with K's remainder by 256, which decides the swizzle."""
    return min(k, columns + (k - columns) % 256)


def weight_only_cases(weight_format):
    """One for each tile, depth of pipeline and swizzle. Only the loop's length depends on the splits."""
    cases = {}
    for shape, rows in itertools.product([*model_shapes(), *ODD_SHAPES], ROWS):
        if takes(weight_format, shape):
            weights = abstract(weight_format, shape)
            tiling, bits = choose_tiling(rows, weights), jax.dtypes.itemsize_bits(weights.dtype)
            tiling = dataclasses.replace(tiling, splits=min(tiling.splits, 2))
            swizzle = math.gcd(shape[-1] * bits // 8, tiling.tile_k * bits // 8, 128)
            k = cut_down(shape[-1], tiling.splits * (tiling.stages + 1) * tiling.tile_k)
            key = dataclasses.astuple(tiling)[:4], swizzle
            cases[key] = max(cases.get(key, (0,)), (k, tiling), key=lambda case: case[0])
    return list(cases.values())


@pytest.mark.parametrize("weight_format", FORMATS)
def test_weight_only_matmul_tilings(run, weight_format, subtests):
    # Dense and grouped calls share the kernel's loop, so they take turns.
    for turn, (k, tiling) in enumerate(weight_only_cases(weight_format), list(FORMATS).index(weight_format)):
        rows, n = tiling.tile_m + 1, tiling.tile_n + 32
        with subtests.test(k=k, tiling=tiling, is_grouped=bool(turn % 2)):
            if turn % 2:
                test_weight_only_matmul.test_grouped_matmul_matches_float64_with_nan_in_all_that_is_unused(
                    run, weight_format, [-1] + [3] * rows, tiling, n, k
                )
            else:
                test_weight_only_matmul.test_matmul_matches_float64(run, weight_format, rows, n, k, tiling)


@pytest.mark.parametrize("weight_format", ["fp8-64", "fp8-128"])
@pytest.mark.parametrize("k", [64, 768, 832])
def test_fp8_matmul_tilings(run, weight_format, k, subtests):
    tilings = {choose_fp8_tiling(rows, abstract(weight_format, s)) for s in model_shapes() for rows in ROWS}
    for tiling in sorted(tilings, key=repr):
        rows, n, tiling = tiling.tile_m + 1, tiling.tile_n + 32, dataclasses.replace(tiling, blocks=3)
        with subtests.test(tiling=tiling, is_grouped=False):
            test_fp8_matmul.test_fp8_matmul_matches_float64(run, weight_format, rows, n, k, tiling)
        with subtests.test(tiling=tiling, is_grouped=True):
            test_fp8_matmul.test_grouped_fp8_matmul_matches_float64_with_nan_in_all_that_is_unused(
                run, {-1: 1, 3: rows}, tiling, weight_format, n, k
            )


@pytest.mark.parametrize("weight_format", FORMATS)
def test_decode_experts_tilings(run, weight_format, subtests):
    bits = jax.dtypes.itemsize_bits(FORMATS[weight_format][0])
    for turn, rows in enumerate(range(8, MOST_TOKENS + 1, 8), list(FORMATS).index(weight_format)):
        # The four models' matrices are all at least one whole tile wide, and so all get the same tiling.
        tiling, *others = {
            choose_expert_tiling(rows, abstract(weight_format, shape), 2)
            for shape in model_shapes()
            if len(shape) == 3 and shape[0] >= 32 and shape[-1] >= 256
        }
        width = max(min(1024 // bits, tiling.tile_k), FORMATS[weight_format][3] or 0)
        hidden, splits = cut_down(2**20, (tiling.stages + 1) * tiling.tile_k), 1 + turn % 2
        assert not others and choose_expert_tiling(rows, abstract(weight_format, (2, 64, width)), 2) == tiling
        with subtests.test(rows=rows, splits=splits):
            test_decode_experts.test_matches_float64_with_nan_in_an_unused_expert(
                run, weight_format, hidden, width, [[0]] * (rows - 3), splits, count=2
            )


@pytest.mark.parametrize("weight_format", [name for name in FORMATS if name.count("-") < 2])
def test_decode_experts_narrower_than_a_tile(run, weight_format, subtests):
    for (hidden, width), rows in itertools.product([(64, 192), (128, 384)], [1, MOST_TOKENS]):
        if takes(weight_format, (width, hidden)):
            with subtests.test(hidden=hidden, width=width, rows=rows):
                test_decode_experts.test_matches_float64_with_nan_in_an_unused_expert(
                    run, weight_format, hidden, width, [[2, 0]] * rows, None
                )


@pytest.mark.parametrize("count", [3, 32, 48, 60, 128, 160, 256, 384])
def test_decode_experts_lists_any_number(run, count):
    chosen = np.random.default_rng(0).integers(2, count, (2, 8))
    test_decode_experts.test_matches_float64_with_nan_in_an_unused_expert(
        run, "int4-32", 64, 64, chosen, None, count
    )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 8, 17, 32])
def test_few_rows_matmul_tilings(run, rows, exact, subtests):
    for k in range(64, 513, 64):
        assert matmul_few_rows.suits(np.zeros((rows, 1, k)), np.zeros((1, 64, k)), exact)
        with subtests.test(k=k):
            test_few_rows_matmul.test_matches_float64(run, rows, (1, 128, k), exact)


@PAGE_TYPES
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("group", [1, 2, 8, 12, 16])
def test_grouped_attention(run, dtype, head_dim, group):
    test_decode_attention.test_matches_float64(run, dtype, np.float32, group, 1, head_dim, (330,), 1)
    test_prefill_attention.test_matches_float64(run, dtype, (1, 16, group, head_dim), 1, (320,), (9,), 1)


@PAGE_TYPES
@pytest.mark.parametrize(
    ("width", "value_width"), [(w, v) for w in range(128, 577, 64) for v in (64, 128, 256, 512) if v <= w]
)
def test_latent_attention_widths(run, dtype, width, value_width, subtests):
    sizes = width, value_width
    with subtests.test("decode"):
        test_latent_attention.test_decode_matches_float64(run, dtype, 8, *sizes, (130,), 1)
    with subtests.test("selected"):
        test_latent_attention.test_selected_matches_float64(run, dtype, *sizes, 130, (130,))
    with subtests.test("prefill"):
        test_latent_attention.test_prefill_matches_float64(
            run, dtype, (1, 8, 8, width), value_width, (125,), (7,), 1
        )
    with subtests.test("one shard of a split cache"):
        test_attention_logsumexp.test_latent(run, dtype, 2, 8, *sizes, (130,), 2)


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize(
    ("width", "value_width"),
    [(128, 128), (192, 128), (256, 64), (320, 256), (448, 256), (512, 512), (576, 64)],
)
def test_integer_latent_widths(run, format, width, value_width, subtests):
    with subtests.test("decode"):
        test_integer_attention.test_latent_decode_matches_float64(run, format, 8, width, value_width)
    with subtests.test("one shard of a split cache"):
        test_integer_attention.test_a_shard_of_latents_matches_float64(
            run, format, 2, 8, width, value_width, (130,), 2
        )


@PAGE_TYPES
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("heads", range(8, 65, 8))
def test_indexer_heads(run, dtype, width, heads):
    test_indexer.test_matches_float64_and_gives_ties_to_the_earlier_token(
        run, dtype, [[200]], 100, heads, width
    )


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["f32", "bf16"])
@pytest.mark.parametrize("width", [8, 24, 64, 128, 384, 512, 576, 1000, 1024, 1536, 2048, 6144, 7168, 8192])
def test_norm_widths(run, dtype, width):
    test_norm.test_matches_float64_and_reads_only_its_own_columns_and_gain(run, dtype, True, 8, width)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        *((count, Routing(8)) for count in (32, 64, 128, 256, 384, 1024)),
        *((count, Routing(top_k)) for count, top_k in [(8, 1), (8, 2), (8, 8), (60, 4), (72, 10)]),
        (160, Routing(6, groups=8, top_groups=3, group_leaders=1)),
        (256, Routing(8, groups=8, top_groups=4)),
    ],
    ids=str,
)
def test_routing_counts(run, experts, has_bias, routing):
    test_routing.test_matches_float64_with_ties_and_a_nan(run, experts, has_bias, routing)
