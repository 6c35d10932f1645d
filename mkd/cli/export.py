"""`mkd export`."""

from pathlib import Path
from typing import Annotated

import typer

from mkd.base.validate import format_bytes
from mkd.cli.common import AsJson, Config, Decode, Revision, engine_settings, print_json
from mkd.convert import export as exporter
from mkd.engine.options import Options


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
