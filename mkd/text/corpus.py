"""Files for evaluation and calibration: prose or code, or rows that each hold a text or a conversation."""

import os
from pathlib import Path
from typing import Any

from mkd.errors import RequestError
from mkd.text import rows
from mkd.text.prompt_rows import PROMPT_COLUMNS, conversation, text_column

Document = str | list[dict[str, Any]]  # text, or a conversation


def read_documents(path: str | os.PathLike[str]) -> list[Document]:
    """A file that is not named as JSON or as a table is one document."""
    path = Path(path)
    if path.suffix.lower() not in rows.JSON_SUFFIXES + rows.TABLE_SUFFIXES:
        return [rows.read_text(path)]
    return rows.read_all(path, _document, ("text", *PROMPT_COLUMNS))


def _document(row: dict[str, Any]) -> Document:
    if messages := conversation(row):
        return messages
    for text in (text_column(row, "text"), text_column(row, "prompt"), row.get("text")):
        if isinstance(text, str):
            return str(text)
    raise RequestError("a row needs text, a prompt, or a list of messages")
