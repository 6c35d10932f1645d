"""Rotary frequencies from config.json: plain, linear, Llama 3 or YaRN."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mkd.checkpoint.fields import Fields
from mkd.config import Rope
from mkd.errors import CheckpointError, warn_once

_ORIGINAL = "original_max_position_embeddings"
ALSO_AT_THE_TOP = ("rope_theta", "partial_rotary_factor", _ORIGINAL)

_Found = dict[str, tuple[str, Any]]  # each value with the key that gave it


def rope_settings(config: Fields, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every spelling gathered into one `rope_parameters`, with transformers' precedence.

    transformers drops all of `rope_parameters` once `rope_scaling` is added, its theta included. Here the two
    are merged, so they must agree.
    """
    old, new = _section(config, "rope_scaling"), _section(config, "rope_parameters")
    has_both = bool(old and new)
    if "rope_type" in old and new.get("rope_type", ("", None))[1] == "default":
        del new["rope_type"]  # scaling was added to a model that had none
    for name in sorted(old.keys() & new.keys()):
        _require_same(old[name], new[name])
    found = new | old
    for name in ALSO_AT_THE_TOP:
        if (value := config.get(name)) is None:
            continue
        top, inner = (name, value), found.get(name, (name, value))
        if has_both:
            _require_same(top, inner)
        found[name] = top if name == _ORIGINAL else inner
        if inner[1] != value:
            warn_once(f"{_both(top, inner)}; as transformers does, mkd reads {found[name][0]}")
    settings = {"rope_type": "default", "rope_theta": defaults.get("rope_theta", 10000.0)}
    settings |= {name: value for name, (_, value) in found.items()}
    if settings["rope_type"] in ("llama3", "yarn"):
        positions = config.integer("max_position_embeddings")
        original = settings[_ORIGINAL] = Fields(settings).integer(_ORIGINAL, positions)
        settings.setdefault("factor", positions / original)
    return settings


def has_rope_by_layer_type(config: Fields) -> bool:
    sections = config.section("rope_scaling"), config.section("rope_parameters")
    return any(isinstance(value, dict) for section in sections for value in section.values())


def _section(config: Fields, key: str) -> _Found:
    section = config.section(key)
    if by_layer_type := [name for name, value in section.items() if isinstance(value, dict)]:
        used = set(config.texts("layer_types")) or {"full_attention"}
        if len(used) > 1 or not used <= set(by_layer_type):
            raise CheckpointError(
                f"config.json's {key} has settings for {' and '.join(by_layer_type)}, and its layers are "
                f"{' and '.join(sorted(used))}; mkd needs one RoPE for all layers"
            )
        (layer_type,) = used
        key, section = f"{key}.{layer_type}", section[layer_type]
    found = {name: (f"{key}.{name}", value) for name, value in section.items() if value is not None}
    if older := found.pop("type", None):
        _require_same(older, found.setdefault("rope_type", older))
    return found


def _both(first: tuple[str, Any], second: tuple[str, Any]) -> str:
    return f"config.json sets {first[0]} to {first[1]!r} but {second[0]} to {second[1]!r}"


def _require_same(first: tuple[str, Any], second: tuple[str, Any]) -> None:
    if first[1] != second[1]:
        raise CheckpointError(f"{_both(first, second)}; remove the one that is wrong")


def stretched_positions(rope: Fields) -> int:
    """The context that YaRN gives, or 0. Qwen's recipe adds it and leaves max_position_embeddings alone."""
    return int(rope.number("factor") * rope.integer(_ORIGINAL)) if rope.get("rope_type") == "yarn" else 0


def parse_rope(rope: Fields, head_dim: int, interleaved: bool, rotated_fraction: float) -> tuple[Rope, float]:
    """The rotation, and the factor by which YaRN sharpens the softmax of latent attention."""
    kind, theta = rope.get("rope_type"), rope.number("rope_theta")
    width = int(head_dim * rope.number("partial_rotary_factor", rotated_fraction))
    if width % 2 or not 0 < width <= head_dim:
        raise CheckpointError(f"config.json asks for RoPE on {width} of {head_dim} columns")
    # Float32, as in training: at long positions a more exact frequency is a different angle.
    frequencies = 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    magnitude = sharpening = 1.0
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind in ("llama3", "yarn"):
        original, factor = rope.integer(_ORIGINAL), rope.number("factor")
        if kind == "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * frequencies / (2 * math.pi)
            stretched = 1 - np.clip((turns - low) / (high - low), 0, 1)
        else:
            stretched = _yarn_ramp(rope, width, theta, original)
            magnitude, sharpening = _yarn_gains(rope, factor)
        frequencies = frequencies / factor * stretched + frequencies * (1 - stretched)
    elif kind != "default":
        raise CheckpointError(f"RoPE scaling {kind!r} is not supported; linear, llama3 and yarn are")
    return Rope(tuple(map(float, frequencies)), magnitude, interleaved), sharpening


def _yarn_ramp(rope: Fields, width: int, theta: float, original: int) -> np.ndarray:
    """How far each pair is stretched: fast ones not at all, slow ones by the whole factor."""

    def pair_turning(turns: float) -> float:
        return width * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_turning(rope.get("beta_fast") or 32), pair_turning(rope.get("beta_slow") or 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)


def _yarn_gains(rope: Fields, factor: float) -> tuple[float, float]:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    rotated, everywhere = rope.get("mscale"), rope.get("mscale_all_dim", 0)
    magnitude = gain(rotated) / gain(everywhere) if rotated and everywhere else gain(1)
    return rope.number("attention_factor", magnitude), gain(everywhere) ** 2
