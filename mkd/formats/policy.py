"""A simulated cache that is applied on reading, and so can see a whole sequence."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mkd.errors import OptionError, first_line
from mkd.formats.simulated import Simulated, told

SHORTEST = 256  # a policy's tokens are a multiple of this


class Cached(struct.PyTreeNode):
    """What one query finds in one layer's cache. A policy returns it with `replace`.

    Its tokens are the sequence's from the start, padded with zeros to a multiple of 256. On a mesh, its heads
    are one device's.
    """

    keys: Array  # float32 [tokens, heads, width], or latents [tokens, 1, width]
    values: Array | None  # likewise. Latents have none, since their leading columns serve.
    kept: Array  # bool [tokens, heads]: the query attends to it. A policy can only drop more.
    positions: Array  # int32 [tokens]
    position: Array  # int32 []: the query's, which is that of the latest token
    queries: Array  # float32 [query heads, width], after RoPE
    layer: int = struct.field(pytree_node=False)


@dataclass(frozen=True, eq=False, repr=False)
class CachePolicy(Simulated):
    """A simulated cache that sees a whole sequence. Tokens are stored wide, and changed as they are read.

    Args:
        round_trip: from a `Cached` to a `Cached`, written in `jax.numpy`. It is called for each query in
            each layer, always with the unchanged keys and values.
        bits: what a value would take on average, with dropped tokens as none. It may be a function of
            `path`, such as "layers.3".
        before_rope: whether it is given keys as they were before RoPE, which is then applied to its result.
    """

    before_rope: bool = False
    layer: int | None = None  # `at` sets this
    is_applied_on_reading = True

    def at(self, path: str) -> Self:
        """A layer's keys and values have one."""
        layer_path = path.rpartition(".")[0]
        bits, layer = told(self.bits, {"path": layer_path}), int(layer_path.removeprefix("layers."))
        return self.remembered(layer, bits=bits, layer=layer)

    def read(self, given: Cached) -> Cached:
        """Its round trip, checked."""
        try:
            read = self.round_trip(given)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            cause = first_line(error)
            raise OptionError(f"{self} needs concrete values; write it in jax.numpy ({cause})") from error
        if not isinstance(read, Cached):
            raise OptionError(f"{self} must return cached.replace(...), not {type(read).__name__}")
        for name in ("keys", "values"):
            wanted, found = (getattr(getattr(one, name), "shape", None) for one in (given, read))
            if found != wanted:
                raise OptionError(f"{self} must return {name} of shape {wanted}, not {found}")
        kept, (tokens, heads) = jnp.asarray(read.kept), given.kept.shape
        if kept.dtype != bool or kept.shape not in ((tokens,), (tokens, 1), (tokens, heads)):
            raise OptionError(
                f"{self} must return kept as bool [tokens] or [tokens, heads], "
                f"not {kept.dtype}{list(kept.shape)}"
            )
        keys, values = jax.tree.map(lambda array: array.astype(jnp.float32), (read.keys, read.values))
        return given.replace(keys=keys, values=values, kept=given.kept & kept.reshape(tokens, -1))

    def example(self, heads: int, width: int, query_heads: int, has_values: bool) -> Cached:
        """The shortest input, without data."""

        def zeros() -> Cached:
            keys, positions = jnp.zeros((SHORTEST, heads, width), jnp.float32), jnp.zeros(SHORTEST, jnp.int32)
            queries, kept = jnp.zeros((query_heads, width), jnp.float32), jnp.ones((SHORTEST, heads), bool)
            return Cached(
                keys, keys if has_values else None, kept, positions, positions[0], queries, self.layer or 0
            )

        return jax.eval_shape(zeros)
