"""Every operation in plain JAX: the reference, and the path for devices that have no kernels.

The signatures here are the contract for all backends. Activations are float32 on the way in and out.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.backends.selected import attend_gathered
from mkd.formats.kv import Pages, Rows
from mkd.formats.weights import STORAGE_DTYPES, Matrix, dequantize, round_activations

_EXPERT_TILE = 64  # rows multiplied by one expert at a time
_ATTENTION_BLOCK = 256  # cached tokens scored at a time


def fastest_activations(format: str, phase: str, platform: str) -> str:
    return "f32" if format == "f32" or platform == "cpu" else "bf16"


def arrange(matrix: Matrix) -> Matrix:
    """The same matrix in the layout that this backend's kernels read."""
    return matrix


def page_layout(name: str, format: str) -> tuple[jnp.dtype, bool]:
    """The dtype of a pool, and whether its pages are transposed."""
    return jnp.dtype(STORAGE_DTYPES[format]), False


def exp(x: Array) -> Array:
    return jnp.exp(x)


def row_sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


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
    """Cache [tokens, heads, width], and count values that saturate. A page id past the pool is dropped."""
    page, slot = page_ids[:, None, None], slots[:, None, None]
    head = jnp.arange(x.shape[1])[:, None]
    # Indexing every leading axis stops XLA from transposing the pool to scatter into it.
    if pages.transposed:
        target = pages.data.at[page, head, jnp.arange(pages.width), slot]
    else:
        target = pages.data.at[page[..., 0], head[:, 0], slot[..., 0]]
    saturated = pages.count_saturated(jnp.where(page < len(pages.data), x, 0))
    return pages.replace(data=target.set(pages.encode(x), mode="drop")), saturated


def matmul(x: Array, matrix: Matrix) -> Array:
    """[M, K] by [N, K] gives [M, N]; [B, M, K] by [B, N, K] gives [B, M, N]."""
    x = round_activations(x, matrix.activations)
    # Only bfloat16 activations may take the faster, rounder path that accelerators default to.
    precision = lax.Precision.DEFAULT if matrix.activations == "bf16" else lax.Precision.HIGHEST
    return jnp.einsum("...mk,...nk->...mn", x, dequantize(matrix), precision=precision)


def experts(x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, shares: Array) -> Array:
    """The sum over j of `shares[m, j]` times expert `chosen[m, j]` applied to `x[m]`; -1 adds nothing.

    Rows are sorted by expert and walked in tiles, since `lax.ragged_dot` expands every expert.
    """
    tokens, top_k = chosen.shape
    tile = min(_EXPERT_TILE, tokens)
    count = gate.shape[0]
    keys = jnp.where(chosen < 0, count, chosen).ravel()
    order = jnp.argsort(keys)
    sorted_keys = jnp.pad(keys[order], (0, tile), constant_values=count)
    order = jnp.pad(order, (0, tile))

    def apply_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, outputs = state
        expert = sorted_keys[first]
        pairs = lax.dynamic_slice_in_dim(order, first, tile)
        is_member = lax.dynamic_slice_in_dim(sorted_keys, first, tile) == expert
        one_gate, one_up, one_down = jax.tree.map(lambda stack: stack[expert], (gate, up, down))
        rows = x[pairs // top_k]
        result = matmul(jax.nn.silu(matmul(rows, one_gate)) * matmul(rows, one_up), one_down)
        outputs = outputs.at[jnp.where(is_member, pairs, keys.size)].set(result, mode="drop")
        return first + is_member.sum(), outputs

    start = jnp.int32(0), jnp.zeros((keys.size, down.shape[1]), jnp.float32)
    _, outputs = lax.while_loop(lambda state: sorted_keys[state[0]] < count, apply_tile, start)
    return (outputs.reshape(tokens, top_k, -1) * shares[..., None]).sum(1)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Array:
    """Causal attention of [rows, queries, heads, width] over paged KV. Unused queries give zeros.

    An integer for `values` means that so many leading columns of each key are its value, as in MLA.
    """
    row_count, queries, heads, width = q.shape
    kv_heads, page_size = keys.data.shape[1], keys.page_size
    value_width = values if isinstance(values, int) else values.width
    block_pages = min(max(_ATTENTION_BLOCK // page_size, 1), rows.pages.shape[1])
    block = block_pages * page_size
    table = jnp.pad(rows.pages, ((0, 0), (0, -rows.pages.shape[1] % block_pages)))
    lengths = rows.starts + rows.counts
    offsets = jnp.arange(queries)
    last_visible = jnp.where(offsets < rows.counts[:, None], rows.starts[:, None] + offsets, -1)
    q = q.reshape(row_count, queries, kv_heads, heads // kv_heads, width) * scale

    def read(pages: Pages, index: Array) -> Array:
        page_ids = lax.dynamic_slice_in_dim(table, index * block_pages, block_pages, axis=1)
        return pages.read(page_ids).swapaxes(1, 2).reshape(row_count, kv_heads, block, -1)

    def add_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, output = state
        positions = index * block + jnp.arange(block)
        k = read(keys, index)
        v = k[..., :values] if isinstance(values, int) else read(values, index)
        v = jnp.where((positions < lengths[:, None])[:, None, :, None], v, 0)
        scores = jnp.einsum("rtkgd,rksd->rtkgs", q, k, precision="highest")
        scores = jnp.where((positions <= last_visible[..., None])[:, :, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = jnp.einsum("rtkgs,rksd->rtkgd", weights, v, precision="highest")
        return new_peak, mass * decay + weights.sum(-1, keepdims=True), output * decay + mixed

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros((*q.shape[:-1], value_width), jnp.float32)
    _, mass, output = lax.fori_loop(0, -(-lengths.max() // block), add_block, start)
    return jnp.where(mass == 0, 0, output / mass).reshape(row_count, queries, heads, value_width)


def attend_selected(
    q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float
) -> Array:
    """Attention of [tokens, heads, width] over the first `counts` of each token's `slots`.

    A slot is `page * page_size + offset`.
    """
    return attend_gathered(attend, q, latents, value_width, slots, counts, scale)
