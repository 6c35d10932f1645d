"""An engine with tiny pools under submissions, cancellations and faults, audited after every action.

The state machine in CI drives this, and so does the long soak, which has drafts on:

    python -m tests.churn --faults 10000 --reallocations 100000 [--model kimi_linear]
"""

import argparse
import collections
import contextlib
import functools
import json
import random
from unittest import mock

import mkd
from mkd.bench import machine
from mkd.faults import slots
from mkd.scheduler.pool import SlotHolding
from mkd.scheduler.work import Import
from tests.models import random_prompt, state_of, tiny

POOL, MOST_TOKENS = 12, 24
PROMPTS = [(random_prompt(n % 3, 16) + random_prompt(n, 30))[: 3 + 4 * n] for n in range(10)]
SETTINGS = [{}, {"temperature": 1.0, "seed": 7}]
GROUPS = [None, "one call", "one call"]
ALL_KINDS = mkd.faults.KINDS + mkd.faults.HANDOFF_KINDS
RECURRENT_KINDS = mkd.faults.STATE_KINDS + mkd.faults.SNAPSHOT_KINDS


@functools.cache
def _idle_engine(model):
    return tiny(model, pages=POOL, max_batch=1, prefix_cache=False, overlap=False)


@functools.cache
def solo(model, prompt, setting):
    return _idle_engine(model).generate(
        PROMPTS[prompt], max_tokens=MOST_TOKENS, ignore_eos=True, **SETTINGS[setting]
    )


def fallible_drafter(model):
    """It knows each reply, and gets about one token in six wrong."""

    def draft(tokens, most):
        replies = (
            solo(model, prompt, setting) for prompt in range(len(PROMPTS)) for setting in range(len(SETTINGS))
        )
        wholes = (reply.prompt_token_ids + reply.token_ids for reply in replies)
        known = next(whole for whole in wholes if whole[: len(tokens)] == tokens)[len(tokens) :]
        return [token ^ ((token + len(tokens)) % 6 == 0) for token in known[:most]]

    return draft


def leases_in(held):
    return held.slots if isinstance(held, SlotHolding) else held.leases.values()


def leases_of(holding):
    return {(group, lease) for group, held in enumerate(holding.groups) for lease in leases_in(held)}


class Churn:
    def __init__(self, model="granitemoe", **options):
        self.model, self.llm = model, tiny(model, pages=POOL, max_batch=4, **options)
        self.live = {}  # request: its output when alone
        self.excuses = collections.Counter()  # faults that each request may still report
        self.must_fault = {}  # request: the holding that was damaged
        self.will_lose = set()  # ids of the requests whose next handoff is dropped
        self.lost = set()  # the leases of those handoffs
        self.tally = collections.Counter()
        self.kinds = ALL_KINDS + (RECURRENT_KINDS if self.llm.sizes.slots("decode") else ())

    def submit(self, prompt, setting, max_tokens, group=None):
        request = self.llm.submit(
            PROMPTS[prompt], max_tokens=max_tokens, ignore_eos=True, group=group, **SETTINGS[setting]
        )
        self.live[request] = solo(self.model, prompt, setting)
        self.tally["requests"] += 1

    def pick(self, index):
        return list(self.live)[index % len(self.live)]

    def cancel(self, index):
        self.llm.cancel(self.pick(index))
        self.audit()

    def inject(self, index, kind):
        request = self.pick(index)
        holding = state_of(self.llm, request).holding
        if holding and holding is self.must_fault.get(request):
            return  # a second swap, say, would undo the first
        try:
            with self._watched():  # a recurrent model's step in flight is finished first
                mkd.faults.inject(self.llm, request, kind)
        except mkd.RequestError:
            self.audit(is_settled=False)
            return
        self.tally["injected"] += 1
        self.excuses[request] += 1
        if kind == "lost_handoff":
            self.will_lose.add(request.id)
        if kind in mkd.faults.KINDS + mkd.faults.STATE_KINDS:
            self.must_fault[request] = state_of(self.llm, request).holding
        if kind in RECURRENT_KINDS:
            self.tally[kind] += 1
        self.audit(is_settled=False)

    def step(self):
        with self._watched():
            self.llm.step()
        self.tally["steps"] += 1
        self.tally["overlapped"] += self.llm._scheduler.ahead is not None
        self.audit()

    @contextlib.contextmanager
    def _watched(self):
        scheduler = self.llm._scheduler

        def watched_launch(work, launch=scheduler.device.launch):
            if isinstance(work, Import) and work.request_id in self.will_lose:
                self.will_lose.remove(work.request_id)
                self.lost.update(
                    (group, lease) for group, leases in enumerate(work.leases) for lease in leases.values()
                )
            return launch(work)

        def watched_overwrite(engine, row, overwrite=slots.overwrite_snapshot):
            """It harms whoever else has been given that snapshot too."""
            holders = scheduler.stages.holders_in(scheduler.stages.prefill_pool)
            snapshot = scheduler.stages.owner(row).holding.recurrent.slots[-1]
            self.excuses.update(one.request for one in holders if snapshot in one.holding.recurrent.slots)
            overwrite(engine, row)

        def watched_record(launched, record=scheduler._record):
            rows = launched.work.rows if launched.work.phase == "decode" else ()
            holdings = {state.request: state.holding for state in map(scheduler.stages.owner, rows) if state}
            # Pages that never landed affect whoever has been given them to share by now.
            self.excuses.update(r for r, holding in holdings.items() if self.lost & leases_of(holding))
            damaged = {
                r: len(r.faults) for r, holding in holdings.items() if holding is self.must_fault.get(r)
            }
            record(launched)
            assert all(len(r.faults) > before for r, before in damaged.items()), "a damaged row was accepted"

        with (
            mock.patch.object(scheduler.device, "launch", watched_launch),
            mock.patch.object(scheduler, "_record", watched_record),
            mock.patch.object(slots, "overwrite_snapshot", watched_overwrite),
        ):
            yield

    def audit(self, is_settled=True):
        for request, alone in list(self.live.items()):
            count = len(request.token_ids)
            assert (request.token_ids, request.logprobs) == (alone.token_ids[:count], alone.logprobs[:count])
            assert len(request.faults) <= self.excuses[request], f"false alarm: {request.faults}"
            if request.finish_reason:
                assert (request.finish_reason == "aborted") <= bool(request.faults)
                assert (request.finish_reason == "length") == (count == request.settings.max_tokens)
                self.tally.update({request.finish_reason: 1, "tokens": count, "caught": len(request.faults)})
                for record in (self.live, self.excuses, self.must_fault):
                    record.pop(request, None)
        if not is_settled:  # a fault has just put the allocator and its victim at odds
            return
        stages = self.llm._stages
        holdings = [held for state in stages.live.values() if state.holding for held in state.holding.groups]
        for pool in (*stages.prefill_pool.allocators, *stages.decode_pool.allocators):
            leases = [lease for held in holdings if held.allocator is pool for lease in leases_in(held)]
            held = collections.Counter(
                page for page, generation in leases if pool.generations[page] == generation
            )
            assert pool.holders == [held[page] for page in range(len(pool.holders))]
            assert set(pool.free) == set(range(len(pool.holders))) - set(held), "a page leaked"

    def drain(self):
        for _ in range(len(self.live) * 4 * MOST_TOKENS):
            if self.live:
                self.step()
        assert not self.live and self.llm.stats().pages_in_use == 0


def soak(on_fault, faults, reallocations, seed, model="granitemoe", draft=None):
    churn, dice = Churn(model, on_fault=on_fault, prefill_chunk=32, draft=draft), random.Random(seed)
    pool = churn.llm._stages.decode_pool.allocators[-1]
    while churn.tally["caught"] < faults or pool.grants - POOL < reallocations:
        while len(churn.live) < 6:
            churn.submit(
                dice.randrange(len(PROMPTS)),
                dice.randrange(2),
                dice.randint(1, MOST_TOKENS),
                dice.choice(GROUPS),
            )
        if dice.random() < 0.25:
            churn.inject(dice.randrange(6), dice.choice(churn.kinds))
        if dice.random() < 0.03:
            churn.cancel(dice.randrange(6))
        churn.step()
    churn.drain()
    stats = churn.llm.stats()
    return dict(
        churn.tally,
        reallocations=pool.grants - POOL,
        preemptions=stats.preemptions,
        prefix_hit_tokens=stats.prefix_hit_tokens,
        drafted_tokens=stats.drafted_tokens,
        accepted_tokens=stats.accepted_tokens,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--reallocations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="granitemoe", help="a folder of tests/reference/tiny")
    asked = parser.parse_args()
    draft = fallible_drafter(asked.model)
    tallies = {
        policy: soak(policy, asked.faults // 2, asked.reallocations // 2, asked.seed, asked.model, draft)
        for policy in ("abort", "replay")
    }
    print(json.dumps({"by_policy": tallies, "machine": machine.describe()}))
