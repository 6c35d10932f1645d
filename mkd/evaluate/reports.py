"""The results of an evaluation: plain data to plot, which prints as a table."""

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.base.display import html_table, table
from mkd.evaluate.intervals import mean_with_interval

TOKENS_PER_BLOCK = 16  # one bad token tends to spoil the next few

Table = tuple[str, list[str], list[list[str]]]  # caption, header, rows


class Report(abc.ABC):
    """A result that prints as tables, in a terminal or a notebook."""

    @abc.abstractmethod
    def _tables(self) -> list[Table]: ...

    def __repr__(self) -> str:
        return "\n\n".join(f"{caption}\n{table(header, rows)}" for caption, header, rows in self._tables())

    def _repr_html_(self) -> str:
        return "".join(html_table(*one) for one in self._tables())


@dataclass(frozen=True, repr=False)
class TextReport(Report):
    """Each recipe's KL from the float32 model, and its perplexity, on one text."""

    model: str
    tokens: int
    reference: dict[str, Any]  # its perplexity, and what it ran on
    rows: list[dict[str, Any]]  # one for each recipe
    kl: dict[str, np.ndarray] = field(compare=False)  # by recipe: each scored token's KL, in nats
    baseline: str  # the first recipe that was given, to whose KL each row's `kl_ratio` is

    def difference(self, recipe: str, baseline: str) -> dict[str, float]:
        """Mean KL of `recipe` less that of `baseline` on the same tokens, with a 95% interval."""
        validate.known_names("recipe", [recipe, baseline], self.kl)
        return mean_with_interval(self.kl[recipe] - self.kl[baseline], TOKENS_PER_BLOCK)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"kl": {name: kl.round(5).tolist() for name, kl in self.kl.items()}}

    def _tables(self) -> list[Table]:
        caption = (
            f"KL in nats from {self.model} in float32 (perplexity {self.reference['perplexity']:.2f}), "
            f"over {self.tokens} tokens"
        )
        header = ["recipe", "KL (95%)", "KL p99", "same top", "perplexity", "saturated"]
        header += ["weights", "KV tokens/GiB"]
        if "state" in self.rows[0]["bits"]:
            header += ["state a request", "bits: weights/KV/activations/state"]
        else:
            header += ["bits: weights/KV/activations"]
        cells = [
            [
                row["recipe"],
                interval(row["kl"], "{:.4f}"),
                f"{row['kl_p99']:.3f}",
                f"{row['same_top_token']:.1%}",
                f"{row['perplexity']:.2f}",
                str(row["saturated_values"]),
                validate.format_bytes(row["weight_bytes"]) + _if_nominal(row, "weight_bytes_are_nominal"),
                f"{row['kv_tokens_per_gib']:,}" + _if_nominal(row, "kv_bytes_are_nominal"),
                *_state_cells(row),
                "/".join(f"{bits:.3g}" for bits in row["bits"].values()),
            ]
            for row in self.rows
        ]
        by_position = [
            [str(position), *(interval(row["kl_by_position"][position], "{:.4f}") for row in self.rows)]
            for position in self.rows[0]["kl_by_position"]
        ]
        tables = [(caption, header, cells)]
        if len(by_position) > 1:
            tables.append(("KL by position", ["position", *self.kl], by_position))
        return tables + self._ratio_tables()

    def _ratio_tables(self) -> list[Table]:
        positions = list(self.rows[0]["kl_ratio_by_position"])
        if len(positions) == 1:  # which is the whole
            positions = []
        cells = [
            [
                row["recipe"],
                interval(row["kl_ratio"], "{:.2f}"),
                *(interval(row["kl_ratio_by_position"][position], "{:.2f}") for position in positions),
            ]
            for row in self.rows
            if row["kl_ratio"]
        ]
        header = ["recipe", "ratio (95%)", *(f"at {position}" for position in positions)]
        return [(f"KL as a paired ratio to that of {self.baseline}", header, cells)] if cells else []


@dataclass(frozen=True, repr=False)
class TaskReport(Report):
    """Each recipe's score on some tasks, and its difference from the first recipe's on the same items."""

    model: str
    recipes: dict[str, dict[str, Any]]  # what each ran on; the first is the baseline
    rows: list[dict[str, Any]]  # one for each task, metric and recipe

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _tables(self) -> list[Table]:
        cells = [
            [
                *(str(row[name]) for name in ("task", "metric", "items", "recipe")),
                interval(row["score"], "{:.1%}"),
                interval(row["difference"], "{:+.1%}"),
            ]
            for row in self.rows
        ]
        header = ["task", "metric", "items", "recipe", "score (95%)", "paired difference (95%)"]
        return [(f"{self.model}; differences are from {next(iter(self.recipes))}", header, cells)]


def _state_cells(row: dict[str, Any]) -> list[str]:
    if "state" not in row["bits"]:
        return []
    return [
        validate.format_bytes(row["state_bytes_per_request"]) + _if_nominal(row, "state_bytes_are_nominal")
    ]


def _if_nominal(row: dict[str, Any], flag: str) -> str:
    return " (nominal)" if row.get(flag) else ""


def interval(figure: dict[str, float] | None, form: str) -> str:
    if figure is None:
        return ""
    return f"{form} ({form} to {form})".format(figure["mean"], figure["low"], figure["high"])
