"""How much memory each phase's devices can give, and what stands in the way when that is too little."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from jax.experimental import multihost_utils

from mkd.base import jax_start
from mkd.base.validate import format_bytes
from mkd.engine.options import phases_of
from mkd.errors import CapacityError, OptionError
from mkd.memory import byte_counts
from mkd.memory.gpus import GPUS, Gpu
from mkd.phase.phase_setup import Setup

# The rest is for activations. On the planner's GPUs, whole steps compile to under 1 GiB of those.
_USABLE_FRACTION = 0.9
_USABLE_FRACTION_IF_PLANNED = 0.96
# On a smaller card, what the plan leaves may not hold a step's temporaries. An A100 comes in two sizes.
_SIZED_BY_PLAN = ("h100", "h200", "b200")
_PREFILL, _DECODE = range(2)


class _Memory(NamedTuple):
    """One device's memory, in bytes."""

    limit: int  # what JAX may allocate on a device
    in_use: int


def planned_gpu(setup: Setup) -> Gpu | None:
    """The planner's description of this phase's devices, if their pools are sized as it plans."""
    words = setup.mesh.devices.flat[0].device_kind.lower().split()
    return next((GPUS[name] for name in _SIZED_BY_PLAN if name in words), None)


class Budget:
    """The bytes that each device has for the two phases. A process's CPU devices share one memory."""

    def __init__(
        self,
        prefill: Setup,
        decode: Setup,
        role: str,
        weights_are_loaded: bool,
        drafter: Sequence[Setup] = (),
        reserved: int = 0,
    ) -> None:
        """A `drafter`'s weights are yet to be loaded. So many bytes of each decode device are `reserved`."""
        self._setups = prefill, decode
        self._is_cpu = decode.platform == "cpu"
        self._shares_devices = bool(set(prefill.mesh.local_devices) & set(decode.mesh.local_devices))
        self._memory = [_memory(setup) for setup in self._setups]
        self._own_weights = _weight_bytes(self._setups, role)
        self._for_drafts = _weight_bytes(drafter, role) if drafter else [0, 0]
        self._for_drafts[_DECODE] += reserved
        self._weights_are_loaded = weights_are_loaded

    def spare(self, prefill_kv: int) -> int:
        """For the decode pool."""
        usable = self._usable(_DECODE)
        if usable is None:
            kind = self._setups[_DECODE].mesh.devices.flat[0].device_kind
            raise OptionError(f"the {kind} does not report its free memory, so kv_memory must be set")
        sharers = len(self._setups[_DECODE].mesh.local_devices) if self._is_cpu else 1
        return (usable - self._needed(prefill_kv, 0)[_DECODE]) // sharers

    def spare_for_prefill(self, decode_kv: int) -> int:
        """Nothing, if its devices do not report their memory."""
        sharers = len(self._setups[_PREFILL].mesh.local_devices) if self._is_cpu else 1
        return ((self._usable(_PREFILL) or 0) - self._needed(0, decode_kv)[_PREFILL]) // sharers

    def require(self, prefill_kv: int, decode_kv: int) -> None:
        for phase in (_PREFILL, _DECODE):
            need = self._needed(prefill_kv, decode_kv)[phase]
            weights = self._needed(0, 0)[phase]
            if (usable := self._usable(phase)) is not None and need > usable:
                advice = self._small_reservation(phase) or (
                    "try a narrower precision, a smaller kv_memory or max_context, or more devices"
                )
                raise CapacityError(
                    f"not enough memory: weights need {format_bytes(weights)} and the KV pools "
                    f"{format_bytes(need - weights)}{'' if self._is_cpu else ' on each device'}, but "
                    f"{format_bytes(usable)} is usable; {advice}"
                )

    def obstacle(self, prefill_kv: int) -> str:
        """Why the decode pool is smaller than planned, with the setting that would change that."""
        if reservation := self._small_reservation(_DECODE):
            return reservation
        if byte_counts.simulated_formats(self._setups[_DECODE].config, self._setups[_DECODE].precision):
            return "simulated formats are stored wide, and the plan counts their nominal bytes"
        prefill_weights = self._own_weights[_PREFILL]
        if not self._shares_devices:
            prefill_weights = prefill_kv = 0
        memory = self._memory[_DECODE]
        others = memory.in_use if memory else 0
        if self._weights_are_loaded:
            others -= prefill_weights + self._own_weights[_DECODE]
        size, cause, remedy = max(
            (others, "other arrays take", "free them, or set kv_memory"),
            (prefill_weights, "prefill's own weights take", "give it a prefill_mesh, or decode's formats"),
            (prefill_kv, "the prefill pool takes", "lower prefill_kv_memory"),
        )
        return f"{cause} {format_bytes(size)} of each GPU; {remedy}"

    def _small_reservation(self, phase: int) -> str | None:
        gpu, memory = planned_gpu(self._setups[phase]), self._memory[phase]
        if not gpu or not memory or memory.limit > (jax_start.MEMORY_FRACTION - 0.02) * gpu.memory:
            return None
        variable = jax_start.users_memory_setting() or jax_start.MEMORY_FRACTION_VARIABLE
        return (
            f"JAX has only {memory.limit / gpu.memory:.0%} of each GPU; set "
            f"{variable}={jax_start.MEMORY_FRACTION} before JAX first uses one"
        )

    def _usable(self, phase: int) -> int | None:
        if not (memory := self._memory[phase]):
            return None
        fraction = _USABLE_FRACTION_IF_PLANNED if planned_gpu(self._setups[phase]) else _USABLE_FRACTION
        if self._is_cpu:
            return int((memory.limit - memory.in_use) * fraction)
        return int(memory.limit * fraction) - memory.in_use

    def _needed(self, prefill_kv: int, decode_kv: int) -> list[int]:
        weights = [0, 0] if self._weights_are_loaded else self._own_weights
        needs = [weights[_PREFILL] + prefill_kv, weights[_DECODE] + decode_kv]
        needs = [need + more for need, more in zip(needs, self._for_drafts, strict=True)]
        if self._is_cpu:
            counts = [len(setup.mesh.local_devices) for setup in self._setups]
            return [needs[_PREFILL] * counts[_PREFILL] + needs[_DECODE] * counts[_DECODE]] * 2
        return [sum(needs)] * 2 if self._shares_devices else needs


def _weight_bytes(setups: Sequence[Setup], role: str) -> list[int]:
    """On each device of each phase. What both hold alike is counted as decode's."""
    prefill, decode = setups
    sizes = [
        byte_counts.weight_bytes(one.config, [one.precision], one.mesh.size)
        if one.phase in phases_of(role)
        else 0
        for one in setups
    ]
    if role == "both" and prefill.mesh == decode.mesh:
        both = byte_counts.weight_bytes(
            decode.config, [prefill.precision, decode.precision], decode.mesh.size
        )
        sizes[_PREFILL] = both - sizes[_DECODE]
    return sizes


def _memory(setup: Setup) -> _Memory | None:
    """Of the fullest device. None for an accelerator that reports nothing, as some of JAX's allocators do."""
    reports = [device.memory_stats() or {} for device in setup.mesh.local_devices]
    if setup.platform == "cpu":
        memory = _Memory(_free_host_memory(), 0)
    elif all("bytes_limit" in report for report in reports):
        memory = _Memory(min(r["bytes_limit"] for r in reports), max(r["bytes_in_use"] for r in reports))
    else:
        return None
    if setup.mesh.is_multi_process:  # every process must arrive at the same sizes
        mebibytes = multihost_utils.process_allgather(np.array([size >> 20 for size in memory], np.int32))
        return _Memory(int(mebibytes[:, 0].min()) << 20, int(mebibytes[:, 1].max()) << 20)
    return memory


def host_memory(setup: Setup) -> int:
    """All of it, on the smallest host of this phase."""
    mebibytes = np.int32(min(psutil.virtual_memory().total, _container_limit()) >> 20)
    if setup.mesh.is_multi_process:
        mebibytes = multihost_utils.process_allgather(mebibytes).min()
    return int(mebibytes) << 20


def _free_host_memory() -> int:
    return min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdecimal():
            return int(limit)
    return 1 << 62
