"""Penalties, biases, schemas and tools through the engine."""

import json
from collections import Counter

import jsonschema
import numpy as np
import pytest

import mkd
from tests.chat_models import NOW, REPLIES, TOOLS, chat_model
from tests.models import ASSISTANT, END, USER, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::mkd.MkdWarning")]

PROMPT, LONG = [5, 6, 7, 5], {"max_tokens": 14, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "say": {"enum": ["é", "<|end|>"]}},
    "required": ["n", "say"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tiny(chat_model("granite", tmp_path_factory.mktemp("steered") / "model", "special"), pages=12)


def run(llm, prompt=PROMPT, **settings):
    request = llm.submit(prompt, observe=lambda _, logits: logits.astype(np.float64), **settings)
    llm.wait(request)
    return request


@pytest.mark.parametrize(
    "asked",
    [
        {"repetition_penalty": 0.3},
        {"frequency_penalty": -1.5, "presence_penalty": 2},
        {"logit_bias": {"9": 30, 10: 29.5}, "frequency_penalty": 1.5, "repetition_penalty": 1.02},
    ],
)
def test_penalties_and_biases_follow_their_definitions(llm, asked):
    request = run(llm, **LONG, **asked)
    for index, logits in enumerate(request.observations):
        counts, scores = Counter(request.token_ids[:index]), logits.tolist()
        for token, bias in asked.get("logit_bias", {}).items():
            scores[int(token)] += bias
        for token in {*PROMPT, *counts}:
            scores[token] *= asked.get("repetition_penalty", 1) ** (-1 if scores[token] > 0 else 1)
        for token, count in counts.items():
            scores[token] -= count * asked.get("frequency_penalty", 0) + asked.get("presence_penalty", 0)
        assert request.token_ids[index] == np.argmax(scores)
        own = logits[request.token_ids[index]] - np.logaddexp.reduce(logits)
        assert request.logprobs[index] == pytest.approx(own, abs=1e-4)
    assert request.token_ids != llm.generate(PROMPT, **LONG).token_ids


def test_min_p_cuts_the_tail_and_a_seed_means_the_same_when_steered(llm):
    hot = {"temperature": 1.5, "seed": 3, **LONG}

    def least_share(request):
        pairs = zip(request.token_ids, request.observations, strict=True)
        return min(np.exp((logits[token] - logits.max()) / 1.5) for token, logits in pairs)

    assert least_share(run(llm, **hot)) < 0.6 <= least_share(run(llm, min_p=0.6, **hot))
    steered, plain = (llm.generate(PROMPT, logit_bias=bias, top_p=0.9, **hot) for bias in ({1: 0}, {}))
    assert steered == plain


@pytest.mark.parametrize("cold", [{"temperature": 1e-30}, {"temperature": 5, "top_k": 1}])
def test_a_tiny_temperature_or_one_kept_token_is_greedy(llm, cold):
    assert llm.generate(PROMPT, **cold, **LONG) == llm.generate(PROMPT, **LONG)


@pytest.mark.parametrize("steered", [1, 4])
def test_steered_and_plain_requests_are_the_same_in_any_batch(llm, steered):
    """The pool is too small for them all, so some are replayed."""
    asked = [{"response_format": FORMAT, "max_tokens": 40}] * steered + [{"max_tokens": 30}] * (5 - steered)
    asked = [one | {"temperature": 1.0, "seed": seed} for seed, one in enumerate(asked)]
    alone, before = [llm.generate(PROMPT, **one) for one in asked], llm.stats().preemptions
    requests = [llm.submit(PROMPT, **one) for one in asked]
    assert [llm.wait(request) for request in requests] == alone and llm.stats().preemptions > before
    for completion in alone[:steered]:
        jsonschema.validate(json.loads(completion.text), SCHEMA)
        assert completion.finish_reason == "stop" and completion.token_ids.count(END) == 1


def test_forced_tokens_that_break_the_schema_abort_that_request_alone(llm):
    other = llm.submit(PROMPT, **LONG)
    out = llm.wait(llm.submit(PROMPT, forced="[", response_format=FORMAT, max_tokens=9))
    assert (out.finish_reason, out.faults[0].kind) == ("aborted", "grammar")
    assert llm.wait(other) == llm.generate(PROMPT, **LONG) and not llm.stats().pages_in_use


def test_a_stop_token_ends_a_request_and_is_left_out_of_its_text(llm):
    out = llm.wait(llm.submit(PROMPT, forced="abc", stop_token_ids=[ord("b")], **LONG))
    assert (out.text, out.token_ids, out.finish_reason) == ("a", list(b"ab"), "stop")


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("<|user|>", "a", 2), ("a<|us", "", 2), ("|>b", "a", 3), ("b<|end|>", "a", 4), ("<|user|>c", "ab", 4)],
)
def test_a_stop_string_sees_control_tokens(llm, stop, text, tokens):
    out = llm.wait(llm.submit(PROMPT, forced=[97, USER, 98, END], stop=stop, max_tokens=9))
    assert (out.text, len(out.token_ids), out.finish_reason) == (text, tokens, "stop")


def test_a_string_given_to_chat_is_a_users_message(llm):
    expected = [USER, *b"hi<|end|>", END, ASSISTANT]
    assert llm.chat("hi<|end|>", max_tokens=1).prompt_token_ids == expected
    assert [out.prompt_token_ids for out in llm.chat(["hi<|end|>"] * 2, max_tokens=1)] == [expected] * 2


def test_calls_stream_as_events_and_end_the_request(llm):
    reply = REPLIES["granite"].split("{")[0] + '{"name": "get", "arguments": {}}]<|end|>'
    request = llm.submit("Now?", tools=TOOLS, forced=reply, max_tokens=60)
    events = [event for _ in range(60) for event in llm.step_events()]
    assert ("".join(event.text for event in events), request.finish_reason) == ("Sí <b>", "tool_calls")
    assert [call for event in events for call in event.tool_calls] == llm.wait(request).tool_calls != []
    forced = {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "get"}},
        "max_tokens": 60,
    }
    *_, last = llm.stream_events("Now?", **forced)
    assert (
        last.request.tool_calls == llm.chat("Now?", **forced).tool_calls
        and last.finish_reason == "tool_calls"
    )


def test_a_call_is_held_by_default_and_forced_tokens_are_never_refused(llm):
    def reply(forced, **asked):
        return llm.wait(
            llm.submit("Now?", tools=[NOW], forced=forced, max_tokens=60, logit_bias={END: 100}, **asked)
        )

    assert [call.name for call in reply("<|tool_call|>").tool_calls] == ["get"]
    assert reply("<|tool_call|>", hold_tool_calls=False).token_ids[1:] == [END]
    assert (out := reply("<|tool_call|>no")).text == "no" and not out.faults
    assert reply('<|tool_call|>{"name": "get"}').finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"logit_bias": {264: 1}}, "an id in logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias must map"),
        ({"stop_token_ids": 3}, "list of token ids"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos"),
        ({"tool": TOOLS}, "did you mean 'tools'"),
    ],
)
def test_bad_settings_are_refused_by_name(llm, asked, message):
    with pytest.raises(mkd.RequestError, match=message):
        llm.generate(PROMPT, max_tokens=2, **asked)
