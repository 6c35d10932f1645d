"""`generate`, `chat` and `score`: one item or a list of them, all checked first and then run as one batch."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from mkd.base import validate
from mkd.engine.intake import sorted_settings
from mkd.engine.reports import Score
from mkd.errors import PageFault, RequestError
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings, seed_of_choice
from mkd.text.prompts import Prompt, ReadPrompt, as_lists, is_many

_MOST_CHOICES = 2**16


class Runner(Protocol):
    """What these need of an `Engine`."""

    def read(self, prompt: Prompt) -> ReadPrompt: ...
    def tokenize(self, prompt: Prompt, *, continuation: bool) -> list[int]: ...
    def prepare(self, prompt: Prompt, **sampling: Any) -> Request: ...
    def as_finished(self, requests: Iterable[Request]) -> Generator[Request, None, None]: ...


def complete(llm: Runner, prompts: Any, n: int | None, given: Mapping[str, Any]) -> Any:
    """For each prompt a completion, or with `n` a list of them."""
    asked, sampling = sorted_settings(given)
    seed = Settings.parse(sampling).seed  # a bad setting is no fault of the first prompt
    count = 1 if n is None else validate.integer("n", n, 1, _MOST_CHOICES, RequestError)
    choices = [sampling | {"seed": seed_of_choice(seed, index)} for index in range(count)]
    many, requests = is_many(prompts), []
    for index, prompt in enumerate(prompts if many else [prompts]):
        with _naming(f"prompt {index}" if many else None):
            read = llm.read(prompt, **asked)
            requests.append([llm.prepare(read, **settings) for settings in choices])
    list(llm.as_finished(request for same_prompt in requests for request in same_prompt))
    completions = [[request.completion() for request in same_prompt] for same_prompt in requests]
    answers: list[Any] = [only for (only,) in completions] if n is None else completions
    return answers if many else answers[0]


def score(llm: Runner, prompts: Any, continuations: Any, logits: bool) -> Score | list[Score]:
    """Two lists are paired in order. One prompt, or one continuation, goes with each item of a list."""
    observe = (lambda _, row: np.array(row)) if validate.flag("logits", logits, RequestError) else None
    prompts, continuations = as_lists(prompts), as_lists(continuations)
    lengths = {len(side) for side in (prompts, continuations) if is_many(side)}
    if len(lengths) > 1:
        raise RequestError(
            f"the lists hold {len(prompts)} prompts and {len(continuations)} continuations; "
            "give as many of each, or one that is not in a list"
        )
    count = max(lengths, default=1)
    reads = _each(llm.read, "prompt", prompts, count)
    forced = _each(lambda one: llm.tokenize(one, continuation=True), "continuation", continuations, count)
    requests = []
    for index, (read, ids) in enumerate(zip(reads, forced, strict=True)):
        with _naming(f"item {index}" if lengths else None):
            request = llm.prepare(read, forced=ids, observe=observe, max_tokens=len(ids), ignore_eos=True)
        requests.append(request)
    with contextlib.closing(llm.as_finished(requests)) as finished:
        for request in finished:
            if request.finish_reason == "aborted":
                fault = PageFault(request.faults)
                if lengths:
                    fault.add_note(f"It was scoring item {requests.index(request)}.")
                raise fault
    scores = [
        Score(request.token_ids, request.logprobs, np.stack(request.observations) if logits else None)
        for request in requests
    ]
    return scores if lengths else scores[0]


def _each(convert: Callable[[Any], Any], what: str, given: Any, count: int) -> list[Any]:
    """So many items: those of a list, or the same one, which is converted once."""
    if not is_many(given):
        return [convert(given)] * count
    converted = []
    for index, item in enumerate(given):
        with _naming(f"{what} {index}"):
            converted.append(convert(item))
    return converted


@contextlib.contextmanager
def _naming(item: str | None) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if item is None:
            raise
        raise type(error)(f"{item}: {error}") from None
