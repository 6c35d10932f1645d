"""A `mkd serve` process on loopback, for a benchmark."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    """A running `mkd serve`, and the file that its output goes to."""

    process: subprocess.Popen
    port: int
    log: Path


@contextlib.contextmanager
def served(model: str | Path, *flags: str, cores: Sequence[int] = ()) -> Iterator[Server]:
    command = [sys.executable, "-m", "mkd", "serve", model, "--port=0", "--name=m", "--draft=none", *flags]
    if cores:
        command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    with tempfile.NamedTemporaryFile("w") as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not (listening := re.search(r"(?:serving|prefilling) m at \S+:(\d+)\D", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield Server(process, int(listening[1]), log)
        finally:
            process.kill()
            process.wait()
