"""Runs each case in a process of its own, since a faulty kernel ruins its process's CUDA context."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from mkd.base import validate
from mkd.bench.kernels.cases import PARTS, REHEARSAL, Steps, find
from mkd.errors import MkdError

Report = dict[str, Any]

REHEARSAL_NOTE = "Rehearsal: tiny cases in the interpreter on a CPU. These times say nothing about a GPU."
_KERNEL_SECONDS, _STEPS_SECONDS = 150, 400  # a case that takes longer has probably hung


def run(selection: Sequence[str], rehearse: bool, time_limit: float | None) -> Iterator[Report]:
    """Measure the parts and cases named, or all of them. Yields the report so far after each case."""
    parts = REHEARSAL if rehearse else PARTS
    known = [*parts, *(name for part in parts.values() for name in part)]
    chosen = [validate.choice("a part or case", name, known) for name in selection or parts]
    names = dict.fromkeys(name for choice in chosen for name in parts.get(choice, [choice]))
    deadline = time.monotonic() + (float("inf") if time_limit is None else time_limit)

    card = _isolated("card", rehearse, _KERNEL_SECONDS)
    if "device" not in card:
        raise MkdError(f"cannot time the kernels (--rehearse needs no GPU): {card['failure']}")
    results = {name: {"failure": "not started"} for name in names}
    report = {"rehearsal": REHEARSAL_NOTE if rehearse else False, "card": card, "cases": results}
    yield report
    for name in names:
        case, left = find(name, rehearse), deadline - time.monotonic()
        if left > 0:
            limit = _STEPS_SECONDS if isinstance(case, Steps) else _KERNEL_SECONDS
            results[name] = {"case": repr(case), **_isolated(name, rehearse, min(left, limit))}
            _add_share_of_limit(results[name], card)
            yield report


def _isolated(name: str, rehearse: bool, seconds: float) -> Report:
    command = [sys.executable, "-m", "mkd.bench.kernels.measure", name, *["--rehearse"] * rehearse]
    # Without preallocation, PyTorch's peers find room beside JAX.
    settings = {"JAX_PLATFORMS": "cpu"} if rehearse else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result: Report = {}
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, env=os.environ | settings)
        output = done.stdout
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            result |= {"failure": f"exit {done.returncode}: {log.rpartition(chr(10))[2]}", "log": log[-3000:]}
    except subprocess.TimeoutExpired as expired:
        output, result["failure"] = expired.stdout or b"", f"stopped after {seconds:.0f} s"
    for line in output.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # libraries print too
            result |= json.loads(line)
    return result


def _add_share_of_limit(result: Report, card: Report) -> None:
    if "seconds" in result and "failure" not in card:
        floors = {
            "memory": result["bytes"] / card["copy_bytes_per_second"],
            "compute": result["flops"] / card[f"{result['cores']}_flops_per_second"],
        }
        result["bound"] = max(floors, key=floors.__getitem__)
        result["share_of_limit"] = floors[result["bound"]] / result["seconds"]


def has_failures(report: Report) -> bool:
    return any("failure" in result for result in (report["card"], *report["cases"].values()))


def as_text(report: Report) -> str:
    card = report["card"]
    lines = [report["rehearsal"]] if report["rehearsal"] else []
    limits = card.get("failure") or (
        f"copies {card['copy_bytes_per_second'] / 1e12:.3g} TB/s, multiplies at "
        f"{card['bf16_flops_per_second'] / 1e12:.3g} (BF16) and "
        f"{card['fp8_flops_per_second'] / 1e12:.3g} (FP8) TFLOP/s"
    )
    lines.append(f"{card['device']}, JAX {card['jax']}: {limits}")
    for name, result in report["cases"].items():
        lines += [name, *(f"  {line}" for line in _describe(result))]
    return "\n".join(lines)


def _describe(result: Report) -> Iterator[str]:
    if "seconds" in result:
        yield f"kernel {result['seconds'] * 1e6:,.1f} us, error {result['error']:.1e}"
    if "bound" in result:
        yield f"{result['share_of_limit']:.0%} of the {result['bound']} limit"
    others = {"XLA": {"": result.get("xla", {})}, "best of the sweep": result.get("sweep", {})}
    for label, entries in (others | {"fastest peer": result.get("peers", {})}).items():
        if times := [(entry["seconds"], name) for name, entry in entries.items() if "seconds" in entry]:
            seconds, name = min(times)
            yield f"{label} {seconds * 1e6:,.1f} us{name and f' ({name})'}"
    for name, rate in result.get("tokens_per_second", {}).items():
        yield f"{name}: {rate:,.1f} tok/s"
    if "failure" in result:
        yield f"FAILED: {result['failure']}"
