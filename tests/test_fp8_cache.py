"""The FP8 cache on weights that do not suit a scale of 1, against the same weights with a float32 cache."""

import json

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mkd
from mkd.backends.attention import attend
from mkd.checkpoint.families import parse_config
from mkd.formats import Matrix, Rows, kv_format, quantize
from mkd.formats.kv_transform import RotatingCentre, as_turns
from mkd.model.inventory import inventory
from mkd.model.kv_ranges import decides_ranges, layer_ranges
from tests.models import F32, SMALL, TINY, edit_tensors, random_prompt, same_output

FP8_CACHE = mkd.Precision("f32", kv="fp8")
PROMPT, REPLY = random_prompt(0, 13), random_prompt(1, 12)
slow, slowest = pytest.mark.slow, pytest.mark.slowest


def edited(folder, edit):
    """`edit` changes one layer's attention, given as float32 arrays by the rest of their names."""

    def edit_layers(tensors):
        for prefix in {
            name.partition("self_attn.")[0] + "self_attn." for name in tensors if "self_attn." in name
        }:
            names = [name for name in tensors if name.startswith(prefix)]
            layer = {name.removeprefix(prefix): tensors[name].astype(np.float32) for name in names}
            edit(layer)
            tensors.update({prefix + name: array.astype(ml_dtypes.bfloat16) for name, array in layer.items()})

    edit_tensors(folder, edit_layers)
    return folder


def large_biases(layer):
    """In fast columns and slow. Values that the output projection ignores cannot hide the rest."""
    dice = np.random.default_rng(0)
    layer["k_proj.bias"] += dice.choice([-40, 0, 40], layer["k_proj.bias"].shape)
    layer["v_proj.bias"][0] = 60
    width = len(layer["v_proj.bias"]) // (4 if "k_norm.weight" not in layer else 2)
    layer["o_proj.weight"][:, width] = -layer["o_proj.weight"][:, 0]  # the next head shares that value


def large_biases_before_a_norm(layer):
    layer["k_proj.bias"] += np.random.default_rng(0).choice([-40, 0, 40], layer["k_proj.bias"].shape)
    layer["k_norm.weight"] *= 32


def uneven_columns(layer):
    """The same model, with columns of its values and keys far too large or too small for FP8."""
    heads = layer["o_proj.weight"].shape[1] // len(layer["v_proj.weight"])
    sizes = np.resize([2.0**12, 2.0**-14, 1, 1], len(layer["v_proj.weight"]))
    layer["v_proj.weight"] *= sizes[:, None]
    layer["o_proj.weight"] /= np.tile(sizes, heads)
    layer["k_norm.weight"] *= sizes[:16]  # the columns of a pair are alike
    layer["q_norm.weight"] /= sizes[:16]


def uneven_latents(layer):
    sizes = np.resize([2.0**14, 2.0**-8, 1, 1], 32)
    layer["kv_a_layernorm.weight"] *= sizes
    layer["kv_b_proj.weight"] /= sizes
    if "indexer.wq_b.weight" in layer:
        sizes = np.resize([2.0**14] * 2 + [2.0**-8] * 2, len(layer["indexer.k_norm.weight"]))
        layer["indexer.k_norm.weight"] *= sizes
        layer["indexer.k_norm.bias"] *= sizes
        layer["indexer.wq_b.weight"] /= np.resize(sizes, len(layer["indexer.wq_b.weight"]))[:, None]


def load(folder, **options):
    return mkd.Model.load(folder, **{"prefill": F32, "decode": FP8_CACHE} | options)


def engine(model):
    return mkd.Engine.from_model(model, kv_memory="1MiB", **SMALL)


def error(model):
    llm = engine(model)
    exact = mkd.forward(model.with_kv(decode="f32").decode_weights, [PROMPT + REPLY])[0, len(PROMPT) - 1 : -1]
    found = np.abs(llm.score(PROMPT, REPLY, logits=True).logits - exact).mean()
    assert llm.stats().saturated_values == 0
    return found


def own_attention():
    return mkd.backends.get("xla").replace(
        attend=lambda q, keys, values, rows, scale: mkd.backends.get("xla").attend(
            q, keys, values, Rows(rows.pages, rows.starts, rows.counts), scale
        )
    )


@pytest.mark.parametrize(
    ("family", "edit", "options", "unfitted"),
    [
        ("qwen2", large_biases, {}, 0.29),
        pytest.param("qwen2", large_biases, {"mesh": 8, "kv_sharding": "tokens"}, 0.29, marks=slow),
        pytest.param("glm4_moe", large_biases_before_a_norm, {"prefill": FP8_CACHE}, 0.41, marks=slowest),
        pytest.param("qwen3", uneven_columns, {}, 0.85, marks=slow),
        pytest.param("glm_moe_dsa", uneven_latents, {}, 0.88, marks=slow),
    ],
)
def test_fitting_removes_most_of_the_error(model_copy, family, edit, options, unfitted):
    """`unfitted` is the logits' error with no centres or factors. Ordinary weights have 5% to 23% of it."""
    assert error(load(edited(model_copy(family), edit), **options)) < unfitted / 4


def test_ordinary_weights_are_cached_as_they_are():
    assert load(TINY / "qwen2").decode_weights.kv_scales == ()


@pytest.mark.parametrize("backend", ["native", "xla", own_attention()], ids=str)
def test_attention_adds_the_centre_at_any_position(backend):
    dice, backend = np.random.default_rng(0), mkd.backends.get(backend)
    keys, values = dice.normal(size=(2, 3, 2, 8, 8)).astype(
        ml_dtypes.float8_e4m3fn
    )  # pages, heads, slots, width
    q = dice.normal(size=(1, 1, 2, 8)).astype(np.float32)
    amplitudes, phases, rates = dice.uniform(0, 3, (3, 2, 8))
    rates, entries = as_turns(rates), np.int32([[0, 7, 130_000]])
    centre = RotatingCentre(amplitudes.astype(np.float32), as_turns(phases), rates)
    rows = Rows(np.int32([[0, 1, 2]]), np.int32([20]), np.int32([1]), centre, entries)
    pages = [
        mkd.formats.Pages({"codes": jnp.asarray(x.view(np.uint8))}, kv_format("fp8"), 0.5, backend=backend)
        for x in (keys, values)
    ]
    found = attend(q, *pages, rows, 0.3)

    positions = (entries.T * 8 + np.arange(8)).ravel()[:21, None, None]
    keys, values = (x.astype(float).swapaxes(1, 2).reshape(24, 2, 8)[:21] * 0.5 for x in (keys, values))
    keys += amplitudes * np.cos(phases + positions * (rates * 2 * np.pi / 2**32))
    weights = np.exp(0.3 * np.einsum("hd,shd->sh", q[0, 0], keys))
    np.testing.assert_allclose(
        found[0, 0], np.einsum("sh,shd->hd", weights / weights.sum(0), values), atol=1e-5
    )


@pytest.mark.parametrize("family", ["qwen2", "glm4_moe", "olmoe"])
def test_no_input_leaves_the_ranges(family):
    """Random inputs, and the worst for each column, which is its own row."""
    config, dice = (
        parse_config(json.loads((TINY / family / "config.json").read_text())),
        np.random.default_rng(0),
    )
    shape, pairs = config.layer_configs[0].attention, len(config.layer_configs[0].rope.frequencies)
    deciding = [tensor for tensor in inventory(config) if tensor.layer == 1 and decides_ranges(tensor)]
    layer = {t.name: dice.normal(size=t.shape) * (90 if "bias" in t.name else 1) for t in deciding}
    ranges = layer_ranges(config, 0, {name: Matrix(array) for name, array in layer.items()})

    def normed(x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True))

    rows = np.concatenate([layer["k"], layer["v"]]) * layer["attention_norm"]
    x = (
        normed(np.concatenate([rows, -rows, dice.normal(size=(500, config.hidden))]))
        * layer["attention_norm"]
    )
    k, v = (x @ layer[name].T + layer.get(f"{name}_bias", 0) for name in "kv")
    if shape.qk_norm:
        k = normed(k.reshape(len(x), -1, len(layer["k_norm"]))) * layer["k_norm"]
    limit = shape.qkv_limit or np.inf
    k, v = (one.reshape(len(x), -1, shape.head_dim).clip(-limit, limit) for one in (k, v))
    turns = np.exp(
        1j * dice.integers(10**5, size=(len(x), 1, 1)) * np.array(config.layer_configs[0].rope.frequencies)
    )
    turned = (k[..., :pairs] + 1j * k[..., pairs : 2 * pairs]) * turns
    k[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
    k[..., : 2 * pairs] -= (ranges["keys"].rotating[:, : 2 * pairs] * np.tile(turns, 2)).real
    for found, range in zip((k, v), ranges.values(), strict=True):
        assert 0.1 < (np.abs(found - range.constant) / range.radius).max() <= 1


def test_the_first_layer_is_bounded_by_the_vocabulary():
    """A row that could pass FP8's range, but that no token's embedding lies along."""
    weights = load(TINY / "llama").decode_weights
    rows = np.array(weights.layers[0]["v"].dequantize())
    rows[0] *= 64
    edits = [weights.with_tensors({f"layers.{layer}.v": quantize(rows, "f32")}) for layer in range(2)]
    assert [list(dict(one.kv_scales)) for one in edits] == [[], ["1.values.factors"]]
    embedding = (
        weights.outer["embedding"]
        .at[5]
        .set((rows[0] * weights.layers[0]["attention_norm"]).astype(jnp.bfloat16))
    )
    assert "0.values.factors" in dict(edits[0].with_tensors({"embedding": embedding}).kv_scales)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_checkpoints_own_scale_is_made_up_for(model_copy, scale):
    own = {"k_scale": np.full(1, scale), "v_scale": np.full(1, scale)}
    scales = dict(load(edited(model_copy(), lambda layer: layer.update(own))).decode_weights.kv_scales)
    for name in ("1.keys", "1.values"):
        steps = scales[name] * np.array(scales[f"{name}.factors"])
        assert (
            scales[name] == pytest.approx(scale, rel=0.01)
            and (steps > 1 / 64).all()
            and (steps < 1 / 4).all()
        )


@slow
def test_each_process_and_a_stored_copy_fit_the_cache_alike(model_copy, tmp_path):
    folder = edited(model_copy("glm4_moe"), large_biases_before_a_norm)
    stored = mkd.quantize(folder, tmp_path / "stored", prefill="bf16", decode="bf16,rest=int4,kv=fp8")
    for source in (folder, stored):
        found = {mkd.Model.load(source, role=role).decode_weights.kv_scales for role in ("prefill", "decode")}
        assert len(found) == 1 and "1.keys.amplitudes" in dict(found.pop())


def test_edited_weights_leave_no_stale_scales():
    model = load(TINY / "llama")
    larger = {"layers.1.v": quantize(model.decode_weights.layers[1]["v"].dequantize() * 4096, "f32")}
    prefill, decode = (
        weights.with_tensors(larger) for weights in (model.prefill_weights, model.decode_weights)
    )
    wanted = decode.kv_scales
    assert min(dict(wanted)["1.values.factors"]) >= 128
    assert (
        model.with_weights(prefill=prefill).decode_weights.kv_scales == wanted
    )  # it holds prompts' values too
    assert model.with_weights(decode=decode.replace(kv_scales=())).decode_weights.kv_scales == wanted
    assert (
        model.with_weights(decode=decode).with_weights(decode=model.decode_weights).decode_weights.kv_scales
        == ()
    )


@slowest
@pytest.mark.optimised
def test_centred_keys_do_not_depend_on_the_batch_and_are_inspected_whole(model_copy):
    model = load(edited(model_copy("qwen2"), large_biases))
    llm, greedy = engine(model), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    assert same_output(llm.generate(PROMPT, **greedy), llm.generate([REPLY, PROMPT, [1]], **greedy)[1])
    ours, exact = (mkd.inspect(one, PROMPT).kv[0] for one in (model, model.with_kv(decode="f32")))
    for name in ("keys", "values"):
        assert np.abs(exact[name]).max() > 40 and np.abs(ours[name] - exact[name]).max() < 0.3
