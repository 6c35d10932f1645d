"""Operands with a small step still to be taken. A kernel takes it for free, where XLA would need a launch."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Sum(NamedTuple):
    """Some columns of a product whose parts have yet to be added up."""

    parts: Array  # [parts, tokens, all columns]
    columns: range

    @classmethod
    def of(cls, parts: Array) -> "Sum":
        return cls(parts, range(parts.shape[-1]))

    def cut(self, start: int, stop: int | None = None) -> "Sum":
        return Sum(self.parts, self.columns[start:stop])

    def value(self) -> Array:
        # Plain additions, which XLA folds into whatever reads the sum.
        parts = self.parts[..., self.columns.start : self.columns.stop].astype(jnp.float32)
        return functools.reduce(jnp.add, parts)


class StackedVector(NamedTuple):
    """A norm's gain or a router's bias, as one row of a stack."""

    stack: Array  # float32 [vectors, length]
    row: Any  # int32 [1]

    @classmethod
    def of(cls, vector: "Array | StackedVector") -> "StackedVector":
        return vector if isinstance(vector, StackedVector) else cls(vector[None], np.zeros(1, np.int32))

    def value(self) -> Array:
        return self.stack[0] if len(self.stack) == 1 else self.stack[self.row[0]]
