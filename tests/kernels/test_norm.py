from tests.kernels.harness import everywhere  # isort: skip

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Unsupported
from pallas_kernels.norm import add_norm
from tests.kernels.compiling import compile_for, on_every_card


@everywhere
@pytest.mark.parametrize(
    ("dtype", "has_residual", "first", "width"), [(jnp.bfloat16, True, 0, 256), (np.float32, False, 16, 40)]
)
def test_matches_float64_and_reads_only_its_own_columns_and_gain(run, dtype, has_residual, first, width):
    rng, own = np.random.default_rng(0), slice(first, first + width)
    parts, gains = np.full((3, 2, first + width + 8), np.nan, dtype), np.full((3, width), np.nan, np.float32)
    parts[..., own], gains[1] = rng.normal(size=(3, 2, width)), rng.normal(size=width)
    residual = rng.normal(size=(2, width)).astype(np.float32) if has_residual else None
    total, normed = run(
        add_norm, residual, parts, (gains, np.int32([1])), first_column=first, scale=0.3, eps=0.1
    )
    expected = 0.3 * parts[..., own].astype(float).sum(0) + (residual if has_residual else 0)
    np.testing.assert_allclose(total, expected, rtol=0, atol=1e-6)
    expected *= gains[1] / np.sqrt((expected**2).mean(1, keepdims=True) + 0.1)
    np.testing.assert_allclose(normed, expected, rtol=0, atol=4e-6)


def test_columns_past_the_end_are_refused():
    gain = np.ones((1, 64), np.float32), np.int32([0])
    with pytest.raises(Unsupported, match="cannot take 64 columns from 8"):
        add_norm(None, np.zeros((1, 1, 64), np.float32), gain, first_column=8, eps=1e-6)


@pytest.mark.hopper
@on_every_card
def test_the_widest_row_compiles_without_spills(card):
    residual, parts, gains = (
        jax.ShapeDtypeStruct((*lead, 8192), np.float32) for lead in [(32,), (4, 32), (9,)]
    )
    kernel = functools.partial(add_norm, eps=1e-6)
    (report,) = compile_for(card, kernel, residual, parts, (gains, np.int32([1]))).kernels
    assert report.spill_bytes == 0
