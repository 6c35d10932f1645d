"""A model apart from its engines, and the public ways to drive requests."""

import copy
import dataclasses

import jax
import numpy as np
import pytest

import mkd
from mkd.bench.workload import variant
from mkd.phase.groups import CacheGroup
from tests.models import END, PAGE, SMALL, TINY, copy_with_tokenizer, random_prompt, tiny

LONG, PROMPT = {"max_tokens": 6, "ignore_eos": True}, random_prompt(0, 10)
POOL = {"kv_memory": 12 * PAGE * 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("shared") / "model")


@pytest.fixture(scope="module")
def model(folder):
    return mkd.Model.load(folder)


def engine(model, **options):
    return mkd.Engine.from_model(model, **SMALL | POOL | options)


def test_engines_share_a_models_weights_and_nothing_else(model, folder):
    first, second = engine(model), engine(model)
    running = first.submit(PROMPT, **LONG)
    first.step()
    assert first.model is model and first.decode_weights is second.decode_weights
    buffers = [llm._workers.decode.packed.memory.unsafe_buffer_pointer() for llm in (first, second)]
    assert buffers[0] == buffers[1] and second.stats().pages_in_use == 0
    assert (
        second.generate(PROMPT, **LONG)
        == first.wait(running)
        == tiny(folder, pages=12).generate(PROMPT, **LONG)
    )
    assert "fp8/int4,kv=fp8 on native" in repr(model)


def test_an_option_in_the_wrong_place_says_where_it_belongs(model, folder):
    with pytest.raises(mkd.OptionError, match=r"decode is an option of Model\.load"):
        mkd.Engine.from_model(model, decode="fp8")
    with pytest.raises(mkd.OptionError, match=r"max_batch is an option of Engine\.from_model"):
        mkd.Model.load(folder, max_batch=2)
    with pytest.raises(mkd.OptionError, match=r"Engine\.load takes a name"):
        mkd.Engine.from_model(folder)


def test_a_model_cannot_be_edited(model):
    layer = engine(model).decode_weights.layers[0]
    edits = [
        lambda: layer.__setitem__("q", None),
        lambda: layer.update(q=None),
        lambda: model.prefill_weights.outer.pop("head"),
    ]
    for edit in edits:
        with pytest.raises(TypeError, match="with_tensors"):
            edit()
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.decode_weights = None
    assert copy.copy(layer) == layer


def test_replaced_tensors_change_both_the_output_and_the_description(model):
    weights, before = model.decode_weights, engine(model).generate(PROMPT, **LONG)
    negated = mkd.formats.quantize(-weights.outer["head"].dequantize(), "bf16")
    llm = engine(model.with_weights(decode=weights.with_tensors({"head": negated})))
    original = engine(model).score(PROMPT, before.token_ids, logits=True).logits
    changed = llm.score(PROMPT, before.token_ids, logits=True).logits
    np.testing.assert_array_equal(changed[0], original[0])  # from prefill
    np.testing.assert_allclose(changed[1:], -original[1:], atol=0.02 * np.abs(original).max())
    assert "bf16 x f32 activations (xla)" in llm.describe()["decode"]["operations"]["rest"]
    with pytest.raises(mkd.OptionError, match="did you mean 'head'"):
        weights.with_tensors({"heads": negated})
    with pytest.raises(mkd.OptionError, match="decode must be weights of the same architecture"):
        model.with_weights(decode=mkd.Model.load(TINY / "llama").decode_weights)


def test_a_matrix_that_keeps_some_of_a_loaded_ones_arrays_runs(model):
    weights = model.decode_weights
    loaded = weights.layers[0]
    edits = {"layers.0.o": loaded["o"].plain(), "layers.0.q": loaded["q"].replace(backend="xla")}
    edited = engine(model.with_weights(decode=weights.with_tensors(edits)))
    found, wanted = (llm.score(PROMPT, [1, 2, 3]).logprobs for llm in (edited, engine(model)))
    np.testing.assert_allclose(found, wanted, atol=0.05)


def test_weights_and_caches_print_within_a_screen(model):
    weights = model.decode_weights
    lines = repr(weights).splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 110
    assert any("expert_up" in line and "int4" in line and "layers 0-1" in line for line in lines)
    parts = weights.setup, weights.layers[0], weights.layers[0]["q"], mkd.new_cache(weights, 64)
    assert all(len(repr(part)) < 1500 for part in parts)


def test_another_kv_format_needs_no_reload(model, folder):
    wide = model.with_kv(decode="bf16")
    assert all(
        a is b
        for a, b in zip(*map(jax.tree.leaves, (wide.decode_weights, model.decode_weights)), strict=True)
    )
    loaded = tiny(folder, decode=mkd.Precision("int4", kv="bf16"), kv_memory=100_000)
    assert engine(wide, kv_memory=100_000).generate(PROMPT, **LONG) == loaded.generate(PROMPT, **LONG)


def test_a_benchmarks_variant_takes_every_size(model):
    sizes = {
        "max_batch": 3,
        "max_context": 40,
        "page_size": 4,
        "prefill_chunk": 8,
        "max_queue": 5,
        "prefill_budget": 6,
    }
    other = variant(engine(model), pages=11, **sizes)
    chosen = {"decode_pages": 11, "prefill_pages": 11, "has_few_shapes": False, "token_ways": 1}
    chosen |= {"slots_each": 1, "snapshot_pages": 1}
    no_drafts = {"draft_tokens": 0, "draft_batch": 0, "drafts_on_device": False}
    groups = dict.fromkeys(("prefill_groups", "decode_groups"), (CacheGroup(layers=(0, 1)),))
    assert vars(other.sizes) == sizes | chosen | no_drafts | groups
    assert variant(other).sizes == other.sizes


def test_forced_tokens_come_first_and_sampling_goes_on_from_them(model):
    llm = engine(model)
    free = llm.generate(PROMPT, **LONG)
    assert llm.wait(llm.submit(PROMPT, forced=free.token_ids[:2], **LONG)) == free
    out = llm.wait(llm.submit(PROMPT, forced="ab", **LONG))
    assert out.text.startswith("ab") and out.logprobs[:2] == llm.score(PROMPT, "ab").logprobs
    quiet = llm.wait(llm.submit(PROMPT, forced=[END, *b"ab"], unspoken=2, max_tokens=3))
    assert (quiet.text, quiet.finish_reason) == ("b", "length")


def test_events_add_up_to_each_completion(model):
    llm, seen = engine(model), {}
    requests = [
        llm.submit(PROMPT[:n], observe=lambda index, logits: (index, logits.argmax()), **LONG) for n in (3, 9)
    ]
    llm.step()  # what a plain step gave is in the next event
    while not all(request.finish_reason for request in requests):
        for event in llm.step_events():
            seen.setdefault(event.request, []).append(event)
    for request, events in seen.items():
        out = llm.wait(request)
        assert [token for event in events for token in event.token_ids] == out.token_ids
        assert [value for event in events for value in event.logprobs] == out.logprobs
        assert [one for event in events for one in event.observations] == list(enumerate(out.token_ids))
        assert "".join(event.text for event in events) == out.text
        assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]
    assert len(seen) == 2


def test_results_come_as_they_finish_from_a_lazy_source_and_leaving_cancels_the_rest(model):
    llm, made = engine(model, max_queue=2), []

    def endless():
        while True:
            made.append(llm.prepare([1], max_tokens=2 if made else 9, ignore_eos=True))
            yield made[-1]

    finished = llm.as_finished(endless())
    assert [next(finished), next(finished)] == made[1:3]
    assert sum(not one.finish_reason for one in made) <= llm.stats().running + llm.sizes.max_queue + 1
    finished.close()
    assert made[0].finish_reason == "cancelled" and llm.stats().pages_in_use == llm.stats().waiting == 0
    submitted = llm.submit([1], max_tokens=2)
    assert list(llm.as_finished([submitted])) == [submitted]


def test_misuse_of_a_request_is_named(model):
    llm, other = engine(model), engine(model)
    request = llm.prepare([1], **LONG)
    for misuse, message in [
        (lambda: other.submit(request), "not a new request from this engine"),
        (lambda: list(other.as_finished([request])), "not a new request from this engine"),
        (lambda: list(llm.as_finished(["text"])), "not a new request from this engine"),
        (lambda: llm.submit(request, seed=1), "seed goes to prepare"),
        (lambda: [llm.submit(request), llm.submit(request)], "not a new request"),
        (lambda: llm.prepare([1], forced=[1, 2], max_tokens=1), "2 forced tokens exceed"),
        (lambda: llm.prepare([1], forced=[999], **LONG), "token id"),
        (lambda: llm.prepare([1], unspoken=1, **LONG), "unspoken must be"),
        (lambda: llm.prepare([1], observe=3, **LONG), "observe must be a function"),
    ]:
        with pytest.raises(mkd.RequestError, match=message):
            misuse()
    assert llm.wait(request).finish_reason == "length"
