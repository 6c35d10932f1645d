"""`mkd bench launches`."""

from typing import Annotated, Any

import typer

from mkd.base import validate
from mkd.base.display import table
from mkd.base.validate import format_bytes
from mkd.bench import shapes
from mkd.bench.launches import count, thunks
from mkd.bench.launches.target import TARGETS
from mkd.checkpoint import read_config
from mkd.checkpoint.drafters import mtp_config
from mkd.checkpoint.families import parse_config
from mkd.cli.common import AsJson, Decode, KvSharding, say, show
from mkd.config import DECODE_CHUNK, DEFAULT_DECODE
from mkd.engine.options import Options
from mkd.errors import OptionError
from mkd.phase.sharding import KV_SHARDINGS


def launches(
    model: Annotated[
        str, typer.Argument(help=f"{', '.join(shapes.MODELS)}; or a hub name, folder or config.json.")
    ],
    rows: Annotated[
        list[int] | None, typer.Option(help="Requests in the step. May be repeated. The default is 1 and 32.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=64, help=f"The default is 8 for {', '.join(shapes.SERVED_ON)}, and otherwise 1."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help=f"{', '.join(TARGETS)}.")] = "h200",
    decode: Decode = None,
    kv_sharding: KvSharding = None,
    backend: Annotated[str, typer.Option(help="pallas, or xla for plain JAX.")] = "pallas",
    context: Annotated[int | None, typer.Option(help="Tokens in each request. The default is 8192.")] = None,
    mtp_drafts: Annotated[
        int,
        typer.Option(
            min=0, max=DECODE_CHUNK - 1, help="Drafts that an MTP layer makes, and the step checks."
        ),
    ] = 0,
    whole: Annotated[
        bool, typer.Option("--whole", help="Also compile every layer, instead of extrapolating.")
    ] = False,
    listing: Annotated[bool, typer.Option("--list", help="Also show each launch of a few layers.")] = False,
    as_json: AsJson = False,
) -> None:
    """Count what a decode step launches on a GPU. It needs the hopper extra, but no GPU or weights."""
    raw = shapes.MODELS.get(model) or read_config(model)
    config = parse_config(raw)
    usual_gpus, usual_precision = shapes.SERVED_ON.get(model, (1, DEFAULT_DECODE))
    if context is None:
        context = min(8192, config.max_positions)
    deployment = count.Deployment(
        config,
        Options.parse({"decode": decode}).decode or usual_precision,
        gpus or usual_gpus,
        validate.choice("--backend", backend, ("pallas", "xla")),
        validate.integer("--context", context, 1, config.max_positions),
        validate.choice("--kv-sharding", kv_sharding or "heads", KV_SHARDINGS),
        validate.choice("--device", device.strip().lower(), TARGETS),
        mtp_config(raw) if mtp_drafts else None,
        mtp_drafts,
    )
    if backend == "pallas" and TARGETS[deployment.device].capability < (8, 0):
        raise OptionError(
            f"the {deployment.device} has no Pallas kernels; count plain JAX with --backend xla"
        )
    heights = [validate.integer("--rows", height, 1, 4096) for height in rows or (1, 32)]
    result: dict[str, Any] = {"model": model} | count.launches(deployment, heights, whole, say)
    if not listing:
        for height in result["rows"]:
            del height["listing"]
    show(result, as_json, _as_text)


def _as_text(result: dict[str, Any]) -> str:
    step = f"{result['layers']} layers" + (", extrapolated" if result["is_step_extrapolated"] else "")
    lines = [
        f"{result['model']}: {result['precision']} on {result['gpus']} x {result['device'].upper()}, "
        f"{result['backend']} backend, "
        f"KV by {result['kv_sharding']}, JAX {result['machine']['versions']['jax']}. Compiled, not run.",
        f"Arrays passed to a step: {result['arrays_passed']:,}",
    ]
    for height in result["rows"]:
        columns = {"an attention layer" if result["recurrent_layers"] else "a layer": height["layer"]}
        columns |= {"a recurrent layer": height["recurrent_layer"], "an indexer": height["indexer"]}
        columns[step] = height["step"]
        columns[f"then {result['drafts']} drafts"] = height["drafter"]
        columns = {title: counts for title, counts in columns.items() if counts}
        kinds = sorted({name for counts in columns.values() for name in counts} - set(thunks.TOTALS))
        first, *others = thunks.TOTALS
        labels = {first: first, **{kind: f"- {kind}" for kind in kinds}, **{name: name for name in others}}
        cells = [
            [label, *(f"{counts.get(name, 0):,g}" for counts in columns.values())]
            for name, label in labels.items()
        ]
        lines += ["", table([f"{height['rows']} x {result['context']:,} tokens", *columns], cells), ""]
        read = format_bytes(height["slowest_gpu_bytes"])
        lines.append(f"The slowest GPU reads {read}, calculated for uniform routing and no drafts.")
        if "listing" in height:
            listed = [list(launch.values()) for launch in height["listing"]]
            lines += ["", table(["kind", "result", "source"], listed)]
    return "\n".join(lines)
