"""A case in a process of its own, since a faulty kernel ruins its process's CUDA context."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

Report = dict[str, Any]

READY = "mkd: compiled, and waiting for the device"


class CaseProcess:
    """It starts at once. Deadlines are on the clock of `time.monotonic`."""

    def __init__(self, name: str, rehearse: bool, brief: bool) -> None:
        command = [sys.executable, "-m", "mkd.bench.kernels.measure", name]
        command += [flag for flag, is_set in (("--rehearse", rehearse), ("--brief", brief)) if is_set]
        # Without preallocation, the other cases and PyTorch's peers find room.
        settings = {"JAX_PLATFORMS": "cpu"} if rehearse else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._folder = tempfile.TemporaryDirectory()
        self._output, self._log = Path(self._folder.name, "output"), Path(self._folder.name, "log")
        self._stopped_while: str | None = None
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=log, env=os.environ | settings
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def wait_until_ready(self, deadline: float) -> None:
        """Afterwards it is idle or has ended, and so disturbs no other case's timing."""
        while self._process.poll() is None and READY not in self._output.read_text(errors="replace"):
            if time.monotonic() > deadline:
                self._stop("compiling and checking")
            time.sleep(0.05)

    def finish(self, deadline: float) -> Report:
        """Let it take its timings. Figures that it printed are kept even if it then fails."""
        try:
            self._process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            self._stop("timing")
        result: Report = {}
        if self._stopped_while:
            result["failure"] = f"ran out of time while {self._stopped_while}"
        elif status := self._process.returncode:
            log = self._log.read_text(errors="replace").strip()
            result |= {"failure": f"exit {status}: {log.rpartition(chr(10))[2]}", "log": log[-3000:]}
        for line in self._output.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # libraries print too
                result |= json.loads(line)
        return result

    def _stop(self, activity: str) -> None:
        self._stopped_while = activity
        self._process.kill()
        self._process.wait()
