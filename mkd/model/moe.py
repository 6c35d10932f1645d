"""The feed-forward half of a layer: a dense MLP, or dropless top-k experts. Results are per device."""

import jax.numpy as jnp
from jax import Array

from mkd.backends import matmul
from mkd.base import naming
from mkd.config import Experts
from mkd.model.context import Context
from mkd.model.layer import Layer
from mkd.model.operations import Projections, experts, project, route
from mkd.phase.sharding import device_index


def mlp(x: Array, layer: Layer, context: Context, prefix: str = "") -> Array:
    projected = Projections(x, layer, context.setup)
    activation = context.layer_config.feed_forward.activation
    hidden = activation(projected[f"{prefix}gate"], projected[f"{prefix}up"])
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
    inputs = x
    if shape.latent_width:
        inputs = project(x, layer, "routed_in")
        context.note(expert_input=inputs)
    with naming.operation("experts"):
        routed = experts(inputs, layer, shape, chosen, gate_weights)
    if shape.latent_width:
        routed = _from_latent_space(routed, layer, context)
    return routed + _shared(x, layer, context, shape) if shape.shared_width else routed


def _from_latent_space(routed: Array, layer: Layer, context: Context) -> Array:
    """The norm needs the sum over all devices. Each then gives its own columns, and zeros elsewhere."""
    normed = context.rms_norm(context.total(routed, layer["expert_down"]), layer["routed_norm"])
    mesh = context.setup.mesh
    is_own = jnp.arange(mesh.size)[:, None] == device_index(mesh)
    return jnp.where(is_own, project(normed, layer, "routed_out")[:, None], 0).reshape(len(normed), -1)


def _shared(x: Array, layer: Layer, context: Context, shape: Experts) -> Array:
    output = mlp(x, layer, context, "shared_")
    if shape.gates_shared:
        output *= context.sigmoid(context.row_sum(x * layer["shared_output_gate"]))
    return output
