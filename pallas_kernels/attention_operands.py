"""What the attention kernels do outside the kernel: check the operands, prepare queries, merge splits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.integer_pages import IntegerPages, Pool
from pallas_kernels.launch import Unsupported, describe

PAGE_TOKENS = 64
LOG2_E = math.log2(math.e)  # logits are in base 2

_HEAD_DIMS = 64, 128, 256
WIDEST_FP8_PREFILL = 128  # wider pages, with their 16-bit copies, would not fit in 99 KiB

# CUDA's limit, which only a launch would report.
_MAX_GRID_SIDE = 65535


def check_queries(q: jax.Array, axes: str) -> None:
    """`axes` names the expected dimensions, separated by commas."""
    if q.ndim != len(axes.split(",")) or 0 in q.shape:
        raise Unsupported(f"q must be a non-empty [{axes}] array, got shape {q.shape}")
    if q.dtype not in (jnp.float32, jnp.bfloat16):
        raise Unsupported(f"q must be float32 or bfloat16, got {q.dtype}")


def check_indices(rows: int, *, ndim: int, **arrays: jax.Array | None) -> None:
    for name, array in arrays.items():
        if array is None:
            continue
        if array.dtype != jnp.int32 or array.ndim != ndim or array.shape[0] != rows or array.size == 0:
            raise Unsupported(
                f"{name} must be a non-empty {ndim}-D int32 array with q's {rows} rows, got {describe(array)}"
            )


def check_grouped_pages(q: jax.Array, keys: Pool, values: Pool) -> None:
    """Keys and values may differ in their formats."""
    _check_head_dim(q.shape[-1])
    _check_keys_and_values(q, keys, values, q.shape[-1])


def check_prefill_pages(q: jax.Array, keys: jax.Array, values: jax.Array) -> None:
    """Values may be narrower than keys, as those that are expanded from latents are."""
    if isinstance(keys, IntegerPages) or isinstance(values, IntegerPages):
        raise Unsupported("prefill attention takes no integer pages; widen them to bfloat16")
    value_dim = values.shape[2] if values.ndim == 4 else q.shape[-1]
    if max(q.shape[-1], value_dim) > WIDEST_FP8_PREFILL and keys.dtype == jnp.float8_e4m3fn:
        raise Unsupported(
            f"prefill attention takes FP8 heads of up to {WIDEST_FP8_PREFILL}; widen them to bfloat16"
        )
    if q.shape[-1] != 192:
        _check_head_dim(q.shape[-1])
    if value_dim not in _HEAD_DIMS:
        raise Unsupported(f"the values' dimension must be 64, 128 or 256, got {value_dim}")
    _check_keys_and_values(q, keys, values, value_dim)
    if values.dtype != keys.dtype:
        raise Unsupported(f"values must be {keys.dtype}, as the keys are, got {values.dtype}")


def _check_head_dim(head_dim: int) -> None:
    if head_dim not in _HEAD_DIMS:
        raise Unsupported(f"the head dimension must be 64, 128 or 256, got {head_dim}")


def _check_keys_and_values(q: jax.Array, keys: Pool, values: Pool, value_dim: int) -> None:
    heads, head_dim = q.shape[-2:]
    check_pages("keys", keys, head_dim)
    transposed = (*keys.shape[:2], value_dim, PAGE_TOKENS)
    if isinstance(values, IntegerPages):
        if values.shape != keys.shape:
            raise Unsupported(f"integer values must have the keys' shape, {keys.shape}, got {values.shape}")
    elif values.shape != transposed:
        raise Unsupported(f"values must be transposed pages, {list(transposed)}, got {describe(values)}")
    _check_format("values", values)
    if heads % keys.shape[1]:
        raise Unsupported(f"{heads} query heads do not divide among {keys.shape[1]} key/value heads")


def check_latent_pages(q: jax.Array, pages: Pool, value_width: int) -> None:
    width = q.shape[-1]
    if width % 64 or not 128 <= width <= 576:
        raise Unsupported(f"the latent width must be a multiple of 64 from 128 to 576, got {width}")
    if value_width not in (64, 128, 256, 512) or value_width > width:
        raise Unsupported(f"value_width must be 64, 128, 256 or 512 and at most {width}, got {value_width}")
    check_pages("pages", pages, width)
    if pages.shape[1] != 1:
        raise Unsupported(f"latent pages must have one key/value head, got {pages.shape[1]}")


def check_index_keys(q: jax.Array, keys: Pool) -> None:
    heads, width = q.shape[-2:]
    if heads not in range(8, 65, 8) or width not in (64, 128):
        raise Unsupported(
            f"an indexer needs 8 to 64 heads in eights, of width 64 or 128, got {heads} of {width}"
        )
    check_pages("keys", keys, width)
    if keys.shape[1] != 1:
        raise Unsupported(f"an indexer's keys must have one head, got {keys.shape[1]}")


def check_pages(name: str, pages: Pool, width: int) -> None:
    if pages.shape[2:] != (PAGE_TOKENS, width) or 0 in pages.shape:
        raise Unsupported(f"{name} must have shape [pages, heads, {PAGE_TOKENS}, {width}], got {pages.shape}")
    _check_format(name, pages)


def _check_format(name: str, pages: Pool) -> None:
    if not isinstance(pages, IntegerPages):
        if pages.dtype not in (jnp.float8_e4m3fn, jnp.bfloat16):
            raise Unsupported(f"{name} must be float8_e4m3fn or bfloat16, or IntegerPages, got {pages.dtype}")
        return
    if pages.dtype not in (jnp.int8, jnp.uint8):
        raise Unsupported(f"the codes of {name} must be int8, or uint8 for 4 bits, got {pages.dtype}")
    shape = (*pages.shape[:3], pages.spans * (2 if pages.has_offsets else 1))
    if (pages.scales.shape, pages.scales.dtype) != (shape, jnp.uint16):
        raise Unsupported(f"the scales of {name} must be uint16{list(shape)}, got {describe(pages.scales)}")


def compute_dtype(pages: Pool) -> Any:
    """The tensor cores' input type. Hopper converts FP8 to float16, but not bfloat16, in one instruction."""
    return jnp.bfloat16 if pages.dtype == jnp.bfloat16 else jnp.float16


def widened_dtype(pages: Pool) -> Any:
    """The same, where whole values are widened into shared memory. Scaled integers need bfloat16's range."""
    return jnp.bfloat16 if isinstance(pages, IntegerPages) else compute_dtype(pages)


def prepare_queries(q: jax.Array, dtype: Any, scale: float, multiple: int) -> tuple[jax.Array, jax.Array]:
    """Return `[..., n, width]` queries in `dtype` and the `[..., n]` factors that make scores base-2 logits.

    `n` is padded with zero queries to a multiple of `multiple`.
    """
    q = jnp.pad(q, [(0, 0)] * (q.ndim - 2) + [(0, -q.shape[-2] % multiple), (0, 0)])
    factors = jnp.full(q.shape[:-1], scale * LOG2_E, jnp.float32)
    if dtype == jnp.bfloat16:
        return q.astype(dtype), factors
    q = q.astype(jnp.float32)
    power_of_two = power_of_two_below(jnp.abs(q).max(axis=-1))
    return (q / power_of_two[..., None]).astype(dtype), factors * power_of_two


def power_of_two_below(largest: jax.Array) -> jax.Array:
    """Dividing a query by this, for its largest element, is exact and fits it into float16's range."""
    bits = lax.bitcast_convert_type(jnp.clip(largest, 2.0**-100, 2.0**100), jnp.int32)
    return lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)


def choose_splits(splits: int | None, *, rows: int, row_blocks: int, wave: int, table_width: int) -> int:
    """How many blocks share a row's pages: the caller's number, or few that keep the GPU busy.

    Unsplit, a row has `row_blocks` blocks, and the GPU holds `wave` at once.
    """
    blocks = rows * row_blocks
    if splits is None:
        splits = max(1, wave // blocks)
        # Split further while more than 30% of the places in the waves would stay empty.
        while blocks < wave and blocks * splits < 0.7 * wave * math.ceil(blocks * splits / wave):
            splits += 1
        splits = min(splits, table_width)
    check_splits(rows, splits)
    return splits


def check_splits(rows: int, splits: int) -> None:
    if splits < 1:
        raise ValueError(f"splits must be at least 1, got {splits}")
    if rows * splits > _MAX_GRID_SIDE:
        raise Unsupported(f"rows x splits must be at most {_MAX_GRID_SIDE}, got {rows} x {splits}")


def merge_splits(outputs: jax.Array, logsumexps: jax.Array) -> jax.Array:
    """Merge `[rows, splits, ..., width]` outputs by their `[rows, splits, ...]` base-2 logsumexps."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    weights = jnp.exp2(logsumexps - logsumexps.max(axis=1, keepdims=True))
    return (outputs * (weights / weights.sum(axis=1, keepdims=True))[..., None]).sum(axis=1)
