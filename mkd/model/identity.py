"""A model's identity: all that decides its output, in parts that can be named when they differ.

Whatever asks whether two models are the same asks this. It describes what was loaded, wherever that came
from and however it is spread over devices, so it does not change when the files do.
"""

import itertools
import operator
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from mkd import backends
from mkd.base.hashing import content_hash
from mkd.cache.kv_cache import policy_of
from mkd.formats import KvFormat, Matrix, Simulated, WeightFormat
from mkd.formats.interface import Format
from mkd.model.inventory import inventory
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.text.tokenizer import Tokenizer

_NONE = "none"


class Identity(NamedTuple):
    """Two models with equal identities give the same output, but for rounding that depends on the machine."""

    checkpoint: str  # config.json, and every weight as it was read
    prefill_recipe: str
    decode_recipe: str
    prefill_formats: str  # of the weights, by what they do and not by their names
    decode_formats: str
    prefill_edits: str  # the tensors that `with_weights` has replaced
    decode_edits: str
    kv_formats: str
    kv_scales: str
    backend: str  # its name
    tokenizer: str  # with the end tokens
    chat_template: str


class Origin:
    """What a model was when it was loaded. It keeps no array alive."""

    def __init__(self, checkpoint: str, prefill: Weights, decode: Weights) -> None:
        self._checkpoint = checkpoint
        # Now, since a user's format may read a variable that changes later.
        self._formats = {one.setup.phase: _weight_formats(one.setup) for one in (prefill, decode)}
        self._loaded = {
            (weights.setup.phase, path): _Loaded.of(held)
            for weights in (prefill, decode)
            if not _differs_by_place(weights.setup)  # its results are hashed instead, as edits are
            for path, held in _by_path(weights)
        }

    def identity(
        self, prefill: Weights, decode: Weights, tokenizer: Tokenizer | None, end_tokens: frozenset[int]
    ) -> Identity:
        """Of the model that now has these parts."""
        return Identity(
            checkpoint=self._checkpoint,
            prefill_recipe=prefill.setup.precision.as_text(),
            decode_recipe=decode.setup.precision.as_text(),
            prefill_formats=self._formats["prefill"],
            decode_formats=self._formats["decode"],
            prefill_edits=self._edits(prefill),
            decode_edits=self._edits(decode),
            kv_formats=content_hash([kv_formats_hash(prefill.setup), kv_formats_hash(decode.setup)]),
            kv_scales=content_hash([prefill.kv_scales, decode.kv_scales]),
            backend=decode.setup.backend.name,
            tokenizer=content_hash([tokenizer and tokenizer.fingerprint, sorted(end_tokens)]),
            chat_template=content_hash(tokenizer.template_inputs) if tokenizer else _NONE,
        )

    def _edits(self, weights: Weights) -> str:
        edited = {}
        for path, held in _by_path(weights):
            loaded = self._loaded.get((weights.setup.phase, path))
            if not (loaded and loaded.is_still(held)):
                edited[path] = _held_hash(held)
        return content_hash(edited) if edited else _NONE


class _Loaded(NamedTuple):
    """A tensor as it was loaded, by which to tell whether it has been replaced."""

    structure: Any
    leaves: list[Any]  # a weak reference to each array, or the shape of one that lies in another process

    @classmethod
    def of(cls, held: Any) -> "_Loaded":
        leaves, structure = jax.tree.flatten(held)
        return cls(structure, [weakref.ref(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves])

    def is_still(self, held: Any) -> bool:
        leaves, structure = jax.tree.flatten(held)
        if structure != self.structure:
            return False
        loaded = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in self.leaves]
        return all(map(operator.is_, leaves, loaded))


def matrix_hash(matrix: Matrix) -> str:
    """Of its arrays, and of all that says what they mean."""
    arrays = (array for _, array in sorted(matrix.arrays.items()))
    return content_hash(matrix_facts(matrix), _on_the_host(arrays))


def matrix_facts(matrix: Matrix) -> list[Any]:
    """All that says what its arrays mean."""
    meaning = [_format_facts(matrix.weight_format, {matrix.shape}), matrix.layout, str(matrix.backend)]
    meaning.append(_activations_facts(matrix.activations, matrix.shape[-1]))
    return [meaning, sorted(matrix.arrays)]


def is_built_in(format: Format) -> bool:
    """Whether all of its code is mkd's own."""
    return type(format).__module__.startswith("mkd.") and not format.is_nominal


def has_built_in_backends(weights: Weights) -> bool:
    """A user's own is known only by its name."""
    used = [weights.setup.backend, *(matrix.backend for _, matrix in weights.matrices())]
    return all(map(backends.is_built_in, used))


def _by_path(weights: Weights) -> Iterator[tuple[str, Any]]:
    """As they are held, so matrices that were joined come as one."""
    yield from weights.outer.held.items()
    for index, layer in enumerate(weights.layers):
        yield from ((f"layers.{index}.{name}", held) for name, held in layer.held.items())


def _held_hash(held: Any) -> str:
    parts = jax.tree.leaves(held, is_leaf=lambda part: isinstance(part, Matrix))
    return content_hash(
        [
            matrix_hash(part) if isinstance(part, Matrix) else content_hash(None, _on_the_host([part]))
            for part in parts
        ]
    )


def _on_the_host(arrays: Iterable[Any]) -> Iterator[np.ndarray]:
    for array in arrays:
        if isinstance(array, jax.ShapeDtypeStruct):  # it lies in another process, and could hold anything
            yield np.array(secrets.randbits(63))
        elif isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            yield np.asarray(jax.random.key_data(array))
        elif isinstance(array, jax.Array) and not array.is_fully_addressable:
            yield from (np.asarray(shard.data) for shard in array.addressable_shards)
        else:
            yield np.asarray(array)


def _differs_by_place(setup: Setup) -> bool:
    return any(one.format(setup.config, setup.precision).differs_by_place for one in inventory(setup.config))


def _weight_formats(setup: Setup) -> str:
    """With those of the activations that they multiply."""
    config, precision, tensors = setup.config, setup.precision, inventory(setup.config)
    of_weights = _formats_hash({t.path: (t.format(config, precision), t.held_shape(1)) for t in tensors})
    if not isinstance(simulated := precision.activations, Simulated):
        return of_weights
    uses = dict.fromkeys((simulated.at(t.path), t.shape[-1]) for t in tensors if t.is_multiplied)
    return content_hash([of_weights, list(itertools.starmap(_activations_facts, uses))])


def _activations_facts(format: str | Simulated, width: int) -> str:
    if isinstance(format, str):
        return format
    return _program(format.rounded, jax.ShapeDtypeStruct((4, width), jnp.float32))


def kv_formats_hash(setup: Setup) -> str:
    policies = filter(None, (policy_of(setup, layer) for layer in range(setup.config.layers)))
    programs = [[policy.before_rope, _program(policy.read, example)] for policy, example in policies]
    of_formats = _formats_hash(
        {
            f"{layer}.{name}": (setup.precision.cached_format(layer, name), (1, *shape))
            for layer in range(setup.config.layers)
            for name, shape in setup.config.cached(layer).items()
        }
        | {
            f"{layer}.{name}": (setup.precision.state_format(layer, name), shape)
            for layer in setup.config.recurrent_layers
            for name, shape in setup.config.layer_configs[layer].state.items()
        }
    )
    return content_hash([of_formats, programs]) if programs else of_formats


def _formats_hash(uses: Mapping[str, tuple[Format, tuple[int, ...]]]) -> str:
    """From each path's format and shape."""
    shapes: dict[Format, set[tuple[int, ...]]] = {}
    for format, shape in uses.values():
        shapes.setdefault(format, set()).add(shape)
    hashes = {format: content_hash(_format_facts(format, shapes[format])) for format in shapes}
    return content_hash({path: hashes[format] for path, (format, _) in uses.items()})


def _format_facts(format: Format, shapes: set[tuple[int, ...]]) -> list[Any]:
    arrays = {name: [jnp.dtype(one.dtype).name, *one[1:]] for name, one in format.arrays.items()}
    if is_built_in(format) or (isinstance(format, WeightFormat) and format.differs_by_place):
        return [format.name, arrays]
    # A user's format is given one matrix at a time, and each vector of KV.
    taken = shapes if isinstance(format, KvFormat) else {shape[-2:] for shape in shapes}

    def round_trips(inputs: list[jax.Array]) -> list[Any]:
        encoded = [format.encode(values) for values in inputs]
        return [encoded, [format.decode(arrays) for arrays in encoded]]

    inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in sorted(taken)]
    return [format.name, arrays, _program(round_trips, inputs)]


def _program(function: Callable[[Any], Any], argument: Any) -> str:
    """A name says nothing of what a user's format does. Its program says all, with its constants."""
    traced = jax.jit(lambda argument: function(argument)).trace(argument)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    if "callback" in text:  # what that does cannot be seen, so it is taken to differ from every other
        return secrets.token_hex()
    return content_hash(text, _on_the_host(_constants(traced.jaxpr)))


def _constants(jaxpr: Any) -> Iterator[Any]:
    """At any depth. A program's text leaves out the large ones, such as a codebook."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (value.val for value in equation.invars if isinstance(value, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from _constants(parameter)
