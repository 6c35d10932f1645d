"""Tasks from lm-evaluation-harness, which builds the prompts and scores the answers, paired by item."""

import contextlib
import hashlib
import json
import numbers
import os
import sqlite3
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.base.home import cache_dir
from mkd.checkpoint import ModelName
from mkd.checkpoint.files import pinned
from mkd.engine import Engine
from mkd.errors import MkdWarning, OptionError, needing_extra
from mkd.evaluate.intervals import mean_with_interval
from mkd.evaluate.recipes import Recipes, describe, parse_recipes, shows_progress
from mkd.evaluate.reports import TaskReport

DEFAULT_RECIPES = ("fp8", "fp8/fp8,kv=fp8", "fp8/int4,kv=fp8")


def tasks(
    model: ModelName,
    names: Sequence[str],
    recipes: Recipes = DEFAULT_RECIPES,
    *,
    data: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    shots: int | None = None,
    **options: Any,
) -> TaskReport:
    """Score recipes on tasks. Answers are kept as they come, so a run that was stopped resumes.

    Args:
        recipes: as for `text`. Differences are from the first.
        data: a folder of TASK_test*.jsonl, and TASK_train*.jsonl or TASK_dev*.jsonl. By default, the hub.
        limit: items of each task. A group such as mmlu spreads them evenly, rounding up.
        shots: worked examples before each item. By default, the task's own number.
    """
    model = pinned(model, options.pop("revision", None))
    chosen = parse_recipes(model, recipes, options)
    limit = None if limit is None else validate.integer("limit", limit, 1)
    shots = None if shots is None else validate.integer("shots", shots, 0)
    with needing_extra("eval"):
        from mkd.evaluate.task_data import load_tasks
    names = names.split(",") if isinstance(names, str) else names
    loaded = load_tasks([name.strip().lower() for name in names], Path(data) if data else None, shots)

    about, scores = {}, defaultdict[tuple[str, str], dict[str, np.ndarray]](dict)
    for name, recipe in chosen.items():
        llm = recipe.load(options)
        before = llm.stats()
        for task, parts in loaded.items():
            for metric, values in _score(
                llm, f"{name}: {task}", parts, limit, shows_progress(options)
            ).items():
                scores[task, metric][name] = values
        about[name] = describe(llm, before)
        del llm
    rows, first = [], next(iter(chosen))
    for (task, metric), by_recipe in scores.items():
        for name, values in by_recipe.items():
            row = {"task": task, "metric": metric, "recipe": name, "items": len(values)}
            difference = None if name == first else mean_with_interval(values - by_recipe[first])
            rows.append(row | {"score": mean_with_interval(values), "difference": difference})
    return TaskReport(os.fspath(model), about, rows)


def _score(
    llm: Engine, label: str, parts: dict[str, Any], limit: int | None, show_progress: bool
) -> dict[str, np.ndarray]:
    """Each item's value of every metric that is a mean over items, in one order for any recipe."""
    from lm_eval.api.model import CachingLM
    from lm_eval.evaluator import evaluate

    from mkd.evaluate.adapter import Adapter

    model = CachingLM(Adapter(llm, label, show_progress), str(_answers_file(llm)))
    try:
        each = limit and ceil_div(limit, len(parts))
        samples = evaluate(model, {"tasks": parts, "groups": {}}, limit=each, bootstrap_iters=0)["samples"]
    finally:
        model.dbdict.close()
    values = defaultdict(list)
    for part in parts:
        for sample in samples[part]:
            for metric in sample["metrics"]:
                if isinstance(sample[metric], numbers.Real | np.bool_):
                    suffix = "" if sample["filter"] == "none" else f", {sample['filter']}"
                    values[metric + suffix].append(float(sample[metric]))
    if not values:
        raise OptionError(f"{label} has no metric that is a mean over items, so it cannot be paired")
    return {metric: np.array(column) for metric, column in values.items()}


def _answers_file(llm: Engine) -> Path:
    """One that was cut short is started again."""
    path = cache_dir("answers") / f"{_fingerprint(llm)}.db"
    try:
        with contextlib.closing(sqlite3.connect(path)) as answers:
            is_sound = answers.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError:  # locked by another run, or unreadable: no sign of damage
        return path
    except sqlite3.DatabaseError:
        is_sound = False
    if not is_sound:
        warnings.warn(
            f"the answers kept in {path} were damaged, and are computed again", MkdWarning, stacklevel=2
        )
        path.unlink()
    return path


def _fingerprint(llm: Engine) -> str:
    """Includes real outputs, since a folder's weights can change under the same name."""
    probe = llm.score(list(range(1, 9)), list(range(9, 17))).logprobs
    described = {name: value for name, value in llm.describe().items() if name != "pool_limit"}
    return hashlib.sha256(json.dumps([described, probe]).encode()).hexdigest()[:24]
