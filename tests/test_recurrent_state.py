"""Recurrent state under an engine: the same bits however a request is run, and every fault caught."""

import jax
import numpy as np
import pytest

import mkd
from mkd.faults import HANDOFF_KINDS, KINDS, SNAPSHOT_KINDS, STATE_KINDS, inject
from mkd.scheduler.pool import SlotHolding
from tests.churn import fallible_drafter, soak
from tests.drafting import make_drafts_free
from tests.models import DRAFTERS, HYBRIDS, PAGE, TINY, random_prompt, same_output, state_of, tiny
from tests.serving import SETTINGS, serving
from tests.test_tiers import HOST, check_every_tier

slow, slowest = pytest.mark.slow, pytest.mark.slowest

MODEL = "kimi_linear"
ASKED = {"max_tokens": 30, "ignore_eos": True, "temperature": 1.0, "seed": 3}
COMMON = random_prompt(0, 3 * PAGE + 2)
PROMPTS = [COMMON + random_prompt(n, length) for n, length in enumerate([1, 6, 19, 38], start=1)] + [[7]]
CAUGHT_AS = {
    "stale_slot": "generation",
    "foreign_slot": "digest",
    "repeated_step": "length",
    "missed_step": "length",
    "overwritten_snapshot": "length",
}


def engine(model=MODEL, pages=12, **options):
    """The longest request fills the decode pool. Pools of one size share their compilations."""
    return tiny(model, pages=pages, prefill_kv_memory="2MiB", **options)


def cold(model=MODEL, prompts=PROMPTS, asked=ASKED, **options):
    llm = engine(model, prefix_cache=False, overlap=False, **options)
    return [llm.generate(prompt, **asked) for prompt in prompts]


@pytest.fixture(scope="module")
def alone():
    return cold()


def assert_same(found, wanted):
    assert all(same_output(*pair) for pair in zip(found, wanted, strict=True))


def with_hits(llm, prompts, asked=ASKED):
    """The completions, and how many tokens of each prompt were cached."""
    requests = [llm.submit(prompt, **asked) for prompt in prompts]
    return list(map(llm.wait, requests)), [request.cached_tokens for request in requests]


def knowing(replies, wrong_every=5):
    """A drafter that is sometimes wrong."""
    wholes = [one.prompt_token_ids + one.token_ids for one in replies]

    def draft(tokens, most):
        rest = next(whole for whole in wholes if whole[: len(tokens)] == tokens)[len(tokens) :]
        return [token ^ ((len(tokens) + at) % wrong_every == 0) for at, token in enumerate(rest[:most])]

    return draft


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(MODEL, marks=slow),
        *(
            pytest.param(one, marks=[slowest, pytest.mark.optimised], id=f"{one}, optimised")
            for one in HYBRIDS
        ),
    ],
)
def test_output_is_the_same_cold_in_a_batch_from_a_snapshot_preempted_and_drafted(model, monkeypatch):
    wanted, llm = cold(model), engine(model)
    assert_same(llm.generate(PROMPTS, **ASKED), wanted)
    again, hits = with_hits(llm, PROMPTS)
    assert_same(again, wanted)
    assert hits == [(len(one) - 1) // PAGE * PAGE for one in PROMPTS]
    assert llm.stats().preemptions

    make_drafts_free(monkeypatch)
    drafting = engine(model, draft=knowing(wanted))
    assert_same(drafting.generate(PROMPTS, **ASKED), wanted)
    assert 0 < drafting.stats().accepted_tokens < drafting.stats().drafted_tokens
    assert [one.stats().pages_in_use + one.stats().faults for one in (llm, drafting)] == [0, 0]


def test_prompts_that_arrive_together_compute_their_common_pages_once(alone):
    llm = engine()
    found, hits = with_hits(llm, PROMPTS[3::-1])
    assert_same(found, alone[3::-1])
    assert hits == [0] + [3 * PAGE] * 3


def test_a_prefix_that_is_seen_again_gets_a_snapshot():
    llm, prefix = engine(), random_prompt(9, PAGE + 1)
    hits = [with_hits(llm, [prefix + random_prompt(n, 12)])[1] for n in range(3)]
    assert hits == [[0], [0], [PAGE]]


@pytest.mark.parametrize("kind", STATE_KINDS + SNAPSHOT_KINDS)
@pytest.mark.parametrize("integrity", ["full", pytest.param("off", marks=slowest)])
def test_a_fault_in_state_aborts_its_victim_alone_and_unchecked_it_corrupts(kind, integrity, alone):
    llm = engine(integrity=integrity)
    neighbour, victim = (llm.submit(PROMPTS[index], **ASKED) for index in (4, 1))
    while kind in STATE_KINDS and len(victim.token_ids) < 2:
        llm.step()
    inject(llm, victim, kind)
    before = len(victim.token_ids)
    victim, neighbour = llm.wait(victim), llm.wait(neighbour)
    assert same_output(neighbour, alone[4]) and not llm.stats().pages_in_use
    if integrity == "off":
        assert not victim.faults and victim.logprobs != alone[1].logprobs
        return
    assert (victim.finish_reason, victim.token_ids) == ("aborted", alone[1].token_ids[:before])
    assert [fault.kind for fault in victim.faults] == [CAUGHT_AS[kind]]
    assert same_output(llm.generate(PROMPTS[1], **ASKED), alone[1])


@slow
@pytest.mark.parametrize("kind", KINDS + HANDOFF_KINDS + STATE_KINDS + SNAPSHOT_KINDS)
def test_a_replay_mends_every_kind_of_fault(kind, alone):
    llm = engine(on_fault="replay")
    victim = llm.submit(PROMPTS[1], **ASKED)
    while kind in KINDS + STATE_KINDS and len(victim.token_ids) < 2:
        llm.step()
    inject(llm, victim, kind)
    assert same_output(llm.wait(victim), alone[1]) and len(victim.faults) == 1


def test_a_model_without_state_refuses_its_faults():
    llm = tiny()
    with pytest.raises(mkd.RequestError, match="no recurrent state"):
        inject(llm, llm.submit(COMMON, **ASKED), "stale_slot")


def test_a_scheduler_that_extends_a_shared_snapshot_in_place_emits_no_wrong_token(alone, monkeypatch):
    llm = engine()
    llm.generate(PROMPTS[0], max_tokens=1)
    hold = SlotHolding._hold

    def with_the_snapshot_for_its_own_slot(self, *slots):
        hold(self, *slots)
        self.pages, self.generations = self.pages[-1:], self.generations[-1:]

    monkeypatch.setattr(SlotHolding, "_hold", with_the_snapshot_for_its_own_slot)
    requests = [llm.submit(PROMPTS[0], **ASKED) for _ in range(2)]
    for found in map(llm.wait, requests):
        assert found.faults and found.token_ids == alone[0].token_ids[: len(found.token_ids)]


def test_the_page_map_shows_each_slot():
    llm = engine()
    request = llm.submit(COMMON, **ASKED)
    while len(request.token_ids) < 3:
        llm.step()
    (slot,) = (one for one in llm.pages() if one.group == 1)
    assert slot.expected == slot.found and slot.found.length == state_of(llm, request).computed


@slow
def test_steered_drafts_leave_the_state_of_the_tokens_that_stood(monkeypatch):
    asked = ASKED | {"frequency_penalty": 1.5, "logit_bias": {5: 4.0}}
    wanted = cold(asked=asked)
    make_drafts_free(monkeypatch)
    llm = engine(draft=knowing(wanted))
    assert_same(llm.generate(PROMPTS, **asked), wanted)
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


@slowest
def test_a_recurrent_model_drafts_for_itself_without_a_miss_after_any_rejection(alone, monkeypatch):
    make_drafts_free(monkeypatch)
    same = {"prefill": "int8,kv=bf16", "decode": "int8,kv=bf16"}
    model = mkd.Model.load(TINY / MODEL, progress=False, **same)
    llm = engine(draft=model, draft_tokens=3, **same)
    asked = ASKED | {"max_tokens": 40}
    assert_same([llm.generate(COMMON, **asked)], cold(prompts=[COMMON], asked=asked, **same))
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 20

    # A bias that the drafter knows nothing of makes some of its guesses wrong.
    biased = asked | {"logit_bias": dict.fromkeys(range(20), 2.0)}
    before, reply = llm.stats(), llm.generate(COMMON, **biased)
    assert_same([reply], cold(prompts=[COMMON], asked=biased, **same))
    drafted, accepted = (
        getattr(llm.stats(), name) - getattr(before, name) for name in ("drafted_tokens", "accepted_tokens")
    )
    assert drafted / 3 < accepted < drafted


@slow
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"mesh": 2, "kv_sharding": "tokens", "prefill": "fp8,state=fp8"}, marks=slowest)],
)
def test_every_tier_keeps_snapshots(options, tmp_path):
    check_every_tier(tiny(MODEL, kv_store=tmp_path, **HOST, **options))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"mesh": [0, 1], "prefill_mesh": [2], "kv_sharding": "tokens"}, marks=slowest),
        pytest.param(
            {"decode": "int4,kv=int4,kv_recent=8,state=bf16", "prefill": "fp8,state=fp8"}, marks=slow
        ),
        pytest.param({"decode": "int4,state=int8", "prefill_chunk": 5}, marks=slowest),
    ],
)
def test_meshes_and_narrow_state_change_no_bit_between_runs(options, monkeypatch):
    wanted = cold(prompts=PROMPTS[1:3], pages=None, **options)
    make_drafts_free(monkeypatch)
    llm = engine(draft=knowing(wanted), prefill_budget=13, pages=None, **options)
    for _ in range(2):
        assert_same(llm.generate(PROMPTS[1:3], **ASKED), wanted)
    assert llm.stats().accepted_tokens and llm.stats().prefix_hit_tokens


@slow
def test_prefill_in_another_process_changes_no_bit(alone, tmp_path):
    pytest.importorskip("jax", minversion="0.11.2")
    with serving(TINY / MODEL, "--role=prefill", "--port=0", folder=tmp_path, settings=SETTINGS) as server:
        llm = engine(prefill_urls=[server.url])
        for _ in range(2):
            assert_same(llm.generate(PROMPTS, **ASKED), alone)
        assert llm.stats().prefix_hit_tokens and not llm.stats().pages_in_use


@slowest
def test_a_short_soak(monkeypatch):
    make_drafts_free(monkeypatch)
    tally = soak("replay", faults=150, reallocations=400, seed=0, model=MODEL, draft=fallible_drafter(MODEL))
    names = *STATE_KINDS, *SNAPSHOT_KINDS, "preemptions", "prefix_hit_tokens", "accepted_tokens"
    assert all(tally[name] > 0 for name in names)


@slow
def test_your_own_loop_forks_state_and_refuses_to_cut_it():
    weights = mkd.Model.load(TINY / MODEL, progress=False).decode_weights
    cache = mkd.new_cache(weights, pages=12, page_size=PAGE, slots=3)
    sequences, step = mkd.Sequences(cache), jax.jit(mkd.decode_step, donate_argnums=1)

    def logits_after(cache, sequence, tokens):
        for token in tokens:
            cache, output = step(weights, cache, *sequences.for_decode({sequence: token}))
        assert not output.faults.codes.any()
        return cache, np.asarray(output.logits)

    first, fresh = sequences.new(), sequences.new()
    cache, _ = logits_after(cache, first, COMMON[:11])
    cache, fork = sequences.fork(cache, first)
    cache, _ = logits_after(cache, first, [1, 2, 3])
    # The wrong draft 0 does not stand, and must leave no trace.
    cache, output = step(weights, cache, *sequences.for_decode({fork: [4, 0]}))
    sequences.accept([fork], output)
    assert sequences.tokens(fork) == [*COMMON[:11], 4]
    cache, found = logits_after(cache, fork, [5])
    cache, wanted = logits_after(cache, fresh, [*COMMON[:11], 4, 5])
    np.testing.assert_array_equal(found, wanted)
    with pytest.raises(mkd.RequestError, match="cannot be cut"):
        sequences.truncate(cache, first, 3)
    with pytest.raises(mkd.CapacityError, match="all 3 slots"):
        sequences.new()


@slowest
def test_eagle3_drafts_ahead_of_the_host_and_changes_no_bit(alone, monkeypatch):
    make_drafts_free(monkeypatch)
    llm = engine(draft=DRAFTERS / "eagle3_latent")
    for _ in range(2):
        assert_same(llm.generate(PROMPTS, **ASKED), alone)
    assert llm.stats().drafted_tokens > llm.stats().accepted_tokens > 0 < llm.stats().prefix_hit_tokens
