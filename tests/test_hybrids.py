"""The families with recurrent layers: their configs and tensors, and what their fixtures can notice."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.files import Location
from mkd.checkpoint.tensor_files import index_tensors
from mkd.model.inventory import inventory
from tests.models import (
    EXACT,
    HYBRIDS,
    TINY,
    copy_with_tokenizer,
    edit_json,
    edit_tensors,
    expected,
    random_prompt,
    same_output,
    tiny,
)
from tests.reference import k3_index

slow, slowest = pytest.mark.slow, pytest.mark.slowest


def config_of(family, **changes):
    """A dictionary among the changes is merged into that section."""
    raw = json.loads((TINY / family / "config.json").read_text())
    text = raw.get("text_config", raw)
    text |= {key: text.get(key, {}) | new if isinstance(new, dict) else new for key, new in changes.items()}
    return raw


def forward_errors(folder, family, **options):
    """At each position."""
    tokens, logits = expected(family)
    weights = mkd.Model.load(folder, progress=False, **EXACT, **options).decode_weights
    return np.abs(mkd.forward(weights, [tokens])[0] - logits).max(-1)


def stored(folder):
    checkpoint = open_checkpoint(Location(folder))
    source = checkpoint.open_source()
    return {tensor.path: source.read(tensor, [None])[0] for tensor in inventory(checkpoint.config)}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"linear_attn_config": {"allow_neg_eigval": True}}, "allow_neg_eigval"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [0, 2], "full_attn_layers": [1]}}, "1 to 3"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": []}}, "every"),
        ("kimi_k3", {"latent_moe_use_norm": False}, "latent_moe_use_norm"),
        ("kimi_k3", {"hidden_act": "gelu"}, "hidden_act"),
        ("kimi_k3", {"linear_attn_config": {"gate_lower_bound": 5}}, "gate_lower_bound"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "no multiple"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "1 entries for 2 layers"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("glm5_next", {"mhc": False}, "mhc"),
        ("glm5_next", {"index_kpool": 3}, "no multiple of its index_kpool"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ("glm5_next", {"linear_attn_config": {"kda_layers": [0, 1], "full_attn_layers": [2]}}, "differ"),
        ("glm5_next", {"indexer_types": ["full", "shared", "full"]}, "none to share"),
        ("glm_moe_dsa", {"index_kpool": 4}, "index_kpool"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
    ],
)
def test_settings_that_change_the_mathematics_are_refused_by_name(family, changes, message):
    with pytest.raises(mkd.CheckpointError, match=message):
        parse_config(config_of(family, **changes))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm5_next", "kimi_k3"])
def test_a_language_model_by_itself_has_the_same_layers(family):
    raw = config_of(family)
    assert parse_config(raw["text_config"]).layer_configs == parse_config(raw).layer_configs


def test_qwens_layers_follow_the_interval_if_they_are_not_listed():
    raw = config_of("qwen3_5", layer_types=None, num_hidden_layers=7, full_attention_interval=3)
    assert parse_config(raw).recurrent_layers == (0, 1, 3, 4, 6)


def test_k3s_name_patterns_are_those_of_moonshots_code_and_each_is_read(tmp_path):
    raw = config_of("kimi_k3")
    entries = index_tensors([TINY / "kimi_k3" / "model.safetensors"])
    wanted = {name: entry.shape for name, entry in entries.items() if not name.startswith(k3_index.VISION)}
    shapes = k3_index.language_model(raw["text_config"])
    assert shapes == wanted and len(wanted) < len(entries)

    def read_among(names):
        k3_index.write_hollow(tmp_path, dict.fromkeys(names, "one.safetensors"), shapes | {"more": (1,)})
        return k3_index.names_read(tmp_path)

    edit_json(tmp_path / "config.json", **raw)
    assert read_among(entries) == shapes.keys()
    with pytest.raises(mkd.CheckpointError, match="tensor more has no place"):
        read_among([*entries, "more"])
    with pytest.raises(mkd.CheckpointError, match=r"no tensor .*output_attn_res_proj"):
        read_among([name for name in entries if "output_attn_res_proj" not in name])


def test_rates_past_the_last_head_must_be_padding(model_copy):
    name = "language_model.model.layers.0.self_attn.A_log"
    edit_tensors(folder := model_copy("kimi_k3"), lambda tensors: tensors[name].fill(1))
    with pytest.raises(mkd.CheckpointError, match="more rates than the 8 heads"):
        stored(folder)


def test_qwens_joined_projection_is_cut_with_its_codes_and_scales(model_copy):
    name, folder = "model.layers.0.linear_attn.in_proj_qkv.weight", model_copy("qwen3_5")
    random = np.random.default_rng(0)
    codes = random.integers(-128, 128, (192, 64), dtype=np.int8)
    scales = random.uniform(1, 2, (192, 1)).astype(ml_dtypes.bfloat16)
    edit_tensors(folder, lambda tensors: tensors.update({name: codes, f"{name}_scale": scales}))
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    quantization["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    edit_json(folder / "config.json", quantization_config=quantization)
    found = stored(folder)
    parts = [found[f"layers.0.delta_{one}"] for one in "qkv"]
    assert {part.format for part in parts} == {"int8"}
    joined = np.concatenate([part.dequantize() for part in parts])
    np.testing.assert_array_equal(joined, codes * scales.astype(np.float32))


@pytest.mark.parametrize("family", HYBRIDS)
def test_an_export_and_an_mtp_layer_are_refused_before_any_weight_is_read(family, tmp_path):
    with pytest.raises(mkd.OptionError, match="exports no model with recurrent layers"):
        mkd.export(TINY / family, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(mkd.CheckpointError, match="runs no MTP layer"):
        tiny(family, draft="mtp")
    assert open_checkpoint(Location(TINY / family)).find_mtp() is None


def test_key_heads_must_divide_among_the_devices():
    with pytest.raises(mkd.OptionError, match="4 key heads cannot be split over 8 devices"):
        tiny("qwen3_5", mesh=8)


@slowest
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}),
        ("kimi_linear", {"moe_renormalize": False}),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 0.25}}),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": -4.0}}),
        ("glm5_next", {"swiglu_limit": 11.0}),
        ("glm5_next", {"hc_sinkhorn_iters": 19}),
        ("glm5_next", {"index_topk": 12}),
        ("kimi_k3", {"linear_attn_config": {"gate_lower_bound": None}}),
        ("kimi_k3", {"activation_situ_beta": 5.0}),
        ("kimi_k3", {"activation_situ_linear_beta": None}),
        ("kimi_k3", {"attn_res_block_size": 3}),
    ],
    ids=str,
)
def test_the_fixtures_notice_another_setting(model_copy, family, changes):
    edit_json((folder := model_copy(family)) / "config.json", **config_of(family, **changes))
    assert forward_errors(folder, family).max() > 1e-3


@slowest
@pytest.mark.parametrize("family", HYBRIDS)
def test_forward_matches_the_oracle_and_would_not_without_any_one_vector_or_gate(family):
    tokens, logits = expected(family)
    weights = mkd.Model.load(TINY / family, progress=False, **EXACT).decode_weights

    def error(weights):
        return np.abs(mkd.forward(weights, [tokens])[0] - logits).max()

    assert error(weights) < 1e-4
    small = {t.name: (t, value) for t, value in weights.tensors().items() if t.role in ("vector", "router")}
    for tensor, value in small.values():
        zeroed = weights.layer(tensor.layer) | {tensor.name: jax.tree.map(lambda array: array * 0, value)}
        layers = tuple(zeroed if n == tensor.layer else one for n, one in enumerate(weights.layers))
        edited = weights.replace(outer=zeroed) if tensor.layer is None else weights.replace(layers=layers)
        assert error(edited) > 1e-2, tensor.path


@slowest
@pytest.mark.parametrize("family", ["glm5_next", "kimi_k3", "qwen3_5"])
def test_gradients_match_a_finite_difference(family):
    tokens, path = expected(family)[0][:8], "layers.0.decay_log_rate"
    weights = mkd.Model.load(TINY / family, progress=False, **EXACT).decode_weights

    @jax.jit
    def loss(shift):
        edited = weights.with_tensors({path: weights.layers[0]["decay_log_rate"] + shift})
        return (mkd.forward(edited, [tokens]) ** 2).sum()

    np.testing.assert_allclose(jax.grad(loss)(0.0), (loss(3e-3) - loss(-3e-3)) / 6e-3, rtol=0.02, atol=0.1)


@slowest
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("kimi_linear", {"mesh": 4}),
        ("qwen3_5_moe", {"prefill_mesh": [0, 1], "mesh": [4, 5, 6, 7]}),
        ("glm5_next", {"mesh": 2, "kv_sharding": "tokens"}),
        ("kimi_k3", {"mesh": 4}),
        ("glm5_next", {"backend": "xla", "page_size": 6, "prefill_chunk": 18}),  # groups span pages
    ],
    ids=str,
)
def test_other_layouts_match_the_oracle(family, options):
    llm, (tokens, logits) = tiny(family, **EXACT, **options), expected(family)
    scored = llm.score(tokens[:21], tokens[21:], logits=True)
    np.testing.assert_allclose(scored.logits, logits[20:-1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(mkd.forward(llm.decode_weights, [tokens])[0], logits, rtol=0, atol=1e-4)


@slowest
@pytest.mark.optimised
@pytest.mark.parametrize("family", HYBRIDS)
def test_output_is_the_same_to_the_bit_in_any_batch_and_chunk(family):
    model = mkd.Model.load(TINY / family, progress=False, backend="native")
    sizes = {"page_size": 8, "max_context": 96, "max_batch": 8, "prefix_cache": False}
    prompts = [random_prompt(seed, length) for seed, length in enumerate((37, 5, 18, 23, 2))]
    settings = {"max_tokens": 12, "ignore_eos": True}
    alone = mkd.Engine.from_model(model, prefill_chunk=16, **sizes)
    wanted = [alone.generate(prompt, **settings) for prompt in prompts]
    together = mkd.Engine.from_model(model, prefill_chunk=64, **sizes)
    requests = [together.submit(prompt, **settings) for prompt in prompts]
    assert all(map(same_output, map(together.wait, requests), wanted))


@slowest
@pytest.mark.parametrize("kv", ["fp8", "int8"])
def test_pooled_index_keys_read_back_from_a_narrow_cache_choose_as_forward_does(kv):
    precision, (tokens, _) = mkd.Precision("f32", kv=kv), expected("glm5_next")
    llm = tiny("glm5_next", prefill=precision, decode=precision)
    scored = llm.score(tokens[:21], tokens[21:], logits=True).logits
    errors = np.abs(scored - mkd.forward(llm.decode_weights, [tokens])[0, 20:-1]).max(-1)
    assert np.median(errors) < 1e-3


@slowest
@pytest.mark.parametrize("family", ["glm5_next", "kimi_k3", "qwen3_5_moe"])
def test_a_quantised_or_saved_checkpoint_holds_the_same_weights(family, tmp_path):
    model = mkd.Model.load(TINY / family, progress=False)
    model.save(tmp_path / "saved")
    mkd.quantize(TINY / family, tmp_path / "quantised", progress=False)
    for folder in ("saved", "quantised"):
        loaded = mkd.Model.load(tmp_path / folder, progress=False)
        for phase in ("prefill_weights", "decode_weights"):
            jax.tree.map(np.testing.assert_array_equal, getattr(loaded, phase), getattr(model, phase))


@slowest
@pytest.mark.parametrize("family", ["glm5_next", "kimi_k3", "qwen3_5_moe"])
def test_calibration_lowers_the_error_of_every_layer(family, tmp_path):
    folder = copy_with_tokenizer(family, tmp_path / "model")
    words = np.random.default_rng(0).choice(["page", "slot", "the", "of", "state", "holds", "a"], 1000)
    (tmp_path / "text.txt").write_text(" ".join(words))
    recipe = dict.fromkeys(("prefill", "decode"), "int4,rest=int8,kv=int8,layers.*.delta_[qkvo]=int4")
    done = mkd.quantize(
        folder, tmp_path / "out", calibrate=tmp_path / "text.txt", calibration_steps=0, **recipe
    )
    for heading in ("attention_error_over_nearest", "error_over_nearest"):
        assert {row["layer"] for row in done.calibration[heading]} >= {1, 2}
        assert all(row["gptq"] < 1 for row in done.calibration[heading])
    assert len(tiny(done).generate([1, 2, 3], max_tokens=4, ignore_eos=True).token_ids) == 4
