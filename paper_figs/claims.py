"""Each published claim beside mkd's result. The figures follow results/, but the verdicts do not."""

from collections.abc import Callable

import mkd
from mkd.bench.shapes import GLM_5_2
from paper_figs import data, estimates
from paper_figs.data import Table, measured

HEADER = ["Claim", "Published", "mkd", "Verdict"]
UNRESOLVED = "Not reproduced: no significant change, but the intervals are wider than the claim"


def _ratios(ratios: list[float]) -> str:
    return ", ".join(f"{ratio:.2f}x" for ratio in ratios)


def _points(recipe: str) -> str:
    changes = [100 * row["difference"]["mean"] for row in data.task_rows(recipe)]
    return f"[{min(changes):+.1f} to {max(changes):+.1f} points](quality.md#tasks)"


def _agreement(planned: Callable[[str], float], published: dict[str, int]) -> str:
    gap = max(abs(planned(format) / figure - 1) for format, figure in published.items())
    return f"[Planned: both within {gap:.1%}](planning.md#capacity)"


def kv_claims() -> Table:
    tokens = _agreement(data.planned_kv_tokens, data.PUBLISHED_KV_TOKENS)
    wide, narrow = (row["decode_tok_s"]["median"] for row in measured("kv_long")["rows"])
    gains = [peak["fp8"] / peak["bf16"] - 1 for peak in (measured(f"kv_{n}")["peak_tok_s"] for n in (32, 4))]
    link = "performance.md#fp8-against-bf16-kv"
    yield HEADER
    yield from [
        ["Resident tokens double", "686,000 to 1.37 million", tokens, "Reproduced by arithmetic"],
        [
            "Each token is slower",
            "By 4 to 9%",
            f"[{narrow / wide - 1:.0%} faster]({link}) at 4k context",
            "Needs a GPU",
        ],
        [
            "Peak throughput rises, so a token costs less",
            "+41%, where BF16 stops at 32 requests",
            f"[{gains[0]:+.0%} there, and {gains[1]:+.0%} where it stops at 4]({link})",
            "Reproduced with the smaller pool; within the noise with the larger",
        ],
        ["Accuracy holds", "-1.0 to +0.8 points", _points("fp8/fp8,kv=fp8"), UNRESOLVED],
    ]


def weight_claims() -> Table:
    sizes = _agreement(data.planned_weight_gib, data.PUBLISHED_WEIGHT_GB)
    room = mkd.plan(GLM_5_2, gpus=8, weights="int4", rest="bf16", kv="fp8").kv_tokens
    speeds = zip(data.weight_speeds("int4 experts"), data.weight_speeds("fp8"), strict=True)
    gains = [int4["median"] / fp8["median"] for int4, fp8 in speeds]
    published = [int4 / fp8 for fp8, int4 in zip(*data.PUBLISHED_WEIGHT_TOK_S.values(), strict=True)]
    wide, narrow, _ = map(estimates.glm_speeds, estimates.GLM_RECIPES.values())
    estimated = [int4 / fp8 for fp8, int4 in zip(wide, narrow, strict=True)]
    link = "performance.md#int4-against-fp8-weights"
    yield HEADER
    yield from [
        ["The checkpoint shrinks", "705 to 421 GB", sizes, "Reproduced, if GB means GiB"],
        [
            "That leaves room for KV",
            "1.18 million tokens",
            f"[Planned: {room / data.PUBLISHED_GLM_TOKENS - 1:.0%} more](planning.md#capacity)",
            "Not reproduced",
        ],
        [
            "Decode is faster, at 1, 32 and 64 requests",
            _ratios(published[:3]),
            f"[{_ratios(gains[:3])}]({link})",
            "Reproduced in direction; the size needs a GPU",
        ],
        [
            "The same, by the planner's estimate for GLM",
            _ratios(published[:3]),
            f"[Estimated: {_ratios(estimated[:3])}](planning.md#its-error-on-glm)",
            "Not reproduced at 1 request, where the estimate has INT4 slower",
        ],
        ["Prefill is slower", _ratios(published[3:]), f"[{_ratios(gains[3:])}]({link})", "Needs a GPU"],
        ["Accuracy holds", "Within 0.8 points", _points("calibrated"), UNRESOLVED],
    ]


def check_claims() -> Table:
    fraction = max(row["check_share_of_step"] for row in measured("integrity")["cost"])
    yield HEADER
    yield from [
        [
            "A reallocated page aborts its reader",
            "Stated",
            "[Every injected stale page is caught](quality.md#injected-faults)",
            "Reproduced",
        ],
        [
            "The check is cheap",
            "Under 1% of throughput and p95 latency",
            f"[At most {fraction:.2%} of a step](performance.md#the-page-checks-cost)",
            "Reproduced on a CPU; a GPU's steps are shorter",
        ],
    ]
