"""Sliding windows in the engine: what is freed, shared and checked. test_families.py has their logits."""

import collections

import jax
import numpy as np
import pytest

import mkd
from mkd.faults import HANDOFF_KINDS, KINDS, inject
from mkd.scheduler.pool import Holding
from mkd.scheduler.state import prefix_keys
from tests.churn import soak
from tests.models import EXACT, PAGE, TINY, expected, random_prompt, same_output, tiny
from tests.test_integrity import CAUGHT_AS

WINDOW, POOL = 13, 12
LONG = {"max_tokens": 40, "ignore_eos": True}
PROMPT = random_prompt(0, 42)
slow = pytest.mark.slow


def mixed(**options):
    return tiny("qwen2_mixed", pages=POOL, max_batch=4, prefill_chunk=32, **options)


@pytest.fixture(scope="module")
def alone():
    return mixed().generate(PROMPT, **LONG)


def test_a_long_request_holds_only_its_windows_pages_and_every_page_of_the_full_layers():
    llm = mixed(overlap=False)
    request = llm.submit(PROMPT, **LONG)
    while not llm.step():
        cached, entries = len(PROMPT) + len(request.token_ids) - 1, collections.defaultdict(list)
        for page in llm.pages():
            assert page.found == page.expected
            entries[page.group].append(page.entry)
        if request.token_ids:
            seen_next = sorted({position // PAGE for position in range(cached - WINDOW + 1, cached)})
            assert entries == {0: list(range(seen_next[-1] + 1)), 1: seen_next}
            assert llm.stats().pages_in_use == len(entries[0]) + len(seen_next)
    assert len(request.token_ids) == 40 and llm.stats().pages_in_use == 0


def test_a_prefix_is_shared_only_where_every_group_still_has_it(alone):
    llm = mixed()
    llm.generate(PROMPT, max_tokens=1)
    keys = prefix_keys(llm.prepare(PROMPT, max_tokens=1), PAGE)
    windowed = llm._stages.prefill_pool.allocators[1]
    for lost, hit in ((keys[:3], 40), (keys[4:5], 0), ((), 40), (keys[3:4], 24)):
        windowed.forget(lost)
        request = llm.submit(PROMPT, **LONG)
        assert (llm.wait(request), request.cached_tokens) == (alone, hit)


@pytest.mark.parametrize("kind", KINDS + HANDOFF_KINDS)
def test_a_fault_in_a_windows_pages_is_caught_and_replayed(kind, alone):
    llm = mixed(on_fault="replay")
    request = llm.submit(PROMPT, **LONG)
    while kind in KINDS and len(request.token_ids) < 18:
        llm.step()
    inject(llm, request, kind)
    assert same_output(llm.wait(request), alone)
    assert [fault.kind for fault in request.faults] == [CAUGHT_AS[kind]]


def test_a_page_freed_one_token_too_soon_is_caught(alone, monkeypatch):
    slide = Holding.slide
    monkeypatch.setattr(Holding, "slide", lambda holding, cached: slide(holding, cached + 1))
    out = mixed(overlap=False).generate(PROMPT, **LONG)
    assert [fault.kind for fault in out.faults] == ["generation"]
    assert out.logprobs == alone.logprobs[: len(out.logprobs)]


@slow
def test_a_short_soak_with_two_cache_groups():
    tally = soak("replay", faults=150, reallocations=1000, seed=0, model="qwen2_mixed")
    assert all(tally[name] > 0 for name in ("length", "aborted", "preemptions", "prefix_hit_tokens"))


@slow
def test_a_split_cache_gives_transformers_logits_one_token_and_many_at_a_time():
    tokens, logits = expected("mistral_window")
    llm = tiny("mistral_window", **EXACT, mesh=8, prefill_mesh=1, kv_sharding="tokens", step_shapes="few")
    assert llm.sizes.token_ways == 4
    for prompt in (2, len(tokens) - 7):
        scored = llm.score(tokens[:prompt], tokens[prompt:], logits=True)
        np.testing.assert_allclose(scored.logits, logits[prompt - 1 : -1], rtol=0, atol=1e-4)


@slow
def test_sequences_keep_every_page_so_that_they_can_be_cut_to_before_the_window():
    tokens, logits = expected("qwen2_mixed")
    weights = mkd.Model.load(TINY / "qwen2_mixed", **EXACT).decode_weights
    cache = mkd.new_cache(weights, POOL, PAGE)
    sequences = mkd.Sequences(cache)
    first = sequences.new()
    cache, _ = jax.jit(mkd.prefill_step)(weights, cache, *sequences.for_prefill({first: tokens[:50]}))
    cache, second = sequences.fork(cache, first)
    cache = sequences.truncate(cache, second, 19)
    inputs = sequences.for_decode({first: tokens[50], second: tokens[19]})
    _, output = jax.jit(mkd.decode_step)(weights, cache, *inputs)
    np.testing.assert_allclose(output.logits, logits[[50, 19]], rtol=0, atol=1e-4)
    with pytest.raises(mkd.OptionError, match="pages has 3 numbers, but the model's cache groups are 2"):
        mkd.new_cache(weights, [4, 4, 4], PAGE)
