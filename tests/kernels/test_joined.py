"""The Hopper backend joins projections at load. To its users, each is still a matrix of its own."""

import tests.kernels.harness  # noqa: F401  # isort: skip

import jax
import numpy as np
import pytest

import mkd
from mkd.bench.shapes import TINY
from mkd.worker.stacking import stacked

pytestmark = pytest.mark.slow

SHAPE = TINY["grouped"] | {"num_hidden_layers": 2}
INT4 = mkd.Precision("int4", rest="int4")


def weights(backend):
    return mkd.Engine.random(SHAPE, prefill=INT4, decode=INT4, backend=backend, max_batch=1).decode_weights


def test_a_joined_matrix_is_read_and_replaced_by_its_own_name():
    joined, apart = weights("interpret"), weights("xla")
    assert {"q+k+v", "expert_gate+expert_up"} <= joined.layers[0].held.keys()
    assert joined.layers[0].keys() == apart.layers[0].keys() and "q+k+v" not in joined.layers[0]
    changed = joined.with_tensors({"layers.0.k": joined.layers[0]["v"]})
    for name in ("q", "k", "v", "expert_gate", "expert_up"):
        assert name in joined.layers[0]
        np.testing.assert_array_equal(joined.layers[0][name].dequantize(), apart.layers[0][name].dequantize())
        expected = apart.layers[0]["v" if name == "k" else name]
        np.testing.assert_array_equal(changed.layers[0][name].dequantize(), expected.dequantize())


def test_each_stacked_vector_is_found_again():
    norms = [f"layers.{layer}.{name}" for layer in (0, 1) for name in ("attention_norm", "mlp_norm")]
    original = weights("interpret").with_tensors(
        {path: np.full(64, n, np.float32) for n, path in enumerate(norms)}
    )
    packed = stacked(original)
    assert len(jax.tree.leaves(packed)) == len(jax.tree.leaves(original)) - 3
    layers = packed.unpack().layers
    assert [layer[name].value()[0] for layer in layers for name in ("attention_norm", "mlp_norm")] == [
        0,
        1,
        2,
        3,
    ]
