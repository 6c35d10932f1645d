"""Writing tensors to safetensors files of a bounded size, as transformers lays them out."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from mkd.checkpoint.files import SINGLE_WEIGHT_FILE, WEIGHT_INDEX
from mkd.checkpoint.staging import as_os_error

SHARD_BYTES = 1 << 30  # which bounds memory


class Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, np.ndarray] = {}
        self._written: list[list[str]] = []
        self._pending_bytes = self._total_bytes = 0

    def add(self, name: str, array: np.ndarray) -> None:
        if self._pending and self._pending_bytes + array.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = np.ascontiguousarray(array)  # the library writes memory as it lies
        self._pending_bytes += array.nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        owners: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = SINGLE_WEIGHT_FILE if count == 1 else f"model-{index + 1:05d}-of-{count:05d}.safetensors"
            self._unnamed(index).rename(self._folder / file)
            owners |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self._total_bytes}, "weight_map": owners}
            (self._folder / WEIGHT_INDEX).write_text(json.dumps(index_file, indent=2))

    def _unnamed(self, index: int) -> Path:
        return self._folder / f"{index}.shard"

    def _flush(self) -> None:
        path = self._unnamed(len(self._written))
        path.touch()
        mode = path.stat().st_mode  # the umask's; the library's own file could be read by its owner alone
        try:
            safetensors.numpy.save_file(self._pending, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise as_os_error(error) from None
        path.chmod(mode)
        self._written.append(list(self._pending))
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0
