"""What each kernel takes on each card: `JAX_PLATFORMS=cpu python -m tests.kernels.resources` prints JSON."""

import functools
import json

import jax

import pallas_kernels as kernels
from mkd.bench import machine
from tests.kernels.attention_cases import BF16, FP8
from tests.kernels.compiling import compile_for
from tests.kernels.harness import OLDER_CARDS
from tests.kernels.matmul_cases import abstract_operands
from tests.kernels.test_attention_compiles import integer_pool, ints, pool
from tests.kernels.test_traffic import attention_ratio, experts_ratio

DENSE = 18432, 7168


def attention(kernel, q_shape, *operands):
    return functools.partial(kernel, scale=0.1), jax.ShapeDtypeStruct(q_shape, BF16), *operands


def grouped(dtype):
    return pool(dtype, 4, 64, 128), pool(dtype, 4, 128, 64)


LATENTS, TABLE = pool(FP8, 1, 64, 576), (ints(32, 2048), ints(32))
CASES = {
    "`matmul`, INT4, 8 rows": (kernels.matmul, *abstract_operands("int4-32", 8, DENSE)),
    "`matmul`, NVFP4, 8 rows": (kernels.matmul, *abstract_operands("nvfp4", 8, DENSE)),
    "`matmul`, FP8, 8 rows": (kernels.matmul, *abstract_operands("fp8-128", 8, DENSE)),
    "`matmul`, INT4, 4,096 rows": (kernels.matmul, *abstract_operands("int4-32", 4096, DENSE)),
    "`fp8_matmul`, 4,096 rows": (kernels.fp8_matmul, *abstract_operands("fp8-128", 4096, DENSE)),
    "`paged_attention`, FP8": attention(kernels.paged_attention, (32, 32, 128), *grouped(FP8), *TABLE),
    "`paged_attention`, BF16": attention(kernels.paged_attention, (32, 32, 128), *grouped(BF16), *TABLE),
    "`paged_attention`, INT4": attention(
        kernels.paged_attention, (32, 32, 128), *[integer_pool("int4", 4, 128)] * 2, *TABLE
    ),
    "`prefill_attention`, BF16": attention(
        kernels.prefill_attention, (1, 2048, 32, 128), *grouped(BF16), ints(1, 2048), ints(1), ints(1)
    ),
    "`latent_attention`, FP8": attention(kernels.latent_attention, (32, 8, 576), LATENTS, *TABLE),
    "`latent_attention`, INT4": attention(
        kernels.latent_attention, (32, 8, 576), integer_pool("int4", 1, 576), *TABLE
    ),
    "`selected_attention`, FP8": attention(kernels.selected_attention, (32, 8, 576), LATENTS, *TABLE),
}


def resources(card, kernel, *operands):
    # With integer pages, the merge has products too.
    reports = compile_for(card, kernel, *operands).kernels
    (report,) = (one for one in reports if one.products and one.name != "merge_splits")
    return {
        "registers": report.registers,
        "spill_bytes": report.spill_bytes,
        "shared_bytes": report.shared_bytes,
        "loop_instructions": report.main_loop.total(),
        "loop_barriers": report.main_loop["BAR"],
    }


if __name__ == "__main__":
    by_kernel = {
        name: {card: resources(card, *case) for card in ("h100", *OLDER_CARDS)}
        for name, case in CASES.items()
    }
    traffic = {
        name: {card: [ratio(card, rows) for rows in (1, 32)] for card in OLDER_CARDS}
        for name, ratio in (("INT4 experts", experts_ratio), ("FP8 attention", attention_ratio))
    }
    print(json.dumps({"kernels": by_kernel, "traffic": traffic, "machine": machine.describe()}))
