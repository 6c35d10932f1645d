"""`mkd.quantize`: convert a model once, a tensor at a time, so that later loads are quick."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.base import jax_settings, validate
from mkd.base.display import tracker
from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.checkpoint.source import Source
from mkd.checkpoint.staging import folder_bytes, require_new
from mkd.checkpoint.store import write_store
from mkd.config import ModelConfig, Precision, parse_precision
from mkd.convert import Written
from mkd.errors import OptionError
from mkd.formats.kv import RotatedKv
from mkd.formats.weights import Integer
from mkd.model.inventory import check_overrides, inventory
from mkd.text.prompt_rows import read_documents

CALIBRATION_TOKENS = 16384
CALIBRATION_STEPS = 12  # of Adam, for each matrix


@dataclass(frozen=True)
class Quantized(Written):
    """The checkpoint that `quantize` wrote."""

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
    revision: str | None = None,
    progress: bool = True,
) -> Quantized:
    """Write both phases' weights and the tokenizer to `out`, a new or empty folder.

    `calibrate` is prose, code, or JSONL with text or messages, to which rounding and the cache are fitted.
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
        _require_storable(checkpoint.config, precision)
    tokenizer, _ = checkpoint.open_tokenizer()
    if calibrate is not None:
        from mkd.convert.calibration.activations import sample_rows  # Optax is slow to import
        from mkd.convert.calibration.source import CalibratedSource

        _require_something_to_calibrate(checkpoint.config, (prefill, decode))
        if not tokenizer:
            raise OptionError(f"{model} has no tokenizer, so it cannot read calibration text")
        rows = sample_rows(read_documents(calibrate), tokenizer, tokens)
    source: Source = checkpoint.open_source()
    report = None
    if calibrate is not None:
        source = CalibratedSource(source, checkpoint.lossless_format, rows, (decode, prefill), steps)
        report = source.report
    write_store(source, location.folder, (prefill, decode), out, tracker("Quantising", progress), report)
    return Quantized(out, folder_bytes(out), prefill, decode, report)


def _require_storable(config: ModelConfig, precision: Precision) -> None:
    for choice in (precision.weights, precision.rest, precision.kv, *precision.overrides.values()):
        if not isinstance(choice, str):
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
