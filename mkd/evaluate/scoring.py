"""Running many requests to their ends, and scoring in which every prediction comes from a decode step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mkd.base import progress
from mkd.engine import Engine
from mkd.errors import PageFault
from mkd.scheduler.request import Request, Settings


def decoding_request(
    llm: Engine, prompt: list[int], sampling: Settings, forced: Sequence[int] = ()
) -> Request:
    """The last prompt token goes through decode too, so that even a one-token answer feels its precision.

    Only a prompt of one token cannot spare it.
    """
    cut = max(len(prompt) - 1, 1)
    longer = dataclasses.replace(sampling, max_tokens=sampling.max_tokens + len(prompt) - cut)
    request = llm._request(prompt[:cut], longer, [*prompt[cut:], *forced])
    request.unspoken = len(prompt) - cut
    return request


def scoring_request(
    llm: Engine, prompt: list[int], continuation: list[int], observe: Callable[[int, np.ndarray], Any]
) -> Request:
    """Calls `observe(i, log-probabilities)` with the prediction of each `continuation[i]`."""
    request = decoding_request(llm, prompt, Settings(len(continuation), ignore_eos=True), continuation)

    def summarise(logits: np.ndarray) -> None:
        if (index := len(request.token_ids) - request.unspoken) >= 0:
            shifted = logits - logits.max()
            observe(index, shifted - np.log(np.exp(shifted).sum()))

    request.summarise_logits = summarise
    return request


def as_finished(llm: Engine, requests: Sequence[Request], label: str) -> Iterator[int]:
    """Yield each request's index as it ends. A page fault raises, since a score cannot be left out."""
    running: dict[int, int] = {}
    with progress.bar(llm._options.progress) as bar:
        task, submitted = bar.add_task(label, total=len(requests)), 0
        try:
            while running or submitted < len(requests):
                while submitted < len(requests) and llm._has_queue_room():
                    running[llm._enqueue(requests[submitted]).id] = submitted
                    submitted += 1
                for request in llm.step():
                    if request.finish_reason == "aborted":
                        raise PageFault(request.faults)
                    yield running.pop(request.id)
                    bar.advance(task)
        finally:
            for index in running.values():
                llm.cancel(requests[index])
