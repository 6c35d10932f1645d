"""What orders one warp's work before another's, kept as vector clocks.

Each warp counts its own time, and its clock says up to what time it has heard from every other. Arriving at a
barrier publishes a clock, and waiting there merges what was published. `memory` compares clocks to find
races, so it finds them whichever warp happened to run first.
"""

import numpy as np

from tests.emulator.errors import KernelFault

MOST_WARPS, MOST_MBARRIERS = 32, 128

# A clock's entries: each warp's time; each warp's time as of a proxy fence; each mbarrier's finished phases.
_TIMES, _FENCED = slice(0, MOST_WARPS), slice(MOST_WARPS, 2 * MOST_WARPS)
FIRST_MBARRIER = 2 * MOST_WARPS


def _no_times() -> np.ndarray:
    return np.zeros(FIRST_MBARRIER + MOST_MBARRIERS, np.int32)


class Clock:
    """What one warp knows to have happened."""

    def __init__(self, warp: int) -> None:
        self.warp, self.times = warp, _no_times()
        self.times[warp] = 1

    @property
    def now(self) -> int:
        return self.times[self.warp]

    @property
    def fenced_times(self) -> np.ndarray:
        """What TMA and wgmma know. They learn of plain loads and stores only through a proxy fence."""
        times = self.times.copy()
        times[_TIMES] = times[_FENCED]
        return times

    def fence(self) -> None:
        self.times[_FENCED] = self.times[_TIMES]
        self.times[self.warp] += 1

    def publish(self, published: np.ndarray) -> None:
        np.maximum(published, self.times, out=published)
        self.times[self.warp] += 1

    def learn(self, published: np.ndarray) -> None:
        np.maximum(self.times, published, out=self.times)


class NamedBarrier:
    """One use of a `bar.sync` number."""

    def __init__(self, threads: int) -> None:
        self.threads, self.missing, self.times = threads, threads, _no_times()


class MBarrier:
    """A phase ends when all its arrivals have come, and all the bytes that they announced."""

    def __init__(self, entry: int) -> None:
        self.entry = entry  # in a clock
        self.phases = 0  # finished. It goes on counting if the barrier is initialised again.
        self.awaited_phases = self.last_copy_phase = 0
        self.arriving, self.finished = _no_times(), _no_times()

    def initialise(self, clock: Clock, arrivals: int) -> None:
        self.arrivals = self.missing_arrivals = arrivals
        self.missing_bytes = self.parity = 0
        self.initialised = clock.warp, clock.now

    def check_initialised(self, clock: Clock) -> None:
        warp, time = self.initialised
        if clock.times[warp] < time:
            raise KernelFault(f"a race: no barrier orders warp {warp}'s `mbarrier.init` before this use")

    def arrive(self, clock: Clock, arrivals: int, announced_bytes: int) -> None:
        if arrivals > self.missing_arrivals:
            raise KernelFault(f"an mbarrier has more than its {self.arrivals} arrivals")
        clock.publish(self.arriving)
        self.missing_arrivals -= arrivals
        self.deliver(-announced_bytes)

    def deliver(self, byte_count: int) -> None:
        self.missing_bytes -= byte_count
        if self.missing_arrivals == self.missing_bytes == 0:
            self.phases += 1
            self.parity ^= 1
            self.missing_arrivals = self.arrivals
            self.finished = self.arriving.copy()
            self.finished[self.entry] = self.phases

    def observe(self, clock: Clock) -> None:
        clock.learn(self.finished)
        self.awaited_phases = self.phases
