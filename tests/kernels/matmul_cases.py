"""Random operands for the matmul kernels, and what NumPy makes of them in float64."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul_operands import INT4_GROUPS, arrange_codes, arrange_scales, shape_of

_CODES = {"int4": jnp.int4, "uint4": jnp.int4, "int8": jnp.int8}  # uint4 has zero points
_SCALES = {"": jnp.bfloat16, "-f16": jnp.float16, "-f32": jnp.float32}

# Every format that the kernels take: weight dtype, scale dtype, and the rows and columns that share a scale.
FORMATS = {
    **{
        f"{name}-{group}{suffix}": (dtype, scale_dtype, 1, group)
        for name, dtype in _CODES.items()
        for group in INT4_GROUPS
        for suffix, scale_dtype in _SCALES.items()
    },
    **{f"fp8-{rows}": (jnp.float8_e4m3fn, jnp.float32, rows, 128) for rows in (1, 64, 128)},
    "nvfp4": (jnp.float4_e2m1fn, jnp.float8_e4m3fn, 1, 16),
    "mxfp4": (jnp.float4_e2m1fn, jnp.uint8, 1, 32),
    "bf16": (jnp.bfloat16, None, None, None),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def options_for(weight_format):
    return {"block_rows": FORMATS[weight_format][2]} if weight_format in ("fp8-64", "fp8-1") else {}


def arranged(scales, rows):
    return scales.swapaxes(-1, -2) if rows == 1 and scales.dtype == jnp.float32 else arrange_scales(scales)


def _random_nvfp4(rng, shape):
    codes = rng.integers(16, size=shape, dtype=np.uint8).view(jnp.float4_e2m1fn)
    scales = rng.integers(127, size=_scale_shape(shape, 1, 16), dtype=np.uint8).view(jnp.float8_e4m3fn)
    # Powers of two, so that the references' rounding to bfloat16 changes nothing, as the kernels' does not.
    gain = np.asarray(2.0 ** rng.integers(-14, -8, shape[:-2]), np.float32)
    exact = codes.astype(float) * scales.astype(float).repeat(16, -1) * gain[..., None, None]
    return np.array(arrange_codes(codes)), (np.array(arrange_scales(scales)), gain), exact


def _random_mxfp4(rng, shape):
    codes = rng.integers(16, size=shape, dtype=np.uint8).view(jnp.float4_e2m1fn)
    scales = rng.integers(118, 132, size=_scale_shape(shape, 1, 32), dtype=np.uint8)
    exact = codes.astype(float) * scales.view(jnp.float8_e8m0fnu).astype(float).repeat(32, -1)
    return np.array(arrange_codes(codes)), np.array(arrange_scales(scales)), exact


def random_weights(rng, weight_format, shape, plain_nibbles=False):
    """Return the weights, their arranged scales, and the float64 values that the two stand for."""
    if weight_format == "nvfp4":
        return _random_nvfp4(rng, shape)
    if weight_format == "mxfp4":
        return _random_mxfp4(rng, shape)
    weights, scales, exact = _random_weights(rng, weight_format, shape)
    if weights.dtype == jnp.int4 and not plain_nibbles:
        weights = np.array(arrange_codes(weights))
    return weights, scales, exact


def _random_weights(rng, weight_format, shape):
    dtype, scale_dtype, rows, columns = FORMATS[weight_format]
    if jnp.issubdtype(dtype, jnp.integer):
        values = rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape)
    else:
        values = rng.normal(0, 100, shape).clip(-448, 448)
    weights = values.astype(dtype)
    if scale_dtype is None:
        return weights, None, weights.astype(np.float64)
    scales = rng.uniform(0.01, 0.1, _scale_shape(shape, rows, columns)).astype(scale_dtype)
    spread = scales.astype(np.float64).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]
    if weight_format.startswith("uint4"):
        zeros = rng.integers(-8, 8, scales.shape, np.int8)
        exact = (weights.astype(np.float64) - zeros.repeat(columns, -1)) * spread
        return weights, jax.tree.map(np.array, (arranged(scales, rows), arrange_scales(zeros))), exact
    return weights, np.array(arranged(scales, rows)), weights.astype(np.float64) * spread


def fill_with_nan(weights, scales, expert):
    """In place, so that whatever reads this expert gives NaN."""
    floats = weights if scales is None else jax.tree.leaves(scales)[0]
    floats[expert] = 0xFF if floats.dtype == np.uint8 else np.nan


def abstract_operands(weight_format, rows, shape):
    """Return the arguments of a dense or grouped matmul, by the rank of `shape`, with no data behind them."""
    dtype, scale_dtype, *block = FORMATS[weight_format]
    scales = None
    if scale_dtype is not None:
        scales = jax.eval_shape(
            lambda plain: arranged(plain, block[0]),
            jax.ShapeDtypeStruct(_scale_shape(shape, *block), scale_dtype),
        )
    if weight_format.startswith("uint4"):
        scales = scales, jax.ShapeDtypeStruct(scales.shape, jnp.int8)
    if weight_format == "nvfp4":
        scales = scales, jax.ShapeDtypeStruct(shape[:-2], jnp.float32)
    experts = [jax.ShapeDtypeStruct((rows,), jnp.int32)] if len(shape) == 3 else []
    x = jax.ShapeDtypeStruct((rows, shape[-1]), jnp.bfloat16)
    weights = jax.ShapeDtypeStruct(shape, dtype)
    if jax.dtypes.itemsize_bits(dtype) == 4:
        weights = jax.eval_shape(arrange_codes, weights)
    return x, weights, scales, *experts


def assert_product(actual, x, weights, experts=None, *, tolerance):
    """Compare with the float64 product. The tolerance is a share of the sum of the terms' magnitudes."""
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    if experts is None:
        expected, magnitude = x @ weights.T, np.abs(x) @ np.abs(weights).T
    else:
        expected, magnitude = np.zeros((2, len(x), weights.shape[1]))
        for row, expert in enumerate(experts):
            if 0 <= expert < len(weights):
                expected[row] = weights[expert] @ x[row]
                magnitude[row] = np.abs(weights[expert]) @ np.abs(x[row])
    assert actual.dtype == np.float32 and actual.shape == expected.shape
    wrong = ~(np.abs(np.asarray(actual) - expected) <= tolerance * magnitude)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, the first at {np.argwhere(wrong)[0]}"


def assert_weights_are_not_copied(compiled, weights):
    """No instruction but the kernel may produce an array the size of the weights, whatever its dtype."""
    for line in compiled.hlo.splitlines():
        result = re.search(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", line)
        if result and math.prod(map(int, result[1].split(","))) in (
            weights.size,
            math.prod(shape_of(weights)),
        ):
            assert result[2] in ("parameter", "bitcast"), line


def _scale_shape(shape, rows, columns):
    return (*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / columns))
