"""The Hopper backend: `pallas_kernels` behind the signatures of `mkd.backends.xla`.

Large unquantised products go to XLA's matmuls, and the light elementwise operations stay in XLA.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_kernels as kernels
from mkd.backends import xla
from mkd.backends.attention import ROW_TILE, attend_by_token, by_device, with_heads_joined
from mkd.backends.backend import Backend, Declined, Fused, Traits
from mkd.backends.deferred import StackedVector, Sum
from mkd.base.arithmetic import ceil_div
from mkd.config import Experts
from mkd.errors import OptionError, warn_once
from mkd.formats import KvFormat, Matrix, Pages, Rows, WeightFormat
from mkd.formats.codes import pack_nibbles, unpack_int4
from mkd.formats.gradients import refusing_gradients
from mkd.formats.kv import BF16_KV, FP8_KV
from mkd.formats.pages import ATTENTION_OPTIONS
from mkd.formats.weights import BF16, F32, FP8_BLOCK, INT4_GROUPS, Float, FourBit, Fp8, Integer
from pallas_kernels import matmul_few_rows, norm, routing
from pallas_kernels.experts_decode import MOST_TOKENS, decode_experts
from pallas_kernels.indexer import select_tokens
from pallas_kernels.matmul_fp8 import choose_fp8_tiling
from pallas_kernels.matmul_weight_only import choose_tiling
from pallas_kernels.weight_tiles import add_splits

_LAYOUT = "hopper"
_SMALL_MATMUL = 2**23  # products: a few microseconds' work without tensor cores, which XLA fuses
_TRAITS = Traits(
    wide_format=BF16.name,
    fewest_rows=2,  # XLA fuses less around a single row
    reads_stacked_vectors=True,
    needs_self_check=True,
)


def require(devices: Sequence[Any], *, interpret: bool) -> None:
    kind = devices[0].device_kind
    if not interpret:
        if getattr(devices[0], "compute_capability", None) != "9.0":
            raise OptionError(f"the Pallas kernels need a Hopper GPU, and the device is {kind}")
    elif devices[0].platform != "cpu":
        raise OptionError(f"the interpret backend runs on CPUs, and the device is {kind}")
    elif len(devices) > 1:
        raise OptionError("the interpret backend runs on one device, as JAX's interpreter does")


def fastest_activations(format: WeightFormat, phase: str, platform: str) -> str:
    if format == F32:
        return "f32"
    # Decode is bound by memory, so FP8 tensor cores would cost it accuracy and buy nothing.
    return (
        "fp8" if isinstance(format, Fp8) and not _scales_each_row(format) and phase == "prefill" else "bf16"
    )


def _scales_each_row(format: WeightFormat) -> bool:
    """Such scales stream in beside the codes, in the weight-only kernels alone."""
    return isinstance(format, Integer) or (isinstance(format, Fp8) and format.rows == 1)


def arrange(matrix: Matrix) -> Matrix:
    if matrix.layout == _LAYOUT:
        return matrix
    matrix, format = matrix.plain(), matrix.weight_format
    if isinstance(format, Float):
        return matrix
    if isinstance(format, Fp8):
        matrix = matrix.replace(codes=lax.bitcast_convert_type(matrix.codes, jnp.float8_e4m3fn))
    elif isinstance(format, Integer):
        if format.group not in INT4_GROUPS:
            raise Declined(f"it has no kernel for groups of {format.group}")
        # The kernels' nibbles are signed, so codes and zero points alike are 8 lower.
        codes = unpack_int4(matrix.codes).astype(jnp.int4) if isinstance(format, FourBit) else matrix.codes
        zeros = jax.tree.map(lambda zeros: kernels.arrange_scales(zeros.astype(jnp.int8) - 8), matrix.extras)
        matrix = matrix.replace(codes=codes, extras=zeros)
    else:
        raise Declined(f"it has no {format} kernels")
    return _with_scales_turned(matrix).replace(layout=_LAYOUT, undo_layout=_undo_arrange)


def _with_scales_turned(matrix: Matrix) -> Matrix:
    assert matrix.scales is not None
    is_turned = _scales_each_row(matrix.weight_format)
    return matrix.replace(scales=matrix.scales.swapaxes(-1, -2)) if is_turned else matrix


def _undo_arrange(matrix: Matrix) -> Matrix:
    matrix = _with_scales_turned(matrix)
    if isinstance(matrix.weight_format, Fp8):
        codes = refusing_gradients(matrix.codes, "FP8 codes have no gradient; see mkd.formats.quantize")
        return matrix.replace(codes=lax.bitcast_convert_type(codes, jnp.uint8))
    is_four_bit = isinstance(matrix.weight_format, FourBit)
    codes = pack_nibbles(matrix.codes.astype(jnp.int8) + 8) if is_four_bit else matrix.codes
    zeros = jax.tree.map(lambda zeros: (zeros + 8).astype(jnp.uint8).swapaxes(-1, -2), matrix.extras)
    return matrix.replace(codes=codes, extras=zeros)


def _scales(matrix: Matrix) -> Any:
    return (matrix.scales, matrix.extras["zeros"]) if matrix.extras else matrix.scales


def page_layout(name: str, format: KvFormat) -> tuple[Any, bool]:
    # Each page is the left operand of a wgmma, which sums over its last axis.
    return jnp.float8_e4m3fn if format == FP8_KV else format.arrays["codes"].dtype, name == "values"


def matmul(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    return add_splits(matmul_in_parts(x, matrix, interpret=interpret))


def matmul_in_parts(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    if matrix.weight_format == F32:
        return xla.matmul(x, matrix)[None]
    if matrix.weight_format == BF16:
        return _bf16_matmul_in_parts(x, matrix, interpret)
    kernel: Any = kernels.fp8_matmul if _on_fp8_cores(matrix) else kernels.matmul
    return _multiply(kernel, x, matrix, interpret=interpret)[None]


def experts(
    x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, gate_weights: Array, *, interpret: bool
) -> Array:
    return _sorted_experts(x, (gate, up), down, chosen, gate_weights, chosen.size, interpret)


def joined_experts(
    x: Array,
    gate_up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    count: int,
    *,
    interpret: bool,
) -> Array:
    if len(x) > MOST_TOKENS or _on_fp8_cores(gate_up) or _on_fp8_cores(down):
        local_rows = ceil_div(chosen.size * down.shape[0], count)
        return _sorted_experts(x, (gate_up,), down, chosen, gate_weights, local_rows, interpret)
    matrices = arrange(gate_up), arrange(down)
    stacks = [(matrix.codes, _scales(matrix)) for matrix in matrices]
    block_rows = tuple(map(_block_rows, matrices))
    return _launch(
        decode_experts, x, *stacks, chosen, gate_weights, block_rows=block_rows, interpret=interpret
    )


def _sorted_experts(
    x: Array,
    gate_and_up: Sequence[Matrix],
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    local_rows: int,
    interpret: bool,
) -> Array:
    """Tiles are chosen for `local_rows`, the pairs of token and expert that this device can expect."""

    def multiply(rows: Array, stack: Matrix) -> Array:
        stack, is_fp8 = arrange(stack), _on_fp8_cores(stack)
        kernel: Any = kernels.grouped_fp8_matmul if is_fp8 else kernels.grouped_matmul
        tiling = (choose_fp8_tiling if is_fp8 else choose_tiling)(local_rows, stack.codes)
        return _multiply(
            functools.partial(kernel, tiling=tiling), rows, stack, chosen.ravel(), interpret=interpret
        )

    rows = jnp.repeat(x, chosen.shape[1], axis=0)
    products = [multiply(rows, stack) for stack in gate_and_up]
    gate, up = products if len(products) == 2 else jnp.split(products[0], 2, axis=1)
    outputs = multiply(jax.nn.silu(gate) * up, down)
    return (outputs.reshape(*chosen.shape, -1) * gate_weights[..., None]).sum(1)


def add_norm(
    residual: Array | None, update: Sum, scale: float, gain: StackedVector, eps: float, *, interpret: bool
) -> tuple[Array, Array]:
    parts, columns = update
    if not norm.suits(parts.shape[1], columns.start, len(columns), parts.shape[2]):
        return xla.add_norm(residual, update, scale, gain, eps)
    return norm.add_norm(
        residual, parts, gain, first_column=columns.start, scale=scale, eps=eps, interpret=interpret
    )


def route(
    logits: Array, bias: StackedVector | None, shape: Experts, first: Array, count: int, *, interpret: bool
) -> tuple[Array, Array]:
    how = routing.Routing(
        shape.top_k, shape.normalise, shape.scale, shape.groups, shape.top_groups, shape.group_leaders
    )
    try:
        return routing.route(logits, bias, how, first, count, interpret=interpret)
    except kernels.Unsupported as error:
        warn_once(f"routing in plain JAX, which is slower, because {error}")
        return xla.route(logits, bias, shape, first, count)


def select(
    q: Array, head_weights: Array, keys: Pages, table: Array, visible: Array, top_k: int, *, interpret: bool
) -> tuple[Array, Array]:
    # The keys' scale is positive, so it does not change which tokens score best.
    try:
        return select_tokens(q, head_weights, _codes(keys), table, visible, top_k=top_k, interpret=interpret)
    except kernels.Unsupported as error:
        warn_once(f"selecting tokens in plain JAX, which is much slower, because {error}")
        return xla.select(q, head_weights, keys, table, visible, top_k)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float, *, interpret: bool) -> Any:
    has_chunks = q.shape[1] > 1 and not rows.selected
    if has_chunks and rows.key_centre is not None:
        return _centred_chunks(q, keys, values, rows, scale, interpret)
    if has_chunks and rows.logsumexp:
        raise Declined("its prefill kernels give no logsumexp")
    options: dict[str, Any] = {"scale": scale * keys.scale, "interpret": interpret}
    if isinstance(values, int):
        result = _latent_attention(q, _codes(keys), rows, value_width=values, **options)
        value_scale = keys.scale
    else:
        result = _grouped_attention(q, keys, values, rows, **options)
        value_scale = values.scale
    return (result[0] * value_scale, result[1]) if rows.logsumexp else result * value_scale


def _centred_chunks(
    q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float, interpret: bool
) -> Any:
    """Only the decode kernel adds a centre to the keys."""
    advice = "which is much slower; give prefill kv='bf16'"
    try:
        result = attend_by_token(functools.partial(attend, interpret=interpret), q, keys, values, rows, scale)
    except Declined:  # only the weights show that keys are centred, which is too late to decline
        warn_once(f"prefill attends to centred FP8 keys in plain JAX, {advice}")
        return xla.attend(q, keys, values, rows, scale)
    if q.shape[1] > ROW_TILE:
        warn_once(f"a long chunk attends to centred FP8 keys token by token, {advice}")
    return result


def _grouped_attention(q: Array, keys: Pages, values: Pages, rows: Rows, **options: Any) -> Any:
    cached = _codes(keys), _codes(values)
    options["windows"] = rows.windows
    if q.shape[1] > 1:
        return _launch(kernels.prefill_attention, q, *cached, rows.pages, rows.starts, rows.counts, **options)
    if (centre := rows.key_centre) is not None:
        angles = (lax.bitcast_convert_type(turns, jnp.int32) for turns in (centre.phases, centre.rates))
        options["centre"] = (rows.entries, centre.amplitudes / keys.scale, *angles)
    operands = *cached, rows.pages, _lengths(rows)
    return _by_query(kernels.paged_attention, q, *operands, with_log_totals=rows.logsumexp, **options)


def _latent_attention(q: Array, latents: Array, rows: Rows, **options: Any) -> Any:
    if rows.windows is not None:
        raise Declined("its latent kernels take no window")
    if rows.selected:
        options["with_log_totals"] = rows.logsumexp
        return _by_query(kernels.selected_attention, q, latents, *rows.selected, **options)
    if q.shape[1] > 1:
        operands = latents, rows.pages, rows.starts, rows.counts
        return _launch(kernels.latent_prefill_attention, q, *operands, **options)
    if not rows.logsumexp:
        return _by_query(kernels.latent_attention, q, latents, rows.pages, _lengths(rows), **options)
    # This kernel takes and gives heads as the collectives around it do, so that nothing is transposed.
    q = by_device(q, rows.devices)
    results = _launch(kernels.latent_share_attention, q, latents, rows.pages, _lengths(rows), **options)
    return jax.tree.map(with_heads_joined, results)


def _by_query(kernel: Callable[..., Any], q: Array, *operands: Any, **options: Any) -> Any:
    """For a kernel that takes a plain list of queries."""
    results = _launch(kernel, q.reshape(-1, *q.shape[2:]), *operands, **options)
    return jax.tree.map(lambda x: x.reshape(*q.shape[:2], *x.shape[1:]), results)


def _lengths(rows: Rows) -> Array:
    return jnp.where(rows.counts > 0, rows.starts + 1, 0)


def _launch(kernel: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    try:
        return kernel(*operands, **options)
    except kernels.Unsupported as error:
        raise Declined(str(error)) from None


def _multiply(kernel: Callable[..., Array], x: Array, matrix: Matrix, *more: Array, interpret: bool) -> Array:
    matrix = arrange(matrix)
    return _launch(
        kernel, x, matrix.codes, _scales(matrix), *more, block_rows=_block_rows(matrix), interpret=interpret
    )


def _block_rows(matrix: Matrix) -> int:
    return matrix.block[0] if isinstance(matrix.weight_format, Fp8) else FP8_BLOCK


def _codes(pages: Pages) -> Array:
    if pages.format.stored_as not in (BF16_KV, FP8_KV):
        raise Declined(f"it has no {pages.format} kernels")
    return pages.data


def _on_fp8_cores(matrix: Matrix) -> bool:
    if matrix.activations == "fp8" and isinstance(matrix.weight_format, Fp8):
        return True
    if matrix.activations != "bf16":
        raise Declined(f"no kernel multiplies {matrix.format} weights by {matrix.activations} activations")
    return False


def _bf16_matmul_in_parts(x: Array, matrix: Matrix, interpret: bool) -> Array:
    """Float32 input is cut into three bfloat16 terms, which is exact and never widens the weights."""
    if matrix.activations not in ("bf16", "f32"):
        raise Declined(f"no kernel multiplies bf16 weights by {matrix.activations} activations")
    weights, exact = matrix.codes, matrix.activations == "f32"
    if exact and x.size * matrix.shape[-2] <= _SMALL_MATMUL:
        return (x[..., None, :] * weights[..., None, :, :].astype(jnp.float32)).sum(-1)[None]
    by_row, stack = (x[:, None], weights[None]) if x.ndim == 2 else (x.swapaxes(0, 1), weights)
    if matmul_few_rows.suits(by_row, stack, exact):
        parts = matmul_few_rows.few_rows_matmul(by_row, stack, exact=exact, interpret=interpret)
        return parts[:, :, 0] if x.ndim == 2 else parts.swapaxes(1, 2)
    terms = []
    for _ in range(3 if exact else 1):
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = x - terms[-1]
    stacked = jnp.stack(terms).astype(jnp.bfloat16)
    return jnp.einsum("t...mk,...nk->t...mn", stacked, weights, preferred_element_type=jnp.float32)


def _backend(name: str, interpret: bool) -> Backend:
    def bound(operation: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(operation, interpret=interpret)

    return dataclasses.replace(
        xla.BACKEND,
        name=name,
        matmul=bound(matmul),
        experts=bound(experts),
        fused=Fused(bound(matmul_in_parts), bound(joined_experts)),
        add_norm=bound(add_norm),
        route=bound(route),
        select=bound(select),
        attend=bound(attend),
        attention_options=ATTENTION_OPTIONS,
        fastest_activations=fastest_activations,
        page_layout=page_layout,
        arrange=arrange,
        traits=_TRAITS,
        require=bound(require),
    )


BACKENDS = {"pallas": _backend("pallas", interpret=False), "interpret": _backend("interpret", interpret=True)}
