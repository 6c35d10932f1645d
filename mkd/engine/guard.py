"""One change to an engine at a time, and recovery from one that was interrupted.

A lock alone is not enough. The garbage collector, a signal handler or an `observe` function can call the
engine on the thread that already holds it, in the middle of a step.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from mkd.errors import RequestError
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler

_Result = TypeVar("_Result")


class Guard:
    """Everything that changes the scheduler goes through this."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.lock = threading.RLock()
        self._scheduler = scheduler
        self._is_changing = self._is_looking = False
        self._is_half_done = False
        self._to_cancel: deque[Request] = deque()

    @property
    def was_interrupted(self) -> bool:
        """The next change will start both pools afresh, and replay what was running."""
        return self._is_half_done and not self._is_changing

    def refuse_inside_a_step(self) -> None:
        with self.lock:
            if self._is_changing:
                raise RequestError(
                    "the engine was called inside its own step, where only cancel, stats and describe work"
                )

    def change(self, action: Callable[[], _Result]) -> _Result:
        """An action that does not reach its end may leave anything half done, or a donated cache lost."""
        with self.lock:
            self.refuse_inside_a_step()
            try:
                self._is_changing = True
                if self._is_half_done:
                    self._scheduler.restart()
                self._is_half_done = True
                self._cancel_pending()
                result = action()
                self._cancel_pending()
                self._is_half_done = False
                return result
            finally:
                self._is_changing = False

    def look(self, action: Callable[[], _Result]) -> _Result:
        """Nothing changes meanwhile, and nothing is repaired first."""
        with self.lock:
            was_looking = self._is_looking
            try:
                self._is_looking = True
                return action()
            finally:
                self._is_looking = was_looking

    def cancel(self, requests: Iterable[Request], *, may_wait: bool) -> None:
        """At once if the engine is free, and otherwise when the change that is under way has ended.

        A finaliser may not wait, since its thread could hold a lock that the stepping thread needs.
        """
        self._to_cancel.extend(requests)
        if self._to_cancel and self.lock.acquire(blocking=may_wait):
            try:
                if not (self._is_changing or self._is_looking):
                    self.change(lambda: None)
            finally:
                self.lock.release()

    def _cancel_pending(self) -> None:
        while self._to_cancel:
            if state := self._scheduler.stages.state_of(self._to_cancel[0]):
                self._scheduler.cancel(state)
            self._to_cancel.popleft()  # last, so that an interrupt loses none
