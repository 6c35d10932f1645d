"""The bytes that a layer of Qwen3-30B moves on older cards, over those of the weights or KV that it needs.

The emulator shows that the kernels ask for each of those once. Whatever else moves is an array that one
launch leaves for another, and the compiled program lists them all.
"""

from tests.kernels.harness import OLDER_CARDS, run_emulated_on  # isort: skip

import collections
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import paged_attention
from pallas_kernels.experts_decode import decode_experts
from tests.emulator.memory import GlobalMemory, buffer_address
from tests.kernels import test_decode_experts
from tests.kernels.attention_cases import FP8, indices, random_cache, random_queries
from tests.kernels.compiling import compile_for
from tests.kernels.matmul_cases import random_weights

EXPERTS, TOP_K, WIDTH, HIDDEN = 128, 8, 768, 2048
HEADS, KV_HEADS, HEAD_DIM, CONTEXT = 32, 4, 128, 4096

on_older_cards = pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.other_card(card)) for card in OLDER_CARDS]
)


def bytes_between_launches(hlo):
    """Each array that the main computation makes is counted as written whole, and read whole."""
    total = 0
    for results, opcode in re.findall(r" = (.*?) ([a-z][\w-]*)\(", hlo[hlo.index("\nENTRY") :]):
        if opcode not in ("parameter", "bitcast", "get-tuple-element", "tuple", "constant"):
            for bits, shape in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", results):
                total += 2 * int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
    return total


def experts_ratio(card, rows):
    """With uniform routing. The engine pads one row to two."""
    operands = test_decode_experts.operands("int4-32", max(rows, 2), EXPERTS, WIDTH, HIDDEN)
    in_use = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** rows)
    least = in_use * 3 * WIDTH * HIDDEN * (1 / 2 + 2 / 32)
    return 1 + bytes_between_launches(compile_for(card, decode_experts, *operands).hlo) / least


def attention_ratio(card, rows):
    """With no row of padding, whose splits would be counted though they never run."""
    array = jax.ShapeDtypeStruct
    operands = (
        array((rows, HEADS, HEAD_DIM), jnp.float32),
        array((9999, KV_HEADS, 64, HEAD_DIM), FP8),
        array((9999, KV_HEADS, HEAD_DIM, 64), FP8),
        array((rows, CONTEXT // 64), jnp.int32),
        array((rows,), jnp.int32),
    )
    compiled = compile_for(card, functools.partial(paged_attention, scale=0.1), *operands)
    return 1 + bytes_between_launches(compiled.hlo) / (rows * CONTEXT * 2 * KV_HEADS * HEAD_DIM)


@pytest.mark.hopper
@on_older_cards
@pytest.mark.parametrize("rows", [1, 32])
def test_experts_and_attention_keep_to_their_budget(card, rows):
    ratios = experts_ratio(card, rows), attention_ratio(card, rows)
    assert all(1 < ratio <= 1.2 for ratio in ratios), ratios


def bytes_asked_for(card, kernel, *operands, **options):
    """By the size of the array that they were read from."""
    asked, load = collections.Counter(), GlobalMemory.load

    def counted(memory, block, addresses, size):
        asked[len(memory.buffers[addresses[0] // buffer_address(0) - 1])] += size * len(addresses)
        return load(memory, block, addresses, size)

    with mock.patch.object(GlobalMemory, "load", counted):
        run_emulated_on[card](kernel, *operands, **options)
    return asked


@pytest.mark.emulated
@pytest.mark.parametrize("card", ["l4", pytest.param("a100", marks=pytest.mark.slowest)])
def test_each_weight_and_page_in_use_is_asked_for_once(card):
    rng = np.random.default_rng(0)
    gate_up, down = (random_weights(rng, "int4-32", shape)[:2] for shape in ((5, 128, 768), (5, 768, 64)))
    x, chosen = rng.normal(size=(3, 768)).astype(np.float32), np.int32([[0, 3], [3, 0], [-1, 3]])
    asked = bytes_asked_for(card, decode_experts, x, [gate_up], down, chosen, np.ones((3, 2), np.float32))
    assert [asked[array.nbytes] for array in (*gate_up, *down)] == [
        2 * one[0].nbytes for one in (*gate_up, *down)
    ]

    cache, q = random_cache((300, 0, 64), FP8, kv_heads=2, width=64), random_queries(3, 4, 64)
    asked = bytes_asked_for(card, paged_attention, q, *cache.grouped, indices(300, 0, 64), scale=0.1)
    assert asked[cache.keys.nbytes] == 6 * 2 * cache.keys[0].nbytes
