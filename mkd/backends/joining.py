"""Matrices that share an input, as one: their rows follow one another, and no value changes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from mkd.backends.backend import Backend
from mkd.base.arithmetic import ceil_div
from mkd.formats import Matrix


def can_join(matrices: Sequence[Matrix], rows: Sequence[int], backend: Backend) -> bool:
    """`rows` is how many each has on one device."""
    first = matrices[0]
    are_alike = len({_kind(matrix) for matrix in matrices}) == 1
    block_rows = [stored.rows for stored in first.weight_format.arrays.values()]
    fill_blocks = all(block and count % block == 0 for block in block_rows for count in rows[:-1])
    return backend.fused is not None and are_alike and fill_blocks


def _kind(matrix: Matrix) -> tuple:
    dtypes = [array.dtype for array in matrix.arrays.values()]
    return matrix.weight_format, matrix.layout, matrix.backend, matrix.activations, *dtypes


def join(matrices: Sequence[Matrix], backend: Backend) -> Matrix:
    plain = [matrix.plain() for matrix in matrices]
    return backend.arrange(jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-2), *plain))


def part_of(joined: Matrix, first_row: int, rows: int) -> Matrix:
    plain, parts = joined.plain(), {}
    for name, stored in plain.weight_format.arrays.items():
        assert stored.rows
        first, end = first_row // stored.rows, ceil_div(first_row + rows, stored.rows)
        parts[name] = lax.slice_in_dim(plain.arrays[name], first, end, axis=-2)
    part = Matrix.of(plain.weight_format, parts)
    return joined.backend.arrange(part.replace(backend=joined.backend, activations=joined.activations))
