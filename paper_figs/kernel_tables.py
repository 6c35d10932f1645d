"""The tables of what was compiled for GPUs."""

from mkd.base.display import table
from mkd.base.validate import format_bytes
from mkd.bench.launches.thunks import GRAPHS, LAUNCHES, MOSAIC, SORT, STEERED
from paper_figs.data import measured

_MODELS = {
    "granite": "Granite",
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


def launches() -> str:
    results = [measured(f"launches_{name}") for name in _MODELS]

    def count(result: dict, scope: str, kind: str) -> str:
        return " / ".join(f"{height[scope].get(kind, 0):,g}" for height in result["rows"] if height[scope])

    def bytes_read(result: dict) -> str:
        return " / ".join(format_bytes(height["slowest_gpu_bytes"]) for height in result["rows"])

    rows = [[title, *(count(result, *what) for result in results)] for title, what in _COUNTS.items()]
    rows.append(["Arrays passed", *(f"{result['arrays_passed']:,}" for result in results)])
    rows.append(["The slowest GPU reads (calculated)", *map(bytes_read, results)])
    return table(["At 1 / 32 rows", *_MODELS.values()], rows)


def whole_steps() -> str:
    rows = [
        [
            f"`{row['config']}`",
            row["phase"],
            f"{row['kv_tokens']:,}",
            f"{row['planned_bytes'] / 2**30:.2f}",
            f"{row['compiled_bytes'] / 2**30:.2f}",
            f"{row['compiled_bytes'] / row['planned_bytes'] - 1:+.2%}",
            f"{row['temporary_bytes'] / 2**20:,.0f}",
            *(str(row[name]) for name in ("kernels", "spill_bytes")),
        ]
        for row in measured("whole_steps")["rows"]
    ]
    memory = ["Planned GiB", "Compiled GiB", "Difference", "Temporary MiB"]
    return table(["Config", "Phase", "KV tokens", *memory, "Kernels", "Spills"], rows)


def emulated_model() -> str:
    result = measured("emulated_model")
    rows = [
        [
            name,
            "Yes" if plain["token_ids"] == result["token_ids"] else "No",
            *(f"{kl:.2g}" for kl in plain["kl"]),
        ]
        for name, plain in result["plain_jax"].items()
    ]
    return table(["Plain JAX with", "Same tokens", "KL: prefill", "First decode", "Second decode"], rows)


def startup() -> str:
    steps = measured("startup")["steps"]
    rows = [[s["phase"].capitalize(), f"{s['rows']} x {s['tokens']:,}", f"{s['seconds']:.0f}"] for s in steps]
    total = ["All", "", f"{sum(step['seconds'] for step in steps):.0f}"]
    return table(["Step", "Rows x tokens", "Seconds"], [*rows, total])
