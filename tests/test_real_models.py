"""The two real models against transformers. Their files are downloaded on first use."""

import json

import numpy as np
import pytest

import mkd
from tests.models import EXACT, REFERENCE, SMALL_REAL_MODEL

CASES = json.loads((REFERENCE / "real.json").read_text())
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize("model", [SMALL_REAL_MODEL, pytest.param(GRANITE, marks=pytest.mark.slowest)])
def test_f32_gives_transformers_prompt_ids_and_greedy_tokens(model):
    llm = mkd.Engine.load(model, **EXACT, max_context=512, max_batch=1, prefill_chunk=32)
    for case in CASES[model]:
        out = llm.generate(case["prompt"], max_tokens=len(case["token_ids"]), ignore_eos=True)
        assert out.prompt_token_ids == case["prompt_token_ids"]
        assert out.token_ids == case["token_ids"]
        np.testing.assert_allclose(out.logprobs, case["logprobs"], rtol=0, atol=2e-3)


@pytest.mark.slow
def test_granite_at_the_default_precisions_answers_alike_alone_and_in_a_batch():
    llm = mkd.Engine.load(max_context=512, max_batch=4, prefix_cache=False)
    prompts = [case["prompt"] for case in CASES[GRANITE]]
    together = llm.generate(prompts, max_tokens=24)
    assert "Paris" in together[0].text and "scatter" in together[1].text
    assert together == [llm.generate(prompt, max_tokens=24) for prompt in prompts]
