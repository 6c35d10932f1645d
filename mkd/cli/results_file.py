"""A batch's output. One run at a time holds it, and only ever adds to it."""

import contextlib
import fcntl
import json
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from mkd.errors import RequestError
from mkd.text.rows import Row

_START = '{"line": '  # of every result
_ROWS_OWN_FAULTS = ("grammar", "non_finite")  # these come again whenever the row is run


class Results:
    def __init__(self, file: TextIO) -> None:
        self.finished: dict[int, bool] = {}  # by line: whether it failed
        self.refused: set[int] = set()  # of those, the lines that an earlier run would not start
        self.earlier_runs: set[str] = set()
        self._file, self._run = file, ""
        self._whole_bytes: int | None = None  # if a line that was cut short follows

    @property
    def failures(self) -> int:
        return sum(self.finished.values())

    def take_up(self, path: Path, rows: Sequence[Row]) -> None:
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

    def write(self, row: Row, result: dict[str, Any]) -> None:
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
def open_results(path: Path | None, rows: Sequence[Row], resume: bool) -> Iterator[Results]:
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
