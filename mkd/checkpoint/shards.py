"""Making each device's shard of a matrix stand alone, from no more than its format's list of arrays."""

from typing import Any

import numpy as np

from mkd.errors import OptionError
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import BuiltIn

Shape = tuple[int, ...]


def with_own_shards(subject: str, matrix: Matrix, format: WeightFormat, whole: Shape, shard: Shape) -> Matrix:
    """`matrix` padded to `whole` and in the blocks of `format`, so that its arrays can simply be cut."""
    source, arrays = matrix.weight_format, {}
    for name, array in matrix.arrays.items():
        old, new = source.arrays[name], format.arrays[name]
        held: Any = array
        if matrix.shape != whole:
            sides = zip(old.shape(whole), held.shape, strict=True)
            held = np.pad(held, [(0, wanted - found) for wanted, found in sides])
        for axis, old_block, new_block in ((-2, old.rows, new.rows), (-1, old.columns, new.columns)):
            if old_block and new_block and old_block != new_block:
                held = np.take(np.asarray(held), np.arange(0, whole[axis], new_block) // old_block, axis=axis)
            elif not old_block and shard[axis] != whole[axis]:  # it is for a whole side: every shard needs it
                held = np.concatenate([held] * (whole[axis] // shard[axis]), axis)
        arrays[name] = held
    sharded = Matrix.of(format, arrays)
    if not isinstance(format, BuiltIn) and shard[-2:] != whole[-2:]:
        _require_same_values(subject, matrix, sharded, whole, shard)
    return sharded


def _require_same_values(subject: str, matrix: Matrix, sharded: Matrix, whole: Shape, shard: Shape) -> None:
    """A format that mixes values across its declared blocks would otherwise be wrong without a sign."""
    format = sharded.weight_format
    first = {
        name: np.asarray(sharded.arrays[name])[tuple(map(slice, array.shape))]
        for name, array in format.abstract(shard).items()
    }
    wanted = np.asarray(matrix.dequantize())[tuple(map(slice, shard))]
    found = np.asarray(Matrix.of(format, first).dequantize())[tuple(map(slice, wanted.shape))]
    if not np.allclose(found, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max()):
        raise OptionError(
            f"{format} cannot be split over devices: a shard of {subject} decodes to other values than the "
            "same part of the whole; declare blocks as large as what it mixes"
        )
