"""The feed-forward half of a layer: a dense MLP, or dropless top-k experts. Results are per device."""

import jax
import jax.numpy as jnp
from jax import Array

from mkd.backends import matmul
from mkd.base import naming
from mkd.config import Experts
from mkd.model.context import Context
from mkd.model.layer import Layer
from mkd.model.operations import Projections, experts, route
from mkd.phase.sharding import device_index


def mlp(x: Array, layer: Layer, context: Context, prefix: str = "") -> Array:
    projected = Projections(x, layer, context.setup)
    hidden = jax.nn.silu(projected[f"{prefix}gate"]) * projected[f"{prefix}up"]
    with naming.operation(f"matmul_{prefix}down"):
        return matmul(hidden, layer[f"{prefix}down"])


def mixture(x: Array, layer: Layer, context: Context, shape: Experts) -> Array:
    @naming.operation("router")
    def routed_to(first: Array | int, count: int) -> tuple[Array, Array]:
        """Among so many experts. Any other is -1, as are all of those of padding."""
        return route(
            x, layer, shape, jnp.where(context.table.is_live, first, shape.count), count, context.setup
        )

    if context.notes is not None:  # numbered over all devices
        chosen, gate_weights = routed_to(0, shape.count)
        context.note(experts=chosen, shares=gate_weights)
    held = layer["expert_down"].shape[0]  # a part of every expert, or a run of whole ones
    first = device_index(context.setup.mesh) * held if held < shape.count else 0
    chosen, gate_weights = routed_to(first, held)
    with naming.operation("experts"):
        routed = experts(x, layer, shape, chosen, gate_weights)
    return routed + mlp(x, layer, context, "shared_") if shape.shared_width else routed
