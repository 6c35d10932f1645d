"""`mkd.quantize`: convert a model once, a tensor at a time, so that later loads are quick."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.base import jax_settings, validate
from mkd.base.display import tracker
from mkd.checkpoint import Checkpoint, ModelName, draft_location, drafters, open_checkpoint
from mkd.checkpoint.files import Location, pinned, read_metadata
from mkd.checkpoint.source import Source
from mkd.checkpoint.staging import folder_bytes, require_new, staged
from mkd.checkpoint.store import StoredSource, write_store
from mkd.config import ModelConfig, Precision, parse_precision
from mkd.convert import Written
from mkd.errors import CheckpointError, OptionError, warn_once
from mkd.formats.kv import RotatedKv
from mkd.formats.weights import Integer
from mkd.model.inventory import check_overrides, inventory
from mkd.text.prompt_rows import read_documents

CALIBRATION_TOKENS = 16384
CALIBRATION_STEPS = 12  # of Adam, for each matrix that gets it


@dataclass(frozen=True)
class Quantized(Written):
    """The checkpoint that `quantize` or `Model.save` wrote."""

    prefill: Precision
    decode: Precision
    calibration: dict[str, Any] | None  # its report, which the manifest holds too


@jax_settings.standalone
def quantize(
    model: ModelName,
    out: str | os.PathLike[str],
    *,
    prefill: Precision | str | None = None,
    decode: Precision | str | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    calibration_tokens: int | None = None,
    calibration_steps: int | None = None,
    draft: ModelName | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Quantized:
    """Write both phases' weights and the tokenizer to `out`, a new or empty folder.

    `calibrate` is prose, code, or JSONL with text or messages, to which rounding and the cache are fitted.
    An MTP layer is kept. An EAGLE-3 checkpoint that is given as `draft` goes to `out`/eagle3.
    """
    out = Path(out).expanduser()
    require_new(out)
    if calibrate is None and (calibration_tokens, calibration_steps) != (None, None):
        raise OptionError("calibration_tokens and calibration_steps go with calibrate")
    tokens = CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens
    steps = CALIBRATION_STEPS if calibration_steps is None else calibration_steps
    tokens = validate.integer("calibration_tokens", tokens, 1)
    steps = validate.integer("calibration_steps", steps, 0)
    location = Location(pinned(model, revision), validate.flag("progress", progress))
    checkpoint = open_checkpoint(location)
    prefill = checkpoint.default_precisions[0] if prefill is None else parse_precision("prefill", prefill)
    decode = checkpoint.default_precisions[1] if decode is None else parse_precision("decode", decode)
    # Refuse a bad recipe, tokenizer or text before the slow part.
    for precision in (prefill, decode):
        require_storable(checkpoint.config, precision)
    tokenizer, _ = checkpoint.open_tokenizer()
    if calibrate is not None:
        from mkd.convert.calibration.activations import sample_rows  # Optax is slow to import
        from mkd.convert.calibration.source import CalibratedSource

        _require_something_to_calibrate(checkpoint.config, (prefill, decode))
        if not tokenizer:
            raise OptionError(f"{model} has no tokenizer, so it cannot read calibration text")
        rows = sample_rows(read_documents(calibrate), tokenizer, tokens)
    drafter_sources = _drafters(location, checkpoint, draft, progress)
    source: Source = checkpoint.open_source()
    report = phases = None
    if isinstance(source, StoredSource):
        if calibrate is not None and source.differing:
            raise OptionError(
                f"calibration starts from one set of weights, and {source.differing[0].path} differs between "
                f"the phases of {model}"
            )
        phases = source.phases(prefill) if calibrate is None else None
    if calibrate is not None:
        source = CalibratedSource(source, checkpoint.lossless_format, rows, (decode, prefill), steps)
        report = source.report
    with staged(out) as folder:
        track = tracker("Quantising", progress)
        write_store(source, checkpoint.read_metadata(), (prefill, decode), folder, track, report, phases)
        for name, (drafter, metadata) in drafter_sources.items():
            precisions = [
                drafters.drafter_precision(drafter.config, source.config, one) for one in (prefill, decode)
            ]
            write_store(
                drafter, metadata, precisions, folder / name, tracker("Quantising its drafter", progress)
            )
    return Quantized(out, folder_bytes(out), prefill, decode, report)


def _drafters(
    location: Location, checkpoint: Checkpoint, draft: ModelName | None, progress: bool
) -> dict[str, tuple[Source, Mapping[str, bytes]]]:
    """By the folder that each goes to, with its own config.json if it has one."""
    found: dict[str, tuple[Source, Mapping[str, bytes]]] = {}
    if (other := draft_location(draft, progress)) and drafters.is_eagle3(other):
        found[drafters.EAGLE3_FOLDER] = (
            drafters.open_eagle3(other, checkpoint.config).open_source(),
            read_metadata(other.folder),
        )
    if draft == "mtp" or drafters.has_mtp(location):
        try:
            found[drafters.MTP_FOLDER] = checkpoint.open_mtp().open_source(), {}
        except CheckpointError as error:
            if draft == "mtp":
                raise
            warn_once(f"the MTP layer is left out, since it cannot be read: {error}")
    return found


def require_storable(config: ModelConfig, precision: Precision) -> None:
    settings = [getattr(precision, field.name) for field in dataclasses.fields(precision)]
    for choice in (*settings, *precision.overrides.values()):
        if choice is not precision.overrides and not isinstance(choice, str | int | None):
            raise OptionError(f"a checkpoint holds only built-in formats, by name, and {choice} is not one")
    check_overrides(config, precision)
    for tensor in inventory(config):
        tensor.held_format(config, precision, 1)


def _require_something_to_calibrate(config: ModelConfig, precisions: Sequence[Precision]) -> None:
    in_layers = [tensor for tensor in inventory(config) if tensor.layer is not None and tensor.is_quantised]
    for precision in precisions:
        if any(isinstance(tensor.format(config, precision), Integer) for tensor in in_layers):
            return
        caches = config.cached_formats(precision)
        if any(kv.takes_stored_scales or isinstance(kv, RotatedKv) for kv in caches):
            return
    raise OptionError("there is nothing to calibrate: no phase has integer weights or a quantised cache")
