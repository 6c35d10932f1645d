"""Runs the cases in waves. A wave's cases compile side by side, and are then timed one at a time."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence

from mkd.base import validate
from mkd.bench.kernels.cases import OVERVIEW, PARTS, REHEARSAL, find, memory_allowance
from mkd.bench.kernels.process import CaseProcess, Report
from mkd.errors import MkdError

REHEARSAL_NOTE = "Rehearsal: tiny cases in the interpreter on a CPU. These times say nothing about a GPU."
_COMPILING_SECONDS, _TIMING_SECONDS = 400, 100  # a case that takes longer has probably hung
_RESERVED_SECONDS = 4  # for timing each case of a wave, however long another compiles


def run(selection: Sequence[str], rehearse: bool, time_limit: float | None) -> Iterator[Report]:
    """Measure the parts and cases named, or all of them. Yields the report so far after each case."""
    parts = REHEARSAL if rehearse else PARTS
    known = ["overview", *parts, *(name for part in parts.values() for name in part)]
    chosen = [validate.choice("a part or case", name, known) for name in selection or parts]
    in_full = [name for choice in chosen if choice != "overview" for name in parts.get(choice, [choice])]
    names = dict.fromkeys([*(OVERVIEW[rehearse] if "overview" in chosen else ()), *in_full])
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)

    with CaseProcess("card", rehearse, brief=False) as process:
        card = process.finish(time.monotonic() + _TIMING_SECONDS)
    if "device" not in card:
        raise MkdError(f"cannot time the kernels (--rehearse needs no GPU): {card['failure']}")
    results = {name: {"failure": "not started"} for name in names}
    report = {"rehearsal": REHEARSAL_NOTE if rehearse else False, "card": card, "cases": results}
    yield report
    for wave in waves(names, rehearse, os.cpu_count() or 1, card.get("usable_bytes") or math.inf):
        ready_by = min(time.monotonic() + _COMPILING_SECONDS, deadline - _RESERVED_SECONDS * len(wave))
        if ready_by <= time.monotonic():
            return
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(CaseProcess(n, rehearse, brief=n not in in_full)) for n in wave]
            for process in processes:
                process.wait_until_ready(ready_by)
            for name, process in zip(wave, processes, strict=True):
                figures = process.finish(min(time.monotonic() + _TIMING_SECONDS, deadline))
                results[name] = {"case": repr(find(name, rehearse)), **figures}
                _add_share_of_limit(results[name], card)
                yield report


def waves(names: Iterable[str], rehearse: bool, cores: int, usable_bytes: float) -> Iterator[list[str]]:
    """In order, with as many cases in each as there are cores and memory for."""
    wave: list[str] = []
    for name in names:
        needed = sum(memory_allowance(find(one, rehearse)) for one in (*wave, name))
        if wave and (len(wave) == cores or needed > usable_bytes):
            yield wave
            wave = []
        wave.append(name)
    yield wave


def _add_share_of_limit(result: Report, card: Report) -> None:
    if "seconds" in result and "failure" not in card:
        floors = {
            "memory": result["bytes"] / card["copy_bytes_per_second"],
            "compute": result["flops"] / card[f"{result['cores']}_flops_per_second"],
        }
        result["bound"] = max(floors, key=floors.__getitem__)
        result["share_of_limit"] = floors[result["bound"]] / result["seconds"]


def has_failures(report: Report) -> bool:
    results = [report["card"], *report["cases"].values()]
    results += [older for result in results for older in result.get("older_cards", {}).values()]
    return any("failure" in result for result in results)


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
    for name, older in result.get("older_cards", {}).items():
        yield f"as {name}: " + (
            f"FAILED: {older['failure']}" if "failure" in older else f"{older['seconds'] * 1e6:,.1f} us"
        )
    others = {"XLA": {"": result.get("xla", {})}, "best of the sweep": result.get("sweep", {})}
    for label, entries in (others | {"fastest peer": result.get("peers", {})}).items():
        if times := [(entry["seconds"], name) for name, entry in entries.items() if "seconds" in entry]:
            seconds, name = min(times)
            yield f"{label} {seconds * 1e6:,.1f} us{name and f' ({name})'}"
    for name, rate in result.get("tokens_per_second", {}).items():
        yield f"{name}: {rate:,.1f} tok/s"
    if "failure" in result:
        yield f"FAILED: {result['failure']}"
