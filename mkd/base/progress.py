"""Progress bars on stderr. They show only on a terminal, and leave nothing behind."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import rich.console
import rich.progress


def tracker(description: str, enabled: bool) -> Callable[[Sequence[Any]], Iterable[Any]]:
    def track(items: Sequence[Any]) -> Iterable[Any]:
        with bar(enabled) as progress:
            yield from progress.track(items, description=description)

    return track


def bar(enabled: bool = True) -> rich.progress.Progress:
    console = rich.console.Console(stderr=True, force_jupyter=False)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    is_shown = enabled and console.file.isatty()  # Rich takes Jupyter for a terminal, and would flood it
    return rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown
    )
