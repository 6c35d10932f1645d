"""The two real models against transformers. Their files are downloaded on first use."""

import json

import numpy as np
import pytest

import mkd
from mkd.checkpoint.files import Location
from tests.models import EXACT, GRANITE, REFERENCE

pytestmark = pytest.mark.optimised

CASES = json.loads((REFERENCE / "real.json").read_text())
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_f32_gives_transformers_prompt_ids_and_greedy_tokens(model):
    llm = mkd.Engine.load(model, **EXACT, max_context=512, max_batch=1, prefill_chunk=32)
    for case in CASES[model]:
        out = llm.generate(case["prompt"], max_tokens=len(case["token_ids"]), ignore_eos=True)
        assert out.prompt_token_ids == case["prompt_token_ids"]
        assert out.token_ids == case["token_ids"]
        np.testing.assert_allclose(out.logprobs, case["logprobs"], rtol=0, atol=2e-3)


def test_smollm2_matches_transformers():
    try:
        Location(SMOLLM2)
    except mkd.CheckpointError as error:
        if "the hub answered HTTP" not in str(error):
            raise
        pytest.skip(str(error))  # a mirror of the hub may lack it; Granite's test never skips
    assert_f32_gives_transformers_prompt_ids_and_greedy_tokens(SMOLLM2)


@pytest.mark.slow
def test_granite_matches_transformers():
    assert_f32_gives_transformers_prompt_ids_and_greedy_tokens(GRANITE)


@pytest.mark.slowest
def test_granite_at_the_default_precisions_answers_alike_alone_and_in_a_batch():
    llm = mkd.Engine.load(max_context=512, max_batch=4, prefix_cache=False)
    prompts = [case["prompt"] for case in CASES[GRANITE]]
    together = llm.generate(prompts, max_tokens=24)
    assert "Paris" in together[0].text and "scatter" in together[1].text
    assert together == [llm.generate(prompt, max_tokens=24) for prompt in prompts]
