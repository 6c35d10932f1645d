"""What each phase really runs on, read from its buffers and not from what was asked for."""

from collections import defaultdict
from typing import Any

from mkd.backends import native
from mkd.cache.kv_cache import Cache
from mkd.model.weights import Weights


def describe_phase(weights: Weights, cache: Cache) -> dict[str, Any]:
    setup = weights.setup
    kinds: dict[str, set[str]] = defaultdict(set)
    for tensor, matrix in weights.matrices():
        if tensor.role in ("weights", "rest"):
            operation = "rest" if tensor.role == "rest" else "experts" if setup.config.experts else "mlp"
            group = f" group {setup.precision.group}" if matrix.format == "int4" else ""
            kinds[operation].add(
                f"{matrix.format}{group} x {matrix.activations} activations ({matrix.backend})"
            )
    pages = next(iter(cache.layers[0].values()))
    kinds["attention"].add(f"{pages.format} KV ({pages.backend})")
    device = setup.mesh.devices.flat[0].device_kind
    if setup.backend == "native":
        device += f" with {native.build.load().instruction_set}"
    return {
        "precision": vars(setup.precision).copy(),
        "backend": setup.backend,
        "operations": {operation: " and ".join(sorted(kinds[operation])) for operation in sorted(kinds)},
        "device": device,
        "devices": setup.mesh.size,
    }


def phase_summary(description: dict[str, Any]) -> str:
    operations = ", ".join(f"{name} {how}" for name, how in description["operations"].items())
    return f"{operations}; on {description['devices']} x {description['device']}"
