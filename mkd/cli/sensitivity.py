"""`mkd eval --sensitivity`."""

import importlib
from pathlib import Path
from typing import Any

from mkd import evaluate
from mkd.base.validate import format_bytes
from mkd.bench import machine
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.cli.common import check_plot, print_json, say
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.mixing import NARROW, WIDE, Mixer
from mkd.memory import byte_counts


def run_sensitivity(
    model: str,
    text: Path,
    *,
    as_json: bool,
    narrow: str = NARROW,
    wide: str = WIDE,
    budget: str | None = None,
    out: Path | None = None,
    plot: Path | None = None,
    **windows: Any,
) -> None:
    """Whatever would stop the result from being kept is refused before it is measured."""
    if out and not budget:
        raise OptionError("--out goes with --budget")
    out, config = out or Path("recipe.toml"), open_checkpoint(Location(model)).config
    if budget:
        if out.exists() or not out.parent.is_dir():
            raise OptionError(
                f"the recipe needs a new file in a folder that exists, and {out} is not; use --out"
            )
        Mixer.create(config, narrow, wide).spare_bytes(budget)
    if plot:
        check_plot(plot)
        with needing_extra("plots"):
            importlib.import_module("matplotlib")
    report = evaluate.sensitivity(model, text, narrow=narrow, wide=wide, **windows)
    if as_json:
        print_json(report.to_dict() | {"machine": machine.describe()})
    else:
        print(report)
    if plot:
        report.figure().savefig(plot, dpi=200)
    if budget:
        with out.open("x", encoding="utf-8") as file:
            file.write(report.to_toml(budget))
        size = byte_counts.weight_bytes(config, [report.recipe(budget)[1]])
        say(f"Wrote {out}, whose decode weights take {format_bytes(size)}. Check it on other text.")
