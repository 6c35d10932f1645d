from tests.kernels.harness import everywhere  # isort: skip

import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from pallas_kernels import Unsupported
from pallas_kernels.sinkhorn import sinkhorn
from tests.kernels.compiling import compile_for, on_every_card


@everywhere
@pytest.mark.parametrize(("tokens", "side", "iterations"), [(130, 4, 20), (1, 3, 1)])
def test_matches_float64(run, tokens, side, iterations):
    dice, eps = np.random.default_rng(0), 1e-3
    logits = dice.normal(size=(tokens, side, side)) * 10 ** dice.uniform(-1, 2, (tokens, 1, 1))
    logits = logits.astype(np.float32)
    expected = softmax(np.float64(logits), axis=2) + eps
    for axis in [1] + [2, 1] * (iterations - 1):
        expected /= expected.sum(axis, keepdims=True) + eps
    np.testing.assert_allclose(run(sinkhorn, logits, iterations=iterations, eps=eps), expected, atol=2e-6)


def test_a_matrix_too_large_for_registers_is_refused():
    with pytest.raises(Unsupported, match="up to 8 rows"):
        sinkhorn(np.zeros((1, 9, 9), np.float32), iterations=2, eps=1e-6)


@pytest.mark.hopper
@on_every_card
def test_it_compiles_without_spills(card):
    kernel = functools.partial(sinkhorn, iterations=20, eps=1e-6)
    (report,) = compile_for(card, kernel, jax.ShapeDtypeStruct((2048, 4, 4), np.float32)).kernels
    assert report.spill_bytes == 0
