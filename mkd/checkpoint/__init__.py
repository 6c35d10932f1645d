"""Opening a model: everything cheap is read and checked first, and the weights last."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mkd.checkpoint import drafters, store
from mkd.checkpoint.drafters import DrafterCheckpoint
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.files import Location, read_json, read_metadata
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.checkpoint.published import (
    Published,
    default_precisions,
    precision_holding,
    read_quantization,
    with_variants,
)
from mkd.checkpoint.quantization import Quantization
from mkd.checkpoint.random import RandomSource
from mkd.checkpoint.source import IdentifiedSource
from mkd.checkpoint.tokenizer import end_tokens, load_tokenizer
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL, ModelConfig, Precision
from mkd.errors import CheckpointError, OptionError
from mkd.text.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]
DRAFT_NAMES = ("lookup", "mtp", "auto", "none")

_DEFAULT_PRECISIONS = DEFAULT_PREFILL, DEFAULT_DECODE


@dataclass(frozen=True)
class Checkpoint:
    """A model whose config has been read and checked. Its weights and tokenizer are opened on request."""

    name: str
    config: ModelConfig
    config_text: str  # config.json, with its keys in order
    default_precisions: tuple[Precision, Precision]  # prefill's and decode's
    open_source: Callable[[], IdentifiedSource]  # may download
    open_tokenizer: Callable[[], tuple[Tokenizer | None, frozenset[int]]]  # with the end tokens
    as_stored: Callable[[], tuple[Precision, Precision]]  # with nothing rounded again; may download
    open_mtp: Callable[[], DrafterCheckpoint]  # raises if it has none; may download
    find_mtp: Callable[[], DrafterCheckpoint | None]  # the same, but None if it has none
    read_metadata: Callable[[], Mapping[str, bytes]]  # config.json, the tokenizer's files and the like
    commit: str | None = None  # on the hub
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def lossless_format(self) -> str:
        """The narrowest float that holds every stored weight exactly."""
        held = self.as_stored()[1]
        return "bf16" if {held.weights, held.rest, *held.overrides.values()} == {"bf16"} else "f32"


def open_checkpoint(location: Location) -> Checkpoint:
    folder = location.folder
    raw = read_json(folder / "config.json")
    config = parse_config(raw)
    described = functools.partial(
        Checkpoint,
        name=location.name,
        config_text=_as_text(raw),
        open_tokenizer=lambda: load_tokenizer(folder, raw),
        open_mtp=functools.partial(drafters.open_mtp, location),
        find_mtp=functools.partial(drafters.find_mtp, raw, location),
        read_metadata=functools.partial(read_metadata, folder),
        commit=location.commit,
        generation_config=read_json(folder / "generation_config.json", required=False),
    )
    if store.is_store(folder):
        stored = store.StoredSource(folder, config)
        return described(
            config=stored.config,
            default_precisions=stored.precisions,
            open_source=stored.with_kv_scales,
            as_stored=lambda: stored.precisions,
        )
    quantization, mtp_layers = read_quantization(raw, location), drafters.mtp_layers(raw)
    if quantization.packs_weights and location.commit and location.contents() is None:
        location.weight_files()  # a repository of one file has no index to say what is quantised
    config, precisions = _as_published(config, quantization, location)

    def as_stored() -> tuple[Precision, Precision]:
        location.weight_files()
        formats = Published(config, quantization, location.contents()).formats()
        decode_kv = "fp8" if quantization.has_fp8_cache else "bf16"
        return precision_holding(formats, "bf16"), precision_holding(formats, decode_kv)

    return described(
        config=config,
        default_precisions=precisions,
        open_source=lambda: HuggingFaceSource(location.weight_files(), config, quantization, mtp_layers),
        as_stored=as_stored,
    )


class Outline(NamedTuple):
    """What loading a model would give, as far as that is known with no weights downloaded."""

    name: str
    config: ModelConfig
    precisions: tuple[Precision, Precision]  # in which prefill and decode would be loaded
    obstacle: str | None = None  # why it cannot be loaded


def outline(model: Mapping[str, Any] | ModelName) -> Outline:
    """From the contents of a config.json, that file, a folder or a hub name."""
    location = None if isinstance(model, Mapping) or _is_file(model) else Location(model)
    raw = read_config(location.folder if location else model)
    config = parse_config(raw)
    name = config.family if isinstance(model, Mapping) else str(model)
    if location and store.is_store(location.folder):
        stored = store.StoredSource(location.folder, config)
        return Outline(name, stored.config, stored.precisions)
    try:
        return Outline(name, *_as_published(config, read_quantization(raw, location), location))
    except CheckpointError as error:
        return Outline(name, config, _DEFAULT_PRECISIONS, str(error))


def parse_draft(name: str, given: Any) -> Any:
    """One of `DRAFT_NAMES`, a model or its name, or a function."""
    if isinstance(given, str) and given.strip().lower() in DRAFT_NAMES:
        return given.strip().lower()
    if isinstance(given, str | os.PathLike) or callable(given) or hasattr(given, "decode_weights"):
        return given
    raise OptionError(
        f"{name} must be {', '.join(DRAFT_NAMES)}, an mkd.Model or its name, or a function, not {given!r}"
    )


def drafter_outline(
    model: Mapping[str, Any] | ModelName, target: ModelConfig, draft: object
) -> ModelConfig | None:
    """The MTP layer or EAGLE-3 checkpoint that `draft` names, or None. No weights are downloaded."""
    if draft == "mtp":
        return drafters.mtp_config(read_config(model))
    location = draft_location(draft)
    return drafters.eagle3_config(location, target) if location and drafters.is_eagle3(location) else None


def draft_location(draft: object, progress: bool = True) -> Location | None:
    """If `draft` names a checkpoint."""
    if not isinstance(draft, str | os.PathLike) or draft in DRAFT_NAMES:
        return None
    try:
        return Location(draft, progress)
    except CheckpointError as error:
        raise CheckpointError(f"draft is none of {', '.join(DRAFT_NAMES)}, and as a model: {error}") from None


def _as_published(
    config: ModelConfig, quantization: Quantization, location: Location | None
) -> tuple[ModelConfig, tuple[Precision, Precision]]:
    if not quantization.packs_weights:
        return config, _DEFAULT_PRECISIONS
    formats = Published(config, quantization, location.contents() if location else None).formats()
    return with_variants(config, formats), default_precisions(quantization, formats)


def random_checkpoint(config: Mapping[str, Any] | ModelName, seed: int) -> Checkpoint:
    """From the contents of a config.json, that file, or a model that has one."""
    raw = read_config(config)
    parsed = parse_config(raw)
    return Checkpoint(
        name=f"random {parsed.family}",
        config=parsed,
        config_text=_as_text(raw),
        default_precisions=_DEFAULT_PRECISIONS,
        open_source=lambda: RandomSource(parsed, seed),
        open_tokenizer=lambda: (None, end_tokens(raw)),
        as_stored=lambda: (Precision(parsed.stored_format), Precision(parsed.stored_format)),
        open_mtp=functools.partial(drafters.random_mtp, raw, seed),
        find_mtp=lambda: drafters.random_mtp(raw, seed) if drafters.names_mtp(raw) else None,
        read_metadata=lambda: {"config.json": _as_text(raw).encode()},
    )


def _as_text(raw: Mapping[str, Any]) -> str:
    return json.dumps(dict(raw), sort_keys=True, default=str)


def read_config(config: Mapping[str, Any] | ModelName) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    return read_json(Path(config) if _is_file(config) else Location(config).folder / "config.json")


def _is_file(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and os.path.isfile(model)
