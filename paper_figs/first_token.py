"""Granite's first token from process start: python first_token.py [CHECKOUT].

With another checkout of mkd, the two take turns, and each has its own cache of compilations.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mkd.bench import machine
from mkd.checkpoint.files import DEFAULT_MODEL

MKD = [sys.executable, "-m", "mkd"]
REPEATS = 5


def seconds_to_first_token(model: str, checkout: Path, cache: Path) -> float:
    """Two tokens are asked for, since one would skip the handoff."""
    command = [*MKD, "generate", "-m", model, "--max-tokens", "2", "Why is the sky blue?"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "MKD_CACHE_DIR": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=checkout, env=environment
    ) as process:
        assert process.stdout
        has_token, seconds = bool(process.stdout.read(1)), time.perf_counter() - began
        _, errors = process.communicate()
    if process.returncode or not has_token:
        sys.exit(f"mkd generate failed in {checkout}: {errors.decode()}")
    return seconds


def measure(model: str, checkouts: dict[str, Path], scratch: Path) -> dict:
    """The first run builds the native kernels and compiles. The others find them in the cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as caches:
        rounds = [
            {
                name: seconds_to_first_token(model, path, Path(caches, name))
                for name, path in checkouts.items()
            }
            for _ in range(1 + REPEATS)
        ]
    return {
        name: {"cold_s": rounds[0][name], "warm_s": [one[name] for one in rounds[1:]]} for name in checkouts
    }


def main() -> None:
    checkouts, result = {"this": Path(__file__).resolve().parents[1]}, {}
    if len(sys.argv) > 1:
        checkouts["other"] = Path(sys.argv[1]).resolve()
        describe = ["git", "-C", str(checkouts["other"]), "describe", "--always", "--dirty"]
        result["other_commit"] = subprocess.check_output(describe, text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        # By the other, since a later mkd reads what an earlier one wrote.
        writer, quantised = checkouts.get("other", checkouts["this"]), str(Path(scratch, "quantised"))
        quantize = [*MKD, "quantize", DEFAULT_MODEL, quantised]
        environment = os.environ | {"PYTHONPATH": str(writer)}
        subprocess.run(quantize, check=True, stdout=sys.stderr, cwd=writer, env=environment)
        models = {"hub": DEFAULT_MODEL, "quantised": quantised}
        runs = {name: measure(model, checkouts, Path(scratch)) for name, model in models.items()}
    print(json.dumps(result | {"runs": runs, "machine": machine.describe()}))


if __name__ == "__main__":
    main()
