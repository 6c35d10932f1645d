"""Reading experts that are stored one by one as a stack: all at once, or a few at a time."""

from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np

from mkd.base.hashing import ContentHash
from mkd.checkpoint.packings import Reader
from mkd.formats import Matrix
from mkd.model.identity import matrix_facts


class UnlikeExpertsError(Exception):
    """What holds them all is known only when all have been read, so the stack must be read whole."""


class Stack:
    """A `Reader`. It reads one expert at a time, since each array that is mapped holds a file descriptor."""

    def __init__(self, experts: Sequence[Reader]) -> None:
        self._experts = experts

    def __call__(self) -> Matrix:
        return _stacked(self._experts)

    def in_batches(self, count: int) -> Generator[Matrix, None, str]:
        """So many experts at a time. It returns what `matrix_hash` gives for the whole stack."""
        total = len(self._experts)
        batch = _stacked(self._experts[:count])
        whole = _as_a_stack_of(total, batch)
        hashed = ContentHash(matrix_facts(whole))
        hashed.begin(whole.codes.dtype, whole.codes.shape)
        # The hash takes arrays by name, so scales and the like wait until it has had all the codes.
        names = sorted(whole.arrays.keys() - {"codes"})
        waiting = {name: np.empty(whole.arrays[name].shape, whole.arrays[name].dtype) for name in names}
        for start in range(0, total, count):
            if start:
                batch = _stacked(self._experts[start : start + count])
            if _kind(batch) != _kind(whole):
                raise UnlikeExpertsError
            hashed.extend(np.asarray(batch.codes))
            for name, array in waiting.items():
                array[start : start + count] = batch.arrays[name]
            yield batch
        return hashed.finish(waiting.values())


def widened(matrix: Matrix) -> Matrix:
    return Matrix(np.asarray(matrix.dequantize()))  # type: ignore[arg-type]


def _as_a_stack_of(count: int, batch: Matrix) -> Matrix:
    """With no data."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((count, *array.shape[1:]), array.dtype), batch)


def _kind(matrix: Matrix) -> tuple[Any, ...]:
    return matrix.weight_format, {name: array.dtype for name, array in matrix.arrays.items()}


def _stacked(experts: Sequence[Reader]) -> Matrix:
    first = experts[0]()
    if len(experts) == 1:
        return jax.tree.map(lambda array: array[None], first)
    stacks = {name: np.zeros((len(experts), *a.shape), a.dtype) for name, a in first.arrays.items()}
    for index, read in enumerate(experts):
        expert = read() if index else first
        if expert.weight_format != first.weight_format:
            return _stacked([lambda read=read: widened(read()) for read in experts])
        for name, array in expert.arrays.items():
            if array.dtype != stacks[name].dtype:  # scales, which any float may hold
                stacks[name] = stacks[name].astype(np.float32, copy=False)
            stacks[name][index] = array
    return Matrix.of(first.weight_format, stacks)
