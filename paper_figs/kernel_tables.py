"""The tables of what was compiled for GPUs."""

from mkd.base.validate import format_bytes
from mkd.bench.launches.thunks import GRAPHS, LAUNCHES, MOSAIC, SORT, STEERED
from paper_figs.data import Table, measured, mib

_MODELS = {
    "granite": "Granite",
    "qwen3_a100": "Qwen3-30B, A100",
    "qwen3_l4": "Qwen3-30B, L4",
    "kimi": "Kimi K2.6",
    "kimi_split": "Kimi, split cache",
    "glm": "GLM 5.2",
    "glm_split": "GLM, split cache",
}
_COUNTS = {
    "Launches a layer": ("layer", LAUNCHES),
    "of which Mosaic kernels": ("layer", MOSAIC),
    "More for each indexer": ("indexer", LAUNCHES),
    "Launches in the whole step": ("step", LAUNCHES),
    "Sorts": ("step", SORT),
    "Loops and branches that the host steers": ("step", STEERED),
    "CUDA graphs": ("step", GRAPHS),
}


def launches() -> Table:
    results = [measured(f"launches_{name}") for name in _MODELS]

    def count(result: dict, scope: str, kind: str) -> str:
        return " / ".join(f"{height[scope].get(kind, 0):,g}" for height in result["rows"] if height[scope])

    def bytes_read(result: dict) -> str:
        return " / ".join(format_bytes(height["slowest_gpu_bytes"]) for height in result["rows"])

    yield "At 1 / 32 rows", *_MODELS.values()
    for title, what in _COUNTS.items():
        yield title, *(count(result, *what) for result in results)
    yield "Arrays passed", *(f"{result['arrays_passed']:,}" for result in results)
    yield "The slowest GPU reads (calculated)", *map(bytes_read, results)


def mtp_launches() -> Table:
    (height,) = measured("launches_glm_mtp")["rows"]
    yield f"At {height['rows']} rows", "The step", "Three drafts"
    for title, (scope, kind) in _COUNTS.items():
        if scope == "step":
            yield title, *(f"{height[part].get(kind, 0):,}" for part in ("step", "drafter"))


def whole_steps(result: str = "whole_steps") -> Table:
    memory = "Planned GiB", "Compiled GiB", "Difference", "Temporary MiB"
    yield "Recipe", "GPUs", "Phase", "KV tokens", *memory, "Kernels", "Spills"
    for row in measured(result)["rows"]:
        yield (
            f"`{row['config']}`",
            f"{row['gpus']} x {row['device'].upper()}",
            row["phase"],
            f"{row['kv_tokens']:,}",
            f"{row['planned_bytes'] / 2**30:.2f}",
            f"{row['compiled_bytes'] / 2**30:.2f}",
            f"{row['compiled_bytes'] / row['planned_bytes'] - 1:+.2%}",
            mib(row["temporary_bytes"]),
            row["kernels"],
            row["spill_bytes"],
        )


def whole_step_int4() -> Table:
    return whole_steps("whole_step_int4")


def whole_steps_recurrent() -> Table:
    more = {"Slots": "slots", "Launches": "launches", "Host-steered": "host_steered"}
    header, *rows = whole_steps("whole_steps_recurrent")
    yield *header, *more
    for row, result in zip(rows, measured("whole_steps_recurrent")["rows"], strict=True):
        yield *row, *(f"{result[name]:,}" for name in more.values())


def kernel_resources() -> Table:
    kernels = measured("kernel_resources")["kernels"]
    yield "Registers / KiB / instructions / barriers", *map(str.upper, next(iter(kernels.values())))
    for name, by_card in kernels.items():
        yield name, *map(_resources, by_card.values())


def _resources(one: dict) -> str:
    counts = one["registers"], one["shared_bytes"] / 1024, one["loop_instructions"], one["loop_barriers"]
    return " / ".join(f"{count:,.0f}" for count in counts)


def traffic() -> Table:
    operations = measured("kernel_resources")["traffic"]
    yield "At 1 / 32 rows", *map(str.upper, next(iter(operations.values())))
    for name, by_card in operations.items():
        yield name, *(" / ".join(f"{ratio:.2f}" for ratio in ratios) for ratios in by_card.values())


def emulated_model() -> Table:
    result = measured("emulated_model")
    yield "Plain JAX with", "Same tokens", "KL: prefill", "First decode", "Second decode"
    for name, plain in result["plain_jax"].items():
        same_tokens = "Yes" if plain["token_ids"] == result["token_ids"] else "No"
        yield name, same_tokens, *(f"{kl:.2g}" for kl in plain["kl"])


def startup() -> Table:
    steps = measured("startup")["steps"]
    yield "Step", "Rows x tokens", "Seconds"
    for step in steps:
        yield step["phase"].capitalize(), f"{step['rows']} x {step['tokens']:,}", f"{step['seconds']:.0f}"
    yield "All", "", f"{sum(step['seconds'] for step in steps):.0f}"
