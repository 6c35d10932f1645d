"""mkd computes under JAX settings of its own, and puts the user's back afterwards."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from mkd.base.cache_folder import on_disk

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Each of JAX's settings, with the values that mkd can work under. The first is the one that it sets.
_ARITHMETIC: dict[str, tuple[Any, ...]] = {
    "enable_x64": (False,),
    "numpy_dtype_promotion": ("standard",),
    "numpy_rank_promotion": ("allow",),
    "default_matmul_precision": (None,),
    "threefry_partitionable": (True,),
}
_EXECUTION: dict[str, tuple[Any, ...]] = {
    # Unwritten slots hold NaN, masks hold infinity, and a faulted row is a value and no exception.
    "debug_nans": (False,),
    "debug_infs": (False,),
    "disable_jit": (False,),
    "transfer_guard_host_to_device": ("allow", None),
    "transfer_guard_device_to_device": ("allow", None),
    "transfer_guard_device_to_host": ("allow", None),
}


def _under(
    settings: dict[str, tuple[Any, ...]], function: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def with_own_settings(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with contextlib.ExitStack() as stack:
            for name, values in settings.items():
                # Only those that differ, since entering them all would slow a small model's step.
                if getattr(jax.config, f"jax_{name}") not in values:
                    stack.enter_context(getattr(jax, name)(values[0]))
            return function(*arguments, **keywords)

    return with_own_settings


def traceable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that may be called inside a user's `jit`: only what changes its arithmetic is set."""
    return _under(_ARITHMETIC, function)


def reading(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that only fetches results from a device."""
    return _under(_EXECUTION, function)


def running(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that runs its own work, and sees to the compilation cache itself."""

    @functools.wraps(function)
    def outside_any_mesh(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with jax.set_mesh(None) if has_mesh else contextlib.nullcontext():
            return function(*arguments, **keywords)

    return _under(_ARITHMETIC | _EXECUTION, outside_any_mesh)


def standalone(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that compiles and runs its own work."""
    return running(on_disk()(function))
