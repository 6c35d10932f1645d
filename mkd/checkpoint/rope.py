"""Rotary frequencies from config.json: plain, linear, Llama 3 or YaRN."""

import math

import numpy as np

from mkd.checkpoint.fields import Fields
from mkd.config import Rope
from mkd.errors import CheckpointError


def parse_rope(config: Fields, head_dim: int, interleaved: bool, rotated_share: float) -> tuple[Rope, float]:
    """The rotation, and the factor by which YaRN sharpens the softmax of latent attention."""
    rope = Fields(config.section("rope_scaling") or config.section("rope_parameters"))
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.number("rope_theta", config.get("rope_theta", 10000.0))
    width = int(
        head_dim * rope.number("partial_rotary_factor", config.get("partial_rotary_factor", rotated_share))
    )
    if width % 2 or not 0 < width <= head_dim:
        raise CheckpointError(f"config.json asks for RoPE on {width} of {head_dim} columns")
    # Float32, as in training: at long positions a more exact frequency is a different angle.
    frequencies = 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    magnitude = sharpening = 1.0
    if kind == "default":
        pass
    elif kind == "linear":
        frequencies /= rope.number("factor")
    elif kind in ("llama3", "yarn"):
        original = rope.integer("original_max_position_embeddings", config.integer("max_position_embeddings"))
        factor = rope.number("factor", config.integer("max_position_embeddings") / original)
        if kind == "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * frequencies / (2 * math.pi)
            stretched = 1 - np.clip((turns - low) / (high - low), 0, 1)
        else:
            stretched = _yarn_ramp(rope, width, theta, original)
            magnitude, sharpening = _yarn_gains(rope, factor)
        frequencies = frequencies / factor * stretched + frequencies * (1 - stretched)
    else:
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
