"""Compile the C++ kernels on first use, cache the library, and register it with XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock
import jax
import jaxlib

from mkd.base.cache_folder import cache_dir
from mkd.errors import OptionError

_SOURCES = Path(__file__).parent
_HANDLERS = (
    "empty",
    "matmul",
    "experts",
    "attend",
    "write",
    "rotate",
    "exp",
    "row_sum",
    "rms_norm",
    "delta_rule",
)
# Contraction is off so that the source alone decides how each sum is rounded.
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fPIC", "-shared", "-pthread", "-w")


@dataclass(frozen=True)
class Library:
    """What the compiled kernels say of themselves."""

    panel: int  # rows of a matrix that the kernels take together
    instruction_set: str
    has_bf16_dot: bool
    bytes_need_bounds: bool  # on INT8 activations, for an integer multiply by INT8 weights
    # Those of loading.cc, which take addresses and let other threads run.
    lay_out: Callable[..., None]
    encode_integers: Callable[..., bool]
    encode_fp8: Callable[..., bool]


def load() -> Library:
    """The registered kernels. Raises OptionError, with the reason, if they cannot be built here."""
    outcome = _load_once()
    if isinstance(outcome, str):
        raise OptionError(f"the native CPU kernels are unavailable: {outcome}")
    return outcome


@functools.cache
def _load_once() -> Library | str:
    try:
        library = ctypes.CDLL(str(_build()))
    except OSError as error:
        return str(error)
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(f"mkd_{name}", jax.ffi.pycapsule(getattr(library, f"mkd_{name}")))
    library.mkd_instruction_set.restype = ctypes.c_char_p
    address, size = ctypes.c_void_p, ctypes.c_int64
    return Library(
        library.mkd_panel(),
        library.mkd_instruction_set().decode(),
        bool(library.mkd_has_bf16_dot()),
        bool(library.mkd_bytes_need_bounds()),
        ctypes.CFUNCTYPE(None, address, *[size] * 3, address)(("mkd_lay_out", library)),
        ctypes.CFUNCTYPE(ctypes.c_bool, address, *[size] * 4, address, address)(
            ("mkd_encode_integers", library)
        ),
        ctypes.CFUNCTYPE(ctypes.c_bool, address, *[size] * 2, address, address)(("mkd_encode_fp8", library)),
    )


def _build() -> Path:
    command = [*_compiler(), *_FLAGS, *_target_flags()]
    # The predefined macros name the compiler's version and this CPU's instructions, so a home folder
    # shared by unlike machines holds one library for each.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()), jaxlib.__version__)).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cc")]):
        key.update(source.read_bytes())
    library = cache_dir("native") / f"kernels-{key.hexdigest()[:20]}.so"
    if not _is_whole(library):
        with filelock.FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                partial = library.with_suffix(".partial")
                units = map(str, sorted(_SOURCES.glob("*.cc")))
                _run([*command, f"-I{jax.ffi.include_dir()}", *units, "-o", str(partial)])
                library.with_suffix(".sha256").write_bytes(_checksum(partial))
                partial.replace(library)
    return library


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except FileNotFoundError:
        return False


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _compiler() -> list[str]:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    for words in map(shlex.split, candidates):
        if shutil.which(words[0]):
            return words
    raise OSError(f"no C++ compiler was found (tried {', '.join(candidates)}); install one or set CXX")


def _target_flags() -> list[str]:
    default = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else ""
    return shlex.split(os.environ.get("MKD_NATIVE_FLAGS", default))


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
        raise OSError(f"{command[0]} failed with status {result.returncode}: {reason}")
    return result.stdout
