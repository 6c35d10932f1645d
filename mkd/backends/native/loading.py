"""Writing a matrix into host memory in the panel layout, with no call to XLA. loading.cc does the work."""

from collections.abc import Iterator, Mapping

import numpy as np

from mkd.backends.native import build
from mkd.backends.native.panels import BY_ROW, INT8_OFFSET, is_in_words
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import BF16, INT8_BLOCK, Fp8, Int4, Int8

Target = Mapping[str, np.ndarray]  # each array of a matrix or a stack, contiguous


def lay_out(matrix: Matrix, target: Target) -> None:
    """As `in_panels` would, for a plain matrix of whole panels."""
    format, library = matrix.weight_format, build.load()
    for name, array in matrix.arrays.items():
        if name != "codes" and not (is_in_words(format) and name in BY_ROW):
            target[name][...] = array
            continue
        item_bytes = 4 if name == "codes" and is_in_words(format) else array.dtype.itemsize
        _require_fit(target[name], array.shape, array.dtype)
        for one, written in _each_matrix(np.asarray(array), target[name]):
            library.lay_out(one.ctypes.data, len(one), one[0].nbytes, item_bytes, written.ctypes.data)
    if isinstance(format, Int8):
        words = target["codes"].view(np.uint32)
        words ^= INT8_OFFSET


def can_encode(stored: WeightFormat, format: WeightFormat) -> bool:
    has_whole_groups = (
        isinstance(format, Int4 | Int8) and INT8_BLOCK % format.group == 0 and format.block[1] % 8 == 0
    )
    return stored == BF16 and (format == Fp8() or has_whole_groups)


def encode(values: np.ndarray, format: WeightFormat, target: Target) -> bool:
    """As `quantize` and then `in_panels` would. False if it leaves these values to them, as it does NaN."""
    library, (rows, columns) = build.load(), values.shape[-2:]
    for name, wanted in format.abstract(values.shape).items():
        _require_fit(target[name], wanted.shape, wanted.dtype)
    for one, codes, scales in _each_matrix(values, target["codes"], target["scales"]):
        source, results = (one.ctypes.data, rows, columns), (codes.ctypes.data, scales.ctypes.data)
        if isinstance(format, Int4 | Int8):
            bits = 4 if isinstance(format, Int4) else 8
            is_done = library.encode_integers(*source, bits, format.group, *results)
        else:
            is_done = library.encode_fp8(*source, *results)
        if not is_done:
            return False
    return True


def _each_matrix(source: np.ndarray, *targets: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    if source.shape[-2] % build.load().panel:
        raise ValueError(f"a matrix of shape {source.shape} is not whole panels")
    for index in np.ndindex(source.shape[:-2]):
        yield np.ascontiguousarray(source[index]), *(target[index] for target in targets)


def _require_fit(target: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """The kernels trust their addresses, so a mismatch must stop here."""
    if (target.shape, target.dtype) != (shape, dtype) or not target.flags.c_contiguous:
        raise ValueError(f"{dtype} {shape} cannot be written to {target.dtype} {target.shape}")
