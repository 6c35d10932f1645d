"""The result of `sensitivity`: a ranking, its picture, and the recipe for a budget."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mkd.base import validate
from mkd.base.display import html_table, table
from mkd.config import Precision
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.mixing import Mixer
from mkd.evaluate.reports import Table, interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_BAR = 24


@dataclass(frozen=True, repr=False)
class SensitivityReport:
    model: str
    tokens: int
    rows: list[dict[str, Any]]  # most KL for each byte first; a kind of matrix has None for its layer
    _mixer: Mixer

    def recipe(self, budget: int | str) -> tuple[Precision, Precision]:
        """Prefill's and decode's. Prefill is wide, and decode's weights fit in `budget`, such as "1GiB"."""
        kl = {row["name"]: row["kl"]["mean"] for row in self.rows}
        return self._mixer.wide, self._mixer.within(budget, kl)

    def to_toml(self, budget: int | str) -> str:
        """That recipe as a config file."""
        lines = [f"model = {json.dumps(self.model, ensure_ascii=False)}"]
        for phase, precision in zip(("prefill", "decode"), self.recipe(budget), strict=True):
            if not all(
                isinstance(one, str)
                for one in (self._mixer.narrow, precision.weights, precision.kv, precision.rest)
            ):
                raise OptionError(
                    "a config file holds only built-in formats; use the report's recipe in Python"
                )
            fields = precision.to_dict()
            overrides = fields.pop("overrides", {})
            lines += ["", f"[{phase}]", *(f"{name} = {json.dumps(value)}" for name, value in fields.items())]
            if overrides:
                lines += [
                    "",
                    f"[{phase}.overrides]",
                    *(f'"{path}" = "{name}"' for path, name in overrides.items()),
                ]
        return "\n".join(lines) + "\n"

    def figure(self) -> "Figure":
        with needing_extra("plots"):
            from mkd.evaluate.sensitivity_figure import draw_sensitivity
        return draw_sensitivity(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        formats = {"narrow": str(self._mixer.narrow), "wide": self._mixer.wide.to_dict()}
        return {"model": self.model, "tokens": self.tokens, **formats, "rows": self.rows}

    def __repr__(self) -> str:
        return "\n\n".join(f"{caption}\n{table(header, rows)}" for caption, header, rows in self._tables())

    def _repr_html_(self) -> str:
        return "".join(html_table(*one) for one in self._tables())

    def _tables(self) -> list[Table]:
        what = f"KL in nats from {self.model} in float32 over {self.tokens} tokens"
        what += f", with one part in {self._mixer.narrow}"
        tables = []
        for caption, are_kinds in ((f"Kinds of matrix. {what}", True), ("Layers", False)):
            rows = [row for row in self.rows if (row["layer"] is None) == are_kinds]
            most = rows[0]["kl_per_gib"] or 1
            cells = [
                [
                    row["name"],
                    interval(row["kl"], "{:.5f}"),
                    validate.format_bytes(row["bytes_saved"]),
                    f"{row['kl_per_gib']:.3g}",
                    "#" * round(_LONGEST_BAR * row["kl_per_gib"] / most),
                ]
                for row in rows
            ]
            tables.append((caption, ["part", "KL (95%)", "saves", "KL per GiB", ""], cells))
        return tables
