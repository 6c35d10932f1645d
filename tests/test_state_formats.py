"""Recurrent state in a narrower format: how it is rounded, and the tools that ask what that costs."""

import jax
import ml_dtypes
import numpy as np
import pytest

import mkd
from mkd.formats import Simulated
from mkd.formats.state import STATE_FORMATS
from tests.models import EXACT, SMALL, TINY, copy_with_tokenizer, random_prompt

MODEL, TOKENS = "kimi_linear", random_prompt(0, 12)


def in_bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def in_fp8(values):
    """Each row's peak is brought between 128 and 256 by a power of two."""
    _, exponents = np.frexp(np.abs(values).max(-1, keepdims=True))
    scales = np.ldexp(np.float32(1), exponents - 8)
    return (values / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales


ROUNDINGS = {"bf16": in_bf16, "fp8": in_fp8}


@pytest.fixture(scope="module")
def model():
    return mkd.Model.load(TINY / MODEL, progress=False, **EXACT)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rows_of_any_size_round_as_numpy_does_and_only_once(name):
    dice, format = np.random.default_rng(0), STATE_FORMATS[name]
    values = (dice.normal(size=(200, 16)) * 10 ** dice.uniform(-20, 20, (200, 1))).astype(np.float32)
    values[0] = 0
    round_trip = jax.jit(lambda values: format.decode(format.encode(values)))
    np.testing.assert_array_equal(once := round_trip(values), ROUNDINGS[name](values))
    np.testing.assert_array_equal(round_trip(once), once)


@pytest.mark.slow
def test_inspect_and_forward_round_the_state_after_every_token_as_a_simulation_does(model):
    narrow = model.with_kv(state="fp8")
    simulated = model.with_kv(
        state=Simulated("numpy", lambda x: jax.pure_callback(in_fp8, x, x, vmap_method="expand_dims"), bits=8)
    )
    exact, ours, theirs = (mkd.inspect(one, TOKENS[:1], TOKENS[1:]) for one in (model, narrow, simulated))
    assert ours.state.keys() == set(model.config.recurrent_layers)
    for layer, state in ours.state.items():
        np.testing.assert_array_equal(state, theirs.state[layer])
        assert 0.005 < np.linalg.norm(state - exact.state[layer]) / np.linalg.norm(state) < 0.5
    by_forward = mkd.forward(narrow.decode_weights, [TOKENS])[0]
    loss, disagreement = (np.abs(ours.logits - other).mean() for other in (exact.logits, by_forward))
    assert disagreement < loss / 10


@pytest.mark.slow
def test_eval_ranks_the_formats_of_state_and_gives_their_bytes(tmp_path):
    folder = copy_with_tokenizer(MODEL, tmp_path / "model")
    (folder / "text.txt").write_text("".join(map(chr, np.random.default_rng(0).integers(32, 127, 99))))
    recipes = [f"f32,kv=f32/f32,kv=f32,state={state}" for state in ("bf16", "fp8")]
    asked = {"windows": 1, "positions": [20], "length": 30, "noise_floor": False}
    report = mkd.evaluate.text(folder, folder / "text.txt", recipes, **asked, **SMALL)
    wide, narrow = report.rows
    assert 0 < 10 * wide["kl"]["mean"] < narrow["kl"]["mean"]
    assert wide["bits"]["state"] == 16 > narrow["bits"]["state"] > 8
    assert narrow["state_bytes_per_request"] == mkd.plan(folder, state="fp8").state_bytes_per_request
    assert "state a request" in repr(report)


def test_eval_refuses_a_format_of_state_for_a_model_with_none(tmp_path):
    folder = copy_with_tokenizer("granitemoe", tmp_path / "model")
    (folder / "text.txt").write_text("Some text. " * 20)
    with pytest.raises(mkd.OptionError, match="has no recurrent layer"):
        mkd.evaluate.text(folder, folder / "text.txt", ["bf16,state=fp8"], **SMALL)
