"""Where mkd keeps what it has compiled. Anything there may be deleted or cut short, so readers check it.

XLA's compilations go there too, unless the user has given JAX a cache folder, which is then used as it is.
"""

import contextlib
import functools
import importlib
import json
import os
import secrets
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from mkd.base import jax_start

_lock = threading.RLock()
_users = 0
_replaced: dict[str, Any] = {}  # the user's values of the settings that are now ours


def cache_dir(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mkd")
    folder = Path(os.environ.get("MKD_CACHE_DIR") or default, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, text: str) -> None:
    """Another process sees the old contents or the new, and never a part."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def on_disk() -> Iterator[None]:
    """JAX has one cache for the whole process, so it is ours from the first entry to the last exit."""
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1 and (folder := _own_folder()):
                _take_over(folder)
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and _replaced:
                _give_back()


def _own_folder() -> str | None:
    if jax.config.jax_compilation_cache_dir is not None:
        return None
    if jax.distributed.is_initialized():
        jax_start.start()
        if jax.default_backend() == "cpu":
            return None  # the CPU's collectives can deadlock once the cache holds them
    return _sound_folder()


def _take_over(folder: str) -> None:
    ours = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0.01,
        "jax_persistent_cache_enable_xla_caches": "none",  # files that could not be checked for damage
        "jax_raise_persistent_cache_errors": False,
    }
    for name, value in ours.items():
        _replaced[name] = getattr(jax.config, name)
        jax.config.update(name, value)


def _give_back() -> None:
    while _replaced:
        jax.config.update(*_replaced.popitem())
    compilation_cache.reset_cache()  # or JAX would go on using the folder that it opened first


@functools.cache
def _sound_folder() -> str | None:
    """None if there is nowhere to write."""
    try:
        folder = cache_dir("xla")
        remove_damaged_entries(folder)
    except OSError:
        return None
    return str(folder)


def remove_damaged_entries(folder: Path) -> None:
    """JAX writes entries in place, and warns for ever about one that was cut short.

    The sizes of those found sound are kept, so that each is read only once.
    """
    decompress = _decompressor()
    record = folder / "sound-sizes.json"
    try:
        known = dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    sound = {}
    for entry in list(os.scandir(folder)):  # there may be many thousands, and a `Path` for each is slow
        if not entry.name.endswith("-cache"):
            continue
        try:
            size = entry.stat().st_size
            if known.get(entry.name) != size:
                decompress(Path(entry).read_bytes())
            sound[entry.name] = size
        except Exception:  # each compressor has its own error
            Path(entry).unlink(missing_ok=True)
    if sound != known:
        write_whole(record, json.dumps(sound))


def _decompressor() -> Callable[[bytes], bytes]:
    """JAX has no public reader. It compresses with the first of these that is installed."""
    for name in ("compression.zstd", "zstandard"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(name).decompress
    return zlib.decompress
