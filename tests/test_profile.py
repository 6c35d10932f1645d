"""A real trace of an engine on the native backend."""

import gzip
import json

import jax
import pytest

import mkd
from mkd.bench.profile import read_profile
from tests.models import TINY, random_prompt, tiny

IN_EACH_LAYER = {"attention", "write", "rotate", "norm", "matmul_q", "matmul_o", "router", "experts"}
OUTSIDE_LAYERS = {"check", "head", "sampling"}

# JAX's reader warns of one of its own types.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:builtin type event_stats")]


def slices(text):
    return [event for event in json.loads(text)["traceEvents"] if event.get("ph") == "X"]


def test_a_trace_names_the_layers_and_operations_of_both_phases(tmp_path):
    llm, config = tiny(), json.loads((TINY / "granitemoe" / "config.json").read_text())
    llm.generate(random_prompt(0, 12), max_tokens=3)
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        llm.generate(random_prompt(1, 12), max_tokens=3)

    (perfetto,) = tmp_path.rglob("perfetto_trace.json.gz")
    shown = slices(gzip.decompress(perfetto.read_bytes()))
    names = {event["name"].partition(".")[0] for event in shown}
    assert "ffi_call" not in names and names >= IN_EACH_LAYER | {"head"}

    profile, layers = read_profile(tmp_path), range(config["num_hidden_layers"])
    wanted = [(layer, name) for layer in layers for name in IN_EACH_LAYER]
    wanted += [(None, name) for name in OUTSIDE_LAYERS]
    for step in ("prefill_step", "decode_step"):
        assert {(step, *one) for one in wanted} <= profile.seconds().keys()
    microseconds = sum(event["dur"] for event in shown if event["name"].startswith("experts"))
    assert profile.seconds("operation")["experts"] * 1e6 == pytest.approx(microseconds, rel=0.01)

    profile.save_timeline(tmp_path / "named.json")
    named = slices((tmp_path / "named.json").read_text())
    assert "decode_step/layer_1/experts" in {event["name"] for event in named}
    assert "decode_step" in repr(profile) and len(repr(profile).splitlines()) < 24
    with pytest.raises(mkd.OptionError, match="key"):
        profile.seconds("phase")


def test_a_folder_without_steps_is_refused(tmp_path):
    with pytest.raises(mkd.OptionError, match="holds no trace"):
        read_profile(tmp_path)
    with jax.profiler.trace(tmp_path):
        pass
    with pytest.raises(mkd.OptionError, match="shows no step"):
        read_profile(tmp_path)
