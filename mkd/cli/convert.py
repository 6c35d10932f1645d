"""`mkd quantize` and `mkd export`, which each write a model to a folder."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base.validate import format_bytes
from mkd.cli.common import AsJson, Config, Decode, Prefill, Revision, engine_settings, print_json
from mkd.convert import export as exporter
from mkd.convert import quantize as quantizer
from mkd.convert.quantize import CALIBRATION_STEPS, CALIBRATION_TOKENS
from mkd.engine.options import Options
from mkd.errors import OptionError


def quantize(
    model: Annotated[str, typer.Argument(help="Hub name or folder.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    config: Config = None,
    revision: Revision = None,
    prefill: Prefill = None,
    decode: Decode = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(help="Fit rounding and the cache to prose, code, or JSONL with text or messages."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"Tokens sampled from it. [default: {CALIBRATION_TOKENS}]")
    ] = None,
    calibration_steps: Annotated[
        int | None, typer.Option(min=0, help=f"Adam steps on the scales. [default: {CALIBRATION_STEPS}]")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="An EAGLE-3 checkpoint to convert too, into OUT/eagle3.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write both phases' weights and the tokenizer as one checkpoint, a tensor at a time."""
    name, settings = engine_settings(
        config, model=model, revision=revision, prefill=prefill, decode=decode, draft=draft
    )
    options = Options.parse(settings)
    for flag, value in {"tokens": calibration_tokens, "steps": calibration_steps}.items():
        if value is not None and not calibrate:
            raise OptionError(f"--calibration-{flag} goes with --calibrate FILE")
    written = quantizer.quantize(
        name,
        out,
        prefill=options.prefill,
        decode=options.decode,
        calibrate=calibrate,
        calibration_tokens=calibration_tokens,
        calibration_steps=calibration_steps,
        draft=options.draft,
    )
    if as_json:
        phases = {"prefill": written.prefill.to_dict(), "decode": written.decode.to_dict()}
        print_json({"path": str(out), "bytes": written.bytes, **phases, "calibration": written.calibration})
        return
    print(f"Wrote {format_bytes(written.bytes)} to {out}")
    print(f"  prefill: {written.prefill}\n  decode:  {written.decode}")
    if written.calibration:
        print(_summary(written.calibration))


def _summary(report: dict[str, Any]) -> str:
    lines = [f"Calibrated on {report['tokens']} tokens."]
    if not report["kept"]:
        lines.append("Only the cache was fitted: no weights are rounded to integers here.")
    for part, heading in {"MLPs": "error_over_nearest", "attention": "attention_error_over_nearest"}.items():
        if layers := report[heading]:
            stages = [stage for stage in layers[0] if stage != "layer"]
            means = (f"{stage} {sum(layer[stage] for layer in layers) / len(layers):.1%}" for stage in stages)
            lines.append(
                f"Held-out squared error in {part}, as a fraction of plain rounding's: {', '.join(means)}."
            )
    if report["keys_are_centred"]:
        lines.append("Keys are centred for the integer cache.")
    if starved := report["too_few_tokens"]:
        named = ", ".join("layer {layer} expert {expert} ({tokens})".format(**one) for one in starved[:8])
        more = f", and {len(starved) - 8} more in the manifest" if len(starved) > 8 else ""
        lines.append(f"Too few tokens, so plain rounding is kept, for {named}{more}.")
    return "\n".join(lines)


def export(
    model: Annotated[str, typer.Argument(help="Hub name or folder, such as one that mkd quantize wrote.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    decode: Decode = None,
    kv: Annotated[str | None, typer.Option(help="fp8 or bf16, in place of the precision's cache.")] = None,
    config: Config = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Write the decode weights, KV scales and tokenizer as compressed-tensors, for vLLM and SGLang."""
    name, settings = engine_settings(config, model=model, revision=revision, decode=decode)
    written = exporter.export(name, out, decode=Options.parse(settings).decode, kv=kv)
    if as_json:
        about = {"bytes": written.bytes, "decode": written.decode.to_dict(), "notes": written.notes}
        print_json({"path": str(out)} | about)
    else:
        print(f"Wrote {format_bytes(written.bytes)} to {out}\n  decode: {written.decode.as_text()}")
        for note in written.notes:
            print(f"  note: {note}")
