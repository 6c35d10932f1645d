"""Backends from outside the package."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mkd
from examples.pallas_matmul import MINE
from mkd.backends import Declined, get
from mkd.backends.attention import with_a_row_for_each_token
from mkd.backends.cases import AttentionCase, obstacle
from mkd.backends.self_check import relative_error
from mkd.formats import kv_format
from mkd.scheduler.sizes import FEWEST_KNOWN_TOKENS
from tests.models import EXACT, edit_tensors, expected, tiny
from tests.test_user_formats import logits


@pytest.mark.slow
def test_two_matmuls_under_one_name_are_two_backends_and_reach_the_experts(model_copy):
    def doubling_experts(factor):
        def matmul(x, matrix):
            if matrix.shape != (64, 32):  # an expert's last matrix
                return x @ matrix.dequantize().T
            return factor * x @ matrix.codes.T  # whose layout must be plain

        return get("native").replace(name="same", matmul=matmul)

    def double(tensors):
        for name in [name for name in tensors if name.endswith("output_linear.weight")]:
            tensors[name] *= ml_dtypes.bfloat16(2)

    edit_tensors(folder := model_copy(), double)
    plain, doubled = logits(), logits(folder)
    assert np.abs(plain - doubled).max() > 0.01
    np.testing.assert_allclose(logits(backend=doubling_experts(1)), plain, atol=1e-4)
    np.testing.assert_allclose(logits(backend=doubling_experts(2)), doubled, atol=1e-4)


@pytest.mark.slow
def test_a_pallas_matmul_takes_int4_and_what_it_declines_goes_to_its_base(monkeypatch):
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    decode = mkd.Precision("int4", kv="f32", activations="f32")
    with pytest.warns(
        mkd.MkdWarning, match="using native for .* which mine does not take: it takes one INT4"
    ):
        described = tiny(decode=decode, backend=MINE).describe()["decode"]
    assert described["backend"] == "mine"
    assert [how.rpartition(" ")[2] for how in described["operations"].values()] == [
        "(native)",
        "(mine)",
        "(native)",
    ]
    np.testing.assert_allclose(logits(decode=decode, backend=MINE), logits(decode=decode), atol=1e-4)


@pytest.mark.slow
def test_a_new_attention_serves_selected_tokens_too():
    widths = []

    def attend(q, keys, values, rows, scale):
        widths.append(keys.page_size)
        return get("xla").attend(q, keys, values, rows, scale)

    found = logits("glm_moe_dsa", backend=get("native").replace(attend=attend))
    np.testing.assert_allclose(found, logits("glm_moe_dsa"), atol=1e-4)
    assert tiny("glm_moe_dsa").model.config.layer_configs[0].indexer.top_k in widths


@pytest.mark.slow
def test_a_decode_only_attention_scores_with_a_row_for_each_token(monkeypatch):
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    heights = set()

    def attend(q, keys, values, rows, scale):
        if q.shape[1] > 1:
            raise Declined("it is for decode")
        heights.add(len(q))
        return get("native").attend(q, keys, values, rows, scale)

    tokens, wanted = expected("qwen2_mixed")
    with pytest.warns(mkd.MkdWarning, match="using native for f32 grouped") as caught:
        llm = tiny("qwen2_mixed", **EXACT, backend=get("native").replace(name="mine", attend=attend))
    assert any("decode attention in a sliding window" in str(one.message) for one in caught)
    assert llm.describe()["decode"]["operations"]["attention"] == "f32 KV (mine) and f32 KV (native)"
    found = llm.score(tokens[:5], tokens[5:], logits=True).logits
    np.testing.assert_allclose(found, wanted[4:-1], atol=1e-4)
    assert max(heights) >= FEWEST_KNOWN_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"has_window": True, "is_centred": True}, {"is_selected": True}])
def test_a_row_for_each_token_gives_what_one_row_gives(options, monkeypatch):
    monkeypatch.setattr("mkd.backends.attention.ROW_TILE", 4)
    value_width = 16 if "is_selected" in options else None
    case = replace(AttentionCase(kv_format("f32"), 2, 1, 24, value_width, 8, 5, False), **options)
    assert relative_error(case, with_a_row_for_each_token(get("native"))) < 1e-5


@pytest.mark.parametrize(
    ("declared", "seen"),
    [
        ({}, {"logsumexp": None, "selected": set()}),
        ({"adds_key_centres": True}, {"logsumexp": None, "selected": set()}),
        ({"attention_options": {"logsumexp"}}, {"logsumexp": {"logsumexp"}, "selected": set()}),
        ({"attention_options": {"selected"}}, {"logsumexp": None, "selected": {"selected"}}),
        ({"attention_options": {"windows"}}, {"logsumexp": None, "selected": set(), "windows": {"windows"}}),
    ],
)
def test_attend_is_given_only_the_options_that_it_declares(declared, seen):
    """A case that is None or left out counts as declined."""
    given = []

    def attend(q, keys, values, rows, scale):
        given.append(rows.options)
        return get("xla").attend(q, keys, values, rows, scale)

    mine = get("xla").replace(attend=attend, **declared)
    plain = AttentionCase(kv_format("f32"), 2, 1, 24, 16, 8, 1, False)
    cases = {"logsumexp": replace(plain, token_ways=2), "selected": replace(plain, is_selected=True)}
    cases["windows"] = replace(plain, latent_value_width=None, has_window=True)
    for option, case in cases.items():
        assert (None if obstacle(case, mine) else given.pop()) == seen.get(option)


def test_a_declared_logsumexp_must_be_returned():
    mine = get("xla").replace(attend=lambda q, *_: q, attention_options={"logsumexp"})
    with pytest.raises(mkd.OptionError, match=r"must return \(output, logsumexp\)"):
        obstacle(AttentionCase(kv_format("f32"), 2, 1, 24, None, 8, 1, False, token_ways=2), mine)


def test_what_no_backend_in_the_chain_takes_is_refused():
    def never(x, matrix):
        raise Declined("not today")

    root = replace(get("native"), name="root", matmul=never)
    with pytest.raises(mkd.OptionError, match=r"the root backend has no .* matmul .*: not today"):
        tiny(backend=root.replace(name="never", matmul=never))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"matmull": abs}, "did you mean 'matmul'"),
        ({"attention_options": {"selection"}}, "did you mean 'selected'"),
        ({"attention_options": "selected"}, "must be a set of names"),
        ({"matmul": "fast"}, "matmul must be a function"),
        (
            {"name": "lazy", "matmul": lambda x, matrix: x},
            r"lazy backend's f32 x f32 matmul must give float32 of shape",
        ),
    ],
)
def test_a_backend_that_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises(mkd.OptionError, match=message):
        tiny(**EXACT, backend=get("xla").replace(**changes))
