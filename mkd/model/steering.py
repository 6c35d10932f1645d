"""Biases, penalties, a grammar's masks and `min_p`, applied to the logits at each of a row's choices."""

import jax.numpy as jnp
from flax import struct
from jax import Array


class BatchSteering(struct.PyTreeNode):
    """How each row's logits change before a token is chosen. A row that is not steered keeps every bit."""

    choices: Array  # int32 [rows]: how many are steered, which is the most that may stand; 0 for none
    banned: Array  # uint32 [rows, choices, vocab / 32]: a bit for each token, the lowest first
    biases: Array  # float32 [rows, vocab]
    uses: Array  # int32 [rows, vocab]: twice the count in the reply so far, plus 1 if the prompt has it
    penalties: Array  # float32 [rows, 4]: repetition, frequency, presence and min_p


def steered(logits: Array, drafts: Array, steering: BatchSteering, temperature: Array) -> Array:
    """Scores from logits [rows, choices, vocab]. Each choice but the first follows one more of `drafts`."""
    ids = jnp.arange(logits.shape[-1], dtype=jnp.int32)
    repetition, frequency, presence, min_p = steering.penalties.T[..., None, None]
    by_choice = [steering.uses]
    for draft in drafts.T:
        by_choice.append(by_choice[-1] + 2 * (ids == draft[:, None]))
    uses = jnp.stack(by_choice, axis=1)

    scores = logits + steering.biases[:, None]
    scores = jnp.where(uses > 0, jnp.where(scores < 0, scores * repetition, scores / repetition), scores)
    scores = jnp.where(uses > 1, scores - (frequency * (uses >> 1) + presence), scores)
    bits = steering.banned[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    scores = jnp.where(bits.reshape(*logits.shape[:2], -1)[..., : len(ids)] > 0, -jnp.inf, scores)
    least = scores.max(-1, keepdims=True) + temperature[:, None, None] * jnp.log(min_p)
    return jnp.where((min_p > 0) & (scores < least), -jnp.inf, scores)
