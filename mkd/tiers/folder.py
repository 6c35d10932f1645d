"""Records in a private folder, a file each, which any number of processes share within one limit of size.

Readers take no lock, since a file gets its name only once it is whole. Writers take turns, and add a file's
size to a shared total before they write it. So a writer that is killed leaves the total too high, and never
too low. When it reaches the limit the files are counted again, and the least recently used are removed.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from mkd.base.arithmetic import round_up
from mkd.base.validate import format_bytes
from mkd.errors import OptionError

DEFAULT_LIMIT = 16 << 30
_TOTALS, _LOCK, _PARTIAL, _SUFFIX = "mkd-kv-store", ".mkd-lock", ".mkd-partial", ".mkd-page"
_RECORD = re.compile(r"[0-9a-f]{64}" + re.escape(_SUFFIX))
_BLOCK_BYTES, _DIRECTORY_ENTRY_BYTES = 4096, 256
_OWN_BYTES = 2 * _BLOCK_BYTES  # the total, and an empty directory
_KEPT_FRACTION = 0.9  # of the limit, so that the files are seldom counted


def bytes_on_disk(size: int) -> int:
    return round_up(size, _BLOCK_BYTES) + _DIRECTORY_ENTRY_BYTES


class _Totals(NamedTuple):
    used: int
    limit: int  # as it was last given


class Folder:
    """It removes no file but its own."""

    def __init__(self, path: Path, limit: int | None, timeout: float) -> None:
        """With no `limit` it keeps the folder's last, so that a casual user does not empty a large one."""
        self.place, self._path = str(path), path
        self._lock = filelock.FileLock(path / _LOCK, timeout, mode=0o600)
        try:
            self._refuse_other_uses()
            self._make_private()
            (path / _TOTALS).touch(0o600)
            totals = self._read_totals()
        except OSError as error:
            raise OptionError(f"cannot use {path} as kv_store: {error.strerror or error}") from None
        self._limit = limit or (totals.limit if totals else DEFAULT_LIMIT)
        self._room = self._limit - _OWN_BYTES

    def make_room_for(self, record_size: int) -> None:
        """Call it once, before any write."""
        if (size := bytes_on_disk(record_size)) > self._room:
            limit, least = format_bytes(self._limit), format_bytes(size + _OWN_BYTES)
            raise OptionError(f"kv_store_size is {limit}, less than the {least} that one page takes")
        with contextlib.suppress(OSError), self._turn():  # a disk that is full or busy can still be read
            self._write_total(self._trim(to=self._room))

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Which of them are here. The first becomes the most recently used."""
        self._make_private()
        now, found = time.time_ns(), []
        for age, name in enumerate(names):
            try:
                os.utime(self._file(name), ns=(now - age, now - age))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    def read(self, name: str, most: int) -> bytes | None:
        try:
            with open(self._file(name), "rb") as file:
                return file.read(most)
        except FileNotFoundError:
            return None

    def write(self, name: str, record: bytes) -> None:
        size, partial = bytes_on_disk(len(record)), self._path / _PARTIAL
        with self._turn():
            total = totals.used if (totals := self._read_totals()) else None
            if total is None or total + size > self._room:
                total = self._trim(to=min(int(self._room * _KEPT_FRACTION), self._room - size))
            self._write_total(total + size)
            try:
                with open(partial, "wb", opener=_privately) as file:
                    file.write(record)
                os.replace(partial, self._file(name))
            finally:
                partial.unlink(missing_ok=True)

    def _file(self, name: str) -> str:
        """Not a `Path`, which interns its name, and so in Python 3.12 never frees it."""
        return os.path.join(self._path, name + _SUFFIX)

    def _refuse_other_uses(self) -> None:
        """It will be made private, which must not happen to someone's working folder."""
        names = os.listdir(self._path) if self._path.exists() else []
        others = [name for name in names if not (name.startswith(".") or _RECORD.fullmatch(name))]
        if others and _TOTALS not in others:
            raise OptionError(f"kv_store needs a folder of its own, and {self._path} holds {min(others)!r}")
        if names and self._path.stat().st_uid != os.getuid():
            raise OptionError(f"cannot use {self._path} as kv_store: it belongs to another user")

    def _make_private(self) -> None:
        """Before each use, since it may have been removed or replaced."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        status = self._path.stat()
        if status.st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        if status.st_mode & 0o077:
            self._path.chmod(0o700)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._make_private()
        with self._lock:
            yield

    def _read_totals(self) -> _Totals | None:
        """They are written twice, so that damage shows."""
        with open(_privately(self._path / _TOTALS, os.O_RDONLY | os.O_CREAT), "rb") as file:
            found = re.fullmatch(rb"(\d+) (\d+)\n\1 \2\n", file.read(100))
        return _Totals(int(found[1]), int(found[2])) if found else None

    def _write_total(self, used: int) -> None:
        with open(_privately(self._path / _TOTALS, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%020d %020d\n" % (used, self._limit) * 2)  # in place, which needs no free block
            file.truncate()

    def _trim(self, to: int) -> int:
        """Returns the bytes that are left."""
        (self._path / _PARTIAL).unlink(missing_ok=True)
        records = []
        for entry in os.scandir(self._path):
            if _RECORD.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    records.append((status.st_mtime_ns, bytes_on_disk(status.st_size), entry.path))
        total = sum(size for _, size, _ in records)
        for _, size, file in sorted(records):
            if total <= to:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file)
            total -= size
        return total


def _privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
