"""A format for any matrix or cache, from Python, text and TOML, through plans and stored checkpoints."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd import cli
from mkd.config import parse_precision
from mkd.formats import Simulated, quantize
from tests.models import EXACT, TINY, random_prompt, same_output, tiny

RULES = {
    "layers.0.expert_up": "int8",
    "layers.0.expert_*": "uint4",
    "layers.1.v": "int4-64",
    "layers.1.router": "int8",
    "layers.*.keys": "int8",
    "layers.0.values": "int4",
}
MIXED = mkd.Precision("int4", kv="fp8", overrides=RULES)
TOML = '[decode]\nweights = "int4"\nkv = "fp8"\n[decode.overrides]\n' + "".join(
    f'"{pattern}" = "{name}"\n' for pattern, name in RULES.items()
)


def formats(weights):
    return {tensor.path: matrix.format for tensor, matrix in weights.matrices()}


@pytest.fixture(scope="module")
def mixed():
    return tiny(decode=MIXED)


def test_the_first_match_wins_and_the_plan_counts_what_is_held(mixed):
    plain = formats(tiny().decode_weights)
    assert {path: name for path, name in formats(mixed.decode_weights).items() if name != plain[path]} == {
        "layers.0.expert_gate": "uint4",
        "layers.0.expert_up": "int8",
        "layers.0.expert_down": "uint4",
        "layers.1.v": "int4",
        "layers.1.router": "int8",
    }
    assert mixed.decode_weights.layers[1]["v"].block == (1, 64)
    cache = mkd.new_cache(mixed.decode_weights, 1, 8)
    assert [[pages.format.name for pages in layer.values()] for layer in cache.layers] == [
        ["int8", "int4"],
        ["int8", "fp8"],
    ]
    plan = mkd.plan(TINY / "granitemoe", overrides=RULES)
    assert plan.kv_bytes_per_token * 8 == cache.nbytes == 8 * 4 * (2 * (8 + 2) + (4 + 4) + 8)
    assert plan.weight_bytes == sum(array.nbytes for array in jax.tree.leaves(mixed.decode_weights))
    assert "int4 values (native)" in repr(mixed)


@pytest.mark.slow
def test_overrides_give_what_rounding_those_matrices_by_hand_gives():
    rules = {"layers.0.expert_up": "int8", "layers.1.expert_down": "uint4", "head": "int4"}
    exact, prompt = tiny(**EXACT).model, random_prompt(0, 20)
    tensors = {tensor.path: held for tensor, held in exact.decode_weights.tensors().items()}
    by_hand = exact.decode_weights.with_tensors(
        {
            path: quantize(quantize(tensors[path].dequantize(), name).dequantize(), "f32")
            for path, name in rules.items()
        }
    )
    llm = tiny(
        decode=(precision := mkd.Precision("f32", "f32", activations="f32", overrides=rules)),
        prefill=precision,
    )
    wanted = mkd.forward(by_hand, [prompt])[0, 9:-1]
    np.testing.assert_allclose(llm.score(prompt[:10], prompt[10:], logits=True).logits, wanted, atol=1e-4)
    assert np.abs(wanted - mkd.forward(exact.decode_weights, [prompt])[0, 9:-1]).max() > 0.01


@pytest.mark.slow
@pytest.mark.optimised
def test_a_mixed_request_is_the_same_in_any_batch(mixed):
    prompts = [random_prompt(seed, 9 + 7 * seed) for seed in range(3)]
    together = mixed.generate(prompts, max_tokens=6, ignore_eos=True)
    assert same_output(
        together[2], mixed.generate(prompts[2], max_tokens=6, ignore_eos=True, cache_salt="alone")
    )


@pytest.mark.slow
def test_a_whole_layer_leaves_its_router_and_what_the_format_cannot_hold():
    def layer_zero(name):
        weights = tiny(decode=mkd.Precision("fp8", overrides={"layers.0.*": name})).decode_weights
        held = {path[9:]: format for path, format in formats(weights).items() if path.startswith("layers.0.")}
        return held.pop("router"), set(held.values()), mkd.new_cache(weights, 1).layers[0]["keys"].format.name

    assert layer_zero("int8") == ("bf16", {"int8"}, "int8")
    assert layer_zero("uint4") == ("bf16", {"uint4"}, "bf16")
    assert layer_zero(Simulated("coarse", jnp.round, 4)) == ("bf16", {"f32"}, "coarse")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("granitemoe", {"layers.0.expert_up": "int8", "layers.*.o": "int8", "layers.1.keys": "int8"}),
        pytest.param(
            "glm_moe_dsa",
            {"layers.*.k_up": "int8", "layers.0.latents": "int8", "layers.2.index_keys": "int8"},
            marks=pytest.mark.slowest,
        ),
    ],
)
def test_backends_and_meshes_agree_on_a_mixed_recipe(family, rules):
    precision, prompt = mkd.Precision("f32", "f32", activations="f32", overrides=rules), random_prompt(0, 30)
    native, *others = (
        tiny(family, prefill=precision, decode=precision, **options)
        .score(prompt[:20], prompt[20:], logits=True)
        .logits
        for options in ({}, {"backend": "xla"}, {"mesh": 2})
    )
    exact = tiny(family, **EXACT).score(prompt[:20], prompt[20:], logits=True).logits
    for logits in others:  # a last bit may move one cached value by a step
        assert np.abs(logits - native).mean() < np.abs(exact - native).mean() / 10


def test_text_toml_and_pickles_give_the_same_precision(tmp_path, capsys):
    assert parse_precision("decode", MIXED.as_text()) == MIXED == mkd.Precision(**MIXED.to_dict())
    assert pickle.loads(pickle.dumps(MIXED)) == MIXED and MIXED.overrides == RULES
    assert mkd.Precision("int4", kv="fp8", overrides=dict(reversed(RULES.items()))) != MIXED
    (config := tmp_path / "mixed.toml").write_text(TOML)
    flags = ["--config", str(config), "--override", "head=bf16", "--json"]
    assert cli.main(["plan", str(TINY / "granitemoe"), *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["precision"]["overrides"]
    assert list(planned.items()) == [("head", "bf16"), *RULES.items()]


@pytest.mark.slow
def test_a_stored_checkpoint_keeps_its_overrides(mixed, tmp_path):
    written = mkd.quantize(TINY / "granitemoe", tmp_path / "out", decode=MIXED)
    stored = tiny(written)
    assert stored.decode_weights.setup.precision == written.decode == MIXED
    assert same_output(*(llm.generate(random_prompt(0, 20), max_tokens=6) for llm in (stored, mixed)))
    with pytest.raises(mkd.OptionError, match=r"layers\.0\.expert_gate only as fp8 and uint4"):
        tiny(written, decode="int4")


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"layers.2.*": "int8"}, "matches nothing.*from 0 to 1"),
        ({"layers.*.latents": "int8"}, "matches nothing.*keys, values"),
        ({"embedding": "int8"}, "matches nothing that can be quantised"),
        ({"layers.0.keys": "uint4"}, "uint4 is not a KV format"),
        ({"layers.0.q": "int3"}, "must be one of"),
        ({"layers": {"0": {"q": "int8"}}}, "in quotes"),
        ({0: "int8"}, "must be text"),
        (["layers.0.q"], "must be a dictionary"),
        ({"layers.0.expert_down": "int4-64"}, "32 columns"),
    ],
)
def test_a_bad_override_is_refused_everywhere_by_name(rules, named, tmp_path):
    for use in (
        lambda: tiny(decode=mkd.Precision("int4", overrides=rules)),
        lambda: mkd.plan(TINY / "granitemoe", overrides=rules),
        lambda: mkd.quantize(
            TINY / "granitemoe", tmp_path / "out", prefill={"weights": "fp8", "overrides": rules}
        ),
    ):
        with pytest.raises(mkd.OptionError, match=named):
            use()
    assert not list(tmp_path.iterdir())
