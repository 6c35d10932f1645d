"""Where mkd keeps what it has compiled. Anything there may be deleted or cut short, so readers check it."""

import os
import secrets
from pathlib import Path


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
