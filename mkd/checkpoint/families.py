"""A model family is data: this turns each family's config.json into the one `ModelConfig`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mkd.checkpoint.fields import Fields
from mkd.checkpoint.names import Naming, any_of, eagle3_naming, expert_names, fused_names, mtp_naming
from mkd.checkpoint.rope import parse_rope, rope_settings
from mkd.checkpoint.windows import WindowedLayers, positions_and_windows
from mkd.config import (
    Eagle3,
    Experts,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LayerConfig,
    Mlp,
    ModelConfig,
)
from mkd.errors import CheckpointError
from mkd.text.chat.dialects import GLM, GRANITE, KIMI, QWEN, Dialect


@dataclass(frozen=True)
class Family:
    """What sets one `model_type` apart: its attention, its router, its defaults and its tensors' names."""

    attention: Literal["grouped", "latent", "sparse"]
    # mixtral: a softmax over the chosen experts. qwen: over all. Those of deepseek have shared experts too.
    router: Literal["none", "mixtral", "qwen", "deepseek_v2", "deepseek"]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for absent keys
    naming: Naming = field(default_factory=Naming)
    expert_width: str = "moe_intermediate_size"  # the key that gives it
    rotated_fraction: float = 1.0
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    biases_output: bool = True  # whether `attention_bias` covers the output projection
    has_multipliers: bool = False  # Granite's, for the embedding, attention, residuals and logits
    indexer_interleaves: bool = True  # whether its RoPE turns neighbours, and not the two halves
    windowed: WindowedLayers = "none"
    # Of tool calls. Qwen's is also that of most fine-tunes, whatever their architecture.
    dialects: tuple[Dialect, ...] = QWEN


_GRANITE = Naming(
    any_of(
        {"router": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight")},
        fused_names("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        fused_names("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        expert_names("block_sparse_moe"),
    )
)
_MIXTRAL = Naming(
    {"router": ("block_sparse_moe.gate.weight",), **expert_names("block_sparse_moe", "w1", "w3", "w2")}
)
_BESIDE_VISION = Naming(
    bodies=("language_model.model.", "model.language_model."), heads=("language_model.", "")
)
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GLM = {"rms_norm_eps": 1e-5}
_DEEPSEEK = {"n_group": 8, "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5}

FAMILIES = {
    "llama": Family("grouped", "none"),
    "mistral": Family("grouped", "none", {"sliding_window": 4096}, windowed="listed or all"),
    "qwen2": Family(
        "grouped", "none", _QWEN | {"attention_bias": True}, biases_output=False, windowed="listed or upper"
    ),
    "qwen3": Family(
        "grouped", "none", _QWEN | {"head_dim": 128}, qk_norm="each head", windowed="listed or upper"
    ),
    "granitemoe": Family(
        "grouped",
        "mixtral",
        {},
        _GRANITE,
        "intermediate_size",
        has_multipliers=True,
        dialects=(GRANITE, *QWEN),
    ),
    "mixtral": Family(
        "grouped",
        "mixtral",
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        _MIXTRAL,
        "intermediate_size",
        windowed="all",
    ),
    "olmoe": Family(
        "grouped", "qwen", {"rms_norm_eps": 1e-5}, expert_width="intermediate_size", qk_norm="all heads"
    ),
    "qwen3_moe": Family("grouped", "qwen", _QWEN, qk_norm="each head", windowed="all"),
    "glm4_moe": Family("grouped", "deepseek", _GLM, rotated_fraction=0.5, biases_output=False, dialects=GLM),
    "deepseek_v2": Family("latent", "deepseek_v2", {"routed_scaling_factor": 1.0, "n_shared_experts": 2}),
    "deepseek_v3": Family("latent", "deepseek", _DEEPSEEK, dialects=(KIMI, *QWEN)),
    "kimi_k2": Family("latent", "deepseek", dialects=(KIMI,)),
    "kimi_k25": Family("latent", "deepseek", naming=_BESIDE_VISION, dialects=(KIMI,)),
    "glm4_moe_lite": Family("latent", "deepseek", _GLM, dialects=GLM),
    "deepseek_v32": Family("sparse", "deepseek", _DEEPSEEK, indexer_interleaves=False),
    "glm_moe_dsa": Family("sparse", "deepseek", _GLM, dialects=GLM),
}


def text_section(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """Kimi K2.5 and later nest the language model beside a vision tower."""
    return Fields(raw).section("text_config") if raw.get("model_type") == "kimi_k25" else raw


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise CheckpointError(f"the architecture {name!r} is not supported; mkd runs {', '.join(FAMILIES)}")
    return parse_as(FAMILIES[name], name, raw)


def naming_of(config: ModelConfig) -> Naming:
    if isinstance(config.drafter, Eagle3):
        return eagle3_naming(len(config.drafter.taps))
    naming = FAMILIES[config.family].naming
    return mtp_naming(naming, config.drafter.target_layers) if config.drafter else naming


def parse_as(family: Family, name: str, raw: Mapping[str, Any]) -> ModelConfig:
    config = Fields({**family.defaults, **text_section(raw)})
    config.only("hidden_act", "silu", "swish")
    config.only("mlp_bias", False)
    rotation = Fields(rope_settings(Fields(text_section(raw)), family.defaults))

    hidden, layers = config.integer("hidden_size"), config.integer("num_hidden_layers")
    heads = config.integer("num_attention_heads")
    attentions: Sequence[GroupedAttention | LatentAttention]
    if family.attention == "grouped":
        attention = _grouped_attention(config, family, hidden, heads)
        config.only("rope_interleaved", False)
        rope, _ = parse_rope(rotation, attention.head_dim, False, family.rotated_fraction)
        softmax_scale = attention.head_dim**-0.5
        attentions = [attention] * layers
    else:
        latent = _latent_attention(config, family)
        rope, sharpening = parse_rope(rotation, latent.rope_dim, config.flag("rope_interleave", True), 1.0)
        softmax_scale = (latent.nope_dim + latent.rope_dim) ** -0.5 * sharpening
        selecting = _layers_that_select(config, layers) if latent.indexer else range(layers)
        attentions = [dataclasses.replace(latent, reuses_selection=n not in selecting) for n in range(layers)]
    mlp, experts = Mlp(config.integer("intermediate_size")), _experts(config, family)
    sparse = _layers_with_experts(config, family, layers)
    has_switch = "use_sliding_window" in family.defaults
    positions, windows = positions_and_windows(
        config, rotation, family.windowed, has_switch, is_sparse=family.attention == "sparse"
    )
    layer_configs = tuple(
        LayerConfig(attentions[n], rope, experts if experts and n in sparse else mlp, windows[n])
        for n in range(layers)
    )

    granite = config if family.has_multipliers else Fields({"attention_multiplier": softmax_scale})
    dtype = config.get("dtype", config.get("torch_dtype", raw.get("dtype", "bfloat16")))
    return ModelConfig(
        family=name,
        vocab=config.integer("vocab_size"),
        hidden=hidden,
        heads=heads,
        max_positions=positions,
        norm_eps=config.number("rms_norm_eps", family.defaults.get("rms_norm_eps", 1e-6)),
        softmax_scale=granite.number("attention_multiplier", 1.0),
        layer_configs=layer_configs,
        tied_head=Fields(raw).flag("tie_word_embeddings", config.flag("tie_word_embeddings")),
        stored_format="bf16" if dtype == "bfloat16" else "f32",
        embedding_scale=granite.number("embedding_multiplier", 1.0),
        residual_scale=granite.number("residual_multiplier", 1.0),
        logit_scale=1 / granite.number("logits_scaling", 1.0),
    )


def _grouped_attention(config: Fields, family: Family, hidden: int, heads: int) -> GroupedAttention:
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise CheckpointError(
            f"config.json has {heads} heads, which is no multiple of its {kv_heads} KV heads"
        )
    has_bias = config.flag("attention_bias")
    return GroupedAttention(
        kv_heads,
        head_dim=config.integer("head_dim", hidden // heads),
        qk_norm=config.flag("use_qk_norm", family.qk_norm != "none"),
        qkv_bias=has_bias,
        output_bias=has_bias and family.biases_output,
        norms_heads_together=family.qk_norm == "all heads",
        qkv_limit=config.number("clip_qkv") if config.get("clip_qkv") is not None else None,
    )


def _latent_attention(config: Fields, family: Family) -> LatentAttention:
    config.only("attention_bias", False)
    is_sparse = family.attention == "sparse"
    return LatentAttention(
        q_rank=config.integer("q_lora_rank") if is_sparse or config.get("q_lora_rank") else None,
        kv_rank=config.integer("kv_lora_rank"),
        nope_dim=config.integer("qk_nope_head_dim"),
        rope_dim=config.integer("qk_rope_head_dim"),
        value_dim=config.integer("v_head_dim"),
        indexer=_indexer(config, family) if is_sparse else None,
    )


def _indexer(config: Fields, family: Family) -> Indexer:
    config.only("rope_interleave", True)
    config.only("indexer_rope_interleave", family.indexer_interleaves)
    heads, head_dim, top_k = map(config.integer, ("index_n_heads", "index_head_dim", "index_topk"))
    return Indexer(heads, head_dim, top_k, family.indexer_interleaves)


def _layers_that_select(config: Fields, layers: int) -> tuple[int, ...]:
    listed = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    if config.get(listed):
        full = _layers_of_kind(config, listed, layers, ("full", "F"), ("shared", "S"))
    else:
        period = config.integer("index_topk_freq", 1)
        offset = config.integer("index_skip_topk_offset", 2, low=0)
        full = tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period == 0)
    if 0 not in full:
        raise CheckpointError("config.json gives the first layer a shared indexer, with none to share")
    return full


def _layers_of_kind(
    config: Fields, name: str, layers: int, wanted: tuple[str, ...], others: tuple[str, ...]
) -> tuple[int, ...]:
    kinds = config.get(name)
    if (
        not isinstance(kinds, list | str)
        or len(kinds) != layers
        or any(k not in wanted + others for k in kinds)
    ):
        raise CheckpointError(f"config.json's {name} must say {wanted[0]} or {others[0]} for {layers} layers")
    return tuple(layer for layer, kind in enumerate(kinds) if kind in wanted)


def _layers_with_experts(config: Fields, family: Family, layers: int) -> Sequence[int]:
    if family.router == "none":
        return ()
    if family.router == "mixtral":
        return range(layers)
    if family.router == "qwen":
        period, dense = config.integer("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
        return [layer for layer in range(layers) if (layer + 1) % period == 0 and layer not in dense]
    config.only("moe_layer_freq", 1)
    if config.get("mlp_layer_types"):
        return _layers_of_kind(config, "mlp_layer_types", layers, ("sparse",), ("dense",))
    return range(config.integer("first_k_dense_replace", low=0), layers)


def _experts(config: Fields, family: Family) -> Experts | None:
    if family.router == "none":
        return None
    count_field = next((n for n in ("n_routed_experts", "num_experts") if config.get(n)), "num_local_experts")
    count, top_k = config.integer(count_field), config.integer("num_experts_per_tok")
    has_groups = family.router == "deepseek" or config.get("topk_method") == "group_limited_greedy"
    groups, top_groups = (config.integer(name, 1) if has_groups else 1 for name in ("n_group", "topk_group"))
    if count % groups or top_groups > groups or top_k > count // groups * top_groups:
        raise CheckpointError(
            f"config.json picks {top_k} of {count} experts from {top_groups} of {groups} groups"
        )
    width = config.integer(family.expert_width)
    if family.router == "mixtral":
        return Experts(count, top_k, width)
    if family.router == "qwen":
        return Experts(count, top_k, width, normalise=config.flag("norm_topk_prob"))

    is_v2 = family.router == "deepseek_v2"
    if is_v2:
        config.only("topk_method", "greedy", "group_limited_greedy")
        # transformers, vLLM and DeepSeek's code each read True their own way.
        config.only("norm_topk_prob", False)
    else:
        config.only("topk_method", "noaux_tc")
    config.only("scoring_func", "softmax" if is_v2 else "sigmoid")
    return Experts(
        count,
        top_k,
        width,
        shared_width=width * config.integer("n_shared_experts", 0, low=0),
        scoring="softmax" if is_v2 else "sigmoid",
        normalise=config.flag("norm_topk_prob", not is_v2),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        top_groups=top_groups,
    )
