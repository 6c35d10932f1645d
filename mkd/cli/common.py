"""Flags and output that the commands share."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base.validate import read_toml
from mkd.checkpoint.files import DEFAULT_MODEL, pinned
from mkd.engine import Engine
from mkd.engine.options import ENGINE_OPTIONS, MODEL_OPTIONS
from mkd.errors import OptionError
from mkd.scheduler.settings import SETTING_NAMES, Settings

_PICTURES = (".png", ".pdf", ".svg")

Model = Annotated[
    str | None, typer.Option("--model", "-m", help=f"Hub name or folder. The default is {DEFAULT_MODEL}.")
]
ModelArgument = Annotated[str | None, typer.Argument(help="Hub name or folder.")]
Config = Annotated[Path | None, typer.Option(help="TOML file with `model` and any engine option. Flags win.")]
Prefill = Annotated[str | None, typer.Option(help="Prefill precision, such as fp8,kv=bf16.")]
Decode = Annotated[str | None, typer.Option(help="Decode precision, such as int4,kv=fp8,rest=int4.")]
Backend = Annotated[str | None, typer.Option(help="auto, pallas, interpret, native or xla.")]
KvMemory = Annotated[str | None, typer.Option(help="Size of the decode pool, such as 2GiB.")]
KvSharding = Annotated[
    str | None,
    typer.Option(help="heads, or tokens to split a cache that devices would repeat. [default: heads]"),
]
HostKvMemory = Annotated[
    str | None, typer.Option(help="Host memory for prompt pages that leave the pool, such as 8GiB, or 0.")
]
KvStore = Annotated[
    str | None, typer.Option(help="A folder, or a redis:// or valkey:// URL, that keeps prompts' KV.")
]
KvStoreSize = Annotated[
    str | None, typer.Option(help="The most that such a folder holds. [default: as before, or 16GiB]")
]
PrefillReplies = Annotated[
    bool | None, typer.Option(help="When idle, prefill each reply for the next turn. [default: on]")
]
MaxContext = Annotated[int | None, typer.Option(help="The most tokens in one request.")]
Draft = Annotated[
    str | None,
    typer.Option(help="Speculative decoding: lookup, mtp, an EAGLE-3 checkpoint, a smaller model, or none."),
]
DraftTokens = Annotated[int | None, typer.Option(help="The most drafts that a step checks for one request.")]
Revision = Annotated[
    str | None, typer.Option(help="A commit, tag or branch on the hub. MODEL@REVISION does the same.")
]
RandomWeights = Annotated[bool, typer.Option("--random", help="Random weights: only config.json is needed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in flags.items() if value not in (None, (), [])}


def engine_flags(context: typer.Context) -> tuple[str, dict[str, Any]]:
    """`engine_settings`, from those of a command's parameters that are named as options are."""
    names = ("config", "model", *MODEL_OPTIONS, *ENGINE_OPTIONS)
    return engine_settings(**{name: context.params.get(name) for name in names})


def sampling_flags(context: typer.Context) -> dict[str, Any]:
    """Those of a command's parameters that are named as a request's settings are, checked."""
    sampling = given(**{name: context.params.get(name) for name in SETTING_NAMES})
    Settings.parse(sampling)
    return sampling


def engine_settings(config: Path | None, **flags: Any) -> tuple[str, dict[str, Any]]:
    """The model, and the options for `Engine.load`."""
    settings = read_toml(config) if config else {}
    settings |= given(**flags)
    model = settings.pop("model", DEFAULT_MODEL)
    revision = settings.pop("revision", None)
    return (model if revision is None else str(pinned(model, revision))), settings


def bench_engine(config: Path | None, is_random: bool, draft: str | None = "none", **flags: Any) -> Engine:
    """It has no drafts, since random prompts fall into loops, unless `draft` names others or is None."""
    name, options = engine_settings(config, draft=draft, **flags)
    return Engine.random(name, **options) if is_random else Engine.load(name, **options)


def check_plot(path: Path) -> None:
    """Before the slow part, so that its result is not lost."""
    if path.suffix.lower() not in _PICTURES or not path.parent.is_dir():
        raise OptionError(f"--plot must be a {', '.join(_PICTURES)} file in a folder that exists, not {path}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show(result: dict[str, Any], as_json: bool, render: Callable[[dict[str, Any]], str]) -> None:
    if as_json:
        print_json(result)
    else:
        print(render(result))
