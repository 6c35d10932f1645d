"""What vLLM 0.36 and SGLang 1.0 ask of a compressed-tensors folder, beyond what the format does.

They join some matrices into one module, find each module's scheme by a name of their own, and pass over
tensors that they do not know. So a folder that is valid can still load wrongly, with no error.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mkd.config import ModelConfig, Precision
from mkd.convert.compressed import Scheme
from mkd.errors import OptionError
from mkd.formats import WeightFormat
from mkd.formats.weights import INT4_GROUPS, BuiltIn, Float, Fp8, Nvfp4
from mkd.model.inventory import Tensor, inventory

# Both choose a model's code by this, and not by its model_type.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
}

# Matrices whose rows are joined into one, in this order.
_JOINED = (
    ("q", "k", "v"),
    ("q_down", "kv_down"),
    ("gate", "up"),
    ("shared_gate", "shared_up"),
    ("expert_gate", "expert_up"),
    ("k_up", "v_up"),
)
_SHARED = ("shared_gate", "shared_up", "shared_down")
# The other names under which a module's scheme is looked up.
_ALIASES = (
    (r"\.k_proj$", ".qkv_proj"),
    (r"\.q_a_proj$", ".fused_qkv_a_proj"),
    (r"\.q_a_proj$", ".fused_qkv_a_proj_with_mqa"),
    (r"(?<!\})\.gate_proj$", ".gate_up_proj"),
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.w2$", ".down_proj"),
)

Fused = tuple[Tensor, ...]  # matrices that the engines load as one
Module = tuple[Fused, ...]  # what takes one scheme


def modules(config: ModelConfig, precision: Precision) -> list[Module]:
    """Every tensor, in the inventory's order as far as the modules allow."""
    expert_formats = defaultdict(set)
    for tensor in inventory(config):
        if tensor.is_expert or tensor.name in _SHARED:
            expert_formats[tensor.layer].add(tensor.format(config, precision))
    found: dict[tuple[int | None, str], dict[str, list[Tensor]]] = {}
    for tensor in inventory(config):
        leader = next((names[0] for names in _JOINED if tensor.name in names), tensor.name)
        routes_shared = len(expert_formats[tensor.layer]) == 1 or always_routes_shared_experts(config)
        is_routed = tensor.is_expert or (tensor.name in _SHARED and routes_shared)
        module = found.setdefault((tensor.layer, "experts" if is_routed else leader), {})
        module.setdefault(leader, []).append(tensor)
    return [tuple(map(tuple, module.values())) for module in found.values()]


def always_routes_shared_experts(config: ModelConfig) -> bool:
    """SGLang runs a shared expert as one more routed expert. In other families, not if it is unquantised."""
    return config.family == "glm4_moe" and bool(config.experts and config.experts.shared_width)


def require_loadable(config: ModelConfig, module: Module, precision: Precision) -> None:
    first, *others = (tensor for joined in module for tensor in joined)
    format = first.format(config, precision)
    if why_only_wide(first, format):
        return
    for other in others:
        its = other.format(config, precision)
        if its != format and not (isinstance(its, Float) and isinstance(format, Float)):
            who = "SGLang loads" if other.name in _SHARED else "vLLM and SGLang load"
            raise OptionError(
                f"{who} {first.path} and {other.path} as one module, so they cannot be exported in "
                f"{_spelt(format, its)} and {_spelt(its, format)}; give them one format with an override"
            )
    if first.is_expert and isinstance(format, Fp8) and precision.activations != "auto":
        raise OptionError(
            f"vLLM and SGLang run {first.path} in fp8 only with FP8 activations, and not with "
            f"{precision.activations}; set activations to auto, or give the experts another format"
        )


def _spelt(format: WeightFormat, beside: WeightFormat) -> str:
    if isinstance(format, BuiltIn) and format.name == beside.name:
        return f"{format} with blocks of {format.block[0]} x {format.block[1]}"
    return str(format)


def why_only_wide(tensor: Tensor, format: WeightFormat) -> str | None:
    """Of the module that starts with `tensor`, if it loads only unquantised."""
    if tensor.name == "head":
        return "the engines load few quantised heads, and none in FP8 blocks"
    if tensor.name == "index_k":
        return "SGLang joins it to an unquantised matrix"
    if tensor.name in _SHARED:
        return "SGLang would take a quantised shared expert for a routed one, whose format differs"
    if tensor.name == "q_down" and isinstance(format, Nvfp4):
        return "SGLang cannot join their NVFP4 scales"
    return None


def why_no_kernel(module: Module, scheme: Scheme) -> str | None:
    weights = scheme["weights"]
    if weights["strategy"] == "block" and not scheme["input_activations"]:
        return "SGLang runs FP8 in blocks only with FP8 activations"
    if weights["strategy"] == "block" and not fills_blocks(module, weights["block_structure"]):
        return "their shapes do not fill whole FP8 blocks"
    if weights["strategy"] == "group" and weights["group_size"] not in INT4_GROUPS:
        return f"the engines have no kernels for groups of {weights['group_size']}"
    return None


def fills_blocks(module: Module, block: tuple[int, int]) -> bool:
    """Activations are rounded in whole blocks, and no block may span two of the joined matrices."""
    rows, columns = block
    inner = [tensor for joined in module for tensor in joined[:-1]]
    return all(tensor.shape[-2] % rows == 0 for tensor in inner) and all(
        tensor.shape[-1] % columns == 0 for joined in module for tensor in joined
    )


def looked_up_as(module: str) -> Iterator[str]:
    yield module
    for ending, other in _ALIASES:
        if re.search(ending, module):
            yield re.sub(ending, other, module)


def kv_scale_names(config: ModelConfig, letter: str) -> Sequence[str]:
    """Below `self_attn`. Each of SGLang's families looks in a place of its own."""
    usual, direct = f"{letter}_scale", f"attn.{letter}_scale"
    if config.is_latent:
        return [f"{letter}_proj.{usual}"]
    if config.family == "olmoe":  # where the usual name, which is transformers' too, is an error
        return [direct]
    return [usual, direct] if config.family in ("qwen2", "granitemoe", "mixtral") else [usual]


def why_fp8_cache_differs(config: ModelConfig, scales: Mapping[str, float]) -> str | None:
    """How an engine's FP8 cache would be worse than mkd's."""
    if config.is_latent:
        return "compressed-tensors has one scale for a latent and its rotary part, and vLLM does not load it"
    if any(tensor.name == "k_bias" for tensor in inventory(config)):
        return "neither engine centres keys, so large biases would use up FP8's precision"
    if config.family in ("qwen3", "qwen3_moe", "glm4_moe") and set(scales.values()) - {1.0}:
        return f"SGLang does not load KV scales for {config.family}"
    return None if scales else "the checkpoint has no KV scales, and the engines would use 1"
