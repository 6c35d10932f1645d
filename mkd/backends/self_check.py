"""Running kernels against plain JAX before they are trusted.

The checks run in another process, since a device fault ruins its process's GPU context. After any
failure to finish, the remaining cases get a fresh one. Only passes and numerical mismatches are kept on
disk: an exception, a crash or a lack of memory may have a passing cause, and is tried again at the next load.
"""

import contextlib
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from mkd.backends import xla
from mkd.backends.backend import Backend
from mkd.backends.cases import Case, MatrixCase
from mkd.base import jax_settings
from mkd.base.cache_folder import cache_dir, write_whole

_SECONDS_TO_START, _SECONDS_FOR_A_SAMPLE = 120, 30  # longer than this is taken for a hang
_READY, _ERROR = "mkd ready", "mkd error: "  # the child's lines; libraries print too

Samples = tuple[Case, ...]  # they pass or fail together


def tolerance(case: Case) -> float:
    """Rounding gives under half of this; a wrong address, mask or scale gives far more."""
    # Experts round to FP8 twice, and the tensor cores' short sums tip a few values onto the next code.
    rounds_twice = isinstance(case, MatrixCase) and case.is_experts and case.activations == "fp8"
    return 0.1 if rounds_twice else 0.02


@jax_settings.standalone
def relative_error(case: Case, backend: Backend) -> float:
    """The largest difference from plain JAX, as a fraction of the largest value."""

    def result(backend: Backend) -> np.ndarray:
        generator = np.random.default_rng(0)
        return np.asarray(
            case.run(backend, lambda *shape: jnp.asarray(generator.standard_normal(shape, np.float32)))
        )

    expected = result(xla.BACKEND)
    return float(np.abs(result(backend) - expected).max() / np.abs(expected).max())


def failures(cases: Iterable[Case], backend: Backend, device: Any) -> dict[Case, str]:
    """The cases for which `backend` is not to be trusted on `device`, each with the reason."""
    samples_of = {case: case.samples() for case in cases}
    verdicts: dict[Samples, str | None] = {}
    unknown = []
    for samples in dict.fromkeys(samples_of.values()):
        try:
            record = _record(samples, backend, device)
            verdicts[samples] = _mismatch(samples, json.loads(record.read_bytes()), record)
        except (OSError, ValueError, TypeError):  # absent, or cut short
            unknown.append(samples)
    while unknown:
        errors, trouble, has_started = _run_apart(unknown, backend, device)
        for found in errors:
            samples = unknown.pop(0)
            verdicts[samples] = _mismatch(samples, found)
            with contextlib.suppress(OSError):
                write_whole(_record(samples, backend, device), json.dumps(found))
        blamed = 1 if has_started else len(unknown)
        verdicts |= dict.fromkeys(
            unknown[:blamed], f"its self-check {trouble}; it is tried again at each load"
        )
        del unknown[:blamed]
    return {case: verdict for case, samples in samples_of.items() if (verdict := verdicts[samples])}


def _mismatch(samples: Samples, errors: list[float], record: Path | None = None) -> str | None:
    for sample, error in zip(samples, errors, strict=True):
        if not error <= tolerance(sample):
            advice = f" (delete {record} to try again)" if record else ""
            return f"it differed from plain JAX by {error:.2g} of the largest value{advice}"
    return None


def _run_apart(work: Sequence[Samples], backend: Backend, device: Any) -> tuple[list[list[float]], str, bool]:
    """The errors of as many as were finished, what stopped the next, and whether JAX started at all."""
    seconds = _SECONDS_TO_START + _SECONDS_FOR_A_SAMPLE * sum(map(len, work))
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps((work, backend)),
            capture_output=True,
            timeout=seconds,
            env=_on(device),
        )
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        output, trouble = done.stdout, f"ended with status {done.returncode} ({last_words[:200]})"
    except subprocess.TimeoutExpired as expired:
        output, trouble = expired.stdout or b"", f"was stopped after {seconds} s"
    except OSError as error:
        output, trouble = b"", f"could not start ({error})"
    lines = output.decode(errors="replace").splitlines()
    errors = [json.loads(line.removeprefix(_ERROR)) for line in lines if line.startswith(_ERROR)]
    return errors, trouble, _READY in lines


def _on(device: Any) -> dict[str, str]:
    """The environment of a process that takes this one device, and only the memory that it needs."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_TRACEBACK_FILTERING": "off"}
    if device.platform == "cpu":
        return environment | {"JAX_PLATFORMS": "cpu"}
    return environment | {
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def serve() -> None:
    """The other process."""
    work, backend = pickle.load(sys.stdin.buffer)
    jnp.zeros(1).block_until_ready()
    print(f"\n{_READY}", flush=True)
    for samples in work:
        print(f"\n{_ERROR}{json.dumps([relative_error(one, backend) for one in samples])}", flush=True)


def _record(samples: Samples, backend: Backend, device: Any) -> Path:
    import pallas_kernels

    software = jax.__version__, jaxlib.__version__, device.client.platform_version
    key = hashlib.sha256(repr((samples, backend, device.device_kind, software)).encode())
    for folder in (Path(pallas_kernels.__file__).parent, Path(__file__).parent):
        for source in sorted(folder.rglob("*.py")):
            key.update(source.read_bytes())
    return cache_dir("kernel-checks") / f"{key.hexdigest()[:20]}.json"
