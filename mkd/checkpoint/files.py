"""Finding a model's files, on disk or on the Hugging Face hub. No pickle or code is ever fetched."""

import json
import os
import re
from pathlib import Path
from typing import Any

from mkd.errors import CheckpointError

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Everything but the weights: `mkd quantize` copies these as they are.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHT_INDEX, SINGLE_WEIGHT_FILE = "model.safetensors.index.json", "model.safetensors"


class Location:
    """A folder, or a hub repository whose weights are fetched only once they are known to be usable."""

    def __init__(self, model: str | os.PathLike[str], progress: bool = True) -> None:
        if not isinstance(model, str | os.PathLike):
            raise CheckpointError(f"a model is a hub name or a folder, not {model!r}")
        self.name = os.fspath(model)
        self._progress = progress
        self._repository: str | None = None
        path = Path(self.name).expanduser()
        if path.is_dir():
            self.folder = path
        elif path.exists():
            raise CheckpointError(f"{path} is a file; name the folder that holds config.json and the weights")
        elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
            self._repository = model
            self.folder = self._fetch([*METADATA_FILES, WEIGHT_INDEX], progress=False)
        else:
            raise CheckpointError(f"{self.name!r} is neither a folder nor a hub name like {DEFAULT_MODEL}")

    def weight_files(self) -> list[Path]:
        names = [SINGLE_WEIGHT_FILE]
        if index := read_json(self.folder / WEIGHT_INDEX, required=False):
            owners = index.get("weight_map")
            if not isinstance(owners, dict) or not all(_is_file_name(name) for name in owners.values()):
                raise CheckpointError(f"{self.folder / WEIGHT_INDEX} has no valid weight_map of file names")
            names = sorted(set(owners.values()))
        if self._repository and not all((self.folder / name).exists() for name in names):
            self._fetch(names, self._progress, revision=self.folder.name)
        for name in names:
            if not (self.folder / name).is_file():
                raise CheckpointError(f"{self.name} has no {name}; mkd reads only safetensors, never pickles")
        return [self.folder / name for name in names]

    def _fetch(self, names: list[str], progress: bool, revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download, utils  # slow to import, and folders need none

        assert self._repository
        was_quiet = utils.are_progress_bars_disabled()
        if not progress:
            utils.disable_progress_bars()
        try:
            return Path(snapshot_download(self._repository, allow_patterns=names, revision=revision))
        except errors.GatedRepoError:
            reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            reason = "there is no such folder, and the hub has no such public model"
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                reason = f"it is not cached and the hub answered HTTP {error.__cause__.response.status_code}"
            else:
                reason = "it is not cached and the Hugging Face hub cannot be reached; check the network"
        except Exception as error:  # the hub's HTTP client and its exception types change between versions
            reason = f"the download failed with {type(error).__name__}: {first_line(error)}"
        finally:
            if not progress and not was_quiet:
                utils.enable_progress_bars()
        raise CheckpointError(f"cannot load {self._repository}: {reason}")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")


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
