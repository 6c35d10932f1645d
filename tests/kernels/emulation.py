"""Makes JAX, on a CPU, compile each Mosaic GPU kernel for a card and run its PTX in `tests.emulator`.

    with emulating():
        result = jax.block_until_ready(pallas_kernels.matmul(x, weights, scales))

Only the lowering for CPUs is replaced, so what is traced is what a GPU would get. XLA's own operations
around the kernels run on the CPU.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas import mpmd

from mkd.backends import pallas
from mkd.bench.launches.target import TARGETS, lowering_for
from tests.emulator import Kernel, KernelFault
from tests.kernels.compiling import devices_of, ptx_and_host_code

_lower_for_the_interpreter = mpmd._mpmd_map_fallback_lowering
_PALLAS_ON_ANY_DEVICE = dataclasses.replace(pallas.BACKENDS["pallas"], require=lambda devices: None)

# Compiled programs outlive an `emulating` block in jit's cache, so they report here and not to that block.
_launches: collections.Counter[str] = collections.Counter()
_errors: list[Exception] = []

# JAX 0.11 calls back on a thread that flushes subnormals to zero, as would any thread started from it.
_with_subnormals = ThreadPoolExecutor(1)
_with_subnormals.submit(int).result()


@contextlib.contextmanager
def emulating(card: str = "h100") -> Iterator[collections.Counter[str]]:
    """Yields the launches so far, by kernel. Inside it, mkd's `backend="pallas"` takes a CPU."""
    devices_of(card)  # skips the test without the extra
    _launches.clear()
    _errors.clear()
    try:
        with (
            mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", functools.partial(_lower, card)),
            lowering_for(card),
            mock.patch.dict(pallas.BACKENDS, pallas=_PALLAS_ON_ANY_DEVICE),
        ):
            yield _launches
    finally:
        if _errors:  # XLA keeps only a callback's message, and no one may have asked for its result
            raise _errors[0] from None


def _lower(card: str, context: Any, *operands: Any, **parameters: Any) -> Any:
    if parameters["interpret"]:
        return _lower_for_the_interpreter(context, *operands, **parameters)
    inputs, outputs = context.avals_in, context.avals_out
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
    with ThreadPoolExecutor(1) as outside_this_trace:
        launch = functools.partial(mpmd.mpmd_map_p.bind, **parameters)
        code = outside_this_trace.submit(ptx_and_host_code, card, launch, *shapes).result()
    kernel = Kernel(*code, len(inputs) + len(outputs))
    if kernel.launch.shared_bytes > TARGETS[card].shared_kib * 1024:
        raise KernelFault(f"the {card} refuses {kernel.name}'s {kernel.launch.shared_bytes} shared bytes")
    run = functools.partial(_run, kernel, outputs, dict(parameters["input_output_aliases"]))
    return callback.emit_python_callback(
        context, run, None, operands, inputs, outputs, has_side_effect=False, returns_token=False
    )[0]


def _run(
    kernel: Kernel, outputs: list[Any], aliases: dict[int, int], *inputs: np.ndarray
) -> list[np.ndarray]:
    _launches[kernel.name] += 1
    try:
        sizes = [out.size * out.dtype.itemsize for out in outputs]
        results = _with_subnormals.submit(kernel.run, list(map(_as_bytes, inputs)), sizes, aliases).result()
    except Exception as error:
        _errors.append(error)
        raise
    return [result.view(out.dtype).reshape(out.shape) for result, out in zip(results, outputs, strict=True)]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """As a GPU holds it. NumPy gives each 4-bit value a byte."""
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return flat[::2] & 15 | flat[1::2] << 4 if jax.dtypes.itemsize_bits(array.dtype) == 4 else flat
