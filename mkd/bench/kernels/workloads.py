"""A case as arrays and functions: the kernel, plain JAX, and the least work that the operation needs."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_kernels as kernels
from mkd import config
from mkd.backends import pallas, xla
from mkd.backends.cases import abstract_pages
from mkd.backends.deferred import StackedVector, Sum
from mkd.backends.pallas.attention import pool_of
from mkd.backends.pallas.matrices import arrange, scales_of
from mkd.base.arithmetic import ceil_div
from mkd.bench.kernels.cases import Attention, Delta, Experts, FewRows, Indexer, Kernel, Matmul, Norm, Routing
from mkd.formats import Matrix, Pages, Rows, Selected, kv_format, quantize
from mkd.formats.activations import round_activations
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.experts_decode import decode_experts
from pallas_kernels.indexer import select_tokens
from pallas_kernels.matmul_few_rows import few_rows_matmul
from pallas_kernels.matmul_fp8_tiling import choose_fp8_tiling
from pallas_kernels.matmul_weight_only import choose_tiling
from pallas_kernels.weight_tiles import add_splits

_GPUS = 8  # among which a cache is split


@dataclass(frozen=True)
class Workload:
    """A kernel and its operands, beside plain JAX on the same values."""

    kernel: Callable[..., Any]
    operands: tuple[Any, ...]
    sweep: list[dict[str, Any]]  # keywords for `kernel`, besides its defaults
    plain: Callable[..., Any]
    plain_operands: tuple[Any, ...]
    expected: Array  # in float32 arithmetic, from the same stored values
    bytes_read: int
    flops: int
    cores: str = "bf16"
    is_in_place: bool = False  # both functions also return their first operand, which they overwrite

    def result(self, **options: Any) -> Array:
        """The kernel's, to compare with `expected`."""
        result = self.kernel(*self.operands, **options)
        return result[0] if self.is_in_place else result


def of(case: Kernel, interpret: bool) -> Workload:
    makers: dict[type, Any] = {Matmul: _matmul, Attention: _attention, Experts: _experts, Indexer: _indexer}
    makers |= {FewRows: _few_rows, Norm: _norm, Routing: _routing, Delta: _delta}
    return makers[type(case)](case, interpret)


def _normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(seed: int, shape: tuple[int, ...], format: str, scale: float = 1.0) -> Matrix:
    """A stack is made one expert at a time, since drawing and rounding take about 30 bytes a weight."""

    def draw(key: Array) -> Matrix:
        return quantize(jax.random.normal(key, shape[-2:]) * scale, format)

    key = jax.random.key(seed)
    return jax.lax.map(draw, jax.random.split(key, shape[0])) if len(shape) == 3 else draw(key)


def routing(case: Matmul) -> np.ndarray:
    """Each row's expert: the first few or all, as evenly as the rows allow."""
    return np.random.default_rng(0).permutation(case.rows).astype(np.int32) % case.shape[0]


def _places_by_expert(experts: np.ndarray, room: int) -> np.ndarray:
    """Each row's place, if every expert has room for so many rows."""
    ranks = np.cumsum(experts[:, None] == np.arange(experts.max() + 1), axis=0) - 1
    return experts * room + ranks[np.arange(len(experts)), experts]


def _matmul(case: Matmul, interpret: bool) -> Workload:
    *stack, n, k = case.shape
    x = _normal(0, case.rows, k).astype(jnp.bfloat16)
    matrix = _random_matrix(1, case.shape, case.format)
    arranged = jax.jit(arrange)(matrix)
    experts = (jnp.asarray(routing(case)),) if stack else ()

    def plain(x: Array, matrix: Matrix) -> Array:
        precision = "highest" if x.dtype == jnp.float32 else None
        multiply = functools.partial(
            jnp.einsum, "...mk,...nk->...mn", precision=precision, preferred_element_type=jnp.float32
        )
        if not stack:
            return multiply(x, matrix.dequantize().astype(x.dtype))
        # Routing is even, so this is one batched product. `ragged_dot` would copy x for each expert.
        used = min(case.rows, stack[0])
        weights = jax.tree.map(lambda array: array[:used], matrix).dequantize().astype(x.dtype)
        places = _places_by_expert(routing(case), ceil_div(case.rows, used))
        rows = np.zeros(used * ceil_div(case.rows, used), np.int32)
        rows[places] = np.arange(case.rows)
        return multiply(x[rows].reshape(used, -1, k), weights).reshape(-1, n)[places]

    kernel: Callable[..., Array]
    default: Any
    if case.activations == "fp8":
        kernel = kernels.grouped_fp8_matmul if stack else kernels.fp8_matmul
        default = choose_fp8_tiling(case.rows, arranged.codes)
        changes = [
            {"tile_n": 384 - default.tile_n, "stages": 4},
            {"tile_m": 192 - default.tile_m},
            {"band": 4},
        ]
    else:
        kernel = kernels.grouped_matmul if stack else kernels.matmul
        default = choose_tiling(case.rows, arranged.codes)
        changes = [
            {"tile_n": 192 - default.tile_n},
            {"stages": default.stages + 2},
            {"splits": default.splits // 2 or 2},
        ]
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(matrix))
    rounded = round_activations(x.astype(jnp.float32), case.activations)
    return Workload(
        kernel=functools.partial(kernel, interpret=interpret),
        operands=(x, arranged.codes, scales_of(arranged), *experts),
        sweep=[{"tiling": dataclasses.replace(default, **change)} for change in changes],
        plain=plain,
        plain_operands=(x, matrix),
        expected=jax.jit(plain)(rounded, matrix),
        bytes_read=x.nbytes + (stored * min(case.rows, stack[0]) // stack[0] if stack else stored),
        flops=2 * case.rows * n * k,
        cores=case.activations,
    )


def _experts(case: Experts, interpret: bool) -> Workload:
    (count, width, hidden), random = case.shape, np.random.default_rng(0)
    chosen = np.array([random.permutation(count)[: case.top_k] for _ in range(case.rows)], np.int32)
    x, routed = _normal(0, case.rows, hidden), (jnp.asarray(chosen), jnp.full(chosen.shape, 1 / case.top_k))
    gate, up, down = matrices = [
        _random_matrix(seed, (count, n, k), case.format, k**-0.5)
        for seed, (n, k) in enumerate([(width, hidden), (width, hidden), (hidden, width)], start=1)
    ]
    gate_up = jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), gate, up)
    stacks = [(stack.codes, stack.scales) for stack in map(jax.jit(arrange), (gate_up, down))]
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(matrices))
    return Workload(
        kernel=functools.partial(decode_experts, interpret=interpret),
        operands=(x, stacks[:1], stacks[1], *routed),
        sweep=[{"splits": splits} for splits in (1, 2, 4, 8)],
        plain=xla.experts,
        plain_operands=(x, *matrices, *routed),
        expected=jax.jit(xla.experts)(x, *matrices, *routed),
        bytes_read=x.nbytes + stored * len(np.unique(chosen)) // count,
        flops=6 * chosen.size * width * hidden,
    )


def _indexer(case: Indexer, interpret: bool) -> Workload:
    """Small whole numbers make every score exact, so that both ways must choose the very same tokens."""
    table, visible = page_table(case), jnp.full((case.rows, 1), case.context, jnp.int32)
    q, head_weights = (
        _normal(0, case.rows, 1, case.heads, case.width).round(),
        _normal(1, case.rows, 1, case.heads).round(),
    )
    codes = _normal(2, table.size, 1, PAGE_TOKENS, case.width).round().astype(jnp.float8_e4m3fn)
    keys = Pages({"codes": codes}, kv_format("fp8"), 1, False)

    def kernel(*operands: Array) -> Array:
        return select_tokens(*operands, top_k=case.top_k, interpret=interpret)[0]

    def plain(q: Array, head_weights: Array, keys: Pages, table: Array, visible: Array) -> Array:
        return xla.select(q, head_weights, keys, table, visible, case.top_k)[0]

    best = jax.jit(plain)(q, head_weights, keys, table, visible)[:, 0]
    positions = jnp.argsort(table.ravel())[best // PAGE_TOKENS] * PAGE_TOKENS + best % PAGE_TOKENS
    return Workload(
        kernel=kernel,
        operands=(q, head_weights, codes, table, visible),
        sweep=[],
        plain=plain,
        plain_operands=(q, head_weights, keys, table, visible),
        expected=jnp.take_along_axis(best, jnp.argsort(positions), axis=1)[:, None],
        bytes_read=q.nbytes + codes.nbytes,
        flops=2 * codes.size * case.heads,
    )


def _few_rows(case: FewRows, interpret: bool) -> Workload:
    x, weights = _normal(0, case.rows, case.shape[1]), _normal(1, *case.shape).astype(jnp.bfloat16)

    def kernel(x: Array, weights: Array) -> Array:
        return add_splits(few_rows_matmul(x[:, None], weights[None], interpret=interpret))[:, 0]

    def plain(x: Array, weights: Array) -> Array:
        return jnp.dot(x.astype(weights.dtype), weights.T, preferred_element_type=jnp.float32)

    return _on_the_same_operands(kernel, plain, (x, weights), flops=2 * case.rows * weights.size)


def _norm(case: Norm, interpret: bool) -> Workload:
    def normed(add_norm: Callable[..., Any], residual: Array, update: Array, gains: Array) -> Array:
        return add_norm(residual, Sum.of(update), 1.0, StackedVector(gains, jnp.int32([0])), 1e-6)[1]

    residual = _normal(0, case.rows, case.width)
    return _on_the_same_operands(
        functools.partial(normed, functools.partial(pallas.add_norm, interpret=interpret)),
        functools.partial(normed, xla.add_norm),
        (residual, _normal(1, 1, *residual.shape), _normal(2, 1, case.width)),
        flops=5 * residual.size,
    )


def _routing(case: Routing, interpret: bool) -> Workload:
    shape = config.Experts(count=case.experts, top_k=case.top_k, width=1)

    def weights(route: Callable[..., Any], logits: Array, first: Array) -> Array:
        return route(logits, None, shape, first, case.experts)[1]

    return _on_the_same_operands(
        functools.partial(weights, functools.partial(pallas.route, interpret=interpret)),
        functools.partial(weights, xla.route),
        (_normal(0, 1, case.rows, case.experts), jnp.zeros(case.rows, jnp.int32)),
        flops=case.rows * case.experts * case.top_k,
    )


def _delta(case: Delta, interpret: bool) -> Workload:
    each, width = (case.rows, case.tokens, case.heads), case.width
    states, slots = _normal(0, case.rows, case.heads, width, width), jnp.arange(case.rows, dtype=jnp.int32)
    q, k, v = (_normal(seed, *each, width) * width**-0.5 for seed in (1, 2, 3))
    log_decay = -jnp.exp(2 * _normal(4, *each, width if case.is_by_channel else 1) - 4)
    tokens = q, k, v, log_decay, jax.nn.sigmoid(_normal(5, *each))
    operands = states, slots, slots, jnp.full_like(slots, case.tokens), *tokens
    kernel = kernels.chunked_delta_rule if case.is_chunked else kernels.delta_rule
    return Workload(
        kernel=functools.partial(kernel, interpret=interpret),
        operands=operands,
        sweep=[] if case.is_chunked else [{"columns": columns} for columns in (8, 16, 32)],
        plain=xla.delta_rule,
        plain_operands=operands,
        expected=jax.jit(xla.delta_rule)(*operands)[0],
        bytes_read=states.nbytes + sum(array.nbytes for array in tokens),
        flops=6 * k.size * width,
        is_in_place=True,
    )


def _on_the_same_operands(
    kernel: Callable[..., Array], plain: Callable[..., Array], operands: tuple[Array, ...], flops: int
) -> Workload:
    bytes_read = sum(operand.nbytes for operand in operands)
    return Workload(kernel, operands, [], plain, operands, jax.jit(plain)(*operands), bytes_read, flops)


def _shard_by_row(q: Array, *operands: Array, **options: Any) -> Array:
    """`latent_share_attention`, with the heads in the order that the reference has them."""
    by_gpu = q.reshape(len(q), _GPUS, -1, q.shape[-1]).swapaxes(0, 1)
    mixed, _ = kernels.latent_share_attention(by_gpu, *operands, **options)
    return mixed.swapaxes(0, 1).reshape(*q.shape[:2], -1)


def page_table(case: Attention | Indexer) -> Array:
    pages = case.rows * case.context // PAGE_TOKENS
    return jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(case.rows, -1), jnp.int32)


def _attention(case: Attention, interpret: bool) -> Workload:
    table, scale, is_grouped = page_table(case), case.width**-0.5, case.kind == "grouped"
    queries = case.context if case.is_prefill else 1
    lengths = jnp.full(case.rows, case.context, jnp.int32)
    rows = Rows(table, lengths - queries, jnp.full_like(lengths, queries))
    q = _normal(0, case.rows, queries, case.heads, case.width).astype(jnp.bfloat16)

    def random_pages(seed: int, name: str) -> Pages:
        shape = table.size, case.kv_heads, PAGE_TOKENS, case.width
        pages = abstract_pages(name, kv_format(case.format), shape, 1, pallas.BACKENDS["pallas"])
        return pages.replace(
            arrays=pages.orient(jax.jit(lambda values: pages.encode(values))(_normal(seed, *shape)))
        )

    names = ["keys", "values"] if is_grouped else ["latents"]
    cached = [random_pages(seed, name) for seed, name in enumerate(names, start=1)]
    data = [pool_of(pages) for pages in cached]
    slots = np.random.default_rng(0).permutation(table.size * PAGE_TOKENS).reshape(case.rows, -1)

    def plain(q: Array, cached: list[Pages], rows: Rows) -> Array:
        values = cached[1] if is_grouped else case.value_width
        result = xla.attend(q.astype(jnp.float32), cached[0], values, rows, scale)
        return result if case.is_prefill else result[:, 0]

    kernel: Any
    operands: tuple[Any, ...]
    splits = (1, 2) if case.is_prefill else (2, 4, 16) if case.rows > 1 else (16, 64, 132)
    sweep = [{"splits": count} for count in sorted({min(count, table.shape[1]) for count in splits})]
    if case.kind == "share":
        kernel, operands = _shard_by_row, (q[:, 0], *data, table, lengths)
    elif case.kind == "selected":
        selected = Selected(jnp.asarray(slots, jnp.int32), lengths)
        rows = rows.replace(selected=selected)
        kernel, operands = kernels.selected_attention, (q[:, 0], *data, *selected)
        sweep = []
    elif case.is_prefill:
        kernel = kernels.prefill_attention if is_grouped else kernels.latent_prefill_attention
        operands = (q, *data, table, rows.starts, rows.counts)
    else:
        kernel = kernels.paged_attention if is_grouped else kernels.latent_attention
        operands = (q[:, 0], *data, table, lengths)
    options: dict[str, Any] = {} if is_grouped else {"value_width": case.value_width}
    scores = case.rows * case.heads * queries * (2 * case.context - queries + 1) // 2
    return Workload(
        kernel=functools.partial(kernel, scale=scale, interpret=interpret, **options),
        operands=operands,
        sweep=sweep,
        plain=plain,
        plain_operands=(q, cached, rows),
        expected=jax.jit(plain)(q, cached, rows),
        bytes_read=q.nbytes + sum(array.nbytes for array in jax.tree.leaves(data)),
        flops=2 * scores * (case.width + case.value_width),
    )
