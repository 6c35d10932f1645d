"""The pictures. Each panel's title says whether it is published, measured or estimated, and on what."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mkd.bench.load_figure import draw_load
from mkd.evaluate.retrieval_figure import draw_retrieval
from mkd.evaluate.sensitivity_figure import draw_sensitivity
from paper_figs import data, estimates, frontier
from paper_figs.data import cpu, hardware, measured
from paper_figs.labels import label_points

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#999999"
KL_AXIS = "KL from float32, in nats"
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
    axes: Axes,
    groups: list[str],
    series: dict[str, list[float]],
    form: str,
    colours: list[str],
    errors: dict | None = None,
) -> None:
    width = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        error = errors[name] if errors else None
        bars = axes.bar(places, values, width, label=name, color=colours[index], yerr=error, capsize=2)
        axes.bar_label(bars, fmt=form, fontsize=8)
    axes.set_xticks(range(len(groups)), groups)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=len(series), loc="upper center", fontsize=9)


def _errors(figures: list[dict], middle: str, low: str, high: str, scale: float = 1) -> np.ndarray:
    return scale * np.array([[one[middle] - one[low], one[high] - one[middle]] for one in figures]).T


def _split_steps(axes: Axes) -> None:
    heights = (1, 32, 64)
    series = {
        name: [1e3 * estimates.kimi("fp8", ways).decode_step(n, estimates.CONTEXT).seconds() for n in heights]
        for name, ways in (("reproduced", 1), ("split by tokens", 8))
    }
    series["of which the exchange"] = [1e3 * estimates.exchange_seconds(n) for n in heights]
    _bars(
        axes,
        [f"{n} requests" if n > 1 else "1 request" for n in heights],
        series,
        "{:.1f}",
        [BLUE, GREEN, ORANGE],
    )
    _title(
        axes, f"Estimated: a decode step in ms, with FP8 KV\nEach request has {estimates.CONTEXT:,} tokens"
    )


def capacity() -> Figure:
    figure, (tokens, steps, sizes) = _panels(3, 14, 3.8, width_ratios=(5, 5, 3))
    kv, weights = data.PUBLISHED_KV_TOKENS, data.PUBLISHED_WEIGHT_GB
    series = {
        "published": [count / 1e6 for count in kv.values()],
        "reproduced": [data.planned_kv_tokens(format) / 1e6 for format in kv],
        "split by tokens": [data.planned_kv_tokens(format, "tokens") / 1e6 for format in kv],
    }
    _bars(tokens, ["BF16 KV", "FP8 KV"], series, "{:.2f}", [GREY, BLUE, GREEN])
    _title(
        tokens, "Kimi K2.6 on 8 H200s: millions of resident tokens\nPublished, and planned by mkd; not run"
    )
    _split_steps(steps)
    series = {
        'published, "GB"': list(weights.values()),
        "planned, GiB": list(map(data.planned_weight_gib, weights)),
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
    _bars(
        published, loads, {"INT4 experts": list(np.divide(speeds["int4"], speeds["fp8"]))}, "{:.2f}", [GREY]
    )
    _title(published, "Published: GLM 5.2 on 8 H200s")
    ratios = {
        words: [
            {
                name: speed[name] / fp8[other]
                for name, other in {"median": "median", "min": "max", "max": "min"}.items()
            }
            for speed, fp8 in zip(data.weight_speeds(engine), data.weight_speeds("fp8"), strict=True)
        ]
        for engine, words in {"int4 experts": "INT4 experts", "all int4": "All INT4"}.items()
    }
    series = {name: [ratio["median"] for ratio in some] for name, some in ratios.items()}
    errors = {name: _errors(some, "median", "min", "max") for name, some in ratios.items()}
    _bars(ours, loads, series, "{:.2f}", [BLUE, ORANGE], errors)
    _title(
        ours,
        f"Measured: Granite, {hardware(measured('weights'))}\nMedians and extremes of three runs",
    )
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
    axes.set_xticks(range(len(tasks)), data.TASK_WORDS.values())
    axes.set_ylabel(f"points from {data.TASK_RECIPES[baseline]}")
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize=9)
    _title(axes, f"Paired change in accuracy, with 95% intervals: Granite, on an {cpu(measured('tasks'))}")
    return figure


def quality() -> Figure:
    figure, (axes,) = _panels(1, 9, 4.8)
    result = measured("formats")
    places = [(row["weight_bytes"] / 2**20, row["kl"]["mean"]) for row in result["rows"]]
    for place, row in zip(places, result["rows"], strict=True):
        colour = BLUE if row["recipe"] in (data.BEST, data.ALL_INT8) else "#555555"
        axes.errorbar(
            *place, _errors([row["kl"]], "mean", "low", "high"), fmt="o", ms=4, capsize=2, color=colour
        )
    axes.set(xlabel="Decode's weights, MiB", ylabel=KL_AXIS, yscale="log", xlim=(700, 3100))
    axes.yaxis.set_major_formatter("{x:g}")
    _title(axes, f"Measured: Granite on WikiText-2, on an {cpu(result)}; 95% intervals")
    label_points(axes, places, [data.RECIPE_WORDS[row["recipe"]] for row in result["rows"]])
    return figure


def speed_against_kl() -> Figure:
    figure, points = Figure((10, 7.2), layout="constrained"), frontier.points()
    styles = {"mkd": (BLUE, "o"), "llama.cpp": (ORANGE, "s"), "ik_llama.cpp": (GREEN, "^")}
    for axes, workload in zip(figure.subplots(2, 2, sharex=True).flat, frontier.WORKLOADS, strict=True):
        for engine, (colour, marker) in styles.items():
            kls, speeds = zip(
                *((one.kl, one.speeds[workload]) for one in points if one.engine == engine), strict=True
            )
            places = [kl["mean"] for kl in kls], [speed["median"] for speed in speeds]
            errors = _errors(speeds, "median", "min", "max"), _errors(kls, "mean", "low", "high")
            axes.errorbar(*places, *errors, fmt=marker, color=colour, ms=5, elinewidth=0.9, label=engine)
        axes.margins(x=0.12, y=0.15)
        axes.set(xscale="log", ylabel="Tokens a second")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        _title(axes, workload)
    for axes in figure.axes[2:]:
        axes.set_xlabel(f"{KL_AXIS} (left is better)")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3
    )
    about = "Speed: median and range of three runs. KL: 95% intervals, and llama.cpp's for both peers."
    figure.suptitle(
        f"Measured: Granite, on {hardware(measured('speed'))}.\n{about}",
        fontsize=10,
        x=0.01,
        ha="left",
    )
    for axes, workload in zip(figure.axes, frontier.WORKLOADS, strict=True):
        places = [(one.kl["mean"], one.speeds[workload]["median"]) for one in points]
        label_points(axes, places, [one.format for one in points], [styles[one.engine][0] for one in points])
    return figure


def sensitivity() -> Figure:
    return draw_sensitivity(measured("sensitivity"))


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
    matrix.set_yticks(range(len(kinds)), [kind.replace("_", " ") for kind in kinds])
    matrix.tick_params(length=0)
    _title(matrix, f"Measured: injected faults in Granite, {hardware(result)}")
    loads = [f"batch of {row['requests']}" for row in result["cost"]]
    percents = [100 * row["check_share_of_step"] for row in result["cost"]]
    cost.bar_label(cost.bar(loads, percents, 0.5, color=GREEN), fmt="{:.2f}%")
    cost.axhline(1, color=GREY, linestyle="--")
    cost.text(0.5, 1.02, "published bound for tags, on H200s", ha="center", color="#555555", fontsize=9)
    cost.set(ylim=(0, 1.15), ylabel="% of a decode step")
    _title(cost, "Measured: the full check, timed directly")
    return figure


def load() -> Figure:
    result = measured("load")
    lengths = f"{result['prompt_tokens']} tokens in and {result['output_tokens']} out"
    title = f"Measured: SmolLM2-135M through HTTP, {lengths}, {hardware(result)}; one run at each rate"
    return draw_load(result["series"], title)


def retrieval() -> Figure:
    result = measured("needle")
    rows = [row | {"recipe": data.cache_words(row["recipe"])} for row in result["rows"]]
    recipes = list(map(data.cache_words, result["recipes"]))
    return draw_retrieval(result | {"model": "Measured on Granite", "rows": rows, "recipes": recipes})


ALL = (
    speed_against_kl,
    sensitivity,
    capacity,
    kv_throughput,
    weights,
    accuracy,
    quality,
    retrieval,
    integrity,
    load,
)
