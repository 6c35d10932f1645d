"""`mkd quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from mkd import quantizer
from mkd.cli.common import AsJson, Config, Decode, Prefill, engine_settings, print_json
from mkd.options import Options
from mkd.validate import format_bytes


def quantize(
    model: Annotated[str, typer.Argument(help="Hub name or folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    config: Config = None,
    prefill: Prefill = None,
    decode: Decode = None,
    as_json: AsJson = False,
) -> None:
    """Write both phases' weights and the tokenizer as one checkpoint, a tensor at a time."""
    name, settings = engine_settings(config, model=model, prefill=prefill, decode=decode)
    options = Options.parse(settings)
    first, second = quantizer.quantize(name, out, options.prefill, options.decode)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    if as_json:
        print_json({"path": str(out), "bytes": size, "prefill": vars(first), "decode": vars(second)})
    else:
        print(f"Wrote {format_bytes(size)} to {out}\n  prefill: {first}\n  decode:  {second}")
