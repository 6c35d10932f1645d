"""Finding a model's files, on disk or on the Hugging Face hub. No pickle or code is ever fetched."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mkd.checkpoint import hub
from mkd.checkpoint.tensor_files import TensorFiles
from mkd.errors import CheckpointError, OptionError, warn_once

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

MORE_TEMPLATES = "additional_chat_templates/*.jinja"
# Everything but the weights: `mkd quantize` copies these as they are.
_METADATA = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    MORE_TEMPLATES,
)
WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"
_ADAPTER = "adapter_config.json"
_SMALL_FILES = [*_METADATA, WEIGHT_INDEX, _ADAPTER]
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")


def pinned(model: str | os.PathLike[str], revision: str | None) -> str | os.PathLike[str]:
    """A hub name as "owner/name@revision", which every function that takes a model takes."""
    if revision is None:
        return model
    if not isinstance(revision, str) or not revision.strip():
        raise OptionError(f"revision must be a commit, a tag or a branch, not {revision!r}")
    found = _HUB_NAME.fullmatch(model) if isinstance(model, str) and not os.path.exists(model) else None
    if not found or found["revision"]:
        raise OptionError(f"revision goes with a hub name that has none yet, and {model} is not one")
    return f"{model}@{revision.strip()}"


class Location:
    """A folder, or a hub repository whose weights are fetched only once they are known to be usable."""

    def __init__(self, model: str | os.PathLike[str], progress: bool = True) -> None:
        if not isinstance(model, str | os.PathLike):
            raise CheckpointError(f"a model is a hub name or a folder, not {model!r}")
        self.name = os.fspath(model)
        self.commit: str | None = None
        self._progress = progress
        path = Path(self.name).expanduser()
        if path.is_dir():
            self.folder = path
        elif path.exists():
            raise CheckpointError(f"{path} is a file; name the folder that holds config.json and the weights")
        elif isinstance(model, str) and (found := _HUB_NAME.fullmatch(model)):
            self._repository, self._revision = found["repository"], found["revision"]
            self.folder = self._fetch_metadata()
            self.commit = self.folder.name
        else:
            raise CheckpointError(f"{self.name!r} is neither a folder nor a hub name like {DEFAULT_MODEL}")

    def weight_files(self) -> list[Path]:
        if (self.folder / _ADAPTER).exists():
            raise CheckpointError(
                f"{self.name} has an adapter, which mkd would leave out; merge it, or move {_ADAPTER}"
            )
        if self.commit and not _has_weights(self.folder):
            # The single file comes first, since the index counts only where there is none.
            hub.fetch(self._repository, self.commit, [_single_file(self.folder)], self._progress)
            hub.fetch(self._repository, self.commit, _weight_names(self.folder), self._progress)
            hub.fetch(self._repository, self._revision, ["config.json"])  # now the branch may point here
        names = _weight_names(self.folder)
        for name in names:
            if not (self.folder / name).is_file():
                raise CheckpointError(f"{self.name} has no {name}; mkd reads only safetensors, never pickles")
        shards = set(_index(self.folder).values()) - set(names) if names == [SINGLE_WEIGHT_FILE] else set()
        if any((self.folder / shard).exists() for shard in shards):
            warn_once(f"{self.name} has {names[0]} and shards too; as transformers does, mkd reads the first")
        return [self.folder / name for name in names]

    def contents(self) -> Mapping[str, str | None] | None:
        """The tensors' names and dtypes, as far as they are known with no download."""
        if _has_weights(self.folder):
            return TensorFiles(self.folder / name for name in _weight_names(self.folder)).dtypes()
        return dict.fromkeys(_index(self.folder)) or None

    def _fetch_metadata(self) -> Path:
        repository, revision = self._repository, self._revision
        held = hub.cached_snapshot(repository, revision)
        if held and _has_weights(held):
            with contextlib.suppress(TimeoutError, CheckpointError):
                if folder := hub.in_time(lambda: self._refreshed(held)):
                    return folder
            return hub.fetch(repository, held.name, _SMALL_FILES, offline=True)
        try:
            hub.in_time(lambda: hub.latest_commit(repository, revision))
        except TimeoutError:
            raise CheckpointError(
                f"cannot load {repository}: it is not cached and the Hugging Face hub does not answer; "
                "check the network, or raise HF_HUB_ETAG_TIMEOUT"
            ) from None
        return hub.fetch(repository, revision, _SMALL_FILES)

    def _refreshed(self, held: Path) -> Path | None:
        # By commit. A branch would be moved to one whose weights are not here, and then fail offline.
        if not (commit := hub.latest_commit(self._repository, self._revision)):
            return None
        folder = hub.fetch(self._repository, commit, _SMALL_FILES)
        if folder != held and _has_weights(folder):
            hub.fetch(self._repository, self._revision, ["config.json"])
        return folder


def _single_file(folder: Path) -> str:
    named = read_json(folder / "config.json").get("transformers_weights") or SINGLE_WEIGHT_FILE
    if not _is_file_name(named) or not named.endswith(".safetensors"):
        raise CheckpointError(
            f"config.json's transformers_weights must name a safetensors file, not {named!r}"
        )
    return named


def _index(folder: Path) -> dict[str, str]:
    index = read_json(folder / WEIGHT_INDEX, required=False)
    owners: Any = index.get("weight_map") if index else {}
    are_names = isinstance(owners, dict) and all(isinstance(name, str) for name in owners.values())
    if not are_names or not all(map(_is_file_name, set(owners.values()))):
        raise CheckpointError(f"{folder / WEIGHT_INDEX} has no valid weight_map of file names")
    return owners


def _weight_names(folder: Path) -> list[str]:
    """A single file wins, as in transformers: saving one leaves an older index in place."""
    single = _single_file(folder)
    if single != SINGLE_WEIGHT_FILE or (folder / single).is_file():
        return [single]
    return sorted(set(_index(folder).values())) or [single]


def _has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _weight_names(folder))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def read_metadata(folder: Path) -> dict[str, bytes]:
    """Every file but the weights, by its path within the folder."""
    paths = [path for pattern in _METADATA for path in folder.glob(pattern) if path.is_file()]
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def copy_metadata(source: Path, destination: Path) -> None:
    write_files(read_metadata(source), destination)


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
