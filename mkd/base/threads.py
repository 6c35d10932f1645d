"""Work on other threads."""

import collections
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

_Result = TypeVar("_Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_a_thread(work: Callable[[], _Result], name: str, *, daemon: bool = False) -> Future[_Result]:
    """A thread of its own, which no pool has to outlive."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=daemon).start()
    return outcome


class Lane:
    """One thread that does jobs in order. Python finishes them before it exits."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._unfinished: set[Future] = set()

    @property
    def backlog(self) -> int:
        return len(self._unfinished)

    def run(self, work: Callable[[], _Result]) -> Future[_Result]:
        try:
            outcome = self._executor.submit(work)
        except RuntimeError:  # the main thread has ended, and another goes on using the engine
            outcome = Future()
            outcome.set_result(work())
        self._unfinished.add(outcome)
        outcome.add_done_callback(self._unfinished.discard)
        return outcome


class Job(Protocol):
    size: int  # what it holds, from when it is begun until it is handed back
    is_for_any_thread: bool  # otherwise it runs on the caller's, when its turn comes

    def run(self, stop: threading.Event) -> None:
        """It should return soon after `stop` is set."""


_Job = TypeVar("_Job", bound=Job)


def in_order(jobs: Iterable[_Job], threads: int, room: int) -> Generator[_Job, None, None]:
    """Each job once it has run, or its error. Those under way fit in `room` together, or are only one.

    Closing the generator stops them, and waits until they have stopped.
    """
    begun: collections.deque[tuple[_Job, Future[None] | None]] = collections.deque()
    pool, stop = ThreadPoolExecutor(threads, "mkd-load"), threading.Event()

    def oldest() -> _Job:
        job, outcome = begun.popleft()
        if outcome:
            outcome.result()
        else:
            job.run(stop)
        return job

    def must_hand_back(wanted: int) -> bool:
        outcome = begun[0][1]
        return not outcome or outcome.done() or sum(job.size for job, _ in begun) + wanted > room

    try:
        for job in jobs:
            while begun and must_hand_back(job.size):
                yield oldest()
            begun.append((job, pool.submit(job.run, stop) if job.is_for_any_thread else None))
        while begun:
            yield oldest()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
