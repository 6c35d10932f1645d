"""Each layer's dense MLP or experts, from config.json."""

from collections.abc import Sequence
from typing import Literal

from mkd.activation import Activation
from mkd.checkpoint.fields import Fields
from mkd.config import Experts, Mlp
from mkd.errors import CheckpointError

# mixtral: a softmax over the chosen experts. qwen: over all. The later ones have shared experts too.
Router = Literal["none", "mixtral", "qwen", "qwen3_5", "deepseek_v2", "deepseek"]


def feed_forwards(config: Fields, router: Router, expert_width: str, layers: int) -> list[Mlp | Experts]:
    """`expert_width` is the key that gives it."""
    activation = _activation(config)
    experts = None if router == "none" else _experts(config, router, config.integer(expert_width), activation)
    sparse = _layers_with_experts(config, router, layers)
    return [
        experts if experts and layer in sparse else Mlp(config.integer("intermediate_size"), activation)
        for layer in range(layers)
    ]


def _activation(config: Fields) -> Activation:
    config.only("hidden_act", "silu", "swish", "situ")
    config.only("mlp_bias", False)
    if config.get("hidden_act") != "situ":
        return Activation(clamp=config.optional_number("swiglu_limit"))
    return Activation(
        gate_cap=config.number("activation_situ_beta", 1.0),
        up_cap=config.optional_number("activation_situ_linear_beta"),
    )


def _layers_with_experts(config: Fields, router: Router, layers: int) -> Sequence[int]:
    if router == "none":
        return ()
    if router == "qwen3_5":
        config.only("mlp_only_layers", [])
        config.only("decoder_sparse_step", 1)
    if router in ("mixtral", "qwen3_5"):
        return range(layers)
    if router == "qwen":
        period, dense = config.integer("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
        return [layer for layer in range(layers) if (layer + 1) % period == 0 and layer not in dense]
    config.only("moe_layer_freq", 1)
    if config.get("mlp_layer_types"):
        return config.layers_of_kind("mlp_layer_types", layers, ("sparse",), ("dense",))
    return range(config.integer("first_k_dense_replace", low=0), layers)


def _experts(config: Fields, router: Router, width: int, activation: Activation) -> Experts:
    count_field = next((n for n in ("n_routed_experts", "num_experts") if config.get(n)), "num_local_experts")
    count, top_k = config.integer(count_field), config.integer("num_experts_per_tok")
    has_groups = router == "deepseek" or config.get("topk_method") == "group_limited_greedy"
    groups, top_groups = (config.integer(name, 1) if has_groups else 1 for name in ("n_group", "topk_group"))
    if count % groups or top_groups > groups or top_k > count // groups * top_groups:
        raise CheckpointError(
            f"config.json picks {top_k} of {count} experts from {top_groups} of {groups} groups"
        )
    if router == "mixtral":
        return Experts(count, top_k, width, activation=activation)
    if router == "qwen":
        return Experts(count, top_k, width, normalise=config.flag("norm_topk_prob"), activation=activation)
    if router == "qwen3_5":
        config.only("norm_topk_prob", True)
        shared_width = config.integer("shared_expert_intermediate_size")
        return Experts(count, top_k, width, shared_width, activation=activation, gates_shared=True)

    is_v2 = router == "deepseek_v2"
    if is_v2:
        config.only("topk_method", "greedy", "group_limited_greedy")
        # transformers, vLLM and DeepSeek's code each read True their own way.
        config.only("norm_topk_prob", False)
    else:
        config.only("topk_method", "noaux_tc")
    for name in ("scoring_func", "moe_router_activation_func"):
        config.only(name, "softmax" if is_v2 else "sigmoid")
    latent_width = config.optional_integer("routed_expert_hidden_size")
    if latent_width and not config.flag("latent_moe_use_norm"):
        raise CheckpointError("mkd supports routed_expert_hidden_size only with latent_moe_use_norm")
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
        activation=activation,
        latent_width=latent_width,
    )
