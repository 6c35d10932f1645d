"""`mkd quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base.validate import format_bytes
from mkd.cli.common import AsJson, Config, Decode, Prefill, engine_settings, print_json
from mkd.convert import quantize as quantizer
from mkd.convert.quantize import Calibration
from mkd.engine.options import Options
from mkd.errors import OptionError


def quantize(
    model: Annotated[str, typer.Argument(help="Hub name or folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    config: Config = None,
    prefill: Prefill = None,
    decode: Decode = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(help="Fit INT4 rounding and KV scales to prose, code, or JSONL with text or messages."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"Tokens sampled from it. [default: {Calibration.tokens}]")
    ] = None,
    calibration_steps: Annotated[
        int | None, typer.Option(min=0, help=f"Adam steps on the scales. [default: {Calibration.steps}]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write both phases' weights and the tokenizer as one checkpoint, a tensor at a time."""
    name, settings = engine_settings(config, model=model, prefill=prefill, decode=decode)
    options = Options.parse(settings)
    effort = {"tokens": calibration_tokens, "steps": calibration_steps}
    given = {name: value for name, value in effort.items() if value is not None}
    if given and not calibrate:
        raise OptionError(f"--calibration-{next(iter(given))} goes with --calibrate FILE")
    calibration = Calibration(calibrate, **given) if calibrate else None
    (first, second), report = quantizer.quantize(name, out, options.prefill, options.decode, calibration)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    if as_json:
        phases = {"prefill": first.to_dict(), "decode": second.to_dict()}
        print_json({"path": str(out), "bytes": size, **phases, "calibration": report})
        return
    print(f"Wrote {format_bytes(size)} to {out}\n  prefill: {first}\n  decode:  {second}")
    if report:
        print(_summary(report))


def _summary(report: dict[str, Any]) -> str:
    lines = [f"Calibrated on {report['tokens']} tokens."]
    if not report["kept"]:
        lines.append("Only KV scales were fitted: no weights are rounded to INT4 here.")
    if layers := report["error_over_nearest"]:
        stages = [stage for stage in layers[0] if stage != "layer"]
        means = (f"{stage} {sum(layer[stage] for layer in layers) / len(layers):.1%}" for stage in stages)
        lines.append(f"Held-out squared error, as a share of plain rounding's: {', '.join(means)}.")
    if starved := report["too_few_tokens"]:
        named = ", ".join("layer {layer} expert {expert} ({tokens})".format(**one) for one in starved[:8])
        more = f", and {len(starved) - 8} more in the manifest" if len(starved) > 8 else ""
        lines.append(f"Too few tokens, so plain rounding is kept, for {named}{more}.")
    return "\n".join(lines)
