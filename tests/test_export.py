"""Exports meet vLLM's and SGLang's rules, and are read back by the readers that test_packed.py checks."""

import base64
import json
import random

import numpy as np
import pytest
import safetensors.numpy

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.checkpoint.source import convert
from mkd.checkpoint.tensor_files import index_tensors
from mkd.cli import main
from mkd.convert import writer
from mkd.model.inventory import inventory
from tests import engine_rules
from tests.models import (
    FAMILIES,
    HYBRIDS,
    REFERENCE,
    TINY,
    WINDOWED,
    edit_json,
    edit_tensors,
    random_prompt,
    same_output,
    tiny,
)

PACKED = REFERENCE / "packed"
MIXED = "uint4,kv=fp8,rest=int8,layers.0.expert_*=bf16,layers.0.o=nvfp4,layers.1.[qkv]=fp8"
EXPORTED = [family for family in FAMILIES if family not in HYBRIDS]
EVERYDAY = ("granitemoe", "mixtral", "glm4_moe", "kimi_k25", "glm_moe_dsa")


def matrices(model, decode=None):
    """By path, as `decode` holds them, or as they are stored."""
    checkpoint = open_checkpoint(Location(model))
    source, precision = checkpoint.open_source(), decode or checkpoint.as_stored()[1]
    formats = {tensor: tensor.format(source.config, precision) for tensor in inventory(checkpoint.config)}
    return {one.path: convert(one, source.read(one, [its])[0], its) for one, its in formats.items()}


def assert_loads_with_the_same_weights(model, out):
    engine_rules.check(out.path)
    found = matrices(out.path)
    for path, wanted in matrices(model, out.decode).items():
        if found[path].scales is not None:
            np.testing.assert_array_equal(found[path].codes, wanted.codes, err_msg=path)
        rounding = 3e-7 if wanted.format == "nvfp4" else 0  # its gain is written as the reciprocal
        np.testing.assert_allclose(found[path].dequantize(), wanted.dequantize(), rtol=rounding, err_msg=path)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "decode"),
    [
        *((family, None) if family in EVERYDAY else slow(family, None) for family in EXPORTED),
        ("granitemoe", "bf16"),
        ("kimi_k25", "int4,rest=int8"),
        slow("mixtral", "fp8"),
        slow("glm4_moe", "fp8"),
        slow("glm_moe_dsa", "uint4,rest=uint4"),
        slow("kimi_k2", "fp8"),
        slow("granitemoe", MIXED),
    ],
)
def test_both_engines_load_the_decode_weights(tmp_path, family, decode):
    assert_loads_with_the_same_weights(TINY / family, mkd.export(TINY / family, tmp_path, decode=decode))


@pytest.mark.parametrize("model", WINDOWED)
def test_stored_and_exported_models_keep_their_windows(tmp_path, model):
    stored = mkd.quantize(TINY / model, tmp_path / "stored")
    out = mkd.export(stored.path, tmp_path / "out")
    assert_loads_with_the_same_weights(stored.path, out)
    original, *copies = (
        open_checkpoint(Location(path)).config for path in (TINY / model, stored.path, out.path)
    )
    assert [copy.layer_configs for copy in copies] == [original.layer_configs] * 2


def test_fp8_keeps_its_blocks_where_they_are_whole_and_says_what_it_does(tmp_path):
    (model := tmp_path / "model").mkdir()
    config = json.loads((TINY / "mistral/config.json").read_text())
    sizes = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    edit_json(model / "config.json", **config | sizes | {"num_hidden_layers": 1, "intermediate_size": 96})
    shapes = {"q": (256, 256), "k": (128, 256), "v": (128, 256), "o": (256, 256)}
    shapes = {f"model.layers.0.self_attn.{name}_proj": shape for name, shape in shapes.items()}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (96, 256) for name in ("gate", "up")}
    shapes |= {"model.layers.0.mlp.down_proj": (256, 96), "model.norm": (256,)}
    shapes |= {f"model.layers.0.{name}_layernorm": (256,) for name in ("input", "post_attention")}
    shapes |= dict.fromkeys(("lm_head", "model.embed_tokens"), (config["vocab_size"], 256))
    draw = np.random.default_rng(0).standard_normal
    tensors = {f"{name}.weight": draw(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, model / "model.safetensors")

    out = mkd.export(model, tmp_path / "out", decode="fp8")
    assert_loads_with_the_same_weights(model, out)
    assert matrices(out.path)["layers.0.k"].block == (128, 128)
    assert [note.split(", since")[0] for note in out.notes] == [
        "head: dequantised to the same values",
        "q, k, v, o, down: the engines round their inputs to FP8",
        "gate, up: dequantised to the same values",
    ]
    exact = mkd.export(model, tmp_path / "exact", decode="fp8,activations=bf16")
    assert_loads_with_the_same_weights(model, exact)
    groups = engine_rules.Folder(exact.path).settings["config_groups"].values()
    assert [group["input_activations"] for group in groups] == [None]


@pytest.mark.parametrize("family", ["granitemoe", slow("glm_moe_dsa")])
def test_joined_nvfp4_matrices_share_a_scale_and_round_no_worse(model_copy, tmp_path, family):
    def unbalance(tensors):
        for name in [name for name in tensors if name.endswith(("k_proj.weight", "up_proj.weight"))]:
            tensors[name] *= tensors[name].dtype.type(6)

    edit_tensors(folder := model_copy(family), unbalance)
    out = mkd.export(folder, tmp_path / "out", decode="nvfp4,rest=nvfp4")
    engine_rules.check(out.path)
    assert any("one NVFP4 scale" in note for note in out.notes)
    exact, apart, together = matrices(folder), matrices(folder, out.decode), matrices(out.path)
    for path, matrix in exact.items():
        ours, own = (
            np.linalg.norm(one[path].dequantize() - matrix.dequantize()) for one in (together, apart)
        )
        assert ours <= 1.1 * own, path


@pytest.mark.parametrize("kind", ["ct-int4-zeros", "ct-fp8-channel", "ct-int8-packed", "ct-mxfp4"])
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
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    (text := tmp_path / "text.txt").write_text(
        "".join(chr(32 + byte % 90) for byte in random_prompt(0, 3000))
    )
    # An FP8 head is exported dequantised, and rounding it again can move a scale by its last bit.
    both = dict.fromkeys(("prefill", "decode"), "int4,kv=fp8,head=bf16")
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


@pytest.mark.parametrize(
    ("model", "decode", "message"),
    [
        (
            TINY / "granitemoe",
            "uint4,*.expert_down=int8",
            "expert_gate and layers.0.expert_down .* int8",
        ),
        (TINY / "granitemoe", "int4,layers.1.expert_up=int4-64", "1.expert_up .* blocks of 1 x 64"),
        (TINY / "llama", "int4,layers.1.v=bf16", "layers.1.q and layers.1.v .* fp8 and bf16"),
        (TINY / "llama", "int4,*.up=int8", "layers.0.gate and layers.0.up"),
        (TINY / "glm_moe_dsa", "int4,*.kv_down=int8", "layers.0.q_down and layers.0.kv_down"),
        (TINY / "glm4_moe", "int4,rest=bf16", "SGLang loads layers.1.expert_gate and layers.1.shared_gate"),
        (TINY / "mixtral", "fp8,activations=bf16", "expert_gate in fp8 only with FP8 activations"),
        (PACKED / "ct-nvfp4", None, "one NVFP4 global scale for layers.0.q and layers.0.k"),
    ],
)
def test_what_an_engine_would_not_load_is_refused_by_name(tmp_path, model, decode, message):
    with pytest.raises(mkd.OptionError, match=message):
        mkd.export(model, tmp_path / "out", decode=decode)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("qkv_proj", "other"), "q_proj is quantised"),
        (lambda text: text.replace("gate_proj", "other"), "SGLang finds no target"),
        (lambda text: text.replace('"pack-quantized"', '"mixed-precision"', 1), "mixed-precision"),
        (lambda text: text.replace('"mixtral"', '"kimi_k2"'), "does not know"),
    ],
)
def test_the_rules_notice_a_config_that_would_not_load(tmp_path, damage, message):
    config = mkd.export(TINY / "mixtral", tmp_path).path / "config.json"
    config.write_text(damage(config.read_text()))
    with pytest.raises(AssertionError, match=message):
        engine_rules.check(tmp_path)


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


def with_kv_scales(folder):
    names = [f"model.layers.{layer}.self_attn.{letter}_scale" for layer in range(2) for letter in "kv"]
    edit_tensors(folder, lambda tensors: tensors.update(dict.fromkeys(names, np.array([0.25], np.float32))))
    return folder


@pytest.mark.parametrize("family", ["mistral", "granitemoe", "mixtral", "olmoe"])
def test_kv_scales_have_the_names_that_sglang_looks_for(model_copy, tmp_path, family):
    out = mkd.export(with_kv_scales(model_copy(family)), tmp_path / "out")
    assert engine_rules.sglang_key_scale(out.path, 1) == 0.25
    assert open_checkpoint(Location(out.path)).open_source().kv_scales["1.keys"] == 0.25


@pytest.mark.parametrize(
    ("family", "reason", "scale"),
    [("glm4_moe_lite", "one scale for a latent", 0.25), ("qwen3", "does not load KV scales", 1.0)],
)
def test_a_cache_that_would_be_worse_is_exported_only_when_asked_for(
    model_copy, tmp_path, family, reason, scale
):
    folder = with_kv_scales(model_copy(family))
    out = mkd.export(folder, tmp_path / "default")
    assert engine_rules.sglang_key_scale(out.path, 1) is None
    assert out.decode.kv == "bf16" and reason in out.notes[0]
    with pytest.warns(mkd.MkdWarning, match=reason):
        out = mkd.export(folder, tmp_path / "asked", kv="fp8")
    assert engine_rules.sglang_key_scale(out.path, 1) == scale


def test_biased_keys_get_no_fp8_cache_by_default(model_copy, tmp_path):
    out = mkd.export(with_kv_scales(model_copy("qwen2")), tmp_path / "out")
    assert engine_rules.sglang_key_scale(out.path, 0) is None


def test_kimi_becomes_a_deepseek_with_a_tokenizer_that_needs_no_code(model_copy, tmp_path):
    pytest.importorskip("tiktoken")
    (folder := model_copy("kimi_k25")).joinpath("tokenizer.json").unlink()
    pieces = ["a", "b", "B", " ", "\n", "1", "'s", "中", "é", "!", "<think>", "<|im_end|>"]
    draw = random.Random(0)
    tokens = [bytes([byte]) for byte in range(256)]
    made = [bytes([byte]) for byte in sorted(set("".join(pieces[:-2]).encode()))]
    while len(tokens) < 500:
        if len(token := draw.choice(made) + draw.choice(made)) < 5 and token not in made:
            tokens.append(token)
            made.append(token)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    edit_json(
        folder / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        tokenizer_class="TikTokenTokenizer",
        eos_token="<|im_end|>",
        added_tokens_decoder={
            "502": {"content": "<|im_end|>", "special": True},
            "507": {"content": "<think>", "special": False},
        },
    )
    config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=config | {"n_group": None, "topk_group": None})

    out = mkd.export(folder, tmp_path / "out").path
    engine_rules.check(out)
    before, after = open_checkpoint(Location(folder)), open_checkpoint(Location(out))
    assert after.config.family == "deepseek_v3" and after.config.experts == before.config.experts
    (original, ends), (again, same_ends) = before.open_tokenizer(), after.open_tokenizer()
    assert ends == same_ends
    for text in ("".join(draw.choices(pieces, k=30)) for _ in range(200)):
        assert again.encode(text) == original.encode(text), text


def test_rope_is_written_whole_in_the_old_spelling_and_the_new(model_copy, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0}
    new = {"rope_type": "default", "rope_theta": 777.0}
    edit_json((folder := model_copy("qwen3")) / "config.json", rope_parameters=new, rope_scaling=yarn)
    config = engine_rules.Folder(mkd.export(folder, tmp_path / "out", decode="bf16").path).config
    whole = yarn | {"rope_theta": 777.0, "original_max_position_embeddings": 512}
    assert config["rope_parameters"] == config["rope_scaling"] == whole
    assert (config["rope_theta"], config["max_position_embeddings"]) == (777.0, 2048)
