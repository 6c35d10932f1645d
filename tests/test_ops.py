"""Each operation on each backend against NumPy float64. Formats are decoded by ml_dtypes, not by mkd."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import scipy.special

from mkd import backends
from mkd.backends.attention import merge
from mkd.formats import Matrix, Pages, Rows, Selected, kv_format, quantize, weight_format
from mkd.formats.codes import decode_fp8, encode_fp8
from mkd.formats.weights import DividedNvfp4

E4M3 = ml_dtypes.float8_e4m3fn
HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)
INTERPRET = pytest.param("interpret", marks=pytest.mark.skipif(not HAS_PALLAS, reason="needs JAX 0.11.2"))
CPU_BACKENDS = ["xla", "native"]
# The Hopper kernels round operands to bfloat16, whose half unit is 2^-9.
TOLERANCE = {"xla": 1e-5, "native": 1e-5, "interpret": 2**-7}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(backend, operation, *arrays):
    watch = contextlib.nullcontext()
    if backend == "interpret":
        from tests.kernels.harness import no_races

        watch = no_races()
    with watch:
        return np.asarray(jax.jit(lambda *a: operation(backends.get(backend), *a))(*arrays))


def assert_close(actual, wanted, tolerance):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), equal_nan=False)


def values_of(matrix):
    codes = np.asarray(matrix.codes)
    if matrix.scales is None:
        return codes.astype(np.float64)
    if matrix.format == "nvfp4":
        nibbles = np.stack([codes % 16, codes // 16], -1).reshape(matrix.shape)
        scales = np.asarray(matrix.scales).view(E4M3).astype(np.float64).repeat(16, -1)
        gain, divisor = (np.asarray(matrix.arrays.get(name, 1), np.float64) for name in ("gain", "divisor"))
        return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales * gain / divisor
    if matrix.format == "mxfp4":
        nibbles = np.stack([codes % 16, codes // 16], -1).reshape(matrix.shape)
        scales = np.asarray(matrix.scales).view(ml_dtypes.float8_e8m0fnu).astype(np.float64).repeat(32, -1)
        return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales
    if matrix.format == "fp8":
        values = codes.view(E4M3).astype(np.float64)
    elif matrix.format == "int8":
        values = codes.astype(np.float64)
    else:
        zeros = np.asarray(matrix.arrays["zeros"]).repeat(matrix.block[1], -1) if matrix.extras else 8
        values = np.stack([codes % 16, codes // 16], -1).reshape(matrix.shape).astype(np.float64) - zeros
    scales = np.asarray(matrix.scales, np.float64).repeat(matrix.block[0], -2).repeat(matrix.block[1], -1)
    return values * scales[..., : values.shape[-2], : values.shape[-1]]


def rounded(x, format):
    x = x.astype(np.float32)
    if format in ("f32", "bf16"):
        return x.astype(weight_format(format).dtype).astype(np.float64)
    width, limit = (128, 448) if format == "fp8" else (32, 127)
    parts = []
    for part in np.split(x, range(width, x.shape[-1], width), -1):
        size = np.abs(part).max(-1, keepdims=True)
        if format == "int8_bounded":
            fours = [first + np.array([0, 1, 4, 5]) for first in range(part.shape[-1]) if first % 8 in (0, 2)]
            sums = [np.maximum(sign * part[..., four], 0).sum(-1) for four in fours for sign in (1, -1)]
            size, limit = np.max(sums, 0)[..., None], 126
        scale = np.maximum(size / np.float32(limit), 1e-30)
        steps = (part / scale).astype(E4M3) if format == "fp8" else np.round(part / scale)
        parts.append(steps.astype(np.float64) * scale)
    return np.concatenate(parts, -1)


@pytest.mark.optimised
def test_fp8_codes_match_ml_dtypes_and_saturate():
    codes = np.arange(256, dtype=np.uint8)
    exact = codes.view(E4M3).astype(np.float32)
    np.testing.assert_array_equal(decode_fp8(codes), exact)
    ties = (exact[:126] + exact[1:127]) / 2
    values = np.concatenate(
        [exact[:127], ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [465, 1e9, np.inf]]
    )
    values = np.concatenate([values, -values]).astype(np.float32)
    wanted = values.clip(-448, 448).astype(E4M3).view(np.uint8)
    np.testing.assert_array_equal(encode_fp8(values), wanted)
    pool = Pages({"codes": jnp.zeros((1, 1, 1, len(values)), jnp.uint8)}, kv_format("fp8"))
    written, saturated = backends.native.write(pool, np.int32([0]), np.int32([0]), values[None, None])
    np.testing.assert_array_equal(written.data.ravel(), wanted)
    assert saturated == 6
    assert np.isnan(decode_fp8(encode_fp8(np.float32("nan"))))


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("fp8", 8, 0.03), ("int8", 8, 0.007), ("int4", 4, 0.09), ("uint4", 4, 0.083), ("mxfp4", 4, 0.12)],
)
def test_quantised_matrices_are_packed_and_near_their_source(format, bits, error):
    source = normal(0, 130, 160)
    source[:128, :128] = 0
    matrix = quantize(source, format)
    assert matrix.codes.nbytes == source.size * bits // 8
    assert np.linalg.norm(values_of(matrix) - source) < error * np.linalg.norm(source)
    assert_close(matrix.dequantize(), values_of(matrix), 1e-7)


def matmul_case(backend, format, activations, shape, group=32):
    matrix, x = quantize(normal(0, *shape), format, group), normal(1, *shape[:-2], 11, shape[-1])
    x[..., 3, :] = 0
    product = run(
        backend, lambda b, x, m: b.matmul(x, b.arrange(m)), x, matrix.replace(activations=activations)
    )
    assert_close(product, rounded(x, activations) @ values_of(matrix).swapaxes(-1, -2), TOLERANCE[backend])


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, INTERPRET])
@pytest.mark.parametrize(
    ("format", "activations", "group"),
    [
        ("fp8", "fp8", 32),
        ("int4", "bf16", 32),
        ("int4", "bf16", 128),
        ("int8", "bf16", 32),
        ("uint4", "bf16", 64),
    ],
)
def test_matmul(backend, format, activations, group):
    matmul_case(backend, format, activations, (64, 256), group)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("format", "activations", "shape", "group"),
    [
        ("f32", "f32", (3, 37, 19), 32),
        ("bf16", "f32", (32, 50), 32),
        ("bf16", "bf16", (3, 40, 51), 32),
        ("fp8", "f32", (131, 576), 32),
        ("fp8", "bf16", (160, 576), 32),
        ("fp8", "int8", (160, 200), 32),
        ("int4", "int8", (37, 10944), 32),
        ("int4", "int8", (96, 1408), 128),
        ("uint4", "int8", (37, 1408), 32),
        ("uint4", "int8", (2, 64, 256), 128),
        ("int8", "int8", (37, 576), 32),
        ("int8", "int8_bounded", (37, 576), 32),
        ("int4", "int8_bounded", (37, 64), 32),
        ("int8", "int8_bounded", (3, 32, 200), 32),
        ("nvfp4", "int8", (37, 1408), 32),
        ("nvfp4", "int8", (32, 80), 32),
        ("nvfp4", "fp8", (32, 144), 32),
        ("mxfp4", "int8", (2, 37, 224), 32),
        ("mxfp4", "bf16", (2, 37, 224), 32),
        (DividedNvfp4(), "int8_bounded", (2, 37, 64), 32),
        (DividedNvfp4(), "bf16", (2, 37, 208), 32),
    ],
)
def test_matmul_at_awkward_shapes(backend, format, activations, shape, group):
    matmul_case(backend, format, activations, shape, group)


@pytest.mark.parametrize(("format", "zero"), [("int4", 8), ("uint4", 0), ("uint4", 15), ("int8", 0)])
def test_native_integer_sums_do_not_overflow_at_the_extremes(format, zero):
    """Without VNNI, the first and last four of each eight columns go to separate 16-bit sums."""
    halves = np.resize([True] * 4 + [False] * 4, 64)
    extremes = (-128, 127) if format == "int8" else (0, 15)
    codes = np.resize([np.where(halves, a, b) for a in extremes for b in extremes], (32, 64))
    x = np.float32([np.where(halves, a, b) for a in (-127, 127) for b in (-127, 127)])
    held = weight_format(format)
    contents = {
        "codes": codes if format == "int8" else codes[:, ::2] + 16 * codes[:, 1::2],
        "scales": 1,
        "zeros": zero,
    }
    arrays = {
        name: jnp.full(a.shape, contents[name], a.dtype) for name, a in held.abstract(codes.shape).items()
    }
    matrix = Matrix.of(held, arrays).replace(activations="int8")
    np.testing.assert_array_equal(backends.native.matmul(x, matrix), x @ (codes - zero).T)
    # The worst case is four halves that all round up, to 128 in all.
    x = np.sign(x[[0, -1]]) * np.float32(31.5)
    bounded = backends.native.matmul(x, matrix.replace(activations="int8_bounded"))
    np.testing.assert_array_equal(bounded, np.sign(x) * 32 @ (codes - zero).T)


@pytest.mark.parametrize("activations", ["f32", "int8"])
def test_native_nvfp4_reads_every_code_and_scale_and_keeps_nan(activations):
    """Row n has scale n in its second block. The first holds one code, which tries the 16-bit sums."""
    nibbles = np.zeros((256, 32), np.uint8)
    nibbles[:, :16], nibbles[:, 16:] = np.arange(256)[:, None] % 16, np.arange(16)
    scales = np.stack([np.full(256, 0x38), np.arange(256)], 1).astype(np.uint8)
    arrays = {"codes": nibbles[:, ::2] + 16 * nibbles[:, 1::2], "scales": scales, "gain": np.float32([[3]])}
    matrix = Matrix.of(weight_format("nvfp4"), arrays).replace(activations=activations)
    x = 127 * np.float32([*np.eye(32), np.arange(32) < 16, -1 * (np.arange(32) < 16)])
    wanted = np.einsum("mk,nk->mn", x, values_of(matrix))
    assert np.isnan(wanted).sum() == 2 * len(x)
    np.testing.assert_array_equal(jax.jit(backends.native.matmul)(x, matrix), wanted)


@pytest.mark.parametrize(
    ("backend", "activations"),
    [
        ("xla", "f32"),
        ("native", "f32"),
        ("native", "int8"),
        pytest.param("interpret", "bf16", marks=[*INTERPRET.marks, pytest.mark.slow]),
    ],
)
def test_mxfp4_is_exact_for_every_code_and_keeps_nan(backend, activations):
    """The scales are all those whose products stay normal. A row of one code tries the 16-bit sums."""
    scales = np.uint8([*range(17, 240), 255])[:, None].repeat(2, 1)
    nibbles = np.zeros((len(scales), 64), np.uint8)
    nibbles[:, :32], nibbles[:, 32:] = np.arange(len(scales))[:, None] % 16, np.arange(32) % 16
    arrays = {"codes": nibbles[:, ::2] + 16 * nibbles[:, 1::2], "scales": scales}
    matrix = Matrix.of(weight_format("mxfp4"), arrays).replace(activations=activations)
    x = 127 * np.float32([*np.eye(64)[32:], np.arange(64) < 32, np.arange(64) < 32]) * np.c_[[*[1] * 33, -1]]
    wanted = np.einsum("mk,nk->mn", x, values_of(matrix))
    assert np.isnan(wanted).sum() == len(x)
    product = run(backend, lambda b, x, m: b.matmul(x, b.arrange(m)), np.float32(x), matrix)
    np.testing.assert_array_equal(product, wanted)


@pytest.mark.parametrize("format", [weight_format("nvfp4"), DividedNvfp4()])
def test_native_nvfp4_keeps_its_bytes(format):
    matrix = quantize(normal(0, 2, 64, 48), format)
    arranged = jax.jit(backends.native.arrange)(matrix)
    assert arranged.layout != "plain"
    assert sum(array.nbytes for array in jax.tree.leaves(arranged)) == format.nominal_bytes(matrix.shape)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(Matrix.plain)(arranged), matrix)


@pytest.mark.parametrize(
    ("backend", "format", "activations", "width"),
    [
        *[
            (b, *case)
            for b in CPU_BACKENDS
            for case in (
                ("f32", "f32", 24),
                ("fp8", "f32", 160),
                ("int4", "int8", 64),
                ("uint4 int8 uint4", "int8_bounded", 64),
                ("int8 fp8 int4", "int8", 64),
                ("nvfp4 int4 nvfp4", "int8", 64),
            )
        ],
        pytest.param("interpret", "int4 int8 uint4", "bf16", 64, marks=INTERPRET.marks),
    ],
)
def test_experts_drop_nothing_and_skip_absent_choices(backend, format, activations, width):
    tokens, hidden = 5 if backend == "interpret" else 70, 64
    shapes = (4, width, hidden), (4, width, hidden), (4, hidden, width)
    formats = format.split() * 3  # of gate, up and down
    stacks = [
        quantize(normal(i, *s) / 8, formats[i]).replace(activations=activations) for i, s in enumerate(shapes)
    ]
    x, gate_weights = normal(3, tokens, hidden), normal(4, tokens, 2)
    # Every token picks expert 3, which is more than one tile of rows, and none picks expert 1.
    chosen = np.stack([np.full(tokens, 3), np.resize([0, 2, -1], tokens)], 1).astype(np.int32)
    mixed = run(
        backend, lambda b, x, stacks: b.experts(x, *map(b.arrange, stacks), chosen, gate_weights), x, stacks
    )

    gate, up, down = map(values_of, stacks)
    wanted = np.zeros((tokens, hidden))
    for (token, choice), expert in np.ndenumerate(chosen):
        if expert >= 0:
            g, u = (matrix[expert] @ rounded(x[token], activations) for matrix in (gate, up))
            wanted[token] += (
                gate_weights[token, choice] * down[expert] @ rounded(g / (1 + np.exp(-g)) * u, activations)
            )
    assert_close(mixed, wanted, TOLERANCE[backend])


def hadamard(width):
    block = np.gcd(width, 128)
    return np.kron(np.eye(width // block), scipy.linalg.hadamard(block) / np.sqrt(block))


def rotated_values(arrays, format):
    codes, scales = (
        np.asarray(arrays["codes"]),
        np.asarray(arrays["scales"]).view(ml_dtypes.bfloat16).astype(float),
    )
    if format == "int8":
        return (codes * scales.repeat(128, -1)[..., : codes.shape[-1]]) @ hadamard(codes.shape[-1])
    steps = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], -1)
    scale, offset = (scales[..., at::2].repeat(128, -1)[..., : steps.shape[-1]] for at in (0, 1))
    return (steps * scale + offset) @ hadamard(steps.shape[-1])


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("width", [10, 64, 576])
@pytest.mark.optimised
@pytest.mark.slow
def test_an_integer_cache_is_near_its_source_and_the_same_from_either_backend(format, width):
    values = normal(0, 1, 9, 2, width) * np.logspace(-12, 12, 9, dtype=np.float32)[:, None, None]
    values[..., 512:] *= 1000  # as a latent's rotary part may be
    values[0, 4, 1], values[0, 5, 1, 3] = 0, np.nan
    written = []
    for backend in CPU_BACKENDS:
        pool, _ = paged(backend, "keys", format, values, np.int32([[0]]), np.int32([9]), 9)
        written.append(rotated_values(pool.gather(0), format).swapaxes(0, 1))
        np.testing.assert_allclose(
            pool.read(0)[0, 4], written[-1][4, 0], atol=1e-5 * np.abs(values[0, 4]).max()
        )
    assert all(np.isnan(one[5, 1, 3]) for one in written)
    for array in (*written, values[0]):
        array[5, 1] = 0
    np.testing.assert_array_equal(*written)
    # Within half a step of its own span, and of what bfloat16 drops from a scale and an offset.
    for first in range(0, width, 128):
        found, exact = ((a @ hadamard(width))[..., first : first + 128] for a in (written[0], values[0]))
        peak = np.abs(exact).max(-1)
        step = peak / 127 if format == "int8" else np.ptp(exact, axis=-1) / 15
        assert (np.abs(found - exact).max(-1) <= step / 2 + peak * 2**-8).all()


def paged(backend, name, format, values, table, lengths, page_size):
    """`values` [rows, tokens, heads, width] written to a pool of NaN, and what is then stored."""
    module, scale = backends.get(backend), {"fp8": 0.25 if name == "keys" else 3.0}.get(format, 1.0)
    dtype, transposed = module.page_layout(name, kv_format(format))
    dtypes = {name: stored.dtype for name, stored in kv_format(format).arrays.items()} | {"codes": dtype}
    pool = Pages(
        {name: jnp.zeros((), one) for name, one in dtypes.items()}, kv_format(format), scale, transposed
    )
    row, position = np.nonzero(np.arange(values.shape[1]) < lengths[:, None])
    page_ids = np.append(table[row, position // page_size], table.size).astype(
        np.int32
    )  # the last is dropped
    slots, written = np.append(position % page_size, 0).astype(np.int32), values[[*row, 0], [*position, 0]]

    def fill():
        shape = (table.size, values.shape[2], page_size, values.shape[3])
        empty = pool.replace(arrays=pool.orient(pool.encode(jnp.full(shape, jnp.nan))))
        return module.write(empty, page_ids, slots, written)[0]

    if format in ("int8", "int4"):
        return jax.jit(fill)(), rotated_values(jax.jit(kv_format(format).encode)(values), format)
    stored = (values / np.float32(scale)).astype(E4M3 if format == "fp8" else dtype).astype(
        np.float64
    ) * scale
    return jax.jit(fill)(), stored


def attention_case(backend, format, queries, page_size, width, value_width=None, value_format=None):
    kv_heads, heads = (1, 3) if value_width else (2, 4)
    lengths = np.int32(
        [page_size + 1, 0]
        if backend == "interpret"
        else [page_size - 1, page_size, page_size + 1, 0, 5 * page_size]
    )
    counts, rows = np.minimum(lengths, queries), len(lengths)
    table = np.random.default_rng(0).permutation(rows * 5).reshape(rows, 5).astype(np.int32)
    q, shape = normal(1, rows, queries, heads, width), (rows, 5 * page_size, kv_heads, width)
    keys, k = paged(
        backend, "latents" if value_width else "keys", format, normal(2, *shape), table, lengths, page_size
    )
    values, v = (
        (None, k[..., :value_width])
        if value_width
        else paged(
            backend, "values", value_format or format, normal(3, *shape) + 1, table, lengths, page_size
        )
    )
    where = Rows(table, lengths - counts, counts)
    mixed = run(
        backend,
        lambda b, q, keys, values, where: b.attend(q, keys, value_width or values, where, 0.1),
        q,
        keys,
        values,
        where,
    )

    wanted = np.zeros(mixed.shape)
    for row, query, head in np.ndindex(rows, queries, heads):
        if query < counts[row]:
            seen = (row, slice(lengths[row] - counts[row] + query + 1), head * kv_heads // heads)
            weights = np.exp(k[seen] @ q[row, query, head] * 0.1)
            wanted[row, query, head] = weights @ v[seen] / weights.sum()
    assert_close(mixed, wanted, TOLERANCE[backend])


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, INTERPRET])
@pytest.mark.parametrize(("format", "queries"), [("fp8", 1), ("bf16", 16)])
def test_attention_ignores_nan_in_unused_slots(backend, format, queries):
    attention_case(backend, format, queries, 64, 64)


@pytest.mark.parametrize("backend", ["native", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",
    [
        ("f32", 40, 12, 10),
        ("fp8", 1, 64, 72, 64),
        ("bf16", 7, 8, 24, 16),
        ("int8", 1, 64, 64),
        ("int4", 40, 16, 256),
        ("int8", 7, 8, 32, 24),
        ("int4", 1, 16, 192, 128),
    ],
)
def test_attention_at_awkward_shapes_and_over_latents(backend, case):
    attention_case(backend, *case)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("keys", "values"),
    [*itertools.permutations(["f32", "bf16", "fp8"], 2), ("int8", "int4"), ("bf16", "int8"), ("int4", "fp8")],
)
def test_attention_reads_values_in_their_own_format(backend, keys, values):
    attention_case(backend, keys, 3, 8, 24, value_format=values)


def expired(pages, table, firsts):
    """With NaN in each row's slots before its first, wherever the format can hold one."""
    arrays = {name: np.array(array, order="C") for name, array in pages.orient(pages.arrays).items()}
    for array, (row, first) in itertools.product(arrays.values(), enumerate(firsts)):
        entries, slots = np.divmod(np.arange(first), pages.page_size)
        array.view(np.uint8)[table[row, entries], :, slots] = 0xFF
    return pages.replace(arrays=jax.tree.map(jnp.asarray, pages.orient(arrays)))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("format", "queries"),
    [("f32", 1), ("fp8", 1), ("bf16", 40), pytest.param("int4", 7, marks=pytest.mark.slow)],
)
def test_a_query_sees_its_window_and_no_nan_before_it(backend, format, queries):
    # One token, part of a page, from a page's edge, several blocks, more than the row, and an empty row.
    lengths, windows = np.int32([(50, 1), (61, 5), (80, 32), (600, 300), (45, 1000), (0, 0)]).T
    counts, page_size, shape = np.minimum(lengths, queries), 16, (6, 640, 2, 32)
    table = np.random.default_rng(0).permutation(6 * 40).reshape(6, 40).astype(np.int32)
    keys, k = paged(backend, "keys", format, normal(0, *shape), table, lengths, page_size)
    values, v = paged(backend, "values", format, normal(1, *shape), table, lengths, page_size)
    q, starts = normal(2, 6, queries, 6, 32), lengths - counts
    cached = [expired(pages, table, starts + 1 - windows) for pages in (keys, values)]
    attend = jax.jit(lambda q, rows: backends.get(backend).attend(q, *cached, rows, 0.1))
    rows = Rows(table, starts, counts, windows=windows, logsumexp=True)
    mixed, logsumexps = map(np.asarray, attend(q, rows))

    wanted = np.zeros(mixed.shape)
    for row, query, head in np.ndindex(q.shape[:3]):
        if query < counts[row]:
            end = starts[row] + query + 1
            seen = row, slice(max(end - windows[row], 0), end), head // 3
            scores = k[seen] @ q[row, query, head] * 0.1
            wanted[row, query, head] = scipy.special.softmax(scores) @ v[seen]
            assert abs(logsumexps[row, query, head] - scipy.special.logsumexp(scores)) < 1e-5
    assert_close(mixed, wanted, TOLERANCE[backend])
    assert (logsumexps[-1] < -1e29).all()
    if backend == "native":
        for query in range(queries):
            alone, _ = attend(
                q[:, query, None], rows.replace(starts=starts + query, counts=counts.clip(0, 1))
            )
            np.testing.assert_array_equal(alone[:, 0], mixed[:, query])


@pytest.mark.parametrize("backend", ["native", INTERPRET])
@pytest.mark.parametrize("format", ["bf16", "fp8", "int8", "int4", "uint4"])
def test_a_matrix_dequantises_in_any_backends_layout(backend, format):
    matrix = quantize(normal(0, 2, 64, 256), format)
    assert_close(backends.get(backend).arrange(matrix).dequantize(), values_of(matrix), 1e-7)


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, INTERPRET])
def test_attention_over_selected_tokens(backend):
    table, counts = np.int32([[1, 0]]), np.int32([6, 0, 2])
    pool, stored = paged(backend, "latents", "fp8", normal(0, 1, 128, 1, 128), table, np.int32([100]), 64)
    q, tokens = normal(1, 3, 2, 128), np.random.default_rng(2).permutation(100)[:18].reshape(3, 6)
    slots = ((tokens + 64) % 128).astype(np.int32)
    rows = Rows(
        table, np.int32([97]), np.int32([3]), selected=Selected(jnp.asarray(slots), jnp.asarray(counts))
    )
    mixed = run(
        backend,
        lambda b, q, pool: b.attend(q[None], pool, 64, rows, 0.1)[0],
        q,
        pool,
    )
    wanted = np.zeros(mixed.shape)
    for row in (0, 2):
        chosen = stored[0, tokens[row, : counts[row]], 0]
        weights = np.exp(q[row] @ chosen.T * 0.1)
        wanted[row] = weights @ chosen[:, :64] / weights.sum(-1, keepdims=True)
    assert_close(mixed, wanted, TOLERANCE[backend])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_attention_over_parts_merges_into_attention_over_the_whole(backend):
    pool, stored = paged(
        backend, "latents", "f32", normal(0, 1, 16, 1, 24), np.int32([[0, 1]]), np.int32([13]), 8
    )
    q = normal(1, 1, 1, 2, 24)
    # The first page, what is used of the second, and nothing.
    parts = Rows(np.int32([[0], [1], [0]]), np.int32([7, 4, 0]), np.int32([1, 1, 0]), logsumexp=True)
    outputs, logsumexps = backends.get(backend).attend(q.repeat(3, 0), pool, 16, parts, 0.1)
    latents = stored[0, :13, 0]
    scores = q[0, 0] @ latents.T * 0.1
    assert_close(logsumexps[1, 0], scipy.special.logsumexp(scores[:, 8:], -1), 1e-5)
    assert_close(merge(outputs, logsumexps)[0], scipy.special.softmax(scores, -1) @ latents[:, :16], 1e-5)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_norms_sums_and_rotation(backend):
    x, gain, angles = normal(0, 5, 3, 38), normal(1, 38), normal(2, 5, 1, 4)
    exact = x.astype(np.float64)
    assert_close(run(backend, lambda b, x: b.row_sum(x), x), exact.sum(-1, keepdims=True), 1e-6)
    assert_close(run(backend, lambda b, x: b.exp(x), x), np.exp(exact), 1e-6)
    normed = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.5) * gain
    assert_close(run(backend, lambda b, x: b.rms_norm(x, gain, 0.5), x), normed, 1e-6)
    turned = (exact[..., 0:8:2] + 1j * exact[..., 1:8:2]) * np.exp(1j * angles)
    rotated = run(backend, lambda b, x: b.rotate(x, np.cos(angles), np.sin(angles), True), x)
    assert_close(rotated, np.concatenate([turned.real, turned.imag, exact[..., 8:]], -1), 1e-6)


@pytest.mark.parametrize(
    ("format", "activations"),
    [
        ("f32", "f32"),
        ("fp8", "f32"),
        ("fp8", "bf16"),
        ("int4", "int8"),
        ("uint4", "int8"),
        ("nvfp4", "int8"),
        ("nvfp4", "f32"),
        ("mxfp4", "int8"),
        ("int8", "int8_bounded"),
    ],
)
@pytest.mark.optimised
def test_a_native_row_is_bitwise_the_same_in_any_batch_and_carries_nan(format, activations):
    matrix = backends.native.arrange(quantize(normal(0, 256, 512), format)).replace(activations=activations)
    x = normal(1, 77, 512)
    x[5, 40] = np.nan
    whole = np.asarray(backends.native.matmul(x, matrix))
    assert np.isnan(whole[5]).all() and np.isfinite(np.delete(whole, 5, 0)).all()
    for rows in (1, 3):
        np.testing.assert_array_equal(backends.native.matmul(x[-rows:], matrix), whole[-rows:])
