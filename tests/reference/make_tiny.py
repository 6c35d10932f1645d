"""Write the tiny random checkpoints in tiny/, each with the logits that transformers gives for it.

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0
    python tests/reference/make_tiny.py [folder names]

mkd is not imported: weights are saved by transformers and packed by compressed-tensors.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

OUT = Path(__file__).with_name("tiny")
VOCAB, TOKENS = 264, 45
WINDOW, WINDOWED_TOKENS = 13, 90

COMMON = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 8, "max_position_embeddings": 512, "bos_token_id": None, "pad_token_id": None,
    "eos_token_id": 256, "tie_word_embeddings": False, "rms_norm_eps": 1e-5,
}  # fmt: skip
GQA = {"num_key_value_heads": 2, "head_dim": 16}
MLA = {
    "num_key_value_heads": 8, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8, "v_head_dim": 8,
}  # fmt: skip
SIGMOID = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 1,
    "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
}  # fmt: skip
SPARSE = {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
KIMI_YARN = YARN | {"beta_fast": 4.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

MODELS = {
    "llama": ("llama", GQA | {"rope_parameters": LLAMA3, "attention_bias": True,
                              "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", {
        "num_key_value_heads": 4, "intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 3,
        "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6,
        "logits_scaling": 2.0, "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
    }),
    "qwen3_moe": ("qwen3_moe", GQA | {
        "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [1],
        "norm_topk_prob": False, "rope_parameters": YARN,
    }),
    "glm4_moe": ("glm4_moe", GQA | SIGMOID | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": ("deepseek_v3", MLA | SIGMOID | {
        "q_lora_rank": None, "n_group": 4, "topk_group": 2, "rope_parameters": KIMI_YARN | {"mscale": 0.7},
    }),
    "glm4_moe_lite": ("glm4_moe_lite", MLA | SIGMOID | {"rope_interleave": False}),
    "glm_moe_dsa": ("glm_moe_dsa", MLA | SIGMOID | SPARSE | {
        "num_hidden_layers": 3, "first_k_dense_replace": 2, "indexer_types": ["full", "shared", "full"],
    }),
    "mistral": ("mistral", GQA | {"sliding_window": None}),
    "qwen2": ("qwen2", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GQA),
    "mistral_window": ("mistral", GQA | {"sliding_window": WINDOW}),
    "qwen2_mixed": ("qwen2", {
        "num_key_value_heads": 4, "tie_word_embeddings": True, "num_hidden_layers": 3,
        "use_sliding_window": True, "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }),
    "mixtral": ("mixtral", GQA | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "olmoe": ("olmoe", {
        "num_key_value_heads": 2, "intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2,
        "clip_qkv": 2.0,
    }),
    "deepseek_v2": ("deepseek_v2", MLA | SIGMOID | {
        "q_lora_rank": None, "n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy",
        "n_shared_experts": 2, "rope_parameters": KIMI_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    }),
    "deepseek_v32": ("deepseek_v32", MLA | SIGMOID | SPARSE | {"rope_parameters": KIMI_YARN}),
    # Wider than one FP8 block, and no multiple of it.
    "kimi_k2": ("deepseek_v3", MLA | SIGMOID | {"hidden_size": 160, "rope_parameters": KIMI_YARN}),
    "kimi_k25": ("deepseek_v3", MLA | SIGMOID | {"rope_parameters": KIMI_YARN}),
}  # fmt: skip


# GLM 5.2's latents peak at 0.02 to 0.1, beside a rotary part of ordinary size. Before their norms they are
# small enough for its epsilon to matter. kimi_k25 keeps its weights, since format-1 was made from them.
SMALL_LATENTS, SHRINKAGE = ("glm_moe_dsa", "glm4_moe_lite", "kimi_k2"), 2**-7


def shrink_latents(model):
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_a_proj.weight *= SHRINKAGE
        attention.kv_a_proj_with_mqa.weight[: MLA["kv_lora_rank"]] *= SHRINKAGE
        attention.kv_a_layernorm.weight *= SHRINKAGE
        attention.kv_b_proj.weight /= SHRINKAGE


def write_random(folder, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(COMMON | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # the router's bias too, which starts at zero
            tensor.normal_(float(name.endswith("norm.weight")), 0.2)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    if folder.name in SMALL_LATENTS:
        shrink_latents(model)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB" if family == "llama" else "1GB")


def follow_the_configs_epsilon(model, epsilon):
    for name, module in model.named_modules():  # transformers fixes these at 1e-6; vLLM and SGLang do not
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = epsilon


def write_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    follow_the_configs_epsilon(model, model.config.rms_norm_eps)
    length = WINDOWED_TOKENS if getattr(model.config, "sliding_window", None) else TOKENS
    tokens = np.random.default_rng(0).integers(256, size=length)
    logits = model(torch.tensor(tokens[None])).logits[0].numpy()
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)


def block_fp8(name, weight):
    """The stored tensors and the values that they stand for."""
    if "proj" not in name:
        return {name: weight}, weight
    scales = torch.stack(
        [torch.stack([b.float().abs().max() / 448 for b in rows.split(128, 1)]) for rows in weight.split(128)]
    )
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def packed_int4(name, weight):
    if ".experts." not in name:
        return {name: weight}, weight
    scheme = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
    groups = weight.unflatten(1, (-1, 32))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme)
    codes = quantize(weight, scales, zeros, scheme, dtype=torch.int8)
    stored = {"packed": pack_to_int32(codes, 4), "scale": scales, "shape": torch.tensor(weight.shape)}
    values = dequantize(codes, scales.float(), args=scheme)
    return {f"{name}_{part}": tensor.contiguous() for part, tensor in stored.items()}, values


def requantise(folder, encode):
    """Leave the dequantised model in the folder for transformers, and return the quantised tensors."""
    path = folder / "model.safetensors"
    encoded = {name: encode(name, weight) for name, weight in load_file(path).items()}
    save_file({name: values.float() for name, (_, values) in encoded.items()}, path, {"format": "pt"})
    return {name: tensor for stored, _ in encoded.values() for name, tensor in stored.items()}


def publish_as_kimi(folder, name, tensors):
    """Name tensors and nest the config as the published checkpoints do."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"model_type": "kimi_k2", "rope_theta": rope.pop("rope_theta"), "num_nextn_predict_layers": 0}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    if name == "kimi_k2":
        config["num_nextn_predict_layers"] = 1
        tensors["model.layers.2.eh_proj.weight"] = torch.zeros(2, 2)
        config["quantization_config"] = {
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }  # fmt: skip
    else:
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
        tensors |= {f"{tower}.weight": torch.zeros(2) for tower in ("vision_tower.norm", "mm_projector.proj")}
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors", "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*",
                       r"re:.*mlp\.(gate|up|down)_proj.*"],
        }  # fmt: skip
        config = {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": config}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def main(names):
    for name in names:
        family, settings = MODELS[name]
        folder = OUT / name
        shutil.rmtree(folder, ignore_errors=True)
        write_random(folder, family, settings)
        encode = {"kimi_k2": block_fp8, "kimi_k25": packed_int4}.get(name)
        quantised = encode and requantise(folder, encode)
        write_logits(folder)
        if quantised:
            publish_as_kimi(folder, name, quantised)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
