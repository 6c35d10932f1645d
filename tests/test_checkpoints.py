"""Published formats, the format that `mkd quantize` writes, and every way that files can be wrong."""

import json
import shutil
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import mkd
from mkd.checkpoint import store
from mkd.checkpoint.tensor_files import index_tensors
from mkd.engine import budget
from tests.models import REFERENCE, TINY, digest, edit_json, edit_tensors, expected, random_prompt, tiny

POOL = 12
Q_PROJ = "model.layers.1.self_attn.q_proj.weight"
PROMPT, LONG = random_prompt(0, 12), {"max_tokens": 8, "ignore_eos": True}


def test_int4_codes_are_kept_and_serve_both_phases_as_one_buffer():
    llm, files = tiny("kimi_k25", backend="xla"), index_tensors([TINY / "kimi_k25/model.safetensors"])
    held, other = (weights.layers[1]["expert_up"] for weights in (llm.prefill_weights, llm.decode_weights))
    assert held.codes is other.codes
    stored = "language_model.model.layers.1.mlp.experts.5.up_proj.weight"
    assert np.asarray(held.codes[5]).tobytes() == files[f"{stored}_packed"].read().tobytes()
    assert np.asarray(held.scales[5]).tobytes() == files[f"{stored}_scale"].read().tobytes()
    assert len(np.unique(np.asarray(held.codes) & 15)) == 16


def test_fp8_codes_are_kept_where_the_phase_is_fp8():
    llm, files = tiny("kimi_k2", backend="xla"), index_tensors([TINY / "kimi_k2/model.safetensors"])
    held, stored = (
        llm.prefill_weights.layers[1]["expert_down"],
        "model.layers.1.mlp.experts.2.down_proj.weight",
    )
    np.testing.assert_array_equal(held.codes[2], files[stored].read())
    np.testing.assert_array_equal(held.scales[2], files[f"{stored}_scale_inv"].read())
    assert llm.decode_weights.layers[1]["expert_down"].format == "int4"


def with_huge_values(folder, **scales):
    """Values 512 times larger, the output projection as much smaller: the same model, past FP8's range."""

    def edit(tensors):
        for layer in range(2):
            prefix = f"model.layers.{layer}.self_attn"
            tensors[f"{prefix}.v_proj.weight"] *= ml_dtypes.bfloat16(512)
            tensors[f"{prefix}.o_proj.weight"] /= ml_dtypes.bfloat16(512)
            tensors.update(
                {f"{prefix}.{name}": np.array(scale, np.float32) for name, scale in scales.items()}
            )

    edit_tensors(folder, edit)
    return folder


def test_stored_kv_scales_apply_to_an_fp8_cache_only(model_copy):
    llm, plain = tiny(with_huge_values(model_copy(), k_scale=0.06, v_scale=6), pages=POOL), tiny(pages=POOL)
    scaled, wanted = (engine.score(PROMPT, PROMPT, logits=True).logits for engine in (llm, plain))
    np.testing.assert_array_equal(scaled[0], wanted[0])  # from the BF16 cache
    assert 0 < np.abs(scaled - wanted).mean() < 0.02 and llm.stats().saturated_values == 0


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def indexed(weight_map):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "part-1")
        edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)

    return damage


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (tensors(lambda t: t.pop(Q_PROJ)), f"no tensor {Q_PROJ}"),
        (tensors(lambda t: t.update({Q_PROJ: t[Q_PROJ][:-1]})), rf"{Q_PROJ} has shape \(63, 64\)"),
        (tensors(lambda t: t.update({Q_PROJ: t[Q_PROJ].astype(np.int8)})), f"{Q_PROJ} has type I8"),
        (tensors(lambda t: t.update({"model.extra": t[Q_PROJ]})), "model.extra has no place"),
        (configure(num_hidden_layers=1), "layers.1.* has no place"),
        (configure(intermediate_size=64), "input_linear.weight has shape"),
        (truncate, "model.safetensors is truncated"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never pickles"),
        (indexed({"a": "part-1", "b": "part-2"}), "has no part-2"),
        (indexed({"a": "../x"}), "no valid weight_map"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "cannot read .*config.json"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer.json"),
        (configure(model_type="mamba"), "'mamba' is not supported"),
        (configure(hidden_act="gelu"), "hidden_act to 'gelu'"),
        (configure(sliding_window=128), "sliding_window"),
        (configure(hidden_size="64"), "hidden_size must be an integer"),
        (configure(vocab_size=None), "has no vocab_size"),
        (configure(rope_parameters={"rope_type": "longrope"}), "'longrope' is not supported"),
        (configure(quantization_config={"quant_method": "hqq"}), "hqq quantisation is not supported"),
        (configure(quantization_config={"quant_method": "fp8", "weight_block_size": [1, 32]}), "1, 32"),
        (
            lambda f: edit_json(f / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"}),
            "W4A8_AWQ",
        ),
        (lambda f: edit_json(f / "adapter_config.json", r=8), "has an adapter"),
        (tensors(lambda t: t.pop("lm_head.weight")), "no tensor lm_head.weight"),
        (tensors(lambda t: t.update({f"{Q_PROJ}_scale": t[Q_PROJ]})), "q_proj is quantised, but config.json"),
        (tensors(lambda t: t.update({Q_PROJ.replace("weight", "bias"): t[Q_PROJ][0]})), "bias has no place"),
        (configure(layer_types=["sliding_attention"] * 2), "sliding_attention"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(model_copy, damage, message):
    damage(folder := model_copy())
    with pytest.raises(mkd.CheckpointError, match=message) as raised:
        tiny(folder)
    assert "\n" not in str(raised.value)


def test_a_missing_indexer_is_refused(model_copy):
    configure(indexer_types=["full"] * 3)(folder := model_copy("glm_moe_dsa"))
    with pytest.raises(mkd.CheckpointError, match=r"no tensor model\.layers\.1\.self_attn\.indexer"):
        tiny(folder)


def test_a_model_too_large_is_refused_before_its_weights_are_looked_for(tmp_path):
    shutil.copy(TINY / "granitemoe/config.json", tmp_path)
    configure(num_local_experts=1 << 30)(tmp_path)
    with pytest.raises(mkd.CapacityError, match=r"not enough memory: weights need \d+\.\d GiB"):
        mkd.Engine.load(tmp_path)


def test_default_pools_shrink_to_fit_the_machine(monkeypatch):
    monkeypatch.setattr(budget, "_free_host_memory", lambda: 400_000)
    llm = mkd.Engine.load(TINY / "granitemoe", page_size=8)
    held = jax.tree.leaves(
        [llm.prefill_weights, llm.decode_weights, llm._workers.prefill.cache, llm._workers.decode.cache]
    )
    assert sum({id(leaf): leaf.nbytes for leaf in held}.values()) < 400_000
    assert 8 <= llm.max_context == llm.stats().kv_tokens < 512


def test_a_quantised_checkpoint_gives_identical_output_and_keeps_its_recipe(
    model_copy, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "PART_BYTES", 100_000)
    folder, out = model_copy(), tmp_path / "new" / "out"
    mkd.quantize(folder, out)
    wanted = tiny(folder, pages=POOL).chat([{"role": "user", "content": "Hi"}], **LONG)
    shutil.rmtree(folder)
    assert len(list((out / "weights").iterdir())) > 1
    assert tiny(out, pages=POOL).chat([{"role": "user", "content": "Hi"}], **LONG) == wanted
    with pytest.raises(mkd.OptionError, match="holds head only as fp8"):
        tiny(out, decode=mkd.Precision("bf16"))
    with pytest.raises(mkd.CheckpointError, match="already exists"):
        mkd.quantize(TINY / "llama", out)


def test_an_interrupted_quantize_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(tensor, *rest):
        if tensor.layer == 1:
            assert not (tmp_path / "out").exists()
            (partial,) = tmp_path.glob(".out.partial-*/*")
            with pytest.raises(mkd.CheckpointError):  # what a kill at this moment would leave
                tiny(partial)
            raise KeyboardInterrupt
        return convert(tensor, *rest)

    convert = store.convert
    monkeypatch.setattr(store, "convert", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mkd.quantize(TINY / "granitemoe", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_format_1_checkpoint_still_opens():
    """format-1 was written once, by
    `mkd quantize tiny/kimi_k25 --decode int4,kv=f32,rest=bf16,activations=f32`
    with the same for --prefill. It must never be written again."""
    llm, (tokens, logits) = tiny(REFERENCE / "format-1"), expected("kimi_k25")
    assert (
        llm.describe()["decode"]["precision"]
        == mkd.Precision("int4", "f32", "bf16", activations="f32").to_dict()
    )
    np.testing.assert_allclose(llm.score(tokens[:9], tokens[9:], logits=True).logits, logits[8:-1], atol=1e-4)


@pytest.mark.slow
def test_a_format_2_checkpoint_still_opens():
    """format-2 was written once, by calibrating tiny/granitemoe, and must never be written again.

    logits.npy is what it then gave with an exact cache.
    """
    stored, (tokens, _) = tiny(REFERENCE / "format-2").model, expected("granitemoe")
    precision = stored.decode_weights.setup.precision
    assert (precision.weights, precision.kv, precision.overrides) == (
        "uint4",
        "int4",
        {"*.expert_down": "int8"},
    )
    assert stored.config.has_key_balance
    logits = mkd.forward(stored.with_kv(decode="f32").decode_weights, [tokens[:8]])
    np.testing.assert_allclose(logits, np.load(REFERENCE / "format-2" / "logits.npy"), atol=1e-4)


def test_a_format_3_checkpoint_still_opens():
    """format-3 was written once, by `mkd quantize packed/gptq-ordered`, and must never be written again."""
    matrix = mkd.Model.load(REFERENCE / "format-3", backend="xla").decode_weights.layers[0]["expert_down"]
    digests = json.loads((REFERENCE / "packed/gptq-ordered/digests.json").read_text())
    assert digest(matrix.dequantize()[1]) == digests["model.layers.0.mlp.experts.1.down_proj.weight"]
    assert matrix.order is not None and matrix.scales.dtype == np.float16


@pytest.mark.slow
@pytest.mark.parametrize("command", ["quantize", "export"])
def test_a_full_disk_gives_one_line_and_leaves_nothing(tmp_path, command):
    limited = "import resource, sys, mkd.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    program = [sys.executable, "-B", "-c", f"{limited}; sys.exit(mkd.cli.main())"]
    done = subprocess.run(
        [*program, command, TINY / "llama", tmp_path / "out"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (2, f"mkd: cannot write {tmp_path / 'out'}: File too large\n")
    assert not list(tmp_path.iterdir())


def rename_a_format(folder):
    path = folder / store.MANIFEST
    path.write_text(path.read_text().replace('"format": "int4"', '"format": "int3"'))


def flip_a_weight_byte(folder):
    largest = max((path for path in folder.glob("weights/**/d/*")), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / store.MANIFEST, format_version=4), "format version 4"),
        (lambda f: edit_json(f / store.MANIFEST, tensors={}), "disagree about tensor"),
        (rename_a_format, "damaged: a weight format must be one of .*int3"),
        (lambda f: shutil.rmtree(f / "weights"), "missing or damaged"),
        (flip_a_weight_byte, "damaged"),
    ],
)
def test_a_damaged_quantised_checkpoint_is_refused(tmp_path, damage, message):
    damage(folder := shutil.copytree(REFERENCE / "format-1", tmp_path / "copy"))
    with pytest.raises(mkd.CheckpointError, match=message):
        tiny(folder)
