import traceback

import numpy as np
import pytest

import mkd
from mkd.scheduler.settings import Settings
from tests.models import TINY, copy_with_tokenizer, tiny


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tiny(copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("model") / "copy"), pages=12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_contxt": 5}, "unknown option 'max_contxt'; did you mean 'max_context'"),
        ({"max_context": 513}, "the model has 512 positions"),
        ({"max_batch": 0}, "max_batch must be an integer from 1"),
        ({"max_batch": True}, "max_batch must be an integer"),
        ({"kv_memory": "2 gallons"}, "kv_memory must be a number of bytes"),
        ({"kv_memory": 2}, "less than one page"),
        ({"integrity": "some"}, "one of full, tags, off"),
        ({"prefix_cache": "no"}, "true or false"),
        ({"decode": "int3"}, "weights must be one of"),
        ({"decode": "int4,cache=fp8"}, "unknown decode setting 'cache'"),
        ({"decode": {"weights": "int4", "group": 48}}, "group must be one of"),
        ({"mesh": [1, 1]}, "distinct JAX devices"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(mkd.OptionError, match=message):
        mkd.Engine.load(TINY / "granitemoe", **options)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        ([1, 264], {}, "token id must be an integer from 0 to 263, not 264"),
        ([-1], {}, "not -1"),
        ([1.0], {}, "not 1.0"),
        (b"bytes", {}, "not bytes"),
        ("\ud800", {}, "not valid Unicode"),
        ("a" * 97, {}, "97 tokens, but max_context is 96"),
        ("a" * 10_000, {}, "10000 characters"),
        ("a" * 90, {"max_tokens": 7}, "90 prompt tokens and 7 new ones exceed max_context"),
        ([{"content": "a"}], {}, "message 0 must be an object with a role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "string or a list of text parts"),
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"max_tokens": 0}, "max_tokens must be"),
        ("a", {"top_p": 1.5}, "top_p must be"),
        ("a", {"stop": ""}, "1 to 256 characters"),
        ("a", {"stop": ["x"] * 17}, "at most 16"),
        ("a", {"stop_token_ids": iter([1])}, "must be a list of token ids"),
        ("a", {"logit_bias": {1: 101}}, "logit_bias must be .* from -100 to 100, not 101"),
    ],
)
def test_a_bad_request_is_named_and_queues_nothing(llm, prompt, sampling, message):
    with pytest.raises(mkd.RequestError, match=message):
        llm.generate(prompt, **{"max_tokens": 2} | sampling)
    assert llm.stats().waiting == 0


def test_settings_may_be_numpy_numbers():
    given = {"top_k": np.int64(3), "top_p": np.float32(0.5), "stop_token_ids": [np.int32(7)]}
    assert repr(Settings.parse(given)) == repr(Settings(top_k=3, top_p=0.5, stop_token_ids=(7,)))


def test_a_refused_key_is_not_shown():
    with pytest.raises(mkd.OptionError, match="prefill_api_key must be one line") as refusal:
        mkd.Engine.load(TINY / "granitemoe", prefill_api_key="first\nsecond")
    assert "second" not in "".join(traceback.format_exception_only(refusal.value))


def test_prompts_may_be_arrays(llm):
    wanted = llm.generate([[1, 2], [3, 4]], max_tokens=2)
    assert llm.generate(np.array([[1, 2], [3, 4]]), max_tokens=2) == wanted
    assert llm.generate([np.int64(1), np.int64(2)], max_tokens=2) == wanted[0]


def test_a_random_engine_needs_only_a_config_and_takes_only_ids():
    llm = mkd.Engine.random(
        TINY / "granitemoe/config.json", page_size=8, max_context=96, kv_memory=12 * 8 * 128
    )
    assert len(llm.generate([1, 2], max_tokens=3, ignore_eos=True).token_ids) == 3
    with pytest.raises(mkd.RequestError, match="no tokenizer"):
        llm.generate("text")
