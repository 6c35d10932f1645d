"""A file of prompts in, a JSON line for each out. A bad row costs only itself."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from mkd.base import display
from mkd.base.hashing import content_hash
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.cli.common import say
from mkd.engine import Engine
from mkd.errors import MkdError, PageFault, RequestError
from mkd.scheduler.request import Request
from mkd.scheduler.settings import SETTING_NAMES, Settings
from mkd.text.prompt_rows import interpret
from mkd.text.rows import FileRow

_START = '{"line": '  # of every result
_ROWS_OWN_FAULTS = ("grammar", "non_finite")  # these come again whenever the row is run
_RUN_DIGITS, _SAMPLED_RUN_DIGITS = 16, 12


class Results:
    """A batch's output. One run at a time holds the file, and only ever adds to it."""

    def __init__(self, file: TextIO) -> None:
        self.finished: dict[int, bool] = {}  # by line: whether it failed
        self.refused: set[int] = set()  # of those, the lines that an earlier run would not start
        self.earlier_runs: set[str] = set()
        self._file, self._run = file, ""
        self._whole_bytes: int | None = None  # if a line that was cut short follows

    @property
    def failures(self) -> int:
        return sum(self.finished.values())

    def take_up(self, path: Path, rows: Sequence[FileRow]) -> None:
        """Note the results that a stopped run left. The last for each row stands.

        A row that failed is not finished if it has been changed, or if the failure was not its own.
        """
        inputs, whole_bytes = {row.line: row.fields for row in rows}, 0
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.endswith(b"\n") and _START.encode().startswith(line[: len(_START)]):
                    self._whole_bytes = whole_bytes
                    break
                whole_bytes += len(line)
                result = _result(line, f"{path}, line {number}")
                is_same = inputs.get(result["line"]) == result["input"]
                if not is_same and "error" not in result:
                    raise RequestError(
                        f"{path} answers another input: line {result['line']} of this one differs"
                    )
                if is_same:
                    self._note(result)
                if "run" in result:
                    self.earlier_runs.add(str(result["run"]))

    def begin(self, run: str, other_names: Collection[str] = ()) -> None:
        if self.earlier_runs - {run, *other_names}:
            raise RequestError(
                f"{self._file.name} was made with another model, tokenizer or template, or other flags, "
                "so it is not resumed"
            )
        if self._whole_bytes is not None:
            self._file.truncate(self._whole_bytes)
        self._run = run

    def write(self, row: FileRow, result: dict[str, Any]) -> None:
        self._file.write(
            json.dumps({"line": row.line, "input": row.fields, **result, "run": self._run}) + "\n"
        )
        self._file.flush()
        self.finished[row.line] = "error" in result

    def _note(self, result: dict[str, Any]) -> None:
        line = result["line"]
        self.finished.pop(line, None)
        self.refused.discard(line)
        if not _was_interrupted(result):
            self.finished[line] = "error" in result
        if "error" in result and "finish_reason" not in result:
            self.refused.add(line)


def _was_interrupted(result: dict[str, Any]) -> bool:
    """Whether its row was aborted by an outage or a failed check, and so may well succeed next time."""
    match result:
        case {"finish_reason": "aborted", "faults": [*_, {"kind": kind}]}:
            return kind not in _ROWS_OWN_FAULTS
    return False


@contextlib.contextmanager
def open_results(path: Path | None, rows: Sequence[FileRow], resume: bool) -> Iterator[Results]:
    if path is None:
        yield Results(sys.stdout)
        return
    with path.open("a", encoding="utf-8") as file:
        results = Results(file)
        if path.is_file():  # and not a pipe or a device
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(f"another run is writing {path}") from None
            if resume:
                results.take_up(path, rows)
            elif path.stat().st_size:
                raise RequestError(f"{path} already exists; pass --resume to finish it, or name another file")
        yield results


def _result(line: bytes, where: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        result = json.loads(line)
        is_whole = line.endswith(b"\n") and isinstance(result, dict)
        if is_whole and isinstance(result.get("line"), int) and "input" in result:
            return result
    raise RequestError(f"{where} is not a result of mkd generate, so that file is not resumed")


def run(llm: Engine, rows: Sequence[FileRow], raw: bool, sampling: dict[str, Any], results: Results) -> int:
    """Write each result as it finishes, and return the number of rows that failed."""
    _begin(results, llm, raw, sampling)
    running: dict[Request, FileRow] = {}
    with display.progress_bar() as bar:
        task = bar.add_task("Generating", total=len(rows), completed=len(results.finished))

        def write(row: FileRow, result: dict[str, Any], error: str | None) -> None:
            if error:
                say(f"line {row.line}: {error}")
            results.write(row, result | ({"error": error} if error else {}))
            bar.update(task, completed=len(results.finished))

        def refuse(row: FileRow, error: str) -> None:
            if row.line not in results.refused:
                write(row, {}, error)

        def requests() -> Iterator[Request]:
            for row in rows:
                # A row that was refused is offered again, since this engine may have more room.
                if row.line in results.finished and row.line not in results.refused:
                    continue
                if row.error:
                    refuse(row, row.error)
                    continue
                try:
                    prompt, settings = interpret(row.fields, raw, SETTING_NAMES)
                    request = llm.prepare(prompt, **sampling | settings)
                except MkdError as error:
                    refuse(row, str(error))
                    continue
                running[request] = row
                yield request

        for request in llm.as_finished(requests()):
            result = dataclasses.asdict(llm.wait(request))
            del result["token_times"]  # so that two runs of a file can be compared
            is_aborted = request.finish_reason == "aborted"
            write(running.pop(request), result, str(PageFault(request.faults)) if is_aborted else None)
    return results.failures


def _begin(results: Results, llm: Engine, raw: bool, sampling: dict[str, Any]) -> None:
    """A run's name is equal for two runs whose results belong in one file."""
    changed = {
        name: value
        for name, value in vars(Settings.parse(sampling)).items()
        if value != getattr(Settings, name)
    }
    name = content_hash([llm.model.identity, raw, changed])[:_RUN_DIGITS]
    if any(len(run) == _SAMPLED_RUN_DIGITS for run in results.earlier_runs):
        results.begin(name, [_sampled_run_name(llm, raw, changed)])
        say("an earlier mkd began these results, so only the flags and a sample of weights are compared")
    else:
        results.begin(name)


def _sampled_run_name(llm: Engine, raw: bool, changed: dict[str, Any]) -> str:
    """What this run is called in files from before models had an identity."""
    commit, identity = llm.model.revision, llm.model.identity
    checkpoint = open_checkpoint(Location(pinned(llm.name.partition("@")[0], commit) if commit else llm.name))
    source = checkpoint.open_source()
    sample = source.sample() if isinstance(source, HuggingFaceSource) else source.fingerprint()
    model = hashlib.sha256(checkpoint.config_text.encode() + sample).hexdigest()[:16]
    facts = [[model, identity.prefill_recipe, identity.decode_recipe], raw, changed]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:_SAMPLED_RUN_DIGITS]
