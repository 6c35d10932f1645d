"""Opening a model: everything cheap is read and checked first, and the weights last."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mkd.checkpoint import store
from mkd.checkpoint.families import parse_config, text_section
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.files import Location, read_json
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.checkpoint.published import Contents, Published, default_precisions, precision_holding, with_variants
from mkd.checkpoint.quantization import Quantization, parse_quantization
from mkd.checkpoint.random import RandomSource
from mkd.checkpoint.source import Stored
from mkd.checkpoint.tokenizer import end_tokens, load_tokenizer
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL, ModelConfig, Precision
from mkd.errors import CheckpointError
from mkd.text.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: ModelConfig
    config_text: str  # config.json, with its keys in order
    default_precisions: tuple[Precision, Precision]  # prefill's and decode's
    open_source: Callable[[], Stored]  # may download
    open_tokenizer: Callable[[], tuple[Tokenizer | None, frozenset[int]]]  # with the end tokens
    as_stored: Callable[[], tuple[Precision, Precision]]  # with nothing rounded again; may download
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
        commit=location.commit,
        generation_config=read_json(folder / "generation_config.json", required=False),
    )
    if (folder / store.MANIFEST).exists():
        stored = store.StoredSource(folder, config)
        return described(
            config=stored.config,
            default_precisions=stored.precisions,
            open_source=stored.with_kv_scales,
            as_stored=lambda: stored.precisions,
        )
    quantization = _quantization(raw, folder)
    text = Fields(text_section(raw))
    mtp_layers = text.integer("num_nextn_predict_layers", text.get("num_mtp_layers", 0), low=0)
    if quantization.packs_weights and location.commit and location.contents() is None:
        location.weight_files()  # a repository of one file has no index to say what is quantised
    config, precisions = _as_published(config, quantization, location.contents)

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
    """What loading would give, as far as that is known with no weights downloaded."""

    config: ModelConfig
    precisions: tuple[Precision, Precision]  # in which prefill and decode would be loaded
    obstacle: str | None = None  # why it cannot be loaded


def outline(model: Mapping[str, Any] | ModelName) -> Outline:
    is_config_alone = isinstance(model, Mapping) or (
        isinstance(model, str | os.PathLike) and os.path.isfile(model)
    )
    location = None if is_config_alone else Location(model)  # type: ignore[arg-type]
    raw = read_config(location.folder if location else model)
    config = parse_config(raw)
    if location and (location.folder / store.MANIFEST).exists():
        stored = store.StoredSource(location.folder, config)
        return Outline(stored.config, stored.precisions)
    try:
        quantization = _quantization(raw, location.folder if location else None)
        config, precisions = _as_published(
            config, quantization, location.contents if location else lambda: None
        )
    except CheckpointError as error:
        return Outline(config, (DEFAULT_PREFILL, DEFAULT_DECODE), str(error))
    return Outline(config, precisions)


def _quantization(raw: Mapping[str, Any], folder: Path | None) -> Quantization:
    return parse_quantization(
        raw, read_json(folder / "hf_quant_config.json", required=False) if folder else {}
    )


def _as_published(
    config: ModelConfig, quantization: Quantization, contents: Callable[[], Contents | None]
) -> tuple[ModelConfig, tuple[Precision, Precision]]:
    if not quantization.packs_weights:
        return config, (DEFAULT_PREFILL, DEFAULT_DECODE)
    formats = Published(config, quantization, contents()).formats()
    return with_variants(config, formats), default_precisions(quantization, formats)


def random_checkpoint(config: Mapping[str, Any] | ModelName, seed: int) -> Checkpoint:
    """From the contents of a config.json, that file, or a model that has one."""
    raw = read_config(config)
    parsed = parse_config(raw)
    defaults = DEFAULT_PREFILL, DEFAULT_DECODE
    name = f"random {parsed.family}"
    return Checkpoint(
        name,
        parsed,
        _as_text(raw),
        defaults,
        lambda: RandomSource(parsed, seed),
        lambda: (None, end_tokens(raw)),
        lambda: (Precision(parsed.stored_format), Precision(parsed.stored_format)),
    )


def _as_text(raw: Mapping[str, Any]) -> str:
    return json.dumps(dict(raw), sort_keys=True, default=str)


def read_config(config: Mapping[str, Any] | ModelName) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if isinstance(config, str | os.PathLike) and os.path.isfile(config):
        return read_json(Path(config))
    return read_json(Location(config).folder / "config.json")
