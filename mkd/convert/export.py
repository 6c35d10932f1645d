"""`mkd.export`: the decode weights as a compressed-tensors folder, which vLLM and SGLang both load."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mkd.base import jax_settings, validate
from mkd.base.display import tracker
from mkd.checkpoint import Checkpoint, ModelName, open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.checkpoint.held import HeldSource
from mkd.checkpoint.source import Source
from mkd.checkpoint.staging import folder_bytes, require_new, staged
from mkd.config import ModelConfig, Precision, parse_precision
from mkd.convert import Written, engines
from mkd.convert.compressed import quantization_config
from mkd.convert.metadata import plain_config, write_metadata
from mkd.convert.save import InMemory
from mkd.convert.writer import Writer
from mkd.errors import MkdWarning, OptionError
from mkd.formats.kv import FP8_KV, FloatKv
from mkd.formats.weights import BuiltIn, Float, OrderedUint4
from mkd.model.inventory import check_overrides, inventory


@dataclass(frozen=True)
class Exported(Written):
    """The compressed-tensors folder that `export` wrote."""

    decode: Precision  # whose weights the folder holds
    notes: tuple[str, ...] = ()  # what was done for the engines' sake


class _Opened(NamedTuple):
    """A checkpoint, or a model in memory."""

    config: ModelConfig
    default: Callable[[], Precision]
    open_source: Callable[[], Source]  # may download
    metadata: Mapping[str, bytes]


@jax_settings.standalone
def export(
    model: ModelName | InMemory,
    out: str | os.PathLike[str],
    *,
    decode: Precision | str | None = None,
    kv: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Exported:
    """Write the decode weights, KV scales and tokenizer to `out`, a new or empty folder.

    `model` may be an `mkd.Model`, with its edits, or what `mkd.quantize` wrote, with its calibration.
    `kv` replaces the precision's cache alone.
    What vLLM or SGLang would not load with the same weights raises an `OptionError` that names it.
    """
    out = Path(out).expanduser()
    require_new(out)
    notes: list[str] = []
    opened = _open(model, revision, validate.flag("progress", progress), notes)
    if opened.config.recurrent_layers:
        raise OptionError(
            f"mkd exports no model with recurrent layers, such as this {opened.config.family}; "
            "mkd quantize and Model.save write it for mkd itself"
        )
    precision = opened.default() if decode is None else parse_precision("decode", decode)
    if kv is not None:
        precision = _with_kv(precision, kv, opened.config)
    is_cache_asked = decode is not None or kv is not None
    if is_cache_asked and (unheld := _unheld_cache(opened.config, precision)):
        raise _cannot_hold(f"{unheld}; choose kv bf16")
    _require_exportable_weights(opened.config, precision)
    source = opened.open_source()
    if not is_cache_asked and (reason := _why_no_default_cache(source, precision)):
        precision = _with_kv(precision, "bf16", source.config)
        notes.append(f"the cache is left unquantised, since {reason}")
    has_fp8_cache = FP8_KV in source.config.cached_formats(precision)
    if has_fp8_cache and (reason := engines.why_fp8_cache_differs(source.config, source.kv_scales)):
        warnings.warn(f"{reason}; an export with kv bf16 loses nothing", MkdWarning, stacklevel=2)
    config = plain_config(json.loads(opened.metadata["config.json"]), source.config)
    with staged(out) as folder:
        writer = Writer(source, precision, config, folder)
        for module in tracker("Exporting", progress)(engines.modules(source.config, precision)):
            writer.write(module)
        writer.finish(has_fp8_cache)
        if writer.schemes or has_fp8_cache:
            config["quantization_config"] = quantization_config(writer.schemes, writer.wide, has_fp8_cache)
        write_metadata(opened.metadata, folder, config)
    return Exported(out, folder_bytes(out), precision, (*notes, *writer.notes))


def _open(model: ModelName | InMemory, revision: str | None, progress: bool, notes: list[str]) -> _Opened:
    if isinstance(model, InMemory):
        if revision is not None:
            raise OptionError("revision goes with a hub name, and not with a model that is already loaded")
        held = HeldSource(model.decode_weights)
        return _Opened(held.config, lambda: held.precision, lambda: held, model.metadata)
    checkpoint = open_checkpoint(Location(pinned(model, revision), progress))
    checkpoint.open_tokenizer()  # refuse a bad one before the slow part
    return _Opened(
        checkpoint.config,
        lambda: _default(checkpoint, notes),
        checkpoint.open_source,
        checkpoint.read_metadata(),
    )


def _default(checkpoint: Checkpoint, notes: list[str]) -> Precision:
    precision = checkpoint.default_precisions[1]
    if not engines.always_routes_shared_experts(checkpoint.config):
        return precision
    if checkpoint.as_stored()[1].weights == precision.weights:  # then the recipe is not mkd's to change
        return precision
    notes.append(f"shared experts are in {precision.weights}, since SGLang runs them as routed experts")
    return dataclasses.replace(precision, overrides={"*.shared_*": precision.weights, **precision.overrides})


def _with_kv(precision: Precision, kv: str, config: ModelConfig) -> Precision:
    cached = {f"*.{name}": kv for layer in range(config.layers) for name in config.cached(layer)}
    others = {pattern: one for pattern, one in precision.overrides.items() if pattern not in cached}
    plain = dataclasses.replace(precision, kv=kv)
    is_enough = config.cached_formats(plain) == {plain.kv_format}
    return plain if is_enough else dataclasses.replace(plain, overrides=cached | others)


def _cannot_hold(what: str) -> OptionError:
    return OptionError(f"compressed-tensors cannot hold {what}")


def _require_exportable_weights(config: ModelConfig, precision: Precision) -> None:
    check_overrides(config, precision)
    for tensor in inventory(config):
        format = tensor.held_format(config, precision, 1)
        if not isinstance(format, BuiltIn):
            raise _cannot_hold(f"the format {format}, which {tensor.path} has")
        if isinstance(format, OrderedUint4):
            raise _cannot_hold(f"the activation order of {tensor.path}")
        if not tensor.is_quantised and not isinstance(format, Float):
            raise _cannot_hold(f"{tensor.path} in {format}, since it is no linear module of its own")
    if precision.activations not in ("auto", "f32", "bf16"):
        raise _cannot_hold(
            f"mkd's {precision.activations} activations; leave them to the engine that loads it"
        )
    for module in engines.modules(config, precision):
        engines.require_loadable(config, module, precision)


def _why_no_default_cache(source: Source, precision: Precision) -> str | None:
    """The engines must use a cache that an export declares, so a default one must equal mkd's."""
    config = source.config
    caches = config.cached_formats(precision)
    if all(isinstance(format, FloatKv) for format in caches):
        return None
    if unheld := _unheld_cache(config, precision):
        return f"compressed-tensors cannot hold {unheld}"
    return engines.why_fp8_cache_differs(config, source.kv_scales)


def _unheld_cache(config: ModelConfig, precision: Precision) -> str | None:
    caches = config.cached_formats(precision)
    if caches == {FP8_KV}:
        return "the centred keys to which these KV scales were fitted" if config.has_key_balance else None
    if all(isinstance(format, FloatKv) for format in caches):
        return None
    return f"a cache in {' and '.join(sorted(map(str, caches)))}"
