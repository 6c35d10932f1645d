"""Each spelling of RoPE's settings means what transformers 5's does, which test_families.py checks."""

import json

import pytest

import mkd
from mkd.checkpoint.families import parse_config
from tests.models import TINY

ORIGINAL = "original_max_position_embeddings"
YARN, THETA = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}, {"rope_theta": 500.0}
OLD_YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 32}
PLAIN = {"rope_type": "default"} | THETA


def parsed(family="qwen3", **keys):
    raw = json.loads((TINY / family / "config.json").read_text())
    text = raw.get("text_config", raw)
    text |= dict.fromkeys(("rope_parameters", "rope_scaling", "rope_theta")) | keys
    return parse_config(raw)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "kimi_k25"])
@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": YARN} | THETA,
        {"rope_scaling": OLD_YARN} | THETA,
        {"rope_scaling": OLD_YARN | YARN | THETA},
        {"rope_parameters": YARN} | THETA,
        {"rope_parameters": YARN | {"rope_theta": None, "type": None}, "rope_scaling": {}} | THETA,
        {"rope_parameters": PLAIN, "rope_scaling": OLD_YARN},
        {"rope_parameters": PLAIN, "rope_scaling": YARN} | THETA,
        {"rope_parameters": YARN | THETA, "rope_scaling": OLD_YARN},
        {"rope_parameters": YARN | THETA | {ORIGINAL: None}, ORIGINAL: 32},
        {"rope_parameters": {"full_attention": YARN | THETA, "sliding_attention": PLAIN}},
    ],
)
def test_every_spelling_gives_the_same_model(family, keys):
    assert parsed(family, **keys) == parsed(family, rope_parameters=YARN | THETA)
    assert parsed(family, **keys).layer_configs != parsed(family, rope_parameters=YARN).layer_configs


@pytest.mark.parametrize(
    "keys",
    [
        {"partial_rotary_factor": 0.25},
        {"rope_parameters": {"partial_rotary_factor": 0.25}},
        {"rope_parameters": {"partial_rotary_factor": 0.25}, "rope_scaling": YARN},
    ],
)
def test_the_rotated_share_is_found_in_either_place(keys):
    assert len(parsed("glm4_moe", **keys).layer_configs[0].rope.frequencies) == 2


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"rope_parameters": PLAIN, "rope_theta": 10000.0}, PLAIN),
        ({"rope_parameters": YARN, ORIGINAL: 64}, YARN | {ORIGINAL: 64}),
    ],
)
def test_between_the_top_and_one_section_transformers_decides(keys, meant):
    with pytest.warns(mkd.MkdWarning, match="as transformers does"):
        assert parsed(**keys) == parsed(rope_parameters=meant)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": YARN | {"type": "linear"}}, "rope_scaling.type .* rope_scaling.rope_type"),
        (
            {"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 2}},
            "scaling.factor .*parameters.factor",
        ),
        ({"rope_scaling": PLAIN, "rope_parameters": YARN}, "scaling.rope_type .*parameters.rope_type"),
        (
            {"rope_scaling": YARN, "rope_parameters": PLAIN, "rope_theta": 9},
            "to 9 but rope_parameters.rope_theta",
        ),
        ({"rope_parameters": {"sliding_attention": PLAIN}}, "one RoPE for all layers"),
    ],
)
def test_a_contradiction_names_both_keys(keys, message):
    with pytest.raises(mkd.CheckpointError, match=message):
        parsed(**keys)


@pytest.mark.parametrize(
    ("family", "keys", "positions"),
    [
        ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 32}, 128),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: None}, "max_position_embeddings": 32}, 128),
        ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 200}, 200),
        ("qwen3", {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 100}, 100),
        ("mistral", {"rope_scaling": YARN, "max_position_embeddings": 32, "sliding_window": 64}, 64),
    ],
)
def test_yarn_lengthens_the_context_as_far_as_no_window_slides(family, keys, positions):
    assert parsed(family, **keys).max_positions == positions
