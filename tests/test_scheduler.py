"""The scheduler against a fake device, whose next token is the sum of a row's tokens modulo 100.

It keeps real tokens in its pages and reads them through the work's table, so a wrong page gives a wrong sum.
"""

import copy
import itertools
import random
import struct

import pytest

from mkd.cache.digest import token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, seal
from mkd.errors import Fault
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.settings import Settings
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Import, InFlight, Prediction

PAGE = 2
HALF = struct.unpack("I", struct.pack("f", -0.5))[0]


def words(data):
    return memoryview(data).cast("I")


class Summing:
    def __init__(self):
        self.log, self.failing, self.ids = [], set(), itertools.count()
        self.unread, self.unread_at_each_wait, self.is_prefill_ready = 0, [], True
        self.reset()

    def reset(self):
        self.slots = {"prefill": {}, "decode": {}}  # (page, slot): (token, the phase that wrote it)

    def launch(self, work):
        if isinstance(work, Import):
            self.log.append(("handoff", work.request_id, len(work.leases)))
            for entry, lease in enumerate(work.leases, start=work.first_entry):
                for slot in range(PAGE):
                    self.slots["decode"][lease.page, slot] = self.slots["prefill"].get(
                        (words(work.source.pages)[entry], slot)
                    )
            return InFlight(work, list, lambda: True)
        rows = [
            row._replace(tokens=[self.chosen[~t] if t < 0 else t for t in row.tokens]) for row in work.rows
        ]
        self.log.append((work.phase, {row.request_id: row.tokens for row in rows}))
        outcomes = [self.run(work.phase, row) for row in rows]
        if work.phase == "decode":
            self.chosen = [getattr(outcome, "token", 0) for outcome in outcomes]
        self.unread += 1
        return InFlight(work, lambda: self.read(outcomes), lambda: self.is_prefill_ready)

    def read(self, outcomes):
        self.unread -= 1
        self.unread_at_each_wait.append(self.unread)
        return outcomes

    def export(self, source, first_entry):
        raise NotImplementedError

    def run(self, phase, row):
        if row.request_id in self.failing:
            self.failing.remove(row.request_id)
            return Fault(row.request_id, "digest", phase)
        slots, length = self.slots[phase], row.start + len(row.tokens)
        places = [(int(words(row.pages)[position // PAGE]), position % PAGE) for position in range(length)]
        slots.update(zip(places[row.start :], ((token, phase) for token in row.tokens), strict=True))
        cached = [slots[place] for place in places]
        token = sum(token for token, _ in cached) % 100
        digest = sum(token_hash(one, at, writer) for at, (one, writer) in enumerate(cached)) % 2**32
        page, generation = places[-1][0], int(words(row.generations)[(length - 1) // PAGE])
        sealed = seal(page, digest, 0, NOT_FORCED, token, HALF)
        return Prediction(token, -0.5, Receipt(page, generation, digest, length, sealed))


def scheduler_with(*prompts, new=3, pages=20, batch=4, chunk=4, replay=False, group=None, **modes):
    sizes = Sizes(
        PAGE, modes.pop("prefill_pages", 20), pages, 40, batch, chunk, 100, modes.pop("budget", None)
    )
    modes = {"overlap": False, "prefix_cache": True, "check_receipts": True} | modes
    scheduler = Scheduler(Summing(), sizes, replay_faults=replay, **modes)
    return scheduler, [add(scheduler, prompt, new, group) for prompt in prompts]


def add(scheduler, prompt, new=3, group=None, ends=()):
    request = Request(next(scheduler.device.ids), prompt, Settings(new), 0, frozenset(ends))
    request.group = group
    scheduler.stages.add(request)
    return request


def doubling_sums(request):
    return [sum(request.prompt_token_ids) * 2**n % 100 for n in range(request.settings.max_tokens)]


def prefills(logs):
    return [entry[1] for log in logs for entry in log if entry[0] == "prefill"]


def steps(scheduler):
    """What the device was asked to do in each step, until no request is left."""
    logs = []
    while scheduler.stages.live:
        scheduler.device.log = []
        scheduler.step()
        logs.append(scheduler.device.log)
        assert len(logs) < 1000
    assert scheduler.stages.prefill_allocator.in_use == scheduler.stages.decode_allocator.in_use == 0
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
    assert scheduler.stages.counts.preemptions == 1


@pytest.mark.parametrize(
    ("replay", "tokens", "reason"), [(False, [1, 2], "aborted"), (True, [1, 2, 4], "length")]
)
def test_a_fault_ends_or_replays_its_own_request(replay, tokens, reason):
    scheduler, (victim, other) = scheduler_with([1], [3], replay=replay)
    scheduler.step()
    scheduler.device.failing.add(victim.id)
    steps(scheduler)
    assert (victim.token_ids, victim.finish_reason, other.token_ids) == (tokens, reason, [3, 6, 12])


def test_a_row_does_not_change_with_its_request_and_scheduling_launches_nothing():
    scheduler, (request,) = scheduler_with([1], new=6)
    scheduler.step()
    scheduler.device.log = []
    (row,) = scheduler._schedule_decode()
    before = copy.deepcopy(row)
    assert scheduler.device.log == [] and request.token_ids == [1, 2]
    steps(scheduler)
    assert row == before and request.token_ids == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("requests", [1, 64])
def test_with_overlap_the_device_has_its_next_step_whenever_the_host_waits(requests):
    scheduler, running = scheduler_with(
        *([n] for n in range(requests)),
        new=20,
        pages=999,
        batch=64,
        chunk=1024,
        prefill_pages=64,
        overlap=True,
    )
    scheduler.step()
    scheduler.device.unread_at_each_wait.clear()
    for count in range(3, 21):
        assert scheduler.step() == running and {len(request.token_ids) for request in running} == {count}
    assert scheduler.device.unread_at_each_wait == [1] * 17 + [0]  # the last token needs no step after it
    assert all(request.token_ids == doubling_sums(request) for request in running)


def test_the_spare_row_of_a_request_that_stops_reaches_no_one():
    scheduler, _ = scheduler_with(pages=3, overlap=True)
    stopping = add(scheduler, [1], 6, ends=[4])
    assert steps(scheduler)[-1] == [("decode", {0: [4]})]
    successor = add(scheduler, [7, 8], 4)
    steps(scheduler)
    assert (stopping.token_ids, successor.token_ids) == ([1, 2, 4], [15, 30, 60, 20])
    assert scheduler.stages.counts.decode_tokens == 2 + 3


def test_thirty_two_prompts_of_thirty_two_tokens_take_four_prefill_calls():
    scheduler, requests = scheduler_with(
        *([n] * 32 for n in range(32)), pages=999, batch=64, chunk=256, prefill_pages=999
    )
    assert [len(rows) for rows in prefills(steps(scheduler))] == [8] * 4
    assert all(request.token_ids == doubling_sums(request) for request in requests)


@pytest.mark.parametrize(("prompts", "rows"), [(3, [1, 1, 1]), (4, [4]), (10, [8, 1, 1])])
def test_prompts_that_would_leave_a_step_mostly_padding_run_apart(prompts, rows):
    scheduler, _ = scheduler_with(
        *([n] * 30 for n in range(prompts)), pages=999, batch=64, chunk=256, prefill_pages=999
    )
    assert list(map(len, prefills(steps(scheduler)))) == rows


def test_short_and_long_prompts_take_turns():
    scheduler, _ = scheduler_with([1] * 16, [2] * 12, [3] * 4, [4] * 4, new=1)
    assert [id for rows in prefills(steps(scheduler)) for id in rows] == [0, 2, 0, 3, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("budget", "lengths"), [(None, [8, 8, 4]), (3, [3] * 6 + [2])])
def test_a_budget_bounds_prefill_between_decode_steps_and_only_there(budget, lengths):
    scheduler, _ = scheduler_with([1] * 8, new=20, pages=40, chunk=8, budget=budget)
    scheduler.step()
    assert prefills([scheduler.device.log]) == [{0: [1] * 8}]
    add(scheduler, [2] * 20)
    by_step = [sum(len(rows[1]) for rows in prefills([log])) for log in steps(scheduler)]
    assert [length for length in by_step if length] == lengths


def test_on_devices_of_its_own_a_slow_prefill_holds_up_no_decode_step():
    scheduler, (running,) = scheduler_with([1], new=30, overlap=True, prefill_is_apart=True)
    scheduler.step()
    scheduler.device.is_prefill_ready = False
    late = add(scheduler, [2] * 6)
    for _ in range(20):
        scheduler.step()
    assert (len(running.token_ids), scheduler.stages.state_of(late).computed) == (22, 0)
    steps(scheduler)  # once nothing decodes, a step waits for it
    assert late.token_ids == doubling_sums(late)


@pytest.mark.parametrize(
    "scarce",
    [{"batch": 4, "pages": 999}, {"batch": 64, "pages": 24}, {"batch": 64, "pages": 16, "prefill_pages": 6}],
)
def test_one_call_cannot_starve_another_of_places_or_pages(scarce):
    scheduler, many = scheduler_with(
        *([n, 1] for n in range(30)), new=25, group="one", overlap=True, **scarce
    )
    for _ in range(6):
        scheduler.step()
    small = add(scheduler, [5] * 7, 6)
    for _ in range(9):
        scheduler.step()
    assert small.finish_reason and not any(request.finish_reason for request in many)
    steps(scheduler)
    assert all(request.token_ids == doubling_sums(request) for request in [small, *many])


def test_requests_in_no_group_are_served_in_order_and_displace_no_one():
    scheduler, _ = scheduler_with(*([n] for n in range(9)), batch=2)
    assert [id for rows in prefills(steps(scheduler)) for id in rows] == list(range(9))
    assert scheduler.stages.counts.preemptions == 0


@pytest.mark.parametrize("seed", range(80))
def test_any_mix_of_sizes_groups_stops_cancels_and_restarts_gives_the_doubling_sums(seed):
    dice = random.Random(seed)
    scheduler, requests = scheduler_with(
        pages=dice.randint(8, 14),
        prefill_pages=dice.randint(5, 20),
        batch=dice.randint(1, 5),
        chunk=dice.choice([1, 3, 6, 64]),
        budget=dice.choice([None, 2, 5]),
        overlap=seed % 4 > 0,
        prefill_is_apart=seed % 2 > 0,
    )
    for _ in range(40):
        scheduler.device.is_prefill_ready = dice.random() < 0.5
        for _ in range(dice.choice([0, 0, 1, 3])):
            prompt = [dice.randrange(3) for _ in range(dice.randint(1, 9))]
            requests.append(add(scheduler, prompt, 7, dice.choice([None, "a", "b"]), ends=[24, 40]))
        if dice.random() < 0.1 and scheduler.stages.live:
            scheduler.cancel(dice.choice(list(scheduler.stages.live.values())))
        if dice.random() < 0.03:
            scheduler.restart()
        scheduler.step()
        assert len(scheduler.stages.running) <= scheduler.sizes.max_batch
    steps(scheduler)
    for request in requests:
        wanted = doubling_sums(request)
        length = next((at + 1 for at, token in enumerate(wanted) if token in (24, 40)), 7)
        if request.finish_reason == "cancelled":
            length = len(request.token_ids)
        assert (request.token_ids, request.faults) == (wanted[:length], [])
