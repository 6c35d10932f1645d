"""The native loader writes the bytes that `quantize` and `in_panels` give through XLA."""

import jax
import ml_dtypes
import numpy as np
import pytest

from mkd.backends.native import build, loading
from mkd.backends.native.panels import in_panels
from mkd.formats import Matrix, quantize, weight_format
from mkd.formats.weights import BF16, WEIGHT_FORMATS

ENCODED = [("fp8", 32, 300), ("int8", 32, 300), ("int4", 32, 352), ("int4", 128, 384)]  # group and columns
ROWS = 160  # whole panels on any CPU, and a short block of FP8


def hard_values(columns):
    """Rows of many sizes, with zeros of both signs, extremes that tie, and values halfway between codes."""
    random = np.random.default_rng(0)
    values = random.standard_normal((4, ROWS, columns))
    values[1] *= 2.0 ** random.integers(-24, 1, (ROWS, columns))
    values[2] = random.integers(-16, 17, (ROWS, columns)) / 2
    values[3] *= 2.0 ** random.integers(-80, 120, (ROWS, 1))
    values[0, :128, :128], values[0, 5, :128] = 0.0, -0.0
    values[0, 130], values[0, 131] = np.abs(values[0, 130]), -np.abs(values[0, 131])
    values[0, 132, ::3] = 1e-39  # subnormal, among ordinary values
    return values.astype(ml_dtypes.bfloat16)


@jax.jit
def in_panels_by_xla(matrix):
    return in_panels(matrix, build.load().panel)


def blank(matrix):
    return {name: np.ones(array.shape, array.dtype) for name, array in matrix.arrays.items()}


def assert_same_bytes(target, matrix):
    for name, array in matrix.arrays.items():
        np.testing.assert_array_equal(target[name].view(np.uint8), np.asarray(array).view(np.uint8), name)


@pytest.mark.optimised
@pytest.mark.parametrize(("name", "group", "columns"), ENCODED)
def test_quantising_gives_the_formats_own_bits(name, group, columns):
    values, format = hard_values(columns), weight_format(name, group)
    wanted = in_panels_by_xla(quantize(values, format))
    target = blank(wanted)
    assert loading.can_encode(BF16, format) and loading.encode(values, format, target)
    assert_same_bytes(target, wanted)


@pytest.mark.parametrize("name", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e-38])
def test_unusual_values_are_left_to_xla(name, value):
    values, format = np.zeros((ROWS, 256), ml_dtypes.bfloat16), weight_format(name)
    values[-1, -1] = value
    assert not loading.encode(values, format, blank(Matrix.of(format, format.abstract(values.shape))))


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_every_format_is_laid_out_as_xla_does(name):
    format, random = weight_format(name), np.random.default_rng(0)
    columns = 608 if name.endswith("4") else 300
    arrays = {
        field: random.integers(0, 64, (*one.shape[:-1], one.shape[-1] * one.dtype.itemsize), np.uint8).view(
            one.dtype
        )
        for field, one in format.abstract((2, ROWS, columns)).items()
    }
    if arrays["codes"].itemsize == 1:  # only floats must be kept from NaN
        arrays["codes"] = random.integers(0, 256, arrays["codes"].shape, np.uint8).view(arrays["codes"].dtype)
    matrix = Matrix.of(format, arrays)
    target = blank(matrix)
    loading.lay_out(matrix, target)
    assert_same_bytes(target, in_panels_by_xla(matrix))


def test_a_target_of_another_size_is_refused():
    matrix = Matrix(np.zeros((ROWS, 64), np.float32))
    with pytest.raises(ValueError, match="cannot be written"):
        loading.lay_out(matrix, {"codes": np.zeros((ROWS, 32), np.float32)})
