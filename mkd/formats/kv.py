"""The built-in KV formats."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from mkd.base import validate
from mkd.formats import codes
from mkd.formats.interface import Arrays, KvFormat, Stored


@dataclass(frozen=True)
class FloatKv(KvFormat):
    name: str
    dtype: Any

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(self.dtype)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": values.astype(self.dtype)}

    def decode(self, arrays: Arrays) -> Array:
        return arrays["codes"].astype(jnp.float32)


@dataclass(frozen=True)
class Fp8Kv(KvFormat):
    """e4m3 bits, with no scale for each token, so a pool holds exactly twice BF16's tokens."""

    name = "fp8"
    largest = codes.FP8_MAX
    takes_stored_scales = True

    @property
    def arrays(self) -> dict[str, Stored]:
        return {"codes": Stored(jnp.uint8)}

    def encode(self, values: Array) -> Arrays:
        return {"codes": codes.encode_fp8(values)}

    def decode(self, arrays: Arrays) -> Array:
        return codes.decode_fp8(arrays["codes"])


F32_KV, BF16_KV, FP8_KV = FloatKv("f32", jnp.float32), FloatKv("bf16", jnp.bfloat16), Fp8Kv()
KV_FORMATS: dict[str, KvFormat] = {format.name: format for format in (F32_KV, BF16_KV, FP8_KV)}


def kv_format(name: str) -> KvFormat:
    """The built-in format of this name."""
    return KV_FORMATS[validate.choice("a KV format", name, KV_FORMATS)]
