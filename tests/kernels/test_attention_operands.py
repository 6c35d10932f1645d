import functools

import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11.2")

import jax

from pallas_kernels import (
    IntegerPages,
    Unsupported,
    latent_attention,
    latent_prefill_attention,
    selected_attention,
)
from pallas_kernels.attention_decode import paged_attention
from pallas_kernels.attention_operands import choose_splits
from pallas_kernels.attention_prefill import prefill_attention
from pallas_kernels.attention_splits import plan_splits
from tests.kernels.attention_cases import BF16, FP8


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


f32, fp8, ints, u16 = (functools.partial(array, dtype) for dtype in (np.float32, FP8, np.int32, np.uint16))

GROUPED = {"keys": fp8(5, 2, 64, 64), "values": fp8(5, 2, 64, 64), "table": ints(3, 4)}
LATENT = {"pages": fp8(5, 1, 64, 192), "value_width": 128}
CHUNK = {"table": ints(3, 4), "starts": ints(3), "counts": ints(3)}
VALID = {
    paged_attention: {"q": f32(3, 4, 64), **GROUPED, "lengths": ints(3)},
    prefill_attention: {"q": f32(3, 16, 4, 64), **GROUPED, **CHUNK},
    latent_attention: {"q": f32(3, 4, 192), **LATENT, "table": ints(3, 4), "lengths": ints(3)},
    latent_prefill_attention: {"q": f32(3, 16, 4, 192), **LATENT, **CHUNK},
    selected_attention: {"q": f32(3, 4, 192), **LATENT, "slots": ints(3, 8), "counts": ints(3)},
}
INT4 = IntegerPages(array(np.uint8, 5, 2, 64, 32), u16(5, 2, 64, 2))
CENTRE = ints(3, 4), f32(2, 64), ints(2, 64), ints(2, 64)
UNTRANSPOSED = {"q": f32(3, 4, 128), "keys": fp8(5, 2, 64, 128), "values": fp8(5, 2, 64, 128)}


@pytest.mark.parametrize(
    ("kernel", "changes", "cause"),
    [
        (paged_attention, {"q": f32(3, 4, 96)}, "must be 64, 128 or 256, got 96"),
        (paged_attention, {"q": f32(3, 5, 64)}, "5 query heads do not divide among 2"),
        (paged_attention, {"q": f32(3, 34, 64)}, "at most 16 query heads"),
        (paged_attention, {"q": array(np.float16, 3, 4, 64)}, "q must be float32 or bfloat16"),
        (paged_attention, {"keys": fp8(5, 2, 16, 64)}, "keys must have shape"),
        (paged_attention, {"keys": f32(5, 2, 64, 64)}, "keys must be float8_e4m3fn or bfloat16"),
        (paged_attention, {"values": f32(5, 2, 64, 64)}, "values must be float8_e4m3fn or bfloat16"),
        (paged_attention, {"keys": INT4._replace(scales=u16(5, 2, 64, 1))}, r"uint16\[5, 2, 64, 2\]"),
        (paged_attention, {"keys": INT4._replace(codes=fp8(5, 2, 64, 64))}, "codes of keys must be int8"),
        (paged_attention, {"values": INT4._replace(codes=array(np.uint8, 5, 2, 32, 64))}, "the keys' shape"),
        (paged_attention, {"keys": INT4, "centre": CENTRE}, "integer keys take no centre"),
        (prefill_attention, {"values": array(BF16, 5, 2, 64, 64)}, "values must be"),
        (prefill_attention, {"values": INT4}, "takes no integer pages"),
        (paged_attention, UNTRANSPOSED, "values must be transposed"),
        (paged_attention, {"table": ints(2, 4)}, "table must be"),
        (paged_attention, {"lengths": f32(3)}, "lengths must be"),
        (paged_attention, {"windows": ints(2)}, "windows must be"),
        (prefill_attention, {"windows": f32(3)}, "windows must be"),
        (prefill_attention, {"q": f32(3, 4, 64)}, "rows, tokens, heads, head_dim"),
        (prefill_attention, {"q": f32(3, 16, 4, 192), "keys": fp8(5, 2, 64, 192)}, "FP8 heads of up to 128"),
        (prefill_attention, {"values": fp8(5, 2, 32, 64)}, "values' dimension must be .* got 32"),
        (prefill_attention, {"starts": ints(3, 1)}, "starts must be"),
        (prefill_attention, {"splits": 30000}, "rows x splits"),
        (latent_attention, {"q": f32(3, 4, 160)}, "multiple of 64"),
        (latent_attention, {"value_width": 256}, "at most 192, got 256"),
        (latent_prefill_attention, {"pages": fp8(5, 2, 64, 192)}, "one key/value head"),
        (selected_attention, {"slots": ints(3, 0)}, "slots must be"),
    ],
)
def test_unsupported_operands_are_refused_by_name(kernel, changes, cause):
    arguments = VALID[kernel] | changes
    options = {name: arguments.pop(name) for name, value in list(arguments.items()) if isinstance(value, int)}
    with pytest.raises(Unsupported, match=cause):
        jax.eval_shape(functools.partial(kernel, scale=1.0, **options), **arguments)


def test_a_wrong_option_is_not_taken_for_an_unsupported_shape():
    with pytest.raises(ValueError, match="splits must be at least 1") as raised:
        jax.eval_shape(functools.partial(paged_attention, scale=1.0, splits=0), **VALID[paged_attention])
    assert not isinstance(raised.value, Unsupported)


def test_default_splits_keep_most_of_the_gpu_busy():
    for rows in range(1, 133):
        blocks = rows * choose_splits(None, rows=rows, row_blocks=1, wave=132, table_width=2048)
        assert blocks / (132 * -(-blocks // 132)) >= 0.7
        assert blocks <= 3 * 132


@pytest.mark.parametrize("lengths", [[131072] + [100] * 31, [4096] * 32, [0] * 31 + [1], [64, 0] * 16])
def test_rows_are_split_by_their_true_lengths(lengths):
    block_rows, first_blocks, counts = map(np.asarray, plan_splits(np.int32(lengths), 2048, 264, None)[:3])
    pages = np.ceil(np.array(lengths) / 64)
    assert block_rows[block_rows < 32].tolist() == np.repeat(np.arange(32), counts).tolist()
    assert (first_blocks == counts.cumsum() - counts).all() and len(block_rows) <= 264
    assert ((counts > 0) == (pages > 0)).all() and (counts <= pages).all()
    # No block has more than an even share, once each row has had a block for its remainder.
    assert (pages / np.maximum(counts, 1)).max() <= max(np.ceil(pages.sum() / (264 - 32)), 2)


def test_rows_are_split_by_the_pages_in_their_windows():
    lengths = np.int32([131072, 131072, 131072, 4096])
    windows = np.int32([4096, 1, 0, 10**6])
    windowed = plan_splits(lengths, 2048, 264, None, windows)
    as_long_as_the_windows = plan_splits(np.minimum(lengths, windows), 2048, 264, None)
    assert windowed.block_counts.tolist() == as_long_as_the_windows.block_counts.tolist() == [22, 1, 0, 22]
