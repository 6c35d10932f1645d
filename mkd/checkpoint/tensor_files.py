"""Tensors by name from safetensors files, one at a time."""

import json
import math
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from mkd.errors import CheckpointError, first_line

FLOATS = ("BF16", "F16", "F32")
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": np.uint8,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


class Entry(NamedTuple):
    """Where one tensor lies in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        # The library's own reader has no FP8 without PyTorch, and keeps whole files resident. This
        # mapping goes when the array does.
        dtype, shape = np.dtype(_DTYPES[self.dtype]), self.shape or (1,)
        before = self.offset % mmap.ALLOCATIONGRANULARITY
        size = before + math.prod(shape) * dtype.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=self.offset - before)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror or first_line(error)}") from None
        except ValueError:
            raise CheckpointError(f"{self.path} was cut short while it was being read") from None
        return np.ndarray(shape, dtype, mapped, before)


def index_tensors(paths: Iterable[Path]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)})") from None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {first_line(error)}") from None
        header.pop("__metadata__", None)
        for name, about in header.items():
            if name in entries:
                raise CheckpointError(f"tensor {name} is in both {entries[name].path.name} and {path.name}")
            offset = start + about["data_offsets"][0]
            entries[name] = Entry(path, offset, about["dtype"], tuple(about["shape"]))
    return entries


class TensorFiles:
    """A checkpoint's tensors, and which of them something has claimed."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._entries = index_tensors(paths)
        self._claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def dtypes(self) -> dict[str, str]:
        return {name: entry.dtype for name, entry in self._entries.items()}

    def take(
        self, name: str, shape: tuple[int, ...], dtypes: Sequence[str], *, ignoring_unit_axes: bool = False
    ) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        found, wanted = (
            [side for side in one if side != 1 or not ignoring_unit_axes] for one in (entry.shape, shape)
        )
        if found != wanted:
            raise CheckpointError(f"tensor {name} has shape {entry.shape}, but config.json implies {shape}")
        if entry.dtype not in dtypes:
            raise CheckpointError(f"tensor {name} has type {entry.dtype}, not {' or '.join(dtypes)}")
        self._claimed.add(name)
        return entry

    def take_if_zero(self, name: str) -> bool:
        entry = self._entries.get(name)
        if entry is None or entry.dtype not in _DTYPES or entry.read().any():
            return False
        self._claimed.add(name)
        return True

    def skip(self, name: str) -> None:
        self._claimed.add(name)

    def taken(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self._entries.items() if name in self._claimed}

    def left(self) -> list[str]:
        return [name for name in self._entries if name not in self._claimed]
