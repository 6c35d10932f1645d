"""The emulator on JAX's own Hopper kernels, which their authors have proved on hardware."""

from tests.kernels.harness import Runner, run_emulated, run_on_gpu  # isort: skip

import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import (
    attention_mgpu,
    hopper_matmul_mgpu,
    hopper_mixed_type_matmul_mgpu,
    ragged_dot_mgpu,
)

from pallas_kernels import cards


def _on_a_hopper_gpu():
    if not cards.current().is_hopper:
        pytest.skip("JAX's kernels need a Hopper GPU")
    return run_on_gpu.kernels()


pytestmark = pytest.mark.parametrize(
    "run",
    [
        pytest.param(run_emulated, id="emulated", marks=pytest.mark.emulated),
        pytest.param(Runner("pallas", _on_a_hopper_gpu, is_on_gpu=True), id="gpu", marks=pytest.mark.gpu),
    ],
)


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(dtype)


def assert_near(actual, expected, roundings):
    """Each rounding to the result's type may cost half a unit of the largest value."""
    allowed = roundings * float(jnp.finfo(actual.dtype).eps) / 2 * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=allowed, equal_nan=False)


@pytest.fixture
def two_multiprocessors(monkeypatch):
    """These kernels ask the device, and a CPU does not say."""
    backend = types.SimpleNamespace(get_default_device=lambda: types.SimpleNamespace(core_count=2))
    for module in (hopper_matmul_mgpu, hopper_mixed_type_matmul_mgpu):
        monkeypatch.setattr(module, "backend", backend)


def follow_each_wgmma_with(step, module, monkeypatch):
    """Two of them refill a stage without a step that the PTX manual asks for. Timing may hide that."""
    wgmma = plgpu.wgmma

    def with_step(*operands):
        wgmma(*operands)
        step()

    monkeypatch.setattr(module.plgpu, "wgmma", with_step)  # which differs from ours in some releases


@pytest.mark.parametrize("kernel", [attention_mgpu.attention, attention_mgpu.attention_with_pipeline_emitter])
def test_flash_attention(run, kernel, monkeypatch):
    version = types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
    monkeypatch.setattr(attention_mgpu, "cuda_versions", version)
    q, k, v = (normal(seed, (1, n, 1, 64), np.float16) for seed, n in enumerate((128, 256, 256)))
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2)
    actual = run(kernel, q, k, v, config=config)
    q, k, v = (array[0, :, 0].astype(float) for array in (q, k, v))
    weights = np.exp(q @ k.T)
    assert_near(actual[0, :, 0], weights / weights.sum(1, keepdims=True) @ v, roundings=2)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_matmul(run, dtype, two_multiprocessors):
    a, b = normal(0, (256, 192), dtype), normal(1, (192, 256), dtype)
    config = hopper_matmul_mgpu.TuningConfig(tile_m=64, tile_n=128, tile_k=64, max_concurrent_steps=2)
    actual = run(hopper_matmul_mgpu.matmul, a, b, None, config=config)
    assert_near(actual, a.astype(float) @ b.astype(float), roundings=1)


def test_int8_by_bfloat16_matmul(run, two_multiprocessors, monkeypatch):
    follow_each_wgmma_with(plgpu.commit_smem, hopper_mixed_type_matmul_mgpu, monkeypatch)
    a, b = (
        np.random.default_rng(0).integers(-128, 128, (128, 384), np.int8),
        normal(1, (384, 128), jnp.bfloat16),
    )
    config = hopper_mixed_type_matmul_mgpu.TuningConfig(
        tile_m=64, tile_n=64, tile_k=128, max_concurrent_steps=2
    )
    actual = run(
        hopper_mixed_type_matmul_mgpu.mixed_matmul_kernel, a, b, out_dtype=jnp.bfloat16, config=config
    )
    assert_near(actual, a.astype(float) @ b.astype(float), roundings=1)


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_dot(run, transposed, monkeypatch):
    follow_each_wgmma_with(lambda: plgpu.wgmma_wait(1), ragged_dot_mgpu, monkeypatch)
    x, weights = normal(0, (128, 192), np.float16), normal(1, (2, 192, 128), np.float16)
    tiling = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}
    actual = run(
        lambda x, weights, sizes: ragged_dot_mgpu.ragged_dot(
            x, weights, group_sizes=sizes, transpose_rhs=transposed, **tiling
        ),
        x,
        weights.swapaxes(1, 2).copy() if transposed else weights,
        np.int32([50, 78]),
    )
    x, weights = x.astype(float), weights.astype(float)
    assert_near(actual, np.concatenate([x[:50] @ weights[0], x[50:] @ weights[1]]), roundings=1)
