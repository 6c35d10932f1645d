"""`mkd eval --sensitivity`, and windows that fit a short file."""

import json
import tomllib

import numpy as np
import pytest

import mkd
from mkd import cli
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.config import parse_precision
from mkd.evaluate.mixing import Mixer
from mkd.evaluate.windows import read_windows
from tests.models import SMALL, copy_with_tokenizer

WINDOWS = {"windows": 2, "positions": [20], "length": 30}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = copy_with_tokenizer("granitemoe", tmp_path_factory.mktemp("sensitive") / "model")
    (made / "sample.txt").write_text("".join(map(chr, np.random.default_rng(0).integers(32, 127, 200))))
    return made


def decode_bytes(folder, precision):
    fields = {name: value for name, value in precision.to_dict().items() if name != "activations"}
    return mkd.plan(folder, **fields).weight_bytes


@pytest.mark.slow
def test_each_part_has_the_kl_that_the_engine_gives_with_it_alone_rounded(folder):
    report = mkd.evaluate.sensitivity(folder, folder / "sample.txt", **WINDOWS)
    rows = {row["name"]: row for row in report.rows}
    patterns = {
        "layer 1 attention": "layers.1.?",
        "layer 0 feed-forward": "layers.0.expert_*",
        "v": "*.v",
        "head": "head",
    }
    recipes = {name: f"f32,kv=f32/f32,kv=f32,activations=f32,{one}=uint4" for name, one in patterns.items()}
    served = mkd.evaluate.text(folder, folder / "sample.txt", recipes, noise_floor=False, **WINDOWS, **SMALL)
    for row in served.rows:
        assert rows[row["recipe"]]["kl"]["mean"] == pytest.approx(row["kl"]["mean"], rel=0.01)
    assert rows["v"]["bytes_saved"] == 2 * 32 * ((64 + 2) - (32 + 2 * 3))
    costs = [row["kl"]["mean"] / row["bytes_saved"] for row in report.rows]
    assert len(rows) == 2 * 2 + 8 and costs == sorted(costs, reverse=True)


def test_a_budget_goes_to_the_most_kl_for_each_byte_and_is_never_passed(folder):
    mixer = Mixer.create(open_checkpoint(Location(folder)).config, "uint4", "int8,kv=int8")
    kl = {part.name: 1e-9 for part in mixer.parts} | {"layer 1 feed-forward": 1, "expert_down": 1}
    least, most = (decode_bytes(folder, one) for one in (mixer.all_narrow, mixer.wide))
    one_stack = 8 * 64 * ((32 + 2) - (16 + 3))
    overrides = mixer.within(least + one_stack, kl).overrides
    assert [path for path, name in overrides.items() if name == "int8"] == ["layers.1.expert_down"]
    for budget in np.linspace(least, most, 9).astype(int):
        assert budget - one_stack < decode_bytes(folder, mixer.within(budget, kl)) <= budget


@pytest.mark.slow
def test_the_command_draws_and_writes_a_recipe_that_eval_takes(folder, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    recipe, plot = tmp_path / "mine.toml", tmp_path / "plot.pdf"
    command = ["eval", str(folder), "--text", str(folder / "sample.txt")]
    assert cli.main([*command, "--sensitivity", "--budget=160KB", f"--out={recipe}", f"--plot={plot}"]) == 0
    assert "layer 1 attention" in capsys.readouterr().out and plot.read_bytes().startswith(b"%PDF")
    assert (
        150_000
        < decode_bytes(folder, parse_precision("", tomllib.loads(recipe.read_text())["decode"]))
        <= 160_000
    )
    assert (
        cli.main([*command, "--no-floor", "--json", f"--recipe={recipe}", "--recipe=int8/uint4,rest=uint4"])
        == 0
    )
    mixed, narrow = json.loads(capsys.readouterr().out)["rows"]
    assert mixed["kl"]["mean"] < narrow["kl"]["mean"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--budget=1GiB"], "goes with --sensitivity"),
        (["--sensitivity", "--budget=1KB"], "every matrix in uint4"),
        (["--sensitivity", "--budget=1GiB", "--out=sample.txt"], "a new file"),
        (["--sensitivity", "--out=new.toml"], "goes with --budget"),
        (["--sensitivity", "--narrow=bf16"], "not narrower"),
        (["--sensitivity", "--plot=plot.txt"], "--plot must be"),
        (["--sensitivity", "--recipe=fp8"], "takes no --recipe"),
        (["--recipe=int4,layers.9.*=int8"], "matches nothing"),
    ],
)
def test_what_cannot_work_is_refused_before_measuring(folder, flags, named, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    assert cli.main(["eval", str(folder), "--text=sample.txt", *flags]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tokens", "asked", "wanted"),
    [
        (9000, {}, (8, 256, 256)),
        (2000, {}, (3, 256, 256)),
        (2000, {"stride": 1000}, (2, 256, 256)),
        (301, {}, (1, 151, 150)),
        (301, {"length": 200}, (1, 101, 200)),
        (301, {"positions": [280]}, (1, 280, 21)),
        (2000, {"count": 4}, "4 windows need 2048"),
        (2, {}, "the text has 2 tokens"),
    ],
)
def test_only_windows_left_to_their_defaults_shrink_to_fit(folder, tmp_path, tokens, asked, wanted):
    (file := tmp_path / "short.txt").write_text("a" * tokens)
    settings = dict.fromkeys(["count", "positions", "length", "stride"]) | asked
    if isinstance(wanted, str):
        with pytest.raises(mkd.RequestError, match=wanted):
            read_windows(file, open_checkpoint(Location(folder)), **settings)
    else:
        windows, _ = read_windows(file, open_checkpoint(Location(folder)), **settings)
        assert (len(windows), *map(len, windows[-1])) == wanted
