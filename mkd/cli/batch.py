"""A file of prompts in, a JSON line for each out. A bad row costs only itself."""

import contextlib
import dataclasses
import difflib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from mkd.base import progress
from mkd.cli.common import say
from mkd.engine import Engine
from mkd.errors import PageFault, RequestError
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings
from mkd.text import corpus

_SETTINGS = [setting.name for setting in dataclasses.fields(Settings)]


@dataclass
class Row:
    line: int
    prompt: Any = None
    sampling: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)  # the row as it was written, for the output
    error: str | None = None


def as_chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def read_rows(path: Path, raw: bool) -> list[Row]:
    # Undecodable bytes survive to their own row, which is then refused alone.
    text = corpus.read_text(path, "surrogateescape")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise RequestError(f"{path} has no prompts")
    suffix = path.suffix.lower()
    is_jsonl = suffix in corpus.JSONL_SUFFIXES or (suffix != ".txt" and text.lstrip().startswith("{"))
    rows = []
    for number, line in lines:
        row = Row(number)
        try:
            row.given = corpus.parse_row(line) if is_jsonl else {"prompt": line}
            row.prompt, row.sampling = _interpret(row.given, raw)
        except RequestError as error:
            row.error = str(error)
        rows.append(row)
    return rows


def _interpret(given: dict[str, Any], raw: bool) -> tuple[Any, dict[str, Any]]:
    present = [name for name in ("prompt", "messages") if given.get(name) is not None]
    if len(present) != 1:
        raise RequestError("a row needs exactly one of prompt and messages")
    # Data sets bring fields of their own, which are carried to the output. A near miss is a typing slip.
    for name in given.keys() - _SETTINGS:
        if close := difflib.get_close_matches(name.lower(), _SETTINGS, n=1, cutoff=0.85):
            raise RequestError(f"unknown sampling option {name!r}; did you mean {close[0]!r}?")
    prompt = given[present[0]]
    if isinstance(prompt, str):
        if present == ["messages"]:
            raise RequestError("messages must be a list of objects with a role and content")
        if not raw and prompt.strip():
            prompt = as_chat(prompt)
        elif not raw:
            raise RequestError("the prompt is empty")
    return prompt, {name: given[name] for name in _SETTINGS if given.get(name) is not None}


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    if path.is_file() and path.stat().st_size:
        raise RequestError(f"{path} already exists; remove it or name another file")
    with path.open("w", encoding="utf-8") as file:
        yield file


def run(llm: Engine, rows: list[Row], sampling: dict[str, Any], results: TextIO) -> int:
    """Write each result as it finishes, and return the number of rows that failed."""
    running: dict[Request, Row] = {}
    with progress.bar() as bar:
        task = bar.add_task("Generating", total=len(rows))

        def write(row: Row, result: dict[str, Any]) -> None:
            if row.error:
                say(f"line {row.line}: {row.error}")
                result["error"] = row.error
            print(json.dumps({"line": row.line, "input": row.given, **result}), file=results, flush=True)
            bar.advance(task)

        def requests() -> Iterator[Request]:
            for row in rows:
                if not row.error:
                    try:
                        request = llm.prepare(row.prompt, **sampling | row.sampling)
                    except RequestError as error:
                        row.error = str(error)
                if row.error:
                    write(row, {})
                else:
                    running[request] = row
                    yield request

        for request in llm.as_finished(requests()):
            row = running.pop(request)
            if request.finish_reason == "aborted":
                row.error = str(PageFault(request.faults))
            result = dataclasses.asdict(llm.wait(request))
            del result["token_times"]  # so that two runs of a file can be compared
            write(row, result)
    return sum(row.error is not None for row in rows)
