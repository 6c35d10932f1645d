import json

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

import mkd
from mkd import cli
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.evaluate.kept_answers import answers_file
from mkd.evaluate.windows import read_windows
from mkd.formats.matrix import dequantize, quantize
from tests.chat_models import chat_model
from tests.models import END, EXACT, PAGE, SMALL, copy_with_tokenizer, edit_json, tiny

TEXT = "".join(map(chr, np.random.default_rng(0).integers(32, 127, 400)))
DECODE_ONLY = "f32,kv=f32/int4,kv=fp8"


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


@pytest.mark.slow
def test_ratios_are_paired_by_position_and_a_shared_prefill_changes_nothing(folder):
    recipes = {kv: f"f32,kv=f32/f32,kv={kv}" for kv in ("fp8", "bf16")}
    asked = {"windows": 2, "positions": [17, 41], "length": 32, "noise_floor": False, **SMALL}
    report = mkd.evaluate.text(folder, folder / "sample.txt", recipes, **asked)
    alone = mkd.evaluate.text(folder, folder / "sample.txt", {"bf16": recipes["bf16"]}, **asked)
    first, second = report.rows
    np.testing.assert_array_equal(report.kl["bf16"], alone.kl["bf16"])
    assert second["prefilled_tokens"] <= 4 * PAGE < alone.rows[0]["prefilled_tokens"]
    late = {name: kl.reshape(2, 2, 32)[:, 1].sum() for name, kl in report.kl.items()}
    ratio = second["kl_ratio_by_position"][41]
    assert ratio["low"] < ratio["mean"] == pytest.approx(late["bf16"] / late["fp8"])
    assert ratio["mean"] < ratio["high"] < 1 and first["kl_ratio"] is None
    assert "ratio to that of fp8" in repr(report)


def test_positions_choose_the_turns_of_a_long_conversation(folder, tmp_path):
    turns = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "reply"}]  # 12 tokens
    file = write_rows(tmp_path / "chat.jsonl", [{"messages": turns}, {"messages": turns * 6}])
    checkpoint = open_checkpoint(Location(folder))
    windows, positions = read_windows(file, checkpoint, None, [18, 43], 7, None)
    assert [tuple(map(len, window)) for window in windows] == [(18, 5), (30, 2), (54, 5), (66, 2)]
    assert positions == [18, 18, 43, 43]
    with pytest.raises(mkd.RequestError, match="1 conversations with an assistant's turn after 18 tokens"):
        read_windows(file, checkpoint, 2, [18], 7, None)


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
    monkeypatch.setattr("mkd.evaluate.kept_answers.cache_dir", lambda name: tmp_path)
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
def test_nvfp4_is_stored_and_goes_to_the_native_kernels(folder, tmp_path):
    out = tmp_path / "out"
    assert cli.main(["quantize", str(folder), str(out), "--decode=nvfp4,kv=fp8"]) == 0
    direct, stored = tiny(folder, decode="nvfp4,kv=fp8", backend="xla"), tiny(out, backend="xla")
    assert direct.score("abc", "defg").logprobs == stored.score("abc", "defg").logprobs
    native = tiny(out, backend="native").decode_weights.layers[0]["expert_up"]
    assert (native.backend.name, native.activations) == ("native", "int8")
    np.testing.assert_array_equal(native.plain().codes, stored.decode_weights.layers[0]["expert_up"].codes)


def test_kept_answers_do_not_outlive_a_change_to_any_weight_the_tokenizer_or_a_users_code(model_copy):
    folder = model_copy()
    llm = tiny(folder, pages=12)
    matrix = llm.decode_weights.layers[0]["expert_up"]
    codes = np.array(matrix.codes)
    codes.flat[-1] ^= 1
    edited = llm.decode_weights.with_tensors({"layers.0.expert_up": matrix.replace(codes=jnp.asarray(codes))})
    engines = [llm, mkd.Engine.from_model(llm.model.with_weights(decode=edited), **llm.options)]
    assert answers_file(llm) == answers_file(tiny(folder, pages=12))
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert len({answers_file(one) for one in [*engines, tiny(folder, pages=12)]}) == 3
    simulated = llm.model.with_kv(decode=mkd.formats.Simulated("mine", jnp.round, bits=4))
    assert answers_file(mkd.Engine.from_model(simulated, **llm.options)) is None


@pytest.mark.slow
def test_the_harness_may_give_an_empty_context_and_its_own_names_for_settings(model_copy):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance

    from mkd.evaluate.adapter import Adapter

    llm = tiny(model_copy(), pages=12)
    adapter = Adapter(llm, "", False)
    ((total, _),) = adapter.loglikelihood([Instance("loglikelihood", {}, ("", "abc"), 0)])
    assert total == pytest.approx(sum(llm.score([END], "abc").logprobs), abs=1e-4)
    theirs = {
        "max_new_tokens": 3,
        "num_beams": 1,
        "do_sample": False,
        "temperature": 0.7,
        "until": ["", "zz"],
    }
    asked = [Instance("generate_until", {}, ("a", settings), 0) for settings in (theirs, {"max_gen_toks": 3})]
    assert adapter.generate_until(asked) == [llm.generate("a", max_tokens=3).text] * 2


def test_tool_calls_are_scored_as_valid_and_as_expected(tmp_path, monkeypatch):
    """The tiny model is made to say each reply."""
    call = '<|tool_call|>[{"name": "%s", "arguments": {"n": %s}}]<|end|>'
    replies = [call % ("f", 1), call % ("f", 2), call % ("f", '"1"'), call % ("g", 1), "No<|end|>"]
    llm, said = tiny(chat_model("granite", tmp_path / "model", "special"), pages=12), iter(replies)
    monkeypatch.setattr(
        "mkd.evaluate.tool_calls.decoding_request",
        lambda llm, prompt, limit: llm.prepare(prompt, forced=next(said), max_tokens=limit),
    )
    tool = {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}
    row = {"prompt": "?", "tools": [{"function": tool}], "max_tokens": 50}
    row["expected"] = [{"name": "f", "arguments": {"n": 1}}]
    (tmp_path / "cases.json").write_text(json.dumps([row] * 5))
    report = mkd.evaluate.tools(tmp_path / "model", tmp_path / "cases.json", [llm])
    assert {row["metric"]: row["score"]["mean"] for row in report.rows} == {"valid": 0.4, "as expected": 0.2}
