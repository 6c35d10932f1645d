"""The sizes of real models, in config.json's words, for compiling and timing without a checkpoint.

Only what changes a shape or a kernel is here, so these do not reproduce a model's output.
"""

from typing import Any

from mkd.checkpoint.recurrent import LINEAR
from mkd.config import DEFAULT_DECODE, Precision

Shape = dict[str, Any]

GRANITE: Shape = {  # Granite 3.1 1B-A400M
    "model_type": "granitemoe",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "vocab_size": 49155,
    "max_position_embeddings": 131072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "tie_word_embeddings": True,
    "attention_multiplier": 1 / 64,
}

QWEN3_30B: Shape = {  # Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 6144,
}

_LATENT_MOE: Shape = {
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
}

KIMI_K2_6: Shape = _LATENT_MOE | {  # the language model, without the vision tower
    "model_type": "kimi_k2",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "hidden_size": 7168,
    "vocab_size": 163840,
    "max_position_embeddings": 262144,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.827,
    "intermediate_size": 18432,
}

GLM_5_2: Shape = _LATENT_MOE | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "index_share_for_mtp_iteration": True,
    "first_k_dense_replace": 3,
    "hidden_size": 6144,
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.5,
    "intermediate_size": 12288,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}

KIMI_LINEAR: Shape = _LATENT_MOE | {  # Kimi Linear 48B-A3B
    "model_type": "kimi_linear",
    "num_hidden_layers": 27,
    "layer_types": ([LINEAR] * 3 + ["full_attention"]) * 6 + [LINEAR, LINEAR, "full_attention"],
    "linear_attn_config": {"num_heads": 32, "head_dim": 128},
    "first_k_dense_replace": 1,
    "hidden_size": 2304,
    "vocab_size": 163840,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 32,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.446,
    "moe_intermediate_size": 1024,
    "intermediate_size": 9216,
}

GLM_5_3_FLASH: Shape = _LATENT_MOE | {  # the language model, without its MTP layer
    "model_type": "glm5_next_text",
    "num_hidden_layers": 45,
    "layer_types": ([LINEAR] * 3 + ["deepseek_sparse_attention"]) * 11 + [LINEAR],
    "linear_attn_config": {"num_heads": 64, "head_dim": 128},
    "first_k_dense_replace": 3,
    "hidden_size": 4096,
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "n_routed_experts": 288,
    "routed_scaling_factor": 2.5,
    "intermediate_size": 12288,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 4,
}

MODELS = {
    "granite": GRANITE,
    "qwen3-30b": QWEN3_30B,
    "kimi-k2.6": KIMI_K2_6,
    "glm-5.2": GLM_5_2,
    "kimi-linear": KIMI_LINEAR,
    "glm-5.3-flash": GLM_5_3_FLASH,
}

# GPUs and decode precision of those that need more than one.
SERVED_ON = dict.fromkeys(("kimi-k2.6", "glm-5.2"), (8, Precision("int4", kv="fp8", rest="bf16")))
SERVED_ON["glm-5.3-flash"] = 8, DEFAULT_DECODE

# One layer of each attention kind, at about the smallest sizes that the Pallas kernels take.
_TINY: Shape = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "vocab_size": 100,
    "max_position_embeddings": 128,
    "num_attention_heads": 2,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
}
_TINY_LATENT: Shape = _TINY | {
    "first_k_dense_replace": 0,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "n_routed_experts": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.0,
}
TINY = {
    "grouped": GRANITE
    | _TINY
    | {"head_dim": 64, "num_key_value_heads": 1, "num_local_experts": 2, "attention_multiplier": 1 / 8},
    "latent": _TINY_LATENT | {"model_type": "kimi_k2"},
    "sparse": _TINY_LATENT
    | {"model_type": "glm_moe_dsa", "index_n_heads": 32, "index_head_dim": 64, "index_topk": 64},
}


def cut(shape: Shape, layers: int) -> Shape:
    """A few layers that still have every kind.

    At most one is dense, and only the first has an indexer to share. Of a hybrid's, only the last attends.
    """
    dense = min(shape.get("first_k_dense_replace", 0), 1, layers - 1)
    few = shape | {"num_hidden_layers": layers, "first_k_dense_replace": dense, "index_skip_topk_offset": 1}
    if types := shape.get("layer_types"):
        few["layer_types"] = [LINEAR] * (layers - 1) + [next(one for one in types if one != LINEAR)]
    return few
