"""The one reader of files of rows: lines of text, JSONL, a JSON array, CSV or TSV."""

import csv
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mkd.base import validate
from mkd.errors import RequestError
from mkd.text.chat.plain_data import bounded_copy

_Result = TypeVar("_Result")
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_LONGEST_CELL = 2**31 - 1


class FileRow(NamedTuple):
    """One record of a file, or the reason that it cannot be read."""

    line: int  # on which it starts; in a JSON array, its place
    fields: dict[str, Any]
    error: str | None = None


class Cell(str):
    """Text from a table, which may stand for a number, a truth value or JSON."""


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        text = validate.decode_text(path.read_bytes(), errors)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if "\0" in text:
        raise RequestError(f"{path} is not a text file; save it as UTF-8")
    if not text.strip():
        raise RequestError(f"{path} is empty")
    return re.sub("(?m)^\ufeff", "", text)  # files joined by `cat` each bring their mark


def read_rows(path: Path, columns: Collection[str] = ()) -> list[FileRow]:
    """A bad row costs only itself.

    A table must have one of `columns`, and a bare text is given the first as its name.
    """
    # Undecodable bytes survive to their own row, which is then refused alone.
    text, suffix, bare = read_text(path, "surrogateescape"), path.suffix.lower(), next(iter(columns), None)
    if suffix in TABLE_SUFFIXES and columns:
        found = _table(path, text, columns)
    elif (
        suffix in JSON_SUFFIXES or not bare or (suffix != ".txt" and re.match(r"\s*(\[\s*\{\s*\"|\{)", text))
    ):
        found = _json_rows(path, text, bare)
    else:
        found = [FileRow(number, {bare: line}) for number, line in _lines(text)]
    if not found:
        raise RequestError(f"{path} has no rows")
    return [row if row.error else _checked(row) for row in found]


def read_all(
    path: Path, convert: Callable[[dict[str, Any]], _Result], columns: Collection[str] = ()
) -> list[_Result]:
    """For a use that cannot leave a row out: the first bad one raises."""
    results = []
    for row in read_rows(path, columns):
        try:
            if row.error:
                raise RequestError(row.error)
            results.append(convert(row.fields))
        except RequestError as error:
            raise RequestError(f"{path}, line {row.line}: {error}") from None
    return results


def column_name(given: str) -> str:
    """As people head a column: "Max Tokens", "maxTokens" and "max-tokens" are all max_tokens."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", given.strip()).lower()


def cell_value(value: Any) -> Any:
    """What a table's cell stands for, where it need not be text. An empty one is None."""
    if not isinstance(value, Cell):
        return value
    try:
        return _parse(value.lower() if value.strip().lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return str(value) if value.strip() else None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip())


def _parse(text: str) -> Any:
    """Rows are written back as JSON, which has no NaN or infinity. Data frames write NaN for none."""

    def number(digits: str) -> float | str | None:
        value = float(digits)
        return None if math.isnan(value) else digits if math.isinf(value) else value

    return json.loads(text, parse_constant=number, parse_float=number)


def _json_rows(path: Path, text: str, bare: str | None) -> list[FileRow]:
    def row(number: int, value: Any) -> FileRow:
        if isinstance(value, str) and bare:
            return FileRow(number, {bare: value})
        return FileRow(number, value) if isinstance(value, dict) else FileRow(number, {}, "not a JSON object")

    try:
        whole = _parse(text)
    except (ValueError, RecursionError) as error:
        starts = {line.strip() for _, line in itertools.islice(_lines(text), 1)}
        is_array = text.lstrip().startswith("[") and getattr(error, "msg", "") != "Extra data"
        if is_array or starts <= {"[", "{"}:  # one value over many lines, of which none stands alone
            raise RequestError(f"{path} is not valid JSON: {error}") from None
    else:
        if isinstance(whole, list):
            return [row(number, value) for number, value in enumerate(whole, start=1)]
        return [row(next(_lines(text))[0], whole)]
    rows = []
    for number, line in _lines(text):
        try:
            rows.append(row(number, _parse(line)))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            rows.append(FileRow(number, {}, f"not valid JSON ({reason}); write one object a line"))
    return rows


def _table(path: Path, text: str, columns: Collection[str]) -> list[FileRow]:
    lines = [f"{line}\n" for line in text.split("\n")]
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        # Only the header says which separator is in use: spreadsheets in much of the world write semicolons.
        for separator in "\t,;":
            records = _records(lines, separator)
            line, header = next(records, (0, []))
            if isinstance(header, list) and set(map(column_name, header)) & set(columns):
                names = [name.strip() or f"column {number}" for number, name in enumerate(header, start=1)]
                if twice := [name for name in names if names.count(name) > 1]:
                    raise RequestError(f"{path}, line {line}: two columns are named {twice[0]!r}")
                return [_table_row(line, names, cells) for line, cells in records if cells != header]
    finally:
        csv.field_size_limit(limit)
    raise RequestError(
        f"the first row of {path} must be a header with a column named {' or '.join(columns)}; "
        "for plain lines, name the file .txt"
    )


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """A quote that is never closed costs its own line, and reading goes on from the next."""
    # A space after a separator is text, unless the header shows that it is the writer's habit.
    header = next(line for line in lines if line.strip())
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    start = 0
    while start < len(lines):
        first = start
        rest = (lines[n] for n in range(first, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                if "".join(cells).strip() and not (start == 0 and lines[0].lower().startswith("sep=")):
                    yield start + 1, cells
                start = first + reader.line_num
            return
        except csv.Error as error:
            yield start + 1, error
            start += 1


def _table_row(line: int, names: list[str], cells: list[str] | csv.Error) -> FileRow:
    if isinstance(cells, csv.Error):
        return FileRow(
            line, {}, f"badly quoted ({cells}); quote the whole cell, and double each quote within it"
        )
    if "".join(cells[len(names) :]).strip():
        return FileRow(
            line, {}, f"it has {len(cells)} cells, and the header {len(names)}; quote a cell with a separator"
        )
    pairs = zip(names, cells, strict=False)
    return FileRow(line, {name: Cell(cell) for name, cell in pairs if cell or not name.startswith("column ")})


def _checked(row: FileRow) -> FileRow:
    try:
        bounded_copy(row.fields, sys.maxsize, "its values")
    except RequestError as error:
        return FileRow(row.line, {}, str(error))
    try:
        json.dumps(row.fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return row._replace(error="the text is not valid Unicode; save the file as UTF-8")
    return row
