import jax
import pytest

import mkd
from tests.models import TINY, tiny

GIB = 2**30
LATENT_MOE = {
    "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "moe_intermediate_size": 2048,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "max_position_embeddings": 262144,
}  # fmt: skip
KIMI = LATENT_MOE | {
    "model_type": "kimi_k2", "num_hidden_layers": 61, "hidden_size": 7168, "vocab_size": 163840,
    "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 1,
    "intermediate_size": 18432, "n_routed_experts": 384,
}  # fmt: skip
GLM = LATENT_MOE | {
    "model_type": "glm_moe_dsa", "num_hidden_layers": 78, "hidden_size": 6144, "vocab_size": 154880,
    "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 3,
    "intermediate_size": 12288, "n_routed_experts": 256, "index_n_heads": 32, "index_head_dim": 128,
    "index_topk": 2048, "index_topk_freq": 4, "index_skip_topk_offset": 3,
}  # fmt: skip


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


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k25", "glm_moe_dsa"])
def test_planned_bytes_are_the_engines_buffers(family):
    llm = tiny(family)
    for phase, weights in llm._worker.weights.items():
        precision, cache = weights.setup.precision, llm._worker.caches[phase]
        plan = mkd.plan(TINY / family, weights=precision.weights, rest=precision.rest, kv=precision.kv)
        assert plan.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        assert plan.kv_bytes_per_token * len(cache.stamps) * cache.page_size == cache.nbytes
