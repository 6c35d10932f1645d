"""The feed-forward half of a layer: a dense MLP, or dropless top-k experts. Results are per device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mkd import backends
from mkd.backends.deferred import StackedVector
from mkd.config import Experts
from mkd.model.context import Context
from mkd.model.joined import holder, project
from mkd.model.weights import Layer
from mkd.phase.sharding import device_index


def mlp(x: Array, layer: Layer, prefix: str = "") -> Array:
    projected = project(x, layer, f"{prefix}gate", f"{prefix}up")
    hidden = jax.nn.silu(projected[f"{prefix}gate"].value()) * projected[f"{prefix}up"].value()
    return backends.matmul(hidden, layer[f"{prefix}down"])


def mixture(x: Array, layer: Layer, context: Context, shape: Experts) -> Array:
    chosen, gate_weights = route(x, layer, context, shape)
    down, gate_up = layer["expert_down"], holder(layer, "expert_gate")
    if gate_up and layer.keys().isdisjoint(gate_up.names):
        routed = backends.joined_experts(x, gate_up.matrix, down, chosen, gate_weights, shape.count)
    else:
        layer = Layer(layer)
        routed = backends.experts(x, layer["expert_gate"], layer["expert_up"], down, chosen, gate_weights)
    return routed + mlp(x, layer, "shared_") if shape.shared_width else routed


def route(x: Array, layer: Layer, context: Context, shape: Experts) -> tuple[Array, Array]:
    """Each token's experts and their gate weights, both [tokens, top_k]. Those of other devices are -1."""
    held = layer["expert_down"].shape[0]  # a part of every expert, or a run of whole ones
    first = device_index(context.setup.mesh) * held if held < shape.count else 0
    first = jnp.where(context.table.is_live, first, shape.count)
    logits = backends.matmul_in_parts(x, layer["router"])
    bias = StackedVector.of(layer["router_bias"]) if "router_bias" in layer else None
    choose = functools.partial(context.setup.routing_backend().route, logits, bias, shape)
    if context.notes is not None:  # numbered over all devices
        experts, gate_weights = choose(jnp.where(context.table.is_live, 0, shape.count), shape.count)
        context.note(experts=experts, shares=gate_weights)
    return choose(first, held)
