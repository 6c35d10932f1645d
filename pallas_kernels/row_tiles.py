"""Cuts the rows of a matmul's activations into tiles that each meet one weight matrix.

A kernel reads `tile_rows` rows of the arranged activations from the tile's first row on, and writes
them to rows `tile * tile_rows` onwards of its result. A tile may run past its expert's last row into
the next expert's. Those result rows are junk, and `restore` never picks them.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import STRIP_ROWS, Ref, whole_strips

_RUN = 128  # rows compared with one another


@dataclass(frozen=True)
class DenseTiles:
    """Consecutive tiles, all for the same weights."""

    rows: int
    tile_rows: int
    # A tile's place follows from its number, so the kernel has nothing to look up.
    tables: tuple[()] = ()

    @property
    def count(self) -> int:
        return pl.cdiv(self.rows, self.tile_rows)

    @property
    def result_rows(self) -> int:
        return self.count * self.tile_rows

    def arrange(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, whole_strips(self.rows) - self.rows), (0, 0)))

    def restore(self, result: jax.Array) -> jax.Array:
        return result[: self.rows]

    def count_in_use(self, tables: tuple[Ref, ...]) -> int:
        return self.count

    def locate(self, tables: tuple[Ref, ...], tile: jax.Array) -> tuple[int, jax.Array]:
        return 0, tile * self.tile_rows


@dataclass(frozen=True)
class ExpertTiles:
    """Rows grouped by expert. There are `count` tiles, enough for any routing; those in use come first."""

    tile_rows: int
    count: int
    # What the kernel looks up: tiles in use [1], each tile's expert [count] and its first strip [count].
    tables: tuple[jax.Array, jax.Array, jax.Array]
    sources: jax.Array  # [arranged rows]: the row of x that each one copies
    destinations: jax.Array  # [M]: each row's place in the result; past the end if it has no expert

    @property
    def result_rows(self) -> int:
        return self.count * self.tile_rows

    def arrange(self, x: jax.Array) -> jax.Array:
        return x.at[self.sources].get(mode="promise_in_bounds")

    def restore(self, result: jax.Array) -> jax.Array:
        return result.at[self.destinations].get(mode="fill", fill_value=0)

    def count_in_use(self, tables: tuple[Ref, ...]) -> jax.Array:
        return tables[0][0]

    def locate(self, tables: tuple[Ref, ...], tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Inside a kernel, return a tile's expert and its first arranged row."""
        _, tile_experts, first_strips = tables
        return tile_experts[tile], first_strips[tile] * STRIP_ROWS


RowTiles = DenseTiles | ExpertTiles


def expected_load(rows: int, expert_count: int | None = None) -> tuple[int, int]:
    """Return how many weight matrices `rows` rows may use, and how many rows a tile should have room for."""
    if expert_count is None:
        return 1, rows
    # An expert that overflows its tile is read twice, so leave room for half as many rows again as the mean.
    matrices = min(rows, expert_count)
    return matrices, min(pl.cdiv(3 * rows, 2 * matrices), rows)


def tiles_by_expert(experts: jax.Array, expert_count: int, tile_rows: int) -> ExpertTiles:
    """Tile the rows, given each one's expert. A row whose id is not in [0, expert_count) gets no tile."""
    (rows,) = experts.shape
    most_experts = min(rows, expert_count)

    def most_pieces(piece_rows: int) -> int:
        # At worst, every expert in use has a last piece with a single row in it.
        return most_experts + (rows - most_experts) // piece_rows

    tile_count = most_pieces(tile_rows)
    arranged_rows = most_pieces(STRIP_ROWS) * STRIP_ROWS

    # Rows with no expert belong to one more, which is given no room.
    has_expert = (experts >= 0) & (experts < expert_count)
    experts = jnp.where(has_expert, experts, expert_count)
    ranks, loads = _ranks_and_loads(experts, expert_count + 1)

    # Where each expert's rows start, counted in strips and in tiles.
    sizes = jnp.stack([pl.cdiv(loads, STRIP_ROWS), pl.cdiv(loads, tile_rows)])
    first_strip, first_tile = jnp.cumsum(sizes, axis=1) - sizes
    arranged = jnp.where(has_expert, first_strip[experts] * STRIP_ROWS + ranks, arranged_rows)

    tiles = jnp.arange(tile_count, dtype=jnp.int32)
    tile_experts = jnp.sum(tiles[:, None] >= first_tile[1:], axis=1, dtype=jnp.int32)
    first_strips = first_strip[tile_experts] + (tiles - first_tile[tile_experts]) * (tile_rows // STRIP_ROWS)
    return ExpertTiles(
        tile_rows=tile_rows,
        count=tile_count,
        tables=(first_tile[expert_count:], tile_experts, first_strips),
        sources=jnp.zeros(arranged_rows, jnp.int32)
        .at[arranged]
        .set(jnp.arange(rows, dtype=jnp.int32), mode="drop"),
        destinations=jnp.where(has_expert, first_tile[experts] * tile_rows + ranks, tile_count * tile_rows),
    )


def _ranks_and_loads(experts: jax.Array, expert_count: int) -> tuple[jax.Array, jax.Array]:
    """How many earlier rows have each row's expert, and how many rows each expert has.

    Counting in runs takes less than a sort, which XLA also compiles anew for every layer.
    """
    runs = jnp.pad(experts, (0, -len(experts) % _RUN), constant_values=expert_count - 1).reshape(-1, _RUN)
    is_earlier = jnp.arange(_RUN) < jnp.arange(_RUN)[:, None]
    in_own_run = jnp.sum((runs[..., None] == runs[:, None]) & is_earlier, axis=2, dtype=jnp.int32)
    loads = jnp.sum(runs[:, None] == jnp.arange(expert_count)[:, None], axis=2, dtype=jnp.int32)
    so_far = jnp.cumsum(loads, axis=0)
    ranks = in_own_run + jnp.take_along_axis(so_far - loads, runs, axis=1, mode="promise_in_bounds")
    return ranks.ravel()[: len(experts)], so_far[-1]
