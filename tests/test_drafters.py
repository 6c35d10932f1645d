"""MTP and EAGLE-3. One that is wired wrongly still gives the right output, so the drafts' logits are tested.

reference/make_drafters.py computed them with transformers and speculators.
"""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

import mkd
from mkd.checkpoint.drafters import eagle3_config
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.files import Location
from tests.drafting import watch_drafts
from tests.models import (
    DRAFTERS,
    EXACT,
    PAGE,
    SMALL,
    TINY,
    edit_json,
    edit_tensors,
    random_prompt,
    with_drafter,
)
from tests.serving import SETTINGS, serving

pytestmark = pytest.mark.filterwarnings("error::mkd.MkdWarning")
slow, slowest = pytest.mark.slow, pytest.mark.slowest

MARKS = {"eagle3_llama": slow, "mtp_glm_moe_dsa": slow, "mtp_deepseek_v3": slow}
SHAPES = SMALL | {"max_batch": 2, "step_shapes": "few", "prefill_chunk": 7}
# At this heat the noise often decides, so random weights agree if they are given the same draws.
HOT = {"max_tokens": 40, "ignore_eos": True, "temperature": 6.0}
JOBS = [
    (random_prompt(0, 17), HOT | {"seed": 0}),
    (random_prompt(0, 16), HOT | {"seed": 1, "frequency_penalty": 2, "logit_bias": {7: 20}}),
    (random_prompt(1, 3), {"max_tokens": 20, "ignore_eos": True}),
    ([*random_prompt(0, 16), 5], HOT | {"seed": 3, "stop_token_ids": list(range(12))}),
]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return functools.cache(functools.partial(with_drafter, parent=tmp_path_factory.mktemp("drafters")))


@pytest.fixture
def draft_logits(monkeypatch):
    return watch_drafts(monkeypatch)


def drafts_after(llm, tokens, prompt, draft_logits):
    draft_logits.clear()
    llm.wait(
        llm.submit(
            tokens[:prompt], forced=tokens[prompt:], max_tokens=len(tokens) - prompt + 5, ignore_eos=True
        )
    )
    return draft_logits[0]


def assert_matches_its_oracle(llm, name, target, draft_logits):
    tokens = np.load(TINY / target.name.removeprefix("mtp_") / "expected.npz")["tokens"].tolist()
    wanted = np.load(DRAFTERS / name / "expected.npz")
    # Its first page is that of the prompts below, but for the token that follows it.
    llm.generate([*tokens[:PAGE], tokens[PAGE] ^ 1], max_tokens=1)
    for length, logits in zip(wanted["lengths"], wanted["logits"], strict=True):
        np.testing.assert_allclose(
            drafts_after(llm, tokens[: length + 1], length - 3, draft_logits), logits, atol=1e-4
        )
    assert llm.stats().prefix_hit_tokens


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=MARKS.get(name, slowest))
        for name in sorted(path.name for path in DRAFTERS.iterdir())
    ],
)
def test_three_drafts_match_an_independent_implementation(name, opened, draft_logits):
    target, draft = opened(name)
    assert_matches_its_oracle(
        mkd.Engine.load(target, draft=draft, **EXACT, **SHAPES), name, target, draft_logits
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("mtp_glm_moe_dsa", {"mesh": 2, "prefill_mesh": 1, "kv_sharding": "tokens"}, marks=slow),
        pytest.param("eagle3_llama", {"mesh": 8, "kv_sharding": "tokens"}, marks=slowest),
        pytest.param("mtp_glm4_moe", {"mesh": 4}, marks=slowest),
        pytest.param("eagle3_speculators", {"mesh": 2}, marks=slowest),
        pytest.param("mtp_deepseek_v32", {"backend": "xla"}, marks=slowest),
    ],
)
def test_they_match_on_a_mesh_and_with_a_split_cache(name, layout, opened, draft_logits):
    target, draft = opened(name)
    llm = mkd.Engine.load(target, draft=draft, **EXACT, **SHAPES, **layout)
    assert_matches_its_oracle(llm, name, target, draft_logits)


def outputs(llm):
    return [llm.wait(request) for request in [llm.submit(prompt, **settings) for prompt, settings in JOBS]]


@pytest.fixture(scope="module")
def glm(opened):
    return mkd.Model.load(opened("mtp_glm4_moe")[0])


def engine(model, draft="mtp", **options):
    memory = 9 * PAGE * mkd.plan(model.name, draft=draft).kv_bytes_per_token
    return mkd.Engine.from_model(model, draft=draft, kv_memory=memory, **SHAPES | options)


@slow
@pytest.mark.parametrize("overlap", [True, False])
def test_output_is_the_same_bit_for_bit(glm, overlap, draft_logits):
    llm = engine(glm, overlap=overlap)
    assert outputs(llm) == outputs(engine(glm, None))
    stats = llm.stats()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions and not stats.pages_in_use
    assert stats.kv_tokens == 9 * PAGE and stats.kv_bytes == sum(
        one.cache.nbytes for one in llm._workers.decode.caches
    )


@slow
def test_steps_overlap_and_the_drafts_after_several_accepted_are_those_of_one_at_a_time(glm, draft_logits):
    llm, (prompt, settings) = engine(glm), JOBS[1]
    request, lengths = llm.submit(prompt, **settings), []
    while len(request.token_ids) < 25:
        llm.step()
        if len(request.token_ids) > 1:
            assert llm._scheduler.ahead
            lengths.append(len(request.token_ids))
    llm.cancel(request)
    seen = list(draft_logits)
    assert max(np.diff(lengths)) > 2
    for length, logits in zip(lengths, seen, strict=False):
        forced = llm.submit(prompt, forced=request.token_ids[:length], **settings)
        draft_logits.clear()
        llm.wait(forced)
        np.testing.assert_array_equal(draft_logits[0], logits)


@slowest
@pytest.mark.parametrize("draft", ["mtp", "lookup", "itself"])
def test_after_warmup_no_step_with_drafts_compiles(glm, draft, draft_logits):
    llm = engine(glm, glm if draft == "itself" else draft, step_shapes="many", prefill_chunk=16)
    llm.warmup()
    before = llm.stats().compilations
    assert outputs(llm) == outputs(llm)
    llm.generate([1, 2], max_tokens=20, ignore_eos=True, logit_bias={3: 1})
    assert llm.stats().accepted_tokens and llm.stats().compilations == before


@slow
@pytest.mark.parametrize("kind", mkd.faults.KINDS + mkd.faults.HANDOFF_KINDS)
def test_a_fault_in_the_drafters_pages_is_caught_like_any_other(glm, kind):
    llm, (prompt, settings) = engine(glm), JOBS[0]
    request = llm.submit(prompt, **settings)
    while kind in mkd.faults.KINDS and len(request.token_ids) < 4:
        llm.step()
    known = len(request.token_ids)
    mkd.faults.inject(llm, request, kind)
    assert llm.wait(request).finish_reason == "aborted" and len(request.token_ids) == max(known, 1)


@slow
def test_a_prefill_process_sends_the_drafters_pages_and_steers_the_first_token(glm, tmp_path, draft_logits):
    pytest.importorskip("jax", minversion="0.11.2")
    settings = SETTINGS.replace("16", "7").replace("max_batch = 8", 'max_batch = 2\nstep_shapes = "few"')
    with serving(glm.name, "--role=prefill", "--draft=mtp", folder=tmp_path, settings=settings) as server:
        with pytest.raises(mkd.OptionError, match="it has another drafter"):
            engine(glm, None, prefill_urls=server.url)
        remote, local = engine(glm, prefill_urls=server.url), engine(glm)
        assert outputs(remote) == outputs(local)
        tokens = random_prompt(4, 30)
        np.testing.assert_array_equal(
            *(drafts_after(llm, tokens, 27, draft_logits) for llm in (remote, local))
        )
        held = {"response_format": {"type": "json_object"}, "max_tokens": 5, "temperature": 1.0, "seed": 0}
        assert remote.generate(tokens, **held) == local.generate(tokens, **held)


@slow
@pytest.mark.parametrize(
    "name",
    ["mtp_glm4_moe", *(pytest.param(name, marks=slowest) for name in ("mtp_glm_moe_dsa", "eagle3_llama"))],
)
def test_quantize_keeps_a_drafter_as_loading_would_round_it(name, opened, tmp_path, draft_logits):
    (target, draft), out = opened(name), tmp_path / "out"
    mkd.quantize(target, out, draft=None if draft == "mtp" else draft, progress=False)
    stored = mkd.Engine.load(out, draft=draft if draft == "mtp" else out / "eagle3", **SHAPES)
    both = stored, mkd.Engine.load(target, draft=draft, **SHAPES)
    np.testing.assert_array_equal(
        *(drafts_after(llm, random_prompt(0, 20), 18, draft_logits) for llm in both)
    )


def test_its_weights_follow_the_recipe_as_the_layer_after_the_last_and_the_plan_counts_them(opened):
    target, _ = opened("mtp_deepseek_v3")
    overrides = {"layers.0.*": "bf16", "layers.*.o": "int8", "*.latents": "int8"}
    llm = mkd.Engine.load(
        target, draft="mtp", decode=mkd.Precision("int4", "fp8", overrides=overrides), **SHAPES
    )
    held = llm._workers.decode.caches[-1]
    formats = {tensor.name: matrix.format for tensor, matrix in held.weights.matrices()}
    assert [formats[name] for name in ("expert_up", "kv_down", "fuse", "o")] == ["int4", "fp8", "fp8", "int8"]
    assert held.cache.layers[0]["latents"].format.name == "int8"
    plain, drafted = (mkd.plan(target, overrides=overrides, draft=draft) for draft in (None, "mtp"))
    assert drafted.weight_bytes - plain.weight_bytes == sum(a.nbytes for a in jax.tree.leaves(held.weights))
    assert (
        drafted.kv_bytes_per_token - plain.kv_bytes_per_token
    ) * llm.stats().kv_tokens == held.cache.nbytes
    assert drafted.kv_tokens < plain.kv_tokens


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.2." in name],
            "without the MTP",
        ),
        (
            lambda tensors: tensors.pop("model.layers.2.shared_head.norm.weight"),
            "no tensor .*shared_head.norm",
        ),
        (
            lambda tensors: tensors.update({"model.layers.2.gain": np.ones(3, np.float32)}),
            "gain has no place",
        ),
    ],
)
def test_an_mtp_layer_that_is_not_whole_is_refused(edit, message, tmp_path):
    target, _ = with_drafter("mtp_deepseek_v3", tmp_path)
    edit_tensors(target, edit)
    with pytest.raises(mkd.CheckpointError, match=message):
        mkd.Engine.load(target, draft="mtp", **SHAPES)
    with pytest.raises(mkd.CheckpointError, match=message):
        mkd.quantize(target, tmp_path / "out", draft="mtp")


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"eagle_config": {}}, (2, 30, 58)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 29, 57]}}, (2, 30, 58)),
        (
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 30, 58]}, "model_type": "kimi_k2"},
            (2, 30, 58),
        ),
        ({"eagle_aux_hidden_state_layer_ids": [1, 29, 57]}, (1, 29, 57)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 29, 62]}, "each of eagle_aux_hidden_state_layer_ids"),
        ({"vocab_size": 300}, "drafts for a model with 300 tokens"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
    ],
)
def test_an_eagle_config_names_the_layers_that_it_reads_or_is_refused(changes, wanted, tmp_path):
    deep = json.loads((TINY / "deepseek_v3" / "config.json").read_text()) | {"num_hidden_layers": 61}
    edit_json(shutil.copytree(DRAFTERS / "eagle3_llama", tmp_path / "eagle") / "config.json", **changes)
    read = functools.partial(eagle3_config, Location(tmp_path / "eagle"), parse_config(deep))
    if isinstance(wanted, str):
        with pytest.raises(mkd.CheckpointError, match=wanted):
            read()
    else:
        assert read().drafter.taps == wanted
