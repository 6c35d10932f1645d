"""The CPU backend: C++ kernels through `jax.ffi`. Signatures are those of `mkd.backends.xla`.

Every sum here has one order, so a row's result does not depend on its batch or on chunking.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.activation import SILU, Activation
from mkd.backends import composed
from mkd.backends.attention import attend_gathered
from mkd.backends.backend import Backend, Declined, Traits
from mkd.backends.native import build
from mkd.backends.native.arena import ArenaSlice
from mkd.backends.native.panels import in_panels
from mkd.base import naming
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, Rows, WeightFormat
from mkd.formats.kv import BF16_KV, F32_KV, FP8_KV, INT4_KV, INT8_KV
from mkd.formats.pages import ATTENTION_OPTIONS
from mkd.formats.weights import E2m1, Fp8, Int8, Integer

# The values of `Format` in tile.h.
_WEIGHT_CODES = {"f32": 0, "bf16": 1, "fp8": 2, "int4": 3, "int8": 4, "uint4": 5, "nvfp4": 8, "mxfp4": 9}
_ACTIVATION_CODES = {"f32": 0, "bf16": 1, "fp8": 2, "int8": 4, "int8_bounded": 6}
_SCALE_CODES = {"float32": 0, "bfloat16": 1, "uint8": 2, "float16": 7}
_KV_CODES = {F32_KV: 0, BF16_KV: 1, FP8_KV: 2, INT4_KV: 3, INT8_KV: 4}


def require(devices: Sequence[Any]) -> None:
    if devices[0].platform != "cpu":
        raise OptionError(f"the native backend runs on CPUs, and the device is {devices[0].device_kind}")
    build.load()


def fastest_activations(format: WeightFormat, phase: str, platform: str) -> str:
    if isinstance(format, Fp8) and build.load().has_bf16_dot:
        return "bf16"
    if isinstance(format, Int8) and build.load().bytes_need_bounds:
        return "int8_bounded"
    return "int8" if isinstance(format, Integer | E2m1) else "f32"


def arrange(matrix: Matrix) -> Matrix:
    # A matrix that would need padding keeps its size, and is laid out on each use instead.
    return _in_panels(matrix) if matrix.shape[-2] % build.load().panel == 0 else matrix


def page_layout(name: str, format: KvFormat) -> tuple[Any, bool]:
    # Vector lanes run over tokens when scoring, and over columns when mixing values.
    return format.arrays["codes"].dtype, name == "keys"


def _code(codes: dict[Any, int], format: Any) -> int:
    if format not in codes:
        raise Declined(f"it has no {format} kernels")
    return codes[format]


def _in_panels(matrix: Matrix) -> Matrix:
    _code(_WEIGHT_CODES, matrix.format)
    if matrix.format == "int8" and matrix.shape[-1] % 4:
        raise Declined(f"it reads int8 weights four columns at a time, and these have {matrix.shape[-1]}")
    return in_panels(matrix, build.load().panel)


def _layout(pages: Pages) -> list[int]:
    return [_code(_KV_CODES, pages.format.stored_as), pages.transposed]


def _kernel(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    build.load()

    def call(*arguments: Array, **attributes: Any) -> Any:
        with naming.instruction(name):
            return jax.ffi.ffi_call(f"mkd_{name}", results, **options)(*arguments, **attributes)

    return call


def _call(name: str, shape: tuple[int, ...], *arguments: Array, **attributes: Any) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return _kernel(name, result, vmap_method="sequential")(*arguments, **attributes)


def _third_array(matrix: Matrix) -> str:
    return next((name for name in ("gain", "divisor") if name in matrix.arrays), "zeros")


def _operands(*matrices: Matrix) -> list[Array]:
    """The line at which each matrix's arrays start in their buffers, and then those buffers.

    The codes stand in for an array that a format lacks.
    """
    arrays = [m.arrays.get(name, m.codes) for m in matrices for name in ("codes", "scales", _third_array(m))]
    lines = jnp.array([array.line if isinstance(array, ArenaSlice) else 0 for array in arrays], jnp.uint32)
    return [lines, *(array.memory if isinstance(array, ArenaSlice) else array for array in arrays)]


def _spec(matrix: Matrix) -> np.ndarray:
    formats = _code(_WEIGHT_CODES, matrix.format), _code(_ACTIVATION_CODES, matrix.activations)
    scales = _SCALE_CODES["float32" if matrix.scales is None else matrix.scales.dtype.name]
    stack = math.prod(matrix.shape[:-2]), *matrix.shape[-2:]
    return np.array([*formats, scales, *stack, *matrix.block, "divisor" in matrix.arrays], np.int64)


def _require_shapes(holds: bool, operation: str, *operands: Any) -> None:
    """The kernels trust their shapes, so a mismatch must stop here."""
    if not holds:
        raise ValueError(f"{operation} cannot take shapes {', '.join(str(x.shape) for x in operands)}")


def empty(shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """An array with whatever its memory held. The side effect keeps XLA from merging two such calls."""
    return _kernel("empty", jax.ShapeDtypeStruct(shape, dtype), has_side_effect=True)()


def exp(x: Array) -> Array:
    return _call("exp", x.shape, x)


def row_sum(x: Array) -> Array:
    return _call("row_sum", (*x.shape[:-1], 1), x)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    _require_shapes(gain.shape == x.shape[-1:], "rms_norm", x, gain)
    return _call("rms_norm", x.shape, x, gain, eps=np.float32(eps))


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    _require_shapes(
        cos.shape == sin.shape and len(x) == len(cos) and 2 * cos.shape[-1] <= x.shape[2], "rotate", x, cos
    )
    return _call("rotate", x.shape, x, cos, sin, interleaved=interleaved)


def write(pages: Pages, page_ids: Array, slots: Array, x: Array) -> tuple[Pages, Array]:
    _require_shapes(x.shape == (len(page_ids), pages.data.shape[1], pages.width), "write", pages.data, x)
    layout, names = np.array(_layout(pages), np.int64), sorted(pages.arrays)
    arrays = [pages.arrays[name] for name in names]
    results = [jax.ShapeDtypeStruct((), jnp.int32), *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)]
    aliases = {3 + index: 1 + index for index in range(len(arrays))}
    saturated, *written = _kernel("write", results, input_output_aliases=aliases)(
        x, page_ids, slots, *arrays, layout=layout, scale=np.float32(pages.scale)
    )
    return pages.replace(arrays=dict(zip(names, written, strict=True))), saturated


def matmul(x: Array, matrix: Matrix) -> Array:
    *batch, rows, columns = matrix.shape
    _require_shapes(x.shape[:-2] == tuple(batch) and x.shape[-1] == columns, "matmul", x, matrix)
    panels = _in_panels(matrix)
    stacked = x.reshape(-1, *x.shape[-2:])
    shape = (*stacked.shape[:2], panels.shape[-2])
    product = _call("matmul", shape, stacked, *_operands(panels), spec=_spec(panels))
    return product[..., :rows].reshape(*x.shape[:-1], rows)


def experts(
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation = SILU,
) -> Array:
    count, hidden, width = down.shape
    matrices_fit = gate.shape == up.shape == (count, width, hidden)
    rows_fit = x.shape == (len(chosen), hidden) and chosen.shape == gate_weights.shape
    _require_shapes(matrices_fit and rows_fit, "experts", x, gate, up, down, chosen, gate_weights)
    gate, up, down = _in_panels(gate), _in_panels(up), _in_panels(down)
    operands = (x, chosen, gate_weights, *_operands(gate, up, down))
    specs = {"gate_spec": _spec(gate), "up_spec": _spec(up), "down_spec": _spec(down)}
    bounds = np.array([activation.clamp or 0, activation.gate_cap or 0, activation.up_cap or 0], np.float32)
    mixed = _call("experts", (len(x), down.shape[1]), *operands, **specs, bounds=bounds)
    return mixed[:, :hidden]


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Any:
    if rows.selected:
        return attend_gathered(attend, q, keys, values, rows, scale)
    value_pages, width = (keys, values) if isinstance(values, int) else (values, values.width)
    heads_fit = q.shape[3] == keys.width and q.shape[2] % keys.data.shape[1] == 0
    pages_fit = keys.data.shape[:2] == value_pages.data.shape[:2] and keys.page_size == value_pages.page_size
    cached = [one.arrays.get(name, one.data) for one in (keys, value_pages) for name in ("codes", "scales")]
    operands = q, *cached, rows.pages
    _require_shapes(heads_fit and pages_fit and len(q) == len(rows.pages), "attend", *operands)
    windows = spans = jnp.zeros(0, jnp.int32)
    if rows.windows is not None:
        _require_shapes(rows.windows.shape == rows.starts.shape, "attend", rows.windows, rows.starts)
        windows = rows.windows
    if rows.spans is not None:
        _require_shapes(rows.spans.shape == (*q.shape[:2], 2), "attend", rows.spans, q)
        spans = rows.spans
    centre = []
    if rows.key_centre is not None and rows.entries is not None:
        centre = [rows.entries, *jax.tree.leaves(rows.key_centre)]
        shapes = [rows.pages.shape, *[(keys.data.shape[1], keys.width)] * 3]
        _require_shapes([array.shape for array in centre] == shapes, "attend", *centre)
        centre[1] /= keys.scale
    results = tuple(jax.ShapeDtypeStruct(q.shape[:3] + last, jnp.float32) for last in ((width,), ()))
    mixed, logsumexp = _kernel("attend", results, vmap_method="sequential")(
        *(*operands, rows.starts, rows.counts, windows, spans, *centre),
        layout=np.array([*_layout(keys), *_layout(value_pages)], np.int64),
        score_scale=np.float32(scale * keys.scale),
        value_scale=np.float32(value_pages.scale),
    )
    return (mixed, logsumexp) if rows.logsumexp else mixed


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
    operands = states, sources, targets, counts, q, k, v, log_decay, beta
    (_, heads, key_dim, value_dim), by_head = states.shape, beta.shape
    rows_fit = sources.shape == targets.shape == counts.shape == by_head[:1] and by_head[2:] == (heads,)
    vectors_fit = q.shape == k.shape == (*by_head, key_dim) and v.shape == (*by_head, value_dim)
    decays_fit = log_decay.shape in (k.shape, (*by_head, 1))
    _require_shapes(rows_fit and vectors_fit and decays_fit, "delta_rule", *operands)
    results = tuple(jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (v, states))
    return _kernel("delta_rule", results, input_output_aliases={0: 1})(*operands)


def reads_arena(backend: Backend) -> bool:
    """Only these kernels can find a matrix in an arena."""
    return backend.matmul is matmul and backend.experts is experts


BACKEND = Backend(
    name="native",
    matmul=matmul,
    experts=experts,
    write=write,
    attend=attend,
    attention_options=ATTENTION_OPTIONS,
    route=functools.partial(composed.route_by_sorting, exp, row_sum),
    select=functools.partial(composed.select_by_blocks, matmul, row_sum),
    delta_rule=delta_rule,
    sinkhorn=functools.partial(composed.sinkhorn_by_sweeps, exp, row_sum),
    rms_norm=rms_norm,
    add_norm=functools.partial(composed.add_then_norm, rms_norm),
    rotate=rotate,
    exp=exp,
    row_sum=row_sum,
    fastest_activations=fastest_activations,
    page_layout=page_layout,
    empty=empty,
    arrange=arrange,
    traits=Traits(rounds_all_reduces=False),
    require=require,
)
