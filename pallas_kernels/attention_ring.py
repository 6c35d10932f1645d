"""A ring of pages in shared memory, filled by one warpgroup and read by two.

Whatever the pool holds, readers find 16-bit tiles with zeros in the dead slots: wgmma takes its right
operand straight from shared memory, where a NaN would survive a weight of 0.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles, token_scales
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.copies import ROWS, rows_of_page
from pallas_kernels.integer_pages import SPAN, IntegerPages, Pool
from pallas_kernels.launch import Ref
from pallas_kernels.widening import dequantize_codes

CONSUMERS = 2

# A page that passes through registers moves in squares of this side, with this many bytes in flight.
_SIDE = 64
_BYTES_IN_FLIGHT = 28 * 1024
_CODE_BYTES_IN_FLIGHT = 20 * 1024  # of integers, whose scales take registers too


@dataclass(frozen=True)
class PageRing:
    """The stages through which one block's `steps` pages pass, and the barriers that guard them."""

    # Keys, [stages, 64, width], then transposed values, [stages, width, 64], if there are any.
    buffers: Sequence[Ref]
    filled: Ref
    released: Ref
    steps: jax.Array

    @staticmethod
    def scratch_types(pools: Sequence[Pool], dtype: Any, stages: int) -> tuple[Any, ...]:
        return (
            [tiles.swizzled((stages, *pool.shape[2:]), dtype) for pool in pools],
            plgpu.Barrier(num_arrivals=len(pools), num_barriers=stages),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def wait(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.filled.at[self._stage(step)])

    def keys(self, step: jax.Array) -> Ref:
        return self.buffers[0].at[self._stage(step)]

    def transposed_values(self, step: jax.Array) -> Ref:
        return self.buffers[1].at[self._stage(step)]

    def release(self, step: jax.Array) -> None:
        """Each consumer calls this once its wgmmas on the page have finished."""
        refilled = step + self.stages < self.steps
        pl.when(refilled)(lambda: plgpu.barrier_arrive(self.released.at[self._stage(step)]))

    def stream(
        self,
        pools: Sequence[Ref],
        head: jax.Array,
        page_at: Callable[[Any], jax.Array],
        live: jax.Array,
        expired: jax.Array | None,
    ) -> None:
        """Fill the ring with pages `page_at(0)`, `page_at(1)`, ..., whose first `live` slots are in use.

        With a window, the first `expired` of those are dead too. Only the first page can have any.
        Integers can only be latents, which have one head and no window.
        """

        @pl.loop(0, self.steps)
        def _fill(step: jax.Array) -> None:
            page = page_at(step)
            stage = self._stage(step)
            live_here = live - step * PAGE_TOKENS
            if isinstance(pools[0], IntegerPages):
                self._dequantize(step, pools[0], page, live_here)
                return
            expired_here = None if expired is None else expired - step * PAGE_TOKENS
            moves = [
                (pool.at[page, head], buffer.at[stage])
                for pool, buffer in zip(pools, self.buffers, strict=True)
            ]

            # How many slots are in use before the first dead one.
            leading = live_here if expired_here is None else jnp.where(expired_here > 0, 0, live_here)

            @pl.when(leading >= PAGE_TOKENS)
            def _whole_page() -> None:
                if pools[0].dtype != self.buffers[0].dtype:
                    self._move_through_registers(step, moves)
                    return
                self._wait_until_free(step)
                for source, tile in moves:
                    plgpu.copy_gmem_to_smem(source, tile, self.filled.at[stage])

            @pl.when(leading < PAGE_TOKENS)
            def _partial_page() -> None:
                self._move_through_registers(step, moves, live_here, expired_here)

    def _move_through_registers(
        self,
        step: jax.Array,
        moves: list[tuple[Ref, Ref]],
        live: jax.Array | None = None,
        expired: jax.Array | None = None,
    ) -> None:
        """Convert a page on its way to shared memory, and zero all but slots `expired` to `live`."""
        # Tokens run down the keys and across the transposed values, so a move's index is its token axis.
        pieces = [
            (source.at[square], tile.at[square], token_axis)
            for token_axis, (source, tile) in enumerate(moves)
            for square in _squares(*tile.shape)
        ]
        dtype = self.buffers[0].dtype
        layout = plgpu.Layout.SMEM_GMEM_COPY((_SIDE, _SIDE), dtype, swizzle=128)
        loads = (plgpu.load(source, layout=layout, optimized=False) for source, _, _ in pieces)
        ahead = _BYTES_IN_FLIGHT // (_SIDE * _SIDE * moves[0][0].dtype.itemsize)
        in_flight = list(itertools.islice(loads, ahead))
        self._wait_until_free(step)
        for _, tile, token_axis in pieces:
            piece = in_flight.pop(0).astype(dtype)
            if live is not None:
                piece = tiles.keep_first(piece, live, token_axis, 0, layout)
            if expired is not None:
                piece = tiles.hide_first(piece, expired, token_axis, 0, layout)
            tile[...] = piece
            in_flight.extend(itertools.islice(loads, 1))
        plgpu.commit_smem()
        for _ in moves:  # As many arrivals as TMA copies would have made.
            plgpu.barrier_arrive(self.filled.at[self._stage(step)])

    def _dequantize(self, step: jax.Array, pool: IntegerPages, page: jax.Array, live: jax.Array) -> None:
        """A dead slot gets a scale and an offset of 0."""
        scales = token_scales.fetch(pool, tiles.keep_first(rows_of_page(page), live, 0, -1, ROWS))
        tile, size = self.keys(step), _SIDE * pool.bits // 8
        sources = (
            pool.codes.at[page, 0, :, pl.ds(left, size)] for left in range(0, pool.codes.shape[3], size)
        )
        loads = (plgpu.load(one, layout=plgpu.Layout.MMA_LHS(pool.dtype), optimized=False) for one in sources)
        in_flight = list(itertools.islice(loads, _CODE_BYTES_IN_FLIGHT // (PAGE_TOKENS * size)))
        self._wait_until_free(step)
        for left in range(0, tile.shape[1], _SIDE):
            tile[:, pl.ds(left, _SIDE)] = dequantize_codes(in_flight.pop(0), scales[left // SPAN])
            in_flight.extend(itertools.islice(loads, 1))
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[self._stage(step)])

    def _wait_until_free(self, step: jax.Array) -> None:
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.released.at[self._stage(step)]))

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, self.stages)


def _squares(height: int, width: int) -> list[tuple[pl.Slice, pl.Slice]]:
    corners = itertools.product(range(0, height, _SIDE), range(0, width, _SIDE))
    return [(pl.ds(top, _SIDE), pl.ds(left, _SIDE)) for top, left in corners]
