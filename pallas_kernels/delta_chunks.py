"""What a chunk of 64 tokens does to any state, as tiles for `delta_prefill`. All chunks run side by side.

With `d(j, i)` the decay after token `j` up to and including token `i`, the scores are

    key_scores[i, j] = sum(k[i] * k[j] * d(j, i)), for j < i
    query_scores[i, j] = sum(q[i] * k[j] * d(j, i)), for j <= i

Decays are too strong to be divided by, or to be had from the difference of two running sums. So each is the
exponential of a sum over its own tokens alone, which the tensor cores take as a product with ones and zeros.

By channel, the decay must be shared between the two sides of a product. The chunk is halved six times, and at
each level the pairs on the two sides of a cut are decayed to that cut. The same levels invert the key scores.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import split_tiles, tiles
from pallas_kernels.attention_operands import LOG2_E
from pallas_kernels.copies import ROWS
from pallas_kernels.delta_operands import Tokens
from pallas_kernels.launch import Index, Ref, kernel, store_uncoalesced
from pallas_kernels.split_tiles import SHAPE, SIDE, Parts, times_transposed
from pallas_kernels.tiles import WGMMA

CHUNK = SIDE
_LEVELS = CHUNK.bit_length() - 1
_LEAST_EXPONENT = -256.0  # whose power of two is 0 already. An infinity would turn a product with 0 into NaN.

Scores = tuple[jax.Array, jax.Array]  # of keys, and of queries


class Order(NamedTuple):
    """The places of a chunk's tiles, in the order in which they are used. A piece is 64 channels."""

    pieces: int

    def queries(self, piece: Index) -> Index:
        """Decayed from the chunk's start."""
        return 2 * piece

    def reading_keys(self, piece: Index) -> Index:
        """Decayed from the chunk's start, and negated."""
        return 2 * piece + 1

    @property
    def inverse(self) -> int:
        """Of `diag(1 / beta) + key_scores`."""
        return 2 * self.pieces

    @property
    def query_scores(self) -> int:
        return self.inverse + 1

    def writing_keys(self, piece: Index) -> Index:
        """Decayed to the chunk's end, and transposed."""
        return self.query_scores + 1 + piece

    @property
    def tiles(self) -> int:
        return 3 * self.pieces + 2


def prepare(tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """Tiles, `[rows, heads, chunks * tiles, 2, 64, 64]`, and each chunk's decay, `[rows, heads, chunks, K]`.

    The tokens are whole chunks. Nothing is written for a chunk that has no live token.
    """
    rows, length, heads, width = tokens.k.shape
    chunks, order = length // CHUNK, Order(width // SIDE)
    return kernel(
        functools.partial(_prepare_chunk, order),
        out_type=(
            jax.ShapeDtypeStruct((rows, heads, chunks * order.tiles, 2, *SHAPE), jnp.bfloat16),
            jax.ShapeDtypeStruct((rows, heads, chunks, width), jnp.float32),
        ),
        scratch_types=[split_tiles.scratch_type()] * 3,
        grid=(rows, chunks, heads),
        grid_names=("chunk_row", "chunk", "chunk_head"),
        kernel_name="delta_chunks",
    )(tokens._replace(v=None))


def _prepare_chunk(
    order: Order, tokens: Tokens, prepared: Ref, decays: Ref, exponents: Parts, left: Parts, right: Parts
) -> None:
    row, chunk, head = (lax.axis_index(name) for name in ("chunk_row", "chunk", "chunk_head"))
    mine, live = pl.ds(chunk * CHUNK, CHUNK), tokens.live(row) - chunk * CHUNK

    def load_piece(array: Ref, piece: Index) -> jax.Array:
        tile = plgpu.load(array.at[row, mine, head, pl.ds(piece * SIDE, SIDE)], layout=WGMMA, optimized=False)
        return tiles.keep_first(tile, live, 0, 0)

    def load_by_head(vector: Ref) -> jax.Array:
        """With the token's value in each column."""
        loaded = plgpu.load(vector, layout=ROWS, optimized=False)
        return tiles.spread(tiles.keep_first(loaded, live, 0, 0, ROWS), _zeros(), 0)

    def load_exponents(piece: Index) -> jax.Array:
        if tokens.decays_by_head:
            log_decay = load_by_head(tokens.log_decay.at[row, mine, head, 0])
        else:
            log_decay = load_piece(tokens.log_decay, piece)
        return jnp.maximum(log_decay * LOG2_E, _LEAST_EXPONENT)

    def write(place: Index, tile: jax.Array, transposed: bool = False) -> None:
        destination = prepared.at[row, head, chunk * order.tiles + place]
        split_tiles.write(destination, tile, left, transposed=transposed)

    def write_decayed(piece: jax.Array) -> None:
        own_exponents = load_exponents(piece)
        whole_decay = jnp.exp2(own_exponents.sum(axis=0))
        store_uncoalesced(decays.at[row, head, chunk, pl.ds(piece * SIDE, SIDE)], whole_decay)
        split_tiles.store(exponents, own_exponents, transposed=True)
        q, k = load_piece(tokens.q, piece), load_piece(tokens.k, piece)
        from_start = _decay(~_from_column(_tokens() + 1), exponents)
        write(order.queries(piece), q * from_start)
        write(order.reading_keys(piece), -k * from_start)
        write(order.writing_keys(piece), k * _decay(_from_column(_tokens() + 1), exponents), transposed=True)

    def add_scores(piece: jax.Array, scores: Scores) -> Scores:
        if not tokens.decays_by_head:
            split_tiles.store(exponents, load_exponents(piece), transposed=True)
        q, k = load_piece(tokens.q, piece), load_piece(tokens.k, piece)
        if tokens.decays_by_head:
            return _add_plain_scores(scores, q, k, left, right)
        return _add_decayed_scores(scores, q, k, exponents, left, right)

    @pl.when(live > 0)
    def _() -> None:
        # In one loop these would take fewer loads, but more registers than there are.
        pl.loop(0, order.pieces)(write_decayed)
        key_scores, query_scores = lax.fori_loop(0, order.pieces, add_scores, (_zeros(), _zeros()))
        if tokens.decays_by_head:
            between = _decay_between_pairs(load_exponents(0), exponents)
            key_scores, query_scores = key_scores * between, query_scores * between
        write(order.query_scores, query_scores)
        write(order.inverse, _inverse(key_scores, load_by_head(tokens.beta.at[row, mine, head]), left, right))


def _zeros() -> jax.Array:
    return tiles.filled(SHAPE, 0)


def _tokens() -> jax.Array:
    """Each row's. The barrier keeps masks from being made before a loop, and spilled."""
    return lax.optimization_barrier(tiles.indices((CHUNK,), 0, ROWS))


def _from_column(first: jax.Array) -> jax.Array:
    """Marks each row's columns from its own first on. Constants on the left need no registers."""
    column = tiles.indices(SHAPE, 1)
    in_lane = tiles.spread(first, column, 0) - (column & tiles.LANE_BITS)
    return column & ~tiles.LANE_BITS >= lax.optimization_barrier(in_lane)


def _between(one: jax.Array, other: jax.Array) -> jax.Array:
    """From the lesser of two columns, and up to the greater."""
    return _from_column(one) ^ _from_column(other)


def _diagonal(tile: jax.Array) -> jax.Array:
    return jnp.where(_between(_tokens(), _tokens() + 1), tile, 0.0)


def _cut(level: jax.Array) -> jax.Array:
    """Where each token's run is cut into two halves of `2^level`."""
    half = 1 << level
    return _tokens() & -half | half


def _straddles_cut(level: jax.Array) -> jax.Array:
    """Pairs a token in a second half with those in its first half."""
    cut = _cut(level)
    return _between(cut - (_tokens() & 1 << level), cut)


def _decay(is_summed: jax.Array, exponents: Parts) -> jax.Array:
    """For each row, the decay over the tokens that it marks. The exponents are stored transposed."""
    ones = jnp.where(is_summed, tiles.filled(SHAPE, 1), 0.0).astype(jnp.bfloat16)
    return jnp.exp2(times_transposed(ones, exponents))


def _decay_between_pairs(by_head: jax.Array, exponents: Parts) -> jax.Array:
    """`d(j, i)` at `[i, j]`, and 0 above the diagonal."""
    split_tiles.store(exponents, jnp.where(~_from_column(_tokens()), by_head, 0.0), transposed=True)
    so_far = ~_from_column(_tokens() + 1)
    return jnp.where(so_far, _decay(so_far, exponents), 0.0)


def _add_plain_scores(scores: Scores, q: jax.Array, k: jax.Array, left: Parts, right: Parts) -> Scores:
    """Of every pair, with no decay."""
    split_tiles.store(left, q)
    split_tiles.store(right, k)
    return times_transposed(right, right, onto=scores[0]), times_transposed(left, right, onto=scores[1])


def _add_decayed_scores(
    scores: Scores, q: jax.Array, k: jax.Array, exponents: Parts, left: Parts, right: Parts
) -> Scores:
    def add_level(level: jax.Array, scores: Scores) -> Scores:
        to_cut = _decay(_between(_cut(level), _tokens() + 1), exponents)
        split_tiles.store(left, q * to_cut)
        split_tiles.store(right, k * to_cut)
        key_scores, query_scores = (
            jnp.where(_straddles_cut(level), so_far + times_transposed(rows, right), so_far)
            for so_far, rows in zip(scores, (right, left), strict=True)
        )
        return key_scores, query_scores

    own = _diagonal(tiles.spread((q * k).sum(axis=1), q, 0))
    return lax.fori_loop(0, _LEVELS, add_level, (scores[0], scores[1] + own))


def _inverse(key_scores: jax.Array, beta: jax.Array, scores: Parts, known: Parts) -> jax.Array:
    """Of `diag(1 / beta)` plus what lies below the scores' diagonal, by blocks that double in size.

    A series in powers of the scores would take fewer products, but its terms grow huge when keys repeat.
    """

    def add_level(level: jax.Array, inverse: jax.Array) -> jax.Array:
        split_tiles.store(known, inverse, transposed=True)
        product = times_transposed(split_tiles.split(inverse), scores)
        product = times_transposed(split_tiles.split(product), known)
        return jnp.where(_straddles_cut(level), -product, inverse)

    split_tiles.store(scores, key_scores, transposed=True)
    return lax.fori_loop(0, _LEVELS, add_level, _diagonal(beta))
