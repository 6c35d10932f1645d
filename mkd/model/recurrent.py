"""Kimi's delta attention and Qwen's Gated DeltaNet. For each head, with a state S of [key_dim, value_dim]:

    S = diag(exp(log_decay)) S;   S = S + beta k (v - S^T k)^T;   o = S^T q

The result is this device's part of the output.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mkd.config import DeltaAttention
from mkd.model import state
from mkd.model.context import Context
from mkd.model.layer import Layer
from mkd.model.operations import Projections, project

_LENGTH_EPS = 1e-6


def delta(
    x: Array, layer: Layer, cached: dict, context: Context, shape: DeltaAttention
) -> tuple[Array, dict]:
    projected = Projections(x, layer, context.setup)
    q, k, v, cached = _convolved(projected, layer, cached, context, shape)
    q = _unit(q, context) * shape.key_dim**-0.5
    k = _unit(k, context)
    q, k = (one.repeat(shape.heads // shape.key_heads, axis=1) for one in (q, k))
    beta = context.sigmoid(projected["beta"])
    log_decay = _log_decay(projected, layer, context, shape)
    mixed, cached = state.delta_rule(q, k, v, log_decay, beta, cached, context)

    if shape.gate_rank:
        gate = project(projected["delta_gate_down"], layer, "delta_gate_up")
    else:
        gate = projected["delta_gate"]
    gate = jax.nn.silu(gate) if shape.gate_activation == "silu" else jax.nn.sigmoid(gate)
    mixed = context.rms_norm(mixed, layer["delta_norm"]).reshape(gate.shape) * gate
    context.note(mixed_values=mixed)
    return project(mixed, layer, "delta_o"), cached


def _convolved(
    projected: Projections, layer: Layer, cached: dict, context: Context, shape: DeltaAttention
) -> tuple[Array, Array, Array, dict]:
    """Queries, keys and values, each [tokens, its heads, width], after the causal convolution and SiLU."""
    key_heads = shape.key_heads // context.setup.mesh.size

    def by_key_head(parts: list[Array]) -> Array:
        return jnp.concatenate([part.reshape(len(part), key_heads, -1) for part in parts], axis=-1)

    inputs = by_key_head([projected[f"delta_{name}"] for name in "qkv"])
    taps = by_key_head([layer[f"{name}_conv"].reshape(-1, shape.conv_width).T for name in "qkv"])
    outputs, cached = state.convolve(inputs, taps, cached, context)
    q, k, v = jnp.split(jax.nn.silu(outputs), [shape.key_dim, 2 * shape.key_dim], axis=-1)
    return q, k, v.reshape(len(v), -1, shape.value_dim), cached


def _unit(x: Array, context: Context) -> Array:
    """x / sqrt(x . x + eps), as an RMS norm."""
    width = x.shape[-1]
    return context.rms_norm(x, jnp.full(width, width**-0.5, jnp.float32), _LENGTH_EPS / width)


def _log_decay(projected: Projections, layer: Layer, context: Context, shape: DeltaAttention) -> Array:
    """[tokens, heads, key_dim or 1], never positive."""
    steps = project(projected["decay_down"], layer, "decay_up") if shape.decay_rank else projected["decay"]
    rates = context.exp(layer["decay_log_rate"])[:, None]
    steps = (steps + layer["decay_bias"]).reshape(len(steps), len(rates), -1)
    if shape.log_decay_floor is None:
        return -rates * context.softplus(steps)
    return shape.log_decay_floor * context.sigmoid(rates * steps)
