"""One phase's weights made from another's. What they can share stays one buffer, and the rest is loaded."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax

from mkd.cache.scales import KvScales
from mkd.checkpoint.held import HeldSource
from mkd.checkpoint.loader import abstract_weights, load_tensor
from mkd.checkpoint.preparing import joined_layer
from mkd.checkpoint.source import Source
from mkd.formats import Matrix
from mkd.model.inventory import Tensor, inventory
from mkd.model.layer import Joined, Layer
from mkd.model.weights import Weights, assemble
from mkd.phase.phase_setup import Setup

Kept = Mapping[int | None, Mapping[str, Any]]  # by `Tensor.layer`, and then as `Layer.held` is


def for_setup(source: HeldSource, setup: Setup) -> Weights:
    """The source's codes, with the devices, layouts and activations that `setup` gives them."""
    source.require_kept_by(setup.config, setup.precision)
    weights, wanted = source.weights, abstract_weights(setup)
    kept: dict[int | None, dict[str, Any]] = {}
    for index in _indices(setup):
        held, shapes = weights.layer(index).held, wanted.layer(index).held
        candidates = {key: _with_activations_of(held[key], shapes[key]) for key in shapes if key in held}
        kept[index] = {key: value for key, value in candidates.items() if _lies_as(value, shapes[key])}
    return _completed(kept, source, setup, dict(weights.kv_scales))


def with_reloaded(weights: Weights, tensors: Collection[Tensor], source: Source) -> Weights:
    """With these tensors, and whatever is joined to them, read from `source`."""
    stale = {(tensor.layer, tensor.name) for tensor in tensors}
    kept = {
        index: {
            key: value
            for key, value in weights.layer(index).held.items()
            if stale.isdisjoint((index, name) for name in Layer({key: value}))
        }
        for index in _indices(weights.setup)
    }
    return _completed(kept, source, weights.setup, dict(weights.kv_scales))


def _indices(setup: Setup) -> list[int | None]:
    return [None, *range(setup.config.layers)]


def _with_activations_of(held: Any, wanted: Any) -> Any:
    if isinstance(held, Joined):
        return held.replace(matrix=_with_activations_of(held.matrix, wanted.matrix))
    return held.replace(activations=wanted.activations) if isinstance(held, Matrix) else held


def _lies_as(held: Any, wanted: Any) -> bool:
    """A tree's structure has a matrix's format, layout and backend."""
    structures = {jax.tree.structure(held), jax.tree.structure(wanted)}
    return len(structures) == 1 and all(
        isinstance(array, jax.Array)
        and array.shape == shape.shape
        and array.sharding.is_equivalent_to(shape.sharding, array.ndim)
        for array, shape in zip(jax.tree.leaves(held), jax.tree.leaves(wanted), strict=True)
    )


def _completed(kept: Kept, source: Source, setup: Setup, kv_scales: KvScales) -> Weights:
    layers = {}
    for index, tensors in itertools.groupby(inventory(setup.config), lambda tensor: tensor.layer):
        own = kept[index]
        joined = Layer({key: value for key, value in own.items() if isinstance(value, Joined)})
        apart = {
            tensor: own[tensor.name] if tensor.name in own else load_tensor(source, tensor, [setup])[0]
            for tensor in tensors
            if tensor.name not in joined
        }
        layers[index] = {**joined.held, **joined_layer(apart, setup, {})}
    return assemble(layers, setup, kv_scales)
