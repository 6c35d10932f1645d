"""Tables that `Sequences` builds pass the full check, and `inspect` shows the path that a request takes."""

import jax
import numpy as np
import pytest

import mkd
from tests.models import EXACT, PAGE, expected, random_prompt, tiny

prefill = jax.jit(mkd.prefill_step, static_argnames="every_position", donate_argnums=1)
decode = jax.jit(mkd.decode_step, donate_argnums=1)


@pytest.fixture(scope="module")
def weights():
    return tiny(**EXACT).decode_weights


def started(weights, pages, tokens):
    cache = mkd.new_cache(weights, pages, PAGE)
    sequences = mkd.Sequences(cache)
    first = sequences.new()
    return prefill(weights, cache, *sequences.for_prefill({first: tokens}, 12))[0], sequences, first


@pytest.mark.slow
def test_any_mix_of_forks_truncations_and_steps_gives_the_logits_of_a_fresh_run(weights):
    dice = np.random.default_rng(0)
    cache, sequences, first = started(weights, 24, random_prompt(0, 11))
    known = {first: random_prompt(0, 11)}
    for turn in range(120):
        one, action = int(dice.choice(list(known))), dice.integers(5)
        if action == 0 and len(known) < 5:
            cache, child = sequences.fork(cache, one)
            known[child] = list(known[one])
        elif action == 0:
            sequences.free(one)
            del known[one]
        elif action == 1 or len(known[one]) > 20:
            known[one] = known[one][: dice.integers(len(known[one]) + 1)]
            cache = sequences.truncate(cache, one, len(known[one]))
        else:
            new = random_prompt(turn, dice.integers(2, 13) if action == 2 else 1)
            if action == 2:
                cache, out = prefill(
                    weights, cache, *sequences.for_prefill({one: new}, 12), every_position=True
                )
            else:
                cache, out = decode(weights, cache, *sequences.for_decode({one: new[0]}))
            known[one] += new
            assert not out.faults.codes.any() and sequences.tokens(one) == known[one]
            fresh = mkd.forward(weights, [known[one] + [0] * (32 - len(known[one]))])[0, : len(known[one])]
            np.testing.assert_allclose(out.logits.reshape(-1, 264)[: len(new)], fresh[-len(new) :], atol=1e-4)
    for one in known:
        sequences.free(one)
    assert sequences.free_pages == 24


def test_a_step_that_was_skipped_or_took_other_tokens_is_still_caught(weights):
    cache, sequences, first = started(weights, 24, random_prompt(0, 11))
    cache, second = sequences.fork(cache, first)
    sequences.for_decode({first: 1})
    with pytest.raises(mkd.PageFault, match="length"):
        sequences.fork(cache, first)
    table, tokens = sequences.for_decode({second: 1})
    cache, _ = decode(weights, cache, table, tokens + 1)
    with pytest.raises(mkd.PageFault, match="digest"):
        sequences.truncate(cache, second, 10)


def test_a_refusal_changes_nothing_and_a_full_pool_can_be_truncated(weights):
    cache, sequences, first = started(weights, 2, random_prompt(0, 11))
    for error, named, call in [
        (mkd.CapacityError, "0 are free", lambda: sequences.fork(cache, first)),
        (mkd.CapacityError, "max_context", lambda: sequences.for_prefill({first: [1] * 6})),
        (mkd.RequestError, "no sequence 7", lambda: sequences.for_decode({first: 1, 7: 1})),
        (mkd.RequestError, "token ids", lambda: sequences.for_decode({first: -1})),
        (mkd.RequestError, "from 0 to 11", lambda: sequences.truncate(cache, first, 12)),
    ]:
        with pytest.raises(error, match=named):
            call()
    cache = sequences.truncate(cache, first, 10)
    assert not decode(weights, cache, *sequences.for_decode({first: 1}))[1].faults.codes.any()


@pytest.mark.optimised
@pytest.mark.slow
def test_inspect_has_the_logits_of_a_request_bit_for_bit_and_its_rounded_kv():
    llm, tokens = tiny(), random_prompt(0, 26)
    seen = mkd.inspect(llm, tokens[:20], tokens[20:])
    assert (seen.logits[19:-1] == llm.score(tokens[:20], tokens[20:], logits=True).logits).all()
    assert seen.tokens == tokens and seen.phases == ["prefill"] * 20 + ["decode"] * 6
    keys = seen.kv[1]["keys"]
    assert (
        keys.shape == (26, 4, 8) and (keys.astype(jax.numpy.float8_e4m3fn).astype(np.float32) == keys).all()
    )
    assert "20 in prefill, 6 in decode" in repr(seen) and llm.stats().pages_in_use == 0


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [1, 2])
def test_what_inspect_labels_follows_from_the_weights_in_float64(mesh):
    llm, (tokens, logits) = tiny(**EXACT, mesh=mesh), expected("granitemoe")
    seen, weights = mkd.inspect(llm.model, tokens[:9], tokens[9:]), llm.decode_weights

    def product(x, layer, norm, name):
        normed = (
            x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 1e-5) * np.asarray(layer[norm])
        )
        return normed @ np.asarray(layer[name].dequantize()).T

    np.testing.assert_allclose(
        product(seen.hidden[1], weights.outer, "norm", "head")[:, :264] / 2, logits, atol=1e-4
    )
    values = product(seen.hidden[0], weights.layers[1], "attention_norm", "v")
    np.testing.assert_allclose(seen.kv[1]["values"].reshape(len(tokens), -1), values, atol=1e-4)

    # With layer 0's attention silenced, its router sees the embedding alone.
    silent = {"layers.0.o": jax.tree.map(lambda array: array * 0, weights.layers[0]["o"])}
    model = llm.model.with_weights(
        prefill=llm.prefill_weights.with_tensors(silent), decode=weights.with_tensors(silent)
    )
    seen = mkd.inspect(model, tokens[:9], tokens[9:])
    scores = product(
        np.asarray(weights.outer["embedding"], float)[tokens] * 3, weights.layers[0], "mlp_norm", "router"
    )
    assert (seen.experts[0] == np.argsort(-scores)[:, :3]).all()
    np.testing.assert_allclose(seen.shares[0], jax.nn.softmax(-np.sort(-scores)[:, :3]), atol=1e-5)


@pytest.mark.slow
def test_inspect_labels_a_sparse_latent_models_layers():
    tokens, logits = expected("glm_moe_dsa")
    seen = mkd.inspect(tiny("glm_moe_dsa", **EXACT, prefill_mesh=[1]), tokens[:9], tokens[9:])
    np.testing.assert_allclose(seen.logits, logits, atol=1e-4)
    assert list(seen.experts) == [2] and [len(cached) for cached in seen.kv.values()] == [2, 1, 2]
