"""A trace of `jax.profiler`, by step function, layer and operation.

An event names only its instruction. The trace also holds each program, where that instruction has its scopes.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from google.protobuf import empty_pb2, unknown_fields

from mkd.base import naming, validate
from mkd.errors import OptionError

# Field numbers in XLA's xplane.proto, hlo.proto and xla_data.proto, for which JAX has no classes.
_PLANES, _EVENT_METADATA, _MAP_VALUE, _PROGRAM_NAME, _STATS, _BYTES = 1, 4, 2, 2, 5, 6
_MODULE, _COMPUTATIONS, _INSTRUCTIONS, _NAME, _OPCODE, _METADATA, _OP_NAME = 1, 3, 2, 1, 2, 7, 2
_ENCLOSING = (b"while", b"conditional", b"call")
_KEYS = ("step", "layer", "operation")
_ROWS_SHOWN = 20


class Event(NamedTuple):
    """One run of one instruction."""

    step: str  # the jitted function, such as "decode_step"
    layer: int | None
    operation: str
    thread: str
    start: float  # seconds
    seconds: float


@dataclass(frozen=True)
class Profile:
    """What ran on the device during a trace."""

    events: tuple[Event, ...]

    def seconds(self, *by: str) -> dict[Any, float]:
        """Totals by any of "step", "layer" and "operation", the largest first. Several make tuples."""
        names = [validate.choice("a profile's key", name, _KEYS) for name in by or _KEYS]
        totals: dict[Any, float] = defaultdict(float)
        for event in self.events:
            key = tuple(getattr(event, name) for name in names)
            totals[key if len(key) > 1 else key[0]] += event.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """As JSON for Perfetto, with names such as "decode_step/layer_3/attention"."""
        threads = {name: id for id, name in enumerate(dict.fromkeys(one.thread for one in self.events))}
        slices = []
        for event in self.events:
            layer = "" if event.layer is None else f"layer_{event.layer}/"
            name = f"{event.step}/{layer}{event.operation}"
            times = {"ts": event.start * 1e6, "dur": event.seconds * 1e6}
            slices.append({"ph": "X", "pid": 0, "tid": threads[event.thread], "name": name, **times})
        Path(path).write_text(json.dumps({"traceEvents": slices}))

    def __repr__(self) -> str:
        totals = self.seconds("step", "operation")
        whole = sum(totals.values())
        lines = [f"Profile of {whole * 1e3:.1f} ms"]
        for (step, operation), seconds in list(totals.items())[:_ROWS_SHOWN]:
            lines.append(f"  {step:<20} {operation:<24} {seconds * 1e3:9.2f} ms {seconds / whole:6.1%}")
        return "\n".join(lines)


def read_profile(folder: str | os.PathLike[str]) -> Profile:
    """The newest trace that `jax.profiler.trace(folder)` wrote."""
    files = list(Path(folder).glob("plugins/profile/*/*.xplane.pb"))
    if not files:
        raise OptionError(f"{folder} holds no trace; give the folder that jax.profiler.trace was given")
    trace = max(files, key=os.path.getmtime).read_bytes()
    events = tuple(_events(trace))
    if not events:
        raise OptionError(f"the trace in {folder} shows no step")
    return Profile(events)


def _events(trace: bytes) -> Iterator[Event]:
    programs = defaultdict(list)
    for program in _fields(trace, _PLANES, _EVENT_METADATA, _MAP_VALUE):
        if paths := dict(_scope_paths(program)):
            programs[next(_fields(program, _PROGRAM_NAME)).decode().rpartition("(")[0]].append(paths)
    for (module, _), run in _runs(trace).items():
        # Not by its id: the events of a program from the compilation cache have another process's.
        names = {event.operation for event in run}
        fitting = [paths for paths in programs[module] if names <= paths.keys()]
        if not fitting:
            raise OptionError(f"the trace lacks the program {module}; leave enable_hlo_proto on")
        paths = min(fitting, key=len)
        for event in run:
            if (path := paths[event.operation]) is not None:
                layer, operation = naming.layer_and_operation(path)
                yield event._replace(layer=layer, operation=operation)


def _runs(trace: bytes) -> dict[tuple[str, int], list[Event]]:
    """By program name and run. An event's `operation` is still the name of its instruction."""
    runs = defaultdict(list)
    for plane in jax.profiler.ProfileData.from_serialized_xspace(trace).planes:
        for line in plane.lines:
            for event in line.events:
                stats = dict(event.stats)
                if stats.keys() >= {"hlo_module", "hlo_op", "run_id"}:
                    module, times = stats["hlo_module"], (event.start_ns * 1e-9, event.duration_ns * 1e-9)
                    found = Event(module.removeprefix("jit_"), None, stats["hlo_op"], line.name, *times)
                    runs[module, stats["run_id"]].append(found)
    return runs


def _scope_paths(program: bytes) -> Iterator[tuple[str, str | None]]:
    """By instruction name. One that only runs others has None, or their time would count twice."""
    for instruction in _fields(program, _STATS, _BYTES, _MODULE, _COMPUTATIONS, _INSTRUCTIONS):
        path = next(_fields(instruction, _METADATA, _OP_NAME), b"").decode()
        is_enclosing = next(_fields(instruction, _OPCODE)) in _ENCLOSING
        yield next(_fields(instruction, _NAME)).decode(), None if is_enclosing else path


def _fields(message: bytes, number: int, *inner: int) -> Iterator[Any]:
    """Every value at this path of field numbers."""
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        if field.field_number == number:
            yield from _fields(field.data, *inner) if inner else (field.data,)
