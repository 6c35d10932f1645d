"""Speed by load, and the two published experiments: FP8 against BF16 KV, and INT4 against FP8 weights."""

import functools
import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mkd.bench import machine
from mkd.bench.workload import Load, Log, interleave, measure, pages_needed, variant
from mkd.engine import Engine
from mkd.errors import OptionError
from mkd.memory import byte_counts


def speed(
    engines: Mapping[str, Engine],
    loads: Sequence[Load],
    repeats: int,
    log: Log,
    llama_bench: Path | None = None,
    ggufs: Sequence[Path] = (),
    ik_bench: Path | None = None,
) -> dict[str, Any]:
    runners = {name: functools.partial(measure, llm) for name, llm in engines.items()}
    peers = [("llama.cpp", _llama_cpp, llama_bench), ("ik_llama.cpp", _ik_llama_cpp, ik_bench)]
    for peer, run, binary in peers:
        if binary:
            runners |= {f"{peer} {gguf.stem}": functools.partial(run, binary, gguf) for gguf in ggufs}
    rows = [vars(load) | row for load in loads for row in interleave(runners, load, repeats, log)]
    return {
        "engines": {
            name: llm.describe() | {"weight_bytes": _weight_bytes(llm)} for name, llm in engines.items()
        },
        "repeats": repeats,
        "rows": rows,
        "machine": machine.describe() | {"bandwidth_bytes_s": machine.memory_bandwidth()},
    }


def _weight_bytes(llm: Engine) -> int:
    setup = llm.decode_weights.setup
    return byte_counts.weight_bytes(setup.config, [setup.precision])


def _llama_cpp(binary: Path, gguf: Path, load: Load, seed: int) -> dict[str, float]:
    report = json.loads(_batched_bench(binary, gguf, load, ["--output-format", "jsonl"], r"\{.*speed_tg.*"))
    return {"prefill_tok_s": report["speed_pp"], "decode_tok_s": report["speed_tg"]}


def _ik_llama_cpp(binary: Path, gguf: Path, load: Load, seed: int) -> dict[str, float]:
    """This fork is fastest with its weights repacked at load, and prints only a Markdown table."""
    cells = _batched_bench(binary, gguf, load, ["-rtr"], r"\|( *[\d.]+ \|){10}").split("|")[1:-1]
    _, _, _, _, _, prefill, _, decode, _, _ = map(float, cells)
    return {"prefill_tok_s": prefill, "decode_tok_s": decode}


def _batched_bench(binary: Path, gguf: Path, load: Load, flags: list[str], pattern: str) -> str:
    """The line of its output that matches `pattern`."""
    settings = {"-m": gguf, "-npp": load.context, "-ntg": load.steps, "-npl": load.requests}
    settings |= {"-t": machine.usable_cores(), "-c": load.requests * (load.context + load.steps + 256)}
    command = [str(binary.absolute()), *(str(word) for pair in settings.items() for word in pair), *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    for line in (*result.stdout.splitlines(), *result.stderr.splitlines()):
        if re.fullmatch(pattern, line):
            return line
    last_words = result.stderr.strip().splitlines()[-1:]
    raise OptionError(
        f"{binary} gave no llama-batched-bench result (status {result.returncode}): {last_words}"
    )


def kv(llm: Engine, bf16_requests: int, context: int, steps: int, repeats: int, log: Log) -> dict[str, Any]:
    """Both KV formats in the bytes that hold `bf16_requests` in BF16, swept until each is out of pages."""
    pages = pages_needed(llm, Load(2 * bf16_requests, context, steps)) // 2
    engines = {"bf16": variant(llm, kv="bf16", pages=pages), "fp8": variant(llm, kv="fp8", pages=2 * pages)}
    sweep = sorted({1, *(max(bf16_requests * n // 4, 1) for n in (1, 2, 4, 8, 16))})
    rows = []
    for load in (Load(requests, context, steps) for requests in sweep):
        fitting = {name: e for name, e in engines.items() if pages_needed(e, load) <= e.sizes.decode_pages}
        runners = {name: functools.partial(measure, e) for name, e in fitting.items()}
        rows += [vars(load) | row for row in interleave(runners, load, repeats, log)]
        rows += [{"name": name, **vars(load), "out_of_pages": True} for name in engines.keys() - fitting]
    ran = [row for row in rows if "decode_tok_s" in row]
    peaks = {name: max(r["decode_tok_s"]["median"] for r in ran if r["name"] == name) for name in engines}
    return {
        "engines": {
            name: e.describe() | {"kv_bytes": e.stats().kv_bytes, "kv_tokens": e.stats().kv_tokens}
            for name, e in engines.items()
        },
        "repeats": repeats,
        "rows": rows,
        "peak_tok_s": peaks,
        "fp8_relative_cost_per_token": peaks["bf16"] / peaks["fp8"],
        "machine": machine.describe() | {"bandwidth_bytes_s": machine.memory_bandwidth()},
    }
