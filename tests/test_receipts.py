"""Bugs planted on the way from a request to its row and back. None may let a wrong token out."""

import pytest

from mkd.scheduler import planning
from mkd.scheduler.plans import result_of_row
from mkd.scheduler.request import Request
from mkd.worker import batch
from mkd.worker.worker import Worker
from tests.models import random_prompt, tiny

LONG = {"max_tokens": 12, "ignore_eos": True}
# Their rows differ in every way, or only in their seeds.
PAIRS = {
    "strangers": [(random_prompt(0, 12), {}), (random_prompt(1, 12), {"temperature": 1.5, "seed": 1})],
    "twins": [
        (random_prompt(0, 12), {"temperature": 1.5, "seed": seed, "forced": [5, 6]}) for seed in (1, 2)
    ],
}


def reversing_rows(name):
    def plant(patch, first, second):
        right = getattr(batch, name)
        patch.setattr(batch, name, lambda rows, *sizes: right(rows[::-1], *sizes))

    return plant


def changing_rows(change):
    def plant(patch, first, second):
        right = planning.row_for
        patch.setattr(planning, "row_for", lambda *asked: change(right(*asked)))

    return plant


def changing_outcomes(change):
    def plant(patch, first, second):
        right = Worker._outcomes
        patch.setattr(Worker, "_outcomes", lambda *arguments: change(right(*arguments)))

    return plant


def crossing(field):
    def change(outcomes):
        pairs = zip(outcomes, outcomes[::-1], strict=True)
        return [own._replace(**{field: getattr(other, field)}) for own, other in pairs]

    return changing_outcomes(change)


def swap_holdings(patch, first, second):
    first.holding, second.holding = second.holding, first.holding


def feed_the_previous_token(patch, first, second):
    right = Request.token_at
    patch.setattr(Request, "token_at", lambda request, position: right(request, position - 1))
    # A step ahead would otherwise take its tokens from the device.
    patch.setattr(planning, "result_of_row", lambda row: (first, second)[row].token_ids[-1])


def feed_back_another_rows_token(patch, first, second):
    patch.setattr(planning, "result_of_row", lambda row: result_of_row(1 - row))


def swap_whole_rows(patch, first, second):
    right, other = planning.row_for, {first: second, second: first}

    def swapped(request, tokens, *rest):
        source = other[request] if other[request].holding else request
        if tokens[0] >= 0:
            tokens = [source.token_at(source.computed)]
        return right(source, tokens, *rest)._replace(request_id=request.id)

    patch.setattr(planning, "row_for", swapped)


def repeat_the_last_results(patch, first, second):
    results = []
    changing_outcomes(lambda outcomes: (results.append(outcomes), results[0][: len(outcomes)])[1])(
        patch, first, second
    )


BUGS = {
    "table rows reversed": (reversing_rows("page_table"), "strangers"),
    "holdings swapped": (swap_holdings, "strangers"),
    "input tokens reversed": (reversing_rows("tokens"), "strangers"),
    "stale input token": (feed_the_previous_token, "strangers"),
    "another row's token fed back": (feed_back_another_rows_token, "strangers"),
    "whole rows swapped": (swap_whole_rows, "strangers"),
    "whole rows of twins swapped": (swap_whole_rows, "twins"),
    "results reversed": (changing_outcomes(lambda outcomes: outcomes[::-1]), "strangers"),
    "results of twins reversed": (changing_outcomes(lambda outcomes: outcomes[::-1]), "twins"),
    "tokens reversed but not receipts": (crossing("token"), "strangers"),
    "log-probabilities reversed": (crossing("logprob"), "strangers"),
    "an earlier step's results": (repeat_the_last_results, "strangers"),
    "sampling settings reversed": (reversing_rows("sampler"), "strangers"),
    "seeds of twins reversed": (reversing_rows("sampler"), "twins"),
    "sampling forgotten": (changing_rows(lambda row: row._replace(draw=None)), "twins"),
    "a token forced by mistake": (changing_rows(lambda row: row._replace(forced=7)), "strangers"),
}


def run(pair, integrity, plant=None):
    llm = tiny(pages=12, integrity=integrity, prefix_cache=False, prefill_chunk=32)
    requests = [llm.submit(prompt, **LONG, **settings) for prompt, settings in PAIRS[pair]]
    llm.step()
    with pytest.MonkeyPatch.context() as patch:
        if plant:
            plant(patch, *requests)
        return [llm.wait(request) for request in requests]


def is_wrong(outputs, clean):
    return any(
        (out.token_ids, out.logprobs)
        != (right.token_ids[: len(out.token_ids)], right.logprobs[: len(out.logprobs)])
        for out, right in zip(outputs, clean, strict=True)
    )


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_corrupts_output_unless_the_check_is_on(bug):
    plant, pair = BUGS[bug]
    clean, checked = run(pair, "full"), run(pair, "full", plant)
    assert [out.finish_reason for out in clean] == ["length", "length"]
    assert is_wrong(run(pair, "off", plant), clean)
    assert not is_wrong(checked, clean) and "aborted" in [out.finish_reason for out in checked]


def test_a_prompt_that_is_prefilled_wrongly_gives_no_token_and_leaves_no_prefix(monkeypatch):
    llm, prompt = tiny(pages=12), random_prompt(0, 20)
    with monkeypatch.context() as patch:
        changing_rows(lambda row: row._replace(tokens=row.tokens[::-1]))(patch, None, None)
        out = llm.generate(prompt, **LONG)
    (fault,) = out.faults
    assert (out.token_ids, fault.kind, fault.stage) == ([], "receipt", "prefill")
    assert fault.expected.length == fault.found.length == 16 and fault.expected.digest != fault.found.digest
    assert llm.generate(prompt, **LONG) == tiny(pages=12).generate(prompt, **LONG)
    assert llm.stats().prefix_hit_tokens == 0
