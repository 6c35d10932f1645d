"""Formats from outside the package, against built-in ones and against checkpoints rounded in NumPy."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mkd
from examples.curved4 import CURVED4
from examples.int8_kv import INT8_KV
from mkd.formats import KvFormat, Simulated, Stored, WeightFormat
from mkd.formats.activations import round_activations
from tests.models import EXACT, SMALL, TINY, edit_tensors, expected, tiny

pytestmark = pytest.mark.filterwarnings("ignore::mkd.MkdWarning")
slow = pytest.mark.slow


class Affine(WeightFormat):
    """Arrays of every reach: for each value, each 8 columns, each row and each matrix."""

    name = "int4"  # which must not get it the built-in kernels

    @property
    def arrays(self):
        return {
            "codes": Stored(jnp.uint8),
            "range": Stored(jnp.float32, columns=8, count=2),
            "row": Stored(jnp.float32, columns=None),
            "whole": Stored(jnp.float32, columns=None, rows=None),
        }

    def encode(self, values):
        whole = jnp.abs(values).max((-2, -1), keepdims=True)
        row = values.mean(-1, keepdims=True)
        groups = ((values - row) / whole).reshape(*values.shape[:-1], -1, 8)
        low, step = groups.min(-1, keepdims=True), jnp.ptp(groups, axis=-1, keepdims=True) / 15 + 1e-20
        codes = jnp.round((groups - low) / step).astype(jnp.uint8).reshape(values.shape)
        ranges = jnp.concatenate([low, step], -1).reshape(*values.shape[:-1], -1)
        return {"codes": codes, "range": ranges, "row": row, "whole": whole}

    def decode(self, arrays):
        codes = arrays["codes"]
        ranges = arrays["range"].reshape(*codes.shape[:-1], -1, 2)
        groups = codes.reshape(*codes.shape[:-1], -1, 8) * ranges[..., 1:] + ranges[..., :1]
        return groups.reshape(codes.shape) * arrays["whole"] + arrays["row"]


AFFINE = Affine()


def simulation_of(format):
    return Simulated("twin", lambda values: format.decode(format.encode(values)), 8)


def precision(weights="f32", kv="f32", rest=None):
    return mkd.Precision(weights, kv, weights if rest is None else rest, activations="f32")


def logits(model="granitemoe", **options):
    tokens, _ = expected("granitemoe" if not isinstance(model, str) else model)
    return tiny(model, **EXACT | options).score(tokens[:13], tokens[13:20], logits=True).logits


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, pytest.param(2, marks=pytest.mark.slowest)])
def test_real_formats_equal_their_simulations_in_both_phases_and_take_the_planned_bytes(mesh):
    real, twin = precision(AFFINE, INT8_KV), precision(simulation_of(AFFINE), simulation_of(INT8_KV))
    found = logits(prefill=real, decode=real, mesh=mesh)
    np.testing.assert_allclose(found, logits(prefill=twin, decode=twin), atol=2e-3)
    assert np.abs(found - logits()).max() > 0.05

    llm = tiny(prefill=real, decode=real, mesh=mesh)
    plan = mkd.plan(TINY / "granitemoe", gpus=mesh or 1, weights=AFFINE, rest=AFFINE, kv=INT8_KV)
    held = [
        sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))
        for tree in (llm.decode_weights, llm._workers.decode.cache.layers)
    ]
    assert held == [plan.weight_bytes_per_gpu, llm.stats().kv_tokens * plan.kv_bytes_per_token_per_gpu]
    assert plan.kv_bytes_per_token == 2 * 2 * 4 * (8 + 2)
    assert json.loads(json.dumps([plan.to_dict(), llm.describe()]))[0]["precision"]["kv"] == "int8 per token"


@slow
@pytest.mark.parametrize("family", [pytest.param("kimi_k25", marks=pytest.mark.slowest), "glm_moe_dsa"])
def test_a_kv_format_serves_latents_across_a_handoff_between_meshes_and_is_checked(family):
    options = {"decode": precision(kv=INT8_KV), "prefill_mesh": [2, 3], "mesh": 2}
    found, exact = logits(family, **options), logits(family)
    np.testing.assert_allclose(found[0], exact[0], atol=1e-4)
    np.testing.assert_allclose(found, logits(family, decode=precision(kv=simulation_of(INT8_KV))), atol=2e-3)
    assert np.abs(found - exact).max() > 0.01
    llm = tiny(family, **EXACT | options)
    victim = llm.submit([1, 2, 3], max_tokens=5, ignore_eos=True)
    llm.step()
    mkd.faults.inject(llm, victim, "nan_contents")
    assert llm.wait(victim).faults[0].kind == "non_finite"


def test_two_functions_under_one_name_are_two_formats(model_copy):
    factor = [1]

    def scaled(weights):
        return weights * factor[0]

    def run():
        both = precision(Simulated("same", scaled, 4), rest="f32")
        return logits(prefill=both, decode=both)

    def double_the_experts(tensors):
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            tensors[name] *= ml_dtypes.bfloat16(2)

    np.testing.assert_array_equal(run(), logits())
    factor[0] = 2
    edit_tensors(folder := model_copy(), double_the_experts)
    np.testing.assert_array_equal(run(), logits(folder))


@pytest.mark.slow
def test_simulated_kv_is_rounded_once_however_it_enters_a_pool(model_copy):
    def halve(tensors):
        for name in [name for name in tensors if name.endswith(("k_proj.weight", "v_proj.weight"))]:
            tensors[name] /= ml_dtypes.bfloat16(2)

    edit_tensors(folder := model_copy(), halve)
    halving = precision(kv=Simulated("half", lambda values: values / 2, 8))
    np.testing.assert_array_equal(logits(prefill=halving, decode=halving), logits(folder))
    as_bf16 = Simulated("as bf16", lambda values: jax.lax.reduce_precision(values, 8, 7), 16)
    np.testing.assert_array_equal(logits(decode=precision(kv=as_bf16)), logits(decode=precision(kv="bf16")))


@pytest.mark.slow
def test_a_simulated_format_runs_on_the_fast_backend_and_its_bytes_are_nominal(model_copy):
    (folder := model_copy()).joinpath("sample.txt").write_text("A page table maps tokens to pages. " * 3)
    model = mkd.Model.load(folder, prefill="f32,kv=f32", decode=mkd.Precision(CURVED4, kv=INT8_KV))
    llm = mkd.Engine.from_model(model, **SMALL)
    assert (
        llm.describe()["decode"]["operations"]["experts"]
        == "curved4 simulated in f32 x f32 activations (native)"
    )
    plans = [mkd.plan(folder, weights=weights) for weights in (CURVED4, "int4")]
    assert plans[0].weight_bytes == plans[1].weight_bytes and "nominal" in repr(plans[0])

    bystander = llm.submit([1], max_tokens=50, ignore_eos=True)
    windows = {"windows": 1, "positions": [12], "length": 6, "noise_floor": False}
    report = mkd.evaluate.text(folder, folder / "sample.txt", [llm, model], **windows, **SMALL)
    name = "f32,kv=f32/curved4,kv=int8 per token on native"
    assert list(report.kl) == [name, f"{name} (2)"] and not bystander.finish_reason
    np.testing.assert_allclose(*report.kl.values(), atol=1e-5)
    assert report.rows[0]["kl"]["mean"] > 1e-5 and report.rows[0]["weight_bytes"] == plans[0].weight_bytes
    assert "KiB (nominal)" in repr(report) and json.dumps(report.to_dict())
    with pytest.raises(mkd.OptionError, match="another model"):
        mkd.evaluate.text(model_copy("llama"), folder / "sample.txt", [model], **windows)


class Lying(Affine):
    def encode(self, values):
        return super().encode(values) | {"codes": values}


class Rotating(WeightFormat):
    """It mixes each whole row, but declares that values stand alone."""

    name, arrays = "rotating", property(lambda self: {"codes": Stored(jnp.float32)})

    def encode(self, values):
        return {"codes": values[..., ::-1]}

    def decode(self, arrays):
        return arrays["codes"][..., ::-1]


class WideBlocks(KvFormat):
    name, encode, decode = "wide", None, None
    arrays = property(lambda self: {"codes": Stored(jnp.uint8, columns=32)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"decode": precision(Lying())}, r"declares .*uint8.* but encodes them as .*float32"),
        (lambda: {"decode": precision(Rotating()), "mesh": 2}, "rotating cannot be split over devices"),
        (
            lambda: {"decode": precision(kv=WideBlocks())},
            "8 columns, which is no multiple of wide's block of 32",
        ),
        (
            lambda: {"decode": precision(Simulated("flat", jnp.ravel, 4))},
            "flat must return floats of the shape",
        ),
        (lambda: {"decode": precision(kv=Simulated("eager", np.asarray, 4))}, "eager needs concrete values"),
        (
            lambda: {"decode": precision(AFFINE), "backend": "native"},
            "native backend has no int4 x f32 .* kernels",
        ),
        (lambda: {"decode": precision(kv=AFFINE)}, "instance of mkd.formats.KvFormat"),
        (lambda: {"decode": precision(Affine)}, "instance of mkd.formats.WeightFormat"),
        (lambda: {"decode": Simulated("x", jnp.abs, 0)}, "bits must be a number"),
    ],
)
def test_a_format_that_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(mkd.OptionError, match=message):
        tiny(**options())


def test_a_format_cannot_change_and_is_not_stored(tmp_path):
    format = Affine()
    format.levels = 15
    with pytest.raises(AttributeError, match="make a new one"):
        format.levels = 7
    with pytest.raises(mkd.OptionError, match="only built-in formats"):
        mkd.quantize(TINY / "llama", tmp_path / "out", decode=mkd.Precision(format))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: mkd.formats.quantize(x, "int3"),
        lambda x: mkd.formats.Matrix(x, format="int3").dequantize(),
        lambda x: mkd.backends.get("native").matmul(x, mkd.formats.Matrix(x, activations="int3")),
        lambda x: round_activations(x, "int3"),
        lambda x: mkd.formats.kv_format("int3"),
        lambda x: mkd.plan(TINY / "llama", kv="int3"),
        lambda x: mkd.backends.get("int3"),
    ],
)
def test_an_unknown_name_never_falls_through_to_another(use):
    with pytest.raises(mkd.OptionError, match="int3"):
        use(np.ones((32, 32), np.float32))
