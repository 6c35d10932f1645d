"""Fitting a model and its two pools into the machine, before anything large is read."""

from pathlib import Path

import numpy as np
import psutil
from jax.experimental import multihost_utils

from mkd.base.validate import format_bytes
from mkd.engine.options import Options
from mkd.errors import CapacityError, OptionError
from mkd.memory import byte_counts
from mkd.phase.phase_setup import Setup
from mkd.scheduler.scheduler import Sizes

# A CPU shares its memory with everything else, so its defaults are modest. A GPU's pool takes the rest.
_CPU_KV_MEMORY = 1 << 30
_DEFAULT_CONTEXT = {"cpu": 8192, "accelerator": 32768}
_DEFAULT_CHUNK = {"cpu": 256, "accelerator": 2048}
_USABLE_SHARE = 0.9  # of free memory; the rest is for activations


def fit(prefill: Setup, decode: Setup, options: Options) -> Sizes:
    config, page_size = decode.config, options.page_size
    kind = "cpu" if decode.mesh.devices.flat[0].platform == "cpu" else "accelerator"
    if options.max_context and options.max_context > config.max_positions:
        raise OptionError(
            f"max_context is {options.max_context}, but the model has {config.max_positions} positions"
        )
    context = options.max_context or min(config.max_positions, _DEFAULT_CONTEXT[kind])
    context_pages = -(-context // page_size)

    def page_bytes(setup: Setup) -> int:
        return byte_counts.kv_bytes_per_token(config, setup.precision.kv, setup.mesh.size) * page_size

    def pages_given(name: str, memory: int, setup: Setup) -> int:
        if pages := byte_counts.pages_in(memory, config, setup.precision.kv, setup.mesh.size, page_size):
            return pages
        raise OptionError(
            f"{name} is {format_bytes(memory)}, less than one page of {format_bytes(page_bytes(setup))}"
        )

    budget = _Budget(prefill, decode)
    if options.kv_memory:
        decode_pages = pages_given("kv_memory", options.kv_memory, decode)
    else:
        spare = budget.spare(options.prefill_kv_memory or context_pages * page_bytes(prefill), 0)[1]
        if kind == "cpu":
            spare = min(spare, _CPU_KV_MEMORY // decode.mesh.size)
        decode_pages = min(spare // page_bytes(decode), options.max_batch * context_pages)
        if not options.max_context and decode_pages < context_pages:  # a tight fit: shorten both pools
            decode_pages = min(
                budget.spare(0, 0)[1] // (page_bytes(prefill) + page_bytes(decode)), context_pages
            )
        decode_pages = max(decode_pages, context_pages if options.max_context else 1)
    if options.prefill_kv_memory:
        prefill_pages = pages_given("prefill_kv_memory", options.prefill_kv_memory, prefill)
    else:
        prefill_pages = min(context_pages, decode_pages)
    budget.require(prefill_pages * page_bytes(prefill), decode_pages * page_bytes(decode))

    context = options.max_context or min(context, decode_pages * page_size)
    chunk = min(options.prefill_chunk or _DEFAULT_CHUNK[kind], context)
    return Sizes(page_size, prefill_pages, decode_pages, context, options.max_batch, chunk)


class _Budget:
    """Memory per device for each phase. All CPU devices of a process draw on the same memory."""

    def __init__(self, prefill: Setup, decode: Setup) -> None:
        self._setups = prefill, decode
        self._is_cpu = decode.mesh.devices.flat[0].platform == "cpu"
        self._free = [int(_free_memory(setup) * _USABLE_SHARE) for setup in self._setups]
        self._weights = [byte_counts.weight_bytes(s.config, [s.precision], s.mesh.size) for s in self._setups]
        if prefill.mesh == decode.mesh:
            both = byte_counts.weight_bytes(
                decode.config, [prefill.precision, decode.precision], decode.mesh.size
            )
            self._weights[0] = both - self._weights[1]

    def _needed(self, prefill_kv: int, decode_kv: int) -> list[int]:
        needs = [self._weights[0] + prefill_kv, self._weights[1] + decode_kv]
        devices = [set(setup.mesh.local_devices) for setup in self._setups]
        if self._is_cpu:
            return [needs[0] * len(devices[0]) + needs[1] * len(devices[1])] * 2
        return [sum(needs)] * 2 if devices[0] & devices[1] else needs

    def spare(self, prefill_kv: int, decode_kv: int) -> list[int]:
        sharers = len(self._setups[1].mesh.local_devices) if self._is_cpu else 1
        return [
            (free - need) // sharers
            for free, need in zip(self._free, self._needed(prefill_kv, decode_kv), strict=True)
        ]

    def require(self, prefill_kv: int, decode_kv: int) -> None:
        for free, need, weights in zip(
            self._free, self._needed(prefill_kv, decode_kv), self._needed(0, 0), strict=True
        ):
            if need > free:
                raise CapacityError(
                    f"not enough memory: weights need {format_bytes(weights)} and the KV pools "
                    f"{format_bytes(need - weights)}{'' if self._is_cpu else ' on each device'}, but "
                    f"{format_bytes(free)} is usable; try a narrower precision, a smaller kv_memory "
                    "or max_context, or more devices"
                )


def _free_memory(setup: Setup) -> int:
    stats = [device.memory_stats() or {} for device in setup.mesh.local_devices]
    if all("bytes_limit" in one for one in stats) and setup.mesh.local_devices[0].platform != "cpu":
        free = min(one["bytes_limit"] - one["bytes_in_use"] for one in stats)
    else:
        free = min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)
    if setup.mesh.is_multi_process:  # every process must arrive at the same sizes
        return int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
    return free


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdecimal():
            return int(limit)
    return 1 << 62
