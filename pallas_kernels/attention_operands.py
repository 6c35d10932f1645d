"""What the attention kernels do outside the kernel: check the operands, prepare queries, merge splits."""

import math
from typing import Any

import jax
import jax.numpy as jnp

PAGE_TOKENS = 64

# CUDA's limit, which only a launch would report.
_MAX_GRID_SIDE = 65535


def check_queries(q: jax.Array, axes: str) -> None:
    """`axes` names the expected dimensions, separated by commas."""
    if q.ndim != len(axes.split(",")) or 0 in q.shape:
        raise ValueError(f"q must be a non-empty [{axes}] array, got shape {q.shape}")
    if q.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"q must be float32 or bfloat16, got {q.dtype}")


def check_indices(rows: int, *, ndim: int, **arrays: jax.Array) -> None:
    for name, array in arrays.items():
        if array.dtype != jnp.int32 or array.ndim != ndim or array.shape[0] != rows or array.size == 0:
            raise ValueError(
                f"{name} must be a non-empty {ndim}-D int32 array with q's {rows} rows, "
                f"got {array.dtype}{list(array.shape)}"
            )


def check_grouped_pages(q: jax.Array, keys: jax.Array, values: jax.Array) -> None:
    heads, head_dim = q.shape[-2:]
    if head_dim not in (64, 128):
        raise ValueError(f"the head dimension must be 64 or 128, got {head_dim}")
    _check_pages("keys", keys, head_dim)
    transposed = (*keys.shape[:2], head_dim, PAGE_TOKENS)
    if values.shape != transposed or values.dtype != keys.dtype:
        raise ValueError(
            f"values must be transposed pages, {keys.dtype}{list(transposed)}, "
            f"got {values.dtype}{list(values.shape)}"
        )
    if heads % keys.shape[1]:
        raise ValueError(f"{heads} query heads do not divide among {keys.shape[1]} key/value heads")


def check_latent_pages(q: jax.Array, pages: jax.Array, value_width: int) -> None:
    width = q.shape[-1]
    if width % 64 or not 128 <= width <= 576:
        raise ValueError(f"the latent width must be a multiple of 64 from 128 to 576, got {width}")
    if value_width not in (64, 128, 256, 512) or value_width > width:
        raise ValueError(f"value_width must be 64, 128, 256 or 512 and at most {width}, got {value_width}")
    _check_pages("pages", pages, width)
    if pages.shape[1] != 1:
        raise ValueError(f"latent pages must have one key/value head, got {pages.shape[1]}")


def _check_pages(name: str, pages: jax.Array, width: int) -> None:
    if pages.shape[2:] != (PAGE_TOKENS, width) or 0 in pages.shape:
        raise ValueError(f"{name} must have shape [pages, heads, {PAGE_TOKENS}, {width}], got {pages.shape}")
    if pages.dtype not in (jnp.float8_e4m3fn, jnp.bfloat16):
        raise ValueError(f"{name} must be float8_e4m3fn or bfloat16, got {pages.dtype}")


def compute_dtype(pages: jax.Array) -> Any:
    """The tensor cores' input type. Hopper converts FP8 to float16, but not bfloat16, in one instruction."""
    return jnp.bfloat16 if pages.dtype == jnp.bfloat16 else jnp.float16


def prepare_queries(q: jax.Array, dtype: Any, scale: float, multiple: int) -> tuple[jax.Array, jax.Array]:
    """Return `[..., n, width]` queries in `dtype` and the `[..., n]` factors that make scores base-2 logits.

    `n` is padded with zero queries to a multiple of `multiple`.
    """
    q = jnp.pad(q, [(0, 0)] * (q.ndim - 2) + [(0, -q.shape[-2] % multiple), (0, 0)])
    factors = jnp.full(q.shape[:-1], scale * math.log2(math.e), jnp.float32)
    if dtype == jnp.bfloat16:
        return q.astype(dtype), factors
    # Dividing each query by a power of two near its largest element is exact, and fits float16's range.
    q = q.astype(jnp.float32)
    largest = jnp.clip(jnp.abs(q).max(axis=-1), 2.0**-100, 2.0**100)
    power_of_two = (largest.view(jnp.int32) & 0x7F800000).view(jnp.float32)
    return (q / power_of_two[..., None]).astype(dtype), factors * power_of_two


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
    if not 1 <= rows * splits <= _MAX_GRID_SIDE:
        raise ValueError(f"rows x splits must be from 1 to {_MAX_GRID_SIDE}, got {rows} x {splits}")
    return splits


def merge_splits(outputs: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Merge `[rows, splits, ..., width]` outputs by their `[rows, splits, ...]` base-2 log softmax totals."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    shares = jnp.exp2(log_totals - log_totals.max(axis=1, keepdims=True))
    return (outputs * (shares / shares.sum(axis=1, keepdims=True))[..., None]).sum(axis=1)
