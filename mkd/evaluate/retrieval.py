"""Whether each recipe can read a code back from far away in decode's cache.

Prefill sees only the haystack. The question goes through decode steps too, or its KV would already hold what
prefill had found. The right answer is then forced, so one pass gives both its log-probability and whether
greedy decoding would have written it.
"""

import functools
import os
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.engine import Engine
from mkd.errors import OptionError, RequestError
from mkd.evaluate.haystacks import MOST_NEEDLES, Haystack, Needle, make_haystack, read_filler
from mkd.evaluate.recipes import Recipes, parse_recipes, shows_progress
from mkd.evaluate.retrieval_report import NeedleReport
from mkd.evaluate.scoring import finished_indices
from mkd.evaluate.shared_prefill import sharing_prefill
from mkd.scheduler.request import Request

DEFAULT_RECIPES = ("fp8", "fp8/fp8,kv=fp8", "fp8/fp8,kv=int4")
DEFAULT_CONTEXTS = (1024, 4096)


def needle(
    model: ModelName,
    recipes: Recipes = DEFAULT_RECIPES,
    *,
    file: str | os.PathLike[str] | None = None,
    contexts: Sequence[int] = DEFAULT_CONTEXTS,
    needles: int = 16,
    haystacks: int = 2,
    seed: int = 0,
    **options: Any,
) -> NeedleReport:
    """Compare recipes on retrieval, by context length and depth. `options` are those of `Engine.load`.

    Args:
        recipes: as for `text`. Differences are from the first.
        file: the text in which the needles are hidden. By default it is made-up sentences.
        contexts: the haystacks' lengths in tokens. The question and the answer come on top.
        needles: in each haystack, each of which is asked for.
        haystacks: of each length.
        seed: decides the keys, the codes and the text around them.
    """
    model = pinned(model, options.pop("revision", None))
    chosen = parse_recipes(model, recipes, options)
    stacks = _haystacks(model, file, contexts, needles, haystacks, seed)
    longest = max(len(s.tokens) + len(one.question) + len(one.answer) for s in stacks for one in s.needles)
    # Alone, a request takes its question and answer in one step, and there are few shapes to compile.
    options = {"max_context": longest, "max_batch": 1} | options
    for name, recipe in chosen.items():
        recipe.require_room(name, len(stacks[-1].tokens) + 1, longest, options)
    about: dict[str, dict[str, Any]] = {}
    answered: dict[str, list[Request]] = {}

    def ask_all(name: str, llm: Engine) -> None:
        answered[name] = []
        for stack in stacks:  # in turn, so that none pushes another out of the prefix cache
            requests = [_request(llm, stack, one) for one in stack.needles]
            list(finished_indices(llm, requests, f"{name} at {len(stack.tokens)}", shows_progress(options)))
            answered[name] += requests

    with sharing_prefill(list(chosen.values()), options) as sharing:
        for name, recipe in zip(chosen, sharing, strict=True):
            about[name] = recipe.run(options, functools.partial(ask_all, name))
    asked = [(stack, one) for stack in stacks for one in stack.needles]
    items = [{"context": len(stack.tokens), "position": one.position, "key": one.key} for stack, one in asked]
    exact, logprobs = {}, {}
    for name, requests in answered.items():
        pairs = [(one.answer, request) for (_, one), request in zip(asked, requests, strict=True)]
        exact[name] = np.array([request.observations[-len(answer) :] == answer for answer, request in pairs])
        logprobs[name] = np.array([sum(request.logprobs[-len(answer) :]) for answer, request in pairs])
    return NeedleReport(os.fspath(model), seed, about, items, exact, logprobs)


def _haystacks(
    model: ModelName,
    file: str | os.PathLike[str] | None,
    contexts: Sequence[int],
    needles: int,
    count: int,
    seed: int,
) -> list[Haystack]:
    """Each has its own random stream, so it is the same whichever others are asked for."""
    if not isinstance(contexts, list | tuple | range) or not contexts:
        raise OptionError(f"contexts must be a list of lengths in tokens, not {contexts!r}")
    lengths = sorted({validate.integer("a context", context, 1) for context in contexts})
    needles = validate.integer("needles", needles, 1, MOST_NEEDLES)
    count, seed = validate.integer("haystacks", count, 1), validate.integer("seed", seed, 0)
    checkpoint = open_checkpoint(Location(model))
    if lengths[-1] >= (positions := checkpoint.config.max_positions):
        raise OptionError(
            f"a context of {lengths[-1]} leaves no room for a question in the model's {positions} positions"
        )
    if not (tokenizer := checkpoint.open_tokenizer()[0]):
        raise RequestError(f"{checkpoint.name} has no tokenizer, so it cannot read text")
    text = None if file is None else read_filler(file, tokenizer)
    return [
        make_haystack(tokenizer, length, needles, text, random.Random(f"{seed} {length} {index}"))
        for length in lengths
        for index in range(count)
    ]


def _request(llm: Engine, stack: Haystack, asked: Needle) -> Request:
    """A prompt's last token is always computed, so with a line break there, every whole page is a hit."""
    line_break, *forced = asked.question + asked.answer
    return llm.prepare(
        [*stack.tokens, line_break],
        forced=forced,
        observe=lambda _, logits: int(logits.argmax()),
        max_tokens=len(forced),
        ignore_eos=True,
    )
