"""The result of `mkd eval --needle`."""

import functools
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mkd.errors import needing_extra
from mkd.evaluate.intervals import fraction_with_interval, mean_with_interval, paired_fraction_with_interval
from mkd.evaluate.reports import Report, Table, interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEPTHS = list(itertools.pairwise([0.0, 0.25, 0.5, 0.75, 1.0]))


@dataclass(frozen=True, repr=False, eq=False)
class NeedleReport(Report):
    """How well each recipe retrieves, and its difference from the first recipe on the same needles."""

    model: str
    seed: int
    recipes: dict[str, dict[str, Any]]  # what each ran on; the first is the baseline
    needles: list[dict[str, Any]]  # each one's context, key, and the position of its code
    exact: dict[str, np.ndarray]  # by recipe: whether greedy decoding writes each needle's code
    logprobs: dict[str, np.ndarray]  # by recipe: of each whole code, in nats

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each context, depth and recipe. A depth is a range of fractions, or None for all of them."""
        contexts = np.array([needle["context"] for needle in self.needles])
        depths = np.array([needle["position"] for needle in self.needles]) / contexts
        rows = []
        for context, depth in itertools.product(sorted(set(contexts.tolist())), [None, *_DEPTHS]):
            low, high = depth or (0, 1)
            if (chosen := (contexts == context) & (low <= depths) & (depths < high)).any():
                rows += [{"context": context, "depth": depth, **self._row(n, chosen)} for n in self.recipes]
        return rows

    def figure(self) -> "Figure":
        with needing_extra("plots"):
            from mkd.evaluate.retrieval_figure import draw_retrieval
        return draw_retrieval(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "seed": self.seed,
            "recipes": self.recipes,
            "rows": self.rows,
            "needles": self.needles,
            "exact": {name: values.tolist() for name, values in self.exact.items()},
            "logprobs": {name: values.round(5).tolist() for name, values in self.logprobs.items()},
        }

    def _row(self, recipe: str, chosen: np.ndarray) -> dict[str, Any]:
        first = next(iter(self.recipes))
        exact, logprobs = self.exact[recipe][chosen], self.logprobs[recipe][chosen]
        row = {
            "recipe": recipe,
            "needles": len(exact),
            "exact": fraction_with_interval(exact),
            "exact_difference": None,
            "logprob": mean_with_interval(logprobs),
            "logprob_difference": None,
        }
        if recipe != first:
            row["exact_difference"] = paired_fraction_with_interval(exact, self.exact[first][chosen])
            row["logprob_difference"] = mean_with_interval(logprobs - self.logprobs[first][chosen])
        return row

    def _tables(self) -> list[Table]:
        def cells(row: dict[str, Any]) -> list[str]:
            return [
                str(row["needles"]),
                row["recipe"],
                interval(row["exact"], "{:.0%}"),
                interval(row["exact_difference"], "{:+.0%}"),
                f"{row['logprob']['mean']:.3f}",
                interval(row["logprob_difference"], "{:+.3f}"),
            ]

        header = ["needles", "recipe", "exact (95%)", "paired difference (95%)"]
        header += ["log-probability", "paired difference (95%)"]
        whole = [[str(row["context"]), *cells(row)] for row in self.rows if not row["depth"]]
        by_depth = [
            [str(row["context"]), "{:.0%} to {:.0%}".format(*row["depth"]), *cells(row)]
            for row in self.rows
            if row["depth"]
        ]
        caption = f"Codes retrieved by {self.model}; differences are from {next(iter(self.recipes))}"
        return [
            (caption, ["context", *header], whole),
            ("By depth, from the start of the context", ["context", "depth", *header], by_depth),
        ]
