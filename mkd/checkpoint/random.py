"""Random weights, for tests and for timing. They say nothing about a model's quality."""

import zlib
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from mkd.config import ModelConfig
from mkd.formats import Matrix, WeightFormat
from mkd.model.inventory import Tensor

_SLOW_DECAY = -4.0  # so that recurrent state lasts for some tens of tokens


class RandomSource:
    """Each tensor's values come from the seed and its path."""

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self.config = config
        self.kv_scales: dict[str, float] = {}
        self._seed = seed

    def fingerprint(self) -> bytes:
        return str(self._seed).encode()

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        random = np.random.default_rng([self._seed, zlib.crc32(tensor.path.encode())])
        values = random.random(tensor.shape, np.float32)
        values -= 0.5
        if tensor.role == "vector":
            centre = _SLOW_DECAY if tensor.name == "decay_bias" else tensor.name.endswith("norm")
            return [Matrix(values * 0.2 + centre)] * len(formats)  # type: ignore[arg-type]
        # Unit variance in, unit variance out, so that every layer matters to the logits.
        values *= (12 / (1 if tensor.role == "embedding" else tensor.shape[-1])) ** 0.5
        stored = values.astype(ml_dtypes.bfloat16) if self.config.stored_format == "bf16" else values
        return [Matrix(stored, format=self.config.stored_format)] * len(formats)  # type: ignore[arg-type]
