"""Each family against transformers, through chunked prefill, the handoff and paged decode."""

import dataclasses

import numpy as np
import pytest

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.families import FAMILIES as SUPPORTED
from mkd.checkpoint.files import Location
from mkd.engine.options import Options
from tests.models import (
    EXACT,
    FAMILIES,
    PAGE,
    TINY,
    WINDOW,
    WINDOWED,
    edit_json,
    expected,
    random_prompt,
    same_output,
    tiny,
)

PROMPT = 21  # two chunks, and past `index_topk`
ATTENTION_KINDS = ["granitemoe", "kimi_k25", "glm_moe_dsa"]
EVERYDAY = [*ATTENTION_KINDS, "llama"]


def logit_error(llm, family, prompt=PROMPT):
    tokens, logits = expected(family)
    scored = llm.score(tokens[:prompt], tokens[prompt:], logits=True)
    return np.abs(scored.logits - logits[prompt - 1 : -1]).max()


def test_every_supported_family_has_a_fixture():
    assert sorted({name.removesuffix("_text") for name in SUPPORTED}) == FAMILIES


@pytest.mark.parametrize(
    "family", [one if one in EVERYDAY else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES]
)
def test_f32_logits_match_transformers(family):
    assert logit_error(tiny(family, **EXACT), family) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ATTENTION_KINDS)
def test_plain_jax_logits_match_transformers(family):
    assert logit_error(tiny(family, backend="xla", **EXACT), family) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "backend"),
    [
        ("qwen2_mixed", "native"),
        ("mistral_window", "native"),
        pytest.param("qwen2_mixed", "xla", marks=pytest.mark.slowest),
    ],
)
def test_windows_match_transformers_cold_and_after_a_prefix_hit(model, backend):
    llm, prompt = tiny(model, backend=backend, **EXACT), 61
    assert len(expected(model)[0]) > 6 * WINDOW
    assert logit_error(llm, model, prompt) < 1e-4 and llm.stats().prefix_hit_tokens == 0
    assert logit_error(llm, model, prompt) < 1e-4 and llm.stats().prefix_hit_tokens == 7 * PAGE
    assert logit_error(llm, model, PROMPT) < 1e-4  # its pages left the window long ago
    assert llm.stats().prefix_hit_tokens == 9 * PAGE


@pytest.mark.slow
@pytest.mark.parametrize("model", WINDOWED)
@pytest.mark.parametrize("window", [512, WINDOW + 1])
def test_the_windowed_fixtures_notice_another_window(model_copy, model, window):
    edit_json((folder := model_copy(model)) / "config.json", sliding_window=window)
    tokens, logits = expected(model)
    errors = np.abs(mkd.forward(tiny(folder, **EXACT).decode_weights, [tokens])[0] - logits).max(-1)
    assert errors[:WINDOW].max() < 1e-4 and errors[WINDOW:].min() > 0.01


@pytest.mark.slow
def test_the_sparse_fixture_notices_a_dense_attention():
    checkpoint = open_checkpoint(Location(TINY / "glm_moe_dsa"))
    config, source = checkpoint.config, checkpoint.open_source()
    everything = dataclasses.replace(config.layer_configs[0].indexer, top_k=64)
    layers = tuple(
        dataclasses.replace(layer, attention=dataclasses.replace(layer.attention, indexer=everything))
        for layer in config.layer_configs
    )
    config = dataclasses.replace(config, layer_configs=layers)
    changed = dataclasses.replace(checkpoint, config=config, open_source=lambda: source)
    llm = mkd.Engine._open(changed, Options(**EXACT, page_size=PAGE, max_context=96))
    assert logit_error(llm, "glm_moe_dsa") > 0.1


@pytest.mark.parametrize("family", [pytest.param("kimi_k25", marks=pytest.mark.slowest), "glm_moe_dsa"])
@pytest.mark.slow
@pytest.mark.optimised
def test_latent_caches_share_prefixes_batch_exactly_and_catch_faults(family):
    llm = tiny(family, max_batch=4, prefill_chunk=32)
    prompts = [random_prompt(0, 20) + random_prompt(n, n) for n in range(1, 5)]
    solo = [llm.generate(p, max_tokens=12, ignore_eos=True, cache_salt=str(p)) for p in prompts]
    assert llm.stats().prefix_hit_tokens == 0
    requests = [llm.submit(p, max_tokens=12, ignore_eos=True) for p in prompts]
    while len(requests[-1].token_ids) < 2:
        llm.step()
    mkd.faults.inject(llm, requests[0], "stale_page")
    mkd.faults.inject(llm, requests[1], "nan_contents")
    outputs = [llm.wait(request) for request in requests]
    assert [out.finish_reason for out in outputs] == ["aborted", "aborted", "length", "length"]
    assert all(map(same_output, outputs[2:], solo[2:]))
    assert llm.stats().prefix_hit_tokens == 3 * 2 * PAGE
