"""Tasks from lm-evaluation-harness, which builds the prompts and scores the answers, paired by item."""

import numbers
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.checkpoint import ModelName
from mkd.checkpoint.files import pinned
from mkd.engine import Engine
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.kept_answers import answers_file
from mkd.evaluate.recipes import TASK_RECIPES, Recipes, Scores, compare, parse_recipes, shows_progress
from mkd.evaluate.reports import TaskReport


def tasks(
    model: ModelName,
    names: Sequence[str],
    recipes: Recipes = TASK_RECIPES,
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

    def score(llm: Engine, recipe: str) -> Scores:
        kept = answers_file(llm)
        scores: Scores = {}
        for task, parts in loaded.items():
            by_metric = _score(llm, f"{recipe}: {task}", parts, limit, kept, shows_progress(options))
            scores |= {(task, metric): values for metric, values in by_metric.items()}
        return scores

    return compare(model, chosen, options, score)


def _score(
    llm: Engine, label: str, parts: dict[str, Any], limit: int | None, kept: Path | None, show_progress: bool
) -> dict[str, np.ndarray]:
    """Each item's value of every metric that is a mean over items, in one order for any recipe."""
    from lm_eval.api.model import CachingLM
    from lm_eval.evaluator import evaluate

    from mkd.evaluate.adapter import Adapter

    model = CachingLM(Adapter(llm, label, show_progress), str(kept or ":memory:"))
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
