"""`mkd plan`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from mkd.cli.common import AsJson, Config, engine_settings, print_json
from mkd.config import DEFAULT_DECODE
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
    weights: Annotated[str | None, typer.Option(help="Format of the experts. The default is int4.")] = None,
    rest: Annotated[str | None, typer.Option(help="Format of the other matrices.")] = None,
    kv: Annotated[str | None, typer.Option(help="Format of the cache. The default is fp8.")] = None,
    group: Annotated[int | None, typer.Option(help="4-bit group size. The default is 32.")] = None,
    override: Annotated[
        list[str] | None, typer.Option(help="PATTERN=FORMAT, such as 'layers.0.*=int8'. May be repeated.")
    ] = None,
    memory_fraction: Annotated[
        float, typer.Option(help="Share of each GPU for weights and KV together.")
    ] = planner.DEFAULT_MEMORY_FRACTION,
    context: Annotated[int | None, typer.Option(help="Tokens in each request. The default is 8192.")] = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Work out bytes, resident tokens and a ceiling on decode speed from config.json alone.

    With --config, the file's model, decode precision and mesh are the defaults.
    """
    name, settings = engine_settings(config, model=model)
    options = Options.parse(settings)
    if not isinstance(options.mesh, int | None):
        raise OptionError(f"mesh must be a count of devices, not {options.mesh!r}")
    precision = options.decode or DEFAULT_DECODE
    result = planner.plan(
        name,
        device=device,
        gpus=(options.mesh or 1) if gpus is None else gpus,
        weights=weights or precision.weights,
        rest=rest or (None if weights else precision.rest),
        kv=kv or precision.kv,
        group=precision.group if group is None else group,
        overrides=_overrides(override or [], precision.overrides),
        memory_fraction=memory_fraction,
        context=context,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
