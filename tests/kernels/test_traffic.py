"""The bytes that a layer of Qwen3-30B moves on older cards, over those of the weights or KV that it needs.

The emulator shows that the kernels ask for each of those once. Whatever else moves is an array that one launch
leaves for another, and the compiled program lists them all.
"""

from tests.kernels.harness import OLDER_CARDS  # isort: skip

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import paged_attention
from pallas_kernels.experts_decode import decode_experts
from tests.kernels import test_decode_experts
from tests.kernels.attention_cases import FP8
from tests.kernels.compiling import compile_for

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
    array, height = jax.ShapeDtypeStruct, max(rows, 2)
    operands = (
        array((height, HEADS, HEAD_DIM), jnp.float32),
        array((9999, KV_HEADS, 64, HEAD_DIM), FP8),
        array((9999, KV_HEADS, HEAD_DIM, 64), FP8),
        array((height, CONTEXT // 64), jnp.int32),
        array((height,), jnp.int32),
    )
    compiled = compile_for(card, functools.partial(paged_attention, scale=0.1), *operands)
    return 1 + bytes_between_launches(compiled.hlo) / (rows * CONTEXT * 2 * KV_HEADS * HEAD_DIM)


if __name__ == "__main__":
    for card in OLDER_CARDS:
        for rows in 1, 32:
            print(card, rows, experts_ratio(card, rows), attention_ratio(card, rows))
