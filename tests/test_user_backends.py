"""Backends from outside the package."""

import ml_dtypes
import numpy as np
import pytest

import mkd
from examples.pallas_matmul import MINE
from mkd.backends import Declined, get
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
    assert tiny("glm_moe_dsa").model.config.indexer.top_k in widths


def test_what_no_backend_in_the_chain_takes_is_refused():
    def never(x, matrix):
        raise Declined("not today")

    with pytest.raises(mkd.OptionError, match="no nvfp4 kernels"), pytest.warns(mkd.MkdWarning):
        tiny(decode="nvfp4", backend=get("native").replace(name="never", matmul=never))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"matmull": abs}, "did you mean 'matmul'"),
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
