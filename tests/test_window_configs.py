"""Which layers have a sliding window, for the keys that each family's config.json can hold."""

import json

import pytest

import mkd
from mkd.checkpoint.families import parse_config
from tests.models import TINY

SLIDING, FULL = "sliding_attention", "full_attention"
KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
ON = {"use_sliding_window": True, "sliding_window": 100}


def windows(family, **keys):
    """Of two layers with 8,192 positions."""
    raw = json.loads((TINY / family / "config.json").read_text())
    raw = {key: value for key, value in raw.items() if key not in KEYS}
    config = parse_config(raw | {"max_position_embeddings": 8192} | keys)
    return [layer.window for layer in config.layer_configs]


@pytest.mark.parametrize(
    ("family", "keys", "wanted"),
    [
        ("mistral", {}, [4096, 4096]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"sliding_window": 8191, "max_window_layers": 1}, [8191, 8191]),
        ("mistral", {"sliding_window": 8192}, [None, None]),
        ("mistral", {"layer_types": [FULL, SLIDING]}, [None, 4096]),  # transformers reads it as Ministral
        ("mixtral", {}, [None, None]),
        ("mixtral", {"sliding_window": 100}, [100, 100]),
        ("qwen2", {"sliding_window": 100, "max_window_layers": 0}, [None, None]),
        ("qwen2", ON, [None, None]),
        ("qwen2", ON | {"num_hidden_layers": 29}, [*[None] * 28, 100]),
        ("qwen2", ON | {"max_window_layers": 1}, [None, 100]),
        ("qwen2", ON | {"max_window_layers": 1, "layer_types": [SLIDING, FULL]}, [100, None]),
        ("qwen2", ON | {"max_window_layers": 0, "sliding_window": None}, [None, None]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0}, [4096, 4096]),
        ("qwen3_moe", ON | {"max_window_layers": 1}, [100, 100]),
        ("qwen3_moe", {"sliding_window": 100}, [None, None]),
        ("llama", {"sliding_window": 8192}, [None, None]),
        ("llama", {"sliding_window": 100, "use_sliding_window": False}, [None, None]),
    ],
)
def test_the_windows_are_those_of_transformers(family, keys, wanted):
    assert windows(family, **keys) == wanted


def test_a_qwen_window_slides_in_the_context_that_yarn_adds():
    yarn = {"rope_type": "yarn", "factor": 4.0}
    keys = ON | {"sliding_window": 8192, "max_window_layers": 1}
    assert windows("qwen2", rope_scaling=yarn, **keys) == [None, 8192]


def test_a_switch_that_transformers_ignores_is_obeyed_with_a_warning():
    with pytest.warns(mkd.MkdWarning, match="transformers ignores for mistral"):
        assert windows("mistral", sliding_window=100, use_sliding_window=False) == [None, None]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"sliding_window": 100}, "llama models have no window"),
        ("deepseek_v3", {"sliding_window": 100}, "deepseek_v3 models have no window"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "has linear_attention"),
        ("qwen3", {"layer_types": [FULL, "indexed_attention"]}, "has indexed_attention"),
        ("qwen2", {"layer_types": [FULL, SLIDING]}, "use_sliding_window is false"),
        ("mistral", {"layer_types": [FULL, SLIDING], "sliding_window": None}, "sliding_window is not set"),
        ("qwen2", ON | {"layer_types": [SLIDING]}, "1 entries for 2 layers"),
        ("mixtral", ON | {"layer_types": [FULL, SLIDING]}, "every layer of a mixtral model"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be"),
        ("mistral", {"sliding_window": [64, None]}, "sliding_window must be"),
        ("mistral", {"rope_parameters": {FULL: {"rope_theta": 9.0}}}, "no layer_types"),
    ],
)
def test_what_cannot_be_run_as_written_is_refused(family, keys, message):
    with pytest.raises(mkd.CheckpointError, match=message):
        windows(family, **keys)
