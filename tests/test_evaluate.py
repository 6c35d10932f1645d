import json

import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

import mkd
from mkd import cli
from mkd.formats.matrix import dequantize, quantize
from tests.models import EXACT, SMALL, copy_with_tokenizer, tiny

TEXT = "".join(map(chr, np.random.default_rng(0).integers(32, 127, 400)))
DECODE_ONLY = "f32,kv=f32/int4,kv=fp8"

pytestmark = pytest.mark.quick_compile


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("evaluated") / "model")
    (made / "sample.txt").write_text(TEXT)
    return made


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_kl_equals_a_float64_sum_over_decode_logits(folder):
    recipes = {"exact": "f32,kv=f32", "<script>": DECODE_ONLY}
    report = mkd.evaluate.text(
        folder,
        folder / "sample.txt",
        recipes,
        windows=1,
        positions=[20],
        length=30,
        noise_floor=False,
        **SMALL,
    )
    tokens = list(TEXT.encode())
    exact, lossy = (
        log_softmax(llm.score(tokens[:19], tokens[19:50], logits=True).logits[1:].astype(np.float64), axis=1)
        for llm in (tiny(folder, **EXACT), tiny(folder, prefill=EXACT["prefill"]))
    )
    assert report.kl["<script>"] == pytest.approx((np.exp(exact) * (exact - lossy)).sum(1), abs=1e-5)
    assert report.kl["<script>"][0] > 0, "the first scored token must feel the decode precision"
    assert report.rows[1]["perplexity"] == pytest.approx(
        np.exp(-lossy[range(30), tokens[20:50]].mean()), 1e-4
    )
    assert report.rows[0]["kl"]["high"] < 1e-6 < report.difference("<script>", "exact")["low"]
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()


def test_only_assistant_turns_are_scored(folder, tmp_path, capsys):
    turns = [{"role": "user", "content": "a long question"}, {"role": "assistant", "content": "four"}]
    file = write_rows(tmp_path / "chat.jsonl", [{"messages": turns * 2}])
    (config := tmp_path / "small.toml").write_text("".join(f"{k} = {v}\n" for k, v in SMALL.items()))
    flags = ["--windows=2", "--no-floor", "--recipe=f32,kv=f32", f"--config={config}", "--json"]
    assert cli.main(["eval", str(folder), f"--text={file}", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 8


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"windows": 50}, "longer text"), ({"recipes": ["int3"]}, "int3"), ({"decode": "int4"}, "each recipe")],
)
def test_bad_settings_are_refused(folder, settings, named):
    with pytest.raises(mkd.MkdError, match=named):
        mkd.evaluate.text(folder, folder / "sample.txt", **settings)


@pytest.mark.slow
def test_tasks_score_as_the_engine_does_and_resume(folder, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("mkd.evaluate.harness.cache_dir", lambda name: tmp_path)
    choices = {"text": ["red", "blue", "tan"], "label": ["A", "B", "C"]}
    items = [
        {"question": TEXT[n : n + 9] + "?", "choices": choices, "answerKey": "ABC"[n % 3]} for n in range(12)
    ]
    write_rows(tmp_path / "arc_easy_test.jsonl", items)

    def run():
        recipes = ["f32,kv=f32", DECODE_ONLY]
        return mkd.evaluate.tasks(folder, ["arc_easy"], recipes, data=tmp_path, **SMALL)

    llm, report = tiny(folder, **EXACT), run()
    picks = [
        np.argmax(
            [
                sum(llm.score(f"Question: {item['question']}\nAnswer:", f" {c}").logprobs)
                for c in choices["text"]
            ]
        )
        for item in items
    ]
    exact, lossy = (row for row in report.rows if row["metric"] == "acc")
    assert exact["score"]["mean"] == pytest.approx(np.mean([pick == n % 3 for n, pick in enumerate(picks)]))
    assert lossy["difference"]["mean"] == pytest.approx(lossy["score"]["mean"] - exact["score"]["mean"])
    monkeypatch.delattr("mkd.evaluate.adapter.scoring_request")  # a second run must not need to score
    assert run().rows == report.rows


def test_nvfp4_rounds_as_ml_dtypes_does():
    values = np.random.default_rng(0).standard_t(4, size=(3, 16, 64)).astype(np.float32)
    groups = values.reshape(3, 16, -1, 16)
    gain = np.abs(values).max((1, 2)).reshape(3, 1, 1, 1) / np.float32(6 * 448)
    scales = (np.abs(groups).max(-1, keepdims=True) / 6 / gain).astype(ml_dtypes.float8_e4m3fn)
    sizes = scales.astype(np.float32) * gain
    expected = (groups / sizes).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * sizes
    matrix = quantize(values, "nvfp4")
    np.testing.assert_allclose(dequantize(matrix), expected.reshape(values.shape), rtol=1e-6)
    assert matrix.codes.nbytes + matrix.scales.nbytes == values.size * 4.5 / 8


@pytest.mark.slow
def test_nvfp4_runs_on_plain_jax_and_is_stored(folder, tmp_path):
    out = tmp_path / "out"
    assert cli.main(["quantize", str(folder), str(out), "--decode=nvfp4,kv=fp8"]) == 0
    direct, stored = tiny(folder, decode="nvfp4,kv=fp8", backend="xla"), tiny(out, backend="xla")
    assert direct.score("abc", "defg").logprobs == stored.score("abc", "defg").logprobs
    with pytest.raises(mkd.OptionError, match="no nvfp4 kernels"):
        tiny(out, backend="native")
