"""What a user puts into a model is checked as it comes in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd.formats import Simulated, kv_format, quantize
from tests.models import EXACT, TINY

ONES = np.ones((32, 64), np.float32)


@functools.cache
def model(**options):
    return mkd.Model.load(TINY / "granitemoe", **EXACT | options)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            "layers.0.expert_up",
            lambda: quantize(np.stack([ONES] * 2), "f32"),
            r"expert_up must have shape \(8, 32, 64\)",
        ),
        ("layers.0.k", lambda: quantize(ONES.T, "f32"), r"shape \(32, 64\), not \(64, 32\)"),
        ("layers.0.k", lambda: ONES, "must be a Matrix"),
        ("layers.0.k", lambda: quantize(ONES * np.nan, "int4"), "not finite"),
        (
            "layers.0.k",
            lambda: quantize(ONES, "int4").replace(scales=ONES[:, :1]),
            r"scales .* shape \(32, 2\)",
        ),
        ("layers.0.k", lambda: quantize(ONES, "int4").replace(scales=None), "has the arrays"),
        ("layers.0.k", lambda: quantize(ONES, "fp8").replace(codes=ONES), "must be uint8, not float32"),
        ("layers.0.k", lambda: model().decode_weights.layers[0]["q"], "must have shape"),
        ("norm", lambda: jnp.ones(1), r"must have shape \(64,\)"),
        ("norm", lambda: jnp.ones(64, int), "must hold floats"),
        ("norm", lambda: jnp.full(64, jnp.inf), "not finite"),
        ("norm", lambda: None, "must be an array"),
        ("embedding", lambda: ONES, "must have shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(path, value, message):
    with pytest.raises(mkd.OptionError, match=message):
        model().decode_weights.with_tensors({path: value()})


def test_a_block_of_scales_cannot_span_devices():
    with pytest.raises(mkd.OptionError, match="each device's shard must be whole blocks"):
        model(mesh=2).decode_weights.with_tensors({"layers.0.k": quantize(ONES, "fp8")})


def test_a_numpy_array_is_copied():
    gain = np.ones(64)
    weights = model().decode_weights.with_tensors({"norm": gain})
    gain[:] = 0
    assert weights.outer["norm"].dtype == np.float32 and weights.outer["norm"].all()


def test_a_backends_name_becomes_its_value_among_weights():
    weights = model().decode_weights
    for name in ("xla", "native"):
        edited = weights.with_tensors({"layers.0.k": quantize(ONES, "f32").replace(backend=name)})
        assert edited.layers[0]["k"].backend is mkd.backends.get(name)
    with pytest.raises(mkd.OptionError, match="backend must be one of"):
        weights.with_tensors({"layers.0.k": quantize(ONES, "f32").replace(backend="fast")})


def test_a_model_checks_weights_however_they_were_made():
    weights = model().decode_weights
    spoilt = weights.replace(outer=jax.tree.map(lambda array: array * jnp.nan, weights.outer))
    one_stack = {"layers.0.expert_up": quantize(weights.layers[0]["expert_up"].dequantize(), "f32")}
    for edited, message in [
        (spoilt, "embedding has values that are not finite"),
        (weights.replace(layers=weights.layers[:1]), "2 layers, not 1"),
        (weights.with_tensors(one_stack), "one backend, not native and xla"),
    ]:
        with pytest.raises(mkd.OptionError, match=message):
            model().with_weights(decode=edited)


def test_forward_refuses_a_backend_that_it_would_ignore():
    mine = mkd.backends.get("xla").replace(name="mine", attend=lambda q, *_: jnp.zeros_like(q))
    one_matrix = {"layers.0.k": quantize(ONES, "f32").replace(backend=mine)}
    for weights in (model(backend=mine).decode_weights, model().decode_weights.with_tensors(one_matrix)):
        with pytest.raises(mkd.OptionError, match="would ignore the backend mine"):
            mkd.forward(weights, [[1, 2]])


def test_quantize_gives_a_simulated_format_one_matrix_at_a_time():
    stack = np.stack([ONES, 4 * ONES])
    relative = Simulated("relative", lambda x: x / jnp.abs(x).max(), bits=4)
    np.testing.assert_array_equal(quantize(stack, relative).dequantize(), np.ones_like(stack))


@pytest.mark.parametrize(
    ("values", "format", "message"),
    [
        (ONES, kv_format("fp8"), "takes a format's name"),
        (ONES[0], "int8", "holds matrices"),
        (ONES, Simulated("flat", jnp.ravel, 4), "flat must return floats of the shape"),
        (ONES, Simulated("odd", lambda x: x.reshape(-1, 7), 4), "odd fails on values of shape"),
    ],
)
def test_quantize_refuses_what_it_cannot_round(values, format, message):
    with pytest.raises(mkd.OptionError, match=message):
        quantize(values, format)


@pytest.mark.parametrize(
    ("round_trip", "message"),
    [
        (lambda x: x - x.mean(0), "may mix only the last axis"),
        (lambda x: jnp.round(x / x.max() * 7) * x.max() / 7, "may mix only the last axis"),
        (lambda x: jnp.cumsum(x, -2), "may mix only the last axis"),
        (jnp.log, "not finite"),
    ],
)
def test_a_kv_format_must_round_each_vector_by_itself(round_trip, message):
    weights = model().with_kv(decode=Simulated("mine", round_trip, 4)).decode_weights
    for use in (
        lambda: mkd.forward(weights, [[1]]),
        lambda: jax.eval_shape(lambda: mkd.new_cache(weights, 1)),
    ):
        with pytest.raises(mkd.OptionError, match=message):
            use()


def test_a_weight_format_must_give_finite_values():
    with pytest.raises(
        mkd.OptionError, match=r"in the format logs, layers\.0\.expert_gate has values that are not"
    ):
        model(decode=mkd.Precision(Simulated("logs", jnp.log, 4), rest="f32"))
