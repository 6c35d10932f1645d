"""Finds the n-th highest of many int32 scores a digit at a time, from histograms of the digits.

A histogram has two levels, so that adding up many blocks' reads little: a coarse count for each value of the
digit's upper half, and then the fine counts within one of those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import scatters, tiles, vectors
from pallas_kernels.launch import Index, Ref, store_uncoalesced
from pallas_kernels.tiles import WGMMA

LOWEST = -(2**31)

_COUNTS = WGMMA.reduce(0)
_COUNTS_AT_ONCE = 4096  # 32 registers


class Digit(NamedTuple):
    """Some bits of a score."""

    shift: int  # bits below it
    half_bits: int

    @property
    def radix(self) -> int:
        """How many coarse bins there are, and how many fine ones in each."""
        return 2**self.half_bits

    @property
    def blocks_at_once(self) -> int:
        return _COUNTS_AT_ONCE // self.radix

    def shared_type(self) -> Any:
        """For a `Histogram`. It is padded so that every thread can clear as many pairs."""
        return plgpu.SMEM((self.radix**2 + 2 * vectors.THREADS,), jnp.int32)

    def stored_types(self, blocks: int) -> list[jax.ShapeDtypeStruct]:
        """For a `Total`, which may read past the last block's."""
        rows = blocks + self.blocks_at_once - 1
        return [jax.ShapeDtypeStruct((rows, bins), jnp.int32) for bins in (self.radix, self.radix**2)]


# The first is short, since hundreds of blocks may each store a histogram of it.
DIGITS = Digit(24, 4), Digit(12, 6), Digit(0, 6)


@dataclass(frozen=True)
class Histogram:
    """One block's, in shared memory."""

    digit: Digit
    counts: Ref

    @property
    def fine(self) -> Ref:
        return self.counts.at[: self.digit.radix**2]

    @property
    def coarse(self) -> Ref:
        """Its last bin also counts the scores that are higher in an earlier digit."""
        return self.counts.at[pl.ds(self.digit.radix**2, self.digit.radix)]

    def clear(self) -> None:
        self.counts[...] = jnp.zeros(self.counts.shape, jnp.int32)

    def add(self, scores: jax.Array, floor: Index) -> None:
        """`floor` is the lowest score that has the earlier digits."""
        shift, half_bits = self.digit
        ceiling = floor + (2 ** (shift + 2 * half_bits) - 1)
        bins = (jnp.minimum(scores, ceiling) >> shift) - (floor >> shift)
        scatters.tally(self.coarse, bins >> half_bits, scores >= floor)
        scatters.tally(self.fine, bins, (scores >= floor) & (scores <= ceiling))

    def store(self, stored: Sequence[Ref], block: jax.Array) -> None:
        scatters.finish_tallies()
        for counts, destination in zip((self.coarse, self.fine), stored, strict=True):
            store_uncoalesced(destination.at[block], vectors.load_wide(counts))

    def coarse_counts(self) -> jax.Array:
        scatters.finish_tallies()
        return plgpu.load(self.coarse, layout=_COUNTS, optimized=False)

    def fine_counts(self, coarse_bin: Index) -> jax.Array:
        scatters.finish_tallies()
        bins = pl.ds(coarse_bin * self.digit.radix, self.digit.radix)
        return plgpu.load(self.counts.at[bins], layout=_COUNTS, optimized=False)


@dataclass(frozen=True)
class Total:
    """The sum of the histograms that `count` blocks stored, from block `first` on."""

    digit: Digit
    coarse: Ref
    fine: Ref
    first: jax.Array
    count: jax.Array

    def coarse_counts(self) -> jax.Array:
        return self._add_up(self.coarse, 0)

    def fine_counts(self, coarse_bin: Index) -> jax.Array:
        return self._add_up(self.fine, coarse_bin * self.digit.radix)

    def _add_up(self, stored: Ref, first_bin: Index) -> jax.Array:
        at_once, radix = self.digit.blocks_at_once, self.digit.radix

        def add_blocks(turn: jax.Array, counts: jax.Array) -> jax.Array:
            window = stored.at[pl.ds(self.first + turn * at_once, at_once), pl.ds(first_bin, radix)]
            tile = plgpu.load(window, layout=WGMMA, optimized=False)
            return counts + tiles.keep_first(tile, self.count - turn * at_once, 0, 0).sum(axis=0)

        zeros = plgpu.layout_cast(jnp.zeros(radix, jnp.int32), _COUNTS)
        return lax.fori_loop(0, tiles.divide_up(self.count, at_once), add_blocks, zeros)


class Cut(NamedTuple):
    """The bin of the last score that is wanted."""

    floor: jax.Array  # the lowest score that would be in it
    coarse_bin: jax.Array
    fine_bin: jax.Array
    room: jax.Array  # how many of its scores are wanted


def find_cut(histogram: Histogram | Total, floor: Index, wanted: jax.Array) -> Cut:
    """`floor` is what the scores were added with, and at least `wanted` of them reach it."""
    digit = histogram.digit
    coarse = histogram.coarse_counts()
    coarse_bin, spare = _drop_lowest(coarse, coarse.sum() - wanted)
    fine = histogram.fine_counts(coarse_bin)
    fine_bin, spare = _drop_lowest(fine, spare)
    floor += (coarse_bin * digit.radix + fine_bin) << digit.shift
    return Cut(floor, coarse_bin, fine_bin, _sum_of(fine, fine_bin, fine_bin + 1) - spare)


def count_above_and_in(histogram: Total, cut: Cut) -> tuple[jax.Array, jax.Array]:
    """How many scores are above the cut's bin, and how many in it."""
    fine = histogram.fine_counts(cut.coarse_bin)
    reaching = _sum_of(histogram.coarse_counts(), cut.coarse_bin, histogram.digit.radix)
    return reaching - _sum_of(fine, 0, cut.fine_bin + 1), _sum_of(fine, cut.fine_bin, cut.fine_bin + 1)


def count_in_last_bin(histogram: Histogram | Total) -> jax.Array:
    radix = histogram.digit.radix
    return _sum_of(histogram.fine_counts(radix - 1), radix - 1, radix)


def _drop_lowest(counts: jax.Array, spare: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Drop whole bins, of at most `spare` scores in all. Returns the first bin left, and the new spare."""
    (radix,) = counts.shape
    down, across = (tiles.indices((64, radix), axis) for axis in (0, 1))
    running = jnp.where(across <= down, tiles.spread(counts, down, 1), 0).sum(axis=1)
    # An empty row wants nothing, and would drop every bin.
    first_left = jnp.minimum((running <= spare).astype(jnp.int32).sum(), radix - 1)
    return first_left, spare - _sum_of(counts, 0, first_left)


def _sum_of(counts: jax.Array, first: Index, end: Index) -> jax.Array:
    bins = tiles.indices(counts.shape, 0, _COUNTS)
    return jnp.where((bins >= first) & (bins < end), counts, 0).sum()
