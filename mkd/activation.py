"""What a feed-forward part makes of its gate and up projections."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from mkd.errors import OptionError


@dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(gate) * up`, which is SwiGLU, with any of three bounds.

    GLM 5.3 Flash has `Activation(clamp=10)`, and Kimi K3 `Activation(gate_cap=4, up_cap=25)`.
    """

    clamp: float | None = None  # first, the gate is cut off above this, and up on both sides
    gate_cap: float | None = None  # outside the sigmoid, the gate becomes `cap * tanh(gate / cap)`
    up_cap: float | None = None  # and up likewise

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None and not (isinstance(bound, int | float) and 0 < bound < math.inf):
                raise OptionError(f"an activation's {name} must be a positive number, not {bound!r}")

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.clamp:
            gate = jnp.minimum(gate, self.clamp)
            up = jnp.clip(up, -self.clamp, self.clamp)
        return _capped(gate, self.gate_cap) * jax.nn.sigmoid(gate) * _capped(up, self.up_cap)

    def __str__(self) -> str:
        bounds = [f"{name}={bound:g}" for name, bound in vars(self).items() if bound]
        return f"SiLU with {' and '.join(bounds)}" if bounds else "SiLU"


SILU = Activation()


def _capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x
