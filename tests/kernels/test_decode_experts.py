from tests.kernels.harness import everywhere  # isort: skip

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mkd.activation import SILU
from pallas_kernels import Unsupported
from pallas_kernels.experts_decode import decode_experts
from tests.kernels.compiling import compile_for, on_every_card
from tests.kernels.matmul_cases import (
    abstract_operands,
    assert_weights_are_not_copied,
    fill_with_nan,
    options_for,
    random_weights,
    slow,
)
from tests.test_activations import BOUNDED, in_float64

# The reference rounds x and the weights as the kernels do. That leaves one rounding, of the hidden values.
TOLERANCE = 2.0**-8


def rounded(values):
    return values.astype(np.float32).astype(jnp.bfloat16).astype(float)


@everywhere
@pytest.mark.parametrize(
    ("weight_format", "hidden", "width", "chosen", "splits"),
    [
        pytest.param(
            "int4-32", 128, 64, [[3, 0], [-1, 3], [4, 2]], None, id="shared-absent-and-out-of-range"
        ),
        slow("int4-64", 576, 64, [[2, 0]], 2),  # an uneven split, and a short last tile
        slow("fp8-128", 128, 256, [[0, 3]] * 9, 1),
        slow("nvfp4", 128, 64, [[3, 0], [2, 3]], None),
        slow("uint4-32", 128, 64, [[2, 0]], None),
        slow("uint4-128-f16", 256, 256, [[2]] * 17, 1),  # as AWQ's: each stage has 64 bytes of zero points
        slow("int8-128", 128, 64, [[2, 0]], None),
        slow("bf16", 64, 128, [[2, 2]], 3),  # one expert twice, and a split with nothing to add
        slow("int4-32", 64, 64, [[-1, -1]], None),
    ],
)
def test_matches_float64_with_nan_in_an_unused_expert(
    run, weight_format, hidden, width, chosen, splits, count=4, activation=SILU
):
    rng, chosen = np.random.default_rng(0), np.array(chosen, np.int32)
    stacks, exact = [], []
    pieces = 2 if weight_format == "nvfp4" else 1  # its gate and up have a gain each, so cannot be joined
    for shape in *[(count, 2 * width // pieces, hidden)] * pieces, (count, hidden, width):
        weights, scales, values = random_weights(rng, weight_format, shape)
        fill_with_nan(weights, scales, expert=1)
        stacks.append((weights, scales))
        exact.append(rounded(values))
    exact = np.concatenate(exact[:-1], axis=1), exact[-1]
    size = 1 if activation == SILU else 12  # of gate and up, which must pass the bounds
    x = rng.normal(0, size / exact[0].std() / hidden**0.5, (len(chosen), hidden)).astype(np.float32)
    gate_weights = rng.uniform(0.1, 1, chosen.shape).astype(np.float32)

    expected, magnitude = np.zeros((2, *x.shape))
    for (token, choice), expert in np.ndenumerate(chosen):
        if 0 <= expert < count:
            gate, up = np.split(exact[0][expert] @ rounded(x[token]), 2)
            terms = exact[1][expert] * (in_float64(activation, gate, up) * gate_weights[token, choice])
            expected[token] += terms.sum(1)
            magnitude[token] += np.abs(terms).sum(1)
    block_rows = (options_for(weight_format).get("block_rows", 128),) * 2
    actual = np.asarray(
        run(
            decode_experts,
            x,
            stacks[:-1],
            stacks[-1],
            chosen,
            gate_weights,
            activation=activation,
            block_rows=block_rows,
            splits=splits,
        )
    )
    assert actual.dtype == np.float32 and (np.abs(actual - expected) <= TOLERANCE * magnitude).all()


@everywhere
@pytest.mark.parametrize(
    ("weight_format", "hidden", "splits", "activation"),
    [
        slow("mxfp4", 128, 1, BOUNDED["capped"]),
        # Down's gain must not pass through a bound, whether the kernel applies the activation or XLA does.
        pytest.param("nvfp4", 128, 1, BOUNDED["clamped"], marks=pytest.mark.slowest),
        pytest.param("nvfp4", 512, 2, BOUNDED["capped"], marks=pytest.mark.slowest),
    ],
    ids=str,
)
def test_bounded_activations_match_float64(run, weight_format, hidden, splits, activation):
    test_matches_float64_with_nan_in_an_unused_expert(
        run, weight_format, hidden, 64, [[3, 0], [2, 3]], splits, activation=activation
    )


@pytest.mark.slow
@everywhere
def test_a_token_that_is_nan_leaves_the_others_as_they_were(run):
    rng = np.random.default_rng(0)
    stacks = [random_weights(rng, "int4-32", shape)[:2] for shape in ((2, 128, 64), (2, 64, 64))]
    x, chosen, gate_weights = (
        rng.normal(size=(2, 64)).astype(np.float32),
        np.int32([[0], [1]]),
        np.float32([[1], [1]]),
    )
    before = run(decode_experts, x, stacks[:1], stacks[1], chosen, gate_weights)
    x[1] = np.nan
    after = run(decode_experts, x, stacks[:1], stacks[1], chosen, gate_weights)
    assert (after[0] == before[0]).all() and np.isnan(after[1]).all()


def operands(weight_format, tokens, experts, width, hidden):
    x, *gate_up, _ = abstract_operands(weight_format, tokens, (experts, 2 * width, hidden))
    down = abstract_operands(weight_format, tokens, (experts, hidden, width))[1:3]
    return x, [tuple(gate_up)], down, *(jax.ShapeDtypeStruct((tokens, 8), t) for t in (np.int32, np.float32))


def test_too_many_tokens_are_refused():
    with pytest.raises(Unsupported, match="at most 64 tokens"):
        jax.eval_shape(decode_experts, *operands("int4-32", 65, 8, 64, 64))


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(
    "case",
    [
        ("int4-32", 1, 384, 2048, 7168),
        ("int4-32", 64, 384, 256, 7168),
        ("fp8-128", 32, 128, 768, 2048),
        ("nvfp4", 1, 128, 768, 2048),
        ("uint4-32", 1, 32, 512, 1024),
        ("int8-128", 32, 32, 512, 1024),
    ],
    ids=str,
)
def test_compiles_without_spills_or_a_copy_of_the_weights(card, case, activation=SILU):
    arguments = operands(*case)
    compiled = compile_for(card, functools.partial(decode_experts, activation=activation), *arguments)
    assert len(compiled.kernels) == 3 and not any(
        report.spill_bytes or report.wgmma_serialized for report in compiled.kernels
    )
    for weights, _ in *arguments[1], arguments[2]:
        assert_weights_are_not_copied(compiled, weights)


@pytest.mark.slowest
@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize("tokens", [1, 64])
def test_kimi_k3s_experts_compile_likewise(card, tokens):
    case = "mxfp4", tokens, 112, 3072, 3584
    test_compiles_without_spills_or_a_copy_of_the_weights(card, case, BOUNDED["capped"])
