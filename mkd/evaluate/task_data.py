"""The harness's task definitions, with their items from the hub or from a folder of JSONL files."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.samplers import FirstNSampler
from lm_eval.tasks import TaskManager

from mkd.base import validate
from mkd.errors import MkdError, OptionError, first_line
from mkd.text.rows import read_all


def load_tasks(names: Sequence[str], folder: Path | None, shots: int | None) -> dict[str, dict[str, Any]]:
    """For each name, its tasks: one, or the members of a group."""
    if folder and not folder.is_dir():
        raise OptionError(f"{folder} is not a folder")
    validate.known_names("task", names, _manager().task_index)
    return {name: {part: _build(name, part, folder, shots) for part in _parts(name)} for name in names}


@functools.cache
def _manager() -> TaskManager:
    return TaskManager()


def _parts(name: str) -> Iterator[str]:
    entry = _manager().task_index[name]
    if entry.kind.name == "TASK":
        yield name
        return
    members = sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]
    if entry.kind.name == "PY_TASK" or not all(isinstance(member, str) for member in members):
        raise OptionError(f"task {name} is defined in code or inline, which mkd eval does not support")
    for member in members:
        yield from _parts(member)


def _build(name: str, part: str, folder: Path | None, shots: int | None) -> Any:
    config = _manager().task_index[part].cfg
    changes: dict[str, Any] = {"task": part}
    if config.get("unsafe_code"):
        raise OptionError(f"task {name} runs generated code, which mkd never does")
    if shots is not None:
        changes["num_fewshot"] = shots
    if folder:
        splits = _local_splits(name, config | changes, folder)
        changes |= {"test_split": "test", "validation_split": None, "custom_dataset": lambda **_: splits}
        changes |= dict.fromkeys(("training_split", "fewshot_split"), "train" if "train" in splits else None)
    try:
        # The harness changes a task that it knows only as a member of a group.
        task = _manager().load([{"group": "mkd", "task": [changes]}])["tasks"][part]
    except MkdError:
        raise
    except ImportError as error:
        raise OptionError(
            f"task {name} needs a package that is not installed ({first_line(error)})"
        ) from None
    except Exception as error:  # from the hub, from datasets, or from a template that misses a field
        if folder:
            where = f"from {folder}"
        elif config.get("custom_dataset"):
            where = "from the harness's own code, which makes its items"
        else:
            where = "from the hub; a folder of JSONL files can stand in"
        raise OptionError(f"cannot load task {name} {where} ({first_line(error)})") from None
    if hasattr(task, "sampler"):  # every item gets the same examples, so the prefix cache computes them once
        task.sampler = FirstNSampler(list(task.fewshot_docs()), rnd=None)
    return task


def _local_splits(name: str, config: dict[str, Any], folder: Path) -> datasets.DatasetDict:
    splits = {}
    for split, words in {"test": ["test"], "train": ["train", "dev"]}.items():
        paths = sorted(path for word in words for path in folder.glob(f"{name}_{word}*.jsonl"))
        rows = [row for path in paths for row in read_all(path, dict)]
        if config["task"] != name:  # the members of a group share its files
            rows = [row for row in rows if row.get("subject") == config.get("dataset_name")]
        needed = 1 if split == "test" else config.get("num_fewshot") or 0
        if len(rows) < needed:
            raise OptionError(
                f"{config['task']} needs {needed} or more rows in {folder / name}_{words[0]}*.jsonl, "
                f"and there are {len(rows)}"
            )
        if rows:
            splits[split] = datasets.Dataset.from_list(rows)
    return datasets.DatasetDict(splits)
