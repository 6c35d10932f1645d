"""A model family is data: this turns each family's config.json into the one `ModelConfig`."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mkd.checkpoint import names
from mkd.checkpoint.feed_forward import Router, feed_forwards
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.names import Naming, eagle3_naming, mtp_naming
from mkd.checkpoint.recurrent import Recurrence, recurrent_layers
from mkd.checkpoint.rope import parse_rope, rope_settings
from mkd.checkpoint.windows import WindowedLayers, positions_and_windows
from mkd.config import (
    AttentionResiduals,
    Eagle3,
    GroupedAttention,
    HyperConnections,
    Indexer,
    LatentAttention,
    LayerConfig,
    ModelConfig,
    Rope,
)
from mkd.errors import CheckpointError
from mkd.text.chat.dialects import GLM, GRANITE, KIMI, QWEN, Dialect


@dataclass(frozen=True)
class Family:
    """What sets one `model_type` apart: its attention, its router, its defaults and its tensors' names."""

    attention: Literal["grouped", "latent", "sparse"]
    router: Router
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for absent keys
    naming: Naming = field(default_factory=Naming)
    expert_width: str = "moe_intermediate_size"  # the key that gives it
    rotated_fraction: float = 1.0  # of a head; 0 where there is no RoPE
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    biases_output: bool = True  # whether `attention_bias` covers the output projection
    has_multipliers: bool = False  # Granite's, for the embedding, attention, residuals and logits
    indexer_interleaves: bool = True  # whether its RoPE turns neighbours, and not the two halves
    windowed: WindowedLayers = "none"
    recurrence: Recurrence = "none"
    gates_attention: bool = False
    is_nested: bool = False  # in `text_config`, beside a vision tower
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own keys, by the usual ones
    # Of tool calls. Qwen's is also that of most fine-tunes, whatever their architecture.
    dialects: tuple[Dialect, ...] = QWEN


_NO_ROPE = Rope(())
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GLM = {"rms_norm_eps": 1e-5}
_DEEPSEEK = {"n_group": 8, "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5}

_KIMI_LINEAR = Family(
    "latent",
    "deepseek",
    {"rms_norm_eps": 1e-5},
    names.KIMI_LINEAR,
    rotated_fraction=0,
    recurrence="kimi",
    spellings={
        "max_position_embeddings": "model_max_length",
        "n_group": "num_expert_group",
        "n_shared_experts": "num_shared_experts",
        "norm_topk_prob": "moe_renormalize",
        "num_experts_per_tok": "num_experts_per_token",
    },
    dialects=(KIMI,),
)
_QWEN3_5 = Family(
    "grouped",
    "none",
    {"head_dim": 256},
    names.QWEN3_5,
    rotated_fraction=0.25,
    qk_norm="each head",
    recurrence="qwen",
    gates_attention=True,
)
_QWEN3_5_MOE = dataclasses.replace(_QWEN3_5, router="qwen3_5")
_GLM5_NEXT = Family(
    "sparse",
    "deepseek",
    _GLM | {"swiglu_limit": 10.0, "hc_mult": 4, "index_kpool": 16, "n_shared_experts": 1},
    names.GLM5_NEXT,
    rotated_fraction=0,
    recurrence="glm",
    dialects=GLM,
)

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
        names.GRANITE,
        "intermediate_size",
        has_multipliers=True,
        dialects=(GRANITE, *QWEN),
    ),
    "mixtral": Family(
        "grouped",
        "mixtral",
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        names.MIXTRAL,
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
    "kimi_k25": Family("latent", "deepseek", naming=names.BESIDE_VISION, is_nested=True, dialects=(KIMI,)),
    "glm4_moe_lite": Family("latent", "deepseek", _GLM, dialects=GLM),
    "deepseek_v32": Family("sparse", "deepseek", _DEEPSEEK, indexer_interleaves=False),
    "glm_moe_dsa": Family("sparse", "deepseek", _GLM, dialects=GLM),
    "kimi_linear": _KIMI_LINEAR,
    "kimi_k3": dataclasses.replace(_KIMI_LINEAR, naming=names.KIMI_K3, is_nested=True),
    "qwen3_5": dataclasses.replace(_QWEN3_5, is_nested=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": dataclasses.replace(_QWEN3_5_MOE, is_nested=True),
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "glm5_next": dataclasses.replace(_GLM5_NEXT, is_nested=True),
    "glm5_next_text": _GLM5_NEXT,
}


def text_section(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings."""
    family = FAMILIES.get(str(raw.get("model_type")))
    return Fields(raw).section("text_config") if family and family.is_nested else raw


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
    text = text_section(raw)
    respelt = {usual: text[own] for usual, own in family.spellings.items() if text.get(own) is not None}
    config = Fields({**family.defaults, **respelt, **text})
    rotation = Fields(rope_settings(Fields(text), family.defaults))

    hidden, layers = config.integer("hidden_size"), config.integer("num_hidden_layers")
    heads = config.integer("num_attention_heads")
    recurrent = recurrent_layers(config, family.recurrence, layers)
    attentions: Sequence[GroupedAttention | LatentAttention]
    if family.attention == "grouped":
        attention = _grouped_attention(config, family, hidden, heads)
        config.only("rope_interleaved", False)
        rope, _ = parse_rope(rotation, attention.head_dim, False, family.rotated_fraction)
        softmax_scale = attention.head_dim**-0.5
        attentions = [attention] * layers
    else:
        latent = _latent_attention(config, family)
        rope, sharpening = _NO_ROPE, 1.0
        if family.rotated_fraction:
            rope, sharpening = parse_rope(rotation, latent.rope_dim, config.flag("rope_interleave", True), 1)
        softmax_scale = (latent.nope_dim + latent.rope_dim) ** -0.5 * sharpening
        selecting = _layers_that_select(config, layers, recurrent) if latent.indexer else range(layers)
        attentions = [dataclasses.replace(latent, reuses_selection=n not in selecting) for n in range(layers)]
    mlps = feed_forwards(config, family.router, family.expert_width, layers)
    has_switch = "use_sliding_window" in family.defaults
    positions, windows = positions_and_windows(
        config, rotation, family.windowed, has_switch, family.attention == "sparse", bool(recurrent)
    )
    layer_configs = tuple(
        LayerConfig(
            recurrent.get(n, attentions[n]),
            _NO_ROPE if n in recurrent else rope,
            mlps[n],
            windows[n],
            _residual(config, family, n),
        )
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
    config.only("attn_output_gate", family.gates_attention)
    return GroupedAttention(
        kv_heads,
        head_dim=config.integer("head_dim", hidden // heads),
        qk_norm=config.flag("use_qk_norm", family.qk_norm != "none"),
        qkv_bias=has_bias,
        output_bias=has_bias and family.biases_output,
        norms_heads_together=family.qk_norm == "all heads",
        qkv_limit=config.optional_number("clip_qkv"),
        gates_output=family.gates_attention,
    )


def _latent_attention(config: Fields, family: Family) -> LatentAttention:
    config.only("attention_bias", False)
    config.only("mla_use_nope", not family.rotated_fraction)
    is_sparse = family.attention == "sparse"
    return LatentAttention(
        q_rank=config.integer("q_lora_rank") if is_sparse or config.get("q_lora_rank") else None,
        kv_rank=config.integer("kv_lora_rank"),
        nope_dim=config.integer("qk_nope_head_dim"),
        rope_dim=config.integer("qk_rope_head_dim", low=1 if family.rotated_fraction else 0),
        value_dim=config.integer("v_head_dim"),
        indexer=_indexer(config, family) if is_sparse else None,
        gates_output=config.flag("mla_use_output_gate"),
    )


def _indexer(config: Fields, family: Family) -> Indexer:
    config.only("rope_interleave", True)
    config.only("indexer_rope_interleave", family.indexer_interleaves)
    heads, head_dim, top_k = map(config.integer, ("index_n_heads", "index_head_dim", "index_topk"))
    config.only("index_kpool_compress", True)
    config.only("index_kpool_always_select_tail", True)
    pool = config.integer("index_kpool", 1, low=2 if "index_kpool" in family.defaults else 1)
    if pool > 1 and family.rotated_fraction:
        raise CheckpointError("config.json sets index_kpool, which mkd does not support beside RoPE")
    if top_k % pool:
        raise CheckpointError(f"config.json's index_topk, {top_k}, is no multiple of its index_kpool, {pool}")
    return Indexer(heads, head_dim, top_k, family.indexer_interleaves, pool)


def _residual(config: Fields, family: Family, layer: int) -> HyperConnections | AttentionResiduals | None:
    if "hc_mult" in family.defaults:
        config.only("mhc", True)
        iterations, eps = config.integer("hc_sinkhorn_iters", 20), config.number("hc_eps", 1e-6)
        return HyperConnections(config.integer("hc_mult"), iterations, eps)
    if block := config.optional_integer("attn_res_block_size"):
        return AttentionResiduals(starts_block=layer % block == 0)
    return None


def _layers_that_select(config: Fields, layers: int, recurrent: Container[int]) -> tuple[int, ...]:
    listed = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    if config.get(listed):
        full = config.layers_of_kind(listed, layers, ("full", "F"), ("shared", "S"))
    else:
        period = config.integer("index_topk_freq", 1)
        offset = config.integer("index_skip_topk_offset", 2, low=0)
        full = tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period == 0)
    if min(layer for layer in range(layers) if layer not in recurrent) not in full:
        raise CheckpointError("config.json gives the first layer a shared indexer, with none to share")
    return full
