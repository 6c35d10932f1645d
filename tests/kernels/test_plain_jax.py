"""Plain JAX as accelerators get it: compiled at Qwen3-30B's shapes, and run on a CPU at small ones."""

import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from mkd.backends import xla, xla_products
from mkd.formats import Matrix, Pages, Rows, kv_format, quantize, weight_format
from tests.test_ops import assert_close, expired, normal, paged, rounded, values_of

T4, L4, TPU = "Tesla T4", "NVIDIA L4", "TPU v5 lite"
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
HEADS, KV_HEADS, HEAD, PAGE = 32, 4, 128, 64


def slowest(*values):
    return pytest.param(*values, marks=pytest.mark.slowest)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def matrix_of(format, activations, *shape):
    held = weight_format(format)
    return Matrix.of(held, held.abstract(shape)).replace(activations=activations)


def expert_operands(format, activations, rows):
    gate = matrix_of(format, activations, EXPERTS, WIDTH, HIDDEN)
    down = matrix_of(format, activations, EXPERTS, HIDDEN, WIDTH)
    return floats(rows, HIDDEN), gate, gate, down, integers(rows, TOP_K), floats(rows, TOP_K)


def attention_operands(rows, queries):
    pages = Pages(kv_format("fp8").abstract((2048, KV_HEADS, PAGE, HEAD)), kv_format("fp8"), scale=0.3)
    where = Rows(integers(rows, 640), integers(rows), integers(rows))
    return floats(rows, queries, HEADS, HEAD), pages, pages, where


def attend(q, keys, values, rows):
    return xla.attend(q, keys, values, rows, 0.1)


def compiled(card, function, *operands):
    import tests.kernels.harness  # noqa: F401  (skips the test on a JAX that is too old)
    from tests.kernels.compiling import compile_for

    return compile_for(card, function, *operands)


def stored_by_launches(hlo):
    """For each launch, the dtypes and shapes that it writes to memory. A loop's body is listed once."""
    inside_launches = set(re.findall(r"(?:calls|to_apply)=(%[\w.-]+)", hlo))
    launches = []
    for name, body in re.findall(r"(?ms)^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", hlo):
        if name not in inside_launches:
            for results in re.findall(r"(?m)^\s+(?:ROOT )?%\S+ = (.*?) (?:fusion|custom-call|copy)\(", body):
                arrays = re.findall(r"(\w+)\[([\d,]+)\]", results)
                launches.append([(dtype, tuple(map(int, shape.split(",")))) for dtype, shape in arrays])
    assert launches
    return launches


def sizes_stored(hlo, dtype):
    return {math.prod(shape) for arrays in stored_by_launches(hlo) for one, shape in arrays if one == dtype}


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("card", "format", "activations", "rows"),
    [
        slowest("t4", "int4", "bf16", 1),
        ("t4", "int4", "f32", 32),
        ("t4", "nvfp4", "bf16", 32),
        *(slowest(card, f, "bf16", 32) for card in ("t4", "h100") for f in ("bf16", "fp8", "int8", "uint4")),
    ],
)
def test_experts_for_few_tokens_take_a_few_launches_and_copy_no_weights(card, format, activations, rows):
    program = compiled(card, xla.experts, *expert_operands(format, activations, rows))
    assert " while(" not in program.hlo and len(stored_by_launches(program.hlo)) <= 10
    # Less than the codes that are read, so only scales can have been copied.
    assert program.temporary_bytes < rows * TOP_K * 3 * WIDTH * HIDDEN / 3


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("card", "narrow", "format"),
    [
        ("t4", "f16", "int4"),
        ("h100", "bf16", "fp8"),
        *(slowest("t4", "f16", format) for format in ("bf16", "fp8", "int8", "uint4", "nvfp4", "mxfp4")),
    ],
)
def test_experts_for_many_tokens_store_their_weights_in_16_bits(card, narrow, format):
    hlo = compiled(card, xla.experts, *expert_operands(format, "bf16", 72)).hlo
    assert max(sizes_stored(hlo, "f32")) < WIDTH * HIDDEN <= max(sizes_stored(hlo, narrow))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("format", "activations", "rows"),
    [("fp8", "f32", 4), ("bf16", "bf16", 32), slowest("nvfp4", "f32", 4), slowest("fp8", "bf16", 32)],
)
def test_a_t4_stores_no_float32_copy_of_a_matrix(format, activations, rows):
    matrix = matrix_of(format, activations, HEADS * HEAD, HIDDEN)
    hlo = compiled("t4", xla.matmul, floats(rows, HIDDEN), matrix).hlo
    assert max(sizes_stored(hlo, "f32")) <= math.prod(matrix.shape) / 16


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("card", "narrow", "rows", "block"),
    [slowest("t4", "f16", 1, 8192), ("t4", "f16", 32, 2048), slowest("h100", "bf16", 32, 2048)],
)
def test_decode_attends_in_large_blocks_of_16_bit_keys(card, narrow, rows, block):
    program = compiled(card, attend, *attention_operands(rows, 1))
    keys_in_a_block = rows * block * KV_HEADS * HEAD
    assert max(sizes_stored(program.hlo, narrow)) == keys_in_a_block
    assert max(sizes_stored(program.hlo, "f32")) < keys_in_a_block / 4
    assert len(stored_by_launches(program.hlo)) <= 50  # both loops' bodies, and what is around them
    assert program.temporary_bytes <= 2**28


@pytest.mark.hopper
@pytest.mark.slowest
def test_a_prefill_chunks_blocks_are_bounded_by_its_scores():
    program = compiled("t4", attend, *attention_operands(1, 128))
    assert max(sizes_stored(program.hlo, "f32")) == 128 * HEADS * 2048
    assert program.temporary_bytes <= 2**28


@pytest.fixture
def kind(request, monkeypatch):
    """Operations are written for a device of this kind, wherever they then run."""
    device = SimpleNamespace(device_kind=request.param)
    monkeypatch.setattr(xla_products, "get_default_device", lambda: device)
    return request.param


def afresh(function):
    """`jit` does not see the fixture's change."""
    return jax.jit(lambda *operands: function(*operands))


@pytest.mark.parametrize(
    ("kind", "activations", "dtype"),
    [(TPU, "bf16", "bf16"), (TPU, "f32", "f32"), ("cpu", "bf16", "f32")],
    indirect=["kind"],
)
def test_products_are_lowered_with_narrow_operands_only_where_that_is_allowed(kind, activations, dtype):
    traced = afresh(xla.experts).trace(*expert_operands("int4", activations, 32))
    text = traced.lower(lowering_platforms=("tpu" if kind == TPU else "cpu",)).as_text()
    operands = re.findall(r"dot_general.*: \(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\)", text)
    assert operands == [(dtype, dtype)] * 3
    assert ("HIGHEST" in text) == (activations == "f32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "activations", "rows", "tolerance"),
    # Half a unit in the last place of each weight, where those are rounded.
    [(T4, "f32", 3, 1e-5), (T4, "f32", 9, 1e-5), (T4, "bf16", 9, 2**-11), (L4, "bf16", 9, 2**-8)],
    indirect=["kind"],
)
def test_a_product_and_its_gradient_keep_their_precision_at_any_size(kind, activations, rows, tolerance):
    x_sizes, weight_sizes = np.logspace(-12, 12, rows)[:, None], np.logspace(-12, 12, 24)[:, None]
    x = np.float32(normal(0, rows, 64) * x_sizes)
    matrix = quantize(np.float32(normal(1, 24, 64) * weight_sizes), "int4").replace(activations=activations)
    wanted = rounded(x, activations) @ values_of(matrix).T
    sizes = x_sizes * weight_sizes.T
    assert_close(afresh(xla.matmul)(x, matrix) / sizes, wanted / sizes, tolerance)
    gradient = afresh(jax.grad(lambda x: (xla.matmul(x, matrix) * 1e-15).sum()))(x)
    assert_close(gradient[0], values_of(matrix).sum(0) * 1e-15, 1e-5)
    x[1, 5] = np.nan
    assert np.isnan(afresh(xla.matmul)(x, matrix)).all(1).tolist() == [row == 1 for row in range(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [T4], indirect=True)
def test_experts_by_pairs_match_float64_and_skip_absent_choices(kind):
    shapes = {"nvfp4": (4, 32, 64), "int4": (4, 32, 64), "fp8": (4, 64, 32)}
    stacks = [quantize(normal(i, *shape) / 8, format) for i, (format, shape) in enumerate(shapes.items())]
    gate, up, down = map(values_of, stacks)
    stacks[2] = stacks[2].replace(scales=stacks[2].scales.at[0].set(np.nan))  # which nobody chooses
    x, gate_weights, chosen = normal(3, 3, 64), normal(4, 3, 2), np.int32([[3, 1], [-1, 3], [-1, -1]])
    wanted = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(chosen):
        if expert >= 0:
            g, u = gate[expert] @ x[token], up[expert] @ x[token]
            wanted[token] += gate_weights[token, choice] * down[expert] @ (g * scipy.special.expit(g) * u)
    assert_close(afresh(xla.experts)(x, *stacks, chosen, gate_weights), wanted, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "format", "is_latent"),
    [(T4, "fp8", False), (TPU, "bf16", True), slowest(T4, "bf16", False), slowest(L4, "fp8", True)],
    indirect=["kind"],
)
def test_attention_in_large_and_small_blocks_is_as_exact_as_float32(kind, format, is_latent):
    """A large block is 2,048 tokens here, and a small one 256."""
    tokens, kv_heads = 3072, 1 if is_latent else 2
    table, shape = np.random.default_rng(0).permutation(96).reshape(2, 48).astype(np.int32), (kv_heads, 32)
    held, q = np.int32([tokens, 70]), normal(2, 2, 1, 4, 32) * 3
    keys, k = paged("xla", "keys", format, normal(0, 2, tokens, *shape), table, held, PAGE)
    values, v = paged("xla", "values", format, normal(1, 2, tokens, *shape), table, held, PAGE)
    attend = afresh(lambda keys, rows: xla.attend(q, keys, 24 if is_latent else values, rows, 0.3))
    v = k[..., :24] if is_latent else v
    # Small blocks alone, part of a large one, both kinds, and a window whose earlier keys are NaN.
    for length, window in ((700, tokens), (1500, tokens), (tokens, tokens), (2900, 2500)):
        lengths, windows = np.int32([length, 70]), np.int32([window, tokens])
        rows = Rows(table, lengths - 1, np.int32([1, 1]), windows=windows)
        mixed = attend(expired(keys, table, lengths - windows), rows)
        wanted = np.zeros(mixed.shape)
        for row, head in np.ndindex(2, 4):
            seen = row, slice(max(lengths[row] - windows[row], 0), lengths[row]), head * kv_heads // 4
            wanted[row, 0, head] = scipy.special.softmax(k[seen] @ q[row, 0, head] * 0.3) @ v[seen]
        assert_close(mixed, wanted, 1e-5)
