"""Every operation in plain JAX: the reference, and the path for devices that have no kernels.

The signatures here are the contract for all backends. Activations are float32 on the way in and out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.activation import SILU, Activation
from mkd.backends import composed
from mkd.backends.attention import attend_gathered, without_first_pages
from mkd.backends.backend import Backend
from mkd.backends.deferred import StackedVector, Sum
from mkd.backends.xla_products import Parts, by_summing, fuses, processor_of, product
from mkd.base.arithmetic import ceil_div
from mkd.config import Experts, HyperConnections
from mkd.formats import KvFormat, Matrix, Pages, Rows, WeightFormat
from mkd.formats.activations import round_activations
from mkd.formats.kv import BF16_KV, FP8_KV
from mkd.formats.pages import ATTENTION_OPTIONS, NO_TOKENS, is_in_span, slot_positions
from mkd.formats.weights import F32

_ATTENTION_BLOCK = 256  # cached tokens scored at a time on a CPU, and the fewest anywhere
_LARGEST_BLOCK = 8192
_BLOCK_BYTES = 2**28  # of temporaries, unless even the fewest tokens need more
_SCORE_BYTES = 16  # for each, in its copies and parts
_SMALL_BLOCKS_IN_A_LARGE = 8
_PAIRS_FOR_EACH_EXPERT = 4  # up to which reading an expert again for each costs less than one 16-bit copy
_PAIRS_WEIGHTS = 2**29  # in one matrix for each pair; this bounds the scales that XLA may copy
_FEW_TOKENS = 64


def fastest_activations(format: WeightFormat, phase: str, platform: str) -> str:
    """What a matmul's input is rounded to when the user leaves that open."""
    return "f32" if format == F32 or platform == "cpu" else "bf16"


def page_layout(name: str, format: KvFormat) -> tuple[Any, bool]:
    """For keys, values, latents or index_keys: the dtype of the codes, and whether pages are transposed."""
    return format.arrays["codes"].dtype, False


def exp(x: Array) -> Array:
    return jnp.exp(x)


def row_sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def add_norm(
    residual: Array | None, update: Sum, scale: float, gain: StackedVector, eps: float
) -> tuple[Array, Array]:
    """`residual + scale * update`, and its norm. Without a residual, the first is the update."""
    return composed.add_then_norm(rms_norm, residual, update, scale, gain, eps)


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """RoPE on the leading columns of [tokens, heads, width], by angles [tokens, 1, pairs].

    Interleaved pairs come out as two halves. Queries and keys are permuted alike, so scores are not.
    """
    pairs = cos.shape[-1]
    if interleaved:
        first, second = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., 2 * pairs :]], -1)


def write(pages: Pages, page_ids: Array, slots: Array, x: Array) -> tuple[Pages, Array]:
    """Cache [tokens, heads, width], and count values that saturate. A page id past the pool is dropped.

    The count may be left as an array of any shape, to be added up.
    """
    page, slot = page_ids[:, None, None], slots[:, None, None]
    head = jnp.arange(x.shape[1])[:, None]

    def stored(held: Array, new: Array) -> Array:
        # Indexing every leading axis stops XLA from transposing the pool to scatter into it.
        if pages.transposed:
            return held.at[page, head, jnp.arange(new.shape[-1]), slot].set(new, mode="drop")
        return held.at[page[..., 0], head[:, 0], slot[..., 0]].set(new, mode="drop")

    arrays = {name: stored(pages.arrays[name], new) for name, new in pages.encode(x).items()}
    kept = jnp.where(page < len(pages.data), x, 0)
    # A sum takes launches of its own, so a decode step makes one for all its layers.
    count = pages.saturated(kept) if len(x) <= _FEW_TOKENS else pages.saturated(kept).sum()
    return pages.replace(arrays=arrays), count


def matmul(x: Array, matrix: Matrix) -> Array:
    """[M, K] by [N, K] gives [M, N]; [B, M, K] by [B, N, K] gives [B, M, N]."""
    return product(round_activations(x, matrix.activations), matrix)


def _matmul_by_summing(x: Array, matrix: Matrix) -> Array:
    return by_summing(round_activations(x, matrix.activations), matrix.dequantize())


def experts(
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation = SILU,
) -> Array:
    """The sum over j of `gate_weights[m, j]` times expert `chosen[m, j]` of `x[m]`; -1 adds nothing.

    An expert is `down(activation(gate(x), up(x)))`.
    """
    count, width, hidden = gate.shape
    are_few = chosen.size <= min(_PAIRS_FOR_EACH_EXPERT * count, _PAIRS_WEIGHTS // (width * hidden))
    if are_few and processor_of(gate.codes).is_gpu and all(map(fuses, (gate, up, down))):
        return composed.experts_by_pairs(
            _matmul_by_summing, x, gate, up, down, chosen, gate_weights, activation
        )
    return composed.experts_by_tiles(matmul, x, gate, up, down, chosen, gate_weights, activation)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Any:
    """Causal attention of [rows, queries, heads, width] over paged KV. Unused queries give zeros.

    An integer for `values` means that so many leading columns of each key are its value, as in MLA.
    The options are fields of `rows`:

    - `key_centre`: each key is what the pages hold plus the centre at its position.
    - `selected`: each query sees those tokens and no others.
    - `windows`: a query sees only so many positions, up to its own. What precedes them all may be NaN.
    - `spans`: a query sees only some of its row's pages. Those that no query of the row sees may hold NaN.
    - `logsumexp`: the result is a pair. The second, [rows, queries, heads], is the log of each query's sum of
      exponentials. For a query that sees no tokens that is finite, and below -1e29.
    """
    if rows.selected:
        return attend_gathered(attend, q, keys, values, rows, scale)
    if rows.windows is not None:
        rows = without_first_pages(
            rows, jnp.maximum(rows.starts + 1 - rows.windows, 0) // keys.page_size, keys.page_size
        )
    if rows.spans is not None:
        rows = without_first_pages(rows, rows.spans[:, 0, 0], keys.page_size)
    row_count, queries, heads, width = q.shape
    kv_heads, page_size = keys.data.shape[1], keys.page_size
    value_pages, value_width = (keys, values) if isinstance(values, int) else (values, values.width)
    scores_a_token, columns = queries * heads, kv_heads * (width + value_width)
    # With many queries the scores outweigh the keys and values, and narrowing those would not pay.
    narrow = _exact_narrow_dtype(keys, value_pages, rows) if 4 * scores_a_token <= columns else None
    token_bytes = row_count * (scores_a_token * _SCORE_BYTES + columns * (4 if narrow is None else 2))
    large, small = _block_pages(keys, rows, token_bytes)
    table, entries = jax.tree.map(
        lambda a: jnp.pad(a, ((0, 0), (0, -a.shape[1] % large))), (rows.pages, rows.entries)
    )
    lengths = rows.starts + rows.counts
    if rows.spans is not None:
        lengths = jnp.minimum(lengths, rows.spans[..., 1].max(1) * page_size)
    offsets = jnp.arange(queries)
    last_visible = jnp.where(offsets < rows.counts[:, None], rows.starts[:, None] + offsets, -1)
    q = q.reshape(row_count, queries, kv_heads, heads // kv_heads, width) * scale
    q_parts = None if narrow is None else Parts.of(q, narrow)

    def score(k: Array) -> Array:
        if q_parts is None:
            return jnp.einsum("rtkgd,rksd->rtkgs", q, k, precision="highest")
        return q_parts.einsum("rtkgpd,rksd->rtkgps", k) * keys.scale

    def mix(weights: Array, v: Array) -> Array:
        if narrow is None:
            return jnp.einsum("rtkgs,rksd->rtkgd", weights, v, precision="highest")
        return Parts.of(weights, narrow, peak=1).einsum("rtkgps,rksd->rtkgpd", v) * value_pages.scale

    def add_block(block_pages: int, index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        def in_block(by_entry: Array) -> Array:
            return lax.dynamic_slice_in_dim(by_entry, index * block_pages, block_pages, axis=1)

        def read(pages: Pages) -> Array:
            if narrow is None:
                held = pages.read(in_block(table))
            else:
                held = pages.replace(scale=1.0).read(in_block(table)).astype(narrow)
            return held.swapaxes(1, 2).reshape(row_count, kv_heads, block, -1)

        peak, mass, output = state
        block = block_pages * page_size
        positions = index * block + jnp.arange(block)
        k = read(keys)
        if rows.key_centre is not None:
            places = slot_positions(in_block(entries), page_size).reshape(row_count, block)
            k += rows.key_centre.at(places).swapaxes(1, 2)
        v = k[..., :values] if isinstance(values, int) else read(values)
        is_held, is_visible = positions < lengths[:, None], positions <= last_visible[..., None]
        if rows.windows is not None:
            is_held &= positions > (rows.starts - rows.windows)[:, None]
            is_visible &= positions > (last_visible - rows.windows[:, None])[..., None]
        if rows.spans is not None:
            is_visible &= is_in_span(rows.spans, positions // page_size)
        v = jnp.where(is_held[:, None, :, None], v, 0)
        scores = jnp.where(is_visible[:, :, None, None], score(k), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = mix(weights, v)
        return new_peak, mass * decay + weights.sum(-1, keepdims=True), output * decay + mixed

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    state = zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros((*q.shape[:-1], value_width), jnp.float32)
    first, end = 0, ceil_div(lengths.max(), small * page_size)
    if large > small:
        # Small blocks take what would leave half of a large one unused, so that work follows the lengths.
        ratio = large // small
        large_blocks = (end + (ratio - 1) // 2) // ratio
        state = lax.fori_loop(0, large_blocks, functools.partial(add_block, large), state)
        first = large_blocks * ratio
    peak, mass, output = lax.fori_loop(first, end, functools.partial(add_block, small), state)
    mixed = jnp.where(mass == 0, 0, output / mass).reshape(row_count, queries, heads, value_width)
    if not rows.logsumexp:
        return mixed
    return mixed, jnp.where(mass == 0, NO_TOKENS, peak + jnp.log(mass)).reshape(mixed.shape[:-1])


def _exact_narrow_dtype(keys: Pages, values: Pages, rows: Rows) -> Any:
    """The accelerator's 16-bit float, if it holds exactly what the pages do, before their scales."""
    dtype = processor_of(keys.data).narrow_dtype
    held = {jnp.float16: (FP8_KV,), jnp.bfloat16: (FP8_KV, BF16_KV)}.get(dtype, ())
    is_exact = rows.key_centre is None and all(pages.format.stored_as in held for pages in (keys, values))
    return dtype if is_exact else None


def _block_pages(keys: Pages, rows: Rows, token_bytes: int) -> tuple[int, int]:
    """The pages in a large block and in a small one, which divides it. They may be equal."""
    width = rows.pages.shape[1]
    fewest = min(max(_ATTENTION_BLOCK // keys.page_size, 1), width)
    if processor_of(keys.data).is_cpu:
        return fewest, fewest
    most = min(min(_BLOCK_BYTES // token_bytes, _LARGEST_BLOCK) // keys.page_size, width)
    large = fewest << (max(most // fewest, 1).bit_length() - 1)
    return large, max(large // _SMALL_BLOCKS_IN_A_LARGE, fewest)


def route(
    logits: Array, bias: StackedVector | None, shape: Experts, first: Array, count: int
) -> tuple[Array, Array]:
    """Each token's experts and their gate weights, both [tokens, top_k]. Only a sigmoid router has a bias.

    `logits` is [parts, tokens, experts], to be added up. A token's experts are numbered from `first[token]`,
    and those that fall outside [0, count) become -1.
    """
    return composed.route_by_sorting(exp, row_sum, logits, bias, shape, first, count)


def select(
    q: Array, head_weights: Array, keys: Pages, table: Array, visible: Array, top_k: int
) -> tuple[Array, Array]:
    """Of its row's first `visible` tokens, those with the best weighted sum over heads of relu(q . key).

    `q` is [rows, tokens, heads, width]. Returns their slots in any order, [rows, tokens, top_k] with zeros
    after the last, and for each query whether some score was not a number.
    """
    return composed.select_by_blocks(matmul, row_sum, q, head_weights, keys, table, visible, top_k)


def sinkhorn(logits: Array, shape: HyperConnections) -> Array:
    """From [tokens, n, n], positive matrices whose rows and columns each add up to nearly 1."""
    return composed.sinkhorn_by_sweeps(exp, row_sum, logits, shape)


def delta_rule(
    states: Array,
    sources: Array,
    targets: Array,
    counts: Array,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
) -> tuple[Array, Array]:
    """The gated delta rule over each row's first `counts` tokens. Gives the outputs and the new `states`.

        S = diag(exp(log_decay)) S;   S = S + beta k (v - S^T k)^T;   output = S^T q

    `states` is a float32 pool, [slots, heads, K, V]. A row starts from the slot in `sources`, or from zeros
    for -1, and leaves its state in the slot in `targets`, unless that is past the pool. No row's target is
    another's source or target. `q` and `k` are [rows, T, heads, K], `v` and the outputs [rows, T, heads, V],
    and `beta` [rows, T, heads]. `log_decay` is by channel, as `k` is, or by head, with a last axis of 1.
    Unused tokens and slots may hold NaN, and those tokens give zeros.
    """

    def take_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, log_decay, beta = token
        state *= jnp.exp(log_decay)[..., None]
        error = v - (state * k[..., None]).sum(-2)
        state += k[..., None] * (beta[..., None] * error)[..., None, :]
        return state, (state * q[..., None]).sum(-2)

    def by_token(operand: Array) -> Array:
        """Zeros leave the state as it is."""
        is_live = jnp.arange(operand.shape[1]) < counts[:, None]
        return jnp.where(jnp.expand_dims(is_live, range(2, operand.ndim)), operand, 0).swapaxes(0, 1)

    start = jnp.where(sources[:, None, None, None] >= 0, states.at[sources].get(mode="clip"), 0)
    end, outputs = lax.scan(take_token, start, tuple(map(by_token, (q, k, v, log_decay, beta))))
    return outputs.swapaxes(0, 1), states.at[targets].set(end, mode="drop")


BACKEND = Backend(
    name="xla",
    matmul=matmul,
    experts=experts,
    write=write,
    attend=attend,
    attention_options=ATTENTION_OPTIONS,
    route=route,
    select=select,
    delta_rule=delta_rule,
    sinkhorn=sinkhorn,
    rms_norm=rms_norm,
    add_norm=add_norm,
    rotate=rotate,
    exp=exp,
    row_sum=row_sum,
    fastest_activations=fastest_activations,
    page_layout=page_layout,
    empty=jnp.zeros,
)
