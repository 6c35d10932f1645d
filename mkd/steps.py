"""The pure step functions: check the table, run the decoder and choose tokens, then commit the stamps.

They can go inside your own `jax.jit`. Donate the cache, or each step copies it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec

from mkd.base import jax_settings, naming
from mkd.cache.check import Verdict, check, commit
from mkd.cache.kv_cache import Cache, abstract_cache, allocate, cache_specs
from mkd.cache.split_check import PAGE_IDS_SPEC, axes_checked, page_ids_of, with_shards
from mkd.cache.table import NON_FINITE, NONE, PageTable, RowFaults
from mkd.config import Phase
from mkd.errors import OptionError
from mkd.formats.pages import Slots
from mkd.model import state
from mkd.model.context import Notes, layer_contexts
from mkd.model.decoder import forward
from mkd.model.sampler import Sampler, sample
from mkd.model.sealing import choices_word, sealed_receipts, settings_word
from mkd.model.steering import BatchSteering, steered
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import ALL_AXES, per_device


class Updates(struct.PyTreeNode):
    """What a step of several tokens has yet to do to recurrent state, for those of them that stand."""

    slots: Slots
    logs: tuple[state.Log, ...]  # by layer


UPDATES_SPEC = Updates(PartitionSpec(), PartitionSpec(None, None, ALL_AXES))  # type: ignore[arg-type]


class StepOutput(struct.PyTreeNode):
    """What a step gives, beside the updated cache.

    Where a decode step was given several tokens a row, the first three have an axis for them after the rows.
    """

    tokens: Array  # int32 [rows]: -1 for a faulted or empty row, and after a token that did not stand
    logprobs: Array  # float32 [rows]
    logits: Array  # float32 [rows, vocab]
    faults: RowFaults
    saturated: Array  # int32 []: KV values clipped to their format's range
    receipts: Array  # uint32 [rows, 5]: the last token's page, its generation, digest and length, and a seal
    notes: tuple[Notes, ...] = ()  # by layer, for `mkd.inspect`
    states: Array | None = None  # float32 [rows, T, width], for a drafter
    updates: Updates | None = None  # which `decode_step` has applied, and `step` leaves to `settle`


@jax_settings.traceable
def new_cache(weights: Weights, pages: int | Sequence[int], page_size: int = 64, *, slots: int = 8) -> Cache:
    """An empty pool in the KV format, and on the devices, of `weights`.

    `pages` is for every cache group, or a list with a number for each, as in `weights.setup.cache_groups`.
    Without a list, recurrent layers get so many `slots`, each of which holds one sequence's state.
    """
    groups, ways = len(weights.setup.cache_groups), weights.setup.token_ways
    counts = pages
    if not isinstance(counts, Sequence):
        counts = [slots if group.is_recurrent else counts for group in weights.setup.cache_groups]
    if len(counts) != groups:
        raise OptionError(f"pages has {len(counts)} numbers, but the model's cache groups are {groups}")
    for count, group in zip(counts, weights.setup.cache_groups, strict=True):
        if count % ways and not group.is_recurrent:
            raise OptionError(f"{count} pages cannot be split evenly over {ways} devices")
    return allocate(abstract_cache(weights.setup, counts, page_size, dict(weights.kv_scales)))


@jax_settings.traceable
def prefill_step(
    weights: Weights,
    cache: Cache,
    table: PageTable,
    tokens: Array,
    sampler: Sampler | None = None,
    *,
    integrity: str = "full",
    every_position: bool = False,
) -> tuple[Cache, StepOutput]:
    """Add the first `table.counts[r]` of `tokens[r]` to each row r, and predict the next token.

    With `every_position` the logits are [rows, T, vocab].
    """
    tokens = jnp.asarray(tokens, jnp.int32)
    cache, output = step(
        weights, cache, table, tokens, sampler, "prefill", integrity, every_position=every_position
    )
    return cache, _only_choice(output)


@jax_settings.traceable
def decode_step(
    weights: Weights,
    cache: Cache,
    table: PageTable,
    tokens: Array,
    sampler: Sampler | None = None,
    *,
    integrity: str = "full",
) -> tuple[Cache, StepOutput]:
    """Add `tokens[r]` to each row r whose count is 1, and predict the next token.

    With `tokens` [rows, T], a row runs its first `table.counts[r]`, and a token is chosen after each. The
    first stands, and each later one while it is what was chosen before it. Only those that stand are cached.
    """
    tokens = jnp.asarray(tokens, jnp.int32)
    if tokens.ndim != 1:
        cache, output = step(weights, cache, table, tokens, sampler, "decode", integrity, every_position=True)
        if output.updates:
            cache = settle(weights.setup, cache, output.updates, output.tokens)
        return cache, output.replace(updates=None)
    cache, output = step(weights, cache, table, tokens[:, None], sampler, "decode", integrity)
    return cache, _only_choice(output)


def step(
    weights: Weights,
    cache: Cache,
    table: PageTable,
    tokens: Array,
    sampler: Sampler | None,
    phase: Phase,
    integrity: str,
    *,
    every_position: bool = False,
    noted: Collection[str] = (),
    wants_logits: Array | None = None,
    taps: Sequence[int] = (),
) -> tuple[Cache, StepOutput]:
    """Tokens and log-probabilities are [rows, choices]: one choice in prefill, and one a token in decode.

    The logits have an axis for positions only with several choices or `every_position`. An axis of one would
    make XLA copy them.

    `noted` names notes to return. They must be ones that are the same on every device. `wants_logits`,
    bool [rows], marks the rows whose receipts are also to seal their logits. `taps` says which states
    a drafter reads. If the output has `updates`, the cache must go through `settle` before another step.
    """
    setup, whole = weights.setup, PartitionSpec()
    _require_fitting(weights, cache, table, tokens, sampler, phase)
    rows, chunk = tokens.shape
    has_updates = logs_updates(setup, phase, chunk)

    def on_device(
        weights: Weights,
        cache: Cache,
        page_ids: Sequence[Array] | None,
        table: PageTable,
        tokens: Array,
        sampler: Sampler | None,
        wants_logits: Array | None,
    ) -> tuple[Cache, StepOutput, Updates | None]:
        # Check.
        across = axes_checked(setup)
        verdict = check(table, cache.stamps, cache.groups, chunk, cache.page_size, integrity, across=across)
        verdict, shards = with_shards(verdict, cache, page_ids, setup)

        # Run.
        contexts = layer_contexts(
            setup, verdict.tables, shards, takes_notes=bool(noted), logs_updates=has_updates
        )
        at_every_token = every_position or (phase == "decode" and chunk > 1)
        layers, logits, saturated, notes, states = forward(
            weights, cache.layers, contexts, tokens, every_position=at_every_token, taps=taps
        )
        layers, logs = state.without_logs(layers)
        updates = Updates(slots, logs) if has_updates and (slots := verdict.tables[-1].slots) else None
        deciding = logits.reshape(-1, logits.shape[-1])
        if phase == "prefill" and at_every_token:
            deciding = logits[jnp.arange(len(logits)), jnp.maximum(verdict.tables[0].rows.counts - 1, 0)]

        # Choose, and commit.
        stamps, output = _choose_and_commit(
            verdict, cache.stamps, tokens, deciding, sampler, None, wants_logits, phase, setup, integrity
        )
        kept = tuple({name: one[name] for name in noted if name in one} for one in notes if one)
        output = output.replace(logits=logits, saturated=saturated, notes=kept, states=states)
        return cache.replace(layers=layers, stamps=stamps), output, updates

    def on_device_padded(
        weights: Weights, cache: Cache, page_ids: Any, *by_row: Any
    ) -> tuple[Cache, StepOutput, None]:
        padding = (0, setup.backend.traits.fewest_rows - rows)
        padded = jax.tree.map(lambda array: jnp.pad(array, [padding] + [(0, 0)] * (array.ndim - 1)), by_row)
        cache, output, _ = on_device(weights, cache, page_ids, *padded)
        return cache, jax.tree.map(lambda array: array[:rows] if array.ndim else array, output), None

    specs = cache_specs(setup, cache.page_size)
    in_specs = (weights.partition_specs(), specs, PAGE_IDS_SPEC, whole, whole, whole, whole)
    is_short = phase == "decode" and chunk == 1 and rows < setup.backend.traits.fewest_rows
    out_specs = specs, whole, UPDATES_SPEC if has_updates else None
    run = per_device(on_device_padded if is_short else on_device, setup.mesh, in_specs, out_specs)
    sampler, page_ids = sampler and sampler.in_own_dtypes(), page_ids_of(cache, setup, integrity)
    cache, output, updates = run(
        weights, cache, page_ids, table.in_own_dtypes(), tokens, sampler, wants_logits
    )
    return cache, output.replace(updates=updates)


def logs_updates(setup: Setup, phase: Phase, chunk: int) -> bool:
    """Whether a step with so many tokens in a row could otherwise leave state that no token stands for."""
    return phase == "decode" and chunk > 1 and bool(setup.config.recurrent_layers)


def settle(setup: Setup, cache: Cache, updates: Updates, chosen: Array) -> Cache:
    """Apply a step's updates to recurrent state, as far as its tokens stood. `chosen` are its tokens."""

    def on_device(cache: Cache, updates: Updates, chosen: Array) -> Cache:
        slots = updates.slots._replace(counts=(chosen >= 0).sum(1, dtype=jnp.int32))
        layers = tuple(
            state.settle(cached, log, slots) if log else cached
            for cached, log in zip(cache.layers, updates.logs, strict=True)
        )
        return cache.replace(layers=layers)

    specs = cache_specs(setup, cache.page_size)
    return per_device(on_device, setup.mesh, (specs, UPDATES_SPEC, PartitionSpec()), specs)(
        cache, updates, chosen
    )


def choose_again(
    setup: Setup,
    stamps: Sequence[Array],
    page_size: int,
    table: PageTable,
    tokens: Array,
    sampler: Sampler,
    steering: BatchSteering,
    first: StepOutput,
    integrity: str,
    wants_logits: Array,
) -> tuple[tuple[Array, ...], StepOutput]:
    """The stamps and output of a step that is steered, from the `stamps` before it and its `first` output.

    A grammar's mask depends on the token before. As a part of its own, steering can wait for that token while
    the layers run.
    """

    def on_device(
        stamps: Sequence[Array],
        table: PageTable,
        tokens: Array,
        sampler: Sampler,
        steering: BatchSteering,
        first: StepOutput,
        wants_logits: Array,
    ) -> tuple[tuple[Array, ...], StepOutput]:
        verdict = check(table, stamps, setup.cache_groups, tokens.shape[1], page_size, integrity)
        is_sound = verdict.is_sound & (first.faults.codes == NONE)[:, None]
        verdict = verdict._replace(faults=first.faults.then(verdict.faults), is_sound=is_sound)
        deciding = first.logits.reshape(-1, first.logits.shape[-1])
        stamps, output = _choose_and_commit(
            verdict, stamps, tokens, deciding, sampler, steering, wants_logits, setup.phase, setup, integrity
        )
        return stamps, output.replace(saturated=first.saturated)

    run = per_device(on_device, setup.mesh, PartitionSpec(), PartitionSpec())
    return run(stamps, table, tokens, sampler, steering, first, wants_logits)


def _choose_and_commit(
    verdict: Verdict,
    stamps: Sequence[Array],
    tokens: Array,
    logits: Array,
    sampler: Sampler | None,
    steering: BatchSteering | None,
    wants_logits: Array | None,
    phase: Phase,
    setup: Setup,
    integrity: str,
) -> tuple[tuple[Array, ...], StepOutput]:
    """From logits [rows * choices, vocab]."""
    checked, page_size = verdict.tables[0].rows, verdict.entries[0].page_size
    if phase == "decode":
        chosen, logprobs = _choose(logits, checked.starts + 1, tokens[:, 1:], sampler, steering, setup)
        counts = checked.counts
        if steering is not None:
            counts = jnp.where(steering.choices > 0, jnp.minimum(counts, steering.choices), counts)
        is_kept = _standing(tokens, chosen, counts)
        standing = is_kept.sum(1, dtype=jnp.int32)
    else:
        position = checked.starts + checked.counts
        chosen, logprobs = _choose(logits, position, tokens[:, :0], sampler, steering, setup)
        is_kept, standing = checked.counts[:, None] > 0, checked.counts

    stamps = commit(verdict, stamps, tokens, standing, phase, integrity)
    choices = choices_word(chosen, logprobs, logits, is_kept, sampler, wants_logits, steering)
    receipts = sealed_receipts(checked, standing, stamps[0], page_size, settings_word(sampler), choices)
    faults = verdict.faults.blaming((is_kept & ~jnp.isfinite(logprobs)).any(1), NON_FINITE)
    chosen = jnp.where(is_kept & (faults.codes == NONE)[:, None], chosen, -1)
    return stamps, StepOutput(chosen, logprobs, logits, faults, jnp.int32(0), receipts)


def _require_fitting(
    weights: Weights, cache: Cache, table: PageTable, tokens: Array, sampler: Sampler | None, phase: Phase
) -> None:
    if any(matrix.gradient_path is not None for _, matrix in weights.matrices()):
        raise OptionError(f"no gradient passes through quantised weights in {phase}_step; use mkd.forward")
    if tokens.ndim != 2 or len(tokens) != len(table.pages):
        raise ValueError(f"{phase}_step got tokens that do not match a table of {len(table.pages)} rows")
    if cache.groups != weights.setup.cache_groups:
        raise ValueError(f"{phase}_step got a cache that was made for other layers, windows or kv_recent")
    choices = tokens.shape[1] if phase == "decode" else 1
    if sampler is not None and (shape := jnp.shape(sampler.forced))[1:] not in ((), (choices,)):
        raise ValueError(
            f"{phase}_step chooses {choices} tokens for a row, but the sampler's forced is {shape}"
        )


@naming.operation("sampling")
def _choose(
    logits: Array,
    first_position: Array,
    drafts: Array,
    sampler: Sampler | None,
    steering: BatchSteering | None,
    setup: Setup,
) -> tuple[Array, Array]:
    """From logits [rows * choices, vocab], tokens and their log-probabilities, each [rows, choices]."""
    rows = len(first_position)
    choices = len(logits) // rows
    positions = first_position[:, None] + jnp.arange(choices)
    scores = None
    if sampler is not None and steering is not None:
        by_choice = logits.reshape(rows, choices, -1)
        scores = steered(by_choice, drafts, steering, sampler.temperature).reshape(logits.shape)
    sampler = sampler and sampler.for_each_choice(choices)
    sampled = sample(logits, sampler, positions.ravel(), setup.backend.row_sum, scores)
    # The barrier keeps XLA from computing a log-probability twice, in ways that might round apart.
    tokens, logprobs = lax.optimization_barrier(sampled)
    return tokens.reshape(rows, choices), logprobs.reshape(rows, choices)


def _standing(tokens: Array, chosen: Array, counts: Array) -> Array:
    """bool [rows, T]: each row's tokens before the first that is not what was chosen for its place."""
    places = jnp.arange(tokens.shape[1])
    differs = (places > 0) & (tokens != jnp.roll(chosen, 1, axis=1))
    first_to_differ = jnp.where(differs, places, len(places)).min(1)
    return places < jnp.minimum(first_to_differ, counts)[:, None]


def _only_choice(output: StepOutput) -> StepOutput:
    return output.replace(tokens=output.tokens[:, 0], logprobs=output.logprobs[:, 0])
