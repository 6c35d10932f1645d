"""The step functions inside a caller's own `jit`, the check's rules one by one, and the cache's bytes."""

import jax
import numpy as np
import pytest
import scipy.stats

import mkd
from mkd import backends
from mkd.cache.check import check, commit
from mkd.cache.kv_cache import abstract_cache
from mkd.model.sampler import least_limit_by_digits, sample
from mkd.phase.groups import CacheGroup
from mkd.scheduler.work import page_table
from tests.models import EXACT, PAGE, expected, tiny


def digest(tokens, phase, start=0):
    return sum(mkd.token_hash(token, position, phase) for position, token in enumerate(tokens, start)) % 2**32


def table(pages, generations, digests, starts, counts):
    return mkd.PageTable(
        np.int32(pages), np.uint32(generations), np.uint32(digests), np.int32(starts), np.int32(counts)
    )


def test_both_phases_and_the_handoff_run_inside_one_jit():
    llm, (tokens, logits) = tiny(**EXACT), expected("granitemoe")
    prompt, sums = tokens[:10], [[digest(tokens[:8], "prefill"), digest(tokens[:10], "prefill")]]

    @jax.jit
    def two_tokens(prefill_weights, decode_weights, source, destination):
        source, first = mkd.prefill_step(
            prefill_weights, source, table([[2, 0]], [[1, 1]], [[0, 0]], [0], [10]), np.int32([prompt])
        )
        handoff, _, _ = mkd.export_pages(
            source, table([[2, 0]], [[1, 1]], sums, [10], [0]), np.arange(2), destination
        )
        destination, _ = mkd.import_pages(destination, handoff, np.int32([1, 3]), np.uint32([5, 6]))
        _, second = mkd.decode_step(
            decode_weights, destination, table([[1, 3]], [[5, 6]], sums, [10], [1]), np.int32(tokens[10:11])
        )
        return first.logits[0], second.logits[0]

    weights = llm.prefill_weights, llm.decode_weights
    np.testing.assert_allclose(
        two_tokens(*weights, *(mkd.new_cache(w, 4, PAGE) for w in weights)), logits[9:11], atol=1e-4
    )


# Pages of two slots. Page 0 is full and page 1 half full, both of one sequence; page 2 was used before.
FULL, HALF = digest([5, 6], "decode"), digest([5, 6, 7], "decode")
STAMPS = np.uint32([[1, FULL, 2], [1, HALF, 3], [4, 0, 1], [0, 0, 0]])
APPENDS, STARTS = ([0, 1], [1, 1], [FULL, HALF], 3, 1), ([0, 3], [1, 1], [FULL, 0], 2, 1)
PADDING = ([9, 9], [0, 0], [0, 0], 0, 0)
RULES = {
    "sharing a full page is sound": (APPENDS, STARTS, "none", "none"),
    "negative page": (APPENDS, ([-1, 0], [9, 0], [0, 0], 0, 1), "none", "range"),
    "past the table": (APPENDS, ([0, 1], [1, 1], [FULL, HALF], 4, 1), "none", "length"),
    "negative length": (PADDING, ([3, 0], [9, 0], [0, 0], -1, 1), "none", "length"),
    "an old lease cannot start a page": (APPENDS, ([2, 0], [4, 0], [0, 0], 0, 1), "none", "fence"),
    "nor can no lease": (APPENDS, ([3, 0], [0, 0], [0, 0], 0, 1), "none", "fence"),
    "two writers": (STARTS, STARTS, "conflict", "conflict"),
    "a page restarted under its reader": (APPENDS, ([0, 0], [2, 0], [0, 0], 0, 1), "conflict", "none"),
    "a faulted row claims nothing": (APPENDS, ([2, 0], [3, 9], [0, 0], 2, 1), "none", "generation"),
}


@jax.jit
def checker(table):
    verdict = check(table, [STAMPS], [CacheGroup((0,))], 1, 2, "full")
    (stamps,) = commit(verdict, [STAMPS], np.int32([[8], [8]]), table.counts, "decode", "full")
    return verdict.tables[0], verdict.faults, stamps


@pytest.mark.parametrize("rule", RULES)
def test_rule(rule):
    *rows, first, second = RULES[rule]
    checked, faults, stamps = checker(table(*zip(*rows, strict=True)))
    assert [mkd.FAULT_KINDS[code] for code in faults.codes] == [first, second]
    wanted = STAMPS.copy()
    for index, (pages, generations, _, start, count) in enumerate(rows):
        if (first, second)[index] == "none" and count:
            earlier = [5, 6, 7][:start]
            wanted[pages[start // 2]] = generations[start // 2], digest([*earlier, 8], "decode"), start + 1
        else:
            assert checked.rows.counts[index] == 0 and checked.write_pages[index] >= len(STAMPS)
    np.testing.assert_array_equal(stamps, wanted)


def test_the_digest_sees_order_and_phase():
    assert len({digest([1, 2], "decode"), digest([2, 1], "decode"), digest([1, 2], "prefill")}) == 3


def test_fp8_holds_twice_the_tokens_in_the_same_bytes():
    memory = 100_000
    engines = [tiny(decode=mkd.Precision("int4", kv=kv), kv_memory=memory) for kv in ("bf16", "fp8")]
    wide, narrow = (llm.stats().kv_tokens for llm in engines)
    assert 0 <= narrow - 2 * wide <= PAGE
    for llm in engines:
        assert 0.97 * memory < llm._workers.decode.cache.nbytes == llm.stats().kv_bytes <= memory


copies_on_old_jax = pytest.mark.xfail(
    jax.__version_info__ < (0, 11), reason="its CPU scatter widens a whole BF16 array", strict=True
)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("granitemoe", "native"),
        pytest.param("granitemoe", "xla", marks=[copies_on_old_jax, pytest.mark.slow]),
        pytest.param("glm_moe_dsa", "native", marks=pytest.mark.slow),
    ],
)
def test_no_step_copies_the_pool(family, backend):
    llm, pages = tiny(family, backend=backend), 1 << 15
    source, pool = (
        abstract_cache(w.setup, pages, PAGE, {}) for w in (llm.prefill_weights, llm.decode_weights)
    )
    one_row, entries = page_table([], 1, 1, 12), np.arange(4, dtype=np.int32)
    export = jax.jit(lambda cache: mkd.export_pages(cache, one_row, entries, pool)[0])
    calls = [
        (
            source,
            lambda cache, a: mkd.prefill_step(a[0], cache, a[1], np.zeros((1, 16), np.int32)),
            (llm.prefill_weights, one_row),
        ),
        (
            pool,
            lambda cache, a: mkd.decode_step(a[0], cache, a[1], np.zeros(1, np.int32)),
            (llm.decode_weights, one_row),
        ),
        (
            pool,
            lambda cache, handoff: mkd.import_pages(cache, handoff, entries, np.uint32(entries)),
            jax.eval_shape(export, source),
        ),
    ]
    smallest_pool = min(leaf.size for leaf in jax.tree.leaves(pool.layers))
    assert export.lower(source).compile().memory_analysis().temp_size_in_bytes < smallest_pool / 4
    for cache, step, argument in calls:
        memory = jax.jit(step, donate_argnums=0).lower(cache, argument).compile().memory_analysis()
        assert memory.temp_size_in_bytes < smallest_pool / 4
        assert memory.alias_size_in_bytes >= sum(
            leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)
        )


DRAWS, LOGITS = 4000, np.log(np.float32([0.05, 0.4, 0.1, 0.25, 0.2]))
draw = jax.jit(
    lambda sampler, positions: sample(
        np.tile(LOGITS, (DRAWS, 1)), sampler, positions, backends.native.row_sum
    )
)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "kept"),
    [
        (1, 1, 0, [0, 1, 2, 3, 4]),
        (0.5, 1, 2, [1, 3]),
        (1, 0.7, 0, [1, 3, 4]),
        (1, 0.7, 3, [1, 3]),  # top_p is a share of what top_k left
        (2, 0, 0, [1]),
        (1, 1, 99, [0, 1, 2, 3, 4]),
    ],
)
def test_sampling_follows_the_truncated_distribution(temperature, top_p, top_k, kept):
    sampler = mkd.Sampler.greedy(DRAWS)
    sampler.temperature[:], sampler.top_p[:], sampler.top_k[:] = temperature, top_p, top_k
    tokens, logprobs = map(np.asarray, draw(sampler, np.arange(DRAWS)))
    assert sorted(set(tokens)) == kept
    np.testing.assert_allclose(logprobs, LOGITS[tokens], atol=1e-6)
    if len(kept) > 1:
        shares = np.exp(LOGITS[kept].astype(float) / temperature)
        assert scipy.stats.chisquare(np.bincount(tokens)[kept], DRAWS * shares / shares.sum()).pvalue > 1e-3


def test_the_accelerators_search_for_a_cutoff_finds_what_sorting_does():
    random = np.random.default_rng(0)
    distances = np.abs(random.normal(size=(50, 40)) * 10.0 ** random.integers(-30, 30, (50, 1)))
    distances = distances.astype(np.float32).view(np.int32)
    distances[:, :3] = 0, distances[0, 5], np.float32(np.inf).view(np.int32)
    amounts = random.integers(0, 9, distances.shape, np.int32)
    wanted = random.integers(1, amounts.sum(1) + 1).astype(np.int32)
    wanted[0] = amounts[0].sum()
    order = np.argsort(distances)
    reached = np.take_along_axis(amounts, order, 1).cumsum(1) >= wanted[:, None]
    expected = np.sort(distances)[np.arange(50), reached.argmax(1)]
    np.testing.assert_array_equal(jax.jit(least_limit_by_digits)(distances, amounts, wanted), expected)
