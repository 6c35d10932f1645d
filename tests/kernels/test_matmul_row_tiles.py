import tests.kernels.harness  # noqa: F401  # isort: skip

import jax
import numpy as np
import pytest

from pallas_kernels.row_tiles import STRIP_ROWS, tiles_by_expert

ROWS, EXPERTS = 70, 6


def routings():
    rng = np.random.default_rng(0)
    yield np.full(ROWS, -1)
    yield np.full(ROWS, EXPERTS - 1)
    # The most tiles there can be: each expert ends on a piece with one row.
    yield np.concatenate([np.arange(EXPERTS), np.zeros(ROWS - EXPERTS)])
    for _ in range(50):
        yield rng.choice(np.arange(-1, EXPERTS + 1), ROWS, p=rng.dirichlet(np.full(EXPERTS + 2, 0.4)))


@pytest.mark.parametrize("tile_rows", [8, 32])
def test_each_row_meets_its_own_expert_and_no_tile_is_wasted(tile_rows):
    @jax.jit
    def plan(experts):
        tiles = tiles_by_expert(experts, EXPERTS, tile_rows)
        return tiles.tables, tiles.sources, tiles.destinations

    for experts in routings():
        experts = experts.astype(np.int32)
        ((in_use,), tile_experts, first_strips), sources, destinations = jax.device_get(plan(experts))
        routed = (experts >= 0) & (experts < EXPERTS)
        tile, offset = np.divmod(destinations[routed], tile_rows)

        assert set(tile) == set(range(in_use))
        assert in_use == np.ceil(np.bincount(experts[routed]) / tile_rows).sum()
        np.testing.assert_array_equal(tile_experts[tile], experts[routed])
        np.testing.assert_array_equal(
            sources[first_strips[tile] * STRIP_ROWS + offset], np.flatnonzero(routed)
        )
        assert (destinations[~routed] >= len(tile_experts) * tile_rows).all()
