"""What a file's row asks for: plain columns, an OpenAI batch request, or a ShareGPT conversation.

A column that names a setting is honoured or refused. Any other is the user's own.
"""

import difflib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError, warn_once
from mkd.text import rows
from mkd.text.chat.messages import FOR_THE_TEMPLATE, WITHOUT_EFFECT, template_variables
from mkd.text.prompts import PROMPT_OPTIONS, as_chat
from mkd.text.rows import Cell, cell_value, column_name

PROMPT_COLUMNS = ("prompt", "messages", "conversations")

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
}
_OTHER_NAMES = dict.fromkeys(
    ["max_completion_tokens", "max_new_tokens", "max_gen_toks", "max_output_tokens"], "max_tokens"
)
_OTHER_NAMES |= {"stop_sequences": "stop", "stop_strings": "stop", "chat_template_kwargs": "template"}
_OTHER_NAMES |= {"system_prompt": "system"}
# Settings of other engines, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["n", "best_of", "num_beams", "num_return_sequences", "typical_p", "length_penalty"], (1,)
    ),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "no_repeat_ngram_size", "echo"], (0,)),
    **dict.fromkeys(["max_length", "guided_json", "guided_regex", "guided_choice", "prompt_logprobs"], ()),
    "bad_words": ([],),
    "functions": ([],),
    "logprobs": (0, 1),
    "skip_special_tokens": (True,),
}
_WITHOUT_EFFECT = (*WITHOUT_EFFECT, "stream", "stream_options")
_ROUTES = {"/v1/chat/completions": False, "/v1/completions": True}  # whether the prompt is raw
_SHORTEST_SLIP = 8  # shorter names have neighbours that are words: seed and speed
Document = str | list[dict[str, Any]]  # text, or a conversation


def interpret(row: dict[str, Any], raw: bool, setting_names: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """The prompt and the settings for `Engine.prepare`."""
    is_openai = _is_openai_request(row)
    if is_openai:
        row, raw = _openai_body(row), _ROUTES[row.get("url", "/v1/chat/completions")]
    for_the_template = FOR_THE_TEMPLATE if is_openai else ["reasoning_effort"]  # a data set may hold thinking
    known = [*setting_names, *PROMPT_OPTIONS, "system", "do_sample", *for_the_template]
    settings = _settings(row, known)
    if is_openai:
        others = [*PROMPT_COLUMNS, *_OTHER_NAMES, *_LACKING, *_WITHOUT_EFFECT, "model"]
        validate.known_names("field in the body", row, [*known, *others], RequestError)
        if settings.get("seed") == -1:  # as on the server
            del settings["seed"]
    if (sampled := settings.pop("do_sample", None)) is not None:
        is_random = validate.flag("do_sample", sampled, RequestError)
        settings["temperature"] = settings.get("temperature", 1.0) if is_random else 0.0
    if fields := {name: settings.pop(name) for name in for_the_template if name in settings}:
        settings["template"] = template_variables(fields, settings.get("template", {}))
    prompt, system = _prompt(row, raw), settings.pop("system", None)
    if system:
        if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
            raise RequestError("system goes with a chat, and this prompt is raw")
        prompt = [{"role": "system", "content": system}, *prompt]
    return prompt, settings


def conversation(row: dict[str, Any]) -> list[Any] | None:
    """A row's whole conversation, if it has one, with the roles that templates know."""
    fields = _by_column(_openai_body(row) if _is_openai_request(row) else row)
    given = cell_value(fields.get("messages", fields.get("conversations")))
    if given is None:
        return None
    if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
        raise RequestError("messages must be a list of objects with a role and content")
    return [_message(message) for message in given]


def text_column(row: dict[str, Any], name: str) -> Any:
    value = _by_column(_openai_body(row) if _is_openai_request(row) else row).get(name)
    return str(value) if isinstance(value, Cell) else value


def _is_openai_request(row: dict[str, Any]) -> bool:
    return isinstance(row.get("body"), dict) and not _by_column(row).keys() & {*PROMPT_COLUMNS, "text"}


def _openai_body(row: dict[str, Any]) -> dict[str, Any]:
    if str(row.get("url", "/v1/chat/completions")) not in _ROUTES:
        raise RequestError(f"url must be {' or '.join(_ROUTES)}, not {row['url']!r}")
    return {name: value for name, value in row["body"].items() if value is not None}


def _by_column(row: dict[str, Any]) -> dict[str, Any]:
    """A name that is written exactly wins over one that only reads the same."""
    filled = {
        name: value
        for name, value in row.items()
        if value is not None and not (isinstance(value, Cell) and not value)
    }
    return {column_name(name): value for name, value in filled.items()} | filled


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = dict(given)
    if "role" not in message and "from" in message:  # ShareGPT's names
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role.strip().lower(), role.strip().lower())
    return message


def _prompt(row: dict[str, Any], raw: bool) -> Any:
    present = [name for name in PROMPT_COLUMNS if name in _by_column(row)]
    if len(present) != 1:
        raise RequestError("a row needs exactly one of prompt and messages, or ShareGPT's conversations")
    prompt = text_column(row, "prompt")
    if isinstance(prompt, str):
        if not raw and not prompt.strip():
            raise RequestError("the prompt is empty")
        return prompt if raw else as_chat(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return conversation({"messages": prompt})
    if not (messages := conversation(row)):
        return prompt
    # ShareGPT holds the answers too. The last is the one to generate.
    is_answered = (
        present == ["conversations"] and len(messages) > 1 and messages[-1].get("role") == "assistant"
    )
    return messages[:-1] if is_answered else messages


def _settings(row: dict[str, Any], known: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for given, written in row.items():
        name = _OTHER_NAMES.get(column_name(given), column_name(given))
        if (value := _setting_value(name, written)) is None:
            continue
        if name == "template" and not isinstance(value, dict) and column_name(given) == name:
            continue  # data sets often have a column of that name
        if name in known:
            if settings.setdefault(name, value) != value:
                raise RequestError(f"{name} is given twice, and {given} disagrees")
        elif name in _LACKING and value not in _LACKING[name]:
            raise RequestError(f"{given} is not supported; if that column is not a setting, rename it")
        elif name == "model":
            warn_once("the rows' model is only carried to the output; --model chooses the one that runs")
        elif name not in _LACKING and (meant := _slip_for(name, known)):
            raise RequestError(f"unknown sampling option {given!r}; did you mean {meant!r}?")
    return settings


def _setting_value(name: str, written: Any) -> Any:
    is_text = name in ("system", "cache_salt") or (name == "stop" and not str(written).startswith('["'))
    if isinstance(written, Cell) and is_text:
        return str(written) or None
    value = written if name == "system" else cell_value(written)
    if name == "tools" and isinstance(value, str):  # as ShareGPT files keep them
        value = cell_value(Cell(value))
    # Spreadsheets and data frames write 8 as 8.0.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _slip_for(name: str, known: list[str]) -> str | None:
    """temprature is a slip, and temperature_c a column of the user's own."""
    alike = [one for one in known if len(one) >= _SHORTEST_SLIP and one.count("_") >= name.count("_")]
    alike += [one for one in known if one.replace("_", "") == name]
    return next(
        iter(difflib.get_close_matches(name, [one for one in alike if one != "template"], 1, 0.88)), None
    )


def read_documents(path: str | os.PathLike[str]) -> list[Document]:
    """For evaluation and calibration. A file that is not named as JSON or as a table is one document."""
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
