"""What a result was measured on."""

import concurrent.futures
import platform
import resource
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mkd.base import jax_settings
from mkd.base.threads import usable_cores

_PROBE_BYTES = 1 << 29  # far past any cache
_COPIES = 20


def describe() -> dict[str, Any]:
    """Call this last, since it holds the process's peak memory."""
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = _cpu_info("model name") or platform.machine()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "commit": _commit(),
        "device": name,
        # A virtual machine may give several generations of CPU one name.
        "cpu_model": [_cpu_info("cpu family"), _cpu_info("model")],
        "threads": usable_cores(),
        "versions": {"python": platform.python_version(), "jax": metadata.version("jax")},
        "peak_host_bytes": resident,
        "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
    }


@jax_settings.standalone
def memory_bandwidth() -> float:
    """Bytes a second, at best of several tries: a read on all cores of a CPU, or a copy on an accelerator."""
    if jax.default_backend() != "cpu":
        array = jnp.ones(_PROBE_BYTES // 4, jnp.float32)
        negate = jax.jit(jnp.negative)
        seconds = _fastest(lambda: jax.block_until_ready([negate(array)[0] for _ in range(_COPIES)]))
        return _COPIES * 2 * _PROBE_BYTES / seconds  # a copy reads and writes
    parts = np.array_split(np.ones(_PROBE_BYTES // 4, np.uint32), usable_cores())
    with concurrent.futures.ThreadPoolExecutor(len(parts)) as pool:
        return _PROBE_BYTES / _fastest(lambda: list(pool.map(np.max, parts)))


def _fastest(action: Any) -> float:
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _cpu_info(field: str) -> str | None:
    info = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else []))
    return next((value.strip() for name, _, value in lines if name.strip() == field), None)


def _commit() -> str | None:
    """None unless mkd runs from its own clone."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
