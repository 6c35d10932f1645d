"""Prefill in other processes."""

import contextlib
import datetime
import gc
import json
import os
import re
import signal
import socket
import threading
import time
import weakref
from unittest import mock

import jax
import numpy as np
import psutil
import pytest

import mkd
from mkd.cache import payload
from mkd.cli import main
from mkd.remote import messages
from mkd.remote import transfer as transferring
from mkd.remote.peers import Peers
from mkd.remote.transfer import Transfer
from mkd.scheduler.work import PrefillRequest
from tests.cluster import KEY, TIMEOUT, TROUBLES, Cluster
from tests.models import TINY, copy_with_tokenizer, edit_tensors, random_prompt, tiny
from tests.serving import SETTINGS, serving, wait_until

pytest.importorskip("jax", minversion="0.11.2")

LONG = {"max_tokens": 6, "ignore_eos": True}


def request_for(prompt, affinity=None):
    keys = [bytes(prompt[:end]) for end in range(2, len(prompt) + 1, 2)]
    return PrefillRequest(
        0, 0, prompt, keys, "", [range(0)], None, [], {}, None, False, affinity, False, threading.Event()
    )


def test_a_prompt_goes_where_its_prefix_is_unless_that_process_is_busier_or_down():
    peers = Peers(["a", "b"], page_size=2)
    a, b = peers.all
    for peer in peers.all:
        peers.mark_up(peer, pool_pages=6)

    def chosen(prompt, tried=()):
        peer, load = peers.take(request_for(prompt), tried)
        peers.give_back(peer, load)
        return peer

    assert [chosen([1] * 8), chosen([2] * 8), chosen([2] * 9), chosen([1] * 9)] == [a, b, b, a]
    peers.note_others_load(a, 7)
    assert chosen([1] * 9) is a
    peers.note_others_load(a, 9)
    assert chosen([1] * 9) is b and len(b.prefixes) == 6
    peers.mark_down(b)
    assert (chosen([2] * 9), chosen([2] * 9, tried=[a])) == (a, b)


def test_every_decode_process_sends_a_session_to_the_same_place_unless_that_is_far_busier_or_down():
    urls, sessions, prompt = ["a", "b", "c"], [f"session {n}" for n in range(60)], [1] * 9

    def chosen(listed, prepare=lambda peers, by_url: None):
        def for_one(session):
            peers = Peers(listed, page_size=2)
            prepare(peers, {peer.url: peer for peer in peers.all})
            return peers.take(request_for(prompt, session), ())[0].url

        return list(map(for_one, sessions))

    usual = chosen(urls)
    assert chosen(urls[::-1]) == usual and min(map(usual.count, urls)) >= 10
    assert chosen(urls, lambda peers, by_url: peers.note_others_load(by_url["a"], 8)) == usual
    for prepare in (
        lambda peers, by_url: peers.note_others_load(by_url["a"], 10),
        lambda peers, by_url: peers.mark_down(by_url["a"]),
    ):
        moved = chosen(urls, prepare)
        assert "a" not in moved and all(was in ("a", now) for was, now in zip(usual, moved, strict=True))


def test_a_prompt_goes_to_a_process_with_room_for_it_even_if_that_is_busy_or_has_failed():
    peers = Peers(["short", "long"], page_size=2)
    short, long = peers.all
    peers.mark_up(short, pool_pages=6, longest_prompt=8)
    peers.mark_up(long, pool_pages=6, longest_prompt=9)
    peers.mark_down(long)
    assert [peers.take(request_for([1] * length), [long])[0] for length in (8, 9)] == [short, long]


def test_a_checksum_sees_any_changed_bit_and_any_two_bytes_swapped():
    data = np.random.default_rng(0).permutation(256).astype(np.uint8)
    flipped = [data ^ (np.arange(256) == at).astype(np.uint8) << at % 8 for at in range(256)]
    swapped = [np.r_[data[at], data[1:at], data[0], data[at + 1 :]] for at in range(1, 256)]
    assert int(payload.checksum(data)) not in {int(payload.checksum(one)) for one in flipped + swapped}


def test_an_offer_that_nobody_pulls_is_freed_once_it_runs_out():
    transfer = Transfer("127.0.0.1", jax.devices()[0])
    memory = np.zeros(1 << 16, np.uint8)
    array, owner = jax.device_put(memory[-memory.ctypes.data % 256 :][:4096]), weakref.ref(memory)
    transfer.offer([array], 1)
    del memory, array

    def is_freed():
        transfer.sweep()
        jax.device_put(0).block_until_ready()  # JAX lets go of host memory at its next call
        gc.collect()
        return owner() is None

    assert not is_freed()
    wait_until(is_freed, 20)


def test_a_deadline_is_one_instant_in_the_hour_when_clocks_go_back(monkeypatch):
    now = datetime.datetime(2026, 11, 1, 6, 30, tzinfo=datetime.UTC).timestamp()  # 1:30 for the second time

    class Stopped(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(now, tz)

    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
            time.tzset()
            patch.setattr(datetime, "datetime", Stopped)
            assert transferring._in(30).timestamp() == now + 30
    finally:
        time.tzset()


def test_a_transfer_sets_little_memory_aside_and_moves_an_array_of_many_pieces():
    before = psutil.Process().memory_info().vms
    transfer = Transfer("127.0.0.1", jax.devices()[0])
    assert psutil.Process().memory_info().vms - before < 2 << 30
    sent = jax.device_put(np.arange(20_000_001, dtype=np.int32))
    shape = jax.ShapeDtypeStruct(sent.shape, sent.dtype, sharding=sent.sharding)
    (arrived,) = transfer.pull(transfer.address, transfer.offer([sent], 60), [shape], 60)
    assert np.array_equal(arrived, sent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefill_urls": ["127.0.0.1:8001"]}, "must look like http://"),
        ({"prefill_urls": ["http://127.0.0.1:port"]}, "must look like http://"),
        ({"prefill_urls": [7]}, "must look like http://"),
        ({"role": "decode"}, "prefill_urls must be given"),
        ({"role": "prefill", "prefill_urls": "http://127.0.0.1:1"}, "this one's role is prefill"),
        ({"prefill_urls": "http://127.0.0.1:1", "transfer_host": "0.0.0.0"}, "must be one address"),
        ({"prefill_timeout": 0}, "prefill_timeout must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(mkd.OptionError, match=message):
        tiny(**options)


def test_reaching_no_prefill_process_is_an_error():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(
            mkd.OptionError, match=f"cannot reach the prefill process at {url}: Connection refused"
        ):
            tiny(prefill_urls=[url])


@pytest.mark.parametrize(("role", "absent"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_process_loads_only_its_own_phase(role, absent):
    model = mkd.Model.load(TINY / "granitemoe", role=role)
    own, other = (jax.tree.leaves(getattr(model, f"{phase}_weights")) for phase in (role, absent))
    assert all(isinstance(leaf, jax.Array) for leaf in own)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in other)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word for /v1/completions
def test_in_three_processes_every_request_is_right_or_clearly_refused_whatever_happens(
    model_copy, tmp_path, capsys
):
    """It is one test because starting the processes takes most of its time."""
    folder = model_copy("qwen2_mixed")  # which has two cache groups
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, SETTINGS, f"--kv-store={tmp_path / 'store'}")
        check_features(cluster)
        check_refusals(cluster, folder, tmp_path)
        check_the_first_logits(cluster)
        check_a_shared_store_and_idle_work(cluster)
        check_a_decode_server(cluster, folder, capsys)
        for trouble in TROUBLES:
            cluster.run_until_both_serve()
            failed = cluster.llm.stats().failed_prefills
            getattr(cluster, trouble)()
            assert cluster.llm.stats().failed_prefills > failed or trouble == "cancel_at_each_stage"
            cluster.assert_no_leaks()
        check_with_none_left(cluster)


def check_features(cluster):
    llm, prompt = cluster.llm, random_prompt(9, 30)
    ours, theirs = (one.score(prompt, [1, 2, 3], logits=True) for one in (llm, cluster.alone))
    assert ours.logprobs == theirs.logprobs and (ours.logits == theirs.logits).all()
    assert llm.generate(prompt, max_tokens=1) == cluster.alone.generate(prompt, max_tokens=1)
    several = LONG | {"n": 2, "top_logprobs": 3, "temperature": 1, "seed": 0}
    assert llm.generate(prompt, **several) == cluster.alone.generate(prompt, **several)
    again = llm.submit([*prompt, 5], **LONG)
    assert llm.wait(again) == cluster.alone.generate([*prompt, 5], **LONG) and again.cached_tokens == 24
    assert llm.sizes.prefill_pages == 0

    # A pool so small that requests are preempted, and every kind of fault, with replay.
    small = cluster.decode_engine(
        kv_memory=12 * llm.sizes.page_size * mkd.plan(llm.name).kv_bytes_per_token, on_fault="replay"
    )
    prompts, longer = [random_prompt(n, 10 + n) for n in range(8)], {"max_tokens": 40, "ignore_eos": True}
    assert small.generate(prompts, **longer) == cluster.alone.generate(prompts, **longer)
    assert small.stats().preemptions
    for kind in mkd.faults.KINDS + mkd.faults.HANDOFF_KINDS:
        request = small.submit(prompt, **LONG)
        while kind in mkd.faults.KINDS and len(request.token_ids) < 2:
            small.step()
        mkd.faults.inject(small, request, kind)
        out = small.wait(request)
        assert (out.logprobs, len(out.faults)) == (cluster.alone.generate(prompt, **LONG).logprobs, 1)

    sharded = cluster.decode_engine(mesh=2)
    local = mkd.Engine.load(llm.name, **cluster.options, mesh=2, prefill_mesh=1)
    assert sharded.generate(prompt, **LONG) == local.generate(prompt, **LONG)


def check_a_shared_store_and_idle_work(cluster):
    first, second = (cluster.decode_engine(prefill_urls=[url], prefill_replies=True) for url in cluster.urls)
    prompt = random_prompt(77, 35)
    wanted = first.generate(prompt, **LONG)
    time.sleep(1)  # for the other process's writer
    assert second.generate(prompt, **LONG) == wanted and second.stats().store_hit_tokens == 32

    messages = [{"role": "user", "content": "Why?"}]
    reply = first.wait(first.submit(messages, forced="x" * 30, max_tokens=30))
    while first.has_idle_work:
        first.step()
    request = first.submit([*messages, reply.message, *messages], **LONG)
    assert first.wait(request) == cluster.alone.generate(request.prompt_token_ids, **LONG)
    assert request.cached_tokens == 32 and first.stats().idle_prefill_tokens == 33


def check_the_first_logits(cluster):
    right = messages.read_result
    for change in (np.negative, lambda logits: None):

        def changed(offer, parts, change=change):
            answer = right(offer, parts)
            return answer._replace(
                prediction=answer.prediction._replace(logits=change(answer.prediction.logits))
            )

        with mock.patch.object(messages, "read_result", changed):
            out = cluster.llm.wait(cluster.llm.submit([1, 2, 3], observe=lambda *_: None, **LONG))
        assert (out.token_ids, [fault.kind for fault in out.faults]) == ([], ["receipt"])
    steered, write = {"repetition_penalty": 2, "logit_bias": {5: 1.5}, **LONG}, messages.write_request
    assert cluster.llm.generate([1, 2, 3], **steered) == cluster.alone.generate([1, 2, 3], **steered)
    with mock.patch.object(
        messages, "write_request", lambda asked, *rest: write(asked._replace(steering={}), *rest)
    ):
        out = cluster.llm.generate([1, 2, 3], **steered)
    assert (out.token_ids, [fault.kind for fault in out.faults]) == ([], ["receipt"])


def check_refusals(cluster, folder, tmp_path):
    for changes, message in (
        ({"page_size": 16}, "another page size: 8, where this process has 16"),
        ({"prefill": "bf16"}, "another prefill recipe: fp8, where this process has bf16"),
        ({"decode": "int4,kv=bf16"}, "another decode recipe"),
        ({"integrity": "tags"}, "another integrity level"),
        ({"prefill_api_key": "wrong"}, "refused the API key"),
    ):
        with pytest.raises(mkd.OptionError, match=message):
            cluster.decode_engine(**changes)
    remote = cluster.options | {"prefill_urls": cluster.urls, "prefill_api_key": KEY}
    copy = copy_with_tokenizer("qwen2_mixed", tmp_path / "copy")
    roomier = mkd.Engine.load(copy, **remote | {"max_context": 200})
    assert roomier.generate([1] * 95, max_tokens=1).finish_reason == "length"
    with pytest.raises(
        mkd.errors.ContextError, match=r"96 prompt tokens exceed the 95 that a prefill.*max_context"
    ):
        roomier.generate([1] * 96, max_tokens=1)
    edit_tensors(copy, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"][-1].fill(1))
    with pytest.raises(mkd.OptionError, match=f"another model.*it serves {folder}"):
        mkd.Engine.load(copy, **remote)

    server = cluster.servers[0]
    assert server.call("/prefill")[0] == server.call("/prefill", b"{}")[0] == 401
    ask = {
        "client": "",
        "seconds": 1,
        "prompt": [1],
        "first_entries": [0, 0],
        "forced": [],
        "wants_logits": False,
    }
    for sampling in (None, {"max_tokens": 9}, {"top_p": 7}):
        assert server.call("/prefill", json.dumps(ask | {"sampling": sampling}).encode(), KEY)[0] == 400
    for entries in (0, [], [0], [-1, 3], [0, 2]):  # the last asks for a page that has left the window
        wrong = json.dumps(ask | {"prompt": [1] * 40, "sampling": {}, "first_entries": entries}).encode()
        assert "first_entries" in server.call("/prefill", wrong, KEY)[1]
    assert "this is a prefill process" in server.call("/v1/completions", b"{}", KEY)[1]
    for process in (psutil.Process(), psutil.Process(server.process.pid)):
        assert {one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"} == {"127.0.0.1"}


def check_a_decode_server(cluster, folder, capsys):
    trace, picture = folder / "trace.jsonl", folder / "load.pdf"
    rows = {"prompt": "Hi", "time": 5.1}, {"prompt_tokens": 20, "time": 5}, {"prompt_tokens": 999, "time": 5}
    trace.write_text("\r\n".join(json.dumps(row | {"output_tokens": 4}) for row in rows), "utf-8-sig")
    with serving(folder, f"--api-key={KEY}", *(f"--prefill-url={url}" for url in cluster.urls)) as server:
        client, prompt = server.client(api_key=KEY), random_prompt(3, 20)
        reply = client.completions.create(
            model="tiny", prompt=prompt, max_tokens=6, temperature=0, logprobs=0
        )
        assert (
            reply.choices[0].logprobs.token_logprobs == cluster.alone.generate(prompt, max_tokens=6).logprobs
        )
        for hint in (
            {"extra_headers": {"x-session-affinity": "a"}},
            {"extra_body": {"prompt_cache_key": "b"}},
        ):
            before = [cluster.prefilled_by(index) for index in range(2)]
            for seed in range(6):  # with no hint, new prompts would take turns
                prompt = random_prompt(seed + sum(map(int, before)), 90)
                client.completions.create(model="tiny", prompt=prompt, max_tokens=1, **hint)
            assert sorted(cluster.prefilled_by(index) - before[index] for index in range(2)) == [0, 6]
        body = json.dumps({"prompt": random_prompt(4, 20), "cache_salt": "damage everywhere"}).encode()
        status, text = server.call("/v1/completions", body, KEY)
        assert status == 503 and "no prefill process could serve this request (checksum)" in text
        flags = f"--url={server.url}/v1", f"--trace={trace}", f"--plot={picture}"
        assert main(["bench", "load", f"--api-key={KEY}", *flags]) == 0
        assert picture.read_bytes().startswith(b"%PDF")
        assert re.search("2 of 3.*1 failed.*max_context", capsys.readouterr().out, re.DOTALL)
        with mock.patch.dict(os.environ, MKD_API_KEY=f"{KEY}\nanother"):
            assert main(["bench", "load", *flags]) == 0
        assert re.search("2 of 3.*1 failed.*max_context", capsys.readouterr().out, re.DOTALL)
        with pytest.raises(mkd.OptionError, match="not a prefill process"):
            cluster.decode_engine(prefill_urls=[server.url + "/v1"])


def check_with_none_left(cluster):
    cluster.servers[0].process.kill()
    with pytest.warns(mkd.MkdWarning, match="it will be used once it answers"):
        cluster.decode_engine()
    cluster.servers[1].process.send_signal(signal.SIGSTOP)
    (fault,) = cluster.llm.generate([1, 2, 3], **LONG).faults
    assert (fault.kind, fault.stage) == ("unavailable", "transfer")
    assert "Connection refused" in str(fault) and f"silent for {TIMEOUT} s" in str(fault)
    assert cluster.llm.stats().pages_in_use == 0
