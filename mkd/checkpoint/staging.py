"""Writing a folder so that it is whole or absent."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mkd.errors import CheckpointError, first_line

_NO_ROOM = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def require_new(out: Path) -> None:
    with _writing(out):
        if out.exists() and not out.is_dir():
            raise CheckpointError(f"{out} already exists; remove it or name another folder")
        if out.exists():
            _require_empty(out)


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder whose contents become `out`'s at the end. Write what makes it loadable last.

    A folder that is already there is filled and never replaced, so it keeps its mode, owner and mount.
    """
    with _writing(out):
        target = out.resolve()
        place = target if target.is_dir() else target.parent
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{target.name}.partial-", dir=place, ignore_cleanup_errors=True
        ) as staging:
            folder = Path(staging, "checkpoint")
            folder.mkdir()
            yield folder
            os.sync()
            if target.is_dir():
                _require_empty(target, Path(staging).name)
                _move_contents(folder, target)
            else:
                folder.rename(target)


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror or first_line(error)}") from None


def _require_empty(folder: Path, *own: str) -> None:
    """The root of a new file system has a lost+found."""
    if others := set(os.listdir(folder)) - {"lost+found", *own}:
        raise CheckpointError(f"{folder} already exists and holds {min(others)}; name a new or empty folder")


def _move_contents(folder: Path, target: Path) -> None:
    """All or nothing. config.json goes last, since nothing loads without it."""
    with contextlib.ExitStack() as undo:
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
            undo.callback(path.rename(target / path.name).rename, path)
        undo.pop_all()


def require_room(folder: Path, size: int) -> None:
    """Tried with a file, since quotas and limits on size do not show in the free space."""
    block = bytes(min(size, 1 << 20))
    with tempfile.TemporaryFile(dir=folder) as trial:
        for _ in range(0, size, len(block)):
            trial.write(block)


def as_os_error(error: Exception) -> OSError:
    """Libraries that write from native code keep only the system's message, among much else."""
    return OSError(next((reason for reason in _NO_ROOM if reason in str(error)), first_line(error)[:200]))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
