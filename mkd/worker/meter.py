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


@dataclass
class Meter:
    """The fields are those of `Stats`."""

    pages_checked: int = 0
    saturated_values: int = 0
    decode_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compilations: int = 0
    compile_seconds: float = 0.0

    def timed(self, phase: Phase | None, action: Callable[[], _Result]) -> _Result:
        """A call that compiled counts as compiling, and not towards its phase."""
        began, before = time.perf_counter(), _compilations()
        result = action()
        seconds, compilations = time.perf_counter() - began, _compilations() - before
        if compilations:
            self.compilations += compilations
            self.compile_seconds += seconds
        elif phase == "prefill":
            self.prefill_seconds += seconds
        elif phase == "decode":
            self.decode_seconds += seconds
        return result
