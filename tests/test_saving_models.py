"""A model in memory is saved and exported code for code, and one phase can take the other's weights."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd.checkpoint.store import MANIFEST
from mkd.formats import Matrix, Simulated, Stored, WeightFormat, quantize
from tests import engine_rules
from tests.models import (
    REFERENCE,
    SMALL,
    TINY,
    edit_json,
    random_prompt,
    same_output,
    tiny,
    with_drafter,
)
from tests.test_export import matrices

PACKED = REFERENCE / "packed"
PROMPT = random_prompt(0, 11)
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
THIRDS = Simulated("thirds", lambda x: jnp.round(x * 24) / 24, bits=3)
slowest = pytest.mark.slowest
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(once loaded|left out):mkd.MkdWarning")]


class Halves(WeightFormat):
    name = "halves"
    arrays = {"codes": Stored(jnp.float16)}  # noqa: RUF012

    def encode(self, values):
        return {"codes": values.astype(jnp.float16)}

    def decode(self, arrays):
        return arrays["codes"].astype(jnp.float32)


@functools.cache
def granite(**options):
    return mkd.Model.load(TINY / "granitemoe", **options)


def phases(model):
    return model.prefill_weights, model.decode_weights


def output(model, **options):
    return mkd.Engine.from_model(model, **SMALL | options).generate(PROMPT, **GREEDY)


def manifest(folder):
    return json.loads((folder / MANIFEST).read_text())


def rescaled(weights, factor, *paths):
    """Each keeps its layout, backend and activations, as when scales are tuned."""
    changes = {}
    for path in paths:
        *place, name = path.split(".")
        held = weights.layer(int(place[1]) if place else None)[name]
        if not isinstance(held, Matrix):
            changes[path] = held * factor
        elif held.scales is None:
            changes[path] = held.replace(codes=held.codes * factor)
        else:
            changes[path] = held.replace(scales=held.scales * factor)
    return weights.with_tensors(changes)


def assert_same_bits(first, second):
    """Arrays that lie alike, so that nothing of the saving code is used to compare them."""
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        assert ours.dtype == theirs.dtype and np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), path


def assert_comes_back(model, folder, **options):
    model.save(folder)
    loaded = mkd.Model.load(folder, **options)
    assert loaded.recipe == model.recipe
    assert_same_bits(phases(loaded), phases(model))
    return loaded


def test_an_unedited_model_is_saved_as_quantize_writes_it(model_copy, tmp_path):
    edit_json((folder := model_copy()) / "generation_config.json", temperature=0.25)
    model, wanted = mkd.Model.load(folder), mkd.quantize(folder, tmp_path / "quantised").path
    with pytest.raises(mkd.CheckpointError, match="already exists"):
        model.save(folder)
    shutil.rmtree(folder)
    saved = model.save(tmp_path / "saved").path
    assert manifest(wanted).items() <= manifest(saved).items()  # with every array's checksum
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (saved / name).read_bytes() == (wanted / name).read_bytes()


@pytest.mark.optimised
def test_each_phase_keeps_its_own_edits_and_its_fit(tmp_path):
    original = granite()
    prefill = rescaled(original.prefill_weights, 2, "layers.0.k", "layers.1.mlp_norm", "layers.0.router")
    decode = rescaled(original.decode_weights, 1.5, "embedding", "head", "layers.1.expert_up")
    model = original.with_weights(prefill=rescaled(prefill, 4096, "layers.1.v"), decode=decode)
    assert "1.values.factors" in dict(model.decode_weights.kv_scales)  # for prefill's values, and not its own

    saved = model.save(tmp_path / "saved")
    llm = tiny(saved.path)
    assert same_output(llm.generate(PROMPT, **GREEDY), output(model))
    assert not same_output(output(original), output(model))
    assert llm.model.recipe == original.recipe
    assert [one.kv_scales for one in phases(llm.model)] == [one.kv_scales for one in phases(model)]
    assert llm.decode_weights.layers[0]["mlp_norm"] is llm.prefill_weights.layers[0]["mlp_norm"]


def test_a_process_for_each_phase_and_a_copy_get_the_same_edits(tmp_path):
    original = granite()
    model = original.with_weights(prefill=rescaled(original.prefill_weights, 4096, "norm", "layers.1.v"))
    saved = model.save(tmp_path / "saved").path
    both = mkd.Model.load(saved)
    np.testing.assert_array_equal(both.prefill_weights.outer["norm"], model.prefill_weights.outer["norm"])
    for role in ("prefill", "decode"):
        alone = mkd.Model.load(saved, role=role)
        assert_same_bits(*(getattr(one, f"{role}_weights") for one in (alone, both)))
        assert alone.identity == both.identity
    assert manifest(mkd.quantize(saved, tmp_path / "copy").path) == manifest(saved)
    assert manifest(both.save(tmp_path / "again").path) == manifest(saved)
    assert mkd.Model.load(original.save(tmp_path / "plain")).identity.checkpoint != both.identity.checkpoint
    assert original.identity.checkpoint != both.identity.checkpoint


def test_a_matrix_in_another_format_becomes_an_override(tmp_path):
    exact, wanted = granite(decode="f32"), granite(decode="int4,kv=fp8,layers.1.o=int8,*.expert_down=int8")
    paths = {"layers.1.o": (1, "o"), **{f"layers.{n}.expert_down": (n, "expert_down") for n in range(2)}}
    weights = granite().decode_weights
    changes = {
        path: quantize(exact.decode_weights.layers[layer][name].dequantize(), "int8")
        for path, (layer, name) in paths.items()
    }
    changes |= {path: changes[path].replace(backend="native") for path in changes if "expert" in path}
    model = granite().with_weights(decode=weights.with_tensors(changes))
    assert model.recipe == "fp8/int4,kv=fp8,layers.*.expert_down=int8,layers.1.o=int8 on native"
    with pytest.warns(mkd.MkdWarning, match="once loaded will run on native"):
        model.save(tmp_path)
    loaded = mkd.Model.load(tmp_path)
    assert loaded.recipe == model.recipe
    assert_same_bits(jax.tree.leaves(loaded.decode_weights), jax.tree.leaves(wanted.decode_weights))
    assert_same_bits(phases(model.prepared()), phases(loaded))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (TINY / "qwen2", {"prefill": "bf16,kv=fp8", "decode": "nvfp4,rest=uint4,kv=int8", "backend": "xla"}),
        (TINY / "glm_moe_dsa", {}),
        (PACKED / "gptq-ordered", {}),
        (REFERENCE / "format-2", {}),
        *(
            pytest.param(folder, {}, marks=slowest)
            for folder in sorted(PACKED.iterdir())
            if folder.is_dir() and folder.name != "gptq-ordered"
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_any_checkpoint_comes_back_with_another_cache(source, options, tmp_path):
    model = mkd.Model.load(source, **options).with_kv(decode="bf16")
    assert_comes_back(model, tmp_path, backend=options.get("backend", "auto"))


@pytest.mark.parametrize(
    ("family", "decode", "mesh"),
    [
        ("llama", "int4,group=64,head=nvfp4,*.o=int8", 2),
        pytest.param("granitemoe", "nvfp4,*.o=int8", 4, marks=slowest),
        pytest.param("deepseek_v3", "int4", 2, marks=slowest),
    ],
)
def test_a_mesh_saves_what_one_device_would(family, decode, mesh, tmp_path):
    saved = mkd.Model.load(TINY / family, decode=decode, mesh=mesh).save(tmp_path / "saved").path
    wanted = mkd.quantize(TINY / family, tmp_path / "quantised", decode=decode).path
    assert manifest(wanted).items() <= manifest(saved).items()


def test_scales_that_were_tuned_apart_on_a_mesh_stay_apart(tmp_path):
    model = granite(mesh=2, prefill="bf16")
    plain = model.decode_weights.layers[0]["o"].plain()
    tuned = plain.replace(scales=plain.scales * np.float32([1, 2]))
    model.with_weights(decode=model.decode_weights.with_tensors({"layers.0.o": tuned})).save(tmp_path)
    np.testing.assert_array_equal(matrices(tmp_path)["layers.0.o"].dequantize(), tuned.dequantize())


def test_a_random_model_and_its_mtp_layer_come_back(tmp_path):
    config = json.loads((TINY / "deepseek_v3/config.json").read_text()) | {"num_nextn_predict_layers": 1}
    model = mkd.Model.random(config, seed=3)
    loaded = assert_comes_back(model, tmp_path)
    assert loaded.tokenizer is None and loaded.end_tokens == model.end_tokens
    assert loaded.open_mtp().config.drafter and manifest(tmp_path / "mtp")["decode"]["weights"] == "int4"


def test_an_mtp_layer_is_kept_while_its_files_are_there(tmp_path):
    folder, _ = with_drafter("mtp_glm4_moe", tmp_path)
    model, wanted = mkd.Model.load(folder), mkd.quantize(folder, tmp_path / "quantised").path
    assert manifest(model.save(tmp_path / "saved").path / "mtp") == manifest(wanted / "mtp")
    shutil.rmtree(folder)
    with pytest.warns(mkd.MkdWarning, match="MTP layer is left out"):
        saved = model.save(tmp_path / "without").path
    assert {path.name for path in wanted.iterdir()} - {path.name for path in saved.iterdir()} == {"mtp"}


def test_simulated_weights_are_saved_as_the_floats_that_hold_them(tmp_path):
    model = granite(decode=mkd.Precision(THIRDS, overrides={"layers.0.o": THIRDS}))
    assert "thirds" in model.recipe and "thirds" not in model.save(tmp_path).decode.as_text()
    assert_same_bits(*(jax.tree.leaves(one.decode_weights) for one in (mkd.Model.load(tmp_path), model)))


def test_phases_that_differ_are_not_calibrated_as_one(model_copy, tmp_path):
    model = mkd.Model.load(model_copy(), prefill="bf16", decode="bf16")
    saved = model.with_weights(decode=rescaled(model.decode_weights, 2, "norm")).save(tmp_path / "saved")
    (text := tmp_path / "text.txt").write_text("Some text. " * 400)
    with pytest.raises(mkd.OptionError, match="norm differs between the phases"):
        mkd.quantize(saved, tmp_path / "out", decode="int4", calibrate=text, calibration_tokens=512)


def with_o(matrix, model=None):
    model = model or granite()
    return model.with_weights(decode=model.decode_weights.with_tensors({"layers.0.o": matrix}))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: granite(role="decode"), "prefill's weights are not in this process"),
        (lambda: granite().with_kv(decode=THIRDS), "built-in formats, by name, and thirds"),
        (lambda: with_o(quantize(np.eye(64), Halves())), "decode's layers.0.o is in halves"),
        (lambda: with_o(quantize(np.eye(64), "int4", group=16)), "layers.0.o has 16"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(model, message, tmp_path):
    with pytest.raises(mkd.OptionError, match=message):
        model().save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_two_kinds_of_one_format_are_refused_and_not_rounded(tmp_path):
    published = mkd.Model.load(PACKED / "ct-fp8-channel")
    model = with_o(quantize(published.decode_weights.layers[0]["o"].dequantize(), "fp8"), published)
    for call in (lambda: model.save(tmp_path), lambda: model.with_weights(prefill=model.decode_weights)):
        with pytest.raises(mkd.OptionError, match=r"layers\.0\.o is in another kind of fp8"):
            call()


def test_a_tuned_model_is_exported_with_its_edits(tmp_path):
    experts = [f"layers.1.expert_{name}" for name in ("gate", "up", "down")]
    tuned = rescaled(granite().decode_weights, 2, "embedding", "layers.0.q", *experts)
    model = granite().with_weights(decode=tuned)
    out = mkd.export(model, tmp_path / "out")
    engine_rules.check(out.path)
    found = matrices(out.path)
    for path, plain in matrices(TINY / "granitemoe", out.decode).items():
        factor = 2 if path in ("embedding", "layers.0.q", *experts) else 1
        np.testing.assert_array_equal(found[path].dequantize(), plain.dequantize() * factor, err_msg=path)
    with pytest.raises(mkd.OptionError, match="int8 would round it a second time"):
        mkd.export(model, tmp_path / "again", decode="int8")
    assert not (tmp_path / "again").exists()


def test_prefill_takes_decodes_codes_and_shares_their_memory():
    weights = granite().decode_weights
    model, wanted = granite().with_weights(prefill=weights, decode=weights), granite(prefill="int4")
    assert model.recipe == wanted.recipe == "int4/int4,kv=fp8 on native"
    assert_same_bits(phases(model), phases(wanted))
    assert set(map(id, jax.tree.leaves(model.prefill_weights))) == set(map(id, jax.tree.leaves(weights)))
    assert model.identity != granite().identity


@pytest.mark.optimised
def test_trained_weights_run_in_both_phases_on_their_own_devices(tmp_path):
    devices = jax.devices()
    layout = {"mesh": devices[:1], "prefill_mesh": devices[1:3]}
    own = {"prefill": "bf16,activations=bf16,layers.1.*=fp8", "decode": "int4,kv=fp8,layers.0.*=int8"}
    original = mkd.Model.load(TINY / "llama", **own, **layout)
    tuned = rescaled(original.decode_weights, 1.25, "layers.1.up", "layers.1.k", "norm")
    model = original.with_weights(prefill=tuned, decode=tuned)
    precision = model.prefill_weights.setup.precision
    assert [str(precision.cached_format(layer, "keys")) for layer in range(2)] == ["bf16", "fp8"]
    for ours, theirs in zip(model.prefill_weights.layers, tuned.layers, strict=True):
        for name in ("k", "up", "down"):
            assert (ours[name].format, ours[name].activations) == (theirs[name].format, "bf16")
            assert ours[name].codes.devices() == set(devices[1:3])
            np.testing.assert_array_equal(ours[name].dequantize(), theirs[name].dequantize())
    saved = model.save(tmp_path).path
    assert all(len(records) == 1 for records in manifest(saved)["tensors"].values())
    assert same_output(output(model), output(mkd.Model.load(saved, **layout)))


@pytest.mark.parametrize("format", [Halves(), Simulated("doubled", lambda x: 2 * x, 16)], ids=str)
def test_a_users_format_is_not_applied_again_for_the_other_phase(format):
    original = granite(prefill=mkd.Precision(format, rest=format))
    model = original.with_weights(decode=original.prefill_weights)
    assert model.decode_weights.setup.precision.kv == "fp8"
    for layer, name in ((None, "head"), (0, "expert_up"), (1, "k")):
        np.testing.assert_array_equal(*(one.layer(layer)[name].dequantize() for one in phases(model)))


def test_weights_for_the_other_phase_are_checked():
    weights = granite().decode_weights
    spoilt = weights.replace(outer=jax.tree.map(lambda array: array * jnp.nan, weights.outer))
    with pytest.raises(mkd.OptionError, match="not finite"):
        granite().with_weights(prefill=spoilt)
    with pytest.raises(mkd.OptionError, match="another process's to change"):
        granite(role="decode").with_weights(prefill=weights)
