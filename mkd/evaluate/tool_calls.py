"""How often each recipe makes a valid tool call. Decoding is unconstrained unless asked otherwise."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mkd.base import validate
from mkd.checkpoint import ModelName
from mkd.checkpoint.files import pinned
from mkd.engine import Engine
from mkd.errors import RequestError, first_line, needing_extra
from mkd.evaluate.recipes import TASK_RECIPES, Recipes, Scores, compare, parse_recipes, shows_progress
from mkd.evaluate.reports import TaskReport
from mkd.evaluate.scoring import decoding_request, finished_indices
from mkd.scheduler.request import Request
from mkd.scheduler.settings import SETTING_NAMES
from mkd.text import rows
from mkd.text.chat.tools import Wishes
from mkd.text.prompt_rows import PROMPT_COLUMNS, interpret

_LONGEST_TOOLS = 2**24  # characters; the engine has its own limit
_DATE = "2026-01-15"  # for a template that prints one, so that scores are the same on any day


class _Case(NamedTuple):
    """One row of the file: what to ask, and how to judge the reply."""

    messages: Any
    asked: dict[str, Any]  # of `Engine.read`
    max_tokens: int
    validators: dict[str, Any]  # by tool
    expected: list[dict[str, Any]] | None


def tools(
    model: ModelName,
    file: str | os.PathLike[str],
    recipes: Recipes = TASK_RECIPES,
    *,
    limit: int | None = None,
    hold_tool_calls: bool = False,
    **options: Any,
) -> TaskReport:
    """Score recipes on rows that each have a prompt and `tools`, and call for one of them.

    A reply is valid if it ends by itself and makes calls, each to a known tool with arguments that fit its
    schema. Rows with `expected`, a list of `name` and `arguments`, are also scored on making just those.
    """
    model = pinned(model, options.pop("revision", None))
    chosen = parse_recipes(model, recipes, options)
    limit = None if limit is None else validate.integer("limit", limit, 1)
    cases = rows.read_all(Path(file), _case, PROMPT_COLUMNS)[:limit]
    task = Path(file).stem

    def score(llm: Engine, recipe: str) -> Scores:
        requests = [_request(llm, number, case, hold_tool_calls) for number, case in enumerate(cases, 1)]
        list(finished_indices(llm, requests, recipe, shows_progress(options)))
        pairs = list(zip(cases, requests, strict=True))
        scores = {(task, "valid"): np.array([_is_valid(*pair) for pair in pairs], float)}
        if right := [_is_valid(*pair) and _is_expected(*pair) for pair in pairs if pair[0].expected]:
            scores[task, "as expected"] = np.array(right, float)
        return scores

    return compare(model, chosen, options, score)


def _case(row: dict[str, Any]) -> _Case:
    with needing_extra("eval"):
        import jsonschema
        import referencing
    messages, asked = interpret(row, raw=False, setting_names=SETTING_NAMES)
    max_tokens = validate.integer("max_tokens", asked.pop("max_tokens", 256), 1, error=RequestError)
    if others := asked.keys() - {"tools", "template"}:
        raise RequestError(
            f"{min(others)} cannot be set, since recipes are paired under plain greedy decoding"
        )
    asked["template"] = {"now": _DATE, **asked.get("template", {})}
    known = Wishes.parse(_LONGEST_TOOLS, asked.get("tools")).tools
    if not known or any(tool.is_strict for tool in known.values()):
        raise RequestError("a row needs tools, and none may be strict, which would make every call valid")
    validators = {}
    for name, tool in known.items():
        kind = jsonschema.validators.validator_for(tool.parameters)
        try:
            kind.check_schema(tool.parameters)
        except jsonschema.SchemaError as error:
            raise RequestError(f"the parameters of {name} are no JSON schema: {first_line(error)}") from None
        validators[name] = kind(tool.parameters, registry=referencing.Registry())  # which fetches nothing
    expected = rows.cell_value(row.get("expected")) or None
    if expected and not (isinstance(expected, list) and all(map(_is_a_call, expected))):
        raise RequestError("expected must be a list of objects, each with a name and an object of arguments")
    return _Case(messages, asked, max_tokens, validators, expected)


def _is_a_call(value: Any) -> bool:
    return isinstance(value, dict) and "name" in value and isinstance(value.get("arguments"), dict)


def _request(llm: Engine, number: int, case: _Case, hold: bool) -> Request:
    try:
        prompt = llm.read(case.messages, hold_tool_calls=hold, **case.asked)
        return decoding_request(llm, prompt, case.max_tokens)
    except RequestError as error:
        raise RequestError(f"case {number}: {error}") from None


def _is_valid(case: _Case, request: Request) -> bool:
    from referencing.exceptions import Unresolvable

    if request.finish_reason != "tool_calls":
        return False
    for call in request.tool_calls:
        validator = case.validators.get(call.name)
        try:
            if validator is None or not validator.is_valid(json.loads(call.arguments)):
                return False
        except Unresolvable as error:
            message = f"the parameters of {call.name} refer to {error.ref}, which they lack"
            raise RequestError(message) from None
    return True


def _is_expected(case: _Case, request: Request) -> bool:
    """In any order."""
    made = [(call.name, json.loads(call.arguments)) for call in request.tool_calls]
    wanted = [(call["name"], call["arguments"]) for call in case.expected or []]
    return len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)
