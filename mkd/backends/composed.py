"""Operations that follow from simpler ones, such as experts from a matmul."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.activation import SILU, Activation
from mkd.backends.deferred import StackedVector, Sum
from mkd.base.arithmetic import ceil_div
from mkd.config import Experts, HyperConnections
from mkd.formats import Matrix, Pages
from mkd.formats.kv import BF16_KV, FP8_KV

_EXPERT_TILE = 64  # rows multiplied by one expert at a time
_INDEXER_BLOCK = 1024  # cached tokens scored at a time


def add_then_norm(
    rms_norm: Callable[[Array, Array, float], Array],
    residual: Array | None,
    update: Sum,
    scale: float,
    gain: StackedVector,
    eps: float,
) -> tuple[Array, Array]:
    x = update.value() if residual is None else residual + update.value() * scale
    return x, rms_norm(x, gain.value(), eps)


def experts_by_tiles(
    matmul: Callable[[Array, Matrix], Array],
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation = SILU,
) -> Array:
    """Rows are sorted by expert and walked in tiles, since `lax.ragged_dot` expands every expert."""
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
        result = matmul(activation(matmul(rows, one_gate), matmul(rows, one_up)), one_down)
        outputs = outputs.at[jnp.where(is_member, pairs, keys.size)].set(result, mode="drop")
        return first + is_member.sum(), outputs

    start = jnp.int32(0), jnp.zeros((keys.size, down.shape[1]), jnp.float32)
    _, outputs = lax.while_loop(lambda state: sorted_keys[state[0]] < count, apply_tile, start)
    return (outputs.reshape(tokens, top_k, -1) * gate_weights[..., None]).sum(1)


def experts_by_pairs(
    matmul: Callable[[Array, Matrix], Array],
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation = SILU,
) -> Array:
    """Each choice of each token is a batch of one row. `matmul` must read its matrices without a copy."""
    tokens, top_k = chosen.shape
    ids = jnp.maximum(chosen, 0).ravel()
    gate, up, down = jax.tree.map(lambda stack: stack.at[ids].get(mode="clip"), (gate, up, down))
    rows = jnp.repeat(x, top_k, axis=0)[:, None]
    outputs = matmul(activation(matmul(rows, gate), matmul(rows, up)), down).reshape(tokens, top_k, -1)
    return (jnp.where(chosen[..., None] < 0, 0, outputs) * gate_weights[..., None]).sum(1)


def route_by_sorting(
    exp: Callable[[Array], Array],
    row_sum: Callable[[Array], Array],
    logits: Array,
    bias: StackedVector | None,
    shape: Experts,
    first: Array,
    count: int,
) -> tuple[Array, Array]:
    logits = logits.sum(0)
    if bias is None:
        top_logits, chosen = lax.top_k(_within_best_groups(logits, shape), shape.top_k)
        gate_weights = exp(top_logits - top_logits[:, :1])
        gate_weights /= row_sum(gate_weights if shape.normalise else exp(logits - top_logits[:, :1]))
    else:
        scores = 1 / (1 + exp(-logits))
        # The bias picks experts, but does not weigh them.
        _, chosen = lax.top_k(_within_best_groups(scores + bias.value(), shape), shape.top_k)
        gate_weights = jnp.take_along_axis(scores, chosen, axis=1)
        if shape.normalise:
            gate_weights /= row_sum(gate_weights) + 1e-20
    if shape.scale != 1:
        gate_weights *= shape.scale
    chosen -= first[:, None]
    return jnp.where((chosen >= 0) & (chosen < count), chosen, -1), gate_weights


def _within_best_groups(ranking: Array, shape: Experts) -> Array:
    if shape.groups == 1:
        return ranking
    grouped = ranking.reshape(len(ranking), shape.groups, -1)
    _, best_groups = lax.top_k(lax.top_k(grouped, shape.group_leaders)[0].sum(-1), shape.top_groups)
    is_open = (best_groups[..., None] == jnp.arange(shape.groups)).any(1)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(ranking.shape)


def select_by_blocks(
    matmul: Callable[[Array, Matrix], Array],
    row_sum: Callable[[Array], Array],
    q: Array,
    head_weights: Array,
    keys: Pages,
    table: Array,
    visible: Array,
    top_k: int,
) -> tuple[Array, Array]:
    """The best tokens are kept as a running list, so that memory stays bounded."""
    (rows, tokens, heads, width), page_size = q.shape, keys.page_size
    block_pages = min(max(_INDEXER_BLOCK // page_size, 1), table.shape[1])
    block = block_pages * page_size
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % block_pages)))
    activations = "bf16" if keys.format.stored_as in (BF16_KV, FP8_KV) else "f32"

    def add_block(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        page_ids = lax.dynamic_slice_in_dim(table, index * block_pages, block_pages, axis=1)
        cached = Matrix(keys.read(page_ids).reshape(rows, block, -1), activations=activations)
        dots = matmul(q.reshape(rows, -1, width), cached).reshape(rows, tokens, heads, block)
        scores = row_sum((jax.nn.relu(dots) * head_weights[..., None]).swapaxes(2, 3))[..., 0]
        # A damaged key ranks first, so that it cannot be passed over without a trace.
        scores = jnp.where(jnp.isnan(scores), jnp.inf, jnp.where(scores == 0, 0, scores))
        scores = jnp.where(index * block + jnp.arange(block) < visible[..., None], scores, -jnp.inf)
        slots = (page_ids[..., None] * page_size + jnp.arange(page_size)).reshape(rows, 1, block)
        top_scores, kept = lax.top_k(jnp.concatenate([best[0], scores], axis=-1), top_k)
        candidates = jnp.concatenate([best[1], jnp.broadcast_to(slots, scores.shape)], axis=-1)
        return top_scores, jnp.take_along_axis(candidates, kept, axis=-1)

    nothing = jnp.full((rows, tokens, top_k), -jnp.inf, jnp.float32)
    blocks = ceil_div(visible.max(), block)
    scores, slots = lax.fori_loop(0, blocks, add_block, (nothing, jnp.zeros(nothing.shape, jnp.int32)))
    return jnp.where(scores > -jnp.inf, slots, 0), scores[..., 0] == jnp.inf


def softmax(exp: Callable[[Array], Array], row_sum: Callable[[Array], Array], x: Array) -> Array:
    powers = exp(x - lax.stop_gradient(x.max(-1, keepdims=True)))
    return powers / row_sum(powers)


def sinkhorn_by_sweeps(
    exp: Callable[[Array], Array], row_sum: Callable[[Array], Array], logits: Array, shape: HyperConnections
) -> Array:
    def by_rows(matrix: Array) -> Array:
        return matrix / (row_sum(matrix) + shape.eps)

    def by_columns(matrix: Array) -> Array:
        return by_rows(matrix.mT).mT

    matrix = by_columns(softmax(exp, row_sum, logits) + shape.eps)
    for _ in range(shape.iterations - 1):
        matrix = by_columns(by_rows(matrix))
    return matrix
