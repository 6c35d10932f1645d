"""Whole steps of real models compile for their GPUs, update the cache in place, and fit as planned."""

import math
import re

import pytest

import tests.kernels.harness  # noqa: F401

# isort: split
from tests.kernels.card_processes import in_process_of
from tests.kernels.compiling import devices_of
from tests.kernels.whole_steps import DEPLOYMENTS, compile_step

pytestmark = pytest.mark.hopper

_NOT_A_NEW_BUFFER = ("parameter", "bitcast", "get-tuple-element")


def buffers(hlo):
    """The sorted sides of each array that an operation of the main computation makes."""
    made = re.findall(r" = \w+\[([\d,]+)\]\S* ([\w-]+)\(", hlo[hlo.index("\nENTRY") :])
    return {sides(map(int, shape.split(","))) for shape, opcode in made if opcode not in _NOT_A_NEW_BUFFER}


def sides(shape):
    return tuple(sorted(side for side in shape if side > 1))


def on_one_device(leaf):
    return leaf.sharding.shard_shape(leaf.shape)


def sides_of(matrix):
    """On one device, as it is held and as it would be unpacked."""
    return {sides(matrix.codes.sharding.shard_shape(shape)) for shape in (matrix.codes.shape, matrix.shape)}


IN_CI = [
    ("granite", "decode", "h200"),
    ("kimi-k2.6", "prefill", "h200"),
]

# Bytes a thread, as the docs report them.
KNOWN_SPILLS = {
    ("kimi-linear", "prefill"): {"delta_chunks": 32},
    ("kimi-linear", "decode"): {"latent_attention": 4},
    ("glm-5.3-flash", "prefill"): {"delta_chunks": 36},
}


@pytest.mark.parametrize(
    ("model", "phase", "card"),
    [one if one in IN_CI else pytest.param(*one, marks=pytest.mark.slowest) for one in DEPLOYMENTS],
)
def test_a_step_runs_on_tensor_cores_and_copies_nothing_large(model, phase, card):
    devices_of(card)  # skips the test without the extra
    in_process_of(card, check_step, model, phase, card)


def check_step(model, phase, card):
    step = compile_step(model, phase, card, layers=None if (model, phase) == ("granite", "decode") else 2)
    compiled, precision = step.compiled, step.plan.precision

    known_spills = KNOWN_SPILLS.get((model, phase), {})
    assert all(kernel.spill_bytes <= known_spills.get(kernel.name, 0) for kernel in compiled.kernels)
    assert sum(kernel.products > 0 for kernel in compiled.kernels) >= 3
    multiplies_fp8 = any(kernel.opcodes["QGMMA"] + kernel.opcodes["QMMA"] for kernel in compiled.kernels)
    assert multiplies_fp8 == (precision.weights == "fp8" and card != "a100")

    assert step.compiled_bytes == pytest.approx(step.planned_bytes, rel=0.05)
    # A few layers leave most of the memory to the pool, which would hide a mistake about the weights.
    stamp_bytes = sum(stamps.size * 4 for stamps in step.cache.stamps)  # every device has them all
    pages = compiled.aliased_bytes - stamp_bytes
    assert pages == pytest.approx(step.planned_kv_bytes, rel=0.001)
    weight_bytes = compiled.argument_bytes - compiled.aliased_bytes
    assert weight_bytes == pytest.approx(step.plan.weight_bytes_per_gpu, rel=0.001)

    for name, pool in (item for layer in step.cache.layers for item in layer.items()):
        pool_bytes = math.prod(on_one_device(pool.data)) * pool.data.dtype.itemsize
        # A convolution's inputs are a small part of a slot, and a prefill's activations are not much smaller.
        assert compiled.temporary_bytes < pool_bytes / (1 if name == "conv_inputs" else 4)
    experts = step.weights.layers[-1]["expert_down"]
    weights = sides_of(experts)
    if phase == "decode":  # a prefill's activations are as large as weights, and can have the same sides
        assert compiled.temporary_bytes < math.prod(max(weights)) * 2
        weights |= {one for _, m in step.weights.matrices() if m.scales is not None for one in sides_of(m)}
    made = buffers(compiled.hlo)
    if precision.kv != "int4":  # which a kernel with two results writes
        written = next(iter(step.cache.layers[-1].values())).data
        assert sides(on_one_device(written)) in made, "the write to the pool should be among those found"
    assert not made & weights
