"""The gated delta rule on the CPU backends, against float64."""

import jax
import numpy as np
import pytest

from mkd import backends


def operands(dice, rows, chunk, heads, key_dim, value_dim, decay_dim):
    """Decays run from almost none to almost total, as real models' do."""
    by_head = rows, chunk, heads
    q, k = (
        one / np.linalg.norm(one, axis=-1, keepdims=True) for one in dice.normal(size=(2, *by_head, key_dim))
    )
    log_decay = -np.exp(dice.uniform(-8, 5, (*by_head, decay_dim)))
    made = q, k, dice.normal(size=(*by_head, value_dim)), log_decay, dice.uniform(size=by_head)
    return [one.astype(np.float32) for one in made]


def in_float64(state, q, k, v, log_decay, beta):
    """One head of one row, as a product of matrices."""
    state, outputs = state.astype(np.float64), []
    for query, key, value, gate, rate in zip(
        *(np.float64(one) for one in (q, k, v, log_decay, beta)), strict=True
    ):
        decay = np.diag(np.broadcast_to(np.exp(gate), key.shape))
        state = (np.eye(len(key)) - rate * np.outer(key, key)) @ decay @ state + rate * np.outer(key, value)
        outputs.append(query @ state)
    return np.reshape(outputs, v.shape), state


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("key_dim, value_dim, decay_dim", [(128, 128, 128), (12, 75, 1), (5, 3, 5)])
def test_outputs_and_states_match_float64(backend, key_dim, value_dim, decay_dim):
    dice, heads, chunk = np.random.default_rng(0), 2, 9
    # In place, from zeros, twice from one snapshot, with nothing to keep, and padding.
    sources, targets = np.int32([0, -1, 2, 2, 5, -1]), np.int32([0, 1, 3, 4, 7, 7])
    counts = np.int32([9, 4, 1, 9, 6, 0])
    states = dice.normal(size=(7, heads, key_dim, value_dim)).astype(np.float32)
    states[[1, 3, 4, 6]] = np.nan
    given = operands(dice, len(counts), chunk, heads, key_dim, value_dim, decay_dim)
    for one in given:
        one[np.arange(chunk) >= counts[:, None]] = np.nan
    run = jax.jit(backends.get(backend).delta_rule)
    outputs, after = run(states, sources, targets, counts, *given)

    wanted_outputs, wanted_states = np.zeros(outputs.shape), np.float64(states)
    for row, head in np.ndindex(len(counts), heads):
        start = states[sources[row], head] if sources[row] >= 0 else np.zeros((key_dim, value_dim))
        wanted_outputs[row, : counts[row], head], end = in_float64(
            start, *(one[row, : counts[row], head] for one in given)
        )
        if targets[row] < len(states):
            wanted_states[targets[row], head] = end
    np.testing.assert_allclose(outputs, wanted_outputs, atol=2e-6)
    np.testing.assert_allclose(after, wanted_states, atol=2e-6)


def test_the_native_result_does_not_depend_on_where_chunks_end():
    given, run = operands(np.random.default_rng(1), 1, 12, 3, 32, 48, 32), backends.get("native").delta_rule
    blank, first = np.zeros((1, 3, 32, 48), np.float32), np.int32([0])
    whole, wanted = run(blank, first, first, np.int32([12]), *given)
    parts, states = [], blank
    for start, stop in ((0, 1), (1, 8), (8, 12)):
        part, states = run(
            states, first, first, np.int32([stop - start]), *(one[:, start:stop] for one in given)
        )
        parts.append(part)
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
    np.testing.assert_array_equal(states, wanted)
