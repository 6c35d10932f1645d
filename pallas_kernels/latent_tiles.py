"""A page of latents or integers in shared memory as a product's left operand, with no shuffles between lanes.

`ldmatrix` gives a lane four neighbouring FP8 codes, where the tensor cores want two pairs that lie apart. So
columns come out permuted within each 16. The queries are permuted to match, and the output's store undoes it.
Integers come out permuted within each 64, which the matrices that rotate queries and outputs make up for.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import cards, inline
from pallas_kernels.attention_operands import compute_dtype
from pallas_kernels.inline import Scalar, SharedTile
from pallas_kernels.integer_pages import bits_of
from pallas_kernels.launch import Ref, fence_shared
from pallas_kernels.tiles import WGMMA
from pallas_kernels.widening import code_pair, fp8_pairs, widen_codes

# In each 16 columns of 8 rows, a lane's two pairs lie side by side, or 8 columns apart.
_SIDE_BY_SIDE = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (16,), (4,), (2,))), warp_dims=(-4,), lane_dims=(-5, -3), vector_dim=-1
)
_APART = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (16,), (8,), (2,))), warp_dims=(-4,), lane_dims=(-5, -2), vector_dim=-1
)
# As wgmma's, but that a lane's two rows are neighbours.
_ROWS_SIDE_BY_SIDE = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (2, 8), (2,))), warp_dims=(-7,), lane_dims=(-5, -2), vector_dim=-1
)


def _is_permuted(dtype: Any) -> bool:
    return dtype == jnp.float8_e4m3fn and not cards.current().is_interpreted


def match_keys(query_tile: Ref, page_dtype: Any) -> None:
    """Put the queries' columns in the order in which `keys` gives a page's."""
    if _is_permuted(page_dtype):
        held = plgpu.load(query_tile, layout=_SIDE_BY_SIDE, optimized=False)
        query_tile[...] = inline.relabel(held, _SIDE_BY_SIDE, _APART)
        fence_shared()


def output_layout(page_dtype: Any) -> Any:
    """In which to store the registers of a product of `values`, so that its rows are in order."""
    return _ROWS_SIDE_BY_SIDE if _is_permuted(page_dtype) else WGMMA


def key_order(bits: int) -> np.ndarray:
    """Which of 64 columns of integers `keys` gives in each place."""
    # The axes are 16 bytes, their four words, a word's halves, and a half's codes.
    return _in_order(np.arange(64).reshape(-1, 4, 2, 16 // bits).transpose(0, 3, 1, 2))


def value_order(bits: int) -> np.ndarray:
    """The same for `values`."""
    # The axes are 16 bytes, their eight halves of words, and a half's codes.
    return _in_order(np.arange(64).reshape(-1, 8, 16 // bits).transpose(0, 2, 1))


def _in_order(columns: np.ndarray) -> np.ndarray:
    return np.arange(columns.size) if cards.current().is_interpreted else columns.ravel()


def _holds_integers(page: Ref) -> bool:
    return jnp.issubdtype(page.dtype, jnp.integer)


def _interpreted(page: Ref, left: int, count: int, dtype: Any) -> jax.Array:
    if _holds_integers(page):
        return widen_codes(page[...], dtype)[:, left : left + count]
    return page[:, pl.ds(left, count)].astype(dtype)


def keys(page: Ref, left: int, count: int) -> jax.Array:
    """`count` columns from `left` on, `[64, count]`. Integers are as `code_pair` gives them."""
    dtype, bits = compute_dtype(page), bits_of(page.dtype)
    if cards.current().is_interpreted:
        return _interpreted(page, left, count, dtype)

    def pairs_in(word: ir.Value) -> list[ir.Value]:
        if _holds_integers(page):
            return [code_pair(word, bits, index, dtype) for index in range(16 // bits)]
        return [word] if bits == 16 else fp8_pairs(word)

    def load(shared: SharedTile, warp: Scalar, lane: Scalar) -> Iterator[ir.Value]:
        # A warp takes 32 bytes of its 16 tokens at a time.
        for across in range(left * bits // 8, (left + count) * bits // 8, 32):
            words = _load_matrices(shared.address(warp * 16 + (lane & 15), lane & 16, 0, across))
            for upper, lower in itertools.batched(map(pairs_in, words), 2):
                yield from itertools.chain(*zip(upper, lower, strict=True))

    return _loaded(load, page, (page.shape[0], count), dtype)


def values(page: Ref, left: int, count: int) -> jax.Array:
    """The transpose of those, `[count, 64]`. Integers become bfloat16, as their weights are."""
    dtype, bits = jnp.bfloat16 if _holds_integers(page) else compute_dtype(page), bits_of(page.dtype)
    if cards.current().is_interpreted:
        return _interpreted(page, left, count, dtype).T

    def load_bf16(shared: SharedTile, warp: Scalar, lane: Scalar) -> Iterator[ir.Value]:
        # A warp takes its 16 columns of 16 tokens at a time.
        token, byte = (lane & 7) + (lane >> 4) * 8, warp * 32 + (lane & 8) * 2
        for first, down in itertools.product(range(left, left + count, 64), range(0, 64, 16)):
            yield from _load_matrices(shared.address(token, byte, down, 2 * first), ".trans")

    def load_bytes(shared: SharedTile, warp: Scalar, lane: Scalar) -> Iterator[ir.Value]:
        # Here it is 32 tokens, and a word has two columns of two tokens.
        for first, down in itertools.product(range(left, left + count, 64), (0, 32)):
            for word in _load_matrices(shared.address(lane, warp * 16, down, first), ".trans"):
                yield from integer_pairs(word) if _holds_integers(page) else fp8_pairs(word, (0, 2, 1, 3))

    def load_nibbles(shared: SharedTile, warp: Scalar, lane: Scalar) -> Iterator[ir.Value]:
        # A word has four columns of two tokens, so two warps load the same and each takes two columns.
        for first, down in itertools.product(range(left, left + count, 64), (0, 32)):
            for word in _load_matrices(shared.address(lane, (warp >> 1) * 16, down, first // 2), ".trans"):
                yield from integer_pairs(inline.scalar(word) >> (warp & 1) * 8)

    def integer_pairs(word: Any) -> list[ir.Value]:
        return [code_pair(word, bits, index, dtype) for index in range(2)]

    return _loaded({16: load_bf16, 8: load_bytes, 4: load_nibbles}[bits], page, (count, page.shape[0]), dtype)


def _loaded(
    load: Callable[..., Iterator[ir.Value]], page: Ref, shape: tuple[int, int], dtype: Any
) -> jax.Array:
    @plgpu.inline_mgpu(arg_types=(inline.swizzled_type(page),), return_type=inline.array_type(shape, dtype))
    def run(_: Any, memory: ir.Value) -> mgpu.FragmentedArray:
        words = load(SharedTile(memory), inline.thread() >> 5, inline.thread() & 31)
        return inline.from_words(list(words), shape, dtype)

    return run(page)


def _load_matrices(address: tuple[Scalar, int], modifier: str = "") -> list[ir.Value]:
    """Each 8 lanes give the rows of one of four matrices, of 16 bytes a row."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4+{address[1]}];"
    return inline.ptx(text, address[0], results=4, touches_memory=True)
