"""Whole steps of real models compile for Hopper, update the cache in place, and fit as planned."""

import math
import re

import pytest

from tests.kernels.harness import jax

# isort: split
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


@pytest.mark.parametrize(
    ("model", "phase"),
    [pytest.param(*one, marks=pytest.mark.slowest) if "glm" in one[0] else one for one in DEPLOYMENTS],
)
def test_a_step_runs_on_tensor_cores_and_copies_nothing_large(model, phase):
    step = compile_step(model, phase, layers=None if model == "granite" else 2)
    memory, precision = step.memory, step.plan.precision

    assert not any(kernel.spill_bytes for kernel in step.kernels)
    assert sum(kernel.opcodes["HGMMA"] + kernel.opcodes["QGMMA"] > 0 for kernel in step.kernels) >= 3
    assert any(kernel.opcodes["QGMMA"] for kernel in step.kernels) == (precision.weights == "fp8")

    assert step.compiled_bytes == pytest.approx(step.planned_bytes, rel=0.05)
    # A few layers leave most of the memory to the pool, which would hide a mistake about the weights.
    stamp_bytes = sum(stamps.size * 4 for stamps in step.cache.stamps)  # every device has them all
    pages = memory.alias_size_in_bytes - stamp_bytes
    assert pages == pytest.approx(step.planned_kv_bytes, rel=0.001)
    weight_bytes = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    assert weight_bytes == pytest.approx(step.plan.weight_bytes_per_gpu, rel=0.001)

    pools = jax.tree.leaves(step.cache.layers)
    assert memory.temp_size_in_bytes < min(math.prod(on_one_device(p)) * p.dtype.itemsize for p in pools) / 4
    experts = on_one_device(step.weights.layers[-1]["expert_down"].codes)
    weights = {sides(experts)}
    if phase == "decode":  # a prefill's activations are as large as weights, and can have the same sides
        assert memory.temp_size_in_bytes < math.prod(experts) * 2
        weights |= {sides(on_one_device(m.codes)) for _, m in step.weights.matrices() if m.scales is not None}
    made = buffers(step.hlo)
    assert sides(on_one_device(pools[0])) in made, "the write to the pool should be among those found"
    assert not made & weights
