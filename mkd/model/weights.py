"""One phase's weights on its devices."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
from flax import struct

from mkd.base import validate
from mkd.formats import Matrix
from mkd.model.inventory import Tensor, inventory
from mkd.model.joined import Joined, holder
from mkd.phase.phase_setup import Setup


@jax.tree_util.register_pytree_with_keys_class
class Layer(dict[str, Any]):
    """A `Matrix`, or an array for a vector or the embedding, by `Tensor.name`. It cannot be edited.

    Matrices that were joined at load are held under one key, such as "q+k+v". Asking for one gives a copy.
    """

    def __missing__(self, name: str) -> Matrix:
        if joined := holder(self, name):
            return joined.part(name)
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or holder(self, name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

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
        return {tensor: self._layer(tensor.layer)[tensor.name] for tensor in inventory(self.setup.config)}

    def matrices(self) -> Iterator[tuple[Tensor, Matrix]]:
        """Each tensor that is multiplied, with the matrix that holds it, and perhaps others joined to it."""
        for tensor in inventory(self.setup.config):
            if tensor.is_multiplied:
                layer = self._layer(tensor.layer)
                joined = holder(layer, tensor.name)
                yield tensor, joined.matrix if joined else layer[tensor.name]

    def with_tensors(self, changes: Mapping[str, Any]) -> "Weights":
        """A copy with some tensors replaced, by path: "head", or "layers.3.expert_up"."""
        by_path = {tensor.path: tensor for tensor in inventory(self.setup.config)}
        validate.known_names("tensor", changes, by_path)
        layers = {index: dict(self._layer(index)) for index in (None, *range(len(self.layers)))}
        for path, value in changes.items():
            name, layer = by_path[path].name, layers[by_path[path].layer]
            if joined := holder(layer, name):
                del layer[joined.key]
                layer |= {other: joined.part(other) for other in joined.names if other != name}
            layer[name] = value
        return assemble(layers, self.setup, dict(self.kv_scales))

    def partition_specs(self) -> "Weights":
        tensors = {(tensor.layer, tensor.name): tensor for tensor in inventory(self.setup.config)}
        specs = {
            index: {
                name: held.spec
                if isinstance(held, Joined)
                else tensors[index, name].partition(*self.setup.placement)
                for name, held in self._layer(index).items()
            }
            for index in (None, *range(len(self.layers)))
        }
        return assemble(specs, self.setup, dict(self.kv_scales))

    def _layer(self, index: int | None) -> Layer:
        return self.outer if index is None else self.layers[index]


def assemble(
    layers: Mapping[int | None, Mapping[str, Any]], setup: Setup, kv_scales: Mapping[str, float]
) -> Weights:
    """`layers` is by `Tensor.layer`."""
    inner = tuple(Layer(layers[index]) for index in range(setup.config.layers))
    return Weights(Layer(layers[None]), inner, setup, tuple(sorted(kv_scales.items())))
