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
    needle: Annotated[
        bool, typer.Option("--needle", help="Retrieval of codes hidden in --text, or in made-up sentences.")
    ] = False,
    context: Annotated[
        list[int] | None, typer.Option(help="Needle: a haystack's tokens. Repeatable. [default: 1024, 4096]")
    ] = None,
    needles: Annotated[int | None, typer.Option(help="Needle: codes in a haystack. [default: 16]")] = None,
    haystacks: Annotated[int | None, typer.Option(help="Needle: how many of each size. [default: 2]")] = None,
    seed: Annotated[int | None, typer.Option(help="Needle: decides the haystacks. [default: 0]")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Sensitivity and needle: draw it to a PNG, PDF or SVG file.")
    ] = None,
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
    """What each precision recipe loses in decode: KL on a text, retrieval, accuracy, or valid tool calls."""
    if plot and not (sensitivity or needle):
        raise OptionError("--plot goes with --sensitivity or --needle")
    for_needle = given(context=context, needles=needles, haystacks=haystacks, seed=seed)
    if for_needle and not needle:
        raise OptionError(f"--{next(iter(for_needle))} goes with --needle")
    for_sensitivity = given(narrow=narrow, wide=wide, budget=budget, out=out)
    if for_sensitivity and not sensitivity:
        raise OptionError(f"--{next(iter(for_sensitivity))} goes with --sensitivity")
    if hold_tool_calls and not tools:
        raise OptionError("--hold-tool-calls goes with --tools")
    places = given(windows=windows, positions=position, length=length, stride=stride)
    if sensitivity:
        unused = given(tasks=tasks, recipe=recipe, no_floor=no_floor or None, config=config, backend=backend)
        if unused := unused | given(data=data, limit=limit, shots=shots, tools=tools, needle=needle or None):
            raise OptionError(f"--sensitivity takes no --{next(iter(unused)).replace('_', '-')}")
        if text is None:
            raise OptionError("--sensitivity needs --text FILE")
        name = str(pinned(model or DEFAULT_MODEL, revision))
        _run_sensitivity(name, text, as_json=as_json, plot=plot, **for_sensitivity, **places)
        return
    if not needle and len(given(text=text, tasks=tasks, tools=tools)) != 1:
        raise OptionError("give either --text FILE or --tasks NAMES or --tools FILE or --needle")
    for_text = given(
        windows=windows, position=position, length=length, stride=stride, no_floor=no_floor or None
    )
    for_tasks = given(data=data, limit=limit, shots=shots)
    if needle and (unused := given(tasks=tasks, tools=tools) | for_text | for_tasks):
        raise OptionError(f"--needle takes no --{next(iter(unused)).replace('_', '-')}")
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
    if needle:
        sizes = given(contexts=context, needles=needles, haystacks=haystacks, seed=seed)
        _require_drawable(plot)
        retrieval = evaluation.needle(name, file=text, **sizes, **options)
        _print(retrieval, as_json, plot)
        return
    report: evaluation.TextReport | evaluation.TaskReport
    with contextlib.redirect_stdout(sys.stderr):  # the harness prints
        if text:
            report = evaluation.text(name, text, noise_floor=not no_floor, **places, **options)
        elif tools:
            report = evaluation.tools(name, tools, limit=limit, hold_tool_calls=hold_tool_calls, **options)
        else:
            report = evaluation.tasks(name, str(tasks), **for_tasks, **options)
    _print(report, as_json)


def _print(report: Any, as_json: bool, plot: Path | None = None) -> None:
    if as_json:
        print_json(report.to_dict() | {"machine": machine.describe()})
    else:
        print(report)
    if plot:
        report.figure().savefig(plot, dpi=200)


def _require_drawable(plot: Path | None) -> None:
    if plot:
        check_plot(plot)
        with needing_extra("plots"):
            importlib.import_module("matplotlib")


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
    _require_drawable(plot)
    report = evaluation.sensitivity(model, text, narrow=narrow, wide=wide, **windows)
    _print(report, as_json, plot)
    if budget:
        with out.open("x", encoding="utf-8") as file:
            file.write(report.to_toml(budget))
        size = byte_counts.weight_bytes(config, [report.recipe(budget)[1]])
        say(f"Wrote {out}, whose decode weights take {format_bytes(size)}. Check it on other text.")
