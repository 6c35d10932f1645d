"""Readying KV for a narrow cache: a scale for FP8, and a centre and a balance for the integer formats."""

import math

import jax.numpy as jnp
import numpy as np

from mkd.backends import xla
from mkd.config import Rope
from mkd.formats.codes import FP8_MAX

# Other text will have larger values than the sample. FP8 has fifteen octaves, so three are cheap.
_HEADROOM = 8
_FAR_POSITIONS = 8192  # over which RoPE's turning is averaged
_MOST_IMBALANCE = 8


def fp8_scale(values: np.ndarray) -> float:
    """A power of two changes only the exponent, so it adds no rounding of its own."""
    wanted = float(np.abs(values).max()) * _HEADROOM / FP8_MAX or 1.0
    return 2.0 ** math.ceil(math.log2(wanted))


def at_far_positions(vectors: np.ndarray, rope: Rope, first_column: int = 0) -> np.ndarray:
    """[tokens, heads, width], each token turned on by a random number of positions.

    The sample's rows are short. A column that RoPE turns slowly would show a mean that it later loses.
    """
    positions = np.random.default_rng(0).integers(_FAR_POSITIONS, size=(len(vectors), 1, 1))
    angles = (positions * np.array(rope.frequencies)).astype(np.float32)
    turned = xla.rotate(jnp.asarray(vectors[..., first_column:]), jnp.cos(angles), jnp.sin(angles), False)
    return np.concatenate([vectors[..., :first_column], turned], axis=-1)


def balance(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """[KV heads, width]: keys are divided by it and queries multiplied, which leaves every score as it was.

    The rotation spreads a key's error evenly over its columns. A score's error is then least when each
    column is as large in the keys as in the queries.
    """
    _, heads, width = keys.shape
    query_sizes = np.sqrt(np.mean(queries.reshape(len(queries), heads, -1, width) ** 2, axis=(0, 2)))
    logarithms = np.log((keys.std(0) + 1e-20) / (query_sizes + 1e-20)) / 2
    logarithms -= np.median(logarithms, axis=-1, keepdims=True)
    return np.exp(logarithms).clip(1 / _MOST_IMBALANCE, _MOST_IMBALANCE).astype(np.float32)
