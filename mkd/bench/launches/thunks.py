"""Reading XLA's dump of a GPU program. A thunk is one item of work: a kernel, a copy, a loop or a graph."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from mkd.errors import MkdError

_CONTROL = ("kWhile", "kConditional")
_GRAPH = "kCommandBuffer"
_NOT_LAUNCHES = (
    _GRAPH,
    *_CONTROL,
    "kAsyncStart",
    "kAsyncDone",
    "kSequential",
    "kDynamicSlice",
    "kDynamicSliceFusion",
)

LAUNCHES, GRAPHS, OUTSIDE, IN_LOOPS, STEERED = TOTALS = (
    "launches",
    "CUDA graphs",
    "launches outside any graph",
    "launches in loops, counted once",
    "host-steered loops and branches",
)
SORT, MOSAIC = "sort or top-k", "Mosaic kernel"


class Launch(NamedTuple):
    """One piece of work that the GPU is given."""

    kind: str
    result: str  # its dtype and shape
    source: str  # the JAX operation that it ends with


class Program(NamedTuple):
    """A compiled step, as its launches."""

    launches: list[Launch]  # in order; a loop's body is listed once
    counts: Counter[str]  # TOTALS, and the launches of each kind
    temporary_bytes: int


def read_program(folder: Path, temporary_bytes: int) -> Program:
    """From the folder that was given as `xla_dump_to`."""

    def dumped(pattern: str) -> str:
        # Of two thunk sequences, the one with the longer name is from after graphs were made.
        paths = sorted(folder.glob(pattern), key=lambda path: len(path.name))
        if not paths:
            raise MkdError(f"this version of XLA dumped no {pattern}, so its launches cannot be counted")
        return paths[-1].read_text()

    instructions = dict(
        re.findall(r"(?m)^\s+(?:ROOT )?%?([\w.-]+) = (.*)", dumped("*gpu_after_optimizations.txt"))
    )
    named = re.findall(r'annotation: "([^"]*)"\s+thunk_id: (\d+)', dumped("*thunk_metadata.txt"))
    names = {int(number): name for name, number in named}
    launches, totals = [], Counter[str]()
    parents: dict[int, str] = {}  # by indentation
    for indent, number, thunk in re.findall(r"(?m)^( *)(\d+): (k\w+)", dumped("*thunk_sequence*.txt")):
        parents = {depth: parent for depth, parent in parents.items() if depth < len(indent)}
        is_in_graph, is_in_loop = _GRAPH in parents.values(), "kWhile" in parents.values()
        parents[len(indent)] = thunk
        totals[GRAPHS] += thunk == _GRAPH
        totals[STEERED] += thunk in _CONTROL and not is_in_graph
        if thunk not in _NOT_LAUNCHES:
            name = names.get(int(number), "")
            launches.append(_describe(thunk, name, instructions.get(name, "")))
            totals.update({LAUNCHES: 1, OUTSIDE: not is_in_graph, IN_LOOPS: is_in_loop})
    if not launches:
        raise MkdError("this version of XLA lists its thunks in a form that mkd cannot read")
    return Program(launches, totals + Counter(launch.kind for launch in launches), temporary_bytes)


def _describe(thunk: str, name: str, instruction: str) -> Launch:
    results = re.findall(r"\w+\[[\d,]*\]", re.split(r" [\w-]+\(", instruction)[0])
    operation = re.search(r'op_name="([^"]*)"', instruction)
    source = "/".join(operation[1].split("/")[-2:]) if operation else name
    if re.match(r"kAll|kReduceScatter|kCollective", thunk):
        kind = f"{thunk[1:]} {results[0].partition('[')[0]}" if results else thunk[1:]
    elif "mosaic_gpu" in instruction:
        kind = MOSAIC
    elif re.search("sort|top_?k", f"{name} {source.rpartition('/')[2]}", re.I) or re.search(
        "TopK|RadixSort", instruction
    ):
        kind = SORT
    elif re.search("Gemm|Cublas", thunk) or "gemm_fusion" in name:
        kind = "XLA or cuBLAS matmul"
    elif re.match("kCopy|kMem|kPartitionId|kReplicaId", thunk):
        kind = "copy or memset"
    else:
        kind = "XLA scatter" if re.search("scatter|dynamic_update", name) else "other XLA kernel"
    return Launch(kind, " ".join(results), source)
