"""Backends as values, and one signature for each operation. Matrices and pages name their own backend."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mkd.backends import native, xla
from mkd.backends.backend import Backend, Declined
from mkd.backends.composed import experts_by_tiles, with_key_centre_added
from mkd.base import validate
from mkd.errors import OptionError, warn_once
from mkd.formats import Matrix, Pages, Rows, kv_format

__all__ = ["Backend", "Declined", "get"]

NAMES = ("pallas", "interpret", "native", "xla")
_WITHOUT_PALLAS = {"native": native.BACKEND, "xla": xla.BACKEND}
_OLDEST_JAX_FOR_PALLAS = (0, 11, 2)
_ONE_BACKEND = "a layer's expert_gate, expert_up and expert_down must have one backend"


def get(name: str | Backend) -> Backend:
    """The built-in backend of this name. A backend itself is returned as it is."""
    if isinstance(name, Backend):
        return name
    name = validate.choice("backend", name, NAMES)
    if name in _WITHOUT_PALLAS:
        return _WITHOUT_PALLAS[name]
    if jax.__version_info__ < _OLDEST_JAX_FOR_PALLAS:
        raise OptionError(f"the Pallas kernels need JAX 0.11.2 (Python 3.12) or later, not {jax.__version__}")
    from mkd.backends import hopper  # Mosaic GPU is slow to import, and absent from older JAX

    return hopper.BACKENDS[name]


def label(backend: Backend) -> str | Backend:
    """What a matrix holds: as with formats, a built-in backend goes by its name."""
    is_built_in = not backend.base and backend.name in NAMES and get(backend.name) is backend
    return backend.name if is_built_in else backend


def resolve(choice: str | Backend, devices: Sequence[Any]) -> Backend:
    """The backend to use on `devices`. Any choice but "auto" either works or raises."""
    if choice != "auto":
        backend = get(choice)
        backend.require(devices)
        return backend
    try:
        return resolve("native" if devices[0].platform == "cpu" else "pallas", devices)
    except OptionError as error:
        warn_once(f"using plain JAX, which is much slower, because {error}")
        return xla.BACKEND


def _needs_ordering(matrix: Matrix) -> bool:
    return matrix.order is not None and not get(matrix.backend).reads_column_order


def matmul(x: Array, matrix: Matrix) -> Array:
    if matrix.order is not None and _needs_ordering(matrix):
        x, matrix = jnp.take_along_axis(x, matrix.order, axis=-1), matrix.replace(order=None)
    return get(matrix.backend).matmul(x, matrix)


def matmul_in_parts(x: Array, matrix: Matrix) -> Array:
    """[parts, M, N], which add up to the product."""
    in_parts = get(matrix.backend).matmul_in_parts
    return in_parts(x, matrix) if in_parts and not _needs_ordering(matrix) else matmul(x, matrix)[None]


def experts(x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, gate_weights: Array) -> Array:
    if not gate.backend == up.backend == down.backend:
        raise OptionError(_ONE_BACKEND)
    if any(map(_needs_ordering, (gate, up, down))):  # each expert has an order of its own
        return experts_by_tiles(matmul, x, gate, up, down, chosen, gate_weights)
    return get(gate.backend).experts(x, gate, up, down, chosen, gate_weights)


def joined_experts(
    x: Array, gate_up: Matrix, down: Matrix, chosen: Array, gate_weights: Array, count: int
) -> Array:
    """`count` is the number of experts on all devices, which tells a backend how many rows to expect."""
    multiply = get(gate_up.backend).joined_experts
    if not multiply or gate_up.backend != down.backend:
        raise OptionError(_ONE_BACKEND)
    return multiply(x, gate_up, down, chosen, gate_weights, count)


def write(pages: Pages, page_ids: Array, slots: Array, x: Array) -> tuple[Pages, Array]:
    return get(pages.backend).write(pages, page_ids, slots, pages.format.before_storing(x))


def _as_taken(keys: Pages, values: Pages | int, rows: Rows) -> tuple[Pages, Pages | int, Rows]:
    backend = get(keys.backend)
    if rows.key_centre is None or backend.adds_key_centres:
        return keys, values, rows
    assert isinstance(values, Pages)
    return with_key_centre_added(keys, values, rows, kv_format(backend.wide_format), backend.page_layout)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Array:
    return get(keys.backend).attend(q, *_as_taken(keys, values, rows), scale)


def attend_selected(
    q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float
) -> Array:
    return get(latents.backend).attend_selected(q, latents, value_width, slots, counts, scale)


def attend_share(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> tuple[Array, Array]:
    return get(keys.backend).attend_share(q, *_as_taken(keys, values, rows), scale)


def attend_selected_share(
    q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float
) -> tuple[Array, Array]:
    return get(latents.backend).attend_selected_share(q, latents, value_width, slots, counts, scale)


def select(
    q: Array, head_weights: Array, keys: Pages, table: Array, visible: Array, top_k: int
) -> tuple[Array, Array]:
    return get(keys.backend).select(q, head_weights, keys, table, visible, top_k)
