"""Hopper GPUs that can be compiled for, but not run on."""

import functools
import importlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from mkd.errors import needing_extra


def reusing_kernels() -> dict[str, str]:
    """Compiler options under which XLA compiles each of its own kernels once in this process."""
    return {"xla_gpu_kernel_cache_file": os.path.join(_scratch_folder().name, "kernels")}


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def hopper_devices(count: int, memory_bytes: int | None = None) -> list[Any]:
    """With an H100's memory by default."""
    with needing_extra("hopper"):
        plugin = importlib.import_module("jax_plugins.xla_cuda13")
    target = Path(__file__).with_name("h100.txtpb").read_text()
    if memory_bytes is not None:
        target = re.sub(r"device_memory_size: \d+", f"device_memory_size: {memory_bytes}", target)
    describe = functools.partial(
        topologies.get_topology_desc, platform="cuda", topology=f"1x1x{count}", target_config=target
    )
    jax.devices()  # JAX registers its plugins when it first looks for devices.
    try:
        return describe().devices
    except NotImplementedError:
        # Unless JAX_PLATFORMS=cpu, the plugin declined to register: it wants cuDNN, which compiling does not.
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            plugin.initialize()
        return describe().devices
