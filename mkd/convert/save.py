"""`Model.save`: what `mkd quantize` writes, from the weights in memory."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from mkd.base import validate
from mkd.base.display import tracker
from mkd.checkpoint import drafters
from mkd.checkpoint.drafters import DrafterCheckpoint
from mkd.checkpoint.held import HeldSource, with_variants_of
from mkd.checkpoint.preparing import Preparation
from mkd.checkpoint.staging import folder_bytes, require_new, staged
from mkd.checkpoint.store import Phases, write_store
from mkd.convert.quantize import Quantized, require_storable
from mkd.errors import CheckpointError, MkdWarning, OptionError
from mkd.formats.weights import INT4_GROUPS, BuiltIn, FourBit
from mkd.model.weights import Weights


@runtime_checkable
class InMemory(Protocol):
    """What is needed of an `mkd.Model`."""

    @property
    def prefill_weights(self) -> Weights: ...

    @property
    def decode_weights(self) -> Weights: ...

    @property
    def metadata(self) -> Mapping[str, bytes]: ...


def save(
    model: InMemory,
    out: str | os.PathLike[str],
    find_mtp: Callable[[], DrafterCheckpoint | None],
    progress: bool,
) -> Quantized:
    if not isinstance(out, str | os.PathLike):
        raise OptionError(f"save takes the name of a folder, not {out!r}")
    out = Path(out).expanduser()
    require_new(out)
    validate.flag("progress", progress)
    prefill, decode = sources = HeldSource(model.prefill_weights), HeldSource(model.decode_weights)
    config = with_variants_of(decode.config, [prefill.formats, decode.formats])
    for source in sources:
        _require_named_formats(source)
        require_storable(config, source.precision)
        source.require_kept_by(config, source.precision)
    precisions = prefill.precision, decode.precision
    phases = Phases(prefill, (dict(prefill.weights.kv_scales), dict(decode.weights.kv_scales)))
    notes = [note for source in sources if (note := _how_it_will_run_otherwise(source))]
    with staged(out) as folder:
        write_store(decode, model.metadata, precisions, folder, tracker("Saving", progress), phases=phases)
        try:
            if mtp := find_mtp():
                with staged(folder / drafters.MTP_FOLDER) as its_folder:
                    its = [drafters.drafter_precision(mtp.config, config, one) for one in precisions]
                    write_store(mtp.open_source(), {}, its, its_folder, tracker("Saving MTP", progress))
        except (CheckpointError, OptionError) as error:
            # Its files may have gone, or hold other formats. The model's own weights exist nowhere else.
            notes.append(f"the MTP layer is left out: {error}")
    for note in notes:
        warnings.warn(note, MkdWarning, stacklevel=2)
    return Quantized(out, folder_bytes(out), *precisions, None)


def _require_named_formats(source: HeldSource) -> None:
    for tensor, format in source.formats.items():
        subject = f"{source.weights.setup.phase}'s {tensor.path}"
        if not isinstance(format, BuiltIn):
            raise OptionError(
                f"a checkpoint holds only built-in formats, and {subject} is in {format}; to keep its "
                "values, replace it with mkd.formats.quantize(matrix.dequantize(), 'f32')"
            )
        if isinstance(format, FourBit) and format.group not in INT4_GROUPS:
            groups = ", ".join(map(str, INT4_GROUPS))
            raise OptionError(f"a checkpoint's groups are one of {groups}, and {subject} has {format.group}")


def _how_it_will_run_otherwise(source: HeldSource) -> str | None:
    """A checkpoint has no backend or activations for one matrix: loading gives each the phase's."""
    own = source.weights.setup
    setup = dataclasses.replace(own, config=source.config, precision=source.precision, may_fall_back=True)
    changes = {}
    for tensor, matrix in source.weights.matrices():
        loaded = Preparation(tensor, setup).labelled(matrix)
        if (matrix.backend, matrix.activations) != (loaded.backend, loaded.activations):
            changes[tensor.path] = [f"{m.backend} with {m.activations} activations" for m in (matrix, loaded)]
    if not changes:
        return None
    path, (here, there) = next(iter(changes.items()))
    others = f" The same goes for {len(changes) - 1} more." if len(changes) > 1 else ""
    return (
        f"{own.phase}'s {path} runs on {here}, and once loaded will run on {there}, as the recipe says."
        f"{others} Every code is saved as it is, but the output can differ by that rounding, so measure the "
        "loaded model, or model.prepared(), which equals it."
    )
