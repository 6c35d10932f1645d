"""Fetching files from the Hugging Face hub into its cache."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mkd.base.threads import in_a_thread
from mkd.errors import CheckpointError, first_line

# huggingface_hub is imported where it is used: that is slow, and folders need none of it.

Answer = TypeVar("Answer")


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def latest_commit(repository: str, revision: str | None) -> str | None:
    """None if the hub does not say, as when offline."""
    from huggingface_hub import model_info

    try:
        return model_info(repository, revision=revision).sha
    except Exception:  # the hub's HTTP client and its exception types change between versions
        return None


def in_time(ask: Callable[[], Answer]) -> Answer:
    """Raises TimeoutError after HF_HUB_ETAG_TIMEOUT seconds in all. The library itself can wait for ever."""
    from huggingface_hub import constants

    answer = in_a_thread(ask, "mkd-hub", daemon=True)  # an executor's thread would hold up the exit
    return answer.result(constants.HF_HUB_ETAG_TIMEOUT)


def fetch(
    repository: str, revision: str | None, names: list[str], progress: bool = False, offline: bool = False
) -> Path:
    """The snapshot's folder, named for its commit. Names that the repository lacks are passed over."""
    from huggingface_hub import errors, snapshot_download, utils

    was_quiet = utils.are_progress_bars_disabled()
    if not progress:
        utils.disable_progress_bars()
    try:
        return Path(
            snapshot_download(repository, allow_patterns=names, revision=revision, local_files_only=offline)
        )
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such folder, and the hub has no such public model"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            reason = f"it is not cached and the hub answered HTTP {error.__cause__.response.status_code}"
        else:
            reason = "it is not cached and the Hugging Face hub cannot be reached; check the network"
    except Exception as error:  # as above
        reason = f"the download failed with {type(error).__name__}: {first_line(error)}"
    finally:
        if not progress and not was_quiet:
            utils.enable_progress_bars()
    raise CheckpointError(f"cannot load {repository}: {reason}")
