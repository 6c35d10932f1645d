"""The indexer's top-k, on keys that are made to give chosen scores."""

from tests.kernels.harness import everywhere, run_emulated, runs  # isort: skip

import collections

import numpy as np
import pytest

from pallas_kernels.histograms import DIGITS
from pallas_kernels.indexer import select_tokens
from pallas_kernels.top_tokens import Counted, Scored, best_slots_in_parts, count_parts
from tests.emulator.memory import GlobalMemory, buffer_address
from tests.kernels.attention_cases import BF16

TILE = 2048  # tokens that a block reads at a time
# The narrowest table whose rows are shared among blocks, and the widest whose rows are not.
IN_PARTS, WHOLE = 7 * 32 + 1, 7 * 32
BOTH_WAYS = pytest.mark.parametrize("width", [IN_PARTS, WHOLE], ids=["in-parts", "whole-rows"])

HUGE = 2.0**100
HEAD_WEIGHTS = np.float32([1, 1, 1, -1, -1, -1, HUGE, -HUGE])


def keys_giving(scores):
    """Head h reads column h. A float32 is the sum of three bfloat16, and infinity is an overflow."""
    keys = np.zeros((len(scores), 64), np.float32)
    rest = np.abs(np.where(np.isinf(scores), 0, scores))
    for piece in range(3):
        leading = (rest.view(np.uint32) & 0xFFFF0000).view(np.float32)
        keys[np.arange(len(scores)), piece + 3 * (scores < 0)] = leading
        rest = rest - leading
    keys[:, 6:8] = HUGE * (scores[:, None] == [np.inf, -np.inf])
    return keys.astype(BF16)


def assert_selects_as_numpy(run, rows, width, top_k):
    """Pages are shuffled, and every slot that is not a row's would score NaN."""
    rows = {name: np.float32(scores) for name, scores in rows.items()}
    page_counts = [-(-len(scores) // 64) for scores in rows.values()]
    free = iter(np.random.default_rng(0).permutation(sum(page_counts)) + 1)
    keys = np.full((64 * (sum(page_counts) + 1), 64), np.nan, BF16)
    table, expected = np.zeros((len(rows), width), np.int32), []
    for entries, count, scores in zip(table, page_counts, rows.values(), strict=True):
        entries[:count] = [next(free) for _ in range(count)]
        slots = (64 * entries[:, None] + np.arange(64)).ravel()[: len(scores)]
        keys[slots] = keys_giving(scores)
        best = np.sort(np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")[:top_k])
        expected.append(np.pad(slots[best], (0, top_k - len(best))))

    q = np.tile(np.eye(8, 64, dtype=np.float32), (len(rows), 1, 1, 1))
    head_weights = np.tile(HEAD_WEIGHTS, (len(rows), 1, 1))
    visible = np.int32([[len(scores)] for scores in rows.values()])
    results = run(select_tokens, q, head_weights, keys.reshape(-1, 1, 64, 64), table, visible, top_k=top_k)
    slots, is_damaged = map(np.asarray, results)
    for row, (name, scores) in enumerate(rows.items()):
        np.testing.assert_array_equal(slots[row, 0], expected[row], err_msg=name)
        assert is_damaged[row, 0] == (np.isnan(scores) | (scores == np.inf)).any(), name


def normal(count):
    return np.random.default_rng(count).standard_normal(count)


def steps_above(start, steps):
    """The floats so many representable values further from zero."""
    return (np.float32(start).view(np.int32) + np.int32(steps)).view(np.float32)


def shuffled(*groups):
    return np.random.default_rng(0).permutation(np.concatenate(groups))


@runs(interpreted=[pytest.mark.slow])
def test_every_digit_decides_and_ties_cross_from_one_block_to_the_next(run, width=IN_PARTS):
    # 20 tokens win at each digit, and 40 of 60 ties are chosen, the last ones from the second tile.
    near = [
        steps_above(1.5, 0x20020 + sign * np.full(20, step)) for step in (2**24, 2**12, 1) for sign in (1, -1)
    ]
    others = shuffled(*near, normal(TILE - 20) - 8)
    scores = np.insert(others, [7] * 30 + [TILE + 50] * 30, steps_above(1.5, 0x20020))
    rows = {"ties": scores, "empty": [], "short and damaged": [1, np.nan, -2]}
    assert_selects_as_numpy(run, rows, width, top_k=100)


@pytest.mark.emulated
def test_the_same_with_one_block_for_the_whole_row():
    test_every_digit_decides_and_ties_cross_from_one_block_to_the_next(run_emulated, WHOLE)


@pytest.mark.slowest
@everywhere
@BOTH_WAYS
@pytest.mark.parametrize("top_k", [2100, 1])
def test_adversarial_scores(run, width, top_k):
    count = TILE + 200
    largest = np.finfo(np.float32).max
    rows = {
        "all equal": np.full(count, 3.0),
        "only the last digit differs": steps_above(2, np.arange(count) * 7 % 4096),
        "all negative": -np.abs(normal(count)),
        "zeros between the signs": normal(count).round(),
        "the last score of every bin": shuffled(steps_above(2, np.full(2200, -1)), np.full(50, 2.0)),
        "minus infinity is chosen": shuffled(np.full(2150, -np.inf), [-largest, largest]),
        "more damage than room": shuffled(np.full(1100, np.nan), np.full(1100, np.inf), [largest] * 9),
    }
    assert_selects_as_numpy(run, rows, width, top_k)


@pytest.mark.slowest
@everywhere
@BOTH_WAYS
def test_lengths_at_the_edges_of_pages_tiles_and_top_k(run, width):
    lengths = 1, 63, 64, 65, TILE - 1, TILE, TILE + 1, 2 * TILE, 64 * width
    rows = {f"{length} rising": np.arange(length) - 100.0 for length in lengths}
    assert_selects_as_numpy(run, rows, width, top_k=TILE)


@pytest.mark.slowest
@runs(interpreted=None)
def test_parts_of_several_tiles_and_of_unequal_sizes(run):
    """So many rows leave each fewer parts than the longest has tiles."""
    rows = {"long": normal(23 * TILE + 5).round(1)} | {f"short {row}": normal(row) for row in range(27)}
    assert_selects_as_numpy(run, rows, width=1024, top_k=TILE)


@pytest.mark.slowest
@runs(interpreted=None)
def test_one_request_at_128k(run):
    assert_selects_as_numpy(run, {"one bin of the first digit": 100 + normal(2**17)}, 2**14, top_k=2048)


@pytest.mark.slowest
@pytest.mark.emulated
def test_one_request_at_128k_keeps_32_blocks_busy_and_reads_its_scores_three_times(monkeypatch):
    """As in a decode step, the row has an empty one beside it. Their table is for a million tokens.

    Scoring would take most of the time, so its results are made here: scores that share their first digit.
    """
    length, pages = 2**17, 2**14
    scores = np.zeros((2, pages, 64), np.int32)
    scores[0, : length // 64] = np.random.default_rng(0).integers(2**24, size=(length // 64, 64))
    coarse, fine = (np.zeros(one.shape, np.int32) for one in DIGITS[0].stored_types(blocks=1))
    coarse[0, 8] = fine[0, 128] = length
    table = np.tile(np.arange(pages, dtype=np.int32), (2, 1))
    scored = Scored(scores, np.int32([length, 0]), table, np.int32([0, 1]))
    first = Counted([coarse, fine], first_blocks=np.int32([0, 1]), block_counts=np.int32([1, 0]))

    scores_read = collections.defaultdict(collections.Counter)  # by launch, and then by block
    load = GlobalMemory.load

    def counting_load(memory, block, addresses, size):
        if memory.buffers[addresses[0] // buffer_address(0) - 1].nbytes == scores.nbytes:
            scores_read[memory][block] += len(addresses) * size // scores.itemsize
        return load(memory, block, addresses, size)

    def select(scored, first):
        return best_slots_in_parts(scored, 2048, first, count_parts(2, pages))[0]

    monkeypatch.setattr(GlobalMemory, "load", counting_load)
    slots = run_emulated(select, scored, first)
    np.testing.assert_array_equal(slots[0], np.sort(np.argsort(-scores[0].ravel(), kind="stable")[:2048]))
    assert [by_block.total() for by_block in scores_read.values()] == [length] * 3
    assert all(max(by_block.values()) <= length // 32 for by_block in scores_read.values())
