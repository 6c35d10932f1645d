from pathlib import Path

import jax
import pytest

import mkd
from mkd.bench import shapes
from mkd.bench.shapes import GLM_5_2 as GLM
from mkd.bench.shapes import KIMI_K2_6 as KIMI
from mkd.checkpoint.families import parse_config
from mkd.evaluate.recipes import precisions_in
from mkd.memory.gpus import GPUS
from mkd.model.inventory import inventory
from tests.models import TINY, tiny

GIB = 2**30


@pytest.mark.parametrize(("kv", "size", "published"), [("bf16", 70_272, 686_000), ("fp8", 35_136, 1_370_000)])
def test_kimi_reaches_the_published_capacity(kv, size, published):
    plan = mkd.plan(KIMI, gpus=8, weights="int4", rest="bf16", kv=kv)
    assert plan.kv_bytes_per_token == size
    assert plan.kv_tokens == pytest.approx(published, rel=0.02)
    assert plan.concurrent_requests == plan.kv_tokens // 8192


@pytest.mark.parametrize(("weights", "rest", "published"), [("fp8", "fp8", 705), ("int4", "bf16", 421)])
def test_glm_reaches_the_published_sizes(weights, rest, published):
    plan = mkd.plan(GLM, gpus=8, weights=weights, rest=rest)
    assert plan.weight_bytes == pytest.approx(published * GIB, rel=0.03)
    assert plan.kv_bytes_per_token == 78 * 576 + 21 * 128


def test_the_ceiling_for_one_request_is_bandwidth_over_active_bytes():
    plan = mkd.plan(KIMI, gpus=8, weights="int4", rest="bf16", context=64)
    routed = 60 * 3 * 7168 * 2048 * (0.5 + 2 / 32) / 8  # of one expert index, on each GPU
    active = plan.weight_bytes_per_gpu - (384 - 8) * routed - 163840 * 7168 * 2 / 8 + 64 * 35_136
    assert plan.estimated_decode_ceiling[1] == pytest.approx(4.8e12 / active)
    assert "estimate" in repr(plan) and "Assumptions" in repr(plan)


def test_weights_that_do_not_fit_leave_no_tokens():
    plan = mkd.plan(KIMI, device="H100", gpus=1)
    assert plan.kv_tokens == 0 and "do not fit" in repr(plan)


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k25", "glm_moe_dsa", "glm5_next"])
def test_planned_bytes_are_the_engines_buffers(family):
    llm = tiny(family)
    for worker in (llm._workers.prefill, llm._workers.decode):
        weights, precision, cache = worker.weights, worker.weights.setup.precision, worker.cache
        plan = mkd.plan(TINY / family, weights=precision.weights, rest=precision.rest, kv=precision.kv)
        assert plan.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        pages = plan.kv_bytes_per_token * len(cache.stamps[0]) * cache.page_size
        assert pages + plan.state_bytes_per_request * len(cache.stamps[-1]) == cache.nbytes


@pytest.mark.parametrize(
    ("shape", "layers", "heads"), [(shapes.KIMI_LINEAR, 20, 32), (shapes.GLM_5_3_FLASH, 34, 64)]
)
@pytest.mark.parametrize(("state", "row_bytes"), [("f32", 512), ("bf16", 256), ("fp8", 130)])
def test_a_request_holds_a_matrix_for_each_head_and_three_tokens_of_convolutions(
    shape, layers, heads, state, row_bytes
):
    plan = mkd.plan(shape, gpus=8, state=state)
    assert plan.state_bytes_per_request == layers * heads * 128 * (row_bytes + 3 * 3 * 4)
    assert plan.state_bytes_per_request_per_gpu * 8 == plan.state_bytes_per_request


def test_state_runs_out_first_in_short_requests_and_pages_in_long_ones():
    short, long = (mkd.plan(shapes.KIMI_LINEAR, device="h100", context=context) for context in (1024, 65536))
    assert (short.limited_by, long.limited_by) == ("state", "pages")
    assert short.state_in_tokens == pytest.approx(short.state_bytes_per_request / (7 * 576), abs=64)
    room = short.memory_fraction * GPUS["h100"].memory - short.weight_bytes
    for plan in (short, long):
        assert plan.concurrent_requests == room // (plan.state_bytes_per_request + plan.context * 7 * 576)
    assert "runs out first" in repr(short) and "runs out first" not in repr(mkd.plan(KIMI))


def test_granites_tuned_recipe_is_mostly_four_bit_and_its_int4_cache_is_small():
    config = Path(__file__).parents[1] / "configs" / "granite-best.toml"
    shape, decode = parse_config(shapes.GRANITE), precisions_in(config)[1]
    stacks = [tensor.format(shape, decode).name for tensor in inventory(shape) if tensor.is_expert]
    assert stacks.count("uint4") >= 0.75 * len(stacks)
    wide, narrow = (mkd.plan(shapes.GRANITE, kv=kv).kv_bytes_per_token for kv in ("bf16", "int4"))
    assert wide / narrow == 128 / (32 + 4)
