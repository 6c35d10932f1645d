"""The layout that matrix.h describes: within each panel of rows, a matrix is stored column by column."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.base.arithmetic import ceil_div, round_up
from mkd.formats import Matrix
from mkd.formats.weights import Int8, Integer

_LAYOUT = "panels of "


def in_panels(matrix: Matrix, panel: int) -> Matrix:
    """With rows padded to whole panels."""
    if matrix.layout == f"{_LAYOUT}{panel}":
        return matrix
    matrix, rows = matrix.plain(), round_up(matrix.shape[-2], panel)

    def padded(array: Array, length: int) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, length - array.shape[-2]), (0, 0)])

    scales, extras = jax.tree.map(
        lambda array: padded(array, ceil_div(rows, matrix.block[0])), (matrix.scales, matrix.extras)
    )
    matrix = matrix.replace(codes=padded(matrix.codes, rows), scales=scales, extras=extras)
    return _transposed(matrix, panel, back=False).replace(
        layout=f"{_LAYOUT}{panel}", undo_layout=_from_panels
    )


def _from_panels(matrix: Matrix) -> Matrix:
    return _transposed(matrix, int(matrix.layout.removeprefix(_LAYOUT)), back=True)


def _transposed(matrix: Matrix, panel: int, back: bool) -> Matrix:
    def each_panel(array: Array) -> Array:
        sides = (array.shape[-1], panel) if back else (panel, array.shape[-1])
        return array.reshape(-1, *sides).swapaxes(1, 2).reshape(array.shape)

    codes = matrix.codes
    if not isinstance(matrix.weight_format, Integer):
        return matrix.replace(codes=each_panel(codes))
    words = lax.bitcast_convert_type(codes.reshape(*codes.shape[:-1], -1, 4), jnp.uint32)
    if isinstance(matrix.weight_format, Int8):
        words ^= jnp.uint32(0x80808080)  # the instructions take one side unsigned
    codes = lax.bitcast_convert_type(each_panel(words), codes.dtype).reshape(codes.shape)
    scales, extras = jax.tree.map(each_panel, (matrix.scales, matrix.extras))
    return matrix.replace(codes=codes, scales=scales, extras=extras)
