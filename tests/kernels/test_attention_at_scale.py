"""Long rows, over which only hardware shows the tensor cores' own rounding, and addresses past 32 bits."""

import pytest

jax = pytest.importorskip("jax", minversion="0.11.2")

import jax.numpy as jnp  # noqa: E402

from pallas_kernels import latent_attention, selected_attention  # noqa: E402
from pallas_kernels.attention_decode import paged_attention  # noqa: E402
from pallas_kernels.attention_prefill import prefill_attention  # noqa: E402
from tests.kernels.attention_cases import BF16, FP8, assert_matches, indices, random_cache, random_queries  # noqa: E402
from tests.kernels.harness import after_zeros, emulated_and_on_gpu, runs  # noqa: E402


def last_token_by_prefill(q, keys, values, table, lengths, **options):
    return prefill_attention(q[:, None], keys, values, table, lengths - 1, jnp.ones_like(lengths), **options)[
        :, 0
    ]


def every_token_selected(q, pages, table, lengths, **options):
    slots = table[:, :, None] * 64 + jnp.arange(64)
    return selected_attention(q, pages, slots.reshape(len(q), -1), lengths, **options)


def one_row(kernel, dtype, length):
    """Return the queries, the pools, the table and the expected output."""
    latent = kernel in (latent_attention, every_token_selected)
    width = 576 if latent else 128
    cache = random_cache([length], dtype, width=width, value_width=512 if latent else None)
    q = random_queries(1, 8, width)
    *pools, table = cache.latent if latent else cache.grouped
    return q, pools, table, cache.decode(q, [length], width**-0.5)


pytestmark = pytest.mark.parametrize("dtype", [FP8, BF16], ids=["fp8", "bf16"])


@emulated_and_on_gpu
@pytest.mark.parametrize("length", [1024, pytest.param(131072, marks=pytest.mark.slowest)])
@pytest.mark.parametrize("kernel", [paged_attention, last_token_by_prefill, latent_attention])
def test_one_error_bound_holds_from_1k_to_128k_tokens(run, kernel, dtype, length):
    q, pools, table, expected = one_row(kernel, dtype, length)
    for splits in (1, None):
        actual = run(kernel, q, *pools, table, indices(length), scale=q.shape[-1] ** -0.5, splits=splits)
        assert_matches(actual, expected, dtype)


@runs(interpreted=None, emulated=[pytest.mark.slowest])
@pytest.mark.parametrize(
    "kernel", [paged_attention, last_token_by_prefill, latent_attention, every_token_selected]
)
def test_pages_past_2_to_the_32_elements_are_read(run, kernel, dtype, much_memory):
    q, pools, table, expected = one_row(kernel, dtype, 200)
    skipped = 2**32 // pools[0][0].size + 1
    pools = [after_zeros(skipped, pool) for pool in pools]
    actual = run(kernel, q, *pools, table + skipped, indices(200), scale=q.shape[-1] ** -0.5)
    assert_matches(actual, expected, dtype)
