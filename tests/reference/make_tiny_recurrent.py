"""Write the tiny checkpoints with recurrent layers, under the names that the published ones have.

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0 einops
    KIMI_K3_CODE=folder python tests/reference/make_tiny_recurrent.py [folder names]

Kimi K3's logits come from Moonshot's modeling_kimi_linear.py, which must be in that folder with its
configuration_kimi_k3.py. The others' come from transformers.
"""

import importlib
import json
import math
import os
import shutil
import sys
import types

import numpy as np
import torch
import transformers
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from make_tiny import COMMON, GQA, MLA, OUT, SIGMOID, SPARSE, TOKENS, follow_the_configs_epsilon
from safetensors.torch import load_file, save_file
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

LINEAR, FULL = "linear_attention", "full_attention"
KDA = {"num_heads": 8, "head_dim": 16, "short_conv_kernel_size": 4}
KIMI = MLA | {
    "mla_use_nope": True, "num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32,
    "num_shared_experts": 1, "first_k_dense_replace": 1, "num_expert_group": 1, "topk_group": 1,
    "moe_renormalize": True, "moe_router_activation_func": "sigmoid", "routed_scaling_factor": 2.446,
}  # fmt: skip
QWEN = GQA | {
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16,
    "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5,
                        "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}  # fmt: skip
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 64}

MODELS = {
    "kimi_linear": KIMI | {
        "num_hidden_layers": 3, "q_lora_rank": None,
        "linear_attn_config": KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
    },
    "qwen3_5": QWEN | {"layer_types": [LINEAR, FULL], "tie_word_embeddings": True},
    "qwen3_5_moe": QWEN | {
        "num_hidden_layers": 3, "layer_types": [LINEAR, LINEAR, FULL], "num_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64,
    },
    "glm5_next": MLA | SIGMOID | SPARSE | {
        "num_hidden_layers": 3, "layer_types": [LINEAR, "deepseek_sparse_attention", LINEAR],
        "mlp_layer_types": ["dense", "sparse", "sparse"], "n_routed_experts": 4, "num_experts_per_tok": 2,
        "linear_attn_config": KDA | {"gate_lower_bound": -5.0, "kda_layers": [0, 2], "full_attn_layers": [1]},
        "qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 10.0, "hc_mult": 4, "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20, "num_nextn_predict_layers": 1,
    },
    "kimi_k3": KIMI | {
        "num_hidden_layers": 3, "attn_res_block_size": 2, "hidden_act": "situ", "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0, "routed_expert_hidden_size": 32, "latent_moe_use_norm": True,
        "mla_use_output_gate": True, "num_shared_experts": 2, "routed_scaling_factor": 1.0,
        "linear_attn_config": KDA | {"kda_layers": [1, 2], "full_attn_layers": [3], "gate_lower_bound": -5.0,
                                     "use_full_rank_gate": True},
    },
}  # fmt: skip
BOUNDED, GROWTH = ("glm5_next", "kimi_k3"), 4  # their gates and ups are made large enough to reach the bounds


def randomise(model, name):
    """Rates and time steps span what these models are initialised with, so some heads forget slowly."""
    for key, tensor in model.state_dict().items():
        is_offset = name.startswith("qwen") and not key.endswith("linear_attn.norm.weight")
        if key.endswith("A_log"):
            tensor.uniform_(0.01 if name.startswith("qwen") else 1, 16).log_()
        elif key.endswith("dt_bias"):
            tensor.uniform_(math.log(1e-3), math.log(1e-1)).exp_().expm1_().log_()
        elif key.endswith(("_hc.base", "_hc.scale")):
            tensor.normal_(float(key.endswith("scale")), 2.0 if key.endswith("base") else 0.2)
        elif tensor.ndim == 1:
            tensor.normal_(float(key.endswith("norm.weight") and not is_offset), 0.2)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        if name in BOUNDED and "routed_expert" not in key:
            if any(part in key for part in ("gate_proj", "up_proj", ".w1.", ".w3.")):
                tensor *= GROWTH
            elif any(part in key for part in ("down_proj", ".w2.")):
                tensor /= GROWTH**2
        tensor.copy_(tensor.bfloat16())


def write_logits(folder, logits_of):
    tokens = np.random.default_rng(0).integers(256, size=TOKENS)
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits_of(torch.tensor(tokens[None]))[0].numpy())


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_with_transformers(folder, name, text):
    """Kimi Linear and the dense Qwen are language models alone, and the others have a vision tower."""
    kind, config = transformers.AutoModelForCausalLM, text | {"model_type": name}
    if name == "qwen3_5":
        config["model_type"] = "qwen3_5_text"
    elif name == "kimi_linear":
        config["model_max_length"] = config.pop("max_position_embeddings")
    else:
        kind = transformers.AutoModelForImageTextToText
        text = text | {"model_type": f"{name}_text"}
        config = {"model_type": name, "tie_word_embeddings": False, "text_config": text}
        config["vision_config"] = VISION | {"projection_intermediate_size": 8, "num_position_embeddings": 4}
    folder.mkdir()
    write_config(folder, config)
    model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
    randomise(model, name)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_config(folder, config)  # with the published keys, and not those that transformers derives from them
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    follow_the_configs_epsilon(model, text["rms_norm_eps"])
    write_logits(folder, lambda tokens: model(tokens).logits)

    stored = load_file(folder / "model.safetensors")
    tensors = {key: tensor for key, tensor in stored.items() if "visual." not in key}
    if len(tensors) < len(stored):  # one tensor stands for the tower, and one for the MTP layer
        mtp = "mtp.fc.weight" if name == "qwen3_5_moe" else "model.language_model.layers.3.eh_proj.weight"
        tensors |= {min(stored.keys() - tensors.keys()): torch.zeros(2), mtp: torch.zeros(2, 2)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class ShortConvolution(torch.nn.Conv1d):
    def __init__(self, hidden_size, kernel_size, activation):
        assert activation == "silu"
        padding = kernel_size - 1
        super().__init__(
            hidden_size, hidden_size, kernel_size, padding=padding, groups=hidden_size, bias=False
        )

    def forward(self, x, **_):
        return torch.nn.functional.silu(super().forward(x.mT)[..., : x.shape[1]].mT), None


def chunk_kda(q, k, v, g, beta, A_log, dt_bias, lower_bound, **_):
    """transformers' rule, with the bounded decay that it has for GLM 5.3 Flash."""
    sizes = {"linear_num_heads": q.shape[2], "linear_head_dim": q.shape[3], "hidden_size": 1}
    decay = glm.Glm5NextTextForgetGate(types.SimpleNamespace(**sizes, linear_lower_bound=lower_bound))
    decay.f_a_proj = decay.f_b_proj = torch.nn.Identity()
    decay.A_log, decay.dt_bias = A_log, dt_bias
    return kimi.recurrent_kimi_delta_attention(
        q, k, v, decay(g.flatten(2)), beta.sigmoid(), None, False, use_qk_l2norm_in_kernel=True
    )


def moonshots_module():
    """Its operations from `fla` run only on a GPU, so the above and transformers' norm stand in."""
    stand_ins = {
        "modules": {"FusedRMSNormGated": kimi.KimiLinearRMSNormGated, "ShortConvolution": ShortConvolution},
        "ops.kda": {"chunk_kda": chunk_kda, "fused_recurrent_kda": None},
        "ops.utils.index": {"prepare_cu_seqlens_from_mask": None, "prepare_lens_from_mask": None},
        "utils": {"tensor_cache": lambda function: function},
    }
    sys.modules |= {f"fla.{name}": types.SimpleNamespace(**parts) for name, parts in stand_ins.items()}
    sys.modules["moonshot"] = types.ModuleType("moonshot")
    sys.modules["moonshot"].__path__ = [os.environ["KIMI_K3_CODE"]]
    # It was written for transformers 4.56. These serve only to record outputs.
    transformers.utils.generic.OutputRecorder = lambda *_, **__: None
    transformers.utils.generic.check_model_inputs = lambda function: function
    module = importlib.import_module("moonshot.modeling_kimi_linear")
    module.create_causal_mask = lambda **_: torch.full((1, 1, TOKENS, TOKENS), -math.inf).triu(1)
    return module


def write_k3(folder, text):
    module = moonshots_module()
    model = module.KimiLinearForCausalLM(module.KimiLinearConfig(**text)).eval()
    model.config._attn_implementation = "eager"
    randomise(model, "kimi_k3")
    follow_the_configs_epsilon(model, text["rms_norm_eps"])
    scheme, tensors = preset_name_to_scheme("MXFP4A16", ["Linear"]), {}
    for key, tensor in model.state_dict().items():
        if ".experts." in key:
            groups = tensor.unflatten(1, (-1, 32))
            scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            packed = MXFP4PackedCompressor.compress({"weight": tensor, "weight_scale": scales}, scheme)
            tensor.copy_(MXFP4PackedCompressor.decompress(packed, scheme)["weight"])
            tensors |= {key.removesuffix("weight") + part: array for part, array in packed.items()}
        elif key.endswith("A_log"):  # the published one is padded to a head's width
            tensors[key] = torch.nn.functional.pad(tensor, (0, KDA["head_dim"] - len(tensor)))
        else:
            tensors[key] = tensor.bfloat16()
    folder.mkdir()
    write_logits(folder, lambda tokens: model.lm_head(model.model(tokens, use_cache=False).last_hidden_state))
    tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    tensors |= {f"{tower}.weight": torch.zeros(2) for tower in ("vision_tower.norm", "mm_projector.proj")}
    save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
    text = text | {"model_type": "kimi_linear"}
    text["quantization_config"] = {
        "quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["re:.*lm_head.*", "re:.*self_attn.*", "re:.*shared_experts.*",
                   r"re:.*mlp\.(gate|up|down)_proj.*"],
    }  # fmt: skip
    write_config(folder, {"model_type": "kimi_k3", "tie_word_embeddings": False, "text_config": text})


@torch.no_grad()
def main(names):
    for name in names:
        torch.manual_seed(0)
        folder, text = OUT / name, COMMON | MODELS[name] | {"dtype": "bfloat16"}
        shutil.rmtree(folder, ignore_errors=True)
        if name == "kimi_k3":
            write_k3(folder, text)
        else:
            write_with_transformers(folder, name, text)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
