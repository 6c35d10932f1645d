"""Everything mkd raises or warns. Each message is one line that names the cause."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class MkdError(Exception):
    """The base of every error that a user can cause or mend."""


class OptionError(MkdError, ValueError):
    """An option is unknown, out of range, or at odds with the model or the machine."""


class CheckpointError(MkdError):
    """A model's files are missing, damaged or of an unsupported kind."""


class RequestError(MkdError, ValueError):
    """A prompt or its sampling settings cannot be served."""


class ContextError(RequestError):
    """A prompt, or a prompt and its reply, is longer than the engine can hold."""


class CapacityError(MkdError):
    """The model does not fit in memory, or the queue is full."""


class MkdWarning(UserWarning):
    """mkd carried on, but more slowly or less exactly than it could."""


_warnings_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        warnings.warn(message, MkdWarning, stacklevel=2)


@contextlib.contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Around the imports of an optional feature."""
    try:
        yield
    except ImportError as error:
        raise OptionError(f"this needs the {name} extra: pip install '.[{name}]' ({error})") from None


class Stamp(NamedTuple):
    """What the device records about a page whenever it writes that page's KV."""

    generation: int
    digest: int
    length: int  # tokens from the start of the sequence through the page's last written slot


@dataclass(frozen=True)
class Fault:
    """One failed check. The page and the stamps are None where the check cannot know them."""

    request_id: int
    kind: str
    stage: str  # prefill, export, import, decode, transfer from a prefill process, or sampling
    page: int | None = None
    expected: Stamp | None = None
    found: Stamp | None = None
    detail: str = ""  # what else is known, such as what went wrong with each prefill process

    def __str__(self) -> str:
        text = f"request {self.request_id}: {self.kind} fault in {self.stage}"
        if self.page is not None:
            text += f" on page {self.page}"
        if self.found is not None:
            text += f" (expected {self.expected}, found {self.found})"
        return f"{text} ({self.detail})" if self.detail else text


class PageFault(MkdError):
    """A request was aborted because a check failed."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(tuple(faults))
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "aborted: " + "; ".join(map(str, self.faults))


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")
