"""Running many requests to their ends, and scoring in which every prediction comes from a decode step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mkd.base import display
from mkd.engine import Engine
from mkd.errors import PageFault
from mkd.scheduler.request import Request
from mkd.text.prompts import Prompt


def _split(prompt: list[int]) -> tuple[list[int], list[int]]:
    """The last prompt token goes through decode, so that even a one-token answer is in its precision.

    A prompt of one token is prefilled whole.
    """
    cut = max(len(prompt) - 1, 1)
    return prompt[:cut], prompt[cut:]


def decoding_request(llm: Engine, prompt: Prompt, max_tokens: int, **settings: Any) -> Request:
    read = llm.read(prompt)
    tokens, decoded = _split(read.token_ids)
    prefilled = dataclasses.replace(read, token_ids=tokens)
    longer = max_tokens + len(decoded)
    return llm.prepare(prefilled, forced=decoded, unspoken=len(decoded), max_tokens=longer, **settings)


def scoring_request(
    llm: Engine,
    prompt: list[int],
    continuation: list[int],
    observe: Callable[[int, np.ndarray], Any],
    first: int = 0,
) -> Request:
    """Calls `observe(first + i, log-probabilities)` with the prediction of each `continuation[i]`."""
    prefilled, decoded = _split(prompt)

    def normalised(index: int, logits: np.ndarray) -> None:
        if index >= len(decoded):
            shifted = logits - logits.max()
            observe(first + index - len(decoded), shifted - np.log(np.exp(shifted).sum()))

    forced = decoded + continuation
    return llm.prepare(prefilled, forced=forced, observe=normalised, max_tokens=len(forced), ignore_eos=True)


def finished_indices(
    llm: Engine, requests: Sequence[Request], label: str, show_progress: bool
) -> Iterator[int]:
    """Yield each request's index as it ends. A page fault raises, since a score cannot be left out."""
    indices = {request: index for index, request in enumerate(requests)}
    with (
        display.progress_bar(show_progress) as bar,
        contextlib.closing(llm.as_finished(requests)) as finished,
    ):
        task = bar.add_task(label, total=len(requests))
        for request in finished:
            if request.finish_reason == "aborted":
                raise PageFault(request.faults)
            yield indices[request]
            bar.advance(task)
