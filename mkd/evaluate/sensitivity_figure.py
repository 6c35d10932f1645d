"""The picture of `mkd eval --sensitivity`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mkd.evaluate.shown_figure import ShownFigure

_COLOURS = {"attention": "#d55e00", "feed-forward": "#0072b2", "head": "#009e73"}
_WORDS = {"q": "query", "k": "key", "v": "value", "o": "output", "kv": "latent", "index": "indexer's"}
_COST = "KL for each GiB saved, in nats"


def draw_sensitivity(report: Mapping[str, Any]) -> Figure:
    """From `SensitivityReport.to_dict`."""
    figure = ShownFigure((10, 3.9), layout="constrained")
    by_layer, by_kind = figure.subplots(1, 2, width_ratios=(3, 2))
    kinds = [row for row in report["rows"] if row["layer"] is None][::-1]
    layers = sorted((row for row in report["rows"] if row["layer"] is not None), key=lambda row: row["layer"])
    for half, colour in _COLOURS.items():
        if rows := [row for row in layers if row["half"] == half]:
            places = [row["layer"] for row in rows]
            by_layer.errorbar(
                places, *_costs(rows), fmt="o-", ms=4, lw=1, color=colour, label=half.capitalize()
            )
    for place, row in enumerate(kinds):
        cost, spread = _costs([row])
        by_kind.errorbar(cost, [place], xerr=spread, fmt="o", color=_COLOURS[row["half"]], capsize=2)
    names = [
        " ".join(_WORDS.get(word, word) for word in row["name"].split("_")).capitalize() for row in kinds
    ]
    by_layer.set(xlabel="Layer", ylabel=_COST, yscale="log")
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))
    by_layer.legend(frameon=False)
    by_kind.set(xlabel=_COST, xscale="log", yticks=range(len(kinds)), yticklabels=names)
    title = (
        f"{report['model']}: one part at a time in {report['narrow'].upper()}, with bytes counted against "
        f"{report['wide']['weights'].upper()}. {report['tokens']:,} tokens, 95% intervals."
    )
    figure.finish(title)
    return figure


def _costs(rows: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cost, and how far its interval reaches down and up."""
    mean, low, high = (
        np.array([row["kl"][name] * 2**30 / row["bytes_saved"] for row in rows])
        for name in ("mean", "low", "high")
    )
    return mean, np.maximum([mean - low, high - mean], 0)
