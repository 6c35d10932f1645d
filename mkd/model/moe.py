"""The feed-forward half of a layer: a dense MLP, or dropless top-k experts. Results are per device."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd import backends
from mkd.config import Experts
from mkd.model.context import Context
from mkd.model.weights import Layer
from mkd.phase.sharding import device_index


def mlp(x: Array, layer: Layer, prefix: str = "") -> Array:
    hidden = jax.nn.silu(backends.matmul(x, layer[f"{prefix}gate"])) * backends.matmul(
        x, layer[f"{prefix}up"]
    )
    return backends.matmul(hidden, layer[f"{prefix}down"])


def mixture(x: Array, layer: Layer, context: Context, shape: Experts) -> Array:
    chosen, shares = route(x, layer, context, shape)
    local_experts = layer["expert_gate"].shape[0]
    chosen -= device_index(context.setup.mesh) * local_experts
    is_here = (chosen >= 0) & (chosen < local_experts) & context.table.is_live[:, None]
    matrices = layer["expert_gate"], layer["expert_up"], layer["expert_down"]
    routed = backends.experts(x, *matrices, jnp.where(is_here, chosen, -1), shares)
    return routed + mlp(x, layer, "shared_") if shape.shared_width else routed


def route(x: Array, layer: Layer, context: Context, shape: Experts) -> tuple[Array, Array]:
    """Each token's experts and their shares, both [tokens, top_k]."""
    logits = backends.matmul(x, layer["router"])
    if shape.scoring == "softmax":
        top_logits, chosen = lax.top_k(logits, shape.top_k)
        shares = context.exp(top_logits - top_logits[:, :1])
        mass = context.row_sum(shares if shape.normalise else context.exp(logits - top_logits[:, :1]))
        return chosen, shares / mass

    scores = 1 / (1 + context.exp(-logits))
    ranking = scores + layer["router_bias"]  # the bias picks experts, but does not weigh them
    if shape.groups > 1:
        grouped = ranking.reshape(len(x), shape.groups, -1)
        best_two = lax.top_k(grouped, 2)[0]
        _, best_groups = lax.top_k(best_two[..., 0] + best_two[..., 1], shape.top_groups)
        is_open = (best_groups[..., None] == jnp.arange(shape.groups)).any(1)
        ranking = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(ranking.shape)
    _, chosen = lax.top_k(ranking, shape.top_k)
    shares = jnp.take_along_axis(scores, chosen, axis=1)
    if shape.normalise:
        shares /= context.row_sum(shares) + 1e-20
    return chosen, shares * shape.scale
