"""Weights in memory, read back as a checkpoint's would be: whole, in the plain layout, and code for code."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mkd.base.arithmetic import ceil_div
from mkd.config import ModelConfig, Precision
from mkd.errors import OptionError
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import BF16, BuiltIn, Float, is_variant
from mkd.model.edits import has_data, tensor_of
from mkd.model.held_formats import Formats, held_formats, precision_with, without_own_formats
from mkd.model.inventory import Tensor
from mkd.model.weights import Weights

_plain = jax.jit(Matrix.plain)


class HeldSource:
    """One phase's weights. A simulated format counts as the floats in which its rounded values lie."""

    def __init__(self, weights: Weights) -> None:
        setup = weights.setup
        if not has_data(weights):
            raise OptionError(
                f"{setup.phase}'s weights are not in this process, since the model was loaded with a role "
                "that leaves them out; give the other phase's to a model that was loaded with no role, "
                "through with_weights"
            )
        if setup.mesh.is_multi_process:
            raise OptionError(f"{setup.phase}'s weights lie on a mesh that spans processes, and none has all")
        self.weights = weights
        self.formats: Formats = {
            tensor: self._whole_format(tensor, format.stored_as)
            for tensor, format in held_formats(weights).items()
        }
        self.config = with_variants_of(setup.config, [self.formats])
        base = without_own_formats(setup.precision, self.config)
        self.precision = precision_with(base, self.config, self.formats)
        self.kv_scales = {key: scale for key, scale in weights.kv_scales if np.ndim(scale) == 0}

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        held = self._on_host(tensor)
        own = held.weight_format
        matrix = _unsharded(held, own if isinstance(own, Float) else self.formats[tensor])
        if matrix is None:
            raise OptionError(f"the shards of {tensor.path} have scales that no whole matrix in {own} has")
        for format in formats:
            if not isinstance(own, Float) and not format.can_adopt(matrix.weight_format):
                raise OptionError(
                    f"the model holds {tensor.path} as {own}, and {format} would round it a second time"
                )
        return [matrix] * len(formats)

    def require_kept_by(self, config: ModelConfig, precision: Precision) -> None:
        """Otherwise loading would take another matrix, or round this one again."""
        for tensor, format in self.formats.items():
            if tensor.format(config, precision) != format:
                raise OptionError(
                    f"{self.weights.setup.phase}'s {tensor.path} is in another kind of {format} than the "
                    "checkpoint brought, and a model can name only one kind for both phases; put it in "
                    "another format, or replace it in both phases with with_tensors"
                )

    def _whole_format(self, tensor: Tensor, format: WeightFormat) -> WeightFormat:
        """A mesh may have cut its blocks finer. They stay so if their scales have since been tuned apart."""
        held = self.weights.layer(tensor.layer).matrix_holding(tensor.name).weight_format
        is_finer = held != format and not isinstance(held, Float)
        return held if is_finer and _unsharded(self._on_host(tensor), format) is None else format

    def _on_host(self, tensor: Tensor) -> Matrix:
        value = tensor_of(self.weights.layer(tensor.layer), tensor.name)
        if isinstance(value, Matrix):
            plain = jax.device_get(value if value.undo_layout is None else _plain(value))
            matrix = Matrix.of(plain.weight_format, plain.arrays)
        elif value.dtype == jnp.bfloat16:
            matrix = Matrix.of(BF16, {"codes": np.asarray(value)})
        else:
            matrix = Matrix(np.asarray(value, np.float32))  # type: ignore[arg-type]
        return matrix if matrix.shape == tensor.shape else _without_padding(tensor, matrix)


def with_variants_of(config: ModelConfig, phases: Iterable[Formats]) -> ModelConfig:
    """As a checkpoint that holds these formats would be opened."""
    variants = frozenset(
        (tensor.path, format)
        for formats in phases
        for tensor, format in formats.items()
        if isinstance(format, BuiltIn) and is_variant(format)
    )
    return dataclasses.replace(config, variants=variants)


def _without_padding(tensor: Tensor, matrix: Matrix) -> Matrix:
    """Of the vocabulary. A user's blocks may need some of it to be whole."""
    format = matrix.weight_format
    needs_padding = not isinstance(format, BuiltIn) and format.short_block(tensor.shape)
    rows = tensor.held_shape(1)[0] if needs_padding else tensor.shape[0]
    arrays = dict(matrix.arrays)
    for name, stored in format.arrays.items():
        if stored.rows:
            arrays[name] = arrays[name][: ceil_div(rows, stored.rows)]
    return Matrix.of(format, arrays)


def _unsharded(matrix: Matrix, format: WeightFormat) -> Matrix | None:
    """What `with_own_shards` would make `matrix` from. None if the scales that it repeats are not equal."""
    if isinstance(format, Float):
        return matrix
    arrays = {}
    for name, wanted in format.abstract(matrix.shape).items():
        held, whole = matrix.weight_format.arrays[name], format.arrays[name]
        array: Any = matrix.arrays[name]
        for axis, fine, coarse in ((-2, held.rows, whole.rows), (-1, held.columns, whole.columns)):
            found, needed = array.shape[axis], wanted.shape[axis]
            if found == needed:
                continue
            if fine and fine == coarse:
                return None
            # For each element, the whole matrix's that it repeats.
            origins = np.arange(found) * fine // coarse if fine and coarse else np.arange(found) % needed
            firsts = np.take(array, np.unique(origins, return_index=True)[1], axis)
            if not np.array_equal(np.take(firsts, origins, axis), array):
                return None
            array = firsts
        arrays[name] = array
    return Matrix.of(format, arrays)
