"""The options of `Engine.load`, checked once, whether they come from Python or from a TOML file."""

import dataclasses
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd import backends
from mkd.backends import Backend
from mkd.base import validate
from mkd.cache.check import INTEGRITY_LEVELS
from mkd.config import Precision
from mkd.errors import OptionError
from mkd.formats import Simulated, WeightFormat
from mkd.phase.devices import MeshLike

MODEL_OPTIONS = ("prefill", "decode", "backend", "mesh", "prefill_mesh", "progress")

_CHOICES = {
    "integrity": INTEGRITY_LEVELS,
    "on_fault": ("abort", "replay"),
    "backend": ("auto", *backends.NAMES),
}
_LARGEST = {
    "max_context": 2**24,
    "max_batch": 4096,
    "max_queue": 2**24,
    "page_size": 1024,
    "prefill_chunk": 16384,
}


@dataclass(frozen=True)
class Options:
    """None means a default that depends on the model or the machine; docs/api.md lists them."""

    prefill: Precision | None = None
    decode: Precision | None = None
    kv_memory: int | None = None
    prefill_kv_memory: int | None = None
    max_context: int | None = None
    max_batch: int = 64
    max_queue: int = 4096
    page_size: int = 64
    prefill_chunk: int | None = None
    prefix_cache: bool = True
    integrity: str = "full"
    on_fault: str = "abort"
    backend: str | Backend = "auto"
    mesh: MeshLike = None
    prefill_mesh: MeshLike = None
    progress: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any], only: Collection[str] | None = None) -> "Options":
        validate.known_names("option", given, [field.name for field in dataclasses.fields(cls)])
        if only is not None and (misplaced := sorted(given.keys() - only)):
            owner = "Model.load" if misplaced[0] in MODEL_OPTIONS else "Engine.from_model"
            raise OptionError(f"{misplaced[0]} is an option of {owner}")
        return cls(**{name: _checked(name, value) for name, value in given.items() if value is not None})


ENGINE_OPTIONS = tuple(field.name for field in dataclasses.fields(Options) if field.name not in MODEL_OPTIONS)


def _checked(name: str, value: Any) -> Any:
    if name == "backend" and isinstance(value, Backend):
        return value
    if name in ("prefill", "decode"):
        return parse_precision(name, value)
    if name in _CHOICES:
        return validate.choice(name, value, _CHOICES[name])
    if name in _LARGEST:
        return validate.integer(name, value, 1, _LARGEST[name])
    if name.endswith("kv_memory"):
        return validate.byte_size(name, value)
    return value if name.endswith("mesh") else validate.flag(name, value)


def parse_precision(name: str, value: Any) -> Precision:
    """From a Precision, a format for its weights, a table of its fields, or text such as "int4,kv=fp8"."""
    if isinstance(value, Precision):
        return value
    if isinstance(value, WeightFormat | Simulated):
        return Precision(value)
    if isinstance(value, str):
        pairs = (part.rpartition("=") for part in value.split(","))
        value = {
            key.strip().lower() or "weights": int(text) if text.strip().isdecimal() else text
            for key, _, text in pairs
        }
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must be an mkd.Precision, not {value!r}")
    validate.known_names(f"{name} setting", value, [field.name for field in dataclasses.fields(Precision)])
    if "weights" not in value:
        raise OptionError(f"{name} must say which format its weights have")
    return Precision(**value)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(validate.decode_text(Path(path).read_bytes()))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from None
