"""Where each column of a layer's keys, values or latents can lie, for any input, from the weights alone.

A normalised vector of n values has length sqrt(n), and that bounds its product with any row of a matrix.

From those ranges come an FP8 cache's centres and factors, so that no input can saturate it and no column is
too small. Pages that need neither are left as they are, with the checkpoint's scale or with 1.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mkd.cache.scales import BY_COLUMN, KvScales, column_scales
from mkd.config import DeltaAttention, Eagle3, GroupedAttention, LatentAttention, ModelConfig, Rope
from mkd.formats import Matrix
from mkd.formats.codes import FP8_MAX
from mkd.model.inventory import Tensor

_DECIDING = frozenset(
    {"embedding", "attention_norm", "k", "k_bias", "k_norm", "v", "v_bias", "key_centre", "key_balance"}
    | {"kv_down", "kv_down_norm", "index_k_norm", "index_k_bias", "index_pool", "token_norm"}
)

_SMALLEST_TYPICAL = 2**-2  # FP8 loses bits below 2**-6, and real inputs can give less than typical ones
_FITTED_RADIUS = FP8_MAX / 2
_MOST_OCTAVES = 60
_ROUNDING_MARGIN = 1.125  # for a matmul whose weights and input are quantised
_CENTRE_ERROR = 2**-6  # of a centre: what a BF16 cache and float32 angles can leave of it
_MOST_ROWS_TRIED = 64  # on the whole vocabulary; more would slow loading
_TOKENS_AT_ONCE = 512

Tensors = Mapping[str, Matrix]


class Range(NamedTuple):
    """Each is [heads, width]. At position p, a column lies within `radius` of its centre.

    That is `constant` plus the real part of `rotating * exp(1j * p * frequency)`.
    """

    typical: np.ndarray  # the distance from the centre, for an input that favours no direction
    radius: np.ndarray
    constant: np.ndarray
    rotating: np.ndarray  # complex

    @property
    def largest(self) -> np.ndarray:
        return self.radius + np.abs(self.constant) + np.abs(self.rotating)

    def covering(self, other: "Range") -> "Range":
        """About the same centre."""
        apart = np.abs(self.constant - other.constant) + np.abs(self.rotating - other.rotating)
        return self._replace(radius=np.maximum(self.radius, other.radius + apart))


class _Columns(NamedTuple):
    """Before RoPE. Each is [heads, width]."""

    typical: np.ndarray
    radius: np.ndarray  # about the mean
    mean: np.ndarray
    # For a column that RoPE mixes with another, a radius for the two together, if a smaller one is known.
    pair_radius: np.ndarray | float = math.inf


def decides_ranges(tensor: Tensor) -> bool:
    """Of its own layer. The embedding decides the first layer's."""
    return tensor.name in _DECIDING


@np.errstate(all="ignore")  # weights that are not finite fault their requests
def layer_ranges(config: ModelConfig, layer: int, tensors: Tensors) -> dict[str, Range]:
    """By what is cached. `tensors` has those that decide them, by name. The embedding may be left out."""
    shape, rope = config.layer_configs[layer].attention, config.layer_configs[layer].rope
    if isinstance(shape, DeltaAttention):
        return {}
    if isinstance(shape, GroupedAttention):
        ranges = _grouped(config, shape, rope, tensors)
    else:
        ranges = _latent(config, shape, rope, tensors)
    if "key_centre" in tensors:
        name = next(iter(ranges))
        ranges[name] = _after_calibration(ranges[name], tensors)
    return ranges


def _grouped(config: ModelConfig, shape: GroupedAttention, rope: Rope, tensors: Tensors) -> dict[str, Range]:
    def columns(name: str, pairs: np.ndarray) -> _Columns:
        rows = _values(tensors[name]).reshape(shape.kv_heads, shape.head_dim, -1)
        found = _projected(config, rows, tensors, pairs)
        if shape.qkv_bias:
            found = found._replace(mean=_values(tensors[f"{name}_bias"]).reshape(found.mean.shape))
        if name == "k" and shape.qk_norm:
            gain = _values(tensors["k_norm"]).reshape(-1, shape.head_dim)
            found = _normed(found, gain, shape.norms_heads_together, config.norm_eps)
        return _clipped(found, shape.qkv_limit) if shape.qkv_limit else found

    pairs, unrotated = _pairs(rope, rope.interleaved), np.empty((2, 0), int)
    return {
        "keys": _range(rope, columns("k", pairs), pairs),
        "values": _range(rope, columns("v", unrotated), unrotated),
    }


def _latent(config: ModelConfig, shape: LatentAttention, rope: Rope, tensors: Tensors) -> dict[str, Range]:
    pairs, unrotated = _pairs(rope, rope.interleaved), np.empty((2, 0), int)
    gain = np.abs(_values(tensors["kv_down_norm"]))[None]
    compressed = _Columns(gain, math.sqrt(shape.kv_rank) * gain, np.zeros_like(gain))
    rotary = _projected(config, _values(tensors["kv_down"])[None, shape.kv_rank :], tensors, pairs)
    parts = zip(_range(rope, compressed, unrotated), _range(rope, rotary, pairs), strict=True)
    ranges = {"latents": Range(*(np.concatenate(both, axis=1) for both in parts))}
    if shape.indexer and "index_k_norm" in tensors:
        # The indexer's scores pass through a relu, so its keys keep their bias.
        gain, bias = (np.abs(_values(tensors[name]))[None] for name in ("index_k_norm", "index_k_bias"))
        keys = _Columns(np.hypot(gain, bias), math.sqrt(gain.size) * gain + bias, np.zeros_like(gain))
        index_keys = _range(rope, keys, _pairs(rope, shape.indexer.interleaved))
        if shape.indexer.pool > 1:  # a pooled key is a mean of keys, and a second head holds the logits
            logits = _projected(config, _values(tensors["index_pool"])[None], tensors, unrotated)
            index_keys = Range(
                *map(np.concatenate, zip(index_keys, _range(rope, logits, unrotated), strict=True))
            )
        ranges["index_keys"] = index_keys
    return ranges


def _pairs(rope: Rope, interleaved: bool) -> np.ndarray:
    """[2, pairs]: the columns that RoPE mixes, in the order in which it returns them."""
    columns = np.arange(2 * len(rope.frequencies))
    return columns.reshape(-1, 2).T if interleaved else columns.reshape(2, -1)


def _projected(config: ModelConfig, rows: np.ndarray, tensors: Tensors, pairs: np.ndarray) -> _Columns:
    """The layer's normalised input times `rows`, which are [heads, width, inputs]."""
    norms = ("token_norm", "attention_norm") if isinstance(config.drafter, Eagle3) else ("attention_norm",)
    rows = rows * np.concatenate([_values(tensors[name]) for name in norms])
    squares = np.einsum("hwd,hwd->hw", rows, rows)
    # A pair's radius is the larger singular value of its two rows.
    first, second = squares[:, pairs[0]], squares[:, pairs[1]]
    product = np.einsum("hpd,hpd->hp", rows[:, pairs[0]], rows[:, pairs[1]])
    largest = squares.copy()
    largest[:, pairs] = ((first + second) / 2 + np.hypot((first - second) / 2, product))[:, None]
    radius = np.sqrt(largest * rows.shape[-1]) * _ROUNDING_MARGIN
    is_loose = radius > FP8_MAX
    if "embedding" in tensors and not config.drafter and 0 < is_loose.sum() <= _MOST_ROWS_TRIED:
        radius = np.minimum(radius, _over_vocabulary(config, rows, tensors["embedding"], pairs, is_loose))
    return _Columns(np.sqrt(squares), radius, np.zeros_like(radius), pair_radius=radius)


def _over_vocabulary(
    config: ModelConfig, rows: np.ndarray, embedding: Matrix, pairs: np.ndarray, is_wanted: np.ndarray
) -> np.ndarray:
    """The first layer's only inputs are the tokens' embeddings, which gives a tighter radius."""
    wanted, table = rows[is_wanted].T, np.asarray(embedding.codes)
    eps, count = config.norm_eps / config.embedding_scale**2, min(_TOKENS_AT_ONCE, len(table))
    starts = [
        *range(0, len(table) - count, count),
        len(table) - count,
    ]  # the last overlaps, to keep one shape
    with jax.core.eval_context():  # weights may be edited inside a user's `jit`
        peaks = np.max([_peaks(table[at : at + count], wanted, eps) for at in starts], axis=0)
    radius = np.full(is_wanted.shape, np.inf, np.float32)
    radius[is_wanted] = peaks * _ROUNDING_MARGIN
    radius[:, pairs] = np.hypot(radius[:, pairs[0]], radius[:, pairs[1]])[:, None]
    return radius


@jax.jit
def _peaks(embeddings: Any, columns: Any, eps: float) -> jax.Array:
    x = embeddings.astype(jnp.float32)
    sizes = jnp.sqrt(jnp.mean(x * x, axis=1, keepdims=True) + eps)
    return (jnp.abs(jnp.matmul(x, columns, precision="highest")) / sizes).max(0)


def _normed(columns: _Columns, gain: np.ndarray, is_over_all_heads: bool, eps: float) -> _Columns:
    squares = columns.typical**2 + columns.mean**2
    count = squares.size if is_over_all_heads else squares.shape[1]
    factor = gain / np.sqrt(squares.mean(None if is_over_all_heads else 1, keepdims=True) + eps)
    mean = columns.mean * factor
    return _Columns(columns.typical * np.abs(factor), math.sqrt(count) * np.abs(gain) + np.abs(mean), mean)


def _clipped(columns: _Columns, limit: float) -> _Columns:
    mean = columns.mean.clip(-limit, limit)
    radius = np.minimum(columns.radius, limit + np.abs(mean))
    return _Columns(np.minimum(columns.typical, limit), radius, mean)


def _range(rope: Rope, columns: _Columns, pairs: np.ndarray) -> Range:
    """After RoPE, with the mean as the centre where that is worth its cost."""
    typical, radius, constant = (np.array(array, np.float64) for array in columns[:3])
    rotating, rotated, magnitude = np.zeros(typical.shape, complex), slice(pairs.size), rope.magnitude

    def together(array: np.ndarray) -> np.ndarray:
        return np.tile(np.hypot(array[:, pairs[0]], array[:, pairs[1]]), 2)

    known = np.broadcast_to(columns.pair_radius, radius.shape)[:, pairs.ravel()]
    radius[:, rotated] = np.minimum(together(radius), known) * magnitude
    typical[:, rotated] = together(typical) / math.sqrt(2) * magnitude
    means = (constant[:, pairs[0]] + 1j * constant[:, pairs[1]]) * magnitude
    rotating[:, rotated], constant[:, rotated] = np.concatenate([means, -1j * means], axis=1), 0

    # FP8's error is in proportion to a value. A head is centred if its means would double that.
    size = np.abs(constant) + np.abs(rotating)
    ratios = np.where(size > 0, size / typical, 0)
    is_centred = (ratios > 1) & (np.sum(ratios**2, axis=1, keepdims=True) > 3 * ratios.shape[1])
    radius += np.where(is_centred, size * _CENTRE_ERROR, size)
    typical = np.where(is_centred, typical, np.hypot(typical, size))
    return Range(typical, radius, np.where(is_centred, constant, 0), np.where(is_centred, rotating, 0))


def _after_calibration(keys: Range, tensors: Tensors) -> Range:
    """Calibration's centre is a mean over positions. It stays, but for columns that have a better one."""
    centre = _values(tensors["key_centre"]).reshape(keys.radius.shape)
    balance = _values(tensors["key_balance"]).reshape(centre.shape) if "key_balance" in tensors else 1
    is_centred = (keys.constant != 0) | (keys.rotating != 0)
    radius = keys.radius + np.abs(centre) * np.where(is_centred, _CENTRE_ERROR, 1)
    constant = np.where(is_centred, keys.constant - centre, 0)
    return Range(keys.typical / balance, radius / balance, constant / balance, keys.rotating / balance)


def _values(matrix: Matrix) -> np.ndarray:
    is_float = matrix.format in ("f32", "bf16") and matrix.layout == "plain"
    return np.asarray(matrix.codes if is_float else _dequantized(matrix), np.float32)


@jax.jit
def _dequantized(matrix: Matrix) -> jax.Array:
    return matrix.dequantize()


def fitted(config: ModelConfig, kv_scales: KvScales, layer: int, ranges: Mapping[str, Range]) -> KvScales:
    """`kv_scales`, with what this layer needs in place of what it had."""
    scales = dict(kv_scales)
    for name, range in ranges.items():
        for part in BY_COLUMN:
            scales.pop(f"{layer}.{name}.{part}", None)
        for part, array in _by_column(range, column_scales(config, scales, layer, name)).items():
            scales[f"{layer}.{name}.{part}"] = tuple(array.ravel().tolist())
    return scales


def _by_column(range: Range, scales: np.ndarray) -> dict[str, Any]:
    if not all(np.isfinite(array).all() for array in range):
        return {}
    parts, radius, typical = {}, range.radius / scales, range.typical / scales
    is_used = radius > 0
    if (radius > FP8_MAX).any() or (typical[is_used] < _SMALLEST_TYPICAL).any():
        # Powers of two add no rounding of their own.
        octaves = np.ceil(np.log2(np.where(is_used, radius / _FITTED_RADIUS, 1)))
        parts["factors"] = 2 ** octaves.clip(-_MOST_OCTAVES, _MOST_OCTAVES)
    if range.constant.any():
        parts["centre"] = _coarse(range.constant)
    if range.rotating.any():
        parts["amplitudes"] = _coarse(np.abs(range.rotating))
        parts["phases"] = np.round(np.angle(range.rotating), 3)
    return parts


def _coarse(values: np.ndarray) -> np.ndarray:
    """To ten bits, so that machines whose sums differ in the last place still choose alike."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.rint(mantissas * 2**10), exponents - 10)
