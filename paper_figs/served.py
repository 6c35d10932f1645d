"""A `mkd serve` process on loopback, for a benchmark."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Served(NamedTuple):
    process: subprocess.Popen
    port: int
    log: Path


@contextlib.contextmanager
def served(model: str | Path, *flags: str) -> Iterator[Served]:
    with tempfile.NamedTemporaryFile("w") as output:
        command, log = (
            [sys.executable, "-m", "mkd", "serve", model, "--port=0", "--name=m", *flags],
            Path(output.name),
        )
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not (listening := re.search(r":(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield Served(process, int(listening[1]), log)
        finally:
            process.kill()
            process.wait()
