"""The options of `Engine.load`, checked once, whether they come from Python or from a TOML file."""

import dataclasses
import urllib.parse
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mkd import backends
from mkd.backends import Backend
from mkd.base import validate
from mkd.cache.check import INTEGRITY_LEVELS
from mkd.config import Phase, Precision, parse_precision
from mkd.errors import OptionError
from mkd.phase.devices import MeshLike
from mkd.phase.sharding import KV_SHARDINGS
from mkd.scheduler.plans import LARGEST_BATCH

MODEL_OPTIONS = ("prefill", "decode", "backend", "mesh", "prefill_mesh", "role", "revision", "progress")
ROLES = ("both", "prefill", "decode")

_CHOICES = {
    "integrity": INTEGRITY_LEVELS,
    "on_fault": ("abort", "replay"),
    "role": ROLES,
    "kv_sharding": KV_SHARDINGS,
    "step_shapes": ("auto", "few", "many"),
    "backend": ("auto", *backends.NAMES),
}
_LARGEST = {
    "max_context": 2**24,
    "max_batch": LARGEST_BATCH,
    "max_queue": 2**24,
    "page_size": 1024,
    "prefill_chunk": 16384,
    "prefill_budget": 2**24,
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
    prefill_budget: int | None = None
    step_shapes: str = "auto"
    prefix_cache: bool = True
    overlap: bool = True
    integrity: str = "full"
    on_fault: str = "abort"
    prefill_urls: tuple[str, ...] = ()
    prefill_timeout: float = 30.0
    prefill_api_key: str | None = dataclasses.field(default=None, repr=False)
    transfer_host: str = "127.0.0.1"
    backend: str | Backend = "auto"
    mesh: MeshLike = None
    prefill_mesh: MeshLike = None
    role: str = "both"
    progress: bool = True
    revision: str | None = None
    kv_sharding: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], only: Collection[str] | None = None) -> "Options":
        validate.known_names("option", given, [field.name for field in dataclasses.fields(cls)])
        if only is not None and (misplaced := sorted(given.keys() - only)):
            owner = "Model.load" if misplaced[0] in MODEL_OPTIONS else "Engine.from_model"
            raise OptionError(f"{misplaced[0]} is an option of {owner}")
        return cls(**{name: _checked(name, value) for name, value in given.items() if value is not None})

    def for_an_engine(self, loaded_role: str) -> "Options":
        """With the role of an engine that has these options, on a model that was loaded for that role."""
        if loaded_role == "decode" and not self.prefill_urls:
            raise OptionError(
                "with role='decode' no prefill weights are loaded, so prefill_urls must be given"
            )
        if loaded_role == "prefill" and self.prefill_urls:
            raise OptionError("prefill_urls are for the decode process, and this one's role is prefill")
        return dataclasses.replace(self, role="decode" if self.prefill_urls else loaded_role)


ENGINE_OPTIONS = tuple(field.name for field in dataclasses.fields(Options) if field.name not in MODEL_OPTIONS)


def phases_of(role: str) -> tuple[Phase, ...]:
    return ("prefill", "decode") if role == "both" else ("prefill",) if role == "prefill" else ("decode",)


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
    if name == "prefill_urls":
        return _urls(value)
    if name == "prefill_timeout":
        return validate.number(name, value, 1, 3600)
    if name in ("prefill_api_key", "transfer_host", "revision"):
        if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
            raise OptionError(f"{name} must be one line of text")
        return value.strip()
    return value if name.endswith("mesh") else validate.flag(name, value)


def _urls(given: Any) -> tuple[str, ...]:
    urls = [given] if isinstance(given, str) else given
    if not isinstance(urls, list | tuple):
        raise OptionError(f"prefill_urls must be a list of URLs, not {given!r}")
    return tuple(dict.fromkeys(server_url("each of prefill_urls", url) for url in urls))


def server_url(name: str, given: Any) -> str:
    """The root of a server, from that or from the address that OpenAI's clients take."""
    try:
        url = urllib.parse.urlsplit(given.strip())
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
        if is_sound and not (url.username or url.query or url.fragment):
            return url.geturl().rstrip("/").removesuffix("/v1")
    except (AttributeError, ValueError):
        pass
    raise OptionError(f"{name} must look like http://127.0.0.1:8001, not {given!r}")
