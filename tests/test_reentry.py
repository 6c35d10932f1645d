"""Nothing re-enters a step, and looking at an engine never changes it."""

import functools
import gc
import itertools
import sys
import threading

import pytest

import mkd
from tests.models import copy_with_tokenizer, tiny
from tests.test_scheduling import assert_idle, interrupted

LONG = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("reentered") / "model")


@pytest.fixture
def llm(folder):
    return tiny(folder, pages=12)


def at_line(line, intrusion, action):
    """Run `intrusion` at that line of mkd's execution, as a finaliser would be. None if it ended first."""
    lines, has_intruded = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("mkd."):
            return None
        if event == "line" and next(lines) == line:
            has_intruded.append(intrusion())
        return trace

    sys.settrace(trace)
    try:
        result = action()
    finally:
        sys.settrace(None)
    return result if has_intruded else None


@pytest.mark.slow
@pytest.mark.parametrize("intrusion", ["a dropped stream", "a dropped as_finished", "cancel", "looking"])
def test_an_intrusion_at_any_line_of_another_call_harms_nothing(llm, intrusion):
    clean = llm.generate("Other", **LONG)
    for line in itertools.count(0, 23):
        requests = [llm.prepare("a", max_tokens=1), llm.prepare("abandoned", max_tokens=60, ignore_eos=True)]
        if intrusion == "a dropped stream":
            held = [llm.stream("abandoned", max_tokens=60, ignore_eos=True)]
            next(held[0])
        else:
            held = [llm.as_finished(requests)]
            next(held[0])
        intrusions = {"cancel": functools.partial(llm.cancel, requests[-1]), "looking": llm.__repr__}
        intrude = intrusions.get(intrusion, held.clear)
        prefilled = llm.stats().prompt_tokens
        out = at_line(line, intrude, lambda: llm.generate("Other", **LONG))
        assert llm.stats().prompt_tokens - prefilled == len("Other"), "the pools were restarted"
        held.clear()
        assert_idle(llm)
        if out is None:
            break
        assert out == clean
    assert line > 500


def test_a_stream_in_a_reference_cycle_is_cancelled_by_a_collection_inside_a_step(llm):
    cycle = [llm.stream("abandoned", max_tokens=60, ignore_eos=True)]
    next(cycle[0])
    cycle.append(cycle)
    gc.disable()
    try:
        del cycle
        request = llm.submit("Other", observe=lambda *_: gc.collect(), **LONG)
        llm.step()
    finally:
        gc.enable()
    assert llm.stats().running == 1 and llm.wait(request) == llm.generate("Other", **LONG)


def test_a_dropped_stream_does_not_wait_for_another_threads_step(llm):
    stream, is_inside, may_leave = (
        llm.stream("abandoned", max_tokens=60),
        threading.Event(),
        threading.Event(),
    )
    next(stream)
    llm.submit("Other", max_tokens=1, observe=lambda *_: (is_inside.set(), may_leave.wait(60)))
    (thread := threading.Thread(target=llm.step)).start()
    assert is_inside.wait(60)
    stream.close()
    assert thread.is_alive()
    may_leave.set()
    thread.join()
    assert_idle(llm)


@pytest.mark.parametrize("call", ["step", "warmup", "pages", "generate"])
def test_a_call_from_inside_a_step_is_refused_and_costs_only_its_own_request(llm, call):
    arguments = {"generate": lambda: llm.generate("a", **LONG)}.get(call, getattr(llm, call))
    bystander, guilty = llm.submit("Other", **LONG), llm.submit("a", observe=lambda *_: arguments(), **LONG)
    with pytest.raises(mkd.RequestError, match="inside its own step"):
        llm.step()
    assert guilty.finish_reason == "cancelled" and llm.wait(bystander) == llm.generate("Other", **LONG)
    assert_idle(llm)


def test_looking_after_an_interrupt_repairs_nothing(llm):
    request = llm.submit("Other", max_tokens=9, ignore_eos=True)
    llm.step()
    assert interrupted(llm.step, 60)
    pool = llm._stages.decode_pool
    stats = llm.stats()
    assert (stats.waiting, stats.running, stats.pages_in_use, llm.pages()) == (1, 0, 0, ())
    assert "Engine(" in repr(llm) and llm.describe() and llm._repr_html_() and llm.stats() == stats
    assert llm._stages.decode_pool is pool
    assert llm.wait(request) == llm.generate("Other", max_tokens=9, ignore_eos=True)
