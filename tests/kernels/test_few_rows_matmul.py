from tests.kernels.harness import everywhere  # isort: skip

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Unsupported
from pallas_kernels.matmul_few_rows import few_rows_matmul
from tests.kernels.compiling import compile_for, on_every_card
from tests.kernels.matmul_cases import slow

# Of the sum of the terms' sizes. Each product is exact, so only adding in float32 is left.
TOLERANCE = 2.0**-20


@everywhere
@pytest.mark.parametrize(
    ("rows", "shape", "exact"),
    [
        pytest.param(2, (2, 64, 128), False, id="a-stack"),
        slow(11, (1, 128, 640), False),  # a whole strip and a short one, and two splits
        slow(3, (1, 64, 320), True),
    ],
)
def test_matches_float64(run, rows, shape, exact):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(rows, *shape[::2])).astype(np.float32), rng.normal(size=shape)
    weights = weights.astype(jnp.bfloat16)
    terms = (x if exact else x.astype(jnp.bfloat16)).astype(float)[:, :, None] * weights.astype(float)
    actual = np.asarray(run(few_rows_matmul, x, weights, exact=exact), float).sum(0)
    assert (np.abs(actual - terms.sum(-1)) <= TOLERANCE * np.abs(terms).sum(-1)).all()


def test_many_rows_are_refused():
    with pytest.raises(Unsupported, match=r"cannot take float32\[33, 1, 64\]"):
        few_rows_matmul(np.zeros((33, 1, 64), np.float32), np.zeros((1, 64, 64), jnp.bfloat16))


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(("rows", "n", "exact"), [(32, 384, True), (32, 2112, False), (2, 2112, False)])
def test_compiles_without_spills(card, rows, n, exact):
    x, weights = (
        jax.ShapeDtypeStruct((rows, 1, 7168), np.float32),
        jax.ShapeDtypeStruct((1, n, 7168), jnp.bfloat16),
    )
    kernel = functools.partial(few_rows_matmul, exact=exact)
    (report,) = compile_for(card, kernel, x, weights).kernels
    assert report.spill_bytes == 0 and report.products
