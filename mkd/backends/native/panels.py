"""The layout that matrix.h describes: within each panel of rows, a matrix is stored column by column."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mkd.base.arithmetic import ceil_div, round_up
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import E2m1, Int8, Integer

_LAYOUT = "panels of "
BY_ROW = ("scales", "zeros")  # the arrays that follow rows. A gain or a divisor is the whole matrix's.
INT8_OFFSET = 0x80808080  # for a word, since the instructions take one side unsigned


def in_panels(matrix: Matrix, panel: int) -> Matrix:
    """With rows padded to whole panels."""
    if matrix.layout == f"{_LAYOUT}{panel}":
        return matrix
    matrix, rows = matrix.plain(), round_up(matrix.shape[-2], panel)

    def padded(array: Array, length: int) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, length - array.shape[-2]), (0, 0)])

    if rows != matrix.shape[-2]:
        matrix = _with_blocks_changed(matrix, lambda array: padded(array, ceil_div(rows, matrix.block[0])))
        matrix = matrix.replace(codes=padded(matrix.codes, rows))
    return labelled_as_panels(_transposed(matrix, panel, back=False), panel)


def labelled_as_panels(matrix: Matrix, panel: int) -> Matrix:
    return matrix.replace(layout=f"{_LAYOUT}{panel}", undo_layout=_from_panels)


def is_in_words(format: WeightFormat) -> bool:
    """Whether its codes move four bytes at a time, and its scales and zero points lie in panels too."""
    return isinstance(format, Integer | E2m1)


def _from_panels(matrix: Matrix) -> Matrix:
    return _transposed(matrix, int(matrix.layout.removeprefix(_LAYOUT)), back=True)


def _transposed(matrix: Matrix, panel: int, back: bool) -> Matrix:
    def each_panel(array: Array) -> Array:
        sides = (array.shape[-1], panel) if back else (panel, array.shape[-1])
        return array.reshape(-1, *sides).swapaxes(1, 2).reshape(array.shape)

    codes = matrix.codes
    if not is_in_words(matrix.weight_format):
        return matrix.replace(codes=each_panel(codes))
    words = lax.bitcast_convert_type(codes.reshape(*codes.shape[:-1], -1, 4), jnp.uint32)
    if isinstance(matrix.weight_format, Int8):
        words ^= jnp.uint32(INT8_OFFSET)
    codes = lax.bitcast_convert_type(each_panel(words), codes.dtype).reshape(codes.shape)
    return _with_blocks_changed(matrix, each_panel).replace(codes=codes)


def _with_blocks_changed(matrix: Matrix, change: Callable[[Array], Array]) -> Matrix:
    arrays = {name: change(array) if name in BY_ROW else array for name, array in matrix.arrays.items()}
    extras = matrix.extras and {name: arrays[name] for name in matrix.extras}
    return matrix.replace(scales=arrays.get("scales"), extras=extras)
