"""Files of prompts and of text, as people save them."""

import csv
import io
import json

import pytest

import mkd
from mkd.scheduler.settings import SETTING_NAMES
from mkd.text.prompt_rows import PROMPT_COLUMNS, interpret, read_documents
from mkd.text.rows import read_rows

ROWS = [{"id": "007", "prompt": 'Say "é", twice', "max_tokens": 8}, {"id": "8", "prompt": "Two\nlines; 1"}]
USER = [{"role": "user", "content": "a"}]


def table(separator, header=("id", "prompt", "max_tokens")):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *([row["id"], row["prompt"], row.get("max_tokens", "")] for row in ROWS)])
    return text.getvalue()


def rows_in(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding, "surrogateescape"))
    return read_rows(tmp_path / name, PROMPT_COLUMNS)


def asked(row, raw=False):
    return interpret(row, raw, SETTING_NAMES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n\ufeff".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a", json.dumps(ROWS)),
        ("a.csv", table(",") + ",,\n"),
        ("a.CSV", "sep=;\n" + table(";", ("id", " Prompt", "Max Tokens")).replace(";8\n", ";8.0\n")),
        ("a.tsv", table("\t")),
        ("a.csv", 'id, prompt, max_tokens\n007, "Say ""é"", twice", 8\n8, "Two\nlines; 1",\n'),
    ],
)
def test_every_form_gives_the_same_requests(tmp_path, name, text, encoding):
    rows = rows_in(tmp_path, name, text.replace("\n", "\r\n"), encoding)
    assert [asked(row.fields, raw=True) for row in rows] == [
        (ROWS[0]["prompt"], {"max_tokens": 8}),
        (ROWS[1]["prompt"], {}),
    ]
    assert [row.fields["id"] for row in rows] == ["007", "8"]
    if "." in name:
        assert read_documents(tmp_path / name) == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'prompt\nfirst\n"never closed\nlast\n', "badly quoted"),
        ("a.csv", "prompt,id\nfirst,1\none, two,2\nlast,3\n", "3 cells"),
        ("a.csv", "prompt\nfirst\n\udce9\nlast\n", "UTF-8"),
        ("a.jsonl", '{"prompt": "first"}\n' + "[" * 9999 + '\n{"prompt": "last"}', "not valid JSON"),
        ("a.jsonl", '{"prompt": "first"}\n{"x": ' + "[" * 99 + "]" * 99 + '}\n{"prompt": "last"}', "nested"),
        ("a.json", '["first", 3, {"prompt": "last"}]', "not a JSON object"),
    ],
)
def test_a_bad_row_costs_only_itself(tmp_path, name, text, message):
    first, bad, last = rows_in(tmp_path, name, text)
    assert (first.fields["prompt"], last.fields["prompt"]) == ("first", "last") and message in bad.error


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Why?\nHow?\n", "must be a header with a column named prompt"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, text, message):
    with pytest.raises(mkd.RequestError, match=message):
        rows_in(tmp_path, name, text)


def test_what_json_lacks_is_carried_as_json(tmp_path):
    (row,) = rows_in(tmp_path, "a.jsonl", '{"prompt": "a", "top_p": NaN, "far": 1e999}')
    assert json.dumps(row.fields, allow_nan=False) == '{"prompt": "a", "top_p": null, "far": "1e999"}'


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (
            {"prompt": "a", "max_new_tokens": 2.0, "speed": 3, "temperature_c": 9, "template": "x"},
            {"max_tokens": 2},
        ),
        ({"messages": [{"role": "Human", "content": "a"}], "do_sample": False, "n": 1}, {"temperature": 0}),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {}),
        (
            {"custom_id": "1", "body": {"messages": USER, "max_completion_tokens": 2, "seed": -1}},
            {"max_tokens": 2},
        ),
    ],
)
def test_rows_of_other_tools_are_understood(row, settings):
    assert asked(row) == (USER, settings)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "num_beams": 4}, "num_beams is not supported"),
        ({"prompt": "a", "max_token": 4}, "did you mean 'max_tokens'"),
        ({"prompt": "a", "topk": 4}, "did you mean 'top_k'"),
        ({"prompt": "a", "max_tokens": 4, "max_new_tokens": 5}, "given twice"),
        ({"body": {"messages": USER, "audio": {}}}, "unknown field in the body 'audio'"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "url must be"),
    ],
)
def test_a_setting_is_never_ignored(row, message):
    with pytest.raises(mkd.RequestError, match=message):
        asked(row)


def test_conversations_for_evaluation_keep_their_answers(tmp_path):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    (tmp_path / "a.json").write_text(json.dumps([{"conversations": turns}]))
    assert read_documents(tmp_path / "a.json") == [[*USER, {"role": "assistant", "content": "b"}]]
