"""`mkd.forward` against transformers, the engine and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd.formats import quantize
from tests.models import EXACT, WINDOWED, expected, random_prompt, tiny

TOKENS = np.array([random_prompt(seed, 12) for seed in range(2)])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def loss(weights):
    logprobs = jax.nn.log_softmax(mkd.forward(weights, TOKENS))
    return -jnp.take_along_axis(logprobs[:, :-1], TOKENS[:, 1:, None], axis=-1).mean()


def values_of(weights, *paths):
    held = {tensor.path: value for tensor, value in weights.tensors().items()}
    return {path: held[path] if path.endswith("norm") else held[path].dequantize() for path in paths}


def with_values(weights, values, format="f32"):
    return weights.with_tensors(
        {p: v if p.endswith("norm") else quantize(v, format) for p, v in values.items()}
    )


@pytest.mark.parametrize("family", ["granitemoe", *map(slow, ["llama", "kimi_k2", "glm_moe_dsa", *WINDOWED])])
def test_every_position_matches_transformers(family):
    tokens, logits = expected(family)
    np.testing.assert_allclose(
        mkd.forward(tiny(family, **EXACT).decode_weights, [tokens])[0], logits, atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "paths", "mesh"),
    [
        ("granitemoe", ["layers.0.k", "layers.0.router", "layers.1.expert_up"], 1),
        slow("llama", ["layers.0.v", "layers.0.gate", "layers.0.attention_norm"], 1),
        slow("kimi_k2", ["layers.0.kv_down", "layers.0.k_up", "layers.1.expert_down"], 1),
        slow("glm_moe_dsa", ["layers.2.kv_down", "layers.2.v_up"], 1),
        slow("granitemoe", ["layers.0.k", "layers.0.router", "layers.1.expert_up"], 2),
    ],
)
def test_gradients_match_finite_differences(family, paths, mesh):
    weights = tiny(family, **EXACT, mesh=mesh).decode_weights
    values, loss_at = values_of(weights, *paths), lambda values: loss(with_values(weights, values))
    for path, gradient in jax.grad(loss_at)(values).items():
        # Partly at random, so that a gradient with parts missing cannot pass.
        direction = np.random.default_rng(0).normal(size=gradient.shape) / gradient.size**0.5
        sizes = np.linalg.norm(values[path], axis=-1, keepdims=True)  # a latent's rows are tiny
        direction = sizes * (direction + sizes * gradient / np.linalg.norm(sizes * gradient))
        direction = direction.astype(np.float32)
        above, below = (loss_at(values | {path: values[path] + step * direction}) for step in (2e-3, -2e-3))
        assert float(jnp.vdot(gradient, direction)) == pytest.approx(float(above - below) / 4e-3, rel=0.01), (
            path
        )


@pytest.mark.slow
def test_vmap_over_tokens_and_over_weights():
    weights = tiny(**EXACT).decode_weights
    whole, norm = mkd.forward(weights, TOKENS), weights.outer["norm"]
    by_row = jax.vmap(lambda row: mkd.forward(weights, row[None])[0])(TOKENS)
    np.testing.assert_allclose(by_row, whole, atol=1e-5)
    by_gain = jax.vmap(lambda gain: mkd.forward(weights.with_tensors({"norm": norm * gain}), TOKENS))
    np.testing.assert_allclose(by_gain(jnp.array([1.0, 2.0])), [whole, 2 * whole], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4,kv=fp8", "uint4,rest=int8,kv=int4"])
def test_it_rounds_as_the_engine_does_and_gradients_pass_through(recipe):
    llm, exact = tiny(prefill=recipe, decode=recipe), tiny(**EXACT).decode_weights
    weights, tokens = llm.decode_weights, TOKENS[0].tolist()
    served = llm.score(tokens[:4], tokens[4:], logits=True).logits
    error, rounding = (np.median(np.abs(mkd.forward(w, TOKENS)[0, 3:-1] - served)) for w in (weights, exact))
    assert error < rounding / 100

    # These reach the loss only through rounded weights, activations and KV.
    values = values_of(exact, "layers.0.k", "layers.0.v")
    wanted = jax.grad(lambda values: loss(with_values(exact, values)))(values)
    found = jax.jit(jax.grad(lambda values: loss(with_values(weights, values, "int8"))))(values)
    for path in values:
        assert np.corrcoef(found[path].ravel(), wanted[path].ravel())[0, 1] > 0.7


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "uint4", "nvfp4", "mxfp4"])
def test_the_gradient_of_a_quantised_matrix_is_that_of_its_source(format):
    values, slopes = np.random.default_rng(0).normal(size=(2, 4, 32)).astype(np.float32)
    total = lambda values: jnp.vdot(quantize(values, format).dequantize(), slopes)  # noqa: E731
    found, gradient = jax.value_and_grad(total)(values)
    assert found == total(values) and (gradient == slopes).all()
    assert jax.jit(lambda values: quantize(values, format))(values).gradient_path is None
    with pytest.raises(mkd.OptionError, match=r"jax\.grad inside jax\.jit"):
        jax.grad(jax.jit(total))(values)


def test_the_steps_refuse_a_gradient_that_they_would_lose():
    weights = tiny(decode="f32,kv=fp8", backend="xla").decode_weights
    cache, values = mkd.new_cache(weights, 2, 8), values_of(weights, "layers.0.k")
    sequences = mkd.Sequences(cache)
    inputs = sequences.for_decode({sequences.new(): 5})

    def step(format, values):
        return mkd.decode_step(with_values(weights, values, format), cache, *inputs)[1].logits

    for format in ("f32", "int4"):
        with pytest.raises(mkd.OptionError, match=r"use mkd\.forward"):
            jax.jvp(functools.partial(step, format), (values,), (values,))


@pytest.mark.parametrize(
    ("tokens", "named"),
    [([1, 2], "rows, T"), ([[0.5]], "integers"), ([[264]], "vocabulary"), ([[0] * 513], "512")],
)
def test_bad_tokens_are_refused(tokens, named):
    with pytest.raises(mkd.RequestError, match=named):
        mkd.forward(tiny().decode_weights, tokens)
