"""Runs a kernel interpreted, emulated or on a GPU. Importing this skips the test module on too old a JAX."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

jax = pytest.importorskip("jax", minversion="0.11.2")

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # noqa: E402

from tests.kernels.emulation import emulating  # noqa: E402


@contextlib.contextmanager
def no_races():
    """Fail unless at least one kernel is interpreted inside the block and none of them races.

    JAX 0.11 only prints a race, and forgets it at the next launch, so every launch's detector is kept.
    """
    detectors = []
    make_detector = gpu_callbacks.GPURaceDetectionState

    def make_and_keep(*args, **kwargs):
        detectors.append(make_detector(*args, **kwargs))
        return detectors[-1]

    try:
        with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", make_and_keep):
            yield
            jax.effects_barrier()
    finally:
        # A kernel that raised leaves state behind that would fail the next test too.
        gpu_callbacks.reset_gpu_interpret_mode_state()
    assert detectors, "no kernel was interpreted"
    assert not any(detector.races_found for detector in detectors), "the interpreter found a race"


@contextlib.contextmanager
def _emulated():
    with emulating() as launches:
        yield
    assert launches, "no kernel was emulated"


def _on_a_hopper_gpu():
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Runner:
    """Call it as `run(kernel, *arrays, **options)`, or use mkd with `run.backend` inside `run.kernels()`."""

    backend: str
    kernels: Callable[[], contextlib.AbstractContextManager]

    def __call__(self, kernel, *args, **options):
        if self.backend == "interpret":
            options["interpret"] = True
        with self.kernels():
            return jax.block_until_ready(jax.jit(lambda *a: kernel(*a, **options))(*args))


run_interpreted = Runner("interpret", no_races)
run_emulated = Runner("pallas", _emulated)
run_on_gpu = Runner("pallas", _on_a_hopper_gpu)


def after_zeros(count, array):
    """`array` after so many entries of zeros along its first axis, on the device.

    The system backs none of the zeros with memory, and a CPU device takes an aligned array without a copy.
    """
    size = (count + len(array)) * array[0].nbytes
    memory = np.zeros(size + 64, np.uint8)
    padded = memory[-memory.ctypes.data % 64 :][:size].view(array.dtype).reshape(-1, *array.shape[1:])
    padded[count:] = array
    return jax.device_put(padded, may_alias=True)


def runs(interpreted=(), emulated=()):
    """Gives a test the argument `run`, so that one case serves all three. None leaves the interpreter out.

    The arguments are further marks.
    """
    runners = [
        pytest.param(run_emulated, id="emulated", marks=[pytest.mark.emulated, *emulated]),
        pytest.param(run_on_gpu, id="gpu", marks=pytest.mark.gpu),
    ]
    if interpreted is not None:
        runners.insert(0, pytest.param(run_interpreted, id="interpreted", marks=interpreted))
    return pytest.mark.parametrize("run", runners)


everywhere = runs()
emulated_and_on_gpu = runs(interpreted=None)
