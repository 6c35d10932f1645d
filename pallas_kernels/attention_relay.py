"""A page in shared memory for the cards without TMA, which two warpgroups both fill and read.

The first warpgroup fetches keys and the second values. Each tile is refilled while the other is multiplied,
so one page's room is enough. Readers find what they would in a `PageRing`, but that dead keys are left as
they are: a key reaches only its own scores, which are masked.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu

from pallas_kernels import inline, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.copies import Ring, Window
from pallas_kernels.inline import CHUNK_BYTES
from pallas_kernels.launch import STRIP_ROWS, Ref
from pallas_kernels.vectors import THREADS
from pallas_kernels.widening import fp8_pairs

_KEYS, _VALUES = 0, 1  # each is a pool, its tile, and the warpgroup that fills it


@dataclass(frozen=True)
class PageRelay:
    """For each step, both warpgroups must call `wait` and then `transposed_values`."""

    buffers: Sequence[Ref]  # 16-bit keys, [1, 64, width], and transposed values, [1, value width, 64]
    arrivals: Sequence[Ref]  # where copies land: the same, unless the pages are FP8
    pools: Sequence[Ref]
    head: jax.Array
    page_at: Callable[[Any], jax.Array]
    steps: jax.Array
    live: jax.Array  # as for `PageRing.stream`
    expired: jax.Array | None
    warpgroup: jax.Array

    @staticmethod
    def scratch_types(pools: Sequence[jax.Array], dtype: Any) -> tuple[Any, ...]:
        """The buffers, and the arrivals or None."""
        buffers = [tiles.swizzled((1, *pool.shape[2:]), dtype) for pool in pools]
        if pools[0].dtype == dtype:
            return buffers, None
        return buffers, [tiles.swizzled((1, *pool.shape[2:]), pool.dtype) for pool in pools]

    def start(self) -> None:
        pl.when(self.warpgroup == _KEYS)(self._copies(_KEYS).start)

    def wait(self, step: jax.Array) -> None:
        """For the keys."""
        pl.when(self.warpgroup == _KEYS)(lambda: self._receive(_KEYS, step))
        _synchronise_block()  # which also shows that both have finished with the last page's values
        pl.when(self.warpgroup == _VALUES)(lambda: self._copies(_VALUES).release(step - 1))

    def keys(self, step: jax.Array) -> Ref:
        return self.buffers[_KEYS].at[0]

    def transposed_values(self, step: jax.Array) -> Ref:
        """Wait for them, and give up the keys."""

        @pl.when(self.warpgroup == _VALUES)
        def _() -> None:
            self._receive(_VALUES, step)
            self._zero_dead_values(step)

        _synchronise_block()
        pl.when(self.warpgroup == _KEYS)(lambda: self._copies(_KEYS).release(step))
        return self.buffers[_VALUES].at[0]

    def release(self, step: jax.Array) -> None:
        """The next `wait` does it."""

    def _copies(self, part: int) -> Ring:
        def locate(step: jax.Array) -> list[Window]:
            return [Window(self.pools[part], (self.page_at(step), self.head))]

        return Ring([self.arrivals[part]], None, self.steps, locate)

    def _receive(self, part: int, step: jax.Array) -> None:
        [arrived] = self._copies(part).wait(step)
        if arrived.dtype != self.buffers[part].dtype:
            _widen(arrived, self.buffers[part].at[0])

    def _zero_dead_values(self, step: jax.Array) -> None:
        """A slot at a time, since a mask over the whole tile would take more registers than are left."""
        zero = functools.partial(_zero_column, self.buffers[_VALUES].at[0])
        first = step * PAGE_TOKENS
        inline.synchronise()  # other threads may have widened these
        pl.loop(self.live - first, PAGE_TOKENS)(zero)
        if self.expired is not None:
            pl.loop(0, jnp.minimum(self.expired - first, PAGE_TOKENS))(zero)


def _widen(codes: Ref, tile: Ref) -> None:
    """From FP8 to float16. Eight lanes take a chunk each from a strip's rows, so no banks conflict."""

    @plgpu.inline_mgpu(arg_types=(inline.swizzled_type(codes), inline.swizzled_type(tile)))
    def widen(_: Any, *memory: ir.Value) -> None:
        narrow, wide = map(inline.SharedTile, memory)
        # Read afresh, or the addresses would be hoisted out of the loop over pages, and cause spills.
        [in_block] = inline.ptx("mov.u32 $0, %tid.x;", results=1, touches_memory=True)
        thread = inline.scalar(in_block) & THREADS - 1
        strip_lanes = STRIP_ROWS * narrow.row_bytes // CHUNK_BYTES
        row = (thread >> strip_lanes.bit_length() - 1) * STRIP_ROWS + (thread & STRIP_ROWS - 1)
        byte = (thread & strip_lanes - STRIP_ROWS) * (CHUNK_BYTES // STRIP_ROWS)
        for down in range(0, narrow.rows, THREADS // strip_lanes * STRIP_ROWS):
            address, offset = narrow.address(row, byte, down)
            load = f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];"
            words = inline.ptx(load, address, results=4, touches_memory=True)
            pairs = [pair for word in words for pair in fp8_pairs(word)]
            for across, chunk in ((0, pairs[:4]), (CHUNK_BYTES, pairs[4:])):
                address, offset = wide.address(row, 2 * byte, down, across)
                store = f"st.shared.v4.b32 [$0+{offset}], {{$1, $2, $3, $4}};"
                inline.ptx(store, address, *chunk, touches_memory=True)

    widen(codes, tile)


def _zero_column(tile: Ref, column: jax.Array) -> None:
    """Of a 16-bit tile."""

    @plgpu.inline_mgpu(arg_types=(inline.swizzled_type(tile), inline.SCALAR))
    def zero(_: Any, memory: ir.Value, column: inline.Scalar) -> None:
        shared, row = inline.SharedTile(memory), inline.thread()
        for down in range(0, shared.rows, THREADS):
            address, offset = shared.address(row, 2 * column, down)
            inline.ptx(
                f"{{ .reg .pred is_row; .reg .b16 zero; setp.lt.s32 is_row, $1, {shared.rows - down}; "
                f"mov.b16 zero, 0; @is_row st.shared.b16 [$0+{offset}], zero; }}",
                address,
                row,
                touches_memory=True,
            )

    zero(tile, column)


def _synchronise_block() -> None:
    def barrier(_: Any) -> None:
        gpu.barrier()

    plgpu.inline_mgpu()(barrier)()
