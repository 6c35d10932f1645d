"""A request's output is its own: nothing that the scheduler does to it, or beside it, may show."""

import itertools
import linecache
import sys

import jax
import numpy as np
import pytest

import mkd
from mkd.scheduler.allocator import LAST_GENERATION, Allocator
from mkd.scheduler.ledger import Ledger
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings
from mkd.scheduler.sizes import Sizes
from tests.models import EXACT, PAGE, random_prompt, same_output, tiny

POOL = 12
SETTINGS = [{}, {"temperature": 0.9, "seed": 1}, {"temperature": 1.2, "top_p": 0.8, "top_k": 20, "seed": 1}]
both_precisions = pytest.mark.parametrize(
    "precision",
    [pytest.param(EXACT, marks=pytest.mark.slowest), pytest.param({}, marks=pytest.mark.slow)],
    ids=["f32", "defaults"],
)


def run_long(llm, prompt, **sampling):
    return llm.generate(prompt, **{"max_tokens": 12, "ignore_eos": True} | sampling)


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.pages_in_use, stats.waiting, stats.running) == (0, 0, 0)


@both_precisions
@pytest.mark.optimised
def test_output_is_independent_of_neighbours_chunking_prefix_hits_and_preemption(precision):
    # Lengths on both sides of page borders, most with a shared prefix.
    prompts = [(random_prompt(0, 16) + random_prompt(n, 30))[:n] for n in (1, 7, 8, 9, 16, 17, 24, 33, 41)]
    jobs = [
        (prompt, SETTINGS[i % 3] | {"max_tokens": 30, "ignore_eos": True}) for i, prompt in enumerate(prompts)
    ]
    alone = tiny(**precision, pages=POOL, prefix_cache=False, prefill_chunk=5)
    solo = [alone.generate(prompt, **sampling) for prompt, sampling in jobs]
    assert alone.stats().prefix_hit_tokens == alone.stats().preemptions == 0

    llm = tiny(**precision, pages=POOL, prefill_chunk=32)
    for order in (slice(None), slice(None, None, -1)):
        unseeded = llm.submit([1, 2], temperature=1.0, max_tokens=20)
        requests = [llm.submit(prompt, **sampling) for prompt, sampling in jobs[order]]
        assert [llm.wait(request) for request in requests] == solo[order]
        llm.wait(unseeded)
    assert llm.stats().prefix_hit_tokens > 0 and llm.stats().preemptions > 0
    assert_idle(llm)


def test_equal_seeds_agree_and_unseeded_twins_differ():
    llm = tiny(pages=POOL)
    assert same_output(*run_long(llm, [[1, 2, 3]] * 2, temperature=1.0, seed=5))
    assert not same_output(*run_long(llm, [[1, 2, 3]] * 2, temperature=1.0))
    assert not same_output(*(run_long(llm, [1, 2, 3], temperature=1.0, seed=seed) for seed in (5, 5 + 2**32)))


def test_nan_left_in_free_pages_reaches_no_one():
    llm = tiny(pages=POOL, prefix_cache=False)
    prompts = [random_prompt(n, n) for n in (PAGE - 1, PAGE, PAGE + 1, 2 * PAGE)]
    clean = run_long(llm, prompts)
    for cache in (llm._workers.prefill.cache, llm._workers.decode.cache):
        for layer in cache.layers:
            for name, pages in layer.items():
                poison = pages.encode(np.full(pages.data.shape, np.nan, np.float32))
                layer[name] = pages.replace(arrays=jax.device_put(poison, pages.data.sharding))
    assert run_long(llm, prompts) == clean


def test_requests_with_one_prefix_share_its_pages_unless_salted_apart():
    llm, prompt = tiny(pages=POOL, prefill_chunk=32), random_prompt(0, 2 * PAGE + 1)
    requests = [
        llm.submit(prompt, ignore_eos=True, max_tokens=6, cache_salt=salt) for salt in ("", "", "", "other")
    ]
    llm.step(), llm.step()
    assert [request.cached_tokens for request in requests] == [0, 2 * PAGE, 2 * PAGE, 0]
    assert llm.stats().pages_in_use == (2 + 3) + 3


def test_pages_written_by_decode_are_never_offered_as_a_prefix():
    llm = tiny(pages=POOL)
    first = run_long(llm, random_prompt(0, PAGE + 1), max_tokens=3 * PAGE)
    longer = first.prompt_token_ids + first.token_ids
    assert same_output(run_long(llm, longer), run_long(tiny(pages=POOL), longer))
    assert llm.stats().prefix_hit_tokens == PAGE


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_tail():
    pool = Allocator(4)
    for name in (b"a", b"b"):
        leases = [pool.grant(), pool.grant()]
        for index, lease in reversed(list(enumerate(leases))):
            pool.publish(name * (index + 1), lease)
            pool.release(lease)
    pool.grant()
    assert [pool.find(key) is not None for key in (b"a", b"aa", b"b", b"bb")] == [True, False, True, True]


def test_a_page_retires_before_its_generation_wraps():
    pool = Allocator(2)
    pool.generations[0] = LAST_GENERATION - 1
    pool.release(pool.grant())
    assert list(pool.free) == [1] and pool.in_use == 0


def test_eight_requests_that_each_need_most_of_the_pool_all_finish():
    llm = tiny(pages=POOL)
    requests = [llm.submit(random_prompt(n, 10), max_tokens=48, ignore_eos=True) for n in range(8)]
    for _ in range(8 * 48):  # as many steps as running them one by one would take
        llm.step()
    assert [request.finish_reason for request in requests] == ["length"] * 8
    assert llm.stats().preemptions > 0
    assert_idle(llm)


def test_a_request_that_can_never_fit_is_refused_at_once_and_blocks_no_one():
    llm = tiny(pages=4, prefill_kv_memory=2 * PAGE * 256)
    for length, max_tokens, pool in ((33, 1, "decode"), (10, 23, "decode"), (17, 1, "prefill")):
        with pytest.raises(mkd.RequestError, match=f"never fit the {pool} pool"):
            llm.submit(random_prompt(0, length), max_tokens=max_tokens)
    assert_idle(llm)
    assert llm.submit(random_prompt(0, 16), max_tokens=16).finish_reason is None


def test_a_full_queue_refuses_submit_but_not_a_long_list():
    llm = tiny(pages=POOL, max_queue=2)
    llm.submit([1], max_tokens=1), llm.submit([2], max_tokens=1)
    with pytest.raises(mkd.CapacityError, match="max_queue is 2"):
        llm.submit([3], max_tokens=1)
    assert len(run_long(llm, [[n] for n in range(7)], max_tokens=2)) == 7


def test_a_long_prefill_does_not_stall_decoding():
    llm = tiny(pages=POOL)
    running = llm.submit([1], max_tokens=20, ignore_eos=True)
    llm.step()
    long = llm.submit(random_prompt(0, 60), max_tokens=2)
    for _ in range(3):
        llm.step()
    assert (len(running.token_ids), len(long.token_ids)) == (5, 0)


@pytest.mark.parametrize("stage", ["waiting", "prefilling", "awaiting room", "decoding"])
def test_cancelling_at_any_stage_frees_pages_and_leaves_no_trace(stage):
    llm, prompt = tiny(pages=POOL), random_prompt(0, 40)
    solo = run_long(tiny(pages=POOL), prompt)
    blocker = llm.submit(
        random_prompt(1, 70 if stage == "awaiting room" else 1), max_tokens=20, ignore_eos=True
    )
    while not blocker.token_ids:
        llm.step()
    request = llm.submit(prompt, max_tokens=12, ignore_eos=True)
    for _ in range({"waiting": 0, "prefilling": 1}.get(stage, 5)):
        llm.step()
    assert len(request.token_ids) == {"awaiting room": 1, "decoding": 3}.get(stage, 0)
    for target in (request, blocker, request):
        llm.cancel(target)
    assert llm.wait(request).finish_reason == "cancelled"
    assert_idle(llm)
    assert run_long(llm, prompt) == solo


def test_a_request_belongs_to_its_own_engine():
    request = tiny(pages=POOL).submit([1], max_tokens=2)
    with pytest.raises(mkd.RequestError, match="not submitted to this engine"):
        tiny(pages=POOL).wait(request)


def ends_a_block(frame):
    """Python never delivers a signal between a block's end and its clean-up, but a trace function could."""
    name, module = frame.f_code.co_name, frame.f_globals["__name__"]
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    sets_jax_up = module in ("mkd.base.jax_settings", "mkd.base.cache_folder")
    return (
        sets_jax_up or source.startswith("with ") or (name, source) == ("change", "self._is_changing = False")
    )


def interrupted(action, line):
    """Raise KeyboardInterrupt at that line of mkd's execution. False if the action ended first."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("mkd."):
            return None
        if event == "line" and next(lines) >= line and not ends_a_block(frame):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def assert_interrupts_lose_nothing(llm, every, **settings):
    prompts = [random_prompt(0, 9), random_prompt(0, 18)]
    settings = {"max_tokens": 3, "temperature": 1.0, "seed": 0} | settings
    solo = [llm.wait(request) for request in [llm.submit(prompt, **settings) for prompt in prompts]]
    for line in itertools.count(0, every):
        requests = [llm.submit(prompt, **settings) for prompt in prompts]
        was_cut = interrupted(lambda requests=requests: [llm.wait(r) for r in requests], line)
        assert [llm.wait(request) for request in requests] == solo
        assert_idle(llm)
        if not was_cut:
            break
    assert line > 500


@pytest.mark.parametrize(
    "every", [pytest.param(11, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slowest)]
)
def test_an_interrupt_anywhere_in_a_step_loses_nothing(model_copy, every):
    assert_interrupts_lose_nothing(tiny(model_copy(), pages=POOL), every)


@pytest.mark.parametrize(
    "every", [pytest.param(37, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.slowest)]
)
def test_an_interrupt_loses_nothing_with_a_window_and_a_step_of_known_tokens(every):
    llm = tiny("qwen2_mixed", pages=POOL, max_batch=4, prefill_chunk=32)
    assert_interrupts_lose_nothing(llm, every, forced=random_prompt(1, 12), max_tokens=14)


@pytest.mark.parametrize("prompt_length", [9, 40])
def test_hashing_that_was_interrupted_goes_on_where_it_stopped(prompt_length):
    request = Request(0, random_prompt(0, prompt_length), Settings(), seed=0, forced=random_prompt(1, 5))
    length = prompt_length + 5
    expected = Ledger(request).page_digests(length, PAGE)
    for line in itertools.count():
        ledger = Ledger(request)
        was_cut = interrupted(lambda ledger=ledger: ledger.page_digests(length, PAGE), line)
        assert ledger.page_digests(length, PAGE) == expected
        if not was_cut:
            break
    assert line > 20


def test_an_interrupted_generate_takes_its_requests_with_it():
    llm = tiny(pages=POOL)
    run_long(llm, [[1, 2], [3]])
    assert interrupted(lambda: run_long(llm, [[1, 2], [3]]), 1500)
    assert_idle(llm)


@pytest.mark.slow
def test_few_step_shapes_give_the_same_output():
    prompts = [random_prompt(seed, length) for seed, length in enumerate((3, 40, 17))]
    few, many = (
        tiny(pages=POOL, step_shapes=shapes).generate(prompts, max_tokens=4, ignore_eos=True)
        for shapes in ("few", "many")
    )
    assert all(map(same_output, few, many))


@pytest.mark.parametrize(("has_few", "shapes"), [(True, 7), (False, 23)])
def test_an_accelerators_default_sizes_have_few_step_shapes(has_few, shapes):
    sizes = Sizes(64, 512, 512, 32768, 64, 2048, 1, has_few_shapes=has_few)
    assert len(sizes.step_shapes("prefill") + sizes.step_shapes("decode")) == shapes
    assert sizes.decode_heights[-1] == 64 and sizes.prefill_widths[-1] == 2048


@pytest.mark.parametrize(
    "shapes", [pytest.param("many", marks=pytest.mark.slow), pytest.param("few", marks=pytest.mark.slowest)]
)
def test_after_warmup_mixed_requests_compile_nothing(shapes):
    # A pool size of its own, so that no other test has compiled for it.
    llm = tiny(pages=POOL + 1 + (shapes == "few"), max_batch=3, prefill_chunk=24, step_shapes=shapes)
    random = np.random.default_rng(0)
    llm.warmup()
    compiled = llm.stats().compilations
    assert compiled > 0
    for index in range(200):
        prompt, max_tokens = random_prompt(index % 7, random.integers(1, 80)), int(random.integers(1, 16))
        request = llm.submit(prompt, max_tokens=max_tokens, **SETTINGS[random.integers(3)])
        if index % 5 == 0:
            llm.wait(request)
    llm.score([1, 2], list(range(20)), logits=True)
    assert llm.stats().compilations == compiled
