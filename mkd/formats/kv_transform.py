"""Fitting vectors to a narrow cache: each column less its centre, and divided by a factor of its own.

Attention undoes both, so only the rounding changes.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

_TURN = 2**32  # angles are uint32 fractions of a turn, so they wrap exactly at any position


def as_turns(radians: np.ndarray) -> np.ndarray:
    return (np.rint(radians * (_TURN / math.tau)).astype(np.int64) % _TURN).astype(np.uint32)


class RotatingCentre(struct.PyTreeNode):
    """A key's bias after RoPE. At position p, a column's is `amplitude * cos(phase + p * rate)`."""

    amplitudes: Array  # float32 [heads, width]
    phases: Array  # uint32 [heads, width]
    rates: Array  # uint32 [heads, width]

    def at(self, positions: Array) -> Array:
        """Float32 [*positions.shape, heads, width]."""
        turns = self.phases + positions.astype(jnp.uint32)[..., None, None] * self.rates
        angles = lax.bitcast_convert_type(turns, jnp.int32).astype(jnp.float32) * (math.tau / _TURN)
        # Rounded, or XLA would fuse this product with a later sum for some shapes and not for others.
        return lax.reduce_precision(self.amplitudes * jnp.cos(angles), exponent_bits=8, mantissa_bits=22)


class KvTransform(struct.PyTreeNode):
    """Pages hold `vector / factors - centre - rotating.at(position)`.

    With NumPy arrays it is hashable, as a static part of `Pages`. A layer takes it as an argument instead, so
    that layers which differ only in these numbers share one trace.
    """

    factors: Array  # float32 [heads, width]
    centre: Array | None = None  # float32 [heads, width]
    rotating: RotatingCentre | None = None

    def apply(self, vectors: Array, positions: Array) -> Array:
        """To [*positions.shape, heads, width]."""
        held = vectors / self.factors
        if self.centre is not None:
            held -= self.centre
        return held if self.rotating is None else held - self.rotating.at(positions)

    def undo(self, held: Array, positions: Array) -> Array:
        if self.rotating is not None:
            held += self.rotating.at(positions)
        if self.centre is not None:
            held += self.centre
        return held * self.factors

    def to_queries(self, q: Array) -> Array:
        """For [..., query heads, width]. A constant centre moves all of a query's scores alike."""
        return q * _for_each_query_head(self.factors, q)

    def undo_mixed(self, mixed: Array) -> Array:
        """For means of values, [..., query heads, their leading columns]."""
        if self.centre is not None:
            mixed += _for_each_query_head(self.centre, mixed)
        return mixed * _for_each_query_head(self.factors, mixed)

    @functools.cached_property
    def contents(self) -> tuple[bytes, ...]:
        return tuple(np.asarray(array).tobytes() for array in jax.tree.leaves(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KvTransform) and self.contents == other.contents

    def __hash__(self) -> int:
        return hash(self.contents)


def _for_each_query_head(by_kv_head: Array, like: Array) -> Array:
    heads, width = like.shape[-2:]
    return jnp.repeat(by_kv_head[:, :width], heads // len(by_kv_head), axis=0)
