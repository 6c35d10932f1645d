"""`mkd plan`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.cli.common import (
    AsJson,
    Config,
    KvSharding,
    Prefill,
    Revision,
    check_plot,
    engine_settings,
    given,
    print_json,
)
from mkd.engine.options import Options
from mkd.errors import OptionError, needing_extra
from mkd.memory import cache_plan, planner, traffic
from mkd.memory.gpus import GPUS


def _overrides(flags: list[str], from_file: Mapping[str, Any]) -> dict[str, Any]:
    """The flags come first, so that they win."""
    rules: dict[str, Any] = {}
    for flag in flags:
        pattern, has_format, format = flag.partition("=")
        if not has_format:
            raise OptionError(f"--override must be PATTERN=FORMAT, such as 'layers.0.*=int8', not {flag!r}")
        rules.setdefault(pattern, format)
    return rules | {pattern: format for pattern, format in from_file.items() if pattern not in rules}


def plan(
    model: Annotated[str | None, typer.Argument(help="Hub name, folder or config.json.")] = None,
    device: Annotated[
        str, typer.Option(help=f"{', '.join(GPUS)}, or a TOML file that describes one.")
    ] = "h200",
    gpus: Annotated[int | None, typer.Option(help="GPUs that serve the phase. The default is 1.")] = None,
    weights: Annotated[str | None, typer.Option(help="Format of the experts. [default: as loaded]")] = None,
    rest: Annotated[str | None, typer.Option(help="Format of the other matrices.")] = None,
    kv: Annotated[str | None, typer.Option(help="Format of the cache. [default: as loaded]")] = None,
    kv_recent: Annotated[int | None, typer.Option(help="Latest tokens also kept in BF16.")] = None,
    state: Annotated[str | None, typer.Option(help="Format of recurrent state. [default: f32]")] = None,
    group: Annotated[int | None, typer.Option(help="4-bit group size. The default is 32.")] = None,
    override: Annotated[
        list[str] | None, typer.Option(help="PATTERN=FORMAT, such as 'layers.0.*=int8'. May be repeated.")
    ] = None,
    memory_fraction: Annotated[
        float, typer.Option(help="Fraction of each GPU for weights and KV together.")
    ] = planner.DEFAULT_MEMORY_FRACTION,
    context: Annotated[int | None, typer.Option(help="Tokens in each request. The default is 8192.")] = None,
    kv_sharding: KvSharding = None,
    requests_per_second: Annotated[
        float | None, typer.Option(help="Size a deployment for this traffic. It needs both lengths.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(help="In each request of that traffic.")] = None,
    output_tokens: Annotated[int | None, typer.Option(help="In each reply.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="In Mooncake's format. Gives hits by cache size, and the traffic.")
    ] = None,
    host_kv_memory: Annotated[
        str | None, typer.Option(help="Of each prefill replica, for that trace. [default: none]")
    ] = None,
    kv_store_size: Annotated[str | None, typer.Option(help="Of a store that they share.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw those hits to a PNG, PDF or SVG file.")] = None,
    first_token_seconds: Annotated[
        float | None, typer.Option(help="Its mean target. The default is 2.")
    ] = None,
    token_seconds: Annotated[
        float | None, typer.Option(help="The target between tokens. The default is 0.05.")
    ] = None,
    prefill: Prefill = None,
    prefill_tokens_per_second: Annotated[
        float | None, typer.Option(help="As measured on one replica, in place of the estimate.")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="mtp or an EAGLE-3 checkpoint, to count its weights and cache.")
    ] = None,
    config: Config = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Work out bytes, resident tokens and speed from config.json alone, or size a deployment.

    With --config, the file's model, precisions, mesh, kv_sharding, draft and tiers are the defaults.
    """
    if not trace and (host_kv_memory or kv_store_size or plot):
        raise OptionError("--host-kv-memory, --kv-store-size and --plot go with --trace")
    if plot:
        check_plot(plot)
        with needing_extra("plots"):
            from mkd.memory.cache_figure import draw_hits
    name, settings = engine_settings(
        config, model=model, revision=revision, kv_sharding=kv_sharding, prefill=prefill, draft=draft
    )
    options = Options.parse(settings)
    if not isinstance(options.mesh, int | None):
        raise OptionError(f"mesh must be a count of devices, not {options.mesh!r}")
    formats: dict[str, Any] = {}
    if decode := options.decode:
        formats = {"weights": decode.weights, "kv": decode.kv, "group": decode.group}
        formats |= {"kv_recent": decode.kv_recent, "state": decode.state}
        formats["rest"] = None if weights else decode.rest
    formats |= given(weights=weights, rest=rest, kv=kv, group=group, kv_recent=kv_recent, state=state)
    replica: dict[str, Any] = {
        "device": device,
        "gpus": (options.mesh or 1) if gpus is None else gpus,
        "memory_fraction": memory_fraction,
        "kv_sharding": options.kv_sharding or "heads",
        "draft": options.draft,
    }
    overrides = _overrides(override or [], decode.overrides if decode else {})
    one_phase = planner.plan(name, overrides=overrides, context=context, **replica, **formats)
    load = given(
        requests_per_second=requests_per_second,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        first_token_seconds=first_token_seconds,
        token_seconds=token_seconds,
        prefill_tokens_per_second=prefill_tokens_per_second,
    )
    lacking = [name for name in ("requests_per_second", "prompt_tokens", "output_tokens") if name not in load]
    if load and lacking and not trace:
        raise OptionError(f"sizing a deployment also needs --{' and --'.join(lacking).replace('_', '-')}")
    if (load or trace) and context is not None:
        raise OptionError("--context does not go with traffic, whose lengths are its own")
    if prefill and not (load or trace):
        raise OptionError("--prefill goes with --requests-per-second; to plan one phase, use --weights")
    precisions: dict[str, Any] = {"prefill": options.prefill, "decode": one_phase.precision}
    if not trace:
        result = traffic.plan_deployment(name, **precisions, **replica, **load) if load else one_phase
        if as_json:
            print_json(result.to_dict())
        else:
            print(result)
        return

    load["trace"] = trace
    tiers: dict[str, Any] = {"host_kv_memory": host_kv_memory or options.host_kv_memory}
    tiers["kv_store_size"] = kv_store_size or options.kv_store_size
    prefiller = {option: value for option, value in replica.items() if option != "kv_sharding"}
    cache = cache_plan.plan_cache(name, trace, prefill=options.prefill, **prefiller, **tiers)
    if plot:
        draw_hits(cache).savefig(plot)
    if not as_json:
        print(cache, end="\n\n")  # first, since it stands even if no deployment meets the targets
    deployment = traffic.plan_deployment(name, **precisions, **replica, **load, **tiers)
    if as_json:
        print_json({"cache": cache.to_dict(), "deployment": deployment.to_dict()})
    else:
        print(deployment)
