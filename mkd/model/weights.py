"""One phase's weights on its devices."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jax
from flax import struct

from mkd.base import validate
from mkd.formats import Matrix
from mkd.model.inventory import Tensor, inventory
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import partition


@jax.tree_util.register_pytree_with_keys_class
class Layer(dict[str, Any]):
    """A `Matrix`, or an array for a vector or the embedding, by `Tensor.name`. It cannot be edited."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "weights cannot be edited in place; use weights.with_tensors({'layers.0.q': matrix}), "
            "and model.with_weights(decode=...) to run the result"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (dict(self),)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Layer":
        return cls(zip(names, values, strict=True))


class Weights(struct.PyTreeNode):
    outer: Layer  # the embedding, the last norm and the head
    layers: tuple[Layer, ...]
    setup: Setup = struct.field(pytree_node=False)
    kv_scales: tuple[tuple[str, float], ...] = struct.field(pytree_node=False, default=())

    def tensors(self) -> dict[Tensor, Any]:
        return {
            tensor: (self.outer if tensor.layer is None else self.layers[tensor.layer])[tensor.name]
            for tensor in inventory(self.setup.config)
        }

    def matrices(self) -> Iterable[tuple[Tensor, Matrix]]:
        return ((tensor, value) for tensor, value in self.tensors().items() if isinstance(value, Matrix))

    def with_tensors(self, changes: Mapping[str, Any]) -> "Weights":
        """A copy with some tensors replaced, by path: "head", or "layers.3.expert_up"."""
        tensors = self.tensors()
        validate.known_names("tensor", changes, [tensor.path for tensor in tensors])
        changed = {tensor: changes.get(tensor.path, value) for tensor, value in tensors.items()}
        return assemble(changed, self.setup, dict(self.kv_scales))

    def partition_specs(self) -> "Weights":
        specs = {tensor: partition(tensor.split) for tensor in inventory(self.setup.config)}
        return assemble(specs, self.setup, dict(self.kv_scales))


def assemble(values: Mapping[Tensor, Any], setup: Setup, kv_scales: Mapping[str, float]) -> Weights:
    outer: dict[str, Any] = {}
    layers: list[dict[str, Any]] = [{} for _ in range(setup.config.layers)]
    for tensor, value in values.items():
        (outer if tensor.layer is None else layers[tensor.layer])[tensor.name] = value
    return Weights(Layer(outer), tuple(map(Layer, layers)), setup, tuple(sorted(kv_scales.items())))
