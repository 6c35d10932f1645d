"""Tensors by name from safetensors files, one at a time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from mkd.checkpoint.files import first_line
from mkd.errors import CheckpointError

_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": np.uint8,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I32": np.int32,
    "I64": np.int64,
}


class Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        # The library's own reader has no FP8 without PyTorch, and keeps whole files resident. This
        # mapping goes when the array does.
        return np.asarray(np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape or (1,)))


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
            entries[name] = Entry(
                path, start + about["data_offsets"][0], about["dtype"], tuple(about["shape"])
            )
    return entries
