"""The decode and latent attention kernels at real shapes, compiled."""

import math

import pytest

jax = pytest.importorskip("jax", minversion="0.11.2")

import jax.numpy as jnp  # noqa: E402

from mkd.bench.launches.target import TARGETS  # noqa: E402
from mkd.formats import kv_format  # noqa: E402
from pallas_kernels import (  # noqa: E402
    IntegerPages,
    latent_attention,
    latent_prefill_attention,
    latent_share_attention,
    selected_attention,
)
from pallas_kernels.attention_causal import LAUNCH_REGISTERS  # noqa: E402
from pallas_kernels.attention_decode import paged_attention  # noqa: E402
from pallas_kernels.cache_write import write_tokens  # noqa: E402
from tests.kernels.attention_cases import BF16, FP8  # noqa: E402
from tests.kernels.compiling import compile_for, on_every_card  # noqa: E402

pytestmark = pytest.mark.hopper

MIB = 2**20


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def pool(dtype, *page_shape):
    """More than 2^32 elements, so that a copy of it would dwarf every other temporary."""
    return jax.ShapeDtypeStruct((2**32 // math.prod(page_shape) + 1, *page_shape), dtype)


def integer_pool(format, heads, width):
    return IntegerPages(**kv_format(format).abstract(pool(BF16, heads, 64, width).shape))


def attending(compiled):
    """The other kernels list queries and merge splits."""
    (report,) = (report for report in compiled.kernels if report.name.endswith("attention"))
    return report


def compile_cleanly(card, kernel, q_shape, *args, most_spilled=0, **optional_arrays):
    q = jax.ShapeDtypeStruct(q_shape, jnp.bfloat16)
    compiled = compile_for(
        card,
        lambda args, optional_arrays: kernel(*args, **optional_arrays, scale=0.1),
        (q, *args),
        optional_arrays,
    )
    assert not any(
        report.spill_bytes > most_spilled or report.wgmma_serialized for report in compiled.kernels
    )
    assert compiled.temporary_bytes < 256 * MIB
    return attending(compiled)


def assert_blocks_share_a_multiprocessor(card, report, blocks):
    """As the choice of splits assumes. CUDA reserves 1 KiB for each."""
    assert blocks * 128 * report.registers <= 65536
    assert blocks * (report.shared_bytes + 1024) <= (TARGETS[card].shared_kib + 1) * 1024


def blocks_planned(card, dtype, head_dim):
    """Three, but for pages so large that their two stages leave no room."""
    stage_kib = 2 * 64 * head_dim * jnp.dtype(dtype).itemsize // 1024
    return min(TARGETS[card].shared_kib // (2 * stage_kib + 10), 3)


def assert_registers_can_be_traded(report):
    """Launched with fewer registers, the consumers would wait forever for the ones that they claim."""
    assert report.registers == LAUNCH_REGISTERS
    assert report.opcodes["USETMAXREG"] >= 2


@on_every_card
@pytest.mark.parametrize(
    ("dtype", "q_shape", "kv_heads"),
    [
        pytest.param(FP8, (32, 16, 64), 8, id="granite-fp8"),
        pytest.param(BF16, (1, 9, 64), 3, id="smollm2-bf16"),
        pytest.param(FP8, (32, 32, 128), 4, id="qwen3-fp8"),
        pytest.param(FP8, (1, 96, 128), 8, id="glm4.5-fp8"),
        pytest.param(BF16, (32, 96, 128), 8, id="glm4.5-bf16"),
    ],
)
def test_decode(card, dtype, q_shape, kv_heads):
    rows, _, head_dim = q_shape
    pools = pool(dtype, kv_heads, 64, head_dim), pool(dtype, kv_heads, head_dim, 64)
    report = compile_cleanly(card, paged_attention, q_shape, *pools, ints(rows, 2048), ints(rows))
    assert_blocks_share_a_multiprocessor(card, report, blocks_planned(card, dtype, head_dim))


@on_every_card
@pytest.mark.slowest
@pytest.mark.parametrize("dtype", [FP8, BF16], ids=["fp8", "bf16"])
def test_decode_with_heads_of_256(card, dtype):
    args = pool(dtype, 2, 64, 256), pool(dtype, 2, 256, 64), ints(32, 2048), ints(32)
    compile_cleanly(card, paged_attention, (32, 16, 256), *args)


@on_every_card
@pytest.mark.parametrize("dtype", [FP8, pytest.param(BF16, marks=pytest.mark.slowest)], ids=["fp8", "bf16"])
def test_windows(card, dtype):
    """At the shape that leaves the fewest registers."""
    args = pool(dtype, 8, 64, 128), pool(dtype, 8, 128, 64), ints(2, 2048), ints(2)
    report = compile_cleanly(card, paged_attention, (2, 96, 128), *args, windows=ints(2))
    assert_blocks_share_a_multiprocessor(card, report, blocks_planned(card, dtype, 128))


@on_every_card
@pytest.mark.slowest
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_integer_decode(card, format):
    """At the shape that leaves the fewest registers."""
    args = *[integer_pool(format, 8, 128)] * 2, ints(2, 2048), ints(2)
    report = compile_cleanly(card, paged_attention, (2, 96, 128), *args, windows=ints(2))
    assert_blocks_share_a_multiprocessor(card, report, 3 if format == "int4" and card == "h100" else 2)


@on_every_card
@pytest.mark.parametrize("format", ["int4", pytest.param("int8", marks=pytest.mark.slowest)])
@pytest.mark.parametrize("gpus", [8, pytest.param(1, marks=pytest.mark.slowest)])
def test_integer_latents(card, format, gpus):
    args = integer_pool(format, 1, 576), ints(32, 2048), ints(32)
    if gpus == 1:
        assert compile_cleanly(card, latent_attention, (32, 8, 576), *args).main_loop.total() <= 1500
    elif card == "h100":
        assert_registers_can_be_traded(compile_cleanly(card, latent_share_attention, (8, 32, 8, 576), *args))
    else:  # with mma, 16 heads take every register
        compile_cleanly(card, latent_share_attention, (8, 32, 8, 576), *args, most_spilled=128)


@on_every_card
@pytest.mark.slowest
@pytest.mark.parametrize(("format", "heads", "width"), [("int4", 1, 576), ("int8", 8, 128)])
def test_integer_writes_copy_no_pool(card, format, heads, width):
    x = jax.ShapeDtypeStruct((32, heads, width), jnp.float32)
    operands = integer_pool(format, heads, width), ints(32), ints(32), x
    compiled = compile_for(card, write_tokens, *operands, donate_argnums=0)
    assert compiled.temporary_bytes + compiled.new_output_bytes < MIB and not compiled.kernels[0].spill_bytes


def test_latent_decode_keeps_to_its_budget_for_a_page():
    args = pool(FP8, 1, 64, 576), ints(32, 2048), ints(32)
    report = compile_cleanly("h100", latent_attention, (32, 8, 576), *args)
    assert_blocks_share_a_multiprocessor("h100", report, 2)
    assert report.main_loop["HGMMA"] == (576 + 512) // 16 and report.main_loop.total() <= 1200


@on_every_card
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP8, marks=pytest.mark.slowest)], ids=["bf16", "fp8"])
def test_latent_prefill(card, dtype):
    args = pool(dtype, 1, 64, 576), ints(1, 2048), ints(1), ints(1)
    report = compile_cleanly(card, latent_prefill_attention, (1, 512, 16, 576), *args)
    if card == "h100":
        assert_registers_can_be_traded(report)


@pytest.mark.slowest
def test_latent_decode_with_many_heads():
    args = pool(FP8, 1, 64, 576), ints(32, 2048), ints(32)
    assert_registers_can_be_traded(compile_cleanly("h100", latent_attention, (32, 64, 576), *args))
    assert_registers_can_be_traded(compile_cleanly("h100", latent_share_attention, (8, 32, 8, 576), *args))


@on_every_card
@pytest.mark.parametrize(("dtype", "queries"), [(FP8, 32), (BF16, 2048)], ids=["decode-fp8", "prefill-bf16"])
def test_selected_keeps_to_its_budget_of_barriers(card, dtype, queries):
    args = pool(dtype, 1, 64, 576), ints(queries, 2048), ints(queries)
    report = compile_cleanly(card, selected_attention, (queries, 8, 576), *args)
    # Every copy of the 64 tokens is in the loop, so there is no inner one with barriers of its own.
    assert report.main_loop["LDGSTS"] * 16 * 128 == 64 * 576 * jnp.dtype(dtype).itemsize
    assert 0 < report.main_loop["BAR"] <= 16
