"""A hash that is fast enough for all of a model's weights. It tells accidents apart, and not forgeries."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash


def content_hash(facts: Any, arrays: Iterable[np.ndarray] = ()) -> str:
    """Of `facts`, which are JSON, and of each array's type, shape and values, however they lie in memory."""
    state = xxhash.xxh3_128(json.dumps(facts, sort_keys=True).encode())
    for array in arrays:
        state.update(f"{array.dtype.name}{array.shape}".encode())
        is_cut_from_a_stack = array.ndim > 2 and not array.flags.c_contiguous
        for piece in array if is_cut_from_a_stack else [array]:  # whose matrices need no copy
            state.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return state.hexdigest()
