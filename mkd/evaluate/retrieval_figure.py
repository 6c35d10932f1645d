"""The picture of `mkd eval --needle`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mkd.evaluate.shown_figure import ShownFigure

_SPREAD = 0.1  # of the depth axis, over which recipes are set apart so that their bars do not overlap


def draw_retrieval(report: Mapping[str, Any]) -> Figure:
    """From `NeedleReport.to_dict`."""
    recipes, contexts = list(report["recipes"]), sorted({row["context"] for row in report["rows"]})
    figure = ShownFigure((max(4 * len(contexts), 8), 6.5), layout="constrained")
    panels = figure.subplots(2, len(contexts), sharex=True, sharey="row", squeeze=False)
    by_depth = [row for row in report["rows"] if row["depth"]]
    for context, (exact, change) in zip(contexts, panels.T, strict=True):
        for index, recipe in enumerate(recipes):
            rows = [row for row in by_depth if (row["context"], row["recipe"]) == (context, recipe)]
            shift = _SPREAD * ((index + 0.5) / len(recipes) - 0.5)
            depths = [np.mean(row["depth"]) + shift for row in rows]
            _draw(exact, depths, [row["exact"] for row in rows], f"C{index}")
            if index:
                _draw(change, depths, [row["logprob_difference"] for row in rows], f"C{index}")
        exact.set(title=f"{context:,} tokens", ylim=(-0.03, 1.03))
        exact.yaxis.set_major_formatter(PercentFormatter(1))
        change.axhline(0, color="C0", lw=1)
        change.set(xlabel="Depth, from the start of the context", xlim=(0, 1))
        change.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0, 0].set_ylabel("Codes retrieved exactly")
    panels[1, 0].set_ylabel("Log-probability less the first recipe's")
    figure.legend(panels[0, 0].containers, recipes, loc="outside lower center", ncols=2, frameon=False)
    figure.finish(f"{report['model']}: {len(report['needles'])} needles, 95% intervals.")
    return figure


def _draw(axes: Axes, depths: Sequence[float], figures: Sequence[Mapping[str, float]], colour: str) -> None:
    mean, low, high = (np.array([one[name] for one in figures]) for name in ("mean", "low", "high"))
    axes.errorbar(depths, mean, np.maximum([mean - low, high - mean], 0), fmt="o-", ms=4, lw=1, color=colour)
