import jax.numpy as jnp

import mkd


def round_trip(weights):
    """Sixteen levels that crowd towards zero, as weights do, scaled to each 32 columns' largest."""
    groups = weights.reshape(-1, 32)
    peaks = jnp.abs(groups).max(-1, keepdims=True) + 1e-30
    steps = jnp.round(jnp.arcsinh(groups / peaks * jnp.sinh(1.5)) * 5 + 7.5)
    return (jnp.sinh((steps - 7.5) / 5) / jnp.sinh(1.5) * peaks).reshape(weights.shape)


CURVED4 = mkd.formats.Simulated("curved4", round_trip, bits=4.5)
