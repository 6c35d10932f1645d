"""The pictures. Each panel's title says whether it is published, measured or estimated, and on what."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mkd.bench.load_figure import draw_load
from paper_figs import data
from paper_figs.data import hardware, measured

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#999999"
OUTCOME_COLOURS = {"caught": "#bfe3d0", "harmless": "#e6e6e6", "silently wrong": "#f2b09a"}


def _panels(count: int, width: float = 10, height: float = 3.6, **grid: object) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False, **grid)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, fontsize=10, loc="left")


def _bars(
    axes: Axes, groups: list[str], series: dict[str, list[float]], form: str, colours: list[str]
) -> None:
    width = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        axes.bar_label(
            axes.bar(places, values, width, label=name, color=colours[index]), fmt=form, fontsize=8
        )
    axes.set_xticks(range(len(groups)), groups)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=len(series), loc="upper center", fontsize=9)


def _errors(figures: list[dict], middle: str, low: str, high: str, scale: float = 1) -> np.ndarray:
    return scale * np.array([[one[middle] - one[low], one[high] - one[middle]] for one in figures]).T


def capacity() -> Figure:
    figure, (tokens, sizes) = _panels(2)
    kv, weights = data.PUBLISHED_KV_TOKENS, data.PUBLISHED_WEIGHT_GB
    series = {
        "published": [count / 1000 for count in kv.values()],
        "estimated by mkd plan": [data.planned_kv_tokens(format) / 1000 for format in kv],
    }
    _bars(tokens, ["BF16 KV", "FP8 KV"], series, "{:,.0f}", [GREY, BLUE])
    _title(tokens, "Kimi K2.6 on 8 H200s: thousands of resident tokens")
    series = {
        'published ("GB")': list(weights.values()),
        "estimated by mkd plan (GiB)": list(map(data.planned_weight_gib, weights)),
    }
    _bars(sizes, ["FP8", "INT4 experts"], series, "{:.0f}", [GREY, BLUE])
    _title(sizes, "GLM 5.2: size of the weights")
    return figure


def kv_throughput() -> Figure:
    figure, panels = _panels(3, 12)
    colours = {"bf16": BLUE, "fp8": ORANGE}
    for format, speeds in data.PUBLISHED_KV_TOK_S.items():
        panels[0].plot(*zip(*speeds.items(), strict=True), "o--", color=colours[format], mfc="white")
    _title(panels[0], "Published: Kimi K2.6 on H200s\nEach line ends where its pool is full")
    for axes, limit in zip(panels[1:], (32, 4), strict=True):
        result = measured(f"kv_{limit}")
        for format, colour in colours.items():
            rows = [row for row in result["rows"] if row["name"] == format and "decode_tok_s" in row]
            speeds = [row["decode_tok_s"] for row in rows]
            points = [row["requests"] for row in rows], [speed["median"] for speed in speeds]
            ranges = _errors(speeds, "median", "min", "max")
            axes.errorbar(*points, ranges, fmt="o-", color=colour, capsize=3, label=f"{format.upper()} KV")
        _title(axes, f"Measured: Granite, {hardware(result)}\nBF16 holds {limit} requests; median and range")
    for axes in panels:
        axes.set(xlabel="concurrent requests", ylabel="decode, tokens a second", ylim=0, xlim=0)
    panels[1].legend(frameon=False, loc="lower right")
    return figure


def weights() -> Figure:
    figure, (published, ours) = _panels(2, sharey=True)
    loads, speeds = list(data.WEIGHT_LOADS), data.PUBLISHED_WEIGHT_TOK_S
    _bars(published, loads, {"INT4": list(np.divide(speeds["int4"], speeds["fp8"]))}, "{:.2f}", [GREY])
    _title(published, "Published: GLM 5.2 on 8 H200s")
    medians = {
        name: [speed["median"] for speed in data.weight_speeds(name)]
        for name in measured("weights")["engines"]
    }
    series = {name: list(np.divide(medians[name], medians["fp8"])) for name in ("int4 experts", "all int4")}
    _bars(ours, loads, series, "{:.2f}", [BLUE, ORANGE])
    _title(ours, f"Measured: Granite, {hardware(measured('weights'))}")
    for axes in (published, ours):
        axes.axhline(1, color="black", linewidth=0.8)
    published.set_ylabel("speed over that of FP8 weights")
    return figure


def accuracy() -> Figure:
    figure, (axes,) = _panels(1, 8)
    tasks, (baseline, *recipes) = list(data.TASK_METRICS), data.TASK_RECIPES
    axes.axhspan(-0.8, 0.8, color="#eeeeee", label="published bound for INT4 (GLM 5.2)")
    points = data.PUBLISHED_FP8_KV_POINTS
    places = [tasks.index(task) - 0.2 for task in points]
    axes.plot(places, points.values(), "o", color=GREY, mfc="white", label="published: FP8 KV (Kimi K2.6)")
    for offset, recipe, colour in zip((0, 0.2), recipes, (BLUE, ORANGE), strict=True):
        changes = [row["difference"] for row in data.task_rows(recipe)]
        points, errors = [100 * one["mean"] for one in changes], _errors(changes, "mean", "low", "high", 100)
        label = f"measured: {data.TASK_RECIPES[recipe]}"
        axes.errorbar(
            np.arange(len(tasks)) + offset, points, errors, fmt="o", color=colour, capsize=3, label=label
        )
    axes.set_xticks(range(len(tasks)), tasks)
    axes.set_ylabel(f"points from {data.TASK_RECIPES[baseline]}")
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize=9)
    _title(axes, f"Paired change in accuracy, with 95% intervals: Granite, {hardware(measured('tasks'))}")
    return figure


def quality() -> Figure:
    figure, (axes,) = _panels(1, 9, 4.2)
    result = measured("formats")
    for row, marker in zip(result["rows"], "os^vD<>PX", strict=True):
        error = _errors([row["kl"]], "mean", "low", "high")
        axes.errorbar(row["weight_bytes"] / 2**20, row["kl"]["mean"], error, fmt=marker, label=row["recipe"])
    axes.set(xlabel="decode weights, MiB", ylabel="KL from float32, nats", yscale="log")
    figure.legend(frameon=False, loc="outside right center", title="prefill/decode", fontsize=9)
    _title(axes, f"Measured: Granite on WikiText-2, {hardware(result)}")
    return figure


def integrity() -> Figure:
    figure, (matrix, cost) = _panels(2, 11, 4, width_ratios=(3, 2))
    result = measured("integrity")
    for y, levels in enumerate(result["detection"].values()):
        for x, counts in enumerate(levels.values()):
            worst = max(counts, key=list(OUTCOME_COLOURS).index)
            matrix.add_patch(Rectangle((x - 0.49, y - 0.46), 0.98, 0.92, color=OUTCOME_COLOURS[worst]))
            text = worst if len(counts) == 1 else f"{worst} {counts[worst]} of {sum(counts.values())}"
            matrix.text(x, y, text, ha="center", va="center", fontsize=9)
    kinds = list(result["detection"])
    matrix.set(xlim=(-0.5, 2.5), ylim=(len(kinds) - 0.5, -0.5), frame_on=False)
    matrix.set_xticks(range(3), ["off", "tags (as published)", "full (default)"])
    matrix.set_yticks(range(len(kinds)), kinds)
    matrix.tick_params(length=0)
    _title(matrix, f"Measured: injected faults in Granite, {hardware(result)}")
    loads = [f"batch of {row['requests']}" for row in result["cost"]]
    shares = [100 * row["check_share_of_step"] for row in result["cost"]]
    cost.bar_label(cost.bar(loads, shares, 0.5, color=GREEN), fmt="{:.2f}%")
    cost.axhline(1, color=GREY, linestyle="--")
    cost.text(0.5, 1.02, "published bound for tags, on H200s", ha="center", color="#555555", fontsize=9)
    cost.set(ylim=(0, 1.15), ylabel="% of a decode step")
    _title(cost, "Measured: the full check, timed directly")
    return figure


def load() -> Figure:
    result = measured("load")
    lengths = f"{result['prompt_tokens']} tokens in and {result['output_tokens']} out"
    return draw_load(result["series"], f"Measured: SmolLM2-135M through HTTP, {lengths}, {hardware(result)}")


ALL = (capacity, kv_throughput, weights, accuracy, quality, integrity, load)
