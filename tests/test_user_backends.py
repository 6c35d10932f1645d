"""Backends from outside the package."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mkd
from examples.pallas_matmul import MINE
from mkd.backends import Declined, get
from mkd.backends.cases import AttentionCase, obstacle
from mkd.formats import kv_format
from tests.models import EXACT, edit_tensors, tiny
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


@pytest.mark.parametrize(
    ("declared", "seen"),
    [
        ({}, {"logsumexp": None, "selected": set()}),
        ({"adds_key_centres": True}, {"logsumexp": None, "selected": set()}),
        ({"attention_options": {"logsumexp"}}, {"logsumexp": {"logsumexp"}, "selected": set()}),
        ({"attention_options": {"selected"}}, {"logsumexp": None, "selected": {"selected"}}),
    ],
)
def test_attend_is_given_only_the_options_that_it_declares(declared, seen):
    """None is for a case that counts as declined."""
    given = []

    def attend(q, keys, values, rows, scale):
        given.append(rows.options)
        return get("xla").attend(q, keys, values, rows, scale)

    mine = get("xla").replace(attend=attend, **declared)
    plain = AttentionCase(kv_format("f32"), 2, 1, 24, 16, 8, 1, False)
    cases = {"logsumexp": replace(plain, token_ways=2), "selected": replace(plain, is_selected=True)}
    for option, case in cases.items():
        assert (None if obstacle(case, mine) else given.pop()) == seen[option]


def test_a_declared_logsumexp_must_be_returned():
    mine = get("xla").replace(attend=lambda q, *_: q, attention_options={"logsumexp"})
    with pytest.raises(mkd.OptionError, match=r"must return \(output, logsumexp\)"):
        obstacle(AttentionCase(kv_format("f32"), 2, 1, 24, None, 8, 1, False, token_ways=2), mine)


def test_what_no_backend_in_the_chain_takes_is_refused():
    def never(x, matrix):
        raise Declined("not today")

    with pytest.raises(mkd.OptionError, match="no nvfp4 kernels"), pytest.warns(mkd.MkdWarning):
        tiny(decode="nvfp4", backend=get("native").replace(name="never", matmul=never))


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
