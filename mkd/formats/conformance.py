"""Whether a user's format does what it declares, found by tracing and trying it before anything is loaded."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mkd.errors import OptionError, first_line
from mkd.formats.interface import Format, KvFormat, Stored
from mkd.formats.kv import F32_KV, KV_FORMATS
from mkd.formats.simulated import Simulated, SimulatedKv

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
    except OptionError:
        raise
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise OptionError(
            f"{format} fails on values of shape {shape} ({type(error).__name__}: {first_line(error)})"
        ) from error
    if _described(decoded) != _described(values):
        raise OptionError(f"{format} must decode to {_described(values)}, not {_described(decoded)}")


@functools.cache
def check_kv_format(format: KvFormat, name: str, heads: int, width: int) -> None:
    format.require_whole_blocks(f"a vector of {name}", (width,))
    if format in KV_FORMATS.values() or format.cache_policy:
        return
    check_round_trip(format, (1, heads, width))
    # As a step writes them, and as the handoff does.
    for shape in ((4, max(heads, 2), width), (2, max(heads, 2), 4, width)):
        check_round_trip(format, shape)
        _check_vectors_stand_alone(format, shape)


@functools.cache
def check_activations(simulated: Simulated, width: int) -> None:
    format = SimulatedKv(simulated, F32_KV)  # which has the same contract
    check_round_trip(format, (4, width))
    _check_vectors_stand_alone(format, (4, width))


def _check_vectors_stand_alone(format: KvFormat, shape: tuple[int, ...]) -> None:
    """Otherwise a request's output would depend on its neighbours, and on what padding holds."""
    dice = np.random.default_rng(0)
    sample, others = dice.normal(size=(2, *shape)).astype(np.float32)
    round_trip = jax.jit(lambda values: format.decode(format.encode(values)))

    def run(values: np.ndarray) -> np.ndarray:
        with jax.core.eval_context():  # this may be called inside a user's `jit`
            return np.asarray(round_trip(values))

    if not np.isfinite(wanted := run(sample)).all():
        raise OptionError(f"{format} gives values that are not finite, from ordinary ones")
    for kept in ((0,) * (len(shape) - 1), (-1,) * (len(shape) - 1)):
        changed = others * 37 + 5
        changed[kept] = sample[kept]
        if not np.array_equal(run(changed)[kept], wanted[kept]):
            raise OptionError(
                f"{format} rounds a vector differently beside other vectors; a format of KV or activations "
                "may mix only the last axis, since the others hold other requests"
            )


def _described(arrays: Any) -> Any:
    return jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", arrays)
