"""What each phase really runs on, read from its matrices and not from what was asked for."""

from collections import defaultdict
from typing import Any

from mkd import backends
from mkd.backends import native
from mkd.base.validate import format_bytes
from mkd.engine.options import phases_of
from mkd.engine.reports import Stats
from mkd.formats import Simulated
from mkd.formats.interface import Format
from mkd.formats.weights import Float, FourBit
from mkd.model.held_formats import held_precision
from mkd.model.weights import Weights


def describe_phase(weights: Weights, page_size: int, role: str) -> dict[str, Any]:
    setup = weights.setup
    if setup.phase not in phases_of(role):  # its backend and devices are another process's
        return {"precision": setup.precision.to_dict()}
    kinds: dict[str, set[str]] = defaultdict(set)
    for tensor, matrix in weights.matrices():
        asked = tensor.format(setup.config, setup.precision)
        if tensor.is_quantised or not isinstance(asked, Float):
            operation = "rest" if tensor.role != "weights" else "experts" if setup.config.experts else "mlp"
            held = _in_words(asked, matrix.weight_format)
            inputs = f"simulated {one}" if isinstance(one := matrix.activations, Simulated) else one
            kinds[operation].add(f"{held} x {inputs} activations ({matrix.backend})")
    for layer in range(setup.config.layers):
        cached = {name: setup.precision.cached_format(layer, name) for name in setup.config.cached(layer)}
        for name, kv in cached.items():
            what = "KV" if len(set(cached.values())) == 1 else name
            backend = setup.attention_backend(page_size, layer)
            kinds["attention"].add(f"{_in_words(kv, kv.stored_as)} {what} ({backend})")
        if layer in setup.config.recurrent_layers:
            state = setup.precision.state_format(layer, "state")
            kinds["delta rule"].add(
                f"{_in_words(state, state.stored_as)} state ({setup.delta_backend(layer)})"
            )
    attention = " and ".join(sorted(kinds.pop("attention")))
    if group := next((one for one in reversed(setup.cache_groups) if one.recent), None):
        first = "the first page and " if group.has_wide_first_page else ""
        tokens, backend = (
            group.most_read(page_size) * page_size,
            setup.attention_backend(page_size, group.layers[0], True),
        )
        attention += f" with {first}the last {tokens} tokens wide ({backend})"
    kinds["attention"] = {attention}
    device = setup.mesh.devices.flat[0].device_kind
    if setup.backend.root is native.BACKEND:
        device += f" with {native.build.load().instruction_set}"
    return {
        "precision": held_precision(weights).to_dict(),
        "backend": setup.backend.name,
        "operations": {operation: " and ".join(sorted(kinds[operation])) for operation in sorted(kinds)},
        "kernels": backends.kernels_in_words(setup.backend),
        "device": device,
        "devices": setup.mesh.size,
        "kv_sharding": "tokens" if setup.token_ways > 1 else "heads",
    }


def _in_words(asked: Format, held: Format) -> str:
    if asked.is_nominal:
        return f"{asked} simulated in {held}"
    return f"{held} group {held.group}" if isinstance(held, FourBit) else held.name


def _phase_summary(description: dict[str, Any]) -> str:
    operations = ", ".join(f"{name} {how}" for name, how in description["operations"].items())
    split = ", with the cache split by tokens" if description["kv_sharding"] == "tokens" else ""
    kernels = f" with {description['kernels']}" if description["kernels"] else ""
    return f"{operations}; on {description['devices']} x {description['device']}{kernels}{split}"


def phase_summaries(described: dict[str, Any]) -> dict[str, str]:
    elsewhere = (
        f"at {', '.join(described['prefill_urls'])}" if described["prefill_urls"] else "in other processes"
    )
    return {
        phase: _phase_summary(described[phase]) if phase in phases_of(described["role"]) else elsewhere
        for phase in ("prefill", "decode")
    }


def summary(described: dict[str, Any], stats: Stats, max_context: int) -> dict[str, str]:
    lines = phase_summaries(described)
    lines["cache"] = (
        f"{stats.kv_tokens} tokens in {format_bytes(stats.kv_bytes)}, "
        f"max_context {max_context}, integrity {described['integrity']}"
    )
    tiers = [f"{described['host_kv_tokens']} tokens in host memory"] if described["host_kv_tokens"] else []
    if described["kv_store"]:
        tiers.append(f"a store at {described['kv_store']}")
    if tiers:
        lines["tiers"] = " and ".join(tiers)
    if described["draft"]:
        lines["draft"] = f"{described['draft']}, up to {described['draft_tokens']} tokens a step"
    return lines | ({"limit": described["pool_limit"]} if described["pool_limit"] else {})
