"""`mkd eval`."""

import contextlib
import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd import evaluate as evaluation
from mkd.base.validate import format_bytes
from mkd.bench import machine
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import DEFAULT_MODEL, Location, pinned
from mkd.cli import common
from mkd.cli.common import check_plot, engine_settings, given, print_json, say
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.mixing import NARROW, WIDE, Mixer
from mkd.memory import byte_counts


def evaluate(
    model: Annotated[str | None, typer.Argument(help="Hub name or folder of the original model.")] = None,
    text: Annotated[Path | None, typer.Option(help="Prose, code, or rows with text or messages.")] = None,
    tasks: Annotated[str | None, typer.Option(help="lm-eval tasks, such as gsm8k,arc_easy,mmlu.")] = None,
    tools: Annotated[
        Path | None, typer.Option(help="Rows with a prompt and tools, for the fraction of valid calls.")
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help="PREFILL/DECODE, such as fp8/int4,kv=fp8, a TOML file or a checkpoint. Repeatable."
        ),
    ] = None,
    windows: Annotated[int | None, typer.Option(help="Text: places or turns. [default: up to 8]")] = None,
    position: Annotated[
        list[int] | None,
        typer.Option(help="Text: a prompt length. Repeat for KL by position. [default: 256]"),
    ] = None,
    length: Annotated[int | None, typer.Option(help="Text: tokens scored at a place. [default: 256]")] = None,
    stride: Annotated[int | None, typer.Option(help="Text: tokens between windows' starts.")] = None,
    no_floor: Annotated[bool, typer.Option("--no-floor", help="Text: leave out the BF16 row.")] = False,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Text: rank layers and matrices by KL for each byte saved.")
    ] = False,
    narrow: Annotated[
        str | None, typer.Option(help="Sensitivity: the format to try. [default: uint4]")
    ] = None,
    wide: Annotated[
        str | None, typer.Option(help="Sensitivity: the precision of all else. [default: int8,kv=int8]")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(help="Sensitivity: write the best recipe whose decode weights fit, as in 1GiB."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Sensitivity: the recipe's new file. [default: recipe.toml]")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Sensitivity: draw it to a PNG, PDF or SVG file.")] = None,
    data: Annotated[Path | None, typer.Option(help="Tasks: a folder of JSONL, instead of the hub.")] = None,
    limit: Annotated[int | None, typer.Option(help="Tasks and tools: items of each.")] = None,
    shots: Annotated[int | None, typer.Option(help="Tasks: worked examples before each item.")] = None,
    hold_tool_calls: Annotated[
        bool,
        typer.Option("--hold-tool-calls", help="Tools: hold calls to their schemas, as mkd usually does."),
    ] = False,
    config: common.Config = None,
    revision: common.Revision = None,
    backend: common.Backend = None,
    as_json: common.AsJson = False,
) -> None:
    """What each precision recipe loses in decode: KL on a text, accuracy on tasks, or valid tool calls."""
    for_sensitivity = given(narrow=narrow, wide=wide, budget=budget, out=out, plot=plot)
    if for_sensitivity and not sensitivity:
        raise OptionError(f"--{next(iter(for_sensitivity))} goes with --sensitivity")
    if hold_tool_calls and not tools:
        raise OptionError("--hold-tool-calls goes with --tools")
    places = given(windows=windows, positions=position, length=length, stride=stride)
    if sensitivity:
        unused = given(tasks=tasks, recipe=recipe, no_floor=no_floor or None, config=config, backend=backend)
        if unused := unused | given(data=data, limit=limit, shots=shots, tools=tools):
            raise OptionError(f"--sensitivity takes no --{next(iter(unused)).replace('_', '-')}")
        if text is None:
            raise OptionError("--sensitivity needs --text FILE")
        name = str(pinned(model or DEFAULT_MODEL, revision))
        _run_sensitivity(name, text, as_json=as_json, **for_sensitivity, **places)
        return
    if len(given(text=text, tasks=tasks, tools=tools)) != 1:
        raise OptionError("give either --text FILE or --tasks NAMES or --tools FILE")
    for_text = given(
        windows=windows, position=position, length=length, stride=stride, no_floor=no_floor or None
    )
    for_tasks = given(data=data, limit=limit, shots=shots)
    taken = for_text if text else for_tasks if tasks else {"limit": limit}
    for flag in for_text | for_tasks:
        if flag not in taken:
            raise OptionError(
                f"--{flag.replace('_', '-')} goes with --{'text' if flag in for_text else 'tasks'}"
            )
    name, options = engine_settings(config, model=model, revision=revision, backend=backend)
    if "prefill" in options and "decode" in options and not recipe:
        options["recipes"] = {str(config): (options.pop("prefill"), options.pop("decode"))}
    options |= given(recipes=recipe)
    report: evaluation.TextReport | evaluation.TaskReport
    with contextlib.redirect_stdout(sys.stderr):  # the harness prints
        if text:
            report = evaluation.text(name, text, noise_floor=not no_floor, **places, **options)
        elif tools:
            report = evaluation.tools(name, tools, limit=limit, hold_tool_calls=hold_tool_calls, **options)
        else:
            report = evaluation.tasks(name, str(tasks), **for_tasks, **options)
    _print(report, as_json)


def _print(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report.to_dict() | {"machine": machine.describe()})
    else:
        print(report)


def _run_sensitivity(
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
    report = evaluation.sensitivity(model, text, narrow=narrow, wide=wide, **windows)
    _print(report, as_json)
    if plot:
        report.figure().savefig(plot, dpi=200)
    if budget:
        with out.open("x", encoding="utf-8") as file:
            file.write(report.to_toml(budget))
        size = byte_counts.weight_bytes(config, [report.recipe(budget)[1]])
        say(f"Wrote {out}, whose decode weights take {format_bytes(size)}. Check it on other text.")
