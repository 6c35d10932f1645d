"""The three kinds of figure: published, measured (in results/), and calculated by the planner."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import mkd
from mkd.bench.shapes import GLM_5_2, KIMI_K2_6
from mkd.evaluate.intervals import mean_with_interval
from mkd.evaluate.reports import TOKENS_PER_BLOCK

RESULTS = Path(__file__).with_name("results")

Table = Iterator[Sequence[object]]  # its header, and then its rows

# From translations and digests of Cloudflare's "Smaller, faster, safer: running Kimi and GLM at scale".
PUBLISHED_KV_TOKENS = {"bf16": 686_000, "fp8": 1_370_000}
PUBLISHED_KV_TOK_S = {
    "bf16": {1: 137, 8: 731, 16: 1106, 32: 1558},
    "fp8": {1: 125, 8: 689, 16: 1028, 32: 1489, 64: 2192},
}
PUBLISHED_WEIGHT_GB = {"fp8": 705, "int4": 421}
PUBLISHED_GLM_TOKENS = 1_180_000
WEIGHT_LOADS = ("Decode, 1", "Decode, 32", "Decode, 64", "Prefill")
PUBLISHED_WEIGHT_TOK_S = {"fp8": (60, 994, 1672, 10160), "int4": (92, 1267, 1933, 8660)}
PUBLISHED_FP8_KV_POINTS = {"gsm8k": 94.09 - 94.24, "arc_easy": 89.14 - 89.06, "arc_challenge": 67.49 - 66.72}

BEST = "granite-best.toml"
ALL_INT8 = "int8,kv=int8"
DEFAULTS = "fp8/int4,kv=fp8"
ALL_INT4 = "int4,rest=int4,kv=fp8"
RECIPE_WORDS = {
    "bf16 (noise floor)": "BF16 (noise floor)",
    "bf16/bf16,kv=fp8": "BF16, FP8 cache",
    "fp8": "FP8",
    "fp8/fp8,kv=fp8": "FP8, FP8 cache",
    DEFAULTS: "Defaults: INT4 experts",
    "fp8/int4,kv=fp8,group=128": "INT4 experts in groups of 128",
    "fp8/nvfp4,kv=fp8": "NVFP4 experts",
    "fp8/int4,rest=int4,kv=fp8": "All INT4 in decode",
    ALL_INT4: "All INT4 in both phases",
    ALL_INT8: "All INT8",
    BEST: "Tuned mix",
}

_CACHES = {
    "kv=bf16": "BF16",
    "kv=fp8": "FP8",
    "kv=int4": "INT4",
    "kv=int4,kv_recent=128": "INT4, 128 recent",
    "balanced-recent": "INT4, 128 recent, calibrated",
    "kv=int8,*.values=int4,kv_recent=128": "INT8 keys, INT4 values, 128 recent",
}

TASK_WORDS = {"gsm8k": "GSM8K", "arc_easy": "ARC-Easy", "arc_challenge": "ARC-Challenge", "mmlu": "MMLU"}
TASK_METRICS = {
    "gsm8k": "exact_match, strict-match",
    "arc_easy": "acc",
    "arc_challenge": "acc",
    "mmlu": "acc",
}
TASK_RECIPES = {
    "fp8": "FP8, BF16 KV",
    "fp8/fp8,kv=fp8": "FP8, FP8 KV",
    "calibrated": "calibrated INT4, FP8 KV",
}


def measured(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def cache_words(recipe: str) -> str:
    return _CACHES[recipe.rpartition("/bf16,")[2]]


def spread(figure: dict, form: str = ".0f", scale: float = 1) -> str:
    middle, low, high = (format(figure[name] * scale, form) for name in ("median", "min", "max"))
    return f"{middle} ({low}-{high})"


def interval(figure: dict, form: str, key: str = "mean", scale: float = 1) -> str:
    middle, low, high = (format(figure[name] * scale, form) for name in (key, "low", "high"))
    return f"{middle} ({low} to {high})"


def mib(size: int) -> str:
    return f"{size / 2**20:,.0f}"


def cpu(result: dict[str, Any]) -> str:
    return result["machine"]["device"].replace("(R)", "").replace("Processor @", "at")


def hardware(result: dict[str, Any]) -> str:
    return f"{result['machine']['threads']} cores of an {cpu(result)}"


def origin(result: dict[str, Any]) -> tuple[str, str]:
    return result["machine"]["device"], result["machine"]["commit"]


def task_rows(recipe: str) -> list[dict[str, Any]]:
    rows = measured("tasks")["rows"]
    return [row for row in rows if row["recipe"] == recipe and row["metric"] == TASK_METRICS[row["task"]]]


def planned_kv_tokens(kv: str, kv_sharding: str = "heads") -> int:
    return mkd.plan(KIMI_K2_6, gpus=8, weights="int4", rest="bf16", kv=kv, kv_sharding=kv_sharding).kv_tokens


def planned_weight_gib(weights: str) -> float:
    rest = "fp8" if weights == "fp8" else "bf16"
    return mkd.plan(GLM_5_2, gpus=8, weights=weights, rest=rest).weight_bytes / 2**30


def weight_speeds(engine: str) -> list[dict[str, float]]:
    """In the order of WEIGHT_LOADS."""
    rows = [row for row in measured("weights")["rows"] if row["name"] == engine]
    return [*(row["decode_tok_s"] for row in rows), rows[0]["prefill_tok_s"]]


def paired_kl_change(result: dict[str, Any]) -> dict[str, float]:
    first, second = map(np.array, result["kl"].values())
    return mean_with_interval(second - first, TOKENS_PER_BLOCK)
