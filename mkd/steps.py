"""The pure step functions: check the table, run the decoder, choose a token.

They can go inside your own `jax.jit`. Donate the cache, or each step copies it.
"""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec

from mkd import backends
from mkd.cache.kv_cache import PAGES_SPEC, Cache, abstract_cache, allocate
from mkd.cache.table import NON_FINITE, NONE, PageTable, RowFaults, check
from mkd.config import Phase
from mkd.model.decoder import forward
from mkd.model.sampler import Sampler, sample
from mkd.model.weights import Weights
from mkd.phase.sharding import per_device


class StepOutput(struct.PyTreeNode):
    tokens: Array  # int32 [rows]: -1 for a faulted or empty row
    logprobs: Array  # float32 [rows]
    logits: Array  # float32 [rows, vocab], after each row's last token
    faults: RowFaults
    saturated: Array  # int32 []: KV values clipped to the FP8 range


def new_cache(weights: Weights, pages: int, page_size: int = 64) -> Cache:
    """An empty pool in the KV format, and on the devices, of `weights`."""
    return allocate(abstract_cache(weights.setup, pages, page_size, dict(weights.kv_scales)))


def prefill_step(
    weights: Weights,
    cache: Cache,
    table: PageTable,
    tokens: Array,
    sampler: Sampler | None = None,
    *,
    integrity: str = "full",
) -> tuple[Cache, StepOutput]:
    """Add the first `table.counts[r]` of `tokens[r]` to each row r, and predict the next token."""
    return _step(weights, cache, table, tokens, sampler, "prefill", integrity)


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
    return _step(weights, cache, table, tokens[:, None], sampler, "decode", integrity)


def _step(
    weights: Weights,
    cache: Cache,
    table: PageTable,
    tokens: Array,
    sampler: Sampler | None,
    phase: Phase,
    integrity: str,
) -> tuple[Cache, StepOutput]:
    if tokens.ndim != 2 or len(tokens) != len(table.pages):
        raise ValueError(f"{phase}_step got tokens that do not match a table of {len(table.pages)} rows")
    setup, whole = weights.setup, PartitionSpec()

    def on_device(
        weights: Weights, cache: Cache, table: PageTable, tokens: Array, sampler: Sampler | None
    ) -> tuple[Cache, StepOutput]:
        checked, faults, stamps = check(table, cache.stamps, tokens, cache.page_size, phase, integrity)
        layers, logits, saturated = forward(weights, cache.layers, checked, tokens)
        lengths = checked.rows.starts + checked.rows.counts
        chosen, logprobs = sample(logits, sampler, lengths, backends.backend(setup.backend).row_sum)
        has_run, is_finite = checked.rows.counts > 0, jnp.isfinite(logprobs)
        faults = faults.replace(
            codes=jnp.where((faults.codes == NONE) & has_run & ~is_finite, NON_FINITE, faults.codes)
        )
        output = StepOutput(jnp.where(has_run & is_finite, chosen, -1), logprobs, logits, faults, saturated)
        return Cache(layers, stamps), output

    cache_specs = Cache(PAGES_SPEC, whole)  # type: ignore[arg-type]
    in_specs = (weights.partition_specs(), cache_specs, whole, whole, whole)
    run = per_device(on_device, setup.mesh, in_specs, (cache_specs, whole))
    return run(weights, cache, table, tokens, sampler)
