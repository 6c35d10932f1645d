"""`n`, `top_logprobs`, and `score` on lists."""

import numpy as np
import pytest
from scipy.special import log_softmax

import mkd
from tests.models import PAGE, copy_with_tokenizer, random_prompt, tiny

pytestmark = pytest.mark.slow

SAMPLED = {"max_tokens": 5, "temperature": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tiny(copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("choices") / "model"))


def test_each_choice_has_the_next_seed_and_shares_the_prompts_pages(llm):
    prompt, before = random_prompt(0, 4 * PAGE + 1), llm.stats().prompt_tokens
    choices = llm.generate(prompt, n=3, seed=2**64 - 1, **SAMPLED)
    assert llm.stats().prompt_tokens - before == 4 * PAGE + 3
    assert choices == [llm.generate(prompt, seed=seed, **SAMPLED) for seed in (-1, 0, 1)]
    assert len({tuple(one.token_ids) for one in llm.generate(prompt, n=3, **SAMPLED)}) == 3


def test_n_gives_a_list_for_each_prompt_even_if_it_is_one(llm):
    alone = [[llm.chat(one, seed=seed, **SAMPLED) for seed in (4, 5)] for one in (HELLO, "Hi")]
    assert llm.chat([HELLO, "Hi"], n=2, seed=4, **SAMPLED) == alone
    assert llm.chat(HELLO, n=1, seed=4, **SAMPLED) == alone[0][:1]


@pytest.mark.parametrize("method", ["stream", "stream_events", "submit", "prepare"])
def test_one_request_takes_no_n(llm, method):
    with pytest.raises(mkd.RequestError, match="n goes with generate and chat"):
        getattr(llm, method)("Hi", n=2, max_tokens=2)


@pytest.mark.parametrize("bad", [{"n": 0}, {"n": True}, {"n": "2"}, {"top_logprobs": 21}])
def test_bad_counts_are_named(llm, bad):
    with pytest.raises(mkd.RequestError, match=f"^{next(iter(bad))} must"):
        llm.generate(["Hi"], max_tokens=2, **bad)


def test_top_logprobs_are_the_logits_own_in_every_kind_of_result(llm):
    asked = SAMPLED | {"seed": 0, "top_logprobs": 4}
    request = llm.submit("Hi", observe=lambda _, logits: np.array(logits), **asked)
    out = llm.wait(request)
    for top, wanted in zip(out.top_logprobs, log_softmax(np.float64(request.observations), 1), strict=True):
        assert list(top) == np.argsort(-wanted)[:4].tolist()
        assert list(top.values()) == pytest.approx(wanted[list(top)], abs=1e-5)
    streamed = [top for event in llm.stream_events("Hi", **asked) for top in event.top_logprobs]
    assert out.top_logprobs == request.top_logprobs == streamed
    assert llm.generate("Hi", **SAMPLED).top_logprobs == []


def test_drafts_and_an_interrupt_change_no_top_logprobs(llm):
    asked = {"max_tokens": 8, "ignore_eos": True, "top_logprobs": 2}
    plain = llm.generate("Hi", **asked)
    assert [next(iter(top.items())) for top in plain.top_logprobs] == list(
        zip(plain.token_ids, plain.logprobs, strict=True)
    )
    known = plain.prompt_token_ids + plain.token_ids
    drafting = mkd.Engine.from_model(
        llm.model, **llm.options | {"draft": lambda ids, most: known[len(ids) :][:most]}
    )
    assert drafting.generate("Hi", **asked) == plain and drafting.stats().accepted_tokens

    class InterruptedOnce(list):
        def append(self, logprob):
            request.logprobs = []
            raise KeyboardInterrupt

    request = llm.submit("Hi", **asked)
    request.logprobs = InterruptedOnce()
    with pytest.raises(KeyboardInterrupt):
        llm.wait(request)
    assert llm.wait(request) == plain


def test_lists_are_scored_in_one_batch_as_each_item_is_alone(llm):
    prompts, continuations = ["One", [1, 2, 3], HELLO], [" two", np.array([4, 5, 6, 7]), "Hiya"]
    before = llm.stats().decode_steps
    together = llm.score(prompts, continuations)
    assert llm.stats().decode_steps - before < 3 * 3
    assert together == list(map(llm.score, prompts, continuations))
    for prompt in prompts:
        assert llm.score(prompt, continuations[:2]) == [llm.score(prompt, one) for one in continuations[:2]]
    assert llm.score(np.array([[1, 2], [3, 4]]), [5]) == [llm.score([1, 2], [5]), llm.score([3, 4], [5])]
    (only,) = llm.score(["One"], [" two"], logits=True)
    np.testing.assert_array_equal(only.logits, llm.score("One", " two", logits=True).logits)


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        (["a"], ["b", "c"], "1 prompts and 2 continuations"),
        (["a", ""], "b", "^prompt 1: the prompt is empty"),
        ("a", ["b", "c", 7], "^continuation 2: a continuation is text"),
        ("a" * 60, ["b", "c" * 60], "^item 1: .* exceed max_context"),
        ("", ["b", "c"], "^the prompt is empty"),
    ],
)
def test_a_bad_item_is_named_before_any_runs(llm, prompts, continuations, message):
    before = llm.stats().generated_tokens
    with pytest.raises(mkd.RequestError, match=message):
        llm.score(prompts, continuations)
    assert llm.stats().generated_tokens == before and not llm.stats().waiting
