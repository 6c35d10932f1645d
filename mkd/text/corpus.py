"""Files of text for evaluation and calibration: prose or code, or JSONL rows with `text` or `messages`."""

import json
import os
from pathlib import Path
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError

Document = str | list[dict[str, Any]]  # text, or a conversation

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(path: str | os.PathLike[str]) -> list[Document]:
    """A file that is not named as JSONL is one document."""
    path = Path(path)
    if path.suffix.lower() not in JSONL_SUFFIXES:
        return [_read(path)]
    documents: list[Document] = []
    for number, row in read_rows(path).items():
        text, messages = row.get("text"), row.get("messages")
        if isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages):
            documents.append(messages)
        elif isinstance(text, str):
            documents.append(text)
        else:
            raise RequestError(f"{path}, line {number}: a row needs text, or a list of messages")
    return documents


def read_rows(path: Path) -> dict[int, dict[str, Any]]:
    """The objects of a JSONL file, by line number."""
    rows = {}
    for number, line in enumerate(_read(path).split("\n"), start=1):
        if line.strip():
            try:
                rows[number] = parse_row(line)
            except RequestError as error:
                raise RequestError(f"{path}, line {number}: {error}") from None
    return rows


def parse_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RequestError(f"not valid JSON ({reason}); write one object a line") from None
    if not isinstance(row, dict):
        raise RequestError("not a JSON object; write one object a line")
    return row


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        text = validate.decode_text(path.read_bytes(), errors)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if "\0" in text:
        raise RequestError(f"{path} is not a text file; save it as UTF-8")
    return text


def _read(path: Path) -> str:
    if not (text := read_text(path)).strip():
        raise RequestError(f"{path} is empty")
    return text
