"""How a step with nothing to do waits for another process or a store."""

from collections.abc import Iterable
from concurrent import futures
from typing import Any

_MOST_SECONDS = 0.005  # the step's caller may have more to submit


def wait_while_idle(answers: Iterable[futures.Future[Any]]) -> None:
    """Until the first of them comes, but not for long."""
    futures.wait(list(answers), _MOST_SECONDS, futures.FIRST_COMPLETED)
