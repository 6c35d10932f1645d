"""Recurrent layers from config.json: which they are, and each family's form of the gated delta rule."""

from typing import Literal

from mkd.base import validate
from mkd.checkpoint.fields import Fields
from mkd.config import DeltaAttention
from mkd.errors import CheckpointError

Recurrence = Literal["none", "kimi", "glm", "qwen"]  # GLM has Kimi's rule, with other defaults

LINEAR = "linear_attention"  # in `layer_types`
_SECTION = "linear_attn_config"
# The section's keys that transformers also saves beside it, under these names.
_SAVED_AS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_KNOWN = {*_SAVED_AS, "kda_layers", "full_attn_layers", "use_full_rank_gate", "safe_gate"}
_GLM_LOWER_BOUND = -5.0


def recurrent_layers(config: Fields, kind: Recurrence, layers: int) -> dict[int, DeltaAttention]:
    if kind == "none":
        return {}
    shape = _gated_delta_net(config) if kind == "qwen" else _kimi_delta_attention(config, kind)
    found = _which_layers(config, kind, layers)
    if len(found) == layers:
        raise CheckpointError("config.json makes every layer recurrent; mkd needs one that attends")
    return dict.fromkeys(found, shape)


def _gated_delta_net(config: Fields) -> DeltaAttention:
    heads, key_heads = config.integer("linear_num_value_heads"), config.integer("linear_num_key_heads")
    if heads % key_heads:
        raise CheckpointError(
            f"config.json's linear_num_value_heads, {heads}, is no multiple of its {key_heads} key heads"
        )
    config.only("output_gate_type", "silu", "swish")
    return DeltaAttention(
        heads,
        key_heads,
        key_dim=config.integer("linear_key_head_dim"),
        value_dim=config.integer("linear_value_head_dim"),
        conv_width=config.integer("linear_conv_kernel_dim", 4, low=2),
        gate_activation="silu",
    )


def _kimi_delta_attention(config: Fields, kind: Recurrence) -> DeltaAttention:
    given = config.section(_SECTION)
    if unknown := sorted(given.keys() - _KNOWN):
        raise CheckpointError(f"config.json's {_SECTION} sets {unknown[0]}, which mkd does not support")
    section = Fields({name: config.get(saved) for name, saved in _SAVED_AS.items()} | given)
    section.only("safe_gate", True)
    floor = section.get("gate_lower_bound", _GLM_LOWER_BOUND if kind == "glm" else None)
    if floor is not None:
        floor = validate.number("config.json's gate_lower_bound", floor, -1e4, -1e-4, CheckpointError)
    heads, width = section.integer("num_heads"), section.integer("head_dim")
    return DeltaAttention(
        heads,
        heads,
        key_dim=width,
        value_dim=width,
        conv_width=section.integer("short_conv_kernel_size", 4, low=2),
        decay_rank=width,
        log_decay_floor=floor,
        gate_rank=None if section.flag("use_full_rank_gate") else width,
    )


def _which_layers(config: Fields, kind: Recurrence, layers: int) -> list[int]:
    listed = _listed_layers(Fields(config.section(_SECTION)), int(kind == "kimi"), layers)
    if types := config.texts("layer_types"):
        if len(types) != layers:
            raise CheckpointError(f"config.json's layer_types has {len(types)} entries for {layers} layers")
        typed = [layer for layer, one in enumerate(types) if one == LINEAR]
        if listed not in (None, typed):
            raise CheckpointError("config.json's layer_types and kda_layers differ; remove the wrong one")
        return typed
    if listed is not None:
        return listed
    if kind == "kimi":
        raise CheckpointError("config.json has neither layer_types nor kda_layers")
    period = config.integer("full_attention_interval", 4)
    return [layer for layer in range(layers) if (layer + 1) % period]


def _listed_layers(section: Fields, first: int, layers: int) -> list[int] | None:
    """Kimi's lists count from 1, and GLM's from 0."""
    recurrent, others = section.get("kda_layers"), section.get("full_attn_layers", [])
    if recurrent is None:
        return None
    numbers = range(first, first + layers)
    both = recurrent + others if isinstance(recurrent, list) and isinstance(others, list) else []
    if len(both) != layers or any(number not in both for number in numbers):
        raise CheckpointError(
            f"config.json's kda_layers and full_attn_layers must between them list each layer "
            f"from {first} to {numbers[-1]} once"
        )
    return [number - first for number in numbers if number in recurrent]
