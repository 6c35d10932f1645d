"""A hash that is fast enough for all of a model's weights. It tells accidents apart, and not forgeries."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash


class ContentHash:
    """`content_hash`, for arrays that come in pieces."""

    def __init__(self, facts: Any) -> None:
        self._state = xxhash.xxh3_128(json.dumps(facts, sort_keys=True).encode())

    def begin(self, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self._state.update(f"{dtype.name}{shape}".encode())

    def extend(self, values: np.ndarray) -> None:
        """With the next values of the array that was begun."""
        is_cut_from_a_stack = values.ndim > 2 and not values.flags.c_contiguous
        for piece in values if is_cut_from_a_stack else [values]:  # whose matrices need no copy
            self._state.update(np.ascontiguousarray(piece).view(np.uint8).data)

    def finish(self, arrays: Iterable[np.ndarray]) -> str:
        """With the arrays that remain, each whole."""
        for array in arrays:
            self.begin(array.dtype, array.shape)
            self.extend(array)
        return self._state.hexdigest()


def content_hash(facts: Any, arrays: Iterable[np.ndarray] = ()) -> str:
    """Of `facts`, which are JSON, and of each array's type, shape and values, however they lie in memory."""
    return ContentHash(facts).finish(arrays)
