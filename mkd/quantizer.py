"""`mkd quantize`: convert a model once, a tensor at a time, so that later loads are quick."""

from pathlib import Path

from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location, first_line
from mkd.checkpoint.store import write_store
from mkd.config import Precision
from mkd.errors import CheckpointError
from mkd.model.inventory import inventory
from mkd.progress import tracker
from mkd.runtime.compiled import keep_compilations_on_disk


def quantize(
    model: ModelName, out: Path, prefill: Precision | None, decode: Precision | None
) -> list[Precision]:
    """Returns the precisions that were written. Nothing at `out` is ever replaced."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise CheckpointError(f"{out} already exists; remove it or name another folder")
    keep_compilations_on_disk()
    location = Location(model)
    checkpoint = open_checkpoint(location)
    precisions = [prefill or checkpoint.default_precisions[0], decode or checkpoint.default_precisions[1]]
    # Refuse a bad tokenizer or shape before the slow part.
    checkpoint.open_tokenizer()
    for tensor in inventory(checkpoint.config):
        for precision in precisions:
            tensor.block(checkpoint.config, precision, 1)
    try:
        write_store(
            checkpoint.open_source(), location.folder, precisions, out.resolve(), tracker("Quantising", True)
        )
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror or first_line(error)}") from None
    return precisions
