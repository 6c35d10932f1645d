"""Turning a stored matrix, or a batch of a stack, into the format and the blocks that one phase holds."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

from mkd.checkpoint.shards import with_own_shards
from mkd.checkpoint.source import convert, is_kept_as_stored
from mkd.errors import OptionError
from mkd.formats import Matrix, quantize
from mkd.formats.simulated import SimulatedWeights
from mkd.formats.weights import BuiltIn
from mkd.model.inventory import Tensor
from mkd.phase.phase_setup import Setup


class Conversion:
    """Of one tensor, for one phase."""

    def __init__(self, tensor: Tensor, setup: Setup) -> None:
        self.tensor = tensor
        self.format = tensor.format(setup.config, setup.precision)
        self.held_format = tensor.held_format(*setup.placement)
        self.whole, self.shard = tensor.held_shape(setup.mesh.size), tensor.shard(*setup.placement)
        self.ways = list(map(operator.floordiv, self.whole, self.shard))  # in which each axis is split
        self.is_stack = len(tensor.shape) == 3
        self._device = setup.mesh.local_devices[0]

    def can_be_by_shard(self, stored: Matrix) -> bool:
        """Whether there is anything to convert, and each shard alone gives its part of the whole's result."""
        if not isinstance(self.format, BuiltIn) or is_kept_as_stored(self.tensor, stored, self.format):
            return False
        if self.whole != self.tensor.shape:
            return False
        if self.ways[-2:] == [1, 1]:
            return True
        rows, columns = self.shard[-2:]
        return all(
            array.rows
            and array.columns
            and (self.ways[-2] == 1 or rows % array.rows == 0)
            and (self.ways[-1] == 1 or columns % array.columns == 0)
            for array in (*self.format.arrays.values(), *stored.weight_format.arrays.values())
        )

    def ready_to_cut(self, stored: Matrix) -> Matrix:
        """Converted on one device, padded, and with blocks that each lie in one shard."""
        tensor, held = self.tensor, self.held_format
        with jax.default_device(self._device):
            matrix = self._converted(stored)
        if tensor.role == "vector":
            return matrix
        format = matrix.weight_format if tensor.keeps_stored_width(held) else held.stored_as
        whole = (matrix.shape[0], *self.whole[1:]) if self.is_stack else self.whole
        return with_own_shards(tensor.path, matrix, format, whole, self.shard)

    def _converted(self, stored: Matrix) -> Matrix:
        tensor, format = self.tensor, self.format
        if isinstance(format, SimulatedWeights) and format.differs_by_place:
            matrix = _simulated_in_place(tensor, stored, format)
        else:
            matrix = convert(tensor, stored, format)
        # The vocabulary's padding is never read, so a format may divide by its zeros.
        if not isinstance(format, BuiltIn) and not jnp.isfinite(matrix.dequantize()[: tensor.shape[0]]).all():
            raise OptionError(f"in the format {format}, {tensor.path} has values that are not finite")
        return matrix


def _simulated_in_place(tensor: Tensor, stored: Matrix, format: SimulatedWeights) -> Matrix:
    def simulated(one: Matrix, expert: int | None) -> Matrix:
        return quantize(format.simulated.rounded(one.dequantize(), expert), format.wide)

    if len(stored.shape) < 3:
        return simulated(stored, None)
    parts = [
        simulated(jax.tree.map(operator.itemgetter(index), stored), index if tensor.is_expert else None)
        for index in range(stored.shape[0])
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)
