"""Sliding windows in the grouped-query kernels, against float64, with NaN in everything before a window."""

import collections
import math

import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

from pallas_kernels import paged_attention, prefill_attention
from tests.emulator.memory import GlobalMemory, buffer_address
from tests.kernels.attention_cases import (
    BF16,
    FP8,
    TOLERANCE,
    add_centre,
    assert_matches,
    random_cache,
    random_queries,
)
from tests.kernels.harness import everywhere, run_emulated

slow = pytest.mark.slow

LONGEST = 2**31 - 1

# Each row's length and window.
DECODE_ROWS = {
    "inside one page": (120, 20),
    "across pages": (330, 200),
    "from a page's first slot": (150, 86),
    "from a page's last slot": (128, 65),
    "one token": (129, 1),
    "longer than the row": (70, LONGEST),
    "no window left": (70, 0),
    "an empty row": (0, 5),
}

# Each row's start, count and window.
PREFILL_ROWS = {
    "inside one page": (90, 12, 9),
    "leaving a page, and longer than the ring": (380, 16, 260),
    "from a page's first slot": (127, 3, 64),
    "one token": (60, 8, 1),
    "longer than the row": (0, 16, LONGEST),
    "no window left": (70, 4, 0),
    "an empty row": (70, 0, 5),
}


def decode_case(rows, dtype, heads, head_dim):
    lengths, windows = np.int32(list(rows)).T
    cache = random_cache(lengths, dtype, width=head_dim)
    cache.expire(lengths - windows)
    return cache, random_queries(len(lengths), heads, head_dim), lengths, windows


def prefill_case(rows, dtype, tokens, heads, head_dim):
    starts, counts, windows = np.int32(list(rows)).T
    cache = random_cache(starts + counts, dtype, width=head_dim)
    cache.expire(starts + 1 - windows)
    return cache, random_queries(len(starts), tokens, heads, head_dim), starts, counts, windows


@slow
@everywhere
def test_decode_matches_float64(run):
    cache, q, lengths, windows = decode_case(DECODE_ROWS.values(), BF16, 3, 128)
    actual = run(paged_attention, q, *cache.grouped, lengths, windows=windows, scale=0.09)
    assert_matches(actual, cache.decode(q, lengths, 0.09, windows), BF16)


@slow
@everywhere
def test_decode_with_a_centre_and_logsumexps(run):
    cache, q, lengths, windows = decode_case([(200, 100), (70, 0)], FP8, 4, 64)
    stored = cache.grouped
    centre = add_centre(cache, np.int32([[1, 5, 9, 13, 0], [2, 6, 0, 0, 0]]))
    options = {"windows": windows, "scale": 0.06, "splits": 2, "with_log_totals": True}
    actual, logsumexps = run(paged_attention, q, *stored, lengths, centre, **options)
    assert_matches(actual, cache.decode(q, lengths, 0.06, windows), FP8)
    expected = cache.logsumexps(q[0], cache.slots(0, 200, windows), 0.06)
    np.testing.assert_allclose(logsumexps[0], expected, rtol=0, atol=TOLERANCE[FP8])
    assert (logsumexps[1] < -1e29).all()


@slow
@everywhere
@pytest.mark.parametrize(
    ("dtype", "rows", "tokens", "heads", "splits"),
    [
        pytest.param(BF16, PREFILL_ROWS.values(), 16, 5, 1, id="bf16"),
        pytest.param(
            FP8, [(150, 60, 61)], 64, 3, 2, id="fp8-two-blocks-in-splits", marks=pytest.mark.slowest
        ),
    ],
)
def test_prefill_matches_float64(run, dtype, rows, tokens, heads, splits):
    cache, q, starts, counts, windows = prefill_case(rows, dtype, tokens, heads, 64)
    options = {"windows": windows, "scale": 0.125, "splits": splits}
    actual = run(prefill_attention, q, *cache.grouped, starts, counts, **options)
    assert_matches(actual, cache.prefill(q, starts, counts, 0.125, windows), dtype)


@pytest.fixture
def reads(monkeypatch):
    """The bytes that emulated kernels read, by the size of the array and then the first byte of each read."""
    found = collections.defaultdict(collections.Counter)
    load = GlobalMemory.load
    box = GlobalMemory.box

    def record(memory, addresses, size):
        for index, buffer in enumerate(memory.buffers):
            offsets = np.atleast_1d(addresses) - buffer_address(index)
            for offset in offsets[(offsets >= 0) & (offsets < len(buffer))].tolist():
                found[len(buffer)][offset] += size

    def recording_load(memory, block, addresses, size):
        record(memory, addresses, size)
        return load(memory, block, addresses, size)

    def recording_box(memory, block, address, shape, strides, writing):
        record(memory, address, math.prod(shape))
        return box(memory, block, address, shape, strides, writing)

    monkeypatch.setattr(GlobalMemory, "load", recording_load)
    monkeypatch.setattr(GlobalMemory, "box", recording_box)
    return found


def times_read(reads, cache):
    """How often the keys and values of each entry of the first row were read."""
    page_bytes = cache.keys[0].nbytes
    by_page = np.zeros(len(cache.keys))
    for offset, size in reads[cache.keys.nbytes].items():
        by_page[offset // page_bytes] += size / (2 * page_bytes)
    return by_page[cache.table[0]].tolist()


@pytest.mark.emulated
def test_decode_reads_only_the_pages_of_the_window(reads):
    cache, q, lengths, windows = decode_case([(400, 100)], FP8, 4, 64)
    run_emulated(paged_attention, q, *cache.grouped, lengths, windows=windows, scale=0.125)
    assert times_read(reads, cache) == [0, 0, 0, 0, 1, 1, 1, 0]


@pytest.mark.emulated
def test_a_block_of_prefill_reads_only_the_pages_of_its_own_windows(reads):
    # One block has positions 150 to 192, and sees back to 90. The other has 192 to 209, and sees to 132.
    cache, q, starts, counts, windows = prefill_case([(150, 60, 61)], FP8, 64, 3, 64)
    options = {"windows": windows, "scale": 0.125, "splits": 2}
    actual = run_emulated(prefill_attention, q, *cache.grouped, starts, counts, **options)
    assert_matches(actual, cache.prefill(q, starts, counts, 0.125, windows), FP8)
    assert times_read(reads, cache) == [0, 1, 2, 2, 0]
