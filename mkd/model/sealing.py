"""The device's side of a receipt, from a step's own arrays. `mkd.scheduler.ledger` is the host's."""

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import naming
from mkd.cache.receipt import NOT_FORCED, Receipt, choice_word, draw_word, logits_word, seal, steering_word
from mkd.cache.table import Stamps
from mkd.formats import Rows
from mkd.model.sampler import Sampler
from mkd.model.steering import BatchSteering


@naming.operation("receipt")
def sealed_receipts(
    rows: Rows, standing: Array, stamps: Array, page_size: int, draw: Array, choices: Array
) -> Array:
    """uint32 [rows, 5], from the stamps that were committed."""
    lengths = rows.starts + standing
    pages = rows.pages[jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0) // page_size]
    written, pages = Stamps.of(stamps[pages]), pages.astype(jnp.uint32)
    sealed = seal(pages, written.digest, draw, choices)
    return jnp.stack(
        Receipt(pages, written.generation, written.digest, lengths.astype(jnp.uint32), sealed), axis=-1
    )


def settings_word(sampler: Sampler | None) -> Array:
    if sampler is None or not sampler.draws:
        return jnp.uint32(0)
    settings = map(_bits, (sampler.temperature, sampler.top_p, sampler.top_k))
    return jnp.where(sampler.temperature > 0, draw_word(*settings, *sampler.seed.T), 0)


@naming.operation("receipt")
def choices_word(
    tokens: Array,
    logprobs: Array,
    logits: Array,
    is_kept: Array,
    sampler: Sampler | None,
    wants_logits: Array | None,
    steering: BatchSteering | None,
) -> Array:
    """uint32 [rows], from logits [rows * choices, vocab], which are read only if some row wants them."""
    choices = tokens.shape[1]
    forced, of_logits = jnp.uint32(NOT_FORCED), jnp.uint32(0)
    if sampler is not None:
        forced = _bits(sampler.for_each_choice(choices).forced).reshape(tokens.shape)
    if wants_logits is not None:
        of_logits = _logits_words(logits, jnp.repeat(wants_logits, choices)).reshape(tokens.shape)
    indices = jnp.arange(choices, dtype=jnp.uint32)[None]
    of_steering = 0 if steering is None else _steering_words(steering)
    words = choice_word(indices, forced, _bits(tokens), _bits(logprobs), of_logits, of_steering)
    return jnp.where(is_kept, words, 0).sum(1, dtype=jnp.uint32)


def _steering_words(steering: BatchSteering) -> Array:
    by_row = (_word(array)[:, None] for array in (steering.biases, steering.uses, steering.penalties))
    return jnp.where(steering.choices[:, None] > 0, steering_word(_word(steering.banned), *by_row), 0)


def _logits_words(logits: Array, are_wanted: Array) -> Array:
    def words() -> Array:
        return jnp.where(are_wanted, _word(logits), 0)

    return lax.cond(are_wanted.any(), words, lambda: jnp.zeros(len(logits), jnp.uint32))


def _word(array: Array) -> Array:
    """Over the last axis."""
    return logits_word(_bits(array), lax.broadcasted_iota(jnp.uint32, array.shape, array.ndim - 1))


def _bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.uint32)
