"""The bounded forms of SwiGLU in each backend's experts, against float64."""

import jax
import numpy as np
import pytest
import scipy.special

import mkd
from mkd import backends
from mkd.activation import SILU, Activation
from mkd.backends.composed import experts_by_pairs
from mkd.formats import Matrix, quantize
from tests.models import TINY
from tests.test_ops import INTERPRET, TOLERANCE, assert_close, normal, rounded, run, values_of

BOUNDED = {"clamped": Activation(clamp=10), "capped": Activation(gate_cap=4, up_cap=25)}
bounded = pytest.mark.parametrize("activation", BOUNDED.values(), ids=BOUNDED)


def in_float64(activation, gate, up):
    """As GLM 5.3 Flash and Kimi K3 write theirs."""
    if activation == BOUNDED["clamped"]:
        gate, up = gate.clip(max=10), up.clip(-10, 10)
    if activation == BOUNDED["capped"]:
        return 4 * np.tanh(gate / 4) * scipy.special.expit(gate) * 25 * np.tanh(up / 25)
    return gate * scipy.special.expit(gate) * up


def experts_case(format, activations, tokens):
    """Gate and up have a deviation of 16, so many pass the bounds."""
    stacks = [quantize(2 * normal(i, 3, 64, 64), format).replace(activations=activations) for i in range(3)]
    chosen = np.stack([np.full(tokens, 2), np.resize([0, 1, -1], tokens)], 1).astype(np.int32)
    return normal(3, tokens, 64), *stacks, chosen, normal(4, tokens, 2)


def mixed_in_float64(activation, x, gate, up, down, chosen, gate_weights):
    x = rounded(x, gate.activations)
    hidden = in_float64(activation, *(x @ values_of(stack).swapaxes(1, 2) for stack in (gate, up)))
    outputs = rounded(hidden, down.activations) @ values_of(down).swapaxes(1, 2)
    return (outputs[chosen, np.arange(len(x))[:, None]] * (gate_weights * (chosen >= 0))[..., None]).sum(1)


@bounded
@pytest.mark.parametrize(
    ("backend", "activations", "tokens"),
    [
        ("xla", "f32", 5),
        ("native", "f32", 5),
        pytest.param("interpret", "bf16", 65, marks=[*INTERPRET.marks, pytest.mark.slow], id="sorted"),
    ],
)
def test_experts_match_float64(backend, activations, tokens, activation):
    case = experts_case("mxfp4", activations, tokens)
    mixed = run(backend, lambda b, *operands: b.experts(*operands, activation=activation), *case)
    assert_close(mixed, mixed_in_float64(activation, *case), TOLERANCE[backend])


def test_experts_by_pairs_match_float64():
    case, activation = experts_case("mxfp4", "f32", 5), BOUNDED["capped"]
    mixed = run("xla", lambda b, *operands: experts_by_pairs(b.matmul, *operands, activation), *case)
    assert_close(mixed, mixed_in_float64(activation, *case), 1e-5)


@bounded
def test_native_is_accurate_at_every_size_and_keeps_nan(activation):
    """Token t has one gate value and one up value, which pass through a single hidden column."""
    sizes = np.geomspace(1e-6, 1e6, 200)
    values = np.float32([0, *sizes, *-sizes])
    x = np.stack([values.clip(-80), np.random.default_rng(0).permutation(values)], 1)
    x[0] = np.nan
    gate, up, down = (Matrix(np.float32([one])) for one in ([[1, 0]], [[0, 1]], [[1], [0]]))
    choices = np.zeros((len(x), 1), np.int32), np.ones((len(x), 1), np.float32)
    found = run("native", lambda b, x: b.experts(x, gate, up, down, *choices, activation), x)[:, 0]
    np.testing.assert_allclose(found, in_float64(activation, *x.T.astype(float)), rtol=1e-6, atol=1e-37)


@bounded
@pytest.mark.optimised
def test_a_native_row_is_bitwise_the_same_in_any_batch(activation):
    x, *stacks, chosen, weights = experts_case("mxfp4", "int8", 77)

    @jax.jit
    def experts_and_mlp(x, chosen, weights):
        dense = activation(16 * x[:, :31], 16 * x[:, 33:])
        return backends.native.experts(x, *stacks, chosen, weights, activation), dense

    whole = experts_and_mlp(x, chosen, weights)
    for rows in (1, 3):
        for part, all_rows in zip(
            experts_and_mlp(x[-rows:], chosen[-rows:], weights[-rows:]), whole, strict=True
        ):
            np.testing.assert_array_equal(part, all_rows[-rows:])


@pytest.mark.parametrize("bound", [0, -1, float("nan"), "10"])
def test_a_bound_must_be_a_positive_number(bound):
    with pytest.raises(mkd.OptionError, match="clamp must be a positive number"):
        Activation(clamp=bound)


@pytest.mark.slow
def test_a_users_experts_get_only_the_activations_that_they_ask_for(monkeypatch):
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    native, given = backends.get("native"), set()

    def silu_only(x, gate, up, down, chosen, gate_weights, **ignored):
        return native.experts(x, gate, up, down, chosen, gate_weights)

    def any_activation(*operands, activation):
        given.add(activation)
        return native.experts(*operands, activation)

    def backend_of_experts(family, experts):
        model = mkd.Model.load(TINY / family, backend=native.replace(name="mine", experts=experts))
        return model.decode_weights.layers[-1]["expert_down"].backend.name

    assert backend_of_experts("mixtral", silu_only) == "mine"
    with pytest.warns(mkd.MkdWarning, match="using native for .*clamp.*no `activation` parameter"):
        assert backend_of_experts("glm5_next", silu_only) == "native"
    assert backend_of_experts("glm5_next", any_activation) == "mine"
    assert given and SILU not in given
