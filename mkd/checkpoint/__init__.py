"""Opening a model: everything cheap is read and checked first, and the weights last."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.checkpoint import store
from mkd.checkpoint.families import parse_config, text_section
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.files import Location, read_json
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.checkpoint.quantization import parse_quantization
from mkd.checkpoint.random import RandomSource
from mkd.checkpoint.source import Stored
from mkd.checkpoint.tokenizer import end_tokens, load_tokenizer
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL, ModelConfig, Precision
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
    lossless_format: str = "f32"  # the narrowest float that holds every stored weight exactly


def open_checkpoint(location: Location) -> Checkpoint:
    folder = location.folder
    raw = read_json(folder / "config.json")
    config = parse_config(raw)
    open_source: Callable[[], Stored]
    lossless = "f32"
    if (folder / store.MANIFEST).exists():
        stored = store.StoredSource(folder, config)
        config, precisions, open_source = stored.config, stored.precisions, lambda: stored
    else:
        quantization = parse_quantization(raw, read_json(folder / "hf_quant_config.json", required=False))
        text = Fields(text_section(raw))
        mtp_layers = text.integer("num_nextn_predict_layers", text.get("num_mtp_layers", 0), low=0)
        precisions = quantization.default_precisions()
        lossless = "f32" if quantization.format else config.stored_format
        open_source = lambda: HuggingFaceSource(location.weight_files(), config, quantization, mtp_layers)  # noqa: E731
    return Checkpoint(
        location.name,
        config,
        _as_text(raw),
        precisions,
        open_source,
        lambda: load_tokenizer(folder, raw),
        lossless,
    )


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
    )


def _as_text(raw: Mapping[str, Any]) -> str:
    return json.dumps(dict(raw), sort_keys=True, default=str)


def read_config(config: Mapping[str, Any] | ModelName) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if isinstance(config, str | os.PathLike) and os.path.isfile(config):
        return read_json(Path(config))
    return read_json(Location(config).folder / "config.json")
