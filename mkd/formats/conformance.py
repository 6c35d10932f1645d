"""Whether a user's format does what it declares, found by tracing it before anything is loaded."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mkd.errors import OptionError
from mkd.formats.interface import Format, KvFormat, Stored

_NOT_TRACEABLE = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


def check_declaration(format: Format) -> None:
    kind = type(format).__name__
    if not isinstance(getattr(format, "name", None), str):
        raise OptionError(f"the format {kind} needs a name")
    if type(format).__hash__ is None:
        raise OptionError(f"the format {format} must be hashable; if it is a dataclass, make it frozen")
    arrays = format.arrays
    if not isinstance(arrays, Mapping) or not all(isinstance(one, Stored) for one in arrays.values()):
        raise OptionError(f"the arrays of {format} must be a dictionary of mkd.formats.Stored")
    if "codes" not in arrays or arrays["codes"].rows != 1 or not arrays["codes"].columns:
        raise OptionError(f"{format} needs an array named codes, with rows=1 and a number of columns")
    if isinstance(format, KvFormat) and any(stored.rows != 1 for stored in arrays.values()):
        raise OptionError(f"the arrays of {format} must have rows=1, since each token is cached alone")


@functools.cache
def check_round_trip(format: Format, shape: tuple[int, ...]) -> None:
    values, declared = jax.ShapeDtypeStruct(shape, jnp.float32), format.abstract(shape)
    try:
        # Lambdas, since JAX would recognise an equal method and answer from its cache.
        encoded = jax.eval_shape(lambda values: format.encode(values), values)
        if _described(encoded) != _described(declared):
            raise OptionError(
                f"for values of shape {shape}, {format} declares {_described(declared)}, "
                f"but encodes them as {_described(encoded)}"
            )
        decoded = jax.eval_shape(lambda arrays: format.decode(arrays), declared)
    except _NOT_TRACEABLE:
        raise OptionError(
            f"{format} needs concrete values; write it in jax.numpy, or wrap it in jax.pure_callback"
        ) from None
    if _described(decoded) != _described(values):
        raise OptionError(f"{format} must decode to {_described(values)}, not {_described(decoded)}")


def _described(arrays: Any) -> Any:
    return jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", arrays)
