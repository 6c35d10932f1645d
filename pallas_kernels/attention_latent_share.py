"""Latent attention in decode over one GPU's shard of a cache that is split by tokens.

Every GPU's heads attend here, which fills the 64 query rows of the latent kernel. Queries arrive by GPU from
an all-gather, and results leave by GPU for an all-to-all. One small kernel on each side converts between that
order and the latent kernel's, while it rounds the queries or merges the splits. XLA would take several.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import attention_operands as operands
from pallas_kernels import attention_tiles as tiles
from pallas_kernels.attention_causal import TILE_QUERIES, run_blocks
from pallas_kernels.attention_latent import latent_kernel, query_multiple
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.attention_splits import MERGED_WIDTH, merge_into
from pallas_kernels.launch import LANE_PARAMS, Ref, interpret_params, store_uncoalesced

_COLUMNS = 8  # heads in a block of the two small kernels


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "splits", "interpret"))
def latent_share_attention(
    q: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float,
    value_width: int = 512,
    splits: int | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """As `latent_attention`, for `q` of `[gpus, rows, heads of each, width]`.

    Returns:
        The outputs, `[gpus, rows, heads of each, value_width]`, and the log of each head's sum of
        exponentials. Both are float32. An empty row gives zeros, and a log below -1e29.
    """
    operands.check_queries(q, "gpus, rows, heads, width")
    operands.check_latent_pages(q, pages, value_width)
    gpus, rows, heads, _ = q.shape
    operands.check_indices(rows, ndim=2, table=table)
    operands.check_indices(rows, ndim=1, lengths=lengths)
    q = jnp.pad(q.astype(jnp.float32), ((0, 0), (0, 0), (0, -heads % _COLUMNS), (0, 0)))
    lengths = jnp.clip(lengths, 0, table.shape[1] * PAGE_TOKENS)
    queries, factors = _listed_queries(q, operands.compute_dtype(pages), scale, interpret)
    inputs = queries, factors, (pages,), table, lengths - 1, jnp.ones_like(lengths)
    kernel = latent_kernel(pages, value_width, interpret)
    partials = run_blocks(kernel, inputs, 1, gpus * q.shape[2], splits, interpret)
    mixed, logsumexps = plgpu.kernel(
        _merge_by_gpu,
        out_type=(
            jax.ShapeDtypeStruct((*q.shape[:3], value_width), jnp.float32),
            jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
        ),
        grid=(value_width // MERGED_WIDTH, gpus * q.shape[2] // _COLUMNS, rows),
        grid_names=("value_piece", "head_group", "merged_row"),
        kernel_name="merge_by_gpu",
        compiler_params=LANE_PARAMS,
        interpret=interpret_params(interpret),
    )(*partials, lengths)
    return mixed[:, :, :heads], logsumexps[:, :, :heads]


def _listed_queries(
    q: jax.Array, dtype: jnp.dtype, scale: float, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """What `prepare_queries` gives, but that the padding, which the latent kernel masks, is not written."""
    gpus, rows, heads, width = q.shape
    count = gpus * heads
    return plgpu.kernel(
        functools.partial(_list_queries, scale),
        out_type=(
            jax.ShapeDtypeStruct((rows, 1, count + -count % query_multiple(count), width), dtype),
            jax.ShapeDtypeStruct((rows, 1, count + -count % TILE_QUERIES), jnp.float32),
        ),
        grid=(count // _COLUMNS, rows),
        grid_names=("head_group", "query_row"),
        kernel_name="list_queries",
        compiler_params=LANE_PARAMS,
        interpret=interpret_params(interpret),
    )(q)


def _own_heads(heads_of_each: int) -> tuple[pl.Slice, jax.Array, pl.Slice]:
    """This block's heads in the list of all, and then their GPU and their place among that GPU's."""
    group, groups_of_each = lax.axis_index("head_group"), heads_of_each // _COLUMNS
    among_own = pl.ds(lax.rem(group, groups_of_each) * _COLUMNS, _COLUMNS)
    return pl.ds(group * _COLUMNS, _COLUMNS), lax.div(group, groups_of_each), among_own


def _list_queries(scale: float, q: Ref, queries: Ref, factors: Ref) -> None:
    row, (listed, gpu, heads) = lax.axis_index("query_row"), _own_heads(q.shape[2])
    rounded, factor = tiles.round_queries(q.at[gpu, row, heads], queries.dtype)
    store_uncoalesced(queries.at[row, 0, listed].transpose((1, 0)), rounded)
    store_uncoalesced(factors.at[row, 0, listed], factor * (scale * operands.LOG2_E))


def _merge_by_gpu(outputs: Ref, logsumexps: Ref, lengths: Ref, merged: Ref, merged_logsumexps: Ref) -> None:
    piece, row = lax.axis_index("value_piece"), lax.axis_index("merged_row")
    (listed, gpu, heads), splits = _own_heads(merged.shape[2]), outputs.shape[1]
    values = pl.ds(piece * MERGED_WIDTH, MERGED_WIDTH)
    # Only the first few splits of a short row have pages; see `split_pages`.
    pages = tiles.divide_up(lengths[row], PAGE_TOKENS)
    pages_each = jnp.maximum(tiles.divide_up(pages, splits), 1)
    count = lax.div(pages + pages_each - 1, pages_each)

    def load(split: jax.Array) -> tuple[jax.Array, Ref]:
        output = tiles.load_transposed(outputs.at[row, split, 0, listed, values])
        return plgpu.layout_cast(output, tiles.WGMMA), logsumexps.at[row, split, 0, listed]

    merge_into(merged.at[gpu, row, heads], merged_logsumexps.at[gpu, row, heads], piece, load, count, splits)
