"""Runs a kernel in the interpreter or on a GPU. Importing this skips the test module on too old a JAX."""

import contextlib
from unittest import mock

import pytest

jax = pytest.importorskip("jax", minversion="0.11.2")

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # noqa: E402


def has_hopper_gpu():
    device = jax.devices()[0]
    return device.platform == "gpu" and device.compute_capability == "9.0"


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


def run_interpreted(kernel, *args, **options):
    with no_races(), jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(jax.jit(lambda *a: kernel(*a, **options, interpret=True))(*args))


def run_on_gpu(kernel, *args, **options):
    if not has_hopper_gpu():
        pytest.skip("needs a Hopper GPU")
    return jax.block_until_ready(jax.jit(lambda *a: kernel(*a, **options))(*args))


# Gives a test the argument `run(kernel, *arrays, **options)`, so that one case serves both places.
interpreted_and_on_gpu = pytest.mark.parametrize(
    "run",
    [
        pytest.param(run_interpreted, id="interpreted"),
        pytest.param(run_on_gpu, id="gpu", marks=pytest.mark.gpu),
    ],
)
