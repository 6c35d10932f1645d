from tests.kernels.harness import everywhere  # isort: skip

import jax
import numpy as np
import pytest

from pallas_kernels import Unsupported
from pallas_kernels.routing import Routing, route
from tests.kernels.compiling import compile_for, on_every_card


def routed_in_float64(logits, bias, routing):
    logits = logits.astype(float)
    scores = (
        np.exp(logits) / np.exp(logits).sum(1, keepdims=True) if bias is None else 1 / (1 + np.exp(-logits))
    )
    ranking = logits if bias is None else scores + bias
    if routing.groups > 1:
        grouped = ranking.reshape(len(logits), routing.groups, -1).copy()
        merits = np.sort(grouped)[..., -routing.group_leaders :].sum(-1)
        for token, order in enumerate(np.argsort(-merits, kind="stable")):
            grouped[token, order[routing.top_groups :]] = -np.inf
        ranking = grouped.reshape(ranking.shape)
    chosen = np.argsort(-ranking, kind="stable")[:, : routing.top_k]
    gate_weights = np.take_along_axis(scores, chosen, 1)
    return chosen, routing.scale * gate_weights / (
        gate_weights.sum(1, keepdims=True) if routing.normalise else 1
    )


@everywhere
@pytest.mark.parametrize(
    ("experts", "has_bias", "routing"),
    [
        pytest.param(32, False, Routing(8), id="granite"),
        pytest.param(40, True, Routing(3, scale=2.5, groups=5, top_groups=2), id="groups"),
        pytest.param(40, False, Routing(3, False, 16, 5, 2, 1), id="deepseek-v2", marks=pytest.mark.slow),
        pytest.param(384, True, Routing(8, scale=2.827), id="kimi", marks=pytest.mark.slow),
        pytest.param(7, False, Routing(2, normalise=False), id="not-normalised", marks=pytest.mark.slow),
        pytest.param(8, True, Routing(1), id="one-expert-a-token", marks=pytest.mark.slow),
    ],
)
def test_matches_float64_with_ties_and_a_nan(run, experts, has_bias, routing):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4, experts)).astype(np.float32)
    bias = rng.integers(-2, 1, experts).astype(np.float32) / 4 if has_bias else None
    logits[2] = 0
    expected_experts, expected_weights = routed_in_float64(logits[:3], bias, routing)
    logits[3, 5] = np.nan
    stacked = (np.stack([bias * np.nan, bias]), np.int32([1])) if has_bias else None
    first = np.int32([0, 3, -3, 0])
    chosen, gate_weights = run(
        lambda *a, **k: route(*a[:2], routing, a[2], experts, **k), np.stack([logits / 2] * 2), stacked, first
    )
    local = expected_experts - first[:3, None]
    np.testing.assert_array_equal(chosen[:3], np.where((local >= 0) & (local < experts), local, -1))
    np.testing.assert_allclose(gate_weights[:3], expected_weights, rtol=1e-5)
    assert (
        np.isnan(gate_weights[3]).any()
        and len(set(chosen[3].tolist()) & set(range(experts))) == routing.top_k
    )


def test_too_many_experts_are_refused():
    with pytest.raises(Unsupported, match="8 to 1024 experts"):
        route(np.zeros((1, 1, 2048), np.float32), None, Routing(8), np.int32([0]), 2048)


@pytest.mark.hopper
@on_every_card
def test_compiles_with_groups_and_without_spills(
    card,
):
    logits, bias = (
        jax.ShapeDtypeStruct((28, 32, 256), np.float32),
        jax.ShapeDtypeStruct((60, 256), np.float32),
    )

    def kernel(logits, bias):
        return route(
            logits, (bias, np.int32([7])), Routing(8, groups=8, top_groups=4), np.zeros(32, np.int32), 256
        )

    (report,) = compile_for(card, kernel, logits, bias).kernels
    assert report.spill_bytes == 0
