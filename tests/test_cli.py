import fcntl
import io
import json
from pathlib import Path

import pytest

from mkd.base.validate import read_toml
from mkd.cli import main
from mkd.engine import Engine
from mkd.engine.options import Options
from mkd.errors import Fault
from mkd.worker.worker import Worker
from tests.models import ASSISTANT, END, TINY, USER, edit_json, edit_tensors, tiny

ENGINE = "page_size = 8\nmax_context = 96\nprefill_chunk = 16\nkv_memory = '12KiB'\nmax_queue = 2\n"


@pytest.fixture
def generate(model_copy, tmp_path, capsys):
    config = tmp_path / "engine.toml"
    text = f"model = '{model_copy()}'\n{ENGINE}\n[decode]\nweights = 'INT4'\nkv = 'Fp8'\n"
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    def run(*arguments):
        status = main(["generate", "--config", str(config), "--max-tokens", "6", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_generate_streams_the_answer_and_reports_on_stderr(generate, tmp_path):
    status, out, err = generate("Hi")
    wanted = tiny(tmp_path / "granitemoe", pages=12).chat([{"role": "user", "content": "Hi"}], max_tokens=6)
    assert (status, out) == (0, wanted.text + "\n")
    for fact in ("prefill:", "bf16 KV (native)", "int4 group 32 x int8", "tok/s", "pages checked"):
        assert fact in err


def test_top_logprobs_come_from_a_flag_or_a_row(generate, tmp_path):
    alone = json.loads(generate("Hi", "--json", "--top-logprobs=2")[1])
    assert [next(iter(top)) for top in alone["top_logprobs"]] == list(map(str, alone["token_ids"]))
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "top_logprobs": 2}\n')
    assert json.loads(generate("--input", rows)[1])["top_logprobs"] == alone["top_logprobs"]


def test_raw_skips_the_chat_template(generate):
    assert json.loads(generate("Hi", "--json")[1])["prompt_token_ids"] == [USER, *b"Hi", END, ASSISTANT]
    assert json.loads(generate("Hi", "--json", "--raw")[1])["prompt_token_ids"] == list(b"Hi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt is empty"),
        ([], "either a prompt or --input"),
        (["Hi", "--top-logprobs=2"], "goes with --json or --input"),
        (["Hi", "--bogus"], "--bogus"),
        (["Hi", "--seed", "x"], "--seed"),
        (["Hi", "--model", "./nowhere"], "neither a folder nor a hub name"),
        (["Hi", "--config", "nowhere.toml"], "cannot read nowhere.toml"),
        (["--input", "nowhere.txt"], "cannot read nowhere.txt"),
        (["Hi" * 99], "max_context is 96"),
    ],
)
def test_an_error_is_one_line_and_status_2(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_file_reads_the_same_however_it_was_saved(generate, tmp_path, encoding, newline):
    path = tmp_path / "prompts.txt"
    path.write_bytes(newline.join(["é", "", "a\u2028b", " ", "{c}"]).encode(encoding))
    status, out, _ = generate("--input", path, "--raw")
    rows = {row["line"]: bytes(row["prompt_token_ids"]).decode() for row in map(json.loads, out.splitlines())}
    assert (status, rows) == (0, {1: "é", 3: "a\u2028b", 5: "{c}"})


def test_bad_rows_are_reported_by_line_and_the_rest_are_written(generate, tmp_path):
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        b'{"prompt": "a", "id": 7, "max_tokens": 2, "ignore_eos": true}',
        b"{oops",
        b'{"messages": [{"role": "user", "content": "b"}]}',
        b'{"prompt": "\xff"}',
        b'{"prompt": [999]}',
        b'{"prompt": "a", "temprature": 1}',
        b'{"text": "a"}',
        b'{"prompt": [1, 2]}',
    ]
    source.write_bytes(b"\n".join(lines))
    status, _, err = generate("--input", source, "--output", results)
    rows = {row["line"]: row for row in map(json.loads, results.read_text().splitlines())}
    assert status == 2 and "5 of 8 rows failed" in err and "line 2: not valid JSON" in err
    assert [line for line in sorted(rows) if "error" not in rows[line]] == [1, 3, 8] and len(rows) == 8
    assert (rows[1]["input"]["id"], len(rows[1]["token_ids"])) == (7, 2)
    before = results.read_text()
    assert (
        "already exists" in generate("--input", source, "--output", results)[2]
        and results.read_text() == before
    )


def test_plan_prints_json(capsys):
    assert main(["plan", str(TINY / "llama"), "--kv", "BF16", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["kv_bytes_per_token"] == 2 * 2 * 2 * 16 * 2 and plan["weight_bytes"] > 0 < plan["kv_tokens"]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("configs/*.toml")), ids=lambda path: path.name
)
def test_every_shipped_config_is_valid(path):
    settings = read_toml(path)
    assert "/" in settings.pop("model")
    assert Options.parse(settings).decode


def test_a_stopped_batch_is_finished_and_no_run_harms_another(generate, tmp_path):
    source, results = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("prompt,note\na,1\nb,2\nc,3\n")
    files = ("--input", source, "--output", results)
    assert generate(*files, "--resume")[0] == 0
    lines = results.read_text().splitlines(keepends=True)
    results.write_text(stopped := lines[0] + lines[1][:30])
    assert "other flags" in generate(*files, "--resume", "--raw")[2]
    with results.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in generate(*files, "--resume")[2]
    assert "not a result" in generate("--input", source, "--output", source, "--resume")[2]
    assert results.read_text() == stopped
    assert generate(*files, "--resume")[0] == 0
    assert sorted(results.read_text().splitlines(keepends=True)) == sorted(lines) and len(lines) == 3
    source.write_text("prompt,note\na,1\nchanged,2\n")
    assert "answers another input" in generate(*files, "--resume")[2]


@pytest.fixture
def batch(generate, tmp_path):
    """Resume a file of these prompts. Gives the status, the results that were added, and stderr."""
    source, results = tmp_path / "in.txt", tmp_path / "out.jsonl"
    results.touch()

    def run(prompts, *flags):
        source.write_text("\n".join(prompts))
        before = results.read_text()
        status, _, err = generate("--input", source, "--output", results, "--resume", *flags)
        assert results.read_text().startswith(before)
        return status, [json.loads(line) for line in results.read_text()[len(before) :].splitlines()], err

    return run


def test_resuming_runs_the_rows_that_failed_through_no_fault_of_their_own(batch, monkeypatch):
    kinds, right = {"a": "unavailable", "b": "checksum", "c": "digest", "d": "non_finite"}, Worker._outcomes

    def failing(worker, rows, *arrays):
        letters = [chr(row.tokens[1]) if row.tokens[1:] else "" for row in rows]
        return [
            Fault(row.request_id, kinds[letter], "transfer") if letter in kinds else outcome
            for row, letter, outcome in zip(rows, letters, right(worker, rows, *arrays), strict=True)
        ]

    prompts = ["a", "b", "c", "d", "e", "x" * 99]
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_outcomes", failing)
        assert "5 of 6 rows failed" in batch(prompts)[2]
        assert sorted(result["line"] for result in batch(prompts)[1]) == [1, 2, 3]
    _, added, err = batch(prompts)
    assert sorted((result["line"], result["finish_reason"]) for result in added) == [
        (n, "length") for n in (1, 2, 3)
    ]
    assert "2 of 6 rows failed" in err and batch(prompts)[:2] == (2, [])


def test_resuming_runs_a_row_that_was_too_long_once_there_is_room(batch):
    assert batch(["x" * 88])[0] == 2
    status, (result,), _ = batch(["x" * 88], "--max-context", "104", "--kv-memory", "13KiB")
    assert status == 0 and "error" not in result


def change_the_last_value(tensors):
    next(tensor for tensor in tensors.values() if tensor.ndim == 3)[-1, -1, -1] += 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: edit_tensors(folder, change_the_last_value),
        lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda folder: edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}"),
    ],
)
def test_results_are_not_finished_by_another_model(batch, tmp_path, edit):
    assert batch(["a"])[0] == 0
    edit(tmp_path / "granitemoe")
    status, added, err = batch(["a", "b"])
    assert (status, added) == (2, []) and "another model" in err


def test_results_that_name_their_model_by_a_sample_are_resumed(batch, tmp_path):
    """Commit cab62cd gave this run its name."""
    stored = {"line": 1, "input": {"prompt": "a"}, "finish_reason": "length", "run": "e723cba94fff"}
    (tmp_path / "out.jsonl").write_text(json.dumps(stored) + "\n")
    assert "other flags" in batch(["a", "b"], "--raw")[2]
    for prompts in (["a", "b"], ["a", "b", "c"]):
        status, added, _ = batch(prompts)
        assert (status, [result["line"] for result in added]) == (0, [len(prompts)])


@pytest.mark.parametrize(
    ("flags", "draft"),
    [
        ([], "lookup"),
        (["--backend=xla"], None),
        (["--draft=none"], None),
        (["--draft=Lookup", "--backend=xla"], "lookup"),
    ],
)
def test_chat_drafts_with_lookup_on_the_native_backend_unless_it_is_told_otherwise(
    generate, tmp_path, monkeypatch, flags, draft
):
    engines, load = [], Engine.load
    monkeypatch.setattr(
        Engine, "load", lambda *name, **options: engines.append(load(*name, **options)) or engines[0]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert main(["chat", "--config", str(tmp_path / "engine.toml"), *flags]) == 0
    assert engines[0].describe()["draft"] == draft


def test_chat_keeps_the_conversation_and_survives_bad_turns(generate, tmp_path, monkeypatch, capsys):
    typed = f"Hi\n{'x' * 99}\ncafé\nAnd\\\nthen\n/reset\nHi\n".encode("latin-1")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
    assert main(["chat", "--config", str(tmp_path / "engine.toml"), "--max-tokens", "4"]) == 0
    llm, asked = tiny(tmp_path / "granitemoe", pages=12), [{"role": "user", "content": "Hi"}]
    first = llm.chat(asked, max_tokens=4)
    second = llm.chat([*asked, first.message, {"role": "user", "content": "And\nthen"}], max_tokens=4)
    out, err = capsys.readouterr()
    assert out == f"{first.text}\n{second.text}\n{first.text}\n"
    assert "max_context is 96" in err and "not valid Unicode" in err


@pytest.mark.parametrize(
    ("flags", "urls"),
    [([], ["http://127.0.0.1:1"]), (["--prefill-url", "http://127.0.0.1:2"], ["http://127.0.0.1:2"])],
)
def test_a_flag_wins_over_the_config_file_only_if_it_is_given(tmp_path, monkeypatch, flags, urls):
    loaded = {}

    def load(name, **options):
        loaded.update(options, model=name)
        raise KeyboardInterrupt

    monkeypatch.setattr("mkd.engine.Engine.load", load)
    (config := tmp_path / "engine.toml").write_text('prefill_urls = ["http://127.0.0.1:1"]\nmax_batch = 2')
    assert main(["serve", "mine", "--port=0", f"--config={config}", "--max-queue=3", *flags]) == 130
    assert list(loaded["prefill_urls"]) == urls
    assert (loaded["model"], loaded["max_batch"], loaded["max_queue"]) == ("mine", 2, 3)
