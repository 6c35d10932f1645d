"""Compiles a JAX function for H100s on a machine with no GPU, and reports what came out.

It needs the `hopper` extra; without it the calling test is skipped.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.util
import math
import os
import re
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax._src import config as jax_config
from jax.experimental.mosaic.gpu import core as mosaic_core

from mkd.bench.launches.target import hopper_devices
from tests.emulator.host import shared_bytes_of

_CUDA_BIN = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


@dataclass(frozen=True)
class KernelReport:
    """What ptxas made of one kernel."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    opcodes: collections.Counter[str]
    # True when ptxas gave up on running the kernel's wgmmas asynchronously.
    wgmma_serialized: bool


def h100_devices(count, memory_bytes=None):
    """Return `count` devices that can be compiled for but not run on, with an H100's memory by default."""
    tools_present = all((_CUDA_BIN / tool).exists() for tool in ("ptxas", "nvdisasm"))
    if not (tools_present and importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `hopper` extra")
    return hopper_devices(count, memory_bytes)


def compile_for_h100(function, *args, **jit_options):
    """Return the executable (see its `memory_analysis()`) and a report per distinct Mosaic GPU kernel.

    Arguments are arrays or `jax.ShapeDtypeStruct`s. Those sharded over a mesh of `h100_devices` keep
    their sharding; the others are replicated over that mesh, or placed on one H100 if there is none.
    """
    with _printed_kernels() as kernels:
        compiled = _compile(function, args, jit_options)
    return compiled, [_assemble(ptx, host) for ptx, host in kernels]


def ptx_and_host_code(kernel, *args):
    """The PTX of a function's one kernel, which ptxas has taken, and the LLVM that launches it."""
    with _printed_kernels() as kernels:
        _compile(kernel, args, {"keep_unused": True})
    (code,) = kernels
    return code


def _compile(function, args, jit_options):
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(args) if _is_on_h100s(leaf)]
    mesh = meshes[0] if meshes else jax.sharding.Mesh(h100_devices(1), ("x",))
    replicated = jax.sharding.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda a: a if _is_on_h100s(a) else jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated), args
    )
    # A hit in any cache would leave no machine code to inspect, so the function is a new object each time.
    with (
        _salted_kernel_hashes(),
        jax_config.persistent_cache_min_compile_time_secs(math.inf),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return jax.jit(functools.partial(function), **jit_options).lower(*shapes).compile()


@contextlib.contextmanager
def _printed_kernels():
    """Each kernel's PTX and host code. Mosaic can dump to a folder too, but then slowly logs every pass."""
    kernels, stdout = [], os.dup(1)
    with tempfile.TemporaryFile("w+") as file:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_HOST_LLVM="1"):
            os.dup2(file.fileno(), 1)
            try:
                yield kernels
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
        file.seek(0)
        printed = re.split(r"(?m)^(?=\.version )", file.read())[1:]
    kernels += [tuple(one.split("; ModuleID")) for one in printed]


def _salted_kernel_hashes():
    """JAX 0.12 compiles a kernel once per process, keyed by its hash, and dumps nothing the second time."""
    salt = os.urandom(8)
    salted = mock.Mock(sha256=lambda module: hashlib.sha256(salt + module))
    return mock.patch.object(mosaic_core, "hashlib", salted)


def _is_on_h100s(leaf):
    return isinstance(leaf, jax.ShapeDtypeStruct) and isinstance(leaf.sharding, jax.sharding.NamedSharding)


@functools.cache
def _assemble(ptx, host):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run(_CUDA_BIN / "ptxas", "-v", "-arch=sm_90a", source, "-o", cubin).stderr
        sass = _run(_CUDA_BIN / "nvdisasm", "-c", cubin).stdout
    return KernelReport(
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        shared_bytes=shared_bytes_of(host),  # a kernel has no static shared memory
        opcodes=collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9]+)", sass)),
        wgmma_serialized="instructions are serialized" in log,
    )


def _run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True)
