"""Work on other threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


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
