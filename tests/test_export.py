"""Exports are read back by the readers that test_packed.py holds to each format's own library."""

import json

import numpy as np
import pytest

import mkd
from mkd.checkpoint.tensor_files import index_tensors
from mkd.cli import main
from mkd.convert import shards
from tests.models import REFERENCE, TINY, edit_tensors, random_prompt, same_output, tiny

PACKED = REFERENCE / "packed"
MIXED = "uint4,kv=fp8,rest=int8,*.expert_up=int4,layers.0.expert_down=nvfp4,layers.1.q=fp8,head=bf16"


def values(model, **options):
    tensors = mkd.Model.load(model, backend="xla", **options).decode_weights.tensors()
    return {t.path: np.asarray(held.dequantize() if t.is_multiplied else held) for t, held in tensors.items()}


@pytest.mark.parametrize(
    ("family", "decode"),
    [
        ("granitemoe", "int4,kv=fp8"),
        ("granitemoe", "bf16"),
        ("kimi_k25", "int4,rest=int8"),
        *(
            pytest.param(family, "uint4", marks=pytest.mark.slow)
            for family in ("llama", "mixtral", "glm_moe_dsa")
        ),
        pytest.param("kimi_k2", "fp8", marks=pytest.mark.slow),
        pytest.param("granitemoe", MIXED, marks=pytest.mark.slow),
    ],
)
def test_an_export_holds_the_decode_weights(tmp_path, family, decode):
    out = mkd.export(TINY / family, tmp_path / "out", decode=decode)
    wanted, found = values(TINY / family, prefill=decode, decode=decode), values(out, **wide(decode))
    for path in wanted:  # NVFP4's gain is written as its reciprocal
        np.testing.assert_allclose(found[path], wanted[path], rtol=3e-7 * ("nvfp4" in decode), err_msg=path)


def wide(decode):
    """An unquantised folder loads at the published recipe unless it is told otherwise."""
    return {"prefill": decode, "decode": decode} if decode == "bf16" else {}


@pytest.mark.parametrize("kind", ["ct-int4-zeros", "ct-fp8-block", "ct-nvfp4", "ct-int8-packed"])
def test_what_compressed_tensors_wrote_is_written_again_as_it_was(tmp_path, kind):
    out = mkd.export(PACKED / kind, tmp_path / "out", kv="bf16").path
    theirs, ours = (index_tensors([folder / "model.safetensors"]) for folder in (PACKED / kind, out))
    assert ours.keys() == {name for name in theirs if ".input_" not in name or "layernorm" in name}
    for name, entry in ours.items():
        if not (kind == "ct-int8-packed" and entry.shape[-1:] == (1,)):
            assert entry.shape == theirs[name].shape, name
        np.testing.assert_array_equal(entry.read(), theirs[name].read(), err_msg=name)


@pytest.mark.slow
def test_a_calibrated_checkpoint_comes_back_with_identical_output(model_copy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    (text := tmp_path / "text.txt").write_text(
        "".join(chr(32 + byte % 90) for byte in random_prompt(0, 3000))
    )
    both = dict.fromkeys(("prefill", "decode"), "int4,kv=fp8")
    stored = mkd.quantize(model_copy(), tmp_path / "stored", calibrate=text, calibration_tokens=1024, **both)
    out = tmp_path / "out"
    assert main(["export", str(stored), str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["decode"]["weights"] == "int4"
    assert len(list(out.glob("model-*.safetensors"))) > 2
    first, second = tiny(stored.path), tiny(out, **both)
    assert first.decode_weights.kv_scales == second.decode_weights.kv_scales != ()
    assert same_output(
        *(llm.chat([{"role": "user", "content": "Hi"}], max_tokens=8) for llm in (first, second))
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TINY / "llama", {"decode": "int4,kv=int8"}, "a cache in int8"),
        (TINY / "llama", {"decode": "int4,kv=fp8,layers.0.keys=bf16"}, "a cache in bf16 and fp8"),
        (TINY / "llama", {"decode": "int8,activations=int8"}, "int8 activations"),
        (TINY / "granitemoe", {"decode": "int4,*.router=int8"}, "layers.0.router in int8"),
        (TINY / "deepseek_v3", {"decode": "int4,*.k_up=fp8"}, "layers.0.k_up in fp8"),
        (PACKED / "gptq-ordered", {}, "the activation order of layers.0.q"),
        (PACKED / "gptq-channel", {}, "a zero point of 16"),
        (REFERENCE / "format-2", {"kv": "fp8"}, "the centred keys"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(tmp_path, model, options, message):
    with pytest.raises(mkd.OptionError, match=f"compressed-tensors cannot hold .*{message}"):
        mkd.export(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_and_nothing_is_narrowed(model_copy, tmp_path):
    gain = np.linspace(1, 2, 64, dtype=np.float32)
    edit_tensors(folder := model_copy(), lambda tensors: tensors.update({"model.norm.weight": gain}))
    with pytest.raises(mkd.CheckpointError, match="already exists"):
        mkd.export(folder, folder)
    out = mkd.export(folder, tmp_path / "out", decode="bf16")
    np.testing.assert_array_equal(
        index_tensors([out.path / "model.safetensors"])["model.norm.weight"].read(), gain
    )
    assert (out.path / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_merging_a_latents_two_scales_is_not_silent(tmp_path):
    with pytest.warns(mkd.MkdWarning, match="one scale for a latent"):
        mkd.export(TINY / "glm4_moe_lite", tmp_path / "out", decode="bf16,kv=fp8")
