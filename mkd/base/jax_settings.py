"""mkd computes under JAX settings of its own, and puts the user's back afterwards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

from mkd.base.compilation_cache import on_disk

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@contextlib.contextmanager
def _arithmetic() -> Iterator[None]:
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
        jax.threefry_partitionable(True),
    ):
        yield


def traceable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that may be called inside a user's `jit`: only what changes its arithmetic is set."""

    @functools.wraps(function)
    def with_own_settings(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with _arithmetic():
            return function(*arguments, **keywords)

    return with_own_settings


def reading(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that only fetches results from a device."""
    return jax.transfer_guard("allow")(function)


def standalone(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that compiles and runs its own work."""

    @functools.wraps(function)
    def with_own_settings(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with (
            _arithmetic(),
            # Unwritten slots hold NaN, masks hold infinity, and a faulted row is a value and no exception.
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
            jax.set_mesh(None),
            on_disk(),
        ):
            return function(*arguments, **keywords)

    return with_own_settings
