"""The page check, against injected faults and against real bugs planted in the allocator and scheduler."""

import numpy as np
import pytest

import mkd
from mkd.cache.payload import Part
from mkd.faults import HANDOFF_KINDS, KINDS, inject
from mkd.scheduler.allocator import Allocator, Lease
from mkd.scheduler.scheduler import Scheduler
from tests.models import PAGE, random_prompt, same_output, state_of, tiny

POOL = 12
LONG = {"max_tokens": 14, "ignore_eos": True}
VICTIM, NEIGHBOUR = random_prompt(0, 12), random_prompt(0, PAGE) + random_prompt(1, 3)
CAUGHT_AS = {
    "stale_page": "generation",
    "double_allocation": "generation",
    "wrong_page": "digest",
    "swapped_pages": "length",
    "foreign_row": "digest",
    "length_off_by_one": "length",
    "page_out_of_range": "range",
    "nan_contents": "non_finite",
    "foreign_pages": "digest",
    "stale_input": "receipt",
    "crossed_outputs": "receipt",
    "lost_handoff": "generation",
    "late_handoff": "fence",
}


@pytest.fixture(scope="module")
def solo():
    return tiny(pages=POOL).generate([VICTIM, NEIGHBOUR], **LONG)


def attacked(llm, kind):
    neighbour = llm.submit(NEIGHBOUR, **LONG)
    victim = llm.submit(VICTIM, **LONG)
    if kind not in HANDOFF_KINDS:
        llm.step()
    inject(llm, victim, kind)
    return llm.wait(victim), llm.wait(neighbour)


@pytest.mark.parametrize("kind", KINDS + HANDOFF_KINDS)
def test_a_fault_aborts_its_victim_alone_before_any_wrong_token(kind, solo):
    llm = tiny(pages=POOL)
    victim, neighbour = attacked(llm, kind)
    assert victim.finish_reason == "aborted"
    assert victim.token_ids == solo[0].token_ids[: 1 if kind in HANDOFF_KINDS else 2]
    assert [(fault.request_id, fault.kind) for fault in victim.faults] == [(1, CAUGHT_AS[kind])]
    assert neighbour == solo[1]
    assert (llm.stats().faults, llm.stats().pages_in_use) == (1, 0)
    hits = llm.stats().prefix_hit_tokens
    assert llm.generate(VICTIM, **LONG) == solo[0]
    assert llm.stats().prefix_hit_tokens == hits  # the victim's prefix left the cache


@pytest.mark.parametrize("kind", KINDS + HANDOFF_KINDS)
def test_replay_repairs_a_fault(kind, solo):
    victim, neighbour = attacked(tiny(pages=POOL, on_fault="replay"), kind)
    assert same_output(victim, solo[0]) and (victim.finish_reason, len(victim.faults)) == ("length", 1)
    assert neighbour == solo[1]


def test_a_fault_that_recurs_aborts_and_its_record_has_both_stamps():
    llm = tiny(pages=POOL, on_fault="replay")
    request = llm.submit(VICTIM, **LONG)
    for _ in range(2):
        llm.step()
        lease = state_of(llm, request).lease_of(len(VICTIM))
        inject(llm, request, "stale_page")
        llm.step()
    assert (request.finish_reason, len(request.faults)) == ("aborted", 2)
    fault = request.faults[1]
    assert (fault.page, fault.expected.generation, fault.found.generation) == (*lease, lease.generation + 1)


@pytest.mark.parametrize(
    ("integrity", "kind", "is_caught"),
    [
        ("tags", "stale_page", True),
        ("tags", "wrong_page", False),
        ("tags", "foreign_pages", False),
        ("tags", "stale_input", False),
        ("tags", "crossed_outputs", False),
        ("off", "stale_page", False),
        ("full", "bit_flip", False),
    ],
)
def test_what_a_level_misses_really_is_wrong(integrity, kind, is_caught, solo):
    llm = tiny(pages=POOL, integrity=integrity)
    assert llm.generate(VICTIM, **LONG) == solo[0]
    victim, _ = attacked(llm, kind)
    assert victim.finish_reason == ("aborted" if is_caught else "length")
    assert not same_output(victim, solo[0])


def test_an_abort_never_looks_like_a_normal_end(model_copy, monkeypatch):
    llm = tiny(model_copy(), pages=POOL)
    step = llm.step

    def step_then_break():
        ended = step()
        for state in llm._stages.decoding.values():
            inject(llm, state.request, "stale_page")
        return ended

    monkeypatch.setattr(llm, "step", step_then_break)
    with pytest.raises(mkd.PageFault, match="generation fault in decode on page"):
        list(llm.stream("Hello", **LONG))
    with pytest.raises(mkd.PageFault) as raised:
        llm.score("Hello", " there")
    assert raised.value.faults[0].kind == "generation"


def test_an_injection_that_cannot_take_effect_raises():
    llm = tiny(pages=POOL)
    request = llm.submit([1], **LONG)
    with pytest.raises(mkd.RequestError, match="not decoding yet"):
        inject(llm, request, "stale_page")
    llm.step()
    for kind, reason in (
        ("lost_handoff", "already been"),
        ("swapped_pages", "one page"),
        ("stale", "unknown"),
    ):
        with pytest.raises(mkd.RequestError, match=reason):
            inject(llm, request, kind)
    assert llm.wait(request).finish_reason == "length"
    with pytest.raises(mkd.RequestError, match="has ended"):
        inject(llm, request, "stale_page")


def test_the_late_handoff_of_a_cancelled_request_cannot_touch_its_successor(solo):
    llm = tiny(pages=POOL, prefix_cache=False)
    cancelled = llm.submit(NEIGHBOUR, **LONG)
    llm.step()
    old = [state_of(llm, cancelled).lease_of(0)]
    llm.cancel(cancelled)
    successor = llm.submit(VICTIM, **LONG)
    llm.step()
    assert old[0].page in state_of(llm, successor).holding.groups[0].pages
    destination = llm._workers.decode.cache_of(0)
    blank, _, _ = llm._workers.prefill.cache_of(0).export_pages(None, Part(0, range(1)), destination)
    refused = destination.import_pages(blank.replace(lengths=np.uint32([PAGE])), 0, old)
    assert mkd.FAULT_KINDS[int(refused.codes[0])] == "fence"
    assert llm.wait(successor) == solo[0]


def free_early(monkeypatch):
    advance = Scheduler._advance

    def buggy(self, state, *rest):
        if len(state.request.token_ids) == 3:
            state.holding.groups[0].allocator.release(state.lease_of(0))
        advance(self, state, *rest)

    monkeypatch.setattr(Scheduler, "_advance", buggy)


def grant_twice(monkeypatch, same_lease):
    grant = Allocator.grant

    def buggy(self, after=None):
        if self.grants % 5 == 4 and (held := [page for page, count in enumerate(self.holders) if count]):
            self.grants += 1
            self.generations[held[0]] += not same_lease
            self.holders[held[0]] = self.holders[held[0]] + 1 if same_lease else 1
            return Lease(held[0], self.generations[held[0]])
        return grant(self, after)

    monkeypatch.setattr(Allocator, "grant", buggy)


def hash_only_the_position(monkeypatch):
    def buggy(request, page_size, lookahead):
        return [bytes([n]) for n in range(len(request.prompt_token_ids) // page_size)]

    monkeypatch.setattr("mkd.scheduler.state.prefix_keys", buggy)


BUGS = {
    "early free": free_early,
    "double grant, same lease": lambda patch: grant_twice(patch, True),
    "double grant, new lease": lambda patch: grant_twice(patch, False),
    "wrong prefix hit": hash_only_the_position,
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_corrupts_output_unless_the_check_is_on(bug, monkeypatch):
    prompts = [random_prompt(seed, 9 + seed) for seed in range(8)]
    wanted = tiny(pages=POOL).generate(prompts, **LONG)
    BUGS[bug](monkeypatch)

    def wrong_and_aborted(integrity):
        llm = tiny(pages=POOL, integrity=integrity, max_batch=2, prefix_cache=bug == "wrong prefix hit")
        outputs = llm.generate(prompts, **LONG)
        wrong = sum(
            out.logprobs != right.logprobs[: len(out.logprobs)]
            for out, right in zip(outputs, wanted, strict=True)
        )
        return wrong > 0, any(out.finish_reason == "aborted" for out in outputs)

    assert wrong_and_aborted("off") == (True, False)
    assert wrong_and_aborted("full") == (False, True)
