"""Bugs planted on the way from a request to its row and back. None may let a wrong token out."""

import numpy as np
import pytest

import mkd
from mkd.cache.receipt import host_logits_word, logits_word
from mkd.scheduler import scheduler
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import result_of_row
from mkd.worker import layout
from mkd.worker.worker import Worker
from tests.models import random_prompt, state_of, tiny

LONG = {"max_tokens": 12, "ignore_eos": True}
# Their rows differ in every way, or only in their seeds.
PAIRS = {
    "strangers": [(random_prompt(0, 12), {}), (random_prompt(1, 12), {"temperature": 1.5, "seed": 1})],
    "twins": [
        (random_prompt(0, 12), {"temperature": 1.5, "seed": seed, "forced": [5, 6]}) for seed in (1, 2)
    ],
    "steered": [(random_prompt(n, 12), {"repetition_penalty": 0.2, "frequency_penalty": 2}) for n in (0, 1)],
    "observed": [(random_prompt(n, 12), {"observe": lambda _, logits: logits.tobytes()}) for n in (0, 1)],
}


def reversing_rows(name):
    def plant(patch, first, second):
        right = getattr(layout, name)
        patch.setattr(layout, name, lambda rows, *sizes: right(rows[::-1], *sizes))

    return plant


def changing_rows(change):
    def plant(patch, first, second):
        right = RequestState.row
        patch.setattr(RequestState, "row", lambda *asked: change(right(*asked)))

    return plant


def changing_outcomes(change):
    def plant(patch, first, second):
        right = Worker._outcomes
        patch.setattr(Worker, "_outcomes", lambda *arguments: change(right(*arguments)))

    return plant


def exchanging(field):
    def change(outcomes):
        pairs = zip(outcomes, outcomes[::-1], strict=True)
        return [own._replace(**{field: getattr(other, field)}) for own, other in pairs]

    return changing_outcomes(change)


def changing_logits(change):
    """On their way down from the device, [rows, vocab] or [rows, choices, vocab]."""

    def plant(patch, first, second):
        right = Worker._outcomes

        def outcomes(worker, rows, results, logits):
            return right(worker, rows, results, change(np.array(logits)))

        patch.setattr(Worker, "_outcomes", outcomes)

    return plant


def repeat_the_first_logits(patch, first, second):
    seen = {}
    changing_logits(lambda logits: seen.setdefault(len(logits), logits))(patch, first, second)


def changing_steering(change):
    def plant(patch, first, second):
        right = layout.write_steering
        patch.setattr(
            layout, "write_steering", lambda rows, *rest: right([row and change(row) for row in rows], *rest)
        )

    return plant


def repeat_the_first_steering(patch, first, second):
    right, seen = layout.write_steering, {}
    patch.setattr(
        layout, "write_steering", lambda rows, shape, zeros: seen.setdefault(shape, right(rows, shape, zeros))
    )


def swap_holdings(patch, first, second):
    first.holding, second.holding = second.holding, first.holding


def feed_the_previous_token(patch, first, second):
    right = RequestState.decode_row
    patch.setattr(
        RequestState,
        "decode_row",
        lambda state, start, *_: right(state, start, state.tokens_at(start - 1, 1)),
    )


def feed_back_another_rows_token(patch, first, second):
    patch.setattr(scheduler, "result_of_row", lambda row: result_of_row(1 - row))


def swap_whole_rows(patch, first, second):
    right, other = RequestState.decode_row, {first: second, second: first}

    def swapped(request, start, tokens, draft):
        source = other[request] if other[request].holding else request
        if tokens[0] >= 0:
            tokens = source.tokens_at(source.computed, 1)
        return right(source, start, tokens)._replace(request_id=request.id, attempt=request.attempt)

    patch.setattr(RequestState, "decode_row", swapped)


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
    "tokens reversed but not receipts": (exchanging("tokens"), "strangers"),
    "log-probabilities reversed": (exchanging("logprobs"), "strangers"),
    "an earlier step's results": (repeat_the_last_results, "strangers"),
    "sampling settings reversed": (reversing_rows("sampler"), "strangers"),
    "seeds of twins reversed": (reversing_rows("sampler"), "twins"),
    "sampling forgotten": (changing_rows(lambda row: row._replace(draw=None)), "twins"),
    "a token forced by mistake": (changing_rows(lambda row: row._replace(forced=(7,))), "strangers"),
    "steering reversed": (reversing_rows("write_steering"), "steered"),
    "steering forgotten": (changing_rows(lambda row: row._replace(is_steered=False)), "steered"),
    "an earlier step's steering": (repeat_the_first_steering, "steered"),
    "penalties dropped": (changing_steering(lambda row: row._replace(uses=None)), "steered"),
    "a mask by mistake": (
        changing_steering(lambda row: row._replace(banned=[np.uint32([2**32 - 1] * 8 + [0])])),
        "steered",
    ),
}
LOGIT_BUGS = {
    "a row does not ask for them": changing_rows(lambda row: row._replace(wants_logits=False)),
    "dropped": changing_outcomes(lambda outcomes: [one._replace(logits=None) for one in outcomes]),
    "crossed": exchanging("logits"),
    "a neighbour's": changing_logits(lambda logits: np.roll(logits, 1, axis=0)),
    "an earlier step's": repeat_the_first_logits,
    "negated": changing_logits(np.negative),
}


def run(pair, integrity, plant=None):
    llm = tiny(pages=12, integrity=integrity, prefix_cache=False, prefill_chunk=32)
    requests = [llm.submit(prompt, **LONG, **settings) for prompt, settings in PAIRS[pair]]
    llm.step()
    with pytest.MonkeyPatch.context() as patch:
        if plant:
            plant(patch, *(state_of(llm, request) for request in requests))
        for request in requests:
            llm.wait(request)
    return requests


def is_wrong(outputs, clean):
    return any(
        getattr(out, field) != getattr(right, field)[: len(out.token_ids)]
        for out, right in zip(outputs, clean, strict=True)
        for field in ("token_ids", "logprobs", "observations")
    )


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_corrupts_output_unless_the_check_is_on(bug):
    plant, pair = BUGS[bug]
    clean, checked = run(pair, "full"), run(pair, "full", plant)
    assert [out.finish_reason for out in clean] == ["length", "length"]
    assert is_wrong(run(pair, "off", plant), clean)
    assert not is_wrong(checked, clean) and "aborted" in [out.finish_reason for out in checked]


@pytest.mark.parametrize("bug", LOGIT_BUGS)
def test_the_host_gets_a_rows_own_logits_or_a_fault(bug):
    pair = "observed"
    clean, checked = run(pair, "full"), run(pair, "full", LOGIT_BUGS[bug])
    assert not any(out.faults for out in clean)
    assert is_wrong(run(pair, "off", LOGIT_BUGS[bug]), clean)
    assert not is_wrong(checked, clean)
    assert [[fault.kind for fault in out.faults] for out in checked] == [["receipt"], ["receipt"]]


def changing_known_rows(change):
    return changing_rows(lambda row: change(row) if row.start and len(row.tokens) > 1 else row)


def swap_two(values):
    return (*values[:2], values[3], values[2], *values[4:])


KNOWN_TOKEN_BUGS = {
    "two tokens swapped": changing_known_rows(
        lambda row: row._replace(
            tokens=swap_two(row.tokens), forced=(*swap_two(row.tokens)[1:], row.forced[-1])
        )
    ),
    "log-probabilities shifted": changing_outcomes(
        lambda outcomes: [one._replace(logprobs=np.roll(one.logprobs, 1).tolist()) for one in outcomes]
    ),
    "logits shifted": changing_logits(
        lambda logits: np.roll(logits, 1, axis=1) if logits.ndim == 3 else logits
    ),
    "the first result lost": changing_outcomes(
        lambda outcomes: [
            one._replace(tokens=one.tokens[1:], logprobs=one.logprobs[1:], logits=one.logits[1:])
            if one.tokens[1:]
            else one
            for one in outcomes
        ]
    ),
}


@pytest.mark.parametrize("bug", KNOWN_TOKEN_BUGS)
def test_a_planted_bug_in_a_step_of_known_tokens_corrupts_a_score_unless_the_check_is_on(bug, monkeypatch):
    def score(integrity):
        llm = tiny(pages=12, integrity=integrity, prefix_cache=False, prefill_chunk=32)
        scored = llm.score(random_prompt(0, 12), random_prompt(1, 20), logits=True)
        return scored.logprobs, scored.logits.tobytes()

    clean = score("full")
    KNOWN_TOKEN_BUGS[bug](monkeypatch, None, None)
    assert score("off") != clean
    with pytest.raises(mkd.PageFault, match="receipt fault in decode"):
        score("full")


def test_a_score_from_damaged_logits_raises_even_in_prefill(monkeypatch):
    llm = tiny(pages=12)
    changing_logits(lambda logits: np.nextafter(logits, 0))(monkeypatch, None, None)
    with pytest.raises(mkd.PageFault, match="receipt fault in prefill"):
        llm.score([1, 2, 3], [4, 5], logits=True)


def test_the_word_of_logits_sees_any_changed_bit_any_two_signs_and_any_two_swapped():
    logits, ids = np.random.default_rng(0).normal(size=64).astype(np.float32), np.arange(64, dtype=np.uint32)
    bits, others = logits.view(np.uint32), range(1, 64)
    flipped = [bits ^ (ids == at).astype(np.uint32) << bit for at in ids for bit in range(32)]
    signs = [bits ^ np.isin(ids, [0, at]).astype(np.uint32) << 31 for at in others]
    swapped = [np.r_[bits[at], bits[1:at], bits[0], bits[at + 1 :]] for at in others]
    assert host_logits_word(logits) == logits_word(bits, ids)
    assert host_logits_word(logits) not in logits_word(np.array(flipped + signs + swapped), ids)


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
