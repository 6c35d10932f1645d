"""GPUs that can be compiled for, but not run on."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from mkd.errors import OptionError, needing_extra
from mkd.memory.gpus import GPUS, Gpu


class Target(NamedTuple):
    """What the compiler is told of a GPU, beside what the planner knows."""

    gpu: Gpu
    kind: str
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # on one multiprocessor
    shared_kib: int  # for one block
    l2_mib: int


# Its tensor cores take float16, and not bfloat16.
_T4 = Gpu(name="t4", memory="14.5GiB", bandwidth_tb_s=0.32, bf16_tflops=8.1, link_gb_s=16)

TARGETS = {
    target.gpu.name: target
    for target in (
        Target(_T4, "Tesla T4", (7, 5), 40, 1024, 64, 4),
        Target(GPUS["a100"], "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 40),
        Target(GPUS["l4"], "NVIDIA L4", (8, 9), 58, 1536, 99, 48),
        Target(GPUS["rtx4090"], "NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 99, 72),
        Target(GPUS["rtx5090"], "NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 99, 96),
        Target(GPUS["h100"], "NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 50),
        Target(GPUS["h200"], "NVIDIA H200", (9, 0), 132, 2048, 227, 50),
        Target(GPUS["b200"], "NVIDIA B200", (10, 0), 148, 2048, 227, 126),
    )
}

_first_compiled: list[Target] = []


def reusing_kernels() -> dict[str, str]:
    """Compiler options under which XLA compiles each of its own kernels once in this process."""
    return {"xla_gpu_kernel_cache_file": os.path.join(_scratch_folder().name, "kernels")}


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@contextlib.contextmanager
def lowering_for(name: str) -> Iterator[None]:
    """Kernels that are traced and lowered inside are this GPU's."""
    from pallas_kernels import cards  # Mosaic GPU is slow to import, and absent from older JAX

    with cards.targeting(cards.Card(TARGETS[name].capability, TARGETS[name].multiprocessors)):
        yield


@contextlib.contextmanager
def compiling_for(name: str) -> Iterator[None]:
    """As `lowering_for`, and they may be compiled too. Mosaic keeps to a process's first architecture."""
    if not _first_compiled:
        _first_compiled.append(TARGETS[name])
    if (first := _first_compiled[0]).capability != TARGETS[name].capability:
        raise OptionError(f"this process has compiled for {first.gpu.name}, so {name} needs a new process")
    with lowering_for(name):
        yield


@functools.cache
def absent_devices(name: str, count: int) -> list[Any]:
    with needing_extra("hopper"):
        plugin = importlib.import_module("jax_plugins.xla_cuda13")
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        topology=f"1x1x{count}",
        target_config=_as_xla_wants_it(TARGETS[name]),
    )
    jax.devices()  # JAX registers its plugins when it first looks for devices.
    try:
        return describe().devices
    except NotImplementedError:
        # Unless JAX_PLATFORMS=cpu, the plugin declined to register: it wants cuDNN, which compiling does not.
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            plugin.initialize()
        return describe().devices


def _as_xla_wants_it(target: Target) -> str:
    major, minor = target.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {target.threads}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {target.shared_kib * 1024}
          shared_memory_per_core: {(target.shared_kib + 1) * 1024}
          core_count: {target.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          memory_bandwidth: {round(target.gpu.bandwidth_tb_s * 1e12)} l2_cache_size: {target.l2_mib << 20}
          device_memory_size: {target.gpu.memory}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          name: "{target.kind}" driver_version: "13.0.0" runtime_version: "13.0.0"
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 19 }}
        runtime_version {{ major: 13 }}
        device_description_str: "{target.kind}"
    """
