"""RMS norm of a few rows, together with the additions that come before it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import vectors
from pallas_kernels.launch import EXACT_PARAMS, Ref, Unsupported, entry_point, kernel, store_uncoalesced

_MOST_ROWS = 64  # more rows are bound by memory, and XLA fuses their casts too
_MOST_COLUMNS = 8192


def suits(rows: int, first_column: int, width: int, all_columns: int) -> bool:
    """A row must fit in registers, and start where vector loads can."""
    fits = width <= (_MOST_COLUMNS if width % vectors.THREADS == 0 else vectors.LONGEST)
    return rows <= _MOST_ROWS and fits and first_column % 8 == all_columns % 8 == 0


@entry_point("first_column", "scale", "eps")
def add_norm(
    residual: jax.Array | None,
    parts: jax.Array,
    gain: tuple[jax.Array, jax.Array],
    *,
    first_column: int = 0,
    scale: float = 1.0,
    eps: float,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Return `residual + scale * parts.sum(0)` and its norm, both float32 `[rows, width]`.

    `parts` is float32 or bfloat16 `[parts, rows, columns]`, of which `width` are read, from `first_column`.
    `gain` is a float32 stack, `[n, width]`, and its row in that, int32 `[1]`.
    """
    count, rows, columns = parts.shape
    width = gain[0].shape[1]
    shape = jax.ShapeDtypeStruct((rows, width), jnp.float32)
    is_residual_right = residual is None or (residual.shape, residual.dtype) == (shape.shape, shape.dtype)
    if not (
        suits(rows, first_column, width, columns) and first_column + width <= columns and is_residual_right
    ):
        raise Unsupported(f"add_norm cannot take {width} columns from {first_column} of {list(parts.shape)}")

    def add_and_norm(residual: Ref, parts: Ref, gain: tuple[Ref, Ref], total: Ref, normed: Ref) -> None:
        row = lax.axis_index("row")
        terms = (vectors.load_wide(parts.at[part, row, pl.ds(first_column, width)]) for part in range(count))
        x = functools.reduce(jnp.add, (term.astype(jnp.float32) for term in terms)) * scale
        if residual is not None:
            x += vectors.load_wide(residual.at[row])
        gains = vectors.load_wide(gain[0].at[gain[1][0]])
        store_uncoalesced(total.at[row], x)
        store_uncoalesced(normed.at[row], x * lax.rsqrt((x * x).sum() / width + eps) * gains)

    return kernel(
        add_and_norm,
        out_type=(shape, shape),
        grid=(rows,),
        grid_names=("row",),
        compiler_params=EXACT_PARAMS,
    )(residual, parts, gain)
