"""Where mkd keeps what it has compiled. Everything there can be deleted."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mkd")
    folder = Path(os.environ.get("MKD_CACHE_DIR") or default, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
