"""Sinkhorn's normalisation of one small matrix for each token, for which XLA takes a launch a sweep."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import vectors
from pallas_kernels.launch import (
    EXACT_PARAMS,
    Ref,
    Unsupported,
    describe,
    entry_point,
    kernel,
    store_uncoalesced,
)

_LARGEST_SIDE = 8  # a thread holds its token's whole matrix in registers

Entries = list[list[jax.Array]]  # by row and column, each for a block's tokens


@entry_point("iterations", "eps")
def sinkhorn(logits: jax.Array, *, iterations: int, eps: float, interpret: bool = False) -> jax.Array:
    """Of float32 `[tokens, n, n]`: each row's softmax, and then columns and rows in turn scaled to sum to 1.

    The softmax counts as the first iteration's sweep of rows. `eps` is added to it, and to every later sum.
    """
    tokens, side = logits.shape[0], logits.shape[-1]
    if logits.shape != (tokens, side, side) or side > _LARGEST_SIDE or logits.dtype != jnp.float32:
        raise Unsupported(
            f"sinkhorn takes square float32 matrices of up to {_LARGEST_SIDE} rows, got {describe(logits)}"
        )

    def by_rows(matrix: Entries) -> Entries:
        return [_scaled(row, eps) for row in matrix]

    def by_columns(matrix: Entries) -> Entries:
        return _transposed(by_rows(_transposed(matrix)))

    def normalise(given: Ref, results: Ref) -> None:
        own = pl.ds(lax.axis_index("block") * vectors.THREADS, vectors.THREADS)
        rows = [[vectors.load_wide(given.at[i, j, own]) for j in range(side)] for i in range(side)]
        matrix = by_columns([[share + eps for share in _softmax(row)] for row in rows])
        matrix = lax.fori_loop(1, iterations, lambda _, matrix: by_columns(by_rows(matrix)), matrix)
        for i, row in enumerate(matrix):
            for j, entry in enumerate(row):
                store_uncoalesced(results.at[i, j, own], entry)

    by_entry = jnp.pad(jnp.moveaxis(logits, 0, -1), [(0, 0), (0, 0), (0, -tokens % vectors.THREADS)])
    results = kernel(
        normalise,
        out_type=jax.ShapeDtypeStruct(by_entry.shape, jnp.float32),
        grid=(pl.cdiv(tokens, vectors.THREADS),),
        grid_names=("block",),
        compiler_params=EXACT_PARAMS,
    )(by_entry)
    return jnp.moveaxis(results[..., :tokens], -1, 0)


def _softmax(row: list[jax.Array]) -> list[jax.Array]:
    peak = functools.reduce(jnp.maximum, row)
    return _scaled([jnp.exp(entry - peak) for entry in row], 0)


def _scaled(row: list[jax.Array], eps: float) -> list[jax.Array]:
    factor = 1 / (functools.reduce(jnp.add, row) + eps)
    return [entry * factor for entry in row]


def _transposed(matrix: Entries) -> Entries:
    return list(map(list, zip(*matrix, strict=True)))
