"""What a drafter on the device does after its target's step: check its own pages, run, draft, and commit.

A slot of its cache holds the target's state at that position with the token that follows. So it caches the
same positions as its target. Drafts write past those, and are never committed.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from mkd.cache.check import Verdict, check, commit, part_of
from mkd.cache.kv_cache import Cache, cache_specs
from mkd.cache.split_check import PAGE_IDS_SPEC, axes_checked, page_ids_of, with_shards
from mkd.cache.table import PageTable, RowFaults
from mkd.config import Mtp
from mkd.model import drafter
from mkd.model.context import Context, layer_contexts
from mkd.model.drafter import Drafted
from mkd.model.sampler import Sampler, sample
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import ALL_AXES, per_device


class DraftOutput(NamedTuple):
    """What a drafter gives, beside its updated cache."""

    tokens: Array  # int32 [rows, drafts]: those that it expects after the last that its target chose
    logits: tuple[Array, ...]  # float32 [rows, vocab], for each draft
    faults: RowFaults
    saturated: Array


def draft_step(
    weights: Weights,
    borrowed: Mapping[str, Any],
    cache: Cache,
    table: PageTable,
    tokens: Array,
    chosen: Array,
    states: Array,
    sampler: Sampler,
    drafts: int,
    integrity: str,
) -> tuple[Cache, DraftOutput]:
    """The table, tokens and sampler are those of the target's step, which gave `chosen` and `states`.

    `borrowed` has the target's embedding and head. With no `drafts`, only the cache is kept up.
    """
    setup, whole = weights.setup, PartitionSpec()
    (rows, chunk), later = tokens.shape, max(drafts - 1, 0)

    def on_device(
        weights: Weights,
        borrowed: Mapping[str, Any],
        cache: Cache,
        page_ids: Sequence[Array] | None,
        by_row: tuple[PageTable, Array, Array, Array, Sampler],
    ) -> tuple[Cache, DraftOutput]:
        table, tokens, chosen, states, sampler = by_row
        outer, (layer,), (cached,) = {**weights.outer, **borrowed}, weights.layers, cache.layers
        standing, next_tokens = _what_stood(table, tokens, chosen, setup)

        # Check.
        spare = jnp.clip(table.room(cache.page_size) - standing, 0, later)
        table, across = (
            table.replace(counts=jnp.where(standing > 0, standing + spare, 0)),
            axes_checked(setup),
        )
        verdict = check(
            table, cache.stamps, cache.groups, chunk + later, cache.page_size, integrity, across=across
        )

        def for_pass(verdict: Verdict, skipped: Array, counts: Array, chunk: int) -> tuple[Verdict, Context]:
            part, shards = with_shards(part_of(verdict, skipped, counts, chunk), cache, page_ids, setup)
            return part._replace(tables=verdict.tables), layer_contexts(setup, part.tables, shards)[0]

        # Run the tokens that stood, and then each draft but the last.
        verdict, context = for_pass(verdict, jnp.zeros_like(standing), standing, chunk)
        states = drafter.first_states(states.reshape(rows * chunk, -1), outer, context)
        drafted, cached, saturated = drafter.run(
            states, next_tokens.ravel(), None, outer, layer, cached, context
        )
        drafted = _of_last_tokens(drafted, jnp.arange(rows) * chunk + jnp.maximum(standing - 1, 0))
        guesses, logits = jnp.zeros((rows, 0), jnp.int32), []
        sampler = sampler.replace(forced=jnp.full(rows, -1, jnp.int32))
        for index in range(drafts):
            if index:
                verdict, context = for_pass(verdict, standing + index - 1, jnp.ones_like(standing), 1)
                context = _for_later_drafts(context)
                drafted, cached, _ = drafter.run(
                    drafted.state, guesses[:, -1], drafted.selection, outer, layer, cached, context
                )
            logits.append(drafter.head(drafted.normed, outer, context))
            position = table.starts + standing + 1 + index
            guess, _ = sample(logits[-1], sampler, position, setup.backend.row_sum)
            guesses = jnp.concatenate([guesses, guess[:, None]], axis=1)

        # Commit.
        padded = jnp.pad(tokens, ((0, 0), (0, later)))
        stamps = commit(verdict, cache.stamps, padded, standing, setup.phase, integrity)
        output = DraftOutput(guesses, tuple(logits), verdict.faults, saturated)
        return cache.replace(layers=(cached,), stamps=stamps), output

    specs = cache_specs(setup, cache.page_size)
    in_specs = (weights.partition_specs(), PartitionSpec(ALL_AXES), specs, PAGE_IDS_SPEC, whole)
    run = per_device(on_device, setup.mesh, in_specs, (specs, whole))
    page_ids = page_ids_of(cache, setup, integrity)
    return run(weights, borrowed, cache, page_ids, (table, tokens, chosen, states, sampler))


def _what_stood(table: PageTable, tokens: Array, chosen: Array, setup: Setup) -> tuple[Array, Array]:
    """How many of each row's tokens, and the token after each."""
    if setup.phase == "decode":
        return (chosen >= 0).sum(1, dtype=jnp.int32), chosen
    is_last = jnp.arange(tokens.shape[1]) == table.counts[:, None] - 1
    return jnp.where(chosen[:, 0] >= 0, table.counts, 0), jnp.where(is_last, chosen, jnp.roll(tokens, -1, 1))


def _of_last_tokens(drafted: Drafted, indices: Array) -> Drafted:
    if drafted.selection:  # a later draft that reuses it does not select its own token
        drafted = drafted._replace(selection=drafted.selection._replace(has_all=None))
    return jax.tree.map(lambda by_token: by_token[indices], drafted)


def _for_later_drafts(context: Context) -> Context:
    shape, layer = context.setup.config.drafter, context.layer_config
    if not (isinstance(shape, Mtp) and shape.reuses_selection and layer.indexer):
        return context
    attention: Any = layer.attention
    attention = dataclasses.replace(attention, reuses_selection=True)
    return context.replace(layer_config=dataclasses.replace(layer, attention=attention))
