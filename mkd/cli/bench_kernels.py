"""`mkd bench kernels`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mkd.bench.kernels import runner
from mkd.bench.kernels.cases import PARTS
from mkd.cli.common import AsJson, say, show


def kernels(
    selection: Annotated[
        list[str] | None,
        typer.Argument(help=f"Cases, or parts: overview, {', '.join(PARTS)}. The default is all."),
    ] = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run tiny cases in the interpreter, to test the benchmark.")
    ] = False,
    time_limit: Annotated[float | None, typer.Option(min=0, help="Stop after so many seconds.")] = None,
    output: Annotated[Path | None, typer.Option(help="JSON file, rewritten after every case.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the kernels on a GPU, beside its limits, XLA and other projects' kernels."""
    for finished, report in enumerate(runner.run(selection or [], rehearse, time_limit)):
        say(f"{finished} of {len(report['cases'])} cases measured")
        if output:
            output.write_text(json.dumps(report, indent=2) + "\n")
    show(report, as_json, runner.as_text)
    if runner.has_failures(report):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(kernels)
