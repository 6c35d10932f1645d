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
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise CheckpointError(f"{out} already exists; remove it or name another folder")


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, renamed to it at the end. Write what makes it loadable last."""
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{target.name}.partial-", dir=target.parent, ignore_cleanup_errors=True
        ) as staging:
            folder = Path(staging, "checkpoint")
            folder.mkdir()
            yield folder
            os.sync()
            folder.rename(target)  # fails, and harms nothing, if `out` has been filled meanwhile
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror or first_line(error)}") from None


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
