"""`mkd plan`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from mkd.cli.common import AsJson, Config, Revision, engine_settings, print_json
from mkd.engine.options import Options
from mkd.errors import OptionError
from mkd.memory import planner


def _overrides(flags: list[str], from_file: Mapping[str, Any]) -> dict[str, Any]:
    """The flags come first, so that they win."""
    given: dict[str, Any] = {}
    for flag in flags:
        pattern, has_format, format = flag.partition("=")
        if not has_format:
            raise OptionError(f"--override must be PATTERN=FORMAT, such as 'layers.0.*=int8', not {flag!r}")
        given.setdefault(pattern, format)
    return given | {pattern: format for pattern, format in from_file.items() if pattern not in given}


def plan(
    model: Annotated[str | None, typer.Argument(help="Hub name, folder or config.json.")] = None,
    device: Annotated[str, typer.Option(help=" or ".join(planner.GPUS))] = "h200",
    gpus: Annotated[int | None, typer.Option(help="GPUs that serve the phase. The default is 1.")] = None,
    weights: Annotated[str | None, typer.Option(help="Format of the experts. [default: as loaded]")] = None,
    rest: Annotated[str | None, typer.Option(help="Format of the other matrices.")] = None,
    kv: Annotated[str | None, typer.Option(help="Format of the cache. [default: as loaded]")] = None,
    group: Annotated[int | None, typer.Option(help="4-bit group size. The default is 32.")] = None,
    override: Annotated[
        list[str] | None, typer.Option(help="PATTERN=FORMAT, such as 'layers.0.*=int8'. May be repeated.")
    ] = None,
    memory_fraction: Annotated[
        float, typer.Option(help="Share of each GPU for weights and KV together.")
    ] = planner.DEFAULT_MEMORY_FRACTION,
    context: Annotated[int | None, typer.Option(help="Tokens in each request. The default is 8192.")] = None,
    config: Config = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Work out bytes, resident tokens and a ceiling on decode speed from config.json alone.

    With --config, the file's model, decode precision and mesh are the defaults.
    """
    name, settings = engine_settings(config, model=model, revision=revision)
    options = Options.parse(settings)
    if not isinstance(options.mesh, int | None):
        raise OptionError(f"mesh must be a count of devices, not {options.mesh!r}")
    formats: dict[str, Any] = {}
    if decode := options.decode:
        formats = {"weights": decode.weights, "kv": decode.kv, "group": decode.group}
        formats["rest"] = None if weights else decode.rest
    flags = {"weights": weights, "rest": rest, "kv": kv, "group": group}
    formats |= {name: value for name, value in flags.items() if value is not None}
    result = planner.plan(
        name,
        device=device,
        gpus=(options.mesh or 1) if gpus is None else gpus,
        overrides=_overrides(override or [], decode.overrides if decode else {}),
        memory_fraction=memory_fraction,
        context=context,
        **formats,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
