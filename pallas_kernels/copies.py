"""Tiles on their way from global to shared memory, and the ring of stages that they pass through.

Mosaic's own cp.async has no bounds and cannot gather, so the copies here are written out. Like TMA, they give
zeros for whatever lies outside their source.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import cards, inline, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.inline import CHUNK_BYTES, SCALAR, Scalar, SharedTile
from pallas_kernels.launch import STRIP_ROWS, Index, Ref, fence_shared
from pallas_kernels.vectors import THREADS

ROWS = plgpu.Layout.WGMMA.reduce(1)  # a value for each of 64 rows


class Window(NamedTuple):
    """The part of a matrix in global memory that fills a tile. Rows start at multiples of 16 bytes."""

    source: Ref  # a whole array, which is a matrix or a stack of them
    matrix: tuple[Index, ...] = ()  # which of the stack
    top: Index = 0
    left: Index = 0
    is_swizzled: bool = True  # whether the tile is


class Gather(NamedTuple):
    """Any 64 rows of a whole array, for a swizzled tile. Only cp.async copies these, on every card."""

    source: Ref
    rows: jax.Array  # in the layout `ROWS`, and counted through all the leading axes. -1 gives zeros.


Part = Window | Gather


def rows_of_page(page: jax.Array) -> jax.Array:
    """For a `Gather`. With several heads in a pool, each head's part of a page counts as a page."""
    return tiles.indices((PAGE_TOKENS,), 0, ROWS) + page * PAGE_TOKENS


@dataclass(frozen=True)
class Ring:
    """Stages in shared memory that one warpgroup fills ahead of its own `steps` steps.

    Call `start`, and then for each step `wait` and `release`.
    """

    buffers: Sequence[Ref]  # each is [stages, rows, columns]
    loaded: Ref | None  # TMA's barriers, from `barriers`, or None for cp.async
    steps: Index
    locate: Callable[[jax.Array], Sequence[Part]]  # a step's part for each buffer

    @staticmethod
    def barriers(buffers: int, stages: int) -> Any:
        is_tma = cards.current().is_hopper
        return plgpu.Barrier(num_arrivals=buffers, num_barriers=stages) if is_tma else None

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def start(self) -> None:
        pl.loop(0, self.stages)(lambda step: self._fetch(step, step))

    def wait(self, step: jax.Array) -> list[Ref]:
        """Return the step's tiles."""
        stage = lax.rem(step, self.stages)
        if self.loaded is None:
            wait_for_copies(self.stages - 1)
            inline.synchronise()
        else:
            plgpu.barrier_wait(self.loaded.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def ahead(self, step: jax.Array) -> Sequence[Part]:
        """What will replace the step's tiles. Asking early hides the latency of any lookup."""
        return self.locate(jnp.minimum(step + self.stages, self.steps - 1))

    def release(self, step: jax.Array, ahead: Sequence[Part] | None = None) -> None:
        """Once the step's tiles have been read. With TMA, it also does what `fence_shared` does."""
        if self.loaded is None:
            inline.synchronise()
        else:
            fence_shared()
        self._fetch(step + self.stages, lax.rem(step, self.stages), ahead)

    def _fetch(self, step: jax.Array, stage: jax.Array, windows: Sequence[Part] | None = None) -> None:
        @pl.when(step < self.steps)
        def _() -> None:
            for window, buffer in zip(windows or self.locate(step), self.buffers, strict=True):
                tile = buffer.at[stage]
                if isinstance(window, Gather):
                    copy_rows(*window, tile)
                elif self.loaded is None:
                    copy_window(window, tile)
                else:
                    part = pl.ds(window.top, tile.shape[0]), pl.ds(window.left, tile.shape[1])
                    plgpu.copy_gmem_to_smem(
                        window.source.at[*window.matrix, *part], tile, self.loaded.at[stage]
                    )

        if self.loaded is None:
            commit_copies()


def commit_copies() -> None:
    """Close a group of cp.async copies. An empty group counts too, so each step awaits the same number."""
    inline.for_every_lane("cp.async.commit_group;")


def wait_for_copies(later_groups: int) -> None:
    """Each lane waits for its own copies alone, so a barrier must follow."""
    inline.for_every_lane(f"cp.async.wait_group {later_groups};")


def copy_window(window: Window, tile: Ref, live_rows: Index | None = None) -> None:
    """Start filling `tile` by cp.async. Its rows from `live_rows` on get zeros."""
    *stack, height, width = window.source.shape
    bits = jax.dtypes.itemsize_bits(tile.dtype)
    row_bytes = width * bits // 8
    matrix: Index = 0
    for index, size in zip(window.matrix, stack, strict=True):
        matrix = matrix * size + index
    rows = height - window.top if live_rows is None else jnp.minimum(height - window.top, live_rows)
    tile_type = inline.swizzled_type(tile) if window.is_swizzled else plgpu.RefType()

    @plgpu.inline_mgpu(arg_types=([SCALAR] * 2, tile_type, SCALAR, SCALAR, SCALAR))
    def copy(_: Any, start: list[Scalar], memory: ir.Value, top: Scalar, left: Scalar, rows: Scalar) -> None:
        shared = SharedTile(memory)
        lanes_across = math.gcd(shared.row_bytes // CHUNK_BYTES, THREADS // STRIP_ROWS)
        lanes_down = THREADS // lanes_across
        row = inline.thread() >> lanes_across.bit_length() - 1
        byte = (inline.thread() & lanes_across - 1) * CHUNK_BYTES
        first_byte = (left * bits >> 3) + byte
        remote = _address(start, top + row, row_bytes, first_byte)
        for down in range(0, shared.rows, lanes_down):
            is_in_tile = row + down < shared.rows if down + lanes_down > shared.rows else None
            for across in range(0, shared.row_bytes, lanes_across * CHUNK_BYTES):
                is_outside = (row + down >= rows) | (first_byte + across >= row_bytes)
                local = shared.address(row, byte, down, across)
                _copy_chunk(local, (remote, down * row_bytes + across), is_outside, is_in_tile)

    scalars = (jnp.asarray(one, jnp.int32) for one in (matrix * height + window.top, window.left, rows))
    copy(inline.address_of(window.source), tile, *scalars)


def copy_rows(source: Ref, rows: jax.Array, tile: Ref) -> None:
    """Start a `Gather`. Each lane issues its own copies."""
    if cards.current().is_interpreted:
        gathered = source[...].reshape(-1, tile.shape[1])[rows]
        tile[...] = jnp.where(rows[:, None] < 0, jnp.zeros((), tile.dtype), gathered)
        return

    @plgpu.inline_mgpu(arg_types=([SCALAR] * 2, ROWS, inline.swizzled_type(tile)))
    def copy(_: Any, start: list[Scalar], rows: mgpu.FragmentedArray, memory: ir.Value) -> None:
        shared, thread = SharedTile(memory), inline.thread()
        # In this layout four lanes share a row, and each has a second row one strip below.
        row = (thread >> 5) * 2 * STRIP_ROWS + ((thread >> 2) & STRIP_ROWS - 1)
        byte = (thread & 3) * CHUNK_BYTES
        for down, wanted in zip((0, STRIP_ROWS), map(inline.scalar, inline.words_of(rows)), strict=True):
            remote = _address(start, wanted, shared.row_bytes, byte)
            for across in range(0, shared.row_bytes, 4 * CHUNK_BYTES):
                is_short = across + 4 * CHUNK_BYTES > shared.row_bytes
                is_in_tile = byte + across < shared.row_bytes if is_short else None
                _copy_chunk(shared.address(row, byte, down, across), (remote, across), wanted < 0, is_in_tile)

    copy(inline.address_of(source), rows, tile)


def load_rows(source: Ref, rows: jax.Array, halves: int) -> list[jax.Array]:
    """As a `Gather`, but to registers, for uint16 rows that are too short for cp.async.

    Each `halves` columns, 1 or 2, give an int32 for each row, with the first of them in its low half.
    """
    columns = source.shape[-1]
    if cards.current().is_interpreted:
        gathered = jnp.where(rows[:, None] < 0, 0, source[...].reshape(-1, columns)[rows].astype(jnp.int32))
        if halves == 2:
            gathered = gathered[:, ::2] | gathered[:, 1::2] << 16
        return [gathered[:, word] for word in range(columns // halves)]

    word_types = [inline.array_type(rows.shape, jnp.float32, ROWS)] * (columns // halves)

    @plgpu.inline_mgpu(arg_types=([SCALAR] * 2, ROWS), return_type=word_types)
    def load(_: Any, start: list[Scalar], rows: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        wanted = list(map(inline.scalar, inline.words_of(rows)))
        remote = [_address(start, row, 2 * columns, row & 0) for row in wanted]
        arrays = []
        for byte in range(0, 2 * columns, 2 * halves):
            text = f"""{{
                .reg .pred live; setp.ge.s32 live, $2, 0; mov.b32 $0, 0;
                @live ld.global.u{16 * halves} $0, [$1+{byte}]; }}"""
            places = zip(remote, wanted, strict=True)
            words = [inline.ptx(text, *place, results=1, touches_memory=True)[0] for place in places]
            arrays.append(inline.from_words(words, rows.shape, jnp.float32, rows.layout))
        return arrays

    return [lax.bitcast_convert_type(word, jnp.int32) for word in load(inline.address_of(source), rows)]


def _address(start: list[Scalar], row: Scalar, row_bytes: int, byte: Scalar) -> Scalar:
    low, high, row, byte = (
        word.astype(ir.IntegerType.get_signless(64), is_signed=True) for word in (*start, row, byte)
    )
    return (high << 32 | low & 2**32 - 1) + row * row_bytes + byte


def _copy_chunk(
    local: tuple[Scalar, int], remote: tuple[Scalar, int], gives_zeros: Scalar, runs: Scalar | None = None
) -> None:
    word = ir.IntegerType.get_signless(32)
    flags = [flag.astype(word, is_signed=False) for flag in (gives_zeros, runs) if flag is not None]
    guard = "" if runs is None else ".reg .pred runs; setp.ne.b32 runs, $3, 0; @runs "
    inline.ptx(
        f"{{ .reg .pred zeros; setp.ne.b32 zeros, $2, 0; {guard}"
        f"cp.async.cg.shared.global [$0+{local[1]}], [$1+{remote[1]}], {CHUNK_BYTES}, zeros; }}",
        local[0],
        remote[0],
        *flags,
        touches_memory=True,
    )
