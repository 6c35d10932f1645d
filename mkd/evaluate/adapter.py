"""An engine as a model for lm-evaluation-harness."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from mkd.engine import Engine
from mkd.errors import RequestError
from mkd.evaluate.scoring import decoding_request, finished_indices, scoring_request
from mkd.scheduler.settings import Settings


class Adapter(LM):
    """An engine behind the harness's interface. An item past `max_context` raises, and is never cut."""

    def __init__(self, llm: Engine, label: str, show_progress: bool) -> None:
        super().__init__()
        self._llm = llm
        self._finished = functools.partial(finished_indices, llm, label=label, show_progress=show_progress)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [self._tokens(*request.args) for request in requests]
        # Answers that differ only in their last token, such as A to D, are read off one request.
        sharing = defaultdict(list)
        for index, (prompt, answer) in enumerate(pairs):
            sharing[tuple(prompt), tuple(answer[:-1])].append(index)
        results = [(0.0, True)] * len(pairs)

        def add(members: Sequence[int], position: int, logprobs: np.ndarray) -> None:
            for index in members:
                token = pairs[index][1][position]
                total, is_greedy = results[index]
                is_greedy &= bool(logprobs.argmax() == token)
                results[index] = total + float(logprobs[token]), is_greedy

        groups = list(sharing.values())
        runs = [
            scoring_request(self._llm, *pairs[group[0]], functools.partial(add, group)) for group in groups
        ]
        for finished in self._finished(runs):
            for index in groups[finished]:
                self.cache_hook.add_partial("loglikelihood", requests[index].args, results[index])
        return results

    def generate_until(self, requests: list[Instance]) -> list[str]:
        runs = [
            decoding_request(self._llm, self._context(context), **_sampling(settings))
            for context, settings in (request.args for request in requests)
        ]
        for index in self._finished(runs):
            self.cache_hook.add_partial("generate_until", requests[index].args, runs[index].text)
        return [run.text for run in runs]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise RequestError("perplexity tasks are not supported; evaluate their text with --text")

    def _context(self, text: str) -> list[int]:
        """An empty one is the start token, or failing that the end token."""
        tokenizer = self._llm.tokenizer
        if text or not tokenizer or tokenizer.token_before_any_text is None:
            return self._llm.tokenize(text)
        return tokenizer.opening or [tokenizer.token_before_any_text]

    def _tokens(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As the harness's own models cut a pair: spaces go with the answer, and both are encoded as one."""
        prompt = self._context(context.rstrip())
        whole = self._llm.tokenize(context + continuation)
        if not context.strip() and whole[0] != prompt[0]:
            whole = prompt + whole
        if len(whole) <= len(prompt):
            raise RequestError(f"the answer {continuation!r} adds no token to its question")
        return prompt, whole[len(prompt) :]


def _sampling(settings: dict) -> dict[str, Any]:
    given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
    if given.pop("do_sample") or given.pop("num_beams", 1) != 1:
        raise RequestError(
            "this task samples or searches, and recipes can be paired only under greedy decoding"
        )
    stops = [stop for stop in given.pop("until", []) if stop]
    given |= {"stop": stops, "max_tokens": given.pop("max_gen_toks"), "temperature": 0}
    return vars(Settings.parse(given))
