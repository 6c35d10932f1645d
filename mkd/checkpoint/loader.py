"""One phase's weights on its devices, built a tensor at a time so that no wide copy is ever kept."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd import backends
from mkd.backends.native.arena import Arena
from mkd.config import ModelConfig
from mkd.formats.weights import Encoding, Matrix, blank_matrix, block_of, dequantize, quantize
from mkd.model.inventory import Tensor, check_divisible, inventory
from mkd.model.weights import Weights, assemble
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import partition, per_device, place

# Of a stack of experts at a time. Temporaries this small are recycled by malloc, and larger ones are
# mapped afresh, which costs more than the arithmetic.
_CONVERSION_ELEMENTS = 1 << 21


class Source(Protocol):
    """Where tensors come from: a checkpoint, or a random number generator."""

    config: ModelConfig
    kv_scales: dict[str, float]

    def read(self, tensor: Tensor, formats: Sequence[Encoding]) -> Sequence[Matrix]:
        """For each format, the stored matrix from which to make it, in the plain layout."""
        ...


def convert(tensor: Tensor, stored: Matrix, format: str, group: int) -> Matrix:
    """`stored` in `format`. Codes that are already in it are kept as they are."""
    if tensor.role in ("router", "embedding") and stored.format == "f32":
        return stored  # a tensor that is stored wider than its config says is not rounded
    if stored.format == format and stored.block[1] % block_of(format, group)[1] == 0:
        return stored
    step = max(_CONVERSION_ELEMENTS // (stored.shape[-2] * stored.shape[-1]), 1)
    if len(stored.shape) < 3 or stored.shape[0] <= step:
        return _requantize(stored, format, group)
    parts = [
        _requantize(jax.tree.map(lambda a, at=at: a[at : at + step], stored), format, group)
        for at in range(0, stored.shape[0], step)
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _requantize(stored: Matrix, format: str, group: int) -> Matrix:
    return quantize(stored.codes if stored.scales is None else dequantize(stored), format, group)


def load_weights(
    source: Source,
    setups: Sequence[Setup],
    arena: Arena,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]],
) -> list[Weights]:
    """Weights for each setup, the first's in `arena`. A tensor that two of them hold alike is one buffer."""
    values = {t: load_tensor(source, t, setups, arena) for t in track(inventory(source.config))}
    return [
        assemble({tensor: held[index] for tensor, held in values.items()}, setup, source.kv_scales)
        for index, setup in enumerate(setups)
    ]


def load_tensor(
    source: Source, tensor: Tensor, setups: Sequence[Setup], arena: Arena | None = None
) -> list[Any]:
    """The tensor as each setup holds it."""
    placed: dict[Any, Matrix] = {}
    held = []
    formats = [(tensor.format(s.config, s.precision), tensor.block(s.config, s.precision, 1)) for s in setups]
    for setup, (format, _), stored in zip(setups, formats, source.read(tensor, formats), strict=True):
        block = tensor.block(setup.config, setup.precision, setup.mesh.size)
        backend = _backend_of(tensor, setup, format, block)
        key = (format, block, setup.mesh, backend)
        if key not in placed:
            matrix = _fit(tensor, convert(tensor, stored, format, setup.precision.group), setup, block)
            put = functools.partial(place, mesh=setup.mesh, spec=partition(tensor.split))
            matrix = jax.tree.map(put, _with_gain_for_each_share(tensor, matrix, setup))
            # Waiting keeps the reader from running ahead and filling memory with its input.
            placed[key] = jax.block_until_ready(_arranged(tensor, matrix, setup, backend))
            if arena and setup is setups[0] and _suits_an_arena(placed[key], setup):
                placed[key] = jax.tree.map(arena.keep, placed[key])
        held.append(_labelled(tensor, placed[key], setup, backend))
    return held


def arena_for(abstract: Weights) -> Arena:
    """Room for the matrices that kernels can read from an arena. Most backends have none."""
    matrices = [matrix for _, matrix in abstract.matrices() if _suits_an_arena(matrix, abstract.setup)]
    return Arena([leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(matrices)])


def _suits_an_arena(matrix: Matrix, setup: Setup) -> bool:
    return setup.backend == "native" and setup.mesh.size == 1 and matrix.layout != "plain"


def abstract_weights(setup: Setup) -> Weights:
    """The weights with a sharded `jax.ShapeDtypeStruct` for each array, for compiling without data."""
    check_divisible(setup.config, setup.mesh.size)
    values, known = {}, {}
    for tensor in inventory(setup.config):
        kind = (tensor.name, tensor.shape)
        if kind not in known:
            known[kind] = _abstract(tensor, setup)
        values[tensor] = known[kind]
    return assemble(values, setup, {})


def _abstract(tensor: Tensor, setup: Setup) -> Any:
    format = tensor.format(setup.config, setup.precision)
    block = tensor.block(setup.config, setup.precision, setup.mesh.size)
    backend = _backend_of(tensor, setup, format, block)

    def build() -> Matrix:
        blank = blank_matrix(tensor.held_shape(setup.mesh.size), format, block)
        return _arranged(tensor, _with_gain_for_each_share(tensor, blank, setup), setup, backend)

    sharding = NamedSharding(setup.mesh, partition(tensor.split))
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), jax.eval_shape(build)
    )
    return _labelled(tensor, shapes, setup, backend)


def _is_multiplied(tensor: Tensor) -> bool:
    return tensor.role not in ("vector", "embedding")


def _backend_of(tensor: Tensor, setup: Setup, format: str, block: tuple[int, int]) -> str:
    if not _is_multiplied(tensor):
        return "xla"
    share = tensor.share(setup.config, setup.mesh.size)
    if tensor.name == "expert_down":  # the three stacks are one operation, so all go by the gate's shape
        share = share[0], share[2], share[1]
    return setup.matrix_backend(tensor.name, format, share, block, tensor.role == "router")


def _fit(tensor: Tensor, matrix: Matrix, setup: Setup, block: tuple[int, int]) -> Matrix:
    """Pad the vocabulary and cut scale blocks finer, so that each device's share stands alone."""
    shape = tensor.held_shape(setup.mesh.size)
    if shape == tensor.shape and block == matrix.block:
        return matrix
    codes: Any = matrix.codes
    scales: Any = matrix.scales
    if shape != tensor.shape:
        codes = np.pad(codes, [(0, shape[0] - len(codes)), (0, 0)])
        if scales is not None:
            scales = np.pad(scales, [(0, shape[0] // matrix.block[0] - len(scales)), (0, 0)])
    if scales is not None:
        for axis in (-2, -1):
            owners = np.arange(0, shape[axis], block[axis]) // matrix.block[axis]
            scales = np.take(np.asarray(scales), owners, axis=axis)
    return matrix.replace(codes=codes, scales=scales, block=block)


def _with_gain_for_each_share(tensor: Tensor, matrix: Matrix, setup: Setup) -> Matrix:
    if matrix.gain is None or not tensor.split or len(tensor.shape) > 2:
        return matrix
    ways = tensor.split.ways(setup.config, setup.mesh.size)
    return matrix.replace(gain=matrix.gain.repeat(ways, tensor.split.axis))


def _arranged(tensor: Tensor, matrix: Matrix, setup: Setup, backend: str) -> Matrix:
    return matrix if backend == "xla" else _arranger(backend, setup.mesh, partition(tensor.split))(matrix)


@functools.cache
def _arranger(backend: str, mesh: Mesh, spec: PartitionSpec) -> Callable[[Matrix], Matrix]:
    arrange = per_device(backends.backend(backend).arrange, mesh, (spec,), spec)
    return jax.jit(arrange, out_shardings=NamedSharding(mesh, spec))


def _labelled(tensor: Tensor, matrix: Matrix, setup: Setup, backend: str) -> Any:
    if not _is_multiplied(tensor):
        return matrix.codes
    activations = setup.activations(matrix.format, backend, tensor.role == "router")
    return matrix.replace(backend=backend, activations=activations)
