"""Flags and output that the commands share."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base.validate import read_toml
from mkd.checkpoint.files import DEFAULT_MODEL, pinned
from mkd.engine import Engine
from mkd.errors import OptionError

_PICTURES = (".png", ".pdf", ".svg")

Model = Annotated[
    str | None, typer.Option("--model", "-m", help=f"Hub name or folder. The default is {DEFAULT_MODEL}.")
]
Config = Annotated[Path | None, typer.Option(help="TOML file with `model` and any engine option. Flags win.")]
Prefill = Annotated[str | None, typer.Option(help="Prefill precision, such as fp8,kv=bf16.")]
Decode = Annotated[str | None, typer.Option(help="Decode precision, such as int4,kv=fp8,rest=int4.")]
Backend = Annotated[str | None, typer.Option(help="auto, pallas, interpret, native or xla.")]
KvMemory = Annotated[str | None, typer.Option(help="Size of the decode pool, such as 2GiB.")]
KvSharding = Annotated[
    str | None,
    typer.Option(help="heads, or tokens to split a cache that devices would repeat. [default: heads]"),
]
MaxContext = Annotated[int | None, typer.Option(help="The most tokens in one request.")]
Revision = Annotated[
    str | None, typer.Option(help="A commit, tag or branch on the hub. MODEL@REVISION does the same.")
]
RandomWeights = Annotated[bool, typer.Option("--random", help="Random weights: only config.json is needed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def engine_settings(config: Path | None, **flags: Any) -> tuple[str, dict[str, Any]]:
    """The model, and the options for `Engine.load`."""
    settings = read_toml(config) if config else {}
    settings |= {name: value for name, value in flags.items() if value is not None}
    model, revision = settings.pop("model", DEFAULT_MODEL), settings.pop("revision", None)
    return (model if revision is None else str(pinned(model, revision))), settings


def bench_engine(config: Path | None, is_random: bool, **flags: Any) -> Engine:
    name, options = engine_settings(config, **flags)
    return Engine.random(name, **options) if is_random else Engine.load(name, **options)


def check_plot(path: Path) -> None:
    """Before the slow part, so that its result is not lost."""
    if path.suffix.lower() not in _PICTURES or not path.parent.is_dir():
        raise OptionError(f"--plot must be a {', '.join(_PICTURES)} file in a folder that exists, not {path}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
