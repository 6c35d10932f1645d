"""The scheduler against a fake device, whose next token is the sum of the tokens that it sees modulo 100.

It keeps real tokens in its pages and reads them through the work's table, so a wrong page gives a wrong sum.
"""

import copy
import dataclasses
import itertools
import random
import struct

import pytest

from mkd.cache.digest import token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, choice_word, seal
from mkd.errors import Fault
from mkd.phase.groups import CacheGroup
from mkd.scheduler.drafters import FunctionDrafter
from mkd.scheduler.drafting import Costs, Drafting
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.settings import Settings
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Import, InFlight, Prediction
from tests.drafting import FREE

PAGE = 2
HALF = struct.unpack("I", struct.pack("f", -0.5))[0]


def words(data):
    return memoryview(data).cast("I")


class Summing:
    def __init__(self, sizes):
        self.sizes, self.windows = sizes, [group.window or 999 for group in sizes.decode_groups]
        self.log, self.failing, self.ids = [], set(), itertools.count()
        self.unread, self.unread_at_each_wait, self.is_prefill_ready = 0, [], True
        self.reset()

    def reset(self):
        self.slots = {"prefill": {}, "decode": {}}  # (cache group, page, slot): (token, digest)

    def launch(self, work):
        if isinstance(work, Import):
            self.log.append(("handoff", work.request_id, sum(map(len, work.leases))))
            for group, leases in enumerate(work.leases):
                for (entry, lease), slot in itertools.product(leases.items(), range(PAGE)):
                    source = group, words(work.source.pages[group])[entry], slot
                    self.slots["decode"][group, lease.page, slot] = self.slots["prefill"].get(source)
            return InFlight(work, list, lambda: True)
        rows = list(map(self.resolved, work.rows))
        self.log.append((work.phase, {row.request_id: row.tokens for row in rows}))
        outcomes = [self.run(work.phase, row, work.drafts) for row in rows]
        if work.phase == "decode" and not work.is_of_known_tokens:
            self.previous = outcomes
        self.unread += 1
        return InFlight(work, lambda: self.read(outcomes), lambda: self.is_prefill_ready)

    def resolved(self, row):
        if row.tokens[0] >= 0:
            return row._replace(tokens=list(row.tokens))
        before = self.previous[~row.tokens[0]]
        *decoded, last = getattr(before, "tokens", [0])
        start, room = row.start + len(decoded), PAGE * min(len(words(pages)) for pages in row.pages)
        tokens = [last, *getattr(before, "drafts", ())][: min(len(row.tokens), max(room - start, 0))]
        return row._replace(start=start, tokens=tokens)

    def read(self, outcomes):
        self.unread -= 1
        self.unread_at_each_wait.append(self.unread)
        return outcomes

    def export(self, source, first_entry):
        raise NotImplementedError

    def run(self, phase, row, drafts):
        if not row.tokens:
            return Fault(row.request_id, "receipt", phase)
        if row.request_id in self.failing:
            self.failing.remove(row.request_id)
            return Fault(row.request_id, "digest", phase)
        slots, chosen, length = self.slots[phase], [], row.start + len(row.tokens)

        def place(group, position):
            assert words(row.generations[group])[position // PAGE], "this page has been freed"
            return group, words(row.pages[group])[position // PAGE], position % PAGE

        digest = slots[place(0, row.start - 1)][1] if row.start else 0
        for position, token in enumerate(row.tokens, row.start):
            digest, total = (digest + token_hash(token, position, phase)) % 2**32, 0
            for group, window in enumerate(self.windows):
                slots[place(group, position)] = token, digest
                total += sum(slots[place(group, at)][0] for at in range(position + 1)[-window:])
            chosen.append(total % 100)
        chosen = [*row.forced, *(chosen if phase == "decode" else chosen[-1:])[len(row.forced) :]]
        if phase == "decode":
            chosen = chosen[
                : next((at for at in range(1, len(chosen)) if row.tokens[at] != chosen[at - 1]), None)
            ]
            length = row.start + len(chosen)
            digest = slots[place(0, length - 1)][1]
        forced = itertools.chain(row.forced, itertools.repeat(NOT_FORCED))
        choices = sum(choice_word(at, next(forced), token, HALF, 0) for at, token in enumerate(chosen))
        page, generation = place(0, length - 1)[1], words(row.generations[0])[(length - 1) // PAGE]
        receipt = Receipt(page, generation, digest, length, seal(page, digest, 0, choices))
        return Prediction(chosen, [-0.5] * len(chosen), receipt, drafts=doubling(chosen, drafts))


def doubling(tokens, most):
    """Right where one group sees every token, but for some."""
    return [tokens[-1] * 2**n % 100 + (tokens[-1] % 7 == n) for n in range(1, most + 1)]


def scheduler_with(*prompts, new=3, pages=20, batch=4, chunk=4, replay=False, group=None, **modes):
    groups = tuple(CacheGroup((layer,), window) for layer, window in enumerate(modes.pop("windows", [None])))
    budget, prefill_pages = modes.pop("budget", None), modes.pop("prefill_pages", 20)
    sizes = Sizes(
        PAGE, prefill_pages, pages, 99, batch, chunk, 100, budget, prefill_groups=groups, decode_groups=groups
    )
    if drafts := modes.pop("drafts", None):
        sizes = dataclasses.replace(sizes, draft_tokens=3, draft_batch=4, drafts_on_device=drafts == "device")
        modes["drafting"] = Drafting(
            sizes, FREE, FunctionDrafter(doubling, 101) if drafts == "host" else None
        )
    modes = {"overlap": False, "prefix_cache": True, "check_receipts": True} | modes
    modes["pages"] = modes.pop("access", None)
    scheduler = Scheduler(Summing(sizes), sizes, replay_faults=replay, **modes)
    return scheduler, [add(scheduler, prompt, new, group) for prompt in prompts]


def add(scheduler, prompt, new=3, group=None, ends=(), forced=()):
    request = Request(next(scheduler.device.ids), prompt, Settings(new), 0, frozenset(ends), forced=forced)
    request.group = group
    scheduler.stages.add(request)
    return request


def sums(request, windows=(None,)):
    """With one group that sees every token, each is twice the one before."""
    tokens = [*request.prompt_token_ids, *request.forced]
    while len(tokens) < len(request.prompt_token_ids) + request.settings.max_tokens:
        tokens.append(sum(sum(tokens[-(window or 999) :]) for window in windows) % 100)
    return tokens[len(request.prompt_token_ids) :]


def prefills(logs):
    return [entry[1] for log in logs for entry in log if entry[0] == "prefill"]


def steps(scheduler):
    """What the device was asked to do in each step, until no request is left."""
    logs = []
    while scheduler.stages.live:
        scheduler.device.log = []
        scheduler.step()
        logs.append(scheduler.device.log)
        assert len(logs) < 3000
    assert scheduler.stages.prefill_pool.in_use == scheduler.stages.decode_pool.in_use == 0
    return logs


def test_a_prompt_is_chunked_handed_off_and_decoded():
    scheduler, (request,) = scheduler_with([1, 2, 3, 4, 5])
    assert steps(scheduler) == [
        [("prefill", {0: [1, 2, 3, 4]})],
        [("prefill", {0: [5]}), ("handoff", 0, 3), ("decode", {0: [15]})],
        [("decode", {0: [30]})],
    ]
    assert (request.token_ids, request.finish_reason) == ([15, 30, 60], "length")


def test_a_first_token_does_not_wait_for_a_long_handoff_and_decode_loses_no_turn():
    scheduler, (first,) = scheduler_with([1], chunk=34, pages=40, prefill_pages=40)
    scheduler.step()
    long, third = add(scheduler, [0] * 34), add(scheduler, [2] * 34)
    assert scheduler.step() == [long] and (len(first.token_ids), len(long.token_ids)) == (2, 1)
    assert scheduler.step() == [first, long] and not third.token_ids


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
    (row,) = scheduler._schedule_decode(None).rows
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
    assert all(request.token_ids == sums(request) for request in running)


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
    assert all(request.token_ids == sums(request) for request in requests)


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
    assert late.token_ids == sums(late)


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
    assert all(request.token_ids == sums(request) for request in [small, *many])


def test_requests_in_no_group_are_served_in_order_and_displace_no_one():
    scheduler, _ = scheduler_with(*([n] for n in range(9)), batch=2)
    assert [id for rows in prefills(steps(scheduler)) for id in rows] == list(range(9))
    assert scheduler.stages.counts.preemptions == 0


def test_known_tokens_go_through_decode_many_at_a_time_while_others_decode():
    scheduler, (other,) = scheduler_with([1], new=5, pages=99, chunk=16, overlap=True)
    scored = add(scheduler, [2], 29, forced=list(range(10, 38)))
    decoded = [rows for log in steps(scheduler) for phase, rows, *_ in log if phase == "decode"]
    assert [rows[1] for rows in decoded if 1 in rows] == [list(range(10, 26)), list(range(26, 38))]
    assert (scored.token_ids, other.token_ids) == (sums(scored), sums(other))


def test_an_end_among_known_tokens_drops_the_rest():
    scheduler, _ = scheduler_with(chunk=16)
    request = add(scheduler, [1], 12, ends=[14], forced=list(range(10, 22)))
    assert len(steps(scheduler)) == 1 and request.token_ids == [10, 11, 12, 13, 14]


def test_a_replay_catches_up_in_one_step():
    scheduler, (request,) = scheduler_with([1], new=14, chunk=16)
    while len(request.token_ids) < 12:
        scheduler.step()
    scheduler.restart()
    assert steps(scheduler)[0][-1] == ("decode", {0: sums(request)[:12]})
    assert request.token_ids == sums(request)


def test_a_window_holds_only_its_own_pages_and_a_hit_needs_only_those():
    scheduler, (request,) = scheduler_with(list(range(30)), new=40, windows=[5], pages=4, prefill_pages=5)
    assert ("handoff", 0, 2) in itertools.chain(*steps(scheduler))
    assert request.token_ids == sums(request, [5])
    longer, shorter = add(scheduler, [*range(30), 7]), add(scheduler, list(range(9)))
    steps(scheduler)
    assert (longer.cached_tokens, shorter.cached_tokens) == (30, 0)
    assert (longer.token_ids, shorter.token_ids) == (sums(longer, [5]), sums(shorter, [5]))


@pytest.mark.parametrize("drafts", ["host", "device"])
def test_drafts_stand_while_they_are_right_and_those_from_the_device_overlap(drafts):
    scheduler, (request,) = scheduler_with([3], new=30, drafts=drafts, overlap=True)
    steps(scheduler)
    counts = scheduler.stages.counts
    assert request.token_ids == sums(request) and counts.decode_steps + counts.accepted_tokens == 29
    assert 15 < counts.accepted_tokens < counts.drafted_tokens
    assert (scheduler.device.unread_at_each_wait.count(1) >= counts.decode_steps - 1) == (drafts == "device")


@pytest.mark.parametrize(
    ("each_token", "each_draft", "drafted"),
    [(0.1, 0, 3), (0.5, 0, 1), (0.1, 0.4, 1), (0.8, 0, 0), (0.1, 1, 0)],
)
def test_fewer_drafts_are_checked_as_a_wider_step_or_the_drafter_costs_more(each_token, each_draft, drafted):
    """Each is taken to be right three times in four."""
    scheduler, _ = scheduler_with([3], new=30, drafts="host")
    costs = Costs(lambda rows, drafts: 1 + each_token * drafts, lambda rows: each_draft)
    scheduler._drafting = Drafting(scheduler.sizes, costs, FunctionDrafter(doubling, 101))
    scheduler.step()
    assert scheduler.stages.counts.drafted_tokens == drafted


@pytest.mark.parametrize(
    "seed", [*range(80), *(pytest.param(n, marks=pytest.mark.slow) for n in range(80, 240))]
)
def test_any_mix_of_sizes_windows_groups_drafts_stops_cancels_and_restarts_gives_the_sums(seed):
    dice = random.Random(seed)
    windows = [[None], [dice.randint(1, 7)], [None, dice.randint(1, 7)], [6, 3]][seed // 4 % 4]
    scheduler, requests = scheduler_with(
        pages=dice.randint(15, 24) if None in windows else dice.randint(4, 24),
        prefill_pages=dice.randint(7, 20) if None in windows else dice.randint(3, 20),
        batch=dice.randint(1, 5),
        chunk=dice.choice([1, 3, 8, 64]),
        budget=dice.choice([None, 2, 5]),
        overlap=seed % 4 > 0,
        prefill_is_apart=seed % 2 > 0,
        windows=windows,
        drafts=[None, "host", "device"][seed % 3],
    )
    sizes = scheduler.sizes
    for _ in range(40):
        scheduler.device.is_prefill_ready = dice.random() < 0.5
        for _ in range(dice.choice([0, 0, 1, 3])):
            longest = min(13, sizes.longest_in("prefill"), sizes.longest_request - 1)
            prompt = [dice.randrange(2) for _ in range(dice.randint(1, longest))]
            new = min(dice.choice([7, 16]), sizes.longest_request - len(prompt))
            forced = [dice.randrange(100) for _ in range(dice.choice([0, dice.randint(0, new)]))]
            requests.append(add(scheduler, prompt, new, dice.choice([None, "a", "b"]), [24, 40], forced))
        if dice.random() < 0.1 and scheduler.stages.live:
            scheduler.cancel(dice.choice(list(scheduler.stages.live.values())))
        if dice.random() < 0.03:
            scheduler.restart()
        scheduler.step()
        assert len(scheduler.stages.running) <= sizes.max_batch
    steps(scheduler)
    for request in requests:
        wanted = sums(request, windows)
        length = next((at + 1 for at, token in enumerate(wanted) if token in (24, 40)), len(wanted))
        if request.finish_reason == "cancelled":
            length = len(request.token_ids)
        assert (request.token_ids, request.faults) == (wanted[:length], [])
