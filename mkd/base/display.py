"""Tables for terminals and notebooks, and progress bars.

Every cell is text, and is escaped on its way into HTML. A bar shows only on a terminal, and leaves nothing.
"""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import rich.console
import rich.progress

# Jupyter would otherwise typeset anything between two dollar signs.
_TABLE = '<table class="tex2jax_ignore mathjax_ignore">'
_STYLE = 'style="text-align:left;white-space:pre-wrap"'


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, which reads well in a terminal and pastes into a report. Short rows are padded."""
    cells = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["".join(_cell("th", name) for name in header)] if header else []
    lines += [_cell("th", row[0]) + "".join(_cell("td", text) for text in row[1:]) for row in rows]
    return _TABLE + _cell("caption", caption) + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def html_fields(caption: str, fields: Mapping[str, str]) -> str:
    return html_table(caption, (), list(fields.items()))


def _cell(tag: str, text: str) -> str:
    return f"<{tag} {_STYLE}>{html.escape(text)}</{tag}>"


def tracker(description: str, enabled: bool) -> Callable[[Sequence[Any]], Iterable[Any]]:
    def track(items: Sequence[Any]) -> Iterable[Any]:
        with progress_bar(enabled) as progress:
            yield from progress.track(items, description=description)

    return track


def progress_bar(enabled: bool = True) -> rich.progress.Progress:
    console = rich.console.Console(stderr=True, force_jupyter=False)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    is_shown = enabled and console.file.isatty()  # Rich takes Jupyter for a terminal, and would flood it
    return rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown
    )
