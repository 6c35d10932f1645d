"""The picture of `mkd bench load`."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")


def draw_load(series: Mapping[str, Sequence[dict[str, Any]]], title: str) -> Figure:
    """Each series is the rows of one run. Rates that had failed requests are marked."""
    figure = Figure((12, 3.9), layout="constrained")
    throughput, first, between = figure.subplots(1, 3)
    for index, (name, rows) in enumerate(series.items()):
        rows = sorted(rows, key=lambda row: row["rate"] or 0)
        rates, colour = [row["rate"] or 0 for row in rows], _COLOURS[index % len(_COLOURS)]
        throughput.plot(rates, [row["output_tok_s"] for row in rows], "o-", color=colour, label=name)
        for rate, row in zip(rates, rows, strict=True):
            if row["errors"]:
                throughput.annotate(f"{sum(row['errors'].values())} failed", (rate, row["output_tok_s"]))
        for axes, figures, scale in ((first, "first_token_s", 1), (between, "between_tokens_s", 1000)):
            for percentile, style in (("p50", "o-"), ("p95", "^--")):
                values = [row[figures][percentile] * scale if row[figures] else None for row in rows]
                axes.plot(rates, values, style, color=colour, label=None if index else percentile)
    labels = "Output tokens a second", "Time to first token, s", "Time between tokens, ms"
    for axes, label in zip(figure.axes, labels, strict=True):
        axes.set(xlabel="Requests arriving a second", ylabel=label)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)
    figure.suptitle(title, fontsize=10, x=0.01, ha="left", parse_math=False)
    return figure
