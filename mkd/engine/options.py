"""The options of `Engine.load`, checked once, whether they come from Python or from a TOML file."""

import dataclasses
import os
import re
import urllib.parse
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from mkd import backends
from mkd.backends import Backend
from mkd.base import validate
from mkd.base.validate import Flag, Integer, byte_size, checked_by, choice, integers, reals
from mkd.cache.check import INTEGRITY_LEVELS
from mkd.checkpoint import parse_draft
from mkd.config import DECODE_CHUNK, PAGE_SIZE, Phase, Precision, parse_precision
from mkd.errors import OptionError
from mkd.phase.devices import MeshLike
from mkd.phase.sharding import KV_SHARDINGS
from mkd.scheduler.sizes import LARGEST_BATCH
from mkd.tiers.redis_server import CLIENTS

MODEL_OPTIONS = ("prefill", "decode", "backend", "mesh", "prefill_mesh", "role", "revision", "progress")
ROLES = ("both", "prefill", "decode")


def _urls(name: str, given: Any) -> tuple[str, ...]:
    urls = [given] if isinstance(given, str) else given
    if not isinstance(urls, list | tuple):
        raise OptionError(f"{name} must be a list of URLs, not {given!r}")
    return tuple(dict.fromkeys(server_url(f"each of {name}", url) for url in urls))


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


def _one_line(name: str, given: Any) -> str:
    """The error leaves the value out, since it may be a key."""
    if not isinstance(given, str) or not given.strip() or not given.strip().isprintable():
        raise OptionError(f"{name} must be one line of text")
    return given.strip()


def _store(name: str, given: Any) -> str:
    """A URL, or a folder's absolute path. The error leaves the value out, since it may hold a password."""
    wanted = f"{name} must be a folder, or a URL such as redis://127.0.0.1:6379"
    if not isinstance(given, str | os.PathLike) or not (text := os.fsdecode(given).strip()):
        raise OptionError(wanted)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in CLIENTS:
        return f"{scheme.lower()}://{rest}"
    if is_url or re.match(r"(rediss?|valkeys?):|[^/]+:\d+$", text):
        raise OptionError(f"{wanted}, whose scheme is one of {', '.join(CLIENTS)}")
    return os.path.abspath(os.path.expanduser(text))


def _backend(name: str, given: Any) -> str | Backend:
    return given if isinstance(given, Backend) else choice(name, given, ("auto", *backends.NAMES))


_Mesh = Annotated[MeshLike, checked_by(lambda name, given: given)]  # checked once JAX's devices have started


@dataclass(frozen=True)
class Options:
    """An engine's options. None means a default that depends on the model or the machine; see docs/api.md."""

    prefill: Annotated[Precision | None, checked_by(parse_precision)] = None
    decode: Annotated[Precision | None, checked_by(parse_precision)] = None
    kv_memory: Annotated[int | None, checked_by(byte_size)] = None
    prefill_kv_memory: Annotated[int | None, checked_by(byte_size)] = None
    max_context: Annotated[Integer | None, integers(1, 2**24)] = None
    max_batch: Annotated[Integer | None, integers(1, LARGEST_BATCH)] = None
    max_queue: Annotated[Integer, integers(1, 2**24)] = 4096
    page_size: Annotated[Integer, integers(1, 1024)] = PAGE_SIZE
    prefill_chunk: Annotated[Integer | None, integers(1, 16384)] = None
    prefill_budget: Annotated[Integer | None, integers(1, 2**24)] = None
    step_shapes: Annotated[str, checked_by(choice, ("auto", "few", "many"))] = "auto"
    prefix_cache: Flag = True
    host_kv_memory: Annotated[int | None, checked_by(validate.byte_size_or_zero)] = None
    kv_store: Annotated[str | None, checked_by(_store)] = dataclasses.field(default=None, repr=False)
    kv_store_size: Annotated[int | None, checked_by(byte_size)] = None
    kv_store_timeout: Annotated[float, reals(0.01, 3600)] = 2.0
    prefill_replies: Flag = False
    overlap: Flag = True
    draft: Annotated[Any, checked_by(parse_draft)] = None
    draft_tokens: Annotated[Integer | None, integers(1, DECODE_CHUNK - 1)] = None
    integrity: Annotated[str, checked_by(choice, INTEGRITY_LEVELS)] = "full"
    on_fault: Annotated[str, checked_by(choice, ("abort", "replay"))] = "abort"
    prefill_urls: Annotated[tuple[str, ...], checked_by(_urls)] = ()
    prefill_timeout: Annotated[float, reals(1, 3600)] = 30.0
    prefill_api_key: Annotated[str | None, checked_by(_one_line)] = dataclasses.field(
        default=None, repr=False
    )
    transfer_host: Annotated[str, checked_by(_one_line)] = "127.0.0.1"
    backend: Annotated[str | Backend, checked_by(_backend)] = "auto"
    mesh: _Mesh = None
    prefill_mesh: _Mesh = None
    role: Annotated[str, checked_by(choice, ROLES)] = "both"
    progress: Flag = True
    revision: Annotated[str | None, checked_by(_one_line)] = None
    kv_sharding: Annotated[str | None, checked_by(choice, KV_SHARDINGS)] = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], only: Collection[str] | None = None) -> "Options":
        options = validate.parse(cls, "option", given, OptionError)
        if only is not None and (misplaced := sorted(given.keys() - only)):
            owner = "Model.load" if misplaced[0] in MODEL_OPTIONS else "Engine.from_model"
            raise OptionError(f"{misplaced[0]} is an option of {owner}")
        if not options.prefix_cache and (options.host_kv_memory or options.kv_store):
            raise OptionError("host_kv_memory and kv_store are tiers of the prefix cache, which is off")
        is_folder = options.kv_store and "://" not in options.kv_store
        if options.kv_store_size and not is_folder:
            raise OptionError(
                "kv_store_size bounds a folder given as kv_store; a server has its own maxmemory"
            )
        return options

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
    return tuple(phase for phase in get_args(Phase) if role in (phase, "both"))
