"""The pure step functions: check the table, run the decoder, choose a token.

They can go inside your own `jax.jit`. Donate the cache, or each step copies it.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec

from mkd.backends import Backend
from mkd.base import jax_settings
from mkd.cache.check import Verdict, check
from mkd.cache.kv_cache import Cache, abstract_cache, allocate, cache_specs
from mkd.cache.receipt import NOT_FORCED, Receipt, draw_word, logits_word, seal
from mkd.cache.shards import misplaced_rows, without_rows
from mkd.cache.table import NON_FINITE, NONE, SHARE, PageTable, RowFaults, Stamps
from mkd.config import Phase
from mkd.errors import OptionError
from mkd.model.context import Context, Notes
from mkd.model.decoder import forward
from mkd.model.sampler import Sampler, sample
from mkd.model.weights import Weights
from mkd.phase.sharding import ALL_AXES, KV_AXIS, REPEAT_AXIS, per_device


class StepOutput(struct.PyTreeNode):
    """What a step gives for each row, beside the updated cache."""

    tokens: Array  # int32 [rows]: -1 for a faulted or empty row
    logprobs: Array  # float32 [rows]
    logits: Array  # float32 [rows, vocab], after each row's last token
    faults: RowFaults
    saturated: Array  # int32 []: KV values clipped to their format's range
    receipts: Array  # uint32 [rows, 5]: the page written last, its generation, digest and length, and a seal
    notes: tuple[Notes, ...] = ()  # by layer, for `mkd.inspect`


@jax_settings.traceable
def new_cache(weights: Weights, pages: int, page_size: int = 64) -> Cache:
    """An empty pool in the KV format, and on the devices, of `weights`."""
    if pages % (ways := weights.setup.token_ways):
        raise OptionError(f"{pages} pages cannot be split evenly over {ways} devices")
    return allocate(abstract_cache(weights.setup, pages, page_size, dict(weights.kv_scales)))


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

    With `every_position` the logits are [rows, T, vocab], as checking a draft needs.
    """
    tokens = jnp.asarray(tokens, jnp.int32)
    return step(weights, cache, table, tokens, sampler, "prefill", integrity, every_position=every_position)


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
    """Add `tokens[r]` to each row r whose count is 1, and predict the next token."""
    return step(weights, cache, table, jnp.asarray(tokens, jnp.int32)[:, None], sampler, "decode", integrity)


def _choose_tokens(
    logits: Array, receipts: Array, sampler: Sampler | None, wants_logits: Array | None, backend: Backend
) -> tuple[Array, Array, Array]:
    """Each row's token and its log-probability, and the receipts sealed with them."""
    receipt = Receipt(*receipts.T)
    # The barrier keeps XLA from computing a log-probability twice, in ways that might round apart.
    tokens, logprobs = lax.optimization_barrier(
        sample(logits, sampler, receipt.length.astype(jnp.int32), backend.row_sum)
    )
    draw, forced = jnp.uint32(0), jnp.uint32(NOT_FORCED)
    if sampler is not None:
        forced = _bits(sampler.forced)
        if sampler.draws:
            settings = map(_bits, (sampler.temperature, sampler.top_p, sampler.top_k))
            draw = jnp.where(sampler.temperature > 0, draw_word(*settings, *sampler.seed.T), 0)
    of_logits = 0 if wants_logits is None else _logits_words(logits, wants_logits)
    sealed = receipt._replace(
        seal=seal(receipt.page, receipt.digest, draw, forced, _bits(tokens), _bits(logprobs), of_logits)
    )
    return tokens, logprobs, jnp.stack(sealed, axis=-1)


def _logits_words(logits: Array, wants_logits: Array) -> Array:
    """A step in which no row wants its logits does not read them again."""

    def words() -> Array:
        ids = jnp.arange(logits.shape[1], dtype=jnp.uint32)
        return jnp.where(wants_logits, logits_word(_bits(logits), ids[None]), 0)

    return lax.cond(wants_logits.any(), words, lambda: jnp.zeros(len(logits), jnp.uint32))


def _check_shards(
    context: Context, verdict: Verdict, cache: Cache, page_ids: Array
) -> tuple[Context, Verdict]:
    """A row whose pages some device mistakes is faulted. It reads and writes none, and keeps its stamps."""
    assert context.shard
    table, codes, copies = verdict.table, verdict.faults.codes, context.setup.mesh.shape[KV_AXIS]
    is_misplaced = misplaced_rows(context.shard, table, page_ids, cache.page_size, ALL_AXES, copies)
    shard = without_rows(context.shard, is_misplaced, len(page_ids))
    unwritten = jnp.where(is_misplaced[:, None], context.by_row(table.write_pages), len(cache.stamps))
    stamps = verdict.stamps.at[unwritten].set(cache.stamps.at[unwritten].get(mode="clip"), mode="drop")
    faults = verdict.faults.replace(codes=jnp.where((codes == NONE) & is_misplaced, SHARE, codes))
    return context.replace(shard=shard, page_ids=page_ids), Verdict(table, faults, stamps)


def _bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.uint32)


def unsealed_receipts(verdict: Verdict, page_size: int) -> Array:
    rows = verdict.table.rows
    lengths = rows.starts + rows.counts
    pages = rows.pages[jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0) // page_size]
    written = Stamps.of(verdict.stamps[pages])
    receipt = Receipt(pages, written.generation, written.digest, lengths, seal=jnp.zeros_like(lengths))
    return jnp.stack([field.astype(jnp.uint32) for field in receipt], axis=-1)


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
) -> tuple[Cache, StepOutput]:
    """`noted` names notes to return. They must be ones that are the same on every device.

    `wants_logits`, bool [rows], marks the rows whose receipts are also to seal their logits.
    """
    if any(matrix.gradient_path is not None for _, matrix in weights.matrices()):
        raise OptionError(f"no gradient passes through quantised weights in {phase}_step; use mkd.forward")
    if tokens.ndim != 2 or len(tokens) != len(table.pages):
        raise ValueError(f"{phase}_step got tokens that do not match a table of {len(table.pages)} rows")
    setup, whole = weights.setup, PartitionSpec()

    def on_device(
        weights: Weights,
        cache: Cache,
        page_ids: Array | None,
        table: PageTable,
        tokens: Array,
        sampler: Sampler | None,
        wants_logits: Array | None,
    ) -> tuple[Cache, StepOutput]:
        across = ALL_AXES if setup.token_ways > 1 else ()
        verdict = check(table, cache.stamps, tokens, cache.page_size, phase, integrity, across)
        context = Context.create(verdict.table, setup, takes_notes=bool(noted))
        if setup.token_ways > 1:
            context = context.for_shard(len(cache.stamps), cache.page_size)
        if page_ids is not None:
            context, verdict = _check_shards(context, verdict, cache, page_ids)
        layers, logits, saturated, notes = forward(
            weights, cache.layers, context, tokens, every_position=every_position
        )
        last = logits
        if every_position:
            last = logits[jnp.arange(len(tokens)), jnp.maximum(verdict.table.rows.counts - 1, 0)]
        receipts = unsealed_receipts(verdict, cache.page_size)
        chosen, logprobs, receipts = _choose_tokens(last, receipts, sampler, wants_logits, setup.backend)
        has_run = verdict.table.rows.counts > 0
        is_finite = jnp.isfinite(logprobs)
        codes = verdict.faults.codes
        faults = verdict.faults.replace(
            codes=jnp.where((codes == NONE) & has_run & ~is_finite, NON_FINITE, codes)
        )
        chosen = jnp.where(has_run & (faults.codes == NONE), chosen, -1)
        kept = tuple({name: one[name] for name in noted if name in one} for one in notes if one)
        output = StepOutput(chosen, logprobs, logits, faults, saturated, receipts, kept)
        return Cache(layers, verdict.stamps), output

    def on_device_padded(
        weights: Weights, cache: Cache, page_ids: Array | None, *by_row: Any
    ) -> tuple[Cache, StepOutput]:
        rows = len(tokens)
        padding = (0, setup.backend.traits.fewest_rows - rows)
        padded = jax.tree.map(lambda array: jnp.pad(array, [padding] + [(0, 0)] * (array.ndim - 1)), by_row)
        cache, output = on_device(weights, cache, page_ids, *padded)
        return cache, jax.tree.map(lambda array: array[:rows] if array.ndim else array, output)

    specs = cache_specs(setup)
    in_specs = (weights.partition_specs(), specs, PartitionSpec(REPEAT_AXIS), whole, whole, whole, whole)
    is_short = phase == "decode" and len(tokens) < setup.backend.traits.fewest_rows
    run = per_device(on_device_padded if is_short else on_device, setup.mesh, in_specs, (specs, whole))
    checks_shards = setup.token_ways > 1 and integrity != "off"
    page_ids = jnp.arange(len(cache.stamps)) if checks_shards else None  # split as the pages are
    sampler = sampler and sampler.in_own_dtypes()
    return run(weights, cache, page_ids, table.in_own_dtypes(), tokens, sampler, wants_logits)
