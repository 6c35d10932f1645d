"""The scheduler against a fake device, whose next token is the sum of a row's tokens modulo 100.

It keeps real tokens in its pages and reads them through the plan's table, so a wrong page gives a wrong sum.
"""

import random
import struct

import pytest

from mkd.cache.digest import token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, seal
from mkd.errors import Fault
from mkd.scheduler.plans import HandoffPlan, Prediction, Sizes
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.settings import Settings

PAGE = 2
HALF = struct.unpack("I", struct.pack("f", -0.5))[0]


class Summing:
    def __init__(self):
        self.log, self.failing = [], set()
        self.reset()

    def reset(self):
        self.slots = {"prefill": {}, "decode": {}}  # (page, slot): (token, the phase that wrote it)

    def launch(self, plan):
        if isinstance(plan, HandoffPlan):
            self.log.append(("handoff", plan.source.request_id, len(plan.leases)))
            for entry, lease in enumerate(plan.leases, start=plan.first_entry):
                for slot in range(PAGE):
                    self.slots["decode"][lease.page, slot] = self.slots["prefill"].get(
                        (plan.source.pages[entry], slot)
                    )
            return list
        self.log.append((plan.phase, {row.request_id: list(row.tokens) for row in plan.rows}))
        outcomes = [self.run(plan.phase, row) for row in plan.rows]
        return lambda: outcomes

    def run(self, phase, row):
        if row.request_id in self.failing:
            self.failing.remove(row.request_id)
            return Fault(row.request_id, "digest", phase)
        slots, length = self.slots[phase], row.start + len(row.tokens)
        places = [(int(row.pages[position // PAGE]), position % PAGE) for position in range(length)]
        slots.update(zip(places[row.start :], ((token, phase) for token in row.tokens), strict=True))
        cached = [slots[place] for place in places]
        token = sum(token for token, _ in cached) % 100
        digest = sum(token_hash(one, at, writer) for at, (one, writer) in enumerate(cached)) % 2**32
        page, generation = places[-1][0], int(row.generations[(length - 1) // PAGE])
        sealed = seal(page, digest, 0, NOT_FORCED, token, HALF)
        return Prediction(token, -0.5, Receipt(page, generation, digest, length, sealed))


def scheduler_with(*prompts, new=3, pages=20, batch=4, chunk=4, replay=False):
    sizes = Sizes(PAGE, 20, pages, 40, batch, chunk, 100)
    scheduler = Scheduler(Summing(), sizes, prefix_cache=True, replay_faults=replay, check_receipts=True)
    requests = [Request(id, prompt, Settings(new), 0) for id, prompt in enumerate(prompts)]
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def steps(scheduler):
    """What the device was asked to do in each step, until no request is left."""
    logs = []
    while scheduler.live:
        scheduler.device.log = []
        scheduler.step()
        logs.append(scheduler.device.log)
        assert len(logs) < 1000
    assert scheduler.prefill_allocator.in_use == scheduler.decode_allocator.in_use == 0
    return logs


def test_a_prompt_is_chunked_handed_off_and_decoded():
    scheduler, (request,) = scheduler_with([1, 2, 3, 4, 5])
    assert steps(scheduler) == [
        [("prefill", {0: [1, 2, 3, 4]})],
        [("prefill", {0: [5]}), ("handoff", 0, 3), ("decode", {0: [15]})],
        [("decode", {0: [30]})],
    ]
    assert (request.token_ids, request.finish_reason) == ([15, 30, 60], "length")


def test_short_prompts_share_a_step_and_the_second_reuses_the_firsts_page():
    scheduler, requests = scheduler_with([1, 2, 3], [1, 2, 4], new=2)
    assert steps(scheduler) == [
        [
            *(("prefill", {0: [1, 2, 3]}), ("handoff", 0, 2)),
            *(("prefill", {1: [4]}), ("handoff", 1, 1)),
            ("decode", {0: [6], 1: [7]}),
        ]
    ]
    assert [request.token_ids for request in requests] == [[6, 12], [7, 14]]


def test_the_youngest_is_preempted_and_replays_its_tokens_through_decode():
    scheduler, requests = scheduler_with([1], [3], new=4, pages=3)
    assert steps(scheduler)[1:] == [
        [("decode", {0: [2]})],  # both need a second page, and there is one
        [("prefill", {1: [3]}), ("decode", {0: [4]})],  # it waits in the prefill pool for room
        [("handoff", 1, 1), ("decode", {1: [3]})],
        [("decode", {1: [6]})],
        [("decode", {1: [12]})],
    ]
    assert [request.token_ids for request in requests] == [[1, 2, 4, 8], [3, 6, 12, 24]]
    assert scheduler.counts.preemptions == 1


@pytest.mark.parametrize(
    ("replay", "tokens", "reason"), [(False, [1, 2], "aborted"), (True, [1, 2, 4], "length")]
)
def test_a_fault_ends_or_replays_its_own_request(replay, tokens, reason):
    scheduler, (victim, other) = scheduler_with([1], [3], replay=replay)
    scheduler.step()
    scheduler.device.failing.add(victim.id)
    steps(scheduler)
    assert (victim.token_ids, victim.finish_reason, other.token_ids) == (tokens, reason, [3, 6, 12])


def test_a_plan_does_not_change_with_its_request_and_planning_launches_nothing():
    scheduler, (request,) = scheduler_with([1], new=6)
    scheduler.step()
    scheduler.device.log = []
    plan = scheduler.plan_decode()
    (row,) = plan.rows
    before = row.pages.tolist(), row.digests.tolist(), row.start, row.tokens
    assert scheduler.device.log == [] and request.token_ids == [1, 2]
    scheduler.record(plan, scheduler.device.launch(plan)())
    steps(scheduler)
    assert (row.pages.tolist(), row.digests.tolist(), row.start, row.tokens) == before
    assert not row.pages.flags.writeable and request.token_ids == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_sizes_and_restarts_gives_the_doubling_sums(seed):
    dice = random.Random(seed)
    prompts = [[dice.randrange(3) for _ in range(dice.randint(1, 9))] for _ in range(12)]
    sizes = {"pages": dice.randint(8, 14), "batch": dice.randint(1, 5), "chunk": dice.randint(1, 6)}
    scheduler, requests = scheduler_with(*prompts, new=7, **sizes)
    for _ in range(dice.randrange(20)):
        scheduler.step()
    scheduler.restart()
    steps(scheduler)
    for prompt, request in zip(prompts, requests, strict=True):
        assert (request.token_ids, request.faults) == ([sum(prompt) * 2**n % 100 for n in range(7)], [])
