"""One signature per operation. Matrices and pools name the backend that they were laid out for."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from mkd.backends import native, xla
from mkd.errors import MkdWarning, OptionError
from mkd.formats.kv import Pages, Rows
from mkd.formats.weights import Matrix

BACKENDS = ("auto", "pallas", "interpret", "native", "xla")
HOPPER_BACKENDS = ("pallas", "interpret")
_OLDEST_JAX_FOR_PALLAS = (0, 11, 2)

_notices_given: set[str] = set()


def backend(name: str) -> Any:
    """The functions of `mkd.backends.xla`, as `name` implements them."""
    if name in HOPPER_BACKENDS:
        from mkd.backends import hopper  # Mosaic GPU is slow to import, and absent from older JAX

        return hopper.Hopper(interpret=name == "interpret")
    return {"native": native, "xla": xla}[name]


def notify_once(message: str) -> None:
    if message not in _notices_given:
        _notices_given.add(message)
        warnings.warn(message, MkdWarning, stacklevel=2)


def resolve(name: str, devices: Sequence[Any]) -> str:
    """The backend to use on `devices`. One asked for by name either works or raises."""
    if name != "auto":
        _require(name, devices)
        return name
    fastest = "native" if devices[0].platform == "cpu" else "pallas"
    try:
        _require(fastest, devices)
    except OptionError as error:
        notify_once(f"using plain JAX, which is much slower, because {error}")
        return "xla"
    return fastest


def _require(name: str, devices: Sequence[Any]) -> None:
    device = devices[0]
    if name in ("native", "interpret") and device.platform != "cpu":
        raise OptionError(f"the {name} backend runs on CPUs, and the device is {device.device_kind}")
    if name == "native":
        native.build.load()
    if name in HOPPER_BACKENDS and jax.__version_info__ < _OLDEST_JAX_FOR_PALLAS:
        raise OptionError(f"the Pallas kernels need JAX 0.11.2 (Python 3.12) or later, not {jax.__version__}")
    if name == "interpret" and len(devices) > 1:
        raise OptionError("the interpret backend runs on one device, as JAX's interpreter does")
    if name == "pallas" and getattr(device, "compute_capability", None) != "9.0":
        raise OptionError(f"the Pallas kernels need a Hopper GPU, and the device is {device.device_kind}")


def matmul(x: Array, matrix: Matrix) -> Array:
    return backend(matrix.backend).matmul(x, matrix)


def experts(x: Array, gate: Matrix, up: Matrix, down: Matrix, chosen: Array, shares: Array) -> Array:
    return backend(gate.backend).experts(x, gate, up, down, chosen, shares)


def write(pages: Pages, page_ids: Array, slots: Array, x: Array) -> tuple[Pages, Array]:
    return backend(pages.backend).write(pages, page_ids, slots, x)


def attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Array:
    return backend(keys.backend).attend(q, keys, values, rows, scale)


def attend_selected(
    q: Array, latents: Pages, value_width: int, slots: Array, counts: Array, scale: float
) -> Array:
    return backend(latents.backend).attend_selected(q, latents, value_width, slots, counts, scale)
