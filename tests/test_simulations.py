"""Simulations that see their context: cache policies, activations, and weights that know their place."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd.formats import CachePolicy, Simulated
from tests.models import EXACT, F32, SMALL, TINY, WINDOW, edit_json, expected, same_output, tiny

slow, slowest = pytest.mark.slow, pytest.mark.slowest
UNCHANGED = CachePolicy("unchanged", lambda cached: cached, bits=16)


def with_policy(read, **options):
    return mkd.Precision("f32", kv=CachePolicy("policy", read, bits=2, **options))


def weights_in(model, precision, **options):
    return mkd.Model.load(TINY / model, prefill=F32, decode=precision, **options).decode_weights


def served_logits(model, precision, tokens, **options):
    llm = tiny(model, prefill=precision, decode=precision, **options)
    return llm.score(tokens[:9], tokens[9:], logits=True).logits


def test_a_policy_that_drops_old_tokens_gives_transformers_sliding_window(model_copy):
    tokens, logits = expected("mistral_window")
    edit_json((folder := model_copy("mistral_window")) / "config.json", sliding_window=None)
    window = with_policy(lambda cached: cached.replace(kept=cached.positions > cached.position - WINDOW))
    np.testing.assert_allclose(served_logits(folder, window, tokens), logits[8:-1], atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("model", "options"), [("glm_moe_dsa", {}), pytest.param("qwen2_mixed", {"mesh": 2}, marks=slowest)]
)
def test_a_policy_that_changes_nothing_before_rope_gives_transformers_logits(model, options):
    tokens, logits = expected(model)
    found = served_logits(model, with_policy(lambda cached: cached, before_rope=True), tokens, **options)
    np.testing.assert_allclose(found, logits[8:-1], atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("model", "name"), [("mistral", "k"), ("deepseek_v3", "kv_down")], ids=["halves", "interleaved"]
)
def test_before_rope_a_policy_sees_the_projections_own_columns_and_its_layer(model, name):
    def without_a_column(cached):
        return cached.replace(keys=cached.keys.at[:, -1, -3].set(0)) if cached.layer == 1 else cached

    tokens, _ = expected(model)
    weights = weights_in(model, with_policy(without_a_column, before_rope=True))
    plain = weights_in(model, F32)
    values = plain.layers[1][name].dequantize().at[-3].set(0)
    edited = plain.with_tensors({f"layers.1.{name}": mkd.formats.quantize(values, "f32")})
    wanted = mkd.forward(edited, [tokens])
    np.testing.assert_allclose(mkd.forward(weights, [tokens]), wanted, atol=1e-4)
    assert np.abs(mkd.forward(plain, [tokens]) - wanted).max() > 1e-2


@slow
def test_a_policy_sees_nothing_after_its_query_so_steps_of_any_size_agree():
    def by_channel(cached):
        step = jnp.abs(cached.keys).max(0) / 7 + 1e-9
        return cached.replace(keys=jnp.round(cached.keys / step) * step)

    llm, prompt = tiny("llama", decode=with_policy(by_channel), max_context=320), list(range(250))
    alone = llm.generate(prompt, max_tokens=12, ignore_eos=True)  # which passes the first compiled length
    assert same_output(llm.generate([[5, 6], prompt], max_tokens=12, ignore_eos=True)[1], alone)
    assert llm.score(prompt, alone.token_ids).logprobs == alone.logprobs


@slow
def test_gradients_pass_straight_through_a_policy_and_simulated_activations():
    tokens, _ = expected("granitemoe")

    def gradient(precision):
        weights = weights_in("granitemoe", precision)

        def loss(gain):
            return mkd.forward(weights.with_tensors({"layers.0.attention_norm": gain}), [tokens]).var()

        return jax.jit(jax.grad(loss))(weights.layers[0]["attention_norm"])

    def fine(x):  # whose own gradient is zero
        return jnp.round(x * 2**16) / 2**16

    rounded = with_policy(lambda cached: cached.replace(keys=fine(cached.keys), values=fine(cached.values)))
    found = gradient(dataclasses.replace(rounded, activations=Simulated("fine", fine, bits=24)))
    wanted = gradient(F32)
    np.testing.assert_allclose(found, wanted, atol=0.01 * np.abs(wanted).max())


@slow
@pytest.mark.parametrize(
    ("model", "layer"), [("granitemoe", 1), pytest.param("glm_moe_dsa", 2, marks=slowest)]
)
def test_simulated_activations_reach_each_matmul_that_they_name_in_the_engine_and_in_forward(model, layer):
    """Halving a matmul's input is halving its weights."""
    chosen = (f"layers.{layer}.expert_down", f"layers.{layer}.expert_gate", "layers.0.o", "head")
    halved = Simulated("halved", lambda x, path: x / 2 if path in chosen else x, bits=4)
    tokens, plain = expected(model)[0], weights_in(model, F32)
    by_path = {tensor.path: value for tensor, value in plain.tensors().items()}
    edits = {path: mkd.formats.quantize(by_path[path].dequantize() / 2, "f32") for path in chosen}
    wanted = mkd.forward(plain.with_tensors(edits), [tokens])[0]
    precision = dataclasses.replace(F32, activations=halved)
    np.testing.assert_allclose(served_logits(model, precision, tokens), wanted[8:-1], atol=1e-4)
    np.testing.assert_allclose(mkd.forward(weights_in(model, precision), [tokens])[0], wanted, atol=1e-4)


def test_a_weight_format_is_told_its_path_and_expert():
    def is_pruned(path, expert):
        return path == "layers.1.expert_up" and expert in (1, 2)

    pruned = Simulated(
        "pruned",
        lambda w, path, expert: w * 0 if is_pruned(path, expert) else w,
        bits=lambda path, expert: 0.5 if is_pruned(path, expert) else 8,
    )
    plain, found = (weights_in("granitemoe", mkd.Precision(one, rest="f32")) for one in ("f32", pruned))
    for (tensor, before), after in zip(plain.tensors().items(), found.tensors().values(), strict=True):
        if tensor.is_expert:
            wanted = np.array(before.dequantize())
            wanted[1:3] *= tensor.path != "layers.1.expert_up"
            np.testing.assert_array_equal(after.dequantize(), wanted)
            by_hand = mkd.formats.quantize(before.dequantize(), pruned.at(tensor.path))
            np.testing.assert_array_equal(by_hand.dequantize(), wanted)
    uniform = Simulated("uniform", lambda w: w, bits=8)
    whole, less = (mkd.plan(TINY / "granitemoe", weights=one).weight_bytes for one in (uniform, pruned))
    assert whole - less == 2 * wanted[0].size * 7.5 / 8
    with pytest.raises(mkd.OptionError, match="pruned asks for a path"):
        mkd.formats.quantize(wanted, pruned)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("granitemoe", {}, marks=slow),
        pytest.param("qwen3", {"mesh": 4}, marks=slow),
        pytest.param("glm_moe_dsa", {"mesh": 4}, marks=slowest),
    ],
)
def test_forward_returns_the_activations_that_are_named(model, options):
    tokens, _ = expected(model)
    loaded = mkd.Model.load(TINY / model, **EXACT)
    logits, noted = mkd.forward(weights_in(model, F32, **options), [tokens, tokens[::-1]], activations="*")
    seen = mkd.inspect(mkd.Engine.from_model(loaded, **SMALL), tokens)
    np.testing.assert_allclose(logits[0], seen.logits, atol=1e-4)
    for name, wanted in {"hidden": seen.hidden[1], **seen.kv[1]}.items():
        np.testing.assert_allclose(noted[f"layers.1.{name}"][0], wanted, atol=1e-4)
    assert all(value.shape[:2] == (2, len(tokens)) for value in noted.values())
    with pytest.raises(mkd.OptionError, match=r"matches no activation.*among attention_input"):
        mkd.forward(loaded.decode_weights, [tokens], activations=["layers.0.hidden", "layers.0.hiden"])


@slow
def test_a_models_identity_follows_what_a_simulation_does_and_not_its_name():
    def identities(factor):
        precisions = (
            with_policy(lambda cached: cached.replace(keys=cached.keys * factor)),
            mkd.Precision("f32", activations=Simulated("a", lambda x: x * factor, 4)),
            mkd.Precision(Simulated("w", lambda w, expert: w * factor if expert == 2 else w, 4)),
        )
        return [mkd.Model.load(TINY / "granitemoe", prefill=one, decode=F32).identity for one in precisions]

    first = identities(2)
    assert identities(2) == first and all(map(operator.ne, identities(3), first))


@slow
def test_weights_that_differ_by_expert_are_saved_and_what_cannot_be_is_refused(tmp_path):
    halved = Simulated("halved", lambda w, expert: w / 2 if expert == 2 else w, 4)
    model = mkd.Model.load(TINY / "granitemoe", prefill=F32, decode=mkd.Precision(halved, rest="f32"))
    model.save(tmp_path / "saved")
    stacks = (
        one.decode_weights.layers[1]["expert_up"] for one in (model, mkd.Model.load(tmp_path / "saved"))
    )
    np.testing.assert_array_equal(*(stack.dequantize() for stack in stacks))
    with pytest.raises(mkd.OptionError, match="unchanged"):
        model.with_kv(decode=UNCHANGED).save(tmp_path / "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": with_policy(lambda cached: cached.keys)}, "must return cached.replace"),
        ({"decode": with_policy(lambda cached: cached.replace(keys=cached.keys[:4]))}, "keys of shape"),
        ({"decode": with_policy(lambda cached: cached.replace(kept=cached.positions))}, "kept as bool"),
        ({"decode": with_policy(lambda cached: cached if cached.position else 0)}, "needs concrete values"),
        ({"decode": mkd.Precision("f32", overrides={"*.keys": UNCHANGED})}, "must both have it"),
        (
            {"decode": mkd.Precision("f32", kv=UNCHANGED), "mesh": 4, "kv_sharding": "tokens"},
            "cannot be split",
        ),
        (
            {"decode": mkd.Precision("f32", activations=Simulated("a", lambda x: x / x.max(), 4))},
            "rounds a vector differently beside other vectors",
        ),
    ],
)
def test_a_simulation_that_cannot_work_is_refused_at_load(options, message):
    with pytest.raises(mkd.OptionError, match=message):
        tiny("llama", **options)


def test_a_policy_is_no_format_of_weights():
    with pytest.raises(mkd.OptionError, match="is a cache policy; give it as kv"):
        mkd.Precision(UNCHANGED)
