"""Tiers and idle work in the scheduler, against the fake device whose pages hold real tokens."""

import functools
import random
import threading
import zlib

import numpy as np
import pytest

from mkd.scheduler import tiers as tiers_module
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings
from mkd.tiers import store as store_module
from mkd.tiers.host import HostTier
from mkd.tiers.page import SavedPage
from mkd.tiers.store import Store
from tests.test_scheduler import PAGE, add, prefills, scheduler_with, steps, sums

pytestmark = pytest.mark.slow

PAGE_BYTES = PAGE * 8


class SummingPages:
    def __init__(self, groups):
        self.device, self.page_bytes = None, [PAGE_BYTES] * groups

    def contents(self, phase, group, page):
        slots = [self.device.slots[phase].get((group, page, slot)) or (0, 0) for slot in range(PAGE)]
        return np.array(slots, np.uint32).view(np.uint8).ravel()

    def checksums(self, phase, group, pages):
        return [functools.partial(zlib.crc32, self.contents(phase, group, page)) for page in pages]

    def copy_out(self, group, pages):
        copied = [SavedPage(self.contents("prefill", group, page), 0, 0) for page in pages]
        return lambda: copied

    def copy_in(self, group, pages, leases):
        for page, lease in zip(pages, leases, strict=True):
            for slot, held in enumerate(page.data.view(np.uint32).reshape(PAGE, 2).tolist()):
                self.device.slots["prefill"][group, lease.page, slot] = tuple(held)


class Dictionary:
    place = "a dictionary"

    def __init__(self):
        self.records, self.may_answer = {}, threading.Event()
        self.may_answer.set()

    def touch(self, names):
        return [name in self.records for name in names]

    def read(self, name, most):
        self.may_answer.wait()
        return self.records.get(name)

    def write(self, name, record):
        self.records[name] = record


def tiered(host_pages=0, records=None, windows=(None,), timeout=60, **modes):
    pages, host = SummingPages(len(windows)), HostTier(host_pages * PAGE_BYTES) if host_pages else None
    store = records and Store(records, b"", pages.page_bytes, timeout)
    scheduler, _ = scheduler_with(windows=windows, access=pages, host=host, store=store, **modes)
    pages.device = scheduler.device
    return scheduler, host, store


def run(scheduler, prompt):
    request = add(scheduler, prompt, 1)
    while not request.finish_reason:
        scheduler.step()
    return request


def flip(scheduler, phase, group, page):
    token, digest = scheduler.device.slots[phase][group, page, 0]
    scheduler.device.slots[phase][group, page, 0] = token + 1, digest


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_and_host_memory_hit_just_as_one_pool_of_both_sizes_does(seed):
    dice = random.Random(seed)
    both, _, _ = tiered(host_pages=9, prefill_pages=5)
    one, _, _ = tiered(prefill_pages=14)
    for _ in range(60):
        prompt = [dice.randrange(5), *(dice.randrange(2) * (dice.random() < 0.2) for _ in range(8))]
        assert run(both, prompt).cached_tokens == run(one, prompt).cached_tokens
    assert 0 < both.stages.counts.host_hit_tokens < both.stages.counts.prefix_hit_tokens


def test_a_window_brings_back_only_its_own_pages():
    records = Dictionary()
    first, _, store = tiered(records=records, windows=[None, 3])
    run(first, list(range(21)))
    store.flush()
    read, records.read = (
        [],
        lambda name, most, read_one=records.read: read.append(name) or read_one(name, most),
    )
    second, _, _ = tiered(records=records, windows=[None, 3])
    request = run(second, list(range(21)))
    assert (request.token_ids, second.stages.counts.store_hit_tokens) == (sums(request, [None, 3]), 20)
    assert len(read) == 10 + 1


def test_decoding_goes_on_while_another_request_waits_for_the_store_and_then_gives_up():
    records = Dictionary()
    first, _, store = tiered(records=records)
    run(first, [1] * 9)
    store.flush()
    scheduler, _, store = tiered(records=records)
    decoding = add(scheduler, [2], 20)
    records.may_answer.clear()
    waiting = add(scheduler, [1] * 9)
    while not (decoding.finish_reason and scheduler.stages.prefilling):
        scheduler.step()
    assert not waiting.token_ids
    scheduler._tiers._searches[scheduler.stages.state_of(waiting)].reader.seconds_left = 0
    steps(scheduler)
    assert (waiting.token_ids, waiting.cached_tokens, store.failures) == (sums(waiting), 0, 1)
    assert not store.may_read
    records.may_answer.set()


def test_waiting_for_a_turn_to_read_counts_as_waiting_for_the_store(monkeypatch):
    records = Dictionary()
    first, _, store = tiered(records=records)
    for token in (1, 2):
        run(first, [token] * 9)
    store.flush()
    monkeypatch.setattr(tiers_module, "_MOST_READS", 1)
    scheduler, _, store = tiered(records=records)
    records.may_answer.clear()
    requests = [add(scheduler, [token] * 9) for token in (1, 2)]
    while len(scheduler.stages.prefilling) < 2:
        scheduler.step()
    (waiting,) = (reader for reader in scheduler._tiers._readers() if not reader.is_reading)
    waiting.seconds_left = 1e-9
    records.may_answer.set()
    steps(scheduler)
    assert sorted(request.cached_tokens for request in requests) == [0, 8] and not store.failures


def test_a_long_prefix_comes_back_over_several_steps_and_a_twin_waits_to_share_it(monkeypatch):
    monkeypatch.setattr(tiers_module, "_BYTES_A_STEP", 2 * PAGE_BYTES)
    scheduler, _, _ = tiered(host_pages=20, prefill_pages=9)
    run(scheduler, [1] * 13)
    run(scheduler, [2] * 18)
    twins = [add(scheduler, [1] * 13) for _ in range(2)]
    assert [bool(log) for log in steps(scheduler)[:3]] == [False, False, True]
    assert [twin.cached_tokens for twin in twins] == [
        12,
        12,
    ] and scheduler.stages.counts.host_hit_tokens == 12


@pytest.mark.parametrize(("replay", "reason"), [(False, "aborted"), (True, "length")])
def test_a_request_that_has_been_reading_a_damaged_page_is_told_when_another_finds_it(replay, reason):
    scheduler, _, _ = tiered(replay=replay)
    reader = add(scheduler, [1] * 5, 9)
    while not reader.token_ids:
        scheduler.step()
    flip(scheduler, "decode", 0, scheduler.stages.state_of(reader).lease_of(0).page)
    finder = add(scheduler, [1] * 5, 9)
    steps(scheduler)
    assert (finder.token_ids, finder.faults) == (sums(finder), [])
    assert (reader.finish_reason, [fault.kind for fault in reader.faults]) == (reason, ["checksum"])


def add_idle(scheduler, prompt):
    request = Request(next(scheduler.device.ids), prompt, Settings(1), 0)
    request.is_idle = True
    scheduler.stages.add(request)
    return request


def test_idle_work_takes_the_shortest_steps_and_gives_way_to_a_request():
    scheduler, _, _ = tiered(chunk=64, prefill_pages=40)
    idle = add_idle(scheduler, [1] * 41)
    scheduler.step()
    real = add(scheduler, [2] * 20, 3)
    assert scheduler.stages.prefill_pool.in_use == 0
    logs = steps(scheduler)
    lengths = [{id: len(tokens) for id, tokens in rows.items()} for rows in prefills(logs)]
    assert lengths == [{real.id: 20}, {idle.id: 16}, {idle.id: 9}] and len(logs) == 4
    counts = scheduler.stages.counts
    assert (counts.prompt_tokens, counts.idle_prefill_tokens) == (20, 41)
    assert (counts.prefix_hit_tokens, counts.generated_tokens, counts.preemptions) == (0, 3, 0)


@pytest.mark.parametrize("seed", range(48))
def test_any_mix_of_tiers_windows_damage_cancels_and_restarts_gives_the_sums(seed, monkeypatch):
    dice, records = random.Random(seed), Dictionary() if seed % 3 else None
    windows = [[None], [dice.randint(1, 7)], [None, dice.randint(1, 7)], [6, 3]][seed // 3 % 4]
    monkeypatch.setattr(store_module, "REST_SECONDS", 0)
    monkeypatch.setattr(tiers_module, "_MOST_READS", dice.choice([1, 4]))
    for limit in ("_BYTES_A_STEP", "_BYTES_A_READ", "_BYTES_A_COPY"):
        monkeypatch.setattr(tiers_module, limit, dice.choice([2, 3, 99]) * PAGE_BYTES)
    scheduler, host, _ = tiered(
        host_pages=0 if seed % 3 == 1 else dice.randint(2, 40),
        records=records,
        windows=windows,
        pages=dice.randint(12, 24),
        prefill_pages=dice.randint(7, 16),
        batch=dice.randint(1, 5),
        chunk=dice.choice([1, 3, 8]),
        budget=dice.choice([None, 2, 5]),
        overlap=seed % 2 > 0,
        prefill_is_apart=seed % 4 > 1,
        drafts=dice.choice([None, "device"]),
    )
    stages, requests = scheduler.stages, []
    for _ in range(150):
        scheduler.device.is_prefill_ready = dice.random() < 0.5
        if len(stages.live) < 6:
            prompt = [dice.randrange(4), *(int(dice.random() < 0.1) for _ in range(dice.randint(0, 12)))]
            is_idle = dice.random() < 0.1
            requests.append(
                add_idle(scheduler, prompt) if is_idle else add(scheduler, prompt, dice.choice([1, 4]))
            )
        if dice.random() < 0.1:
            scheduler.cancel(dice.choice(list(stages.live.values())))
        if dice.random() < 0.01:
            scheduler.restart()
        if dice.random() < 0.1:  # a page that nobody is reading
            phase, pool = dice.choice([("prefill", stages.prefill_pool), ("decode", stages.decode_pool)])
            group = dice.randrange(len(windows))
            page = dice.choice([-1, *pool.allocators[group].free])
            if scheduler.device.slots[phase].get((group, page, 0)):
                flip(scheduler, phase, group, page)
        if host and host.nbytes and dice.random() < 0.1:
            dice.choice(list(host._pages.values())).data[0] += 1
        if records and records.records and dice.random() < 0.1:
            records.records[dice.choice(list(records.records))] = dice.choice([None, b"short"])
        scheduler.step()
        assert not host or host.nbytes == PAGE_BYTES * len(host._pages) <= host.limit
    scheduler.device.is_prefill_ready = True
    steps(scheduler)
    for request in requests:
        length = len(request.token_ids) if request.finish_reason == "cancelled" else None
        assert (request.token_ids, request.faults) == (sums(request, windows)[:length], [])
