"""What the workers count and time."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from mkd.config import Phase

_Result = TypeVar("_Result")
_this_thread = threading.local()


def _compilations() -> int:
    """Executables that this thread has built or fetched from disk, for any JAX function at all."""
    return getattr(_this_thread, "compilations", 0)


def _count(event: str, duration_secs: float, **details: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        _this_thread.compilations = _compilations() + 1


jax.monitoring.register_event_duration_secs_listener(_count)


@dataclass(eq=False)
class Timing:
    """Work whose seconds have yet to be counted."""

    phase: Phase  # whose seconds it counts towards
    place: Phase  # whose devices it runs on
    began: float
    result: jax.Array


class Meter:
    """Times work from its launch, or from the end of the work before it, to when it is seen to be done.

    Its clock runs only within a step, and stops while anything compiles.
    """

    def __init__(self, phases_are_apart: bool) -> None:
        self.pages_checked = self.saturated_values = self.compilations = 0
        self.underflowed_values = self.values_watched_for_underflow = 0
        self.compile_seconds = 0.0
        self.seconds: dict[Phase, float] = {"prefill": 0.0, "decode": 0.0}
        self._are_apart = phases_are_apart
        self._unfinished: list[Timing] = []
        self._free_since: dict[Phase, float] = {"prefill": 0.0, "decode": 0.0}
        self._stopped_for = self._stopped_at = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._stopped_for

    def within_a_step(self, step: Callable[[], _Result]) -> _Result:
        self._stopped_for = time.perf_counter() - self._stopped_at
        try:
            return step()
        finally:
            self._stopped_at = self.now()

    def noting_compilations(self, action: Callable[[], _Result]) -> _Result:
        """All of a call that compiled counts as compiling."""
        began, before = time.perf_counter(), _compilations()
        result = action()
        if compilations := _compilations() - before:
            self.compilations += compilations
            seconds = time.perf_counter() - began
            self.compile_seconds += seconds
            self._stopped_for += seconds
        return result

    def start_timing(self, phase: Phase, place: Phase, began: float, result: jax.Array) -> Timing:
        self._unfinished.append(Timing(phase, place if self._are_apart else "decode", began, result))
        return self._unfinished[-1]

    def wait_for(self, wanted: Timing) -> None:
        """Work that was launched before it on the same devices ends first, and keeps its own seconds."""
        while wanted in self._unfinished:
            work = next(work for work in self._unfinished if work.place == wanted.place)
            work.result.block_until_ready()
            self._unfinished.remove(work)
            now = self.now()
            self.seconds[work.phase] += max(now - max(work.began, self._free_since[work.place]), 0)
            self._free_since[work.place] = now

    def forget_timings(self) -> None:
        self._unfinished.clear()
