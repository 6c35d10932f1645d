"""`mkd quantize`: convert a model once, a tensor at a time, so that later loads are quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.base import jax_settings
from mkd.base.progress import tracker
from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location, first_line
from mkd.checkpoint.source import Source
from mkd.checkpoint.store import write_store
from mkd.config import Precision
from mkd.errors import CheckpointError, OptionError
from mkd.formats.weights import Int4
from mkd.model.inventory import inventory
from mkd.text.corpus import read_documents


@dataclass(frozen=True)
class Calibration:
    file: Path
    tokens: int = 16384
    steps: int = 12  # of Adam, for each matrix


@jax_settings.standalone
def quantize(
    model: ModelName,
    out: Path,
    prefill: Precision | None,
    decode: Precision | None,
    calibration: Calibration | None = None,
) -> tuple[list[Precision], dict[str, Any] | None]:
    """Returns the precisions that were written, and calibration's report. Nothing at `out` is replaced."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise CheckpointError(f"{out} already exists; remove it or name another folder")
    location = Location(model)
    checkpoint = open_checkpoint(location)
    precisions = [prefill or checkpoint.default_precisions[0], decode or checkpoint.default_precisions[1]]
    for choice in (choice for one in precisions for choice in (one.weights, one.rest, one.kv)):
        if not isinstance(choice, str):
            raise OptionError(f"a checkpoint holds only built-in formats, and {choice} is not one")
    # Refuse a bad tokenizer or shape before the slow part.
    tokenizer, _ = checkpoint.open_tokenizer()
    for tensor in inventory(checkpoint.config):
        for precision in precisions:
            tensor.held_format(checkpoint.config, precision, 1)
    if calibration:
        from mkd.convert.calibration.activations import sample_rows  # Optax is slow to import
        from mkd.convert.calibration.source import CalibratedSource

        if not any(
            isinstance(one.weight_format, Int4) or one.kv_format.takes_stored_scales for one in precisions
        ):
            raise OptionError("there is nothing to calibrate: no phase has INT4 weights or an FP8 cache")
        if not tokenizer:
            raise OptionError(f"{model} has no tokenizer, so it cannot read calibration text")
        rows = sample_rows(read_documents(calibration.file), tokenizer, calibration.tokens)
    source: Source = checkpoint.open_source()
    report = None
    if calibration:
        source = CalibratedSource(source, checkpoint.lossless_format, rows, precisions, calibration.steps)
        report = source.report
    try:
        write_store(source, location.folder, precisions, out.resolve(), tracker("Quantising", True), report)
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror or first_line(error)}") from None
    return precisions, report
