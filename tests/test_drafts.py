"""Drafts from the host change how many steps a reply takes, and no bit of it."""

import json

import numpy as np
import pytest

import mkd
from mkd.scheduler.drafters import Lookup
from mkd.scheduler.drafting import Wanted
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings
from mkd.worker.small_model import SmallModel
from mkd.worker.worker import Worker
from tests.chat_models import NOW, chat_model
from tests.drafting import make_drafts_free
from tests.models import END, PAGE, SMALL, TINY, copy_with_tokenizer, edit_json, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::mkd.MkdWarning")]

END_THINK, CALL = 260, 261
SCHEMA = {
    "type": "object",
    "properties": {"number": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["number"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
LONG = {"max_tokens": 40, "ignore_eos": True}
HOT = {"temperature": 1.2, "seed": 5}
SHAPES = SMALL | {"max_batch": 2, "step_shapes": "few"}


def ask(text):
    return [{"role": "user", "content": text}]


def soon(token):
    """Settings under which this token comes once, after a few others."""
    return HOT | {"logit_bias": {token: 3.5}, "presence_penalty": 2, "frequency_penalty": 2, "max_tokens": 70}


JOBS = {
    "greedy": (random_prompt(0, 5), LONG),
    "sampled": (random_prompt(1, 19), LONG | HOT | {"top_p": 0.9, "top_k": 50}),
    "penalised": (random_prompt(2, 8), LONG | {"repetition_penalty": 0.7, "frequency_penalty": 0.4}),
    "min_p": (random_prompt(3, 7), LONG | HOT | {"min_p": 0.3, "presence_penalty": -1.5}),
    "end token": (random_prompt(4, 9), soon(END)),
    "stop string": (random_prompt(5, 9), soon(ord("q")) | {"stop": "q", "ignore_eos": True}),
    "forced": (random_prompt(6, 4), LONG | {"forced": random_prompt(7, 11), "repetition_penalty": 1.5}),
    "observed": (random_prompt(8, 6), LONG | {"observe": lambda index, logits: (index, logits.tobytes())}),
    "schema after reasoning": (ask("a"), soon(END_THINK) | {"forced": "<think>", "response_format": FORMAT}),
    "call": (
        ask("b"),
        soon(CALL) | {"forced": "<think></think>", "tools": [NOW], "parallel_tool_calls": False},
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mkd.Model.load(chat_model("qwen", tmp_path_factory.mktemp("drafts") / "model"))


def engine(model, draft=None, pages=11, **options):
    memory = pages * PAGE * mkd.plan(model.name).kv_bytes_per_token
    return mkd.Engine.from_model(model, draft=draft, kv_memory=memory, **SHAPES | options)


def outputs(llm, jobs=JOBS):
    requests = {name: llm.submit(prompt, **settings) for name, (prompt, settings) in jobs.items()}
    return {name: (llm.wait(request), request.observations) for name, request in requests.items()}


@pytest.fixture(scope="module")
def plain(model):
    return outputs(engine(model))


def knowing(plain, spoil=lambda position, token: token):
    """A drafter that knows every reply, and what would follow its end."""

    def draft(tokens, most):
        for completion, _ in plain.values():
            whole = [*completion.prompt_token_ids, *completion.token_ids, *[END] * most]
            if whole[: len(tokens)] == tokens:
                return [spoil(at, whole[at]) for at in range(len(tokens), len(tokens) + most)]
        raise AssertionError("it was given tokens that are no request's")

    return draft


def test_the_jobs_end_as_their_names_say_and_not_at_once(plain):
    ended = {name: completion for name, (completion, _) in plain.items()}
    assert [ended[name].finish_reason for name in ("end token", "stop string", "call")] == ["stop"] * 2 + [
        "tool_calls"
    ]
    assert json.loads(ended["schema after reasoning"].text).keys() == {"number"}
    assert (
        ended["schema after reasoning"].token_ids.index(END_THINK) > 3
        and ended["call"].token_ids.index(CALL) > 4
    )
    assert min(len(completion.token_ids) for completion in ended.values()) > 3


def wrong_every(period):
    return lambda position, token: token ^ (position % period == 0)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("period", [1, 3, 7, 1000])
def test_any_drafts_give_the_same_bits(model, plain, period, overlap, monkeypatch):
    make_drafts_free(monkeypatch)
    llm = engine(model, knowing(plain, wrong_every(period)), overlap=overlap)
    assert outputs(llm) == plain
    stats = llm.stats()
    assert (stats.accepted_tokens > stats.generated_tokens / 2) == (period > 1)
    assert (stats.accepted_tokens < 0.9 * stats.drafted_tokens) == (period < 1000)
    too_long_together = {name: JOBS[name] for name in ("sampled", "penalised")}
    llm = engine(model, knowing(plain, wrong_every(period)), overlap=overlap)
    assert all(output == plain[name] for name, output in outputs(llm, too_long_together).items())
    assert llm.stats().preemptions and not llm.stats().pages_in_use


def test_a_drafter_that_is_always_wrong_is_soon_left_alone_and_steps_overlap_again(model, plain):
    wrong, asked = knowing(plain, wrong_every(1)), []
    llm = engine(model, lambda tokens, most: asked.append(most) or wrong(tokens, most))
    request, overlapped = llm.submit(JOBS["greedy"][0], **LONG), 0
    while not llm.step():
        overlapped += llm._scheduler.ahead is not None
    assert llm.wait(request) == plain["greedy"][0]
    assert 0 < llm.stats().drafted_tokens < 8 and len(asked) < 12 and overlapped > 30


def test_what_a_grammar_forces_is_a_draft(model, plain):
    llm, job = engine(model, lambda tokens, most: []), "schema after reasoning"
    assert outputs(llm, {job: JOBS[job]})[job] == plain[job]
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens >= len('"number"')


def test_steered_requests_overlap_and_send_no_logits_to_the_host(model, plain, monkeypatch):
    llm, outcomes = engine(model), Worker._outcomes

    def without_logits(worker, rows, results, logits):
        logits.delete()
        return outcomes(worker, rows, results, logits)

    monkeypatch.setattr(Worker, "_outcomes", without_logits)
    requests = {name: llm.submit(JOBS[name][0], **JOBS[name][1]) for name in ("call", "min_p")}
    for _ in range(25):
        assert not llm.step() and llm._scheduler.ahead
    assert CALL in requests["call"].token_ids
    assert all(llm.wait(request) == plain[name][0] for name, request in requests.items())


@pytest.mark.parametrize("job", JOBS)
def test_a_drafter_that_is_always_right_takes_few_steps_and_the_counts_add_up(model, plain, job):
    llm = engine(model, knowing(plain))
    assert outputs(llm, {job: JOBS[job]})[job] == plain[job]
    stats, known = llm.stats(), len(llm.tokenize(JOBS[job][1].get("forced", [0]), continuation=True))
    assert stats.decode_steps <= known + 3 + stats.generated_tokens / 5
    assert job == "forced" or stats.generated_tokens == 1 + stats.decode_steps + stats.accepted_tokens


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda tokens, most: 1 / 0, "ZeroDivisionError"),
        (lambda tokens, most: None, "TypeError"),
        (lambda tokens, most: [1.5], "TypeError"),
        (lambda tokens, most: [3, -1], "-1 is not among"),
        (lambda tokens, most: [264], "264 is not among"),
    ],
)
def test_a_function_that_fails_is_reported_once_and_changes_nothing(model, plain, function, cause):
    with pytest.warns(mkd.MkdWarning, match=cause) as warnings:
        assert outputs(engine(model, function)) == plain
    assert len(warnings) == 1


def test_a_function_may_spoil_its_argument_and_give_too_much(model, plain):
    def draft(tokens, most):
        last = tokens[-1]
        tokens.clear()
        return np.full(1000, last)

    assert outputs(engine(model, draft)) == plain


def test_no_slot_of_a_rejected_token_is_read_or_shared(model, plain):
    """After each step, every slot past a request's length is given another's KV."""
    llm = engine(model, knowing(plain, wrong_every(3)), overlap=False)
    (prompt, settings), held = JOBS["greedy"], llm._workers.decode.cache_of(0)
    request = llm.submit(prompt, **settings)
    while not llm.step():
        state, cache = llm._stages.state_of(request), held.cache
        for entry, lease in state.holding.groups[0].leases.items():
            is_spare = (entry * PAGE + np.arange(PAGE) >= state.computed)[:, None]
            for layer in cache.layers:
                for name, pages in layer.items():
                    values = np.where(is_spare, 400, pages.decode(pages.gather(np.int32(lease.page))))
                    codes = pages.orient(pages.encode(values))["codes"]
                    layer[name] = pages.replace(arrays={"codes": pages.data.at[lease.page].set(codes)})
        held.cache = cache
    assert (
        llm.wait(request) == plain["greedy"][0] and llm.stats().drafted_tokens > llm.stats().accepted_tokens
    )
    longer = llm.submit([*prompt, *request.token_ids], max_tokens=1)
    assert llm.wait(longer) == engine(model).generate(longer.prompt_token_ids, max_tokens=1)
    assert not longer.cached_tokens


def test_a_cancel_and_an_interrupt_leave_the_others_as_they_were(model, plain):
    right, calls = knowing(plain), []

    def draft(tokens, most):
        calls.append(tokens)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return right(tokens, most)

    llm = engine(model, draft)
    requests = {
        name: llm.submit(JOBS[name][0], **JOBS[name][1]) for name in ("greedy", "sampled", "penalised")
    }
    with pytest.raises(KeyboardInterrupt):
        llm.wait(requests["greedy"])
    llm.step()
    llm.cancel(cancelled := requests.pop("greedy"))
    assert cancelled.token_ids == plain["greedy"][0].token_ids[: len(cancelled.token_ids)]
    assert all(llm.wait(request) == plain[name][0] for name, request in requests.items())


def test_lookup_learns_from_replies_with_the_same_salt_and_no_others(model, plain):
    llm, (prompt, settings) = engine(model, "lookup"), JOBS["sampled"]

    def steps(salt):
        before = llm.stats().decode_steps
        assert llm.generate(prompt, cache_salt=salt, **settings) == plain["sampled"][0]
        return llm.stats().decode_steps - before

    first, again, other = steps("a"), steps("a"), steps("b")
    assert again <= 7 and other == first > 30
    assert outputs(llm) == outputs(llm) == plain


@pytest.mark.parametrize("seed", range(20))
def test_lookup_drafts_what_followed_the_latest_longest_match(seed):
    tokens = np.random.default_rng(seed).choice([0, 0xD800, 150_000], size=30).tolist()
    (draft,) = Lookup().draft([Wanted(Request(0, tokens[:-2], Settings(), 0), tokens[-2:], 5)])
    matches = [
        (length, end)
        for end in range(1, 30)
        for length in range(1, end + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert draft.tokens == (tokens[max(matches)[1] :] * 5)[:5]


def test_a_full_batch_has_no_drafts_and_asks_for_none(model):
    asked = []
    llm = engine(model, lambda tokens, most: asked.append(tokens) or [], pages=40, max_batch=16)
    requests = [llm.submit([n], max_tokens=25, ignore_eos=True) for n in range(12)]
    while len(requests[-1].token_ids) < 2:
        llm.step()
    asked.clear()
    for _ in range(10):
        assert not llm.step() and llm._scheduler.ahead and not asked


def test_a_smaller_model_drafts_with_the_requests_own_draws_and_a_large_one_not_at_all(model, monkeypatch):
    """At this heat the noise decides, so random weights agree if they are given the same."""
    config = json.loads((TINY / "llama" / "config.json").read_text())
    small = mkd.Model.random(
        config | {"num_hidden_layers": 1, "hidden_size": 32, "head_dim": 4}, role="decode"
    )
    jobs = {n: (random_prompt(n, 3 + 30 * n), LONG | {"temperature": 20.0, "seed": n}) for n in range(2)}
    wanted = outputs(engine(model), jobs)
    llm = engine(model, model)
    assert outputs(llm, jobs) == wanted and not llm.stats().drafted_tokens
    make_drafts_free(monkeypatch)
    llm = engine(model, small)
    assert outputs(llm, jobs) == wanted and llm.stats().drafted_tokens > llm.stats().accepted_tokens > 50


def test_a_models_draft_is_its_own_continuation_even_after_going_back(model, monkeypatch):
    """It drafts for itself, and a penalty that it does not know makes it wrong now and then."""
    make_drafts_free(monkeypatch)
    alike = mkd.Model.load(model.name, prefill="int4,kv=fp8", decode="int4,kv=fp8")
    llm, drafted, draft = engine(alike, alike), [], SmallModel.draft

    def watched(drafter, wanted):
        drafts = draft(drafter, wanted)
        drafted.append(
            ([*wanted[0].request.prompt_token_ids, *wanted[0].request.token_ids], drafts[0].tokens)
        )
        return drafts

    monkeypatch.setattr(SmallModel, "draft", watched)
    llm.generate(random_prompt(0, 21), **LONG, repetition_penalty=1.3)
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    for tokens, guess in drafted:
        assert guess == engine(alike).generate(tokens, max_tokens=len(guess), ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "lookpu"}, "none of lookup, mtp"),
        ({"draft": 7}, "or a function, not 7"),
        ({"draft": "mtp"}, "qwen3_moe model has no MTP layer"),
        ({"draft": "lookup", "draft_tokens": 64}, "draft_tokens"),
    ],
)
def test_a_bad_draft_is_refused_by_name(model, options, message):
    with pytest.raises(mkd.MkdError, match=message):
        engine(model, **options)


def test_a_model_with_another_tokenizer_is_refused(model, tmp_path):
    path = copy_with_tokenizer("qwen3", tmp_path / "other") / "tokenizer.json"
    bpe = json.loads(path.read_text())["model"]
    edit_json(path, model=bpe | {"vocab": bpe["vocab"] | {"a": 98, "b": 97}})
    with pytest.raises(mkd.OptionError, match="tokenizers differ, as at id 97"):
        engine(model, path.parent)
