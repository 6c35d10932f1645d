"""How much of its time a fake device waits for the scheduler: python idle.py."""

import json
import time
from collections.abc import Sequence

from mkd.bench import machine
from mkd.bench.workload import medians_and_ranges
from mkd.cache.receipt import Receipt
from mkd.scheduler.allocator import Lease
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.settings import Settings
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Import, InFlight, Prediction, Row, Step

REPEATS, FAKE_STEP_SECONDS = 7, 0.005
PREDICTION = Prediction([1], [0.0], Receipt(0, 0, 0, 0, 0))


class Clockwork:
    """A device on which every step takes the same time. It costs the host nothing, and computes nothing."""

    def __init__(self) -> None:
        self.free_at = self.busy_seconds = 0.0

    def launch(self, work: Step | Import) -> InFlight:
        if isinstance(work, Import):
            return InFlight(work, list, lambda: True)
        self.free_at = done_at = max(self.free_at, time.perf_counter()) + FAKE_STEP_SECONDS
        self.busy_seconds += FAKE_STEP_SECONDS

        def wait() -> list[Prediction]:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return [PREDICTION] * len(work.rows)

        return InFlight(work, wait, lambda: time.perf_counter() >= done_at)

    def export(self, source: Row, first_entries: Sequence[int]) -> list:
        return []

    def reset(self) -> None:
        pass


def idle_fraction(requests: int, overlap: bool) -> float:
    """Over whole requests of 32 tokens in and 400 out. Each receipt is worked out, and then let pass."""
    device, sizes = Clockwork(), Sizes(64, 1024, 1024, 8192, 64, 256, 64)
    modes = {"prefix_cache": True, "replay_faults": False, "check_receipts": False, "overlap": overlap}
    scheduler = Scheduler(device, sizes, **modes)
    for id in range(requests):
        scheduler.stages.add(Request(id, [id] * 32, Settings(400), 0))
    began = time.perf_counter()
    while scheduler.stages.live:
        scheduler.step()
        for state in scheduler.stages.running:
            state.ledger.receipt(state.computed, Lease(0, 0), PREDICTION)
    return 1 - device.busy_seconds / (time.perf_counter() - began)


def main() -> None:
    fractions = {
        requests: medians_and_ranges(
            [
                {"plain": idle_fraction(requests, False), "overlapped": idle_fraction(requests, True)}
                for _ in range(REPEATS)
            ]
        )
        for requests in (1, 64)
    }
    print(json.dumps({"repeats": REPEATS, "idle": fractions, "machine": machine.describe()}))


if __name__ == "__main__":
    main()
