"""The official client against a real server process on loopback."""

import asyncio
import json
import random
import signal
import socket
from collections import Counter
from typing import Literal

import openai
import pydantic
import pytest

from mkd.scheduler.settings import Settings
from mkd.server.calls import model_defaults
from tests.chat_models import TOOLS, chat_model
from tests.models import edit_json, random_prompt, tiny
from tests.serving import serving, wait_until

# The client calls /v1/completions deprecated, but load tools and lm-eval use it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
HELLO = [{"role": "user", "content": "Hello"}]


def long_stream(client, salt="slow", prompt="Once upon"):
    extra = {"cache_salt": salt, "ignore_eos": True}
    return client.completions.create(
        model="tiny", prompt=prompt, temperature=0, max_tokens=80, stream=True, extra_body=extra
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model("granite", tmp_path_factory.mktemp("served") / "model", "special")


@pytest.fixture(scope="module")
def llm(folder):
    return tiny(folder)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-body=64KiB", "--max-reply=50000") as started:
        yield started


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "seed": 5}])
def test_streamed_unstreamed_and_python_text_are_equal(server, llm, sampling):
    client, asked = server.client(), GREEDY | sampling
    expected = llm.generate("naïve", max_tokens=12, **sampling)
    whole = client.completions.create(prompt="naïve", logprobs=0, **asked).choices[0]
    assert (whole.text, whole.finish_reason) == (expected.text, expected.finish_reason)
    assert whole.logprobs.token_logprobs == list(expected.logprobs)
    chunks = client.completions.create(prompt="naïve", stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text

    expected = llm.chat(HELLO, max_tokens=12, **sampling)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert client.chat.completions.create(messages=parts, **asked).choices[0].message.content == expected.text
    *chunks, last = client.chat.completions.create(
        messages=HELLO, stream=True, stream_options={"include_usage": True}, **asked
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert last.usage.completion_tokens == len(expected.token_ids)


def test_stop_logprobs_echo_and_several_choices(server, llm):
    client, text = server.client(), llm.generate("Stop here", max_tokens=40, ignore_eos=True).text
    stop = next(character for character in text[2:] if character.isascii())
    stopped = client.completions.create(
        prompt="Stop here", stop=stop, extra_body={"ignore_eos": True}, **GREEDY | {"max_tokens": 40}
    ).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")

    reply = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY)
    for entry in reply.choices[0].logprobs.content:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)

    echoed = client.completions.create(model="tiny", prompt="abcde", echo=True, logprobs=1, max_tokens=0)
    assert echoed.choices[0].logprobs.token_logprobs == [None, *llm.score("a", "bcde").logprobs]

    asked = {"n": 2, "seed": 1, "max_tokens": 6}
    several = client.completions.create(model="tiny", prompt=["a", "b"], logprobs=3, **asked).choices
    first, second = llm.generate(["a", "b"], temperature=1, top_logprobs=3, **asked)
    for choice, expected in zip(several, first + second, strict=True):
        assert choice.text == expected.text
        for served, top in zip(choice.logprobs.top_logprobs, expected.top_logprobs, strict=True):
            assert list(served.values())[:3] == list(top.values())


def test_a_salt_keeps_prefixes_apart_and_control_tokens_stay_text(server):
    def usage(content, salt):
        messages = [{"role": "user", "content": content}]
        client = server.client()
        return client.chat.completions.create(
            messages=messages, extra_body={"cache_salt": salt}, **GREEDY
        ).usage

    cached = [usage("secret " * 5, salt).prompt_tokens_details.cached_tokens for salt in "aab"]
    assert cached == [0, 32, 0]
    assert usage("<|end|>", "a").prompt_tokens == usage("1234567", "a").prompt_tokens
    assert "secret" not in server.log.read_text()


@pytest.mark.parametrize(
    ("change", "status", "named"),
    [
        ({"best_of": 2}, 400, "best_of"),
        ({"frequency_penalty": 3}, 400, "frequency_penalty"),
        ({"temperture": 1}, 400, "temperture"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 10**6}, 400, "max_context"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [10**6]}, 400, "token id"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"n": 256, "logprobs": 20}, 400, "lower max_tokens"),
        ({"stream": "yes"}, 400, "stream"),
        ({"prompt": [1.5]}, 400, "prompt"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"model": "other"}, 404, "tiny"),
        ({"prompt": "x" * 70_000}, 413, "limit"),
    ],
)
def test_bad_calls_are_refused_by_name(server, change, status, named):
    got, text = server.call("/v1/completions", json.dumps(GREEDY | {"prompt": "a"} | change).encode())
    error = json.loads(text)["error"]
    assert (got, error.keys()) == (status, {"message", "type", "param", "code"})
    assert named in error["message"]


@pytest.mark.slow
def test_a_tool_loop_and_a_schema_through_the_official_client(server):
    client, asked = server.client().chat.completions, {"model": "tiny", "temperature": 0, "tools": TOOLS}
    choice = {"type": "function", "function": {"name": "get"}}
    whole = client.create(messages=HELLO, tool_choice=choice, **asked).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.arguments) == ("tool_calls", None, "{}")
    chunks = [
        chunk.choices[0] for chunk in client.create(messages=HELLO, tool_choice=choice, stream=True, **asked)
    ]
    (streamed,) = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert (streamed.index, streamed.id, streamed.function.name) == (0, call.id, "get")
    history = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    expected = 'get_weather,get_Hello___[{"name": "get", "arguments": {}}]__' + call.id + "9__"
    with pytest.raises(
        openai.BadRequestError, match=f"has {len(expected)} tokens|{len(expected)} prompt"
    ) as refusal:
        client.create(messages=history, max_tokens=50, **asked)
    assert refusal.value.code == "context_length_exceeded"

    class Verdict(pydantic.BaseModel):
        verdict: Literal["yes", "no"]
        is_sure: bool

    for one in client.parse(model="tiny", messages=HELLO, response_format=Verdict, n=4).choices:
        assert isinstance(one.message.parsed, Verdict)


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_are_listed_by_field_and_vendors_fields_are_taken(server, stream):
    vendors = {"thinking": {"type": "disabled"}, "tool_stream": True, "do_sample": False, "request_id": "r"}
    vendors["repetition_penalty"] = 10
    asked = {"model": "tiny", "messages": HELLO, "logprobs": True, "stream": stream, "extra_body": vendors}
    asked |= {"verbosity": "low", "reasoning_effort": "medium", "prompt_cache_options": {"mode": "implicit"}}

    def listed(field, **more):
        reply = server.client().chat.completions.create(**asked, **more)
        fields = [one.choices[0].logprobs.model_dump() for one in (reply if stream else [reply])]
        return "".join(entry["token"] for one in fields for entry in one.get(field) or [])

    in_turn = {ord("O"): 100, ord("K"): 80, ord("!"): 60}  # each once, under the penalty
    assert listed("content", stop="!", logit_bias=in_turn, max_tokens=3) == "OK"
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get"}}}
    assert listed("content", **forced) == ""
    assert json.loads(listed("tool_calls", **forced)) == [{"name": "get", "arguments": {}}]


def test_harmless_fields_pass_and_seed_minus_one_is_random(server):
    harmless = {"functions": [], "function_call": "none", "prompt_cache_retention": "24h", "echo": False}
    body = {"messages": HELLO, "skip_special_tokens": True, "seed": -1, "temperature": 9, "max_tokens": 8.0}
    replies = [server.call("/v1/chat/completions", json.dumps(body | harmless).encode()) for _ in range(3)]
    assert len({json.loads(text)["choices"][0]["message"]["content"] for _, text in replies}) > 1


def test_an_echo_lines_up_with_its_control_tokens_and_a_large_reply_with_its_stream(server):
    client, asked = server.client(), GREEDY | {"prompt": "é<|user|>ab", "echo": True, "logprobs": 20, "n": 3}
    whole = client.completions.create(**asked).choices[2].logprobs
    assert whole.text_offset[:6] == [0, 0, 1, 9, 10, 11]
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **asked)]
    for name, values in whole.model_dump().items():
        assert values == [
            one for chunk in chunks if chunk.index == 2 for one in getattr(chunk.logprobs, name)
        ]


def posted(server, body, length=None):
    """A connection that has sent a call, and has read nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (length or len(data)) + data)
    return connection


def test_the_models_stop_strings_and_suppressed_tokens_are_defaults():
    settings = Settings.parse(model_defaults({"stop_strings": ["END"], "suppress_tokens": [7]}))
    assert (settings.stop, settings.logit_bias) == (("END",), ((7, -100),))


@pytest.mark.slow
def test_the_models_defaults_idle_clients_and_the_drains_deadline(model_copy):
    edit_json(
        (folder := model_copy()) / "generation_config.json", top_k=1, repetition_penalty=0.5, max_new_tokens=5
    )
    with serving(folder, "--client-timeout=1", "--drain-seconds=1") as server:
        reply = (
            server.client().chat.completions.create(model="tiny", messages=HELLO).choices[0].message.content
        )
        assert reply == tiny(folder).chat(HELLO, repetition_penalty=0.5, max_tokens=5).text
        with posted(server, {}, length=99) as unfinished:
            assert b"408" in unfinished.recv(99)
        large = {"prompt": "x", "max_tokens": 90, "ignore_eos": True, "n": 256, "logprobs": 20}
        with posted(server, large | {"stream": True}):
            wait_until(lambda: server.metrics().get('mkd_requests_total{finish_reason="cancelled"}'))
        clients = [
            posted(server, large | {"cache_salt": "slow", "stream": stream}) for stream in (True, False)
        ]
        wait_until(lambda: server.metrics()["mkd_waiting"] > 256)
        server.process.send_signal(signal.SIGTERM)
        for client in clients:
            with client:
                assert b'"shutting_down"' in client.makefile("rb").read()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


def test_models_health_and_malformed_calls(server):
    assert [model.id for model in server.client().models.list()] == ["tiny"]
    assert server.url.startswith("http://127.0.0.1:")
    assert server.call("/health")[0] == 200
    assert server.call("/v1/completions", b"{")[0] == 400
    assert "error" in json.loads(server.call("/v1/nothing")[1])


def test_a_page_fault_is_never_a_normal_finish(server):
    counter = 'mkd_page_faults_total{kind="generation"}'
    before, reasons = server.metrics()[counter], []
    with pytest.raises(openai.APIError, match="generation fault"):
        for chunk in long_stream(server.client(), "stale_page"):
            reasons.append(chunk.choices[0].finish_reason)
    assert set(reasons) == {None}
    with pytest.raises(openai.InternalServerError, match="generation fault"):
        extra = {"cache_salt": "stale_page", "ignore_eos": True}
        server.client().completions.create(prompt="a", extra_body=extra, **GREEDY)
    assert server.metrics()[counter] == before + 2


def test_lookup_is_on_and_learns_only_within_a_salt(server):
    def accepted(salt):
        before, extra = server.metrics(), {"cache_salt": salt, "ignore_eos": True}
        server.client().completions.create(model="tiny", prompt="a", max_tokens=30, seed=0, extra_body=extra)
        steps, accepted = (
            server.metrics()[name] - before[name]
            for name in ("mkd_decode_steps_total", "mkd_accepted_tokens_total")
        )
        assert steps + accepted == 29
        return accepted

    first, again, other = accepted("one"), accepted("one"), accepted("two")
    assert first == other < 20 < again


def test_a_disconnect_frees_pages(server):
    counter = 'mkd_requests_total{finish_reason="cancelled"}'
    before = server.metrics().get(counter, 0)
    with long_stream(server.client()) as stream:
        next(stream)
        assert server.metrics()["mkd_pages_in_use"] > 0
    wait_until(lambda: server.metrics()["mkd_pages_in_use"] == 0)
    assert server.metrics()[counter] == before + 1


@pytest.mark.slow
def test_keys_full_queue_and_drain(model_copy):
    with serving(
        model_copy(), "--api-key=sesame", "--api-key=other", "--max-batch=1", "--max-queue=1"
    ) as server:

        def cached(key):
            reply = server.client(api_key=key).completions.create(prompt="a" * 33, **GREEDY)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [cached(key) for key in ("sesame", "other", "other", "sesame")] == [0, 0, 32, 32]
        assert (server.call("/health")[0], server.call("/metrics")[0]) == (200, 401)
        with pytest.raises(openai.AuthenticationError):
            server.client(api_key="wrong").models.list()
        client, streams = server.client(api_key="sesame"), []
        with pytest.raises(openai.RateLimitError):
            for _ in range(8):
                streams.append(long_stream(client))
        server.process.send_signal(signal.SIGTERM)
        assert {list(stream)[-1].choices[0].finish_reason for stream in streams} == {"length"}
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_dead_engine_fails_everything_and_hangs_nothing(model_copy):
    with serving(model_copy()) as server:
        bystander = long_stream(server.client())
        for stream in (long_stream(server.client(), "crash"), bystander):
            with pytest.raises(openai.APIError, match="engine has failed"):
                list(stream)
        assert server.call("/health")[0] == server.call("/v1/completions", b'{"prompt": "a"}')[0] == 503


@pytest.fixture
def warm_server(folder, tmp_path):
    """A shape that compiles late takes megabytes, and timing decides when a rare one is first needed."""
    with serving(folder, "--warmup", folder=tmp_path) as started:
        yield started


@pytest.mark.slow
def test_256_clients_with_disconnects_and_faults(warm_server, llm):
    prompts = [random_prompt(0, 16) + random_prompt(seed, 1 + seed % 20) for seed in range(32)]
    expected = [out.text for out in llm.generate(prompts, max_tokens=12, ignore_eos=True)]
    dice = random.Random(0)

    async def one_client(client):
        which, fate = dice.randrange(len(prompts)), dice.choice(["ends"] * 3 + ["leaves", "faults"])
        salt = (
            dice.choice(["stale_page", "wrong_page", "length_off_by_one"]) if fate == "faults" else "tenant"
        )
        extra, text = {"ignore_eos": True, "cache_salt": salt}, ""
        stream = await client.completions.create(
            prompt=prompts[which], stream=True, extra_body=extra, **GREEDY
        )
        outcome = "ends"
        try:
            async for chunk in stream:
                text += chunk.choices[0].text
                if fate == "leaves":
                    outcome = "leaves"
                    await stream.close()
                    break
        except openai.APIError as error:
            assert error.code == "page_fault"
            outcome = "faults"
        assert outcome == fate
        assert text == expected[which] if fate == "ends" else expected[which].startswith(text)
        return outcome

    async def one_round():
        async with warm_server.client(openai.AsyncOpenAI) as client:
            return Counter(await asyncio.gather(*(one_client(client) for _ in range(256))))

    memory = []
    compilations = warm_server.metrics()["mkd_compilations_total"]
    for _ in range(6):
        assert asyncio.run(one_round()).keys() == {"ends", "leaves", "faults"}
        wait_until(lambda: warm_server.metrics()["mkd_pages_in_use"] == 0)
        memory.append(warm_server.metrics()["process_resident_memory_bytes"])
    print("resident MiB after each round:", [round(size / 2**20, 1) for size in memory])
    assert warm_server.metrics()["mkd_compilations_total"] == compilations
    assert memory[-1] - memory[2] < 8 << 20


@pytest.mark.slow
def test_the_harness_client_runs_against_it(server, llm):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    harness = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions", model="tiny", tokenizer_backend=None, max_length=96
    )
    asked = Instance("generate_until", {}, ("Question:", {"until": ["\n"], "max_gen_toks": 8}), 0)
    assert harness.generate_until([asked]) == [llm.generate("Question:", max_tokens=8, stop="\n").text]
    harness.tokenizer, harness.tokenized_requests = llm.tokenizer, True  # to score without transformers
    ((total, _),) = harness._loglikelihood_tokens([(None, [97], [98, 99])])
    assert total == pytest.approx(sum(llm.score([97], [98, 99]).logprobs))


def test_an_idle_server_prefills_a_reply_and_takes_hints_that_change_nothing(server):
    client, asked = server.client(), GREEDY | {"max_tokens": 24, "logit_bias": {"120": 100}}
    before = server.metrics()
    first = client.chat.completions.create(messages=HELLO, **asked, extra_body={"cache_salt": "idle"})
    reply = first.choices[0].message
    wait_until(
        lambda: (
            server.metrics()["mkd_idle_prefill_tokens_total"] >= before["mkd_idle_prefill_tokens_total"] + 24
        )
    )
    wait_until(lambda: not server.metrics()["mkd_pages_in_use"])
    second = client.chat.completions.create(
        messages=[*HELLO, reply, *HELLO],
        **asked | {"max_tokens": 2},
        prompt_cache_key="a session",
        extra_headers={"x-session-affinity": "a session"},
        extra_body={"cache_salt": "idle"},
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens // 8 * 8 > 0
    assert {
        "mkd_host_hit_tokens_total",
        "mkd_store_hit_tokens_total",
        "mkd_damaged_pages_total",
    } <= before.keys()
