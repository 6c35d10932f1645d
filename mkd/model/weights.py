"""One phase's weights on its devices."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import struct

from mkd.base import jax_settings, validate
from mkd.cache.scales import KvScales
from mkd.errors import OptionError
from mkd.formats import Matrix
from mkd.model.edits import check_runnable, checked, has_data, on_host, tensor_of
from mkd.model.inventory import Tensor, inventory
from mkd.model.kv_ranges import Range, decides_ranges, fitted, layer_ranges
from mkd.model.layer import Joined, Layer, in_words
from mkd.phase.phase_setup import Setup


class Weights(struct.PyTreeNode):
    """A pytree of every tensor, with the setup that says how they run."""

    outer: Layer  # the embedding, the last norm and the head
    layers: tuple[Layer, ...]
    setup: Setup = struct.field(pytree_node=False)
    kv_scales: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())  # see KvScales

    def __repr__(self) -> str:
        """A line for each kind of tensor, with the layers that hold it so."""
        kinds = defaultdict(list)
        for index, layer in enumerate(self.layers):
            for key, held in layer.held.items():
                kinds[key, in_words(held)].append(index)
        rows = [(key, in_words(held), "") for key, held in self.outer.held.items()]
        rows += [(*kind, _in_runs(indices)) for kind, indices in kinds.items()]
        setup, (name_width, width) = self.setup, (max(len(row[at]) for row in rows) for at in (0, 1))
        lines = [f"{key:{name_width}}  {held:{width}}  {layers}".rstrip() for key, held, layers in rows]
        title = f"Weights of {setup.config.family} for {setup.phase}, with {setup.precision.kv} KV"
        return "\n  ".join([title, *lines])

    def tensors(self) -> dict[Tensor, Any]:
        return {tensor: self.layer(tensor.layer)[tensor.name] for tensor in inventory(self.setup.config)}

    def matrices(self) -> Iterator[tuple[Tensor, Matrix]]:
        """Each tensor that is multiplied, with the matrix that holds it, and perhaps others joined to it."""
        for tensor in inventory(self.setup.config):
            if tensor.is_multiplied:
                yield tensor, self.layer(tensor.layer).matrix_holding(tensor.name)

    @jax_settings.traceable
    def with_tensors(self, changes: Mapping[str, Any]) -> "Weights":
        """A copy with some tensors replaced, by path: "head", or "layers.3.expert_up".

        Each is checked, and an FP8 cache is fitted again to the layers whose keys or values change.
        """
        if not isinstance(changes, Mapping):
            raise OptionError(f"with_tensors takes a dictionary by path, not {type(changes).__name__}")
        by_path = {tensor.path: tensor for tensor in inventory(self.setup.config)}
        validate.known_names("tensor", changes, by_path)
        layers = {index: self.layer(index) for index in (None, *range(len(self.layers)))}
        for path, value in changes.items():
            tensor = by_path[path]
            layers[tensor.layer] = layers[tensor.layer] | {tensor.name: checked(tensor, value, self.setup)}
        edited = assemble(layers, self.setup, dict(self.kv_scales))
        return _refitted(edited, _layers_decided_by(by_path[path] for path in changes))

    def partition_specs(self) -> "Weights":
        tensors = {(tensor.layer, tensor.name): tensor for tensor in inventory(self.setup.config)}
        specs = {
            index: {
                name: held.spec
                if isinstance(held, Joined)
                else tensors[index, name].partition(*self.setup.placement)
                for name, held in self.layer(index).held.items()
            }
            for index in (None, *range(len(self.layers)))
        }
        return assemble(specs, self.setup, dict(self.kv_scales))

    def layer(self, index: int | None) -> Layer:
        """By `Tensor.layer`."""
        return self.outer if index is None else self.layers[index]


def _in_runs(layers: Sequence[int]) -> str:
    """Such as "layers 0-3, 7"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(layers), lambda at: at[1] - at[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layers {spans}" if len(layers) > 1 else f"layer {spans}"


@jax_settings.standalone
def replacing(old: Sequence[Weights], new: Sequence[Weights]) -> tuple[Weights, Weights]:
    """Prefill's and decode's `new` weights, ready to run in place of the `old`, however they were made.

    Decode's cache holds the keys of prompts too, so it is fitted to both.
    """
    stale: set[int] = set()
    for before, after in zip(old, new, strict=True):
        stale |= _layers_decided_by(checked_changes(before, after))
        stale |= {int(key.partition(".")[0]) for key, _ in set(after.kv_scales) ^ set(before.kv_scales)}
    prefill, decode = new
    return _refitted(prefill, stale), _refitted(decode, stale, also_holding=prefill)


def checked_changes(before: Weights, after: Weights) -> list[Tensor]:
    """The tensors that were replaced. It raises if one could not run."""
    if len(after.layers) != len(before.layers):
        raise OptionError(f"the model has {len(before.layers)} layers, not {len(after.layers)}")
    changed = [t for t in inventory(after.setup.config) if _ids(after, t) != _ids(before, t)]
    for tensor in changed:
        check_runnable(tensor, after.layer(tensor.layer), after.setup)
    return changed


def _arrays(weights: Weights, tensor: Tensor) -> list[Any]:
    """Of the tensor, or of what it is joined in. None is a copy."""
    layer = weights.layer(tensor.layer)
    return jax.tree.leaves(layer.holder(tensor.name)) if tensor.name in layer else []


def _ids(weights: Weights, tensor: Tensor) -> list[int]:
    return list(map(id, _arrays(weights, tensor)))


def _refitted(weights: Weights, layers: Iterable[int], also_holding: Weights | None = None) -> Weights:
    scales: KvScales = dict(weights.kv_scales)
    for layer in layers:
        ranges = _ranges(weights, layer)
        if ranges and also_holding and (others := _ranges(also_holding, layer)):
            ranges = {name: range.covering(others[name]) for name, range in ranges.items()}
        scales = fitted(weights.setup.config, scales, layer, ranges)
    return weights.replace(kv_scales=tuple(sorted(scales.items())))


def _ranges(weights: Weights, layer: int) -> dict[str, Range]:
    """Empty if the weights are being traced, or are another process's."""
    config, mesh = weights.setup.config, weights.setup.mesh
    tensors = [tensor for tensor in inventory(config) if _layers_decided_by([tensor]) == {layer}]
    if not all(has_data(_arrays(weights, tensor)) for tensor in tensors):
        return {}
    with jax.core.eval_context():  # an edit that has data may be made inside a user's `jit`
        values = {t.name: on_host(tensor_of(weights.layer(t.layer), t.name), mesh) for t in tensors}
    return layer_ranges(config, layer, values)


def _layers_decided_by(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.layer or 0 for tensor in tensors if decides_ranges(tensor)}


def assemble(layers: Mapping[int | None, Mapping[str, Any]], setup: Setup, kv_scales: KvScales) -> Weights:
    """`layers` is by `Tensor.layer`."""
    inner = tuple(Layer(layers[index]) for index in range(setup.config.layers))
    return Weights(Layer(layers[None]), inner, setup, tuple(sorted(kv_scales.items())))
