"""Backends as values, and one signature for each operation. Matrices and pages carry their own backend."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mkd.backends import native, xla
from mkd.backends.backend import Backend, Declined
from mkd.base import validate
from mkd.errors import OptionError, warn_once
from mkd.formats import Matrix, Simulated
from mkd.formats.activations import round_activations

__all__ = ["Backend", "Declined", "get"]

NAMES = ("pallas", "interpret", "native", "xla")
_WITHOUT_PALLAS = {"native": native.BACKEND, "xla": xla.BACKEND}
_OLDEST_JAX_FOR_PALLAS = (0, 11, 2)


def get(name: str | Backend) -> Backend:
    """The built-in backend of this name. A backend itself is returned as it is."""
    if isinstance(name, Backend):
        return name
    name = validate.choice("backend", name, NAMES)
    if name in _WITHOUT_PALLAS:
        return _WITHOUT_PALLAS[name]
    if jax.__version_info__ < _OLDEST_JAX_FOR_PALLAS:
        raise OptionError(f"the Pallas kernels need JAX 0.11.2 (Python 3.12) or later, not {jax.__version__}")
    from mkd.backends import pallas  # Mosaic GPU is slow to import, and absent from older JAX

    return pallas.BACKENDS[name]


def kernels_in_words(backend: Backend) -> str | None:
    """Which of the Pallas kernels' code the backend runs, if it runs any on a GPU."""
    if backend.root.name != "pallas":
        return None
    from pallas_kernels import cards

    return str(cards.current())


def is_built_in(backend: Backend) -> bool:
    return not backend.base and backend.name in NAMES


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


def matmul(x: Array, matrix: Matrix) -> Array:
    """On the matrix's backend."""
    if needs_prepared_input(matrix):
        if isinstance(matrix.activations, Simulated):
            x = round_activations(x, matrix.activations)
            matrix = matrix.replace(activations=matrix.backend.traits.wide_format)
        if matrix.order is not None:
            x = jnp.take_along_axis(x, matrix.order, axis=-1)
            matrix = matrix.replace(order=None)
    return matrix.backend.matmul(x, matrix)


def needs_prepared_input(matrix: Matrix) -> bool:
    """Whether its input must be simulated, or put in the order of its columns, before its backend sees it."""
    is_special = matrix.order is not None or isinstance(matrix.activations, Simulated)
    return is_special and not matrix.backend.traits.prepares_inputs
