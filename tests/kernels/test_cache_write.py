"""The kernel that writes integer pages, against the formats' own encoding."""

from tests.kernels.harness import everywhere  # isort: skip

import jax
import numpy as np
import pytest

from mkd.formats import kv_format
from pallas_kernels import IntegerPages
from pallas_kernels.cache_write import write_tokens
from tests.kernels.attention_cases import BF16, indices

slowest = pytest.mark.slowest


@everywhere
@pytest.mark.parametrize(
    ("format", "heads", "width"),
    [
        ("int4", 1, 192),
        pytest.param("int8", 2, 128, marks=slowest),
        pytest.param("int4", 3, 128, marks=slowest),
        pytest.param("int8", 1, 576, marks=slowest),
        pytest.param("int4", 2, 64, marks=slowest),
    ],
)
def test_it_stores_what_the_format_encodes_and_nothing_else(run, format, heads, width):
    rng, encode = np.random.default_rng(0), kv_format(format).encode
    page_ids, slots = indices(2, 0, 3, 2, 1, -1, 1), indices(63, 0, 5, 62, 9, 1, 10)
    x = (rng.normal(0.5, 1, (7, heads, width)) * 10.0 ** rng.integers(-6, 6, (7, heads, 1))).astype(
        np.float32
    )
    x[3] = 0
    x[6, :, 70 % width] = np.nan
    before = jax.tree.map(
        np.array, jax.jit(encode)(rng.normal(size=(3, heads, 64, width)).astype(np.float32))
    )
    codes, scales = map(np.array, run(write_tokens, IntegerPages(**before), page_ids, slots, x))

    assert np.isnan(scales[1, :, 10, 0].view(BF16).astype(float)).all()
    kept, encoded = [0, 1, 3, 4], encode(x)  # not jitted, which would fuse products and sums
    for name, written in (("codes", codes), ("scales", scales)):
        expected = before[name]
        expected[page_ids[kept], :, slots[kept]] = np.asarray(encoded[name])[kept]
        expected[1, :, 10] = written[1, :, 10]
        np.testing.assert_array_equal(written, expected)
