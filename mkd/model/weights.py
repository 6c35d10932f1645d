"""One phase's weights on its devices."""

from collections.abc import Iterable
from typing import Any

from flax import struct

from mkd.formats.weights import Matrix
from mkd.model.inventory import Tensor, inventory
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import partition

Layer = dict[str, Any]  # a Matrix, or an array for a vector or the embedding, by `Tensor.name`


class Weights(struct.PyTreeNode):
    outer: Layer  # the embedding, the last norm and the head
    layers: tuple[Layer, ...]
    setup: Setup = struct.field(pytree_node=False)
    kv_scales: tuple[tuple[str, float], ...] = struct.field(pytree_node=False, default=())

    def partition_specs(self) -> "Weights":
        specs = {tensor: partition(tensor.split) for tensor in inventory(self.setup.config)}
        return assemble(specs, self.setup, dict(self.kv_scales))

    def matrices(self) -> Iterable[tuple[Tensor, Matrix]]:
        for tensor in inventory(self.setup.config):
            value = (self.outer if tensor.layer is None else self.layers[tensor.layer])[tensor.name]
            if isinstance(value, Matrix):
                yield tensor, value


def assemble(values: dict[Tensor, Any], setup: Setup, kv_scales: dict[str, float]) -> Weights:
    outer: Layer = {}
    layers: tuple[Layer, ...] = tuple({} for _ in range(setup.config.layers))
    for tensor, value in values.items():
        (outer if tensor.layer is None else layers[tensor.layer])[tensor.name] = value
    return Weights(outer, layers, setup, tuple(sorted(kv_scales.items())))
