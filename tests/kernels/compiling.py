"""Compiles a JAX function for a card on a machine with no GPU, and reports what came out.

Cards go by their names in `TARGETS`. It needs the `hopper` extra; without it the calling test is skipped.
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
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax._src import config as jax_config
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental.mosaic.gpu import core as mosaic_core
from jaxlib.mlir import ir

from mkd.bench.launches.target import TARGETS, absent_devices, compiling_for, lowering_for
from tests.emulator.host import shared_bytes_of
from tests.kernels.card_processes import compiles_here, in_process_of

_CUDA_BIN = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")

# One card of each architecture. Those but Hopper share their source, and CI has time for few of their cases.
on_every_card = pytest.mark.parametrize(
    "card",
    [
        "h100",
        *(
            pytest.param(card, marks=pytest.mark.other_card(card))
            for card in ("a100", "l4", "b200", "rtx5090")
        ),
    ],
)


@dataclass(frozen=True)
class KernelReport:
    """What ptxas made of one kernel."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    machine_code: str
    # True when ptxas gave up on running the kernel's wgmmas asynchronously.
    wgmma_serialized: bool

    @property
    def opcodes(self):
        return _opcodes(self.machine_code)

    @property
    def products(self):
        """Instructions for the tensor cores, of any kind."""
        return sum(count for opcode, count in self.opcodes.items() if opcode.endswith("MMA"))

    @property
    def main_loop(self):
        """The opcodes of the longest innermost loop that multiplies, with both sides of any branch in it."""
        loops = []
        for branch in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", self.machine_code):
            start = self.machine_code.find(f"\n{branch[1]}:", 0, branch.start())
            body = self.machine_code[start : branch.end()]
            # A wait's retries lie after the exit, and branch back from there.
            if start >= 0 and "MMA" in body and "EXIT" not in body:
                loops.append(body)
        innermost = (loop for loop in loops if not any(loop.find(other) > 0 for other in loops))
        return max(map(_opcodes, innermost), key=collections.Counter.total)


class Compiled(NamedTuple):
    """For each device."""

    hlo: str
    argument_bytes: int
    temporary_bytes: int
    aliased_bytes: int  # of outputs that reuse an argument's memory
    new_output_bytes: int  # of the others
    kernels: list[KernelReport]  # one for each distinct Mosaic GPU kernel


def devices_of(card, count=1):
    """Devices that can be compiled for but not run on."""
    tools_present = all((_CUDA_BIN / tool).exists() for tool in ("ptxas", "nvdisasm"))
    if not (tools_present and importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `hopper` extra")
    return absent_devices(card, count)


def compile_for(card, function, *args, **jit_options):
    """Fails if a kernel needs more shared memory than the card has.

    Arguments are arrays or `jax.ShapeDtypeStruct`s. Those sharded over a mesh of `devices_of` keep their
    sharding; the others are replicated over that mesh, or placed on one device if there is none. A mesh, or
    compiler options, need the card's own process.
    """
    compiled, code = _compile(card, function, args, jit_options)
    reports = [_assemble(ptx, host) for ptx, host in code]
    for report in reports:
        assert report.shared_bytes <= TARGETS[card].shared_kib * 1024, (report.name, report.shared_bytes)
    return compiled._replace(kernels=reports)


def ptx_and_host_code(card, kernel, *args):
    """The PTX of a function's one kernel, which ptxas has taken, and the LLVM that launches it."""
    _, (code,) = _compile(card, kernel, args, {"keep_unused": True})
    return code


def _compile(card, function, args, jit_options):
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(args) if _is_placed(leaf)]
    mesh = meshes[0] if meshes else jax.sharding.Mesh(devices_of(card), ("x",))
    replicated = jax.sharding.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda a: a if _is_placed(a) else jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated), args
    )
    # A hit in any cache would leave no machine code to inspect, so the function is a new object each time.
    with lowering_for(card), _salted_kernel_hashes(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(functools.partial(function), **jit_options).lower(*shapes)
    if not compiles_here(card):
        assert mesh.size == 1 and "compiler_options" not in jit_options, "call this with `in_process_of`"
        return in_process_of(card, _compile_text, card, lowered.as_text())
    with (
        compiling_for(card),
        _printed_kernels() as code,
        jax_config.persistent_cache_min_compile_time_secs(math.inf),
    ):
        return _summary(lowered.compile().runtime_executable()), code


def _compile_text(card, module):
    (device,) = devices_of(card)
    with compiling_for(card), _printed_kernels() as code, mlir.make_ir_context():
        parsed = ir.Module.parse(module)
        executable = device.client.compile(
            parsed, xla_client.DeviceList((device,)), xla_client.CompileOptions()
        )
    return _summary(executable), code


def _summary(executable):
    memory = executable.get_compiled_memory_stats()
    return Compiled(
        hlo="\n".join(module.to_string() for module in executable.hlo_modules()),
        argument_bytes=memory.argument_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        new_output_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        kernels=[],
    )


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


def _is_placed(leaf):
    return isinstance(leaf, jax.ShapeDtypeStruct) and isinstance(leaf.sharding, jax.sharding.NamedSharding)


@functools.cache
def _assemble(ptx, host):
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run(_CUDA_BIN / "ptxas", "-v", f"-arch={architecture}", source, "-o", cubin).stderr
        machine_code = _run(_CUDA_BIN / "nvdisasm", "-c", cubin).stdout
    return KernelReport(
        name=re.search(r"\.entry (\w+)", ptx)[1].removesuffix("_mosaic_gpu_kernel"),
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        shared_bytes=shared_bytes_of(host),  # a kernel has no static shared memory
        machine_code=machine_code,
        wgmma_serialized="instructions are serialized" in log,
    )


def _opcodes(machine_code):
    return collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9]+)", machine_code))


def _run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True)
