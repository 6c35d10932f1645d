"""Compiles a JAX function for H100s on a machine with no GPU, and reports what came out.

It needs the `hopper` extra; without it the calling test is skipped.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.util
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
from jax.experimental.mosaic.gpu import core as mosaic_core

from mkd.bench.launches.target import hopper_devices

_CUDA_BIN = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


@dataclass(frozen=True)
class KernelReport:
    registers: int
    spill_bytes: int
    shared_bytes: int | None
    opcodes: collections.Counter[str]
    # True when ptxas gave up on running the kernel's wgmmas asynchronously.
    wgmma_serialized: bool


def h100_devices(count, memory_bytes=None):
    """Return `count` devices that can be compiled for but not run on, with an H100's memory by default."""
    tools_present = all((_CUDA_BIN / tool).exists() for tool in ("ptxas", "nvdisasm"))
    if not (tools_present and importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `hopper` extra")
    return hopper_devices(count, memory_bytes)


def compile_for_h100(function, *args, with_shared_bytes=True, **jit_options):
    """Return the executable (see its `memory_analysis()`) and a report per distinct Mosaic GPU kernel.

    Arguments are arrays or `jax.ShapeDtypeStruct`s. Those sharded over a mesh of `h100_devices` keep
    their sharding; the others are replicated over that mesh, or placed on one H100 if there is none.
    Finding the shared memory takes a log of every compiler pass, which is most of the time.
    """
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(args) if _is_on_h100s(leaf)]
    mesh = meshes[0] if meshes else jax.sharding.Mesh(h100_devices(1), ("x",))
    replicated = jax.sharding.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda a: a if _is_on_h100s(a) else jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated), args
    )
    with tempfile.TemporaryDirectory() as dump:
        with (
            mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump) if with_shared_bytes else _only_ptx(dump),
            _salted_kernel_hashes(dump),
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        ):
            # A new function object each time: a hit in jit's cache would leave no machine code to inspect.
            compiled = jax.jit(functools.partial(function), **jit_options).lower(*shapes).compile()
        return compiled, [_assemble(ptx, with_shared_bytes) for ptx in sorted(Path(dump).glob("*.ptx"))]


@contextlib.contextmanager
def _only_ptx(dump):
    """Mosaic writes either everything to a folder, or what is asked for to the process's stdout."""
    printed, stdout = Path(dump, "stdout"), os.dup(1)
    with printed.open("w") as file, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
    for number, ptx in enumerate(re.split(r"(?m)^(?=\.version )", printed.read_text())[1:]):
        Path(dump, f"{number}.ptx").write_text(ptx)


def _salted_kernel_hashes(salt):
    """JAX 0.12 compiles a kernel once per process, keyed by its hash, and dumps nothing the second time."""
    salted = mock.Mock(sha256=lambda module: hashlib.sha256(salt.encode() + module))
    return mock.patch.object(mosaic_core, "hashlib", salted)


def _is_on_h100s(leaf):
    return isinstance(leaf, jax.ShapeDtypeStruct) and isinstance(leaf.sharding, jax.sharding.NamedSharding)


def _assemble(ptx, with_shared_bytes):
    cubin = ptx.with_suffix(".cubin")
    log = _run(_CUDA_BIN / "ptxas", "-v", "-arch=sm_90a", ptx, "-o", cubin).stderr
    sass = _run(_CUDA_BIN / "nvdisasm", "-c", cubin).stdout
    return KernelReport(
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        shared_bytes=_dynamic_shared_bytes(ptx) if with_shared_bytes else None,
        opcodes=collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9]+)", sass)),
        wgmma_serialized="instructions are serialized" in log,
    )


def _dynamic_shared_bytes(ptx):
    """The kernel has no static shared memory, so the launch's request, in the dumped MLIR, is all of it."""
    for module in ptx.parent.glob(f"{ptx.stem}*.mlir*"):
        text = module.read_text()
        if request := re.search(r"dynamic_shared_memory_size (%\w+)", text):
            before = text[: request.start()]
            return int(
                re.findall(rf"{request[1]} = (?:arith.constant |llvm.mlir.constant\()(\d+)", before)[-1]
            )
    raise AssertionError(f"no launch was dumped beside {ptx.name}")


def _run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True)
