"""The built-in formats of recurrent state. Each row of a head's is encoded alone, as a token's KV is."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from mkd.formats import codes
from mkd.formats.interface import Arrays, KvFormat, Stored
from mkd.formats.kv import F32_KV, INT8_KV

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Bf16State(KvFormat):
    """Held as bits, since XLA may skip a conversion to bfloat16 and back."""

    name = "bf16"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint16)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": codes.encode_bf16(values)}

    def decode(self, arrays: Arrays) -> Array:
        return codes.decode_bf16(arrays["codes"])


@dataclass(frozen=True)
class Fp8State(KvFormat):
    """e4m3 with a scale for each row, since rows decay at very different rates.

    The scale is a power of two, so a value that a token leaves alone is not rounded again.
    """

    name = "fp8"

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8), "scales": Stored(jnp.uint16, columns=None)}

    def encode(self, values: Array) -> Arrays:
        peak = jnp.maximum(jnp.abs(values).max(-1, keepdims=True), 2.0**-100)
        power = lax.bitcast_convert_type(peak, jnp.int32) & _EXPONENT_BITS
        scales = lax.bitcast_convert_type(power, jnp.float32) * 2**-7  # the peak becomes 128 to 256
        return {"codes": codes.encode_fp8(values / scales), "scales": codes.encode_bf16(scales)}

    def decode(self, arrays: Arrays) -> Array:
        return codes.decode_fp8(arrays["codes"]) * codes.decode_bf16(arrays["scales"])


STATE_FORMATS: dict[str, KvFormat] = {
    format.name: format for format in (F32_KV, Bf16State(), Fp8State(), INT8_KV)
}
