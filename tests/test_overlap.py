"""Overlapped steps and batched prefill on the real device: the same bits, and no waiting between launches."""

import pickle

import jax
import numpy as np
import pytest

import mkd
from mkd.scheduler.settings import Draw
from mkd.scheduler.work import Row
from mkd.worker import compiled, layout
from tests.models import random_prompt, tiny
from tests.test_scheduling import SETTINGS, assert_idle

LONG = {"max_tokens": 12, "ignore_eos": True}


def mixed_jobs(llm):
    """Greedy, sampled, forced and observed requests, some of which stop early."""
    requests = [
        llm.submit(random_prompt(n, 1 + 3 * n), max_tokens=20, **SETTINGS[n % 3], **extra)
        for n, extra in enumerate(
            [{}, {"stop": list("abcdefgh")}, {"forced": [1, 2, 3]}, {"observe": lambda _, row: row.tobytes()}]
            * 2
        )
    ]
    return [(llm.wait(request), request.observations) for request in requests]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"prefill_budget": 5}, {"prefill_mesh": [1]}],
    ids=str,
)
@pytest.mark.optimised
def test_output_is_the_same_overlapped_and_batched_as_alone(model_copy, options):
    folder = model_copy()
    alone = mixed_jobs(tiny(folder, pages=12, overlap=False, max_batch=1))
    assert {out.finish_reason for out, _ in alone} == {"stop", "length"}
    llm = tiny(folder, pages=12, prefill_chunk=32, **options)
    assert mixed_jobs(llm) == alone
    assert_idle(llm)


def test_a_step_is_launched_before_the_last_is_read_with_one_upload_and_one_download(monkeypatch):
    llm, events = tiny(pages=12), []
    requests = [llm.submit([n], **LONG, **SETTINGS[n]) for n in range(3)]
    llm.step()

    def watched_step(*key, step=compiled.step):
        def launch(*arguments):
            others = jax.tree.leaves([arguments[:2], arguments[-1]])
            events.append(("launch", sum(not isinstance(leaf, jax.Array) for leaf in others)))
            return step(*key)(*arguments)

        return launch

    def watched_read(array, *rest, read=np.asarray, **named):
        if isinstance(array, jax.Array):
            events.append(("read", array.shape))
        return read(array, *rest, **named)

    monkeypatch.setattr(compiled, "step", watched_step)
    monkeypatch.setattr(np, "asarray", watched_read)
    for count in range(3, 8):
        llm.step()
        assert llm._scheduler.ahead and {len(request.token_ids) for request in requests} == {count}
    assert events == [("launch", 1), ("read", (4, 16))] * 5


def test_what_goes_up_arrives_field_for_field():
    pages, generations, digests = (np.uint32(words).tobytes() for words in ([3, 1], [7, 2**32 - 1], [9]))
    row = Row(
        (pages,), (generations,), digests, 5, (4, -2), draw=Draw(0.5, 0.25, 6, (8, 2**31)), forced=(11,)
    )
    inputs = layout.inputs_layout("decode", groups=1, table_width=3, chunk=2)
    words = jax.device_put(layout.write_inputs([row._replace(wants_logits=True)], 2, inputs))
    table, sampler, tokens, wants_logits = jax.tree.map(
        np.ndarray.tolist, jax.device_get(layout.read_inputs(words, inputs))
    )
    blank = [0, 0, 0]
    assert table == mkd.PageTable(
        [[[3, 1, 0]], [blank]], [[[7, 2**32 - 1, 0]], [blank]], [[9, 0, 0], blank], [5, 0], [2, 0]
    )
    assert sampler == mkd.Sampler([0.5, 0], [0.25, 1], [6, 0], [[8, 2**31], [0, 0]], [[11, -1], [-1, -1]])
    assert (tokens, wants_logits) == ([[4, -2], [0, 0]], [True, False])


def test_the_page_map_shows_what_has_been_recorded_and_not_the_step_in_flight():
    llm = tiny(pages=12)
    request = llm.submit(random_prompt(0, 5), **LONG)
    for _ in range(6):
        llm.step()
        assert all(page.expected == page.found for page in llm.pages())
        assert llm.pages()[-1].found.length == 4 + len(request.token_ids)


def test_each_token_has_a_time_which_takes_no_part_in_equality():
    llm = tiny(pages=12)
    first, second = llm.generate([[1, 2]] * 2, **LONG)
    assert len(first.token_times) == 12 and 0 < first.token_times[0] < first.token_times[-1]
    assert first.token_times == sorted(first.token_times) != second.token_times and first == second
    assert pickle.loads(pickle.dumps(first)).token_times == first.token_times


def test_a_list_of_prompts_is_one_call_and_gives_way_to_another():
    llm = tiny(pages=12, max_batch=2)
    many = llm.as_finished(
        [llm.prepare([n], max_tokens=1 if n == 0 else 30, ignore_eos=True) for n in range(9)]
    )
    next(many)
    llm.step()
    before = llm.stats().generated_tokens
    llm.generate([9], max_tokens=3, ignore_eos=True)
    assert llm.stats().generated_tokens - before <= 8 and llm.stats().preemptions == 1
    with pytest.raises(mkd.RequestError, match="group must be hashable"):
        llm.submit([1], max_tokens=1, group=[])


def test_the_default_prefix_pool_keeps_many_conversations_of_the_longest_length():
    llm, prompts = tiny(), [random_prompt(user, 90) for user in range(8)]
    for _ in range(2):
        for prompt in prompts:
            llm.generate(prompt, max_tokens=1)
    assert llm.stats().prefix_hit_tokens == 8 * 88
