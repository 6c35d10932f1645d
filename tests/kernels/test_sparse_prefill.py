"""In a sparse model's prefill, queries that select all they can see run as dense attention."""

import dataclasses
import functools

import numpy as np
import pytest

from tests.kernels.harness import jax, run_emulated, runs

# isort: split
import jax.numpy as jnp

import mkd
import pallas_kernels
from mkd.backends import xla
from mkd.bench.shapes import TINY
from mkd.formats import Pages, Rows, Selected, kv_format
from tests.kernels.attention_cases import BF16, assert_matches, indices, random_cache, random_queries

TOP_K = 64


@runs(interpreted=None, emulated=[pytest.mark.slowest])
def test_both_kinds_of_query_match_float64(run):
    check_both_kinds(run)


@pytest.mark.emulated
def test_dense_queries_gather_nothing(monkeypatch):
    gathered, kernel = [], pallas_kernels.selected_attention

    def counting(q, pages, slots, counts, **options):
        jax.debug.callback(lambda counts: gathered.extend(counts.tolist()), counts)
        return kernel(q, pages, slots, counts, **options)

    monkeypatch.setattr(pallas_kernels, "selected_attention", counting)
    check_both_kinds(run_emulated)
    jax.effects_barrier()
    assert gathered == [0, 0, TOP_K, TOP_K] + [0] * 4


def check_both_kinds(run):
    """The first row passes `TOP_K`. As in a last layer, only the last of the other's queries is in use."""
    starts, counts = indices(TOP_K - 2, 5), indices(4, 3)
    visible = np.int32([[63, 64, 65, 66], [0, 0, 8, 0]])
    cache = random_cache(starts + counts, BF16, width=128, value_width=64)
    rng, q = np.random.default_rng(3), random_queries(2, 4, 2, 128)
    chosen = [rng.permutation(cache.slots(at[0], seen))[:TOP_K] for at, seen in np.ndenumerate(visible)]
    slots = np.int32([np.pad(one, (0, TOP_K - len(one))) for one in chosen])
    selected = Selected(slots, np.int32([len(one) for one in chosen]))
    has_all = (visible > 0) & (visible <= TOP_K)
    rows = Rows(cache.table, starts, counts, selected=selected, has_selected_all=has_all)

    def attend(q, pages, rows):
        return mkd.backends.get("pallas").attend(q, pages, 64, rows, 0.09)

    actual = run(attend, q, Pages({"codes": cache.keys}, kv_format("bf16")), rows)
    expected = [
        cache.attend(query, one, 0.09) for query, one in zip(q.reshape(8, 2, -1), chosen, strict=True)
    ]
    assert_matches(actual, np.reshape(expected, actual.shape), BF16)


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [None, "select", pytest.param("attend", marks=pytest.mark.slowest)])
def test_only_built_in_functions_take_a_selection_to_hold_every_token(replaced):
    hints = []

    def attend(q, keys, values, rows, scale):
        if q.shape[:2] == (1, 72):
            jax.debug.callback(hints.append, rows.has_selected_all)
        return jnp.zeros((*q.shape[:3], values), jnp.float32)

    backend = dataclasses.replace(xla.BACKEND, attend=attend)  # as if it were built in
    if replaced:
        own = functools.partial(getattr(backend, replaced))
        backend = backend.replace(**{replaced: own}, attention_options={"selected"})
    weights = mkd.Model.random(TINY["sparse"], backend=backend, progress=False).prefill_weights
    sequences = mkd.Sequences(cache := mkd.new_cache(weights, 2))
    step = jax.jit(lambda *operands: mkd.prefill_step(*operands, every_position=True))
    jax.block_until_ready(step(weights, cache, *sequences.for_prefill({sequences.new(): [1] * 70}, 72)))
    jax.effects_barrier()
    [hint] = hints
    assert hint is None if replaced else hint.tolist() == [[True] * TOP_K + [False] * 8]
