"""What the check adds for a pool that is split by tokens: each device's shards, and that they add up."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from mkd.cache.check import Verdict
from mkd.cache.kv_cache import Cache
from mkd.cache.shards import Shard, misplaced_rows, shard_of, without_rows
from mkd.cache.table import SHARE
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import ALL_AXES, KV_AXIS, REPEAT_AXIS

PAGE_IDS_SPEC = PartitionSpec(REPEAT_AXIS)  # as the pages are split


def axes_checked(setup: Setup) -> tuple[str, ...]:
    """Across which devices pool what they find in their stamps."""
    return ALL_AXES if setup.token_ways > 1 else ()


def page_ids_of(cache: Cache, setup: Setup, integrity: str) -> list[Array] | None:
    """For each cache group of pages, if its shards are to be checked."""
    if setup.token_ways == 1 or integrity == "off":
        return None
    return [jnp.arange(len(stamps)) for stamps in _split_stamps(cache)]


def _split_stamps(cache: Cache) -> list[Array]:
    """Recurrent state, which is the last group, is always split by heads."""
    return [
        stamps for stamps, group in zip(cache.stamps, cache.groups, strict=True) if not group.is_recurrent
    ]


def with_shards(
    verdict: Verdict, cache: Cache, page_ids: Sequence[Array] | None, setup: Setup
) -> tuple[Verdict, list[Shard]]:
    """This device's shard of each cache group of pages, or none if the pool is whole.

    A row whose pages some device mistakes is faulted. It reads and writes none, and keeps its stamps.
    """
    if setup.token_ways == 1:
        return verdict, []
    counts = [len(stamps) // setup.token_ways for stamps in _split_stamps(cache)]
    tables = verdict.tables[: len(counts)]
    shards = [
        shard_of(table, lax.axis_index(REPEAT_AXIS) * count, count, cache.page_size)
        for table, count in zip(tables, counts, strict=True)
    ]
    if page_ids is None:
        return verdict, shards
    is_misplaced = jnp.zeros(len(verdict.is_sound), bool)
    for shard, table, ids in zip(shards, tables, page_ids, strict=True):
        is_misplaced |= misplaced_rows(
            shard, table, ids, cache.page_size, ALL_AXES, setup.mesh.shape[KV_AXIS]
        )
    sound_shards = [
        without_rows(shard, is_misplaced, len(ids))._replace(page_ids=ids)
        for shard, ids in zip(shards, page_ids, strict=True)
    ]
    faults = verdict.faults.blaming(is_misplaced, SHARE)
    return verdict._replace(faults=faults, is_sound=verdict.is_sound & ~is_misplaced[:, None]), sound_shards
