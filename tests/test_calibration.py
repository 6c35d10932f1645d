import json

import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd import cli
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.exact import load_layer
from mkd.checkpoint.files import Location
from mkd.convert.calibration import cache, rounding
from mkd.convert.calibration.activations import SampleRun
from mkd.convert.calibration.fitting import Effort
from mkd.convert.calibration.routing import Routing
from mkd.convert.calibration.tokens import Tokens, by_importance
from mkd.formats import quantize, weight_format
from mkd.formats.weights import FourBit
from mkd.model import decoder
from tests.models import EXACT, TINY, edit_tensors, expected, tiny

pytestmark = pytest.mark.slow

WORDS = ["page", "tag", "cache", "decode", "expert", "the", "of", "scale", "token", "holds", "a", "stale"]


def words(seed, count):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def calibrate(folder, text, *flags):
    (file := folder.parent / "sample.txt").write_text(text)
    out = folder.parent / "calibrated"
    assert cli.main(["quantize", str(folder), str(out), "--calibrate", str(file), *flags]) == 0
    return out, json.loads((out / "mkd-manifest.json").read_text())


def problem_of(width):
    dice = np.random.default_rng(0)
    inputs = dice.normal(size=(2048, width)) @ (
        dice.normal(size=(width, width)) * np.geomspace(1, 0.03, width)[:, None]
    )
    inputs += 0.1 * dice.normal(size=inputs.shape)  # or float32 cannot factorise the wider moments
    return dice.normal(size=(24, width)).astype(np.float32), (inputs.T @ inputs).astype(np.float32)


@pytest.fixture(scope="module")
def problem():
    return problem_of(128)


def cost(rounded, weights, moment):
    error = np.asarray(rounded.packed().dequantize(), np.float64) - weights
    return np.sum(error @ moment * error)


INTEGER_FORMATS = pytest.mark.parametrize(
    "format", [weight_format(name) for name in ("int4", "uint4", "int8")], ids=str
)


@INTEGER_FORMATS
def test_nearest_is_the_plain_quantiser(problem, format):
    weights, _ = problem
    assert (rounding.nearest(weights, format).values() == quantize(weights, format).dequantize()).all()


@pytest.mark.parametrize(
    ("name", "width"),
    [("int4", 128), ("uint4", 256), ("int8", 200)],  # one panel, two, and a short group
)
def test_gptq_matches_the_textbook_update_in_float64(name, width):
    format, problem = weight_format(name), problem_of(width)
    weights, moment = problem
    rounded = rounding.gptq(weights, moment, format)
    left, inverse = weights.astype(np.float64), np.linalg.inv(moment.astype(np.float64))
    sizes, lowest, highest = np.repeat(np.asarray(rounded.grid), format.group, axis=2)
    steps = np.zeros(weights.shape)
    order = np.argsort(-np.diag(moment))
    if isinstance(format, FourBit):  # whole groups, each at the turn of its busiest column
        order = sorted(
            order, key=lambda k: -np.diag(moment).reshape(-1, format.group)[k // format.group].max()
        )
    for k in order:
        steps[:, k] = np.clip(np.round(left[:, k] / sizes[:, k]), lowest[:, k], highest[:, k])
        left -= np.outer(left[:, k] - steps[:, k] * sizes[:, k], inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[k], inverse[k] / inverse[k, k])
    assert (steps == rounded.steps).mean() > 0.99  # a near tie may fall either way, and moves later columns
    assert cost(rounded, *problem) < 0.5 * cost(rounding.nearest(weights, format), *problem)


def test_adam_recovers_scales_that_are_too_large(problem):
    weights, moment = problem
    good = rounding.gptq(weights, moment, weight_format("int4"))
    spoilt = good.with_scales((good.grid.scales * 1.05).astype(jnp.bfloat16).astype(jnp.float32))
    learned = rounding.learn_scales(spoilt, weights, moment, 40)
    assert cost(learned, *problem) < 1.05 * cost(good, *problem) < cost(spoilt, *problem)


def test_the_moment_of_tokens_is_their_weighted_sum_of_squares():
    dice = np.random.default_rng(0)
    inputs, weights = dice.normal(size=(700, 9)), dice.random(700)
    found = Tokens(inputs.astype(np.float32), weights.astype(np.float32)).moment()
    np.testing.assert_allclose(found, inputs.T * weights**2 @ inputs, atol=1e-3)


def test_tokens_sampled_by_importance_stand_for_all():
    dice = np.random.default_rng(0)
    weights = dice.lognormal(size=4000).astype(np.float32)
    weights[::10] = 0
    inputs, places = np.arange(8000, dtype=np.float32)[:, None], np.arange(4000) * 2
    kept = by_importance(inputs, places, weights, 1000)
    assert len(kept.weights) == 1000
    assert set(places[np.argsort(weights)[-100:]]) <= set(kept.inputs[:, 0])
    is_light = weights < np.median(weights)
    for part in (is_light, ~is_light):
        found = np.sum(kept.weights[np.isin(kept.inputs[:, 0], places[part])] ** 2)
        assert found == pytest.approx(np.sum(weights[part] ** 2), rel=0.25 if part is is_light else 0.01)
    assert (by_importance(inputs, places, weights, 3600).weights == weights).all()


def test_experts_get_tokens_and_work_by_their_weight():
    chosen = np.arange(8 * 7168)[:, None] % 8
    shares = np.where(chosen == 5, 0.9, np.where(chosen == 2, 0.5, 0.1)).astype(np.float32)
    ones = np.ones((len(chosen), 2), np.float32)
    observed = {"mlp_input": ones, "hidden": ones, "experts": chosen, "shares": shares}
    is_held_out = np.arange(len(chosen)) < 8 * 1024
    routing = Routing(observed, is_held_out, 8)
    assert [routing.effort(expert, 12) for expert in (5, 2, 0)] == [
        Effort(refits=True, steps=12),
        Effort(refits=True, steps=0),
        Effort(refits=False, steps=0),
    ]
    assert [len(routing.tokens(expert)[0].weights) for expert in (5, 2, 0)] == [3072, 3072, 2048]
    dense = Routing(observed, is_held_out, None)
    assert dense.effort(0, 12) == routing.effort(5, 12)
    assert len(dense.tokens(0)[0].weights) == (~is_held_out).sum()


@pytest.mark.parametrize("family", ["granitemoe", pytest.param("llama", marks=pytest.mark.slowest)])
def test_calibration_lowers_kl_on_held_out_text(model_copy, family):
    folder = model_copy(family)
    out, manifest = calibrate(folder, words(0, 3000), "--decode=int4,rest=f32,kv=f32", "--prefill=f32,kv=f32")
    assert manifest["calibration"]["kept"].keys() & {"gptq", "optax"}
    (held_out := folder.parent / "held-out.txt").write_text(words(1, 400))
    recipes = {"plain": "f32,kv=f32/int4,rest=f32,kv=f32", "calibrated": out}
    report = mkd.evaluate.text(folder, held_out, recipes, positions=[16], length=64, noise_floor=False)
    assert report.difference("calibrated", "plain")["high"] < 0


def test_the_sample_is_run_within_each_layers_window():
    source = open_checkpoint(Location(TINY / "qwen2_mixed")).open_source()
    tokens, logits = expected("qwen2_mixed")
    run = SampleRun(source, "bf16", np.int32([tokens]))
    for _ in range(source.config.layers):
        run.advance()
    outer = load_layer(source, run._setup, None)
    found = decoder.head(run._streams[0].hidden(source.config), outer, run._contexts[0])
    np.testing.assert_allclose(found, logits, atol=1e-4)


@pytest.mark.parametrize("may_use_int8", [False, True])
def test_an_expert_that_is_not_finite_is_refused(model_copy, may_use_int8):
    def spoil(tensors):
        tensors["model.layers.0.block_sparse_moe.input_linear.weight"][:, 0, 0] = np.nan

    edit_tensors(folder := model_copy(), spoil)
    source = open_checkpoint(Location(folder)).open_source()
    with pytest.raises(mkd.errors.CheckpointError, match="finite"):
        SampleRun(source, "bf16", np.int32([range(16)]), may_use_int8).advance()


def test_experts_with_too_few_tokens_are_reported_and_rounded_plainly(model_copy, capsys):
    folder = model_copy()
    out, manifest = calibrate(folder, "ab")
    assert "Too few tokens" in capsys.readouterr().out
    assert len(manifest["calibration"]["too_few_tokens"]) == manifest["calibration"]["kept"]["nearest"]
    for ours, plain in zip(
        tiny(out).decode_weights.matrices(), tiny(folder).decode_weights.matrices(), strict=True
    ):
        assert (ours[1].codes == plain[1].codes).all()


def test_kv_scales_cover_the_rotary_part_of_a_latent(model_copy):
    folder = model_copy("glm_moe_dsa")
    rank = json.loads((folder / "config.json").read_text())["kv_lora_rank"]

    def enlarge(tensors):
        tensors["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"][rank:] *= 4096

    edit_tensors(folder, enlarge)
    out, manifest = calibrate(folder, words(0, 200))
    assert {"0.latents", "0.rotary", "0.index_keys"} <= manifest["kv_scales"].keys()
    assert manifest["kv_scales"]["0.rotary"] > 448 * manifest["kv_scales"]["0.latents"]
    calibrated = tiny(out)
    calibrated.generate(words(1, 6), max_tokens=8, ignore_eos=True)
    assert calibrated.stats().saturated_values == 0


@pytest.mark.parametrize(
    ("text", "flags", "named"), [("", [], "is empty"), ("text", ["--decode=bf16"], "nothing to calibrate")]
)
def test_useless_calibration_is_refused(model_copy, tmp_path, capsys, text, flags, named):
    (file := tmp_path / "sample.txt").write_text(text)
    assert (
        cli.main(["quantize", str(model_copy()), str(tmp_path / "out"), "--calibrate", str(file), *flags])
        == 2
    )
    assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        (
            "granitemoe",
            "f32,kv=f32,layers.*.?=uint4,*.expert_up=int8",
        ),  # nearly all of the loss is attention's
        pytest.param(
            "glm_moe_dsa",
            "uint4,rest=uint4,kv=f32,*.expert_up=int8,*.shared_down=fp8",
            marks=pytest.mark.slowest,
        ),
    ],
)
def test_attention_and_mixed_formats_are_calibrated(model_copy, family, recipe):
    folder = model_copy(family)
    (sample := folder.parent / "sample.txt").write_text(words(0, 700))
    written = mkd.quantize(
        folder, folder.parent / "out", prefill="f32,kv=f32", decode=recipe, calibrate=sample
    )
    assert all(layer["gptq"] < 0.9 for layer in written.calibration["attention_error_over_nearest"])
    sample.write_text(words(1, 400))
    recipes = {"plain": f"f32,kv=f32/{recipe}", "calibrated": written}
    report = mkd.evaluate.text(folder, sample, recipes, positions=[16], length=64, noise_floor=False)
    assert report.difference("calibrated", "plain")["high"] < 0


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k2"])
def test_centred_keys_leave_the_exact_model_as_it_was(model_copy, family):
    flags = "--prefill=f32,kv=f32", "--decode=f32,kv=int4"
    out, manifest = calibrate(model_copy(family), words(0, 200), *flags)
    llm, (tokens, logits) = tiny(out, **EXACT, mesh=2), expected(family)
    assert manifest["has_key_balance"] and np.abs(llm.decode_weights.layers[0]["key_centre"]).max() > 0.05
    np.testing.assert_allclose(llm.score(tokens[:9], tokens[9:], logits=True).logits, logits[8:-1], atol=1e-4)


def test_balance_cuts_the_error_of_scores_where_a_few_columns_of_the_keys_are_large():
    dice, int4 = np.random.default_rng(0), mkd.formats.kv_format("int4")
    sizes = np.where(dice.permutation(64) < 4, 20, 1)
    keys, queries = (dice.normal(size=(256, heads, 64)).astype(np.float32) for heads in (1, 2))
    keys *= sizes

    def error(balance):
        held = np.asarray(int4.decode(int4.encode(keys / balance)), float) * balance
        return np.mean((queries @ (held - keys)[:, 0].T) ** 2)

    none, too_little, ours, too_much = (
        error(cache.balance(keys, queries) ** power) for power in (0, 0.5, 1, 2)
    )
    assert ours < too_little < none and ours < too_much
