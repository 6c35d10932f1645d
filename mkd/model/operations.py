"""The model's operations on weights as a backend has prepared them.

For the sake of launches, a backend may join matrices, stack vectors, and leave a product's parts for the next
kernel to add up. That is dealt with here, so the rest of the model sees only names and arrays.
"""

from jax import Array

from mkd import backends
from mkd.backends.backend import with_activation
from mkd.backends.composed import experts_by_tiles
from mkd.backends.deferred import StackedVector, Sum
from mkd.base import naming
from mkd.config import Experts
from mkd.errors import OptionError
from mkd.formats import Matrix
from mkd.model.layer import Joined, Layer
from mkd.phase.phase_setup import Setup


class Projections:
    """`x` times any of a layer's matrices, by name. Those that are joined are multiplied once."""

    def __init__(self, x: Array, layer: Layer, setup: Setup) -> None:
        self._x = x
        self._layer = layer
        self._setup = setup
        self._products: dict[str, Sum] = {}

    def __getitem__(self, name: str) -> Array:
        return self._product(name).value()

    def normed(self, name: str) -> Array:
        """The RMS norm of as many leading columns as the gain "<name>_norm" has."""
        gain = StackedVector.of(self._layer[f"{name}_norm"])
        product = self._product(name).cut(0, gain.stack.shape[1])
        eps = self._setup.config.norm_eps  # as vLLM and SGLang have; transformers fixes it at 1e-6
        with naming.operation("norm"):
            return self._setup.norm_backend().add_norm(None, product, 1.0, gain, eps)[1]

    def _product(self, name: str) -> Sum:
        if name not in self._products:
            joined = self._layer.holder(name)
            with naming.operation(f"matmul_{joined.key if isinstance(joined, Joined) else name}"):
                whole = Sum.of(_matmul_in_parts(self._x, self._layer.matrix_holding(name)))
            if isinstance(joined, Joined):
                for part in joined.names:
                    rows = joined.rows_of(part)
                    self._products[part] = whole.cut(rows.start, rows.stop)
            else:
                self._products[name] = whole
        return self._products[name]


def project(x: Array, layer: Layer, name: str) -> Array:
    """`x` times a matrix that is joined to no other."""
    with naming.operation(f"matmul_{name}"):
        return backends.matmul(x, layer[name])


@naming.operation("norm")
def add_and_norm(x: Array, update: Array, gain: Array | StackedVector, setup: Setup) -> tuple[Array, Array]:
    """The residual stream with the update added, and its norm."""
    scale, eps = setup.config.residual_scale, setup.config.norm_eps
    return setup.norm_backend().add_norm(x, Sum.of(update[None]), scale, StackedVector.of(gain), eps)


def route(
    x: Array, layer: Layer, shape: Experts, first: Array, count: int, setup: Setup
) -> tuple[Array, Array]:
    """As `mkd.backends.xla.route`, from the router's input."""
    logits = _matmul_in_parts(x, layer["router"])
    bias = StackedVector.of(layer["router_bias"]) if "router_bias" in layer else None
    return setup.routing_backend(shape).route(logits, bias, shape, first, count)


def experts(x: Array, layer: Layer, shape: Experts, chosen: Array, gate_weights: Array) -> Array:
    """As `mkd.backends.xla.experts`, with the layer's."""
    gate, up, down = (layer.matrix_holding(f"expert_{name}") for name in ("gate", "up", "down"))
    backend = down.backend
    if not gate.backend == up.backend == backend:
        raise OptionError("a layer's expert_gate, expert_up and expert_down must have one backend")
    if backend.fused and isinstance(layer.holder("expert_gate"), Joined):
        joined_experts = with_activation(backend.fused.experts, shape.activation)
        return joined_experts(x, gate, down, chosen, gate_weights, shape.count)
    stacks = layer["expert_gate"], layer["expert_up"], down
    if any(map(backends.needs_prepared_input, stacks)):
        return experts_by_tiles(backends.matmul, x, *stacks, chosen, gate_weights, shape.activation)
    return with_activation(backend.experts, shape.activation)(x, *stacks, chosen, gate_weights)


def _matmul_in_parts(x: Array, matrix: Matrix) -> Array:
    """[parts, M, N], which add up to the product."""
    if matrix.backend.fused and not backends.needs_prepared_input(matrix):
        return matrix.backend.fused.matmul_in_parts(x, matrix)
    return backends.matmul(x, matrix)[None]
