"""Replies are prefilled while the engine is idle, as the next turn will show them."""

import io
import threading

import pytest

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.cli import main
from mkd.scheduler.settings import Settings
from mkd.text.prompts import PromptReader, as_chat
from tests.chat_models import FAMILIES, REPLIES, TOOLS, chat_model
from tests.models import PAGE, tiny
from tests.serving import SETTINGS, wait_until

REPLY = {"forced": "Because the air scatters blue light.", "max_tokens": 36}


def pause(llm):
    while llm.has_idle_work:
        assert llm.step_events() == []


def first_turn(llm, **settings):
    messages = as_chat("Why?")
    reply = llm.wait(llm.submit(messages, **REPLY, **settings))
    messages += [reply.message, *as_chat("And?")]  # the engine has a copy of its own
    return messages


def test_after_a_pause_the_next_turn_finds_the_reply_and_nothing_else_changes(model_copy):
    llm = tiny(model_copy(), prefill_replies=True)
    plain = mkd.Engine.from_model(llm.model, **llm.options | {"prefill_replies": False})
    messages = first_turn(llm, cache_salt="mine")
    assert first_turn(plain) == messages and llm.has_idle_work and not plain.has_idle_work
    pause(llm)
    counted = "prompt_tokens", "generated_tokens", "prefix_hit_tokens", "running", "waiting", "pages_in_use"
    assert [getattr(llm.stats(), name) for name in counted] == [
        getattr(plain.stats(), name) for name in counted
    ]
    requests = [
        one.submit(messages, max_tokens=4, cache_salt=salt)
        for one, salt in ((llm, "mine"), (llm, ""), (plain, ""))
    ]
    assert llm.wait(requests[0]) == llm.wait(requests[1]) == plain.wait(requests[2])
    assert [request.cached_tokens for request in requests] == [5 * PAGE, 0, 0]


def test_it_gives_way_to_a_request_and_goes_on_afterwards(model_copy):
    llm = tiny(model_copy(), prefill_replies=True, max_queue=1)
    messages = first_turn(llm)
    llm.step()
    assert (llm.stats().idle_prefill_tokens, llm.stats().running, llm.queue_room) == (16, 0, 1)
    other = llm.submit([1, 2, 3], max_tokens=5, ignore_eos=True)
    assert llm.stats().pages_in_use == 0 and llm.queue_room == 0
    llm.step()
    assert other.token_ids and llm.wait(other) and llm.stats().idle_prefill_tokens == 16
    pause(llm)
    assert llm.stats().idle_prefill_tokens == 5 * PAGE + 1
    assert llm.wait(request := llm.submit(messages, max_tokens=1)) and request.cached_tokens == 5 * PAGE


def test_nothing_is_prefilled_where_no_turn_can_follow(model_copy):
    llm = tiny(model_copy(), prefill_replies=True)
    llm.generate("raw text has no turns", max_tokens=20)
    llm.cancel(llm.submit(as_chat("Never mind"), max_tokens=20))
    llm.wait(llm.submit(as_chat("Fill it"), forced="x" * 86, max_tokens=86))
    pause(llm)
    assert llm.stats().idle_prefill_tokens == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_is_foreseen_through_each_familys_reasoning_and_calls(family, tmp_path):
    tokenizer, ends = open_checkpoint(
        Location(chat_model(family, tmp_path / "model"), False)
    ).open_tokenizer()
    reader = PromptReader(tokenizer, ends, 300, 9999, keeps_conversations=True)
    read = reader.read(as_chat("Weather?"), tools=TOOLS, hold_tool_calls=False)
    request = mkd.Request(
        0, read.token_ids, Settings(999), 0, ends, tokenizer.spelling, reply_form=read.reply_form
    )
    for token in [*tokenizer.encode(REPLIES[family], continuation=True), 256]:
        request.record(token, 0, None)
    reply = request.completion().message
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in reply["tool_calls"]
    ]
    for said, after in ((reply, results), ({**reply, "tool_calls": []}, as_chat("Really?"))):
        foreseen = reader.next_turn(read.conversation, said)
        real = reader.read([*as_chat("Weather?"), said, *after], tools=TOOLS).token_ids
        assert real[: len(foreseen)] == foreseen and real[len(foreseen)] == ord("R")


def test_mkd_chat_prefills_its_reply_while_the_user_types(model_copy, tmp_path, monkeypatch):
    engines, load = [], mkd.Engine.load
    monkeypatch.setattr(
        mkd.Engine, "load", lambda *name, **options: engines.append(load(*name, **options)) or engines[0]
    )

    class SlowTypist(io.StringIO):
        def readline(self):
            wait_until(lambda: not engines[0].has_idle_work, 60)
            return super().readline()

    monkeypatch.setattr("sys.stdin", SlowTypist("Hi\nAnd?\n"))
    (config := tmp_path / "engine.toml").write_text(SETTINGS)
    assert (
        main(["chat", str(model_copy()), "--config", str(config), "--max-tokens", "12", "--draft", "none"])
        == 0
    )
    assert engines[0].stats().prefix_hit_tokens >= PAGE
    wait_until(lambda: "mkd-idle" not in [thread.name for thread in threading.enumerate()], 10)
