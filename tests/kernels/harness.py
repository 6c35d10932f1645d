"""Runs a kernel interpreted, emulated or on a GPU. Importing this skips the test module on too old a JAX."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

jax = pytest.importorskip("jax", minversion="0.11.2")

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # noqa: E402

from mkd.bench.launches.target import TARGETS, lowering_for  # noqa: E402
from pallas_kernels import cards  # noqa: E402
from tests.kernels.emulation import emulating  # noqa: E402

OLDER_CARDS = ("a100", "l4")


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
def _emulated(card):
    with emulating(card) as launches:
        yield launches
    assert launches, "no kernel was emulated"


def _on_this_gpu():
    if not cards.runs_kernels(jax.devices()[0]):
        pytest.skip("needs an Ampere GPU or a later one")
    return contextlib.nullcontext()


def _on_this_gpu_as(card):
    """A later GPU has every instruction of an earlier one's kernels."""
    _on_this_gpu()
    here, target = cards.current(), TARGETS[card]
    if here.capability <= target.capability or here.shared_bytes < target.shared_kib * 1024:
        pytest.skip(f"needs a GPU that is later than the {card}, and has as much shared memory")
    return lowering_for(card)


@dataclass(frozen=True)
class Runner:
    """Call it as `run(kernel, *arrays, **options)`, or use mkd with `run.backend` inside `run.kernels()`."""

    backend: str
    kernels: Callable[[], contextlib.AbstractContextManager]
    is_on_gpu: bool = False

    def __call__(self, kernel, *args, **options):
        if self.backend == "interpret":
            options["interpret"] = True
        with self.kernels():
            return jax.block_until_ready(jax.jit(lambda *a: kernel(*a, **options))(*args))


run_interpreted = Runner("interpret", no_races)
run_emulated_on = {card: Runner("pallas", functools.partial(_emulated, card)) for card in TARGETS}
run_emulated = run_emulated_on["h100"]
run_on_gpu = Runner("pallas", _on_this_gpu, is_on_gpu=True)
run_on_gpu_as = {
    card: Runner("pallas", functools.partial(_on_this_gpu_as, card), is_on_gpu=True) for card in OLDER_CARDS
}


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
    """Gives a test the argument `run`, so that one case serves every way. None leaves the interpreter out.

    The arguments are further marks.
    """
    runners = [
        pytest.param(run_emulated, id="emulated", marks=[pytest.mark.emulated, *emulated]),
        pytest.param(run_on_gpu, id="gpu", marks=pytest.mark.gpu),
    ]
    for card in OLDER_CARDS:
        marks = [pytest.mark.emulated, pytest.mark.other_card(card), *emulated]
        runners.append(pytest.param(run_emulated_on[card], id=f"emulated-{card}", marks=marks))
        runners.append(pytest.param(run_on_gpu_as[card], id=f"gpu-as-{card}", marks=pytest.mark.gpu))
    if interpreted is not None:
        runners.insert(0, pytest.param(run_interpreted, id="interpreted", marks=interpreted))
    return pytest.mark.parametrize("run", runners)


everywhere = runs()
emulated_and_on_gpu = runs(interpreted=None)
