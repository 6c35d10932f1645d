"""Latents as small as GLM 5.2's, in an FP8 cache."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import mkd
from tests.models import F32, TINY, edit_tensors, expected, tiny

FP8_CACHE = mkd.Precision("f32", kv="fp8")


def logit_error(llm, family):
    tokens, logits = expected(family)
    return np.abs(llm.score(tokens[:21], tokens[21:], logits=True).logits - logits[20:-1]).mean()


def without_scales(llm):
    model = dataclasses.replace(llm.model, decode_weights=llm.decode_weights.replace(kv_scales=()))
    return mkd.Engine.from_model(model, **llm.options)


@pytest.mark.slow
def test_derived_scales_keep_what_a_scale_of_one_loses():
    llm = tiny("glm4_moe_lite", prefill=F32, decode=FP8_CACHE)
    unscaled = without_scales(llm)
    with pytest.warns(mkd.MkdWarning, match="underflowed to zero"):
        assert logit_error(llm, "glm4_moe_lite") < logit_error(unscaled, "glm4_moe_lite") / 1.5
    assert llm.stats().underflowed_values == llm.stats().saturated_values == 0
    assert unscaled.stats().underflowed_values > 50


@pytest.mark.slow
@pytest.mark.parametrize(("family", "backend"), [("glm4_moe_lite", "xla"), ("glm_moe_dsa", "native")])
def test_steps_round_the_cache_as_forward_does(family, backend):
    llm, (tokens, _) = tiny(family, prefill=FP8_CACHE, decode=FP8_CACHE, backend=backend), expected(family)
    scales = dict(llm.decode_weights.kv_scales)
    assert scales["0.latents"] < scales["0.rotary"] / 16
    stepped = llm.score(tokens[:4], tokens[4:8], logits=True).logits
    np.testing.assert_allclose(stepped, mkd.forward(llm.decode_weights, [tokens[:7]])[0, 3:], atol=1e-3)


def test_no_input_can_pass_the_derived_bounds():
    """The worst input for a row is that row, and for a latent's column, that column alone."""
    model = mkd.Model.load(TINY / "glm_moe_dsa", prefill=F32, decode=F32, backend="xla")
    layer, scales = model.decode_weights.layers[0], dict(model.decode_weights.kv_scales)
    rows = np.asarray(layer["kv_down"].dequantize()[32:] * layer["attention_norm"], np.float64)
    worst = {
        "latents": 32**0.5 * np.abs(layer["kv_down_norm"]).max(),
        "rotary": (rows @ (rows / np.sqrt(np.mean(rows**2, 1, keepdims=True))).T).max(),
    }
    for name, value in worst.items():
        assert 448 / 8 < value / scales[f"0.{name}"] <= 448


@pytest.mark.parametrize(
    ("factor", "message"), [(1 / 1024, r"1\d% of KV values underflowed"), (512, "clipped to the FP8 range")]
)
def test_values_that_do_not_fit_are_counted(model_copy, factor, message):
    def resize(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= ml_dtypes.bfloat16(factor)

    edit_tensors(folder := model_copy(), resize)
    with pytest.warns(mkd.MkdWarning, match=message):
        without_scales(tiny(folder)).generate(list(range(20)), max_tokens=2)
