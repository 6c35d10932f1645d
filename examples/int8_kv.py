import jax.numpy as jnp

from mkd.formats import KvFormat, Stored


class Int8Kv(KvFormat):
    """Eight bits a value, and a bfloat16 scale for each token and head."""

    name = "int8 per token"

    @property
    def arrays(self):
        return {"codes": Stored(jnp.int8), "scales": Stored(jnp.bfloat16, columns=None)}

    def encode(self, values):
        scales = (jnp.abs(values).max(-1, keepdims=True) / 127).astype(jnp.bfloat16)
        steps = values / jnp.where(scales == 0, 1, scales.astype(jnp.float32))
        return {"codes": jnp.round(steps).clip(-127, 127).astype(jnp.int8), "scales": scales}

    def decode(self, arrays):
        return arrays["codes"].astype(jnp.float32) * arrays["scales"].astype(jnp.float32)


INT8_KV = Int8Kv()
