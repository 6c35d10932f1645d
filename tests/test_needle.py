import json
import random
import re
import tempfile

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest

import mkd
from mkd import cli
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.evaluate import retrieval
from mkd.evaluate.haystacks import Haystack, Needle, make_haystack
from mkd.evaluate.intervals import fraction_with_interval, paired_fraction_with_interval, ratio_with_interval
from tests.models import EXACT, SMALL, copy_with_tokenizer, edit_json, random_prompt, tiny

RECIPES = {"exact": "f32,kv=f32", "fp8": "f32,kv=f32/f32,kv=fp8"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("needle") / "model")
    edit_json(made / "config.json", max_position_embeddings=512)
    return made


@pytest.mark.parametrize("text", [None, b"Some words. " * 300, b"a" * 3000])
def test_each_code_is_hidden_once_at_its_own_depth_and_far_from_the_end(folder, text):
    tokenizer = open_checkpoint(Location(folder)).open_tokenizer()[0]
    stack, same, other = (make_haystack(tokenizer, 2048, 16, text, random.Random(n)) for n in (0, 0, 1))
    assert stack == same != other and len(stack.tokens) == 2048
    whole = bytes(stack.tokens).decode()
    found = list(re.finditer(r"The secret code of the (\w+ \w+) is( \d{6})\.\n", whole))
    assert [(m[1], m.start(2), m[2]) for m in found] == [
        (one.key, one.position, bytes(one.answer).decode()) for one in stack.needles
    ]
    assert len({m[1] for m in found}) == len({m[2] for m in found}) == 16
    assert len({word for m in found for word in m[1].split()}) == 8, "each word must be in several keys"
    assert found[-1].end() <= 2048 - 256
    assert [4 * m.start() // (2048 - 256) for m in found[1::4]] == [0, 1, 2, 3]


@pytest.mark.slow
def test_answers_are_scored_as_greedy_decoding_gives_them_after_one_prefill(folder, tmp_path, monkeypatch):
    """A tiny model retrieves nothing, so one answer is what it would say, and one differs at its end."""
    tokens, question = random_prompt(0, 48), random_prompt(1, 9)
    asked = {"forced": question[1:], "max_tokens": 11, "ignore_eos": True}
    exact = tiny(folder, **EXACT)
    said = exact.wait(exact.submit(tokens + question[:1], **asked)).token_ids[8:]
    answers = [said, [*said[:2], said[2] ^ 1]]
    stack = Haystack(tokens, [Needle("a", 5, question, answers[0]), Needle("b", 30, question, answers[1])])
    monkeypatch.setattr(retrieval, "make_haystack", lambda *_: stack)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    report = mkd.evaluate.needle(folder, RECIPES, contexts=[48], haystacks=1, **SMALL)
    assert report.exact["exact"].tolist() == [True, False]
    narrow = tiny(folder, prefill=EXACT["prefill"], decode="f32,kv=fp8")
    for answer, logprob in zip(answers, report.logprobs["fp8"], strict=True):
        logits = narrow.score(tokens + question[:1], question[1:] + answer, logits=True).logits[-3:]
        wanted = log_softmax(logits.astype(np.float64), axis=1)[range(3), answer].sum()
        assert logprob == pytest.approx(wanted, abs=1e-5)
    assert [about["prefilled_tokens"] for about in report.recipes.values()] == [48 + 2, 2]
    assert not list(tmp_path.glob("mkd-eval-*"))
    assert [row["depth"] for row in report.rows[::2]] == [None, (0, 0.25), (0.5, 0.75)]
    change = report.logprobs["fp8"] - report.logprobs["exact"]
    assert report.rows[5]["logprob_difference"]["mean"] == change[1] != 0


@pytest.mark.slow
def test_the_command_repeats_itself_and_draws(folder, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (text := tmp_path / "text.txt").write_text("Some words. " * 50)
    flags = ["--needle", f"--text={text}", "--context=192", "--context=256", "--needles=2", "--json"]
    flags += [f"--recipe={recipe}" for recipe in RECIPES.values()]

    def run(*more):
        assert cli.main(["eval", str(folder), *flags, *more]) == 0
        return json.loads(capsys.readouterr().out)["logprobs"]

    assert run(f"--plot={tmp_path / 'needle.png'}") == run() != run("--seed=1")
    assert (tmp_path / "needle.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"contexts": [10**9]}, "512 positions"),
        ({"contexts": [500]}, "512 positions"),
        ({"contexts": 256}, "a list of lengths"),
        ({"max_context": 256}, "raise max_context"),
        ({"kv_memory": "64KiB"}, "recipe exact has room for .* raise kv_memory"),
        ({"prefill_kv_memory": "64KiB"}, "raise prefill_kv_memory"),
        ({"needles": 9}, "fewer needles"),
        ({"file": __file__, "needles": 0}, "needles must"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_loaded(folder, monkeypatch, settings, named):
    monkeypatch.delattr(mkd.Engine, "load")
    with pytest.raises(mkd.MkdError, match=named):
        mkd.evaluate.needle(folder, RECIPES, **{"contexts": [256], "needles": 2} | settings)


@pytest.mark.parametrize("flags", [["--seed=0"], ["--needle", "--position=9"], ["--needle", "--tasks=mmlu"]])
def test_flags_of_another_mode_are_refused(flags, capsys):
    assert cli.main(["eval", *flags]) == 2
    assert flags[-1].partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize("right", [0, 7, 32])
def test_a_fractions_interval_is_wilsons(right):
    found = fraction_with_interval(np.arange(32) < right)
    assert (found["low"], found["high"]) == pytest.approx(binomtest(right, 32).proportion_ci(method="wilson"))


def test_paired_intervals_cover_the_truth_and_use_the_pairing():
    rng = np.random.default_rng(0)
    draws = rng.random((1000, 64))
    found = [paired_fraction_with_interval(draw < 0.6, (draw > 0.1) & (draw < 0.9)) for draw in draws]
    assert 0.93 < np.mean([one["low"] < -0.2 < one["high"] for one in found]) < 0.98
    same = paired_fraction_with_interval(draws[0] < 0.5, draws[0] < 0.5)
    assert -0.05 < same["low"] < same["mean"] == 0 < same["high"] < 0.05
    kl = rng.exponential(size=64)
    assert list(ratio_with_interval(kl / 2, kl, 16).values()) == pytest.approx([0.5] * 3)
    assert ratio_with_interval(kl, 0 * kl, 16) is None
