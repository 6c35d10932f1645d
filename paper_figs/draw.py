"""Redraw every figure, and rewrite every table in the docs, from results/: python -m paper_figs.draw.

A page asks for a table in an HTML comment, by the name of the function that yields its header and rows.
"""

import inspect
import re
from pathlib import Path

import matplotlib

from mkd.base.display import table
from paper_figs import (
    claims,
    estimates,
    figures,
    frontier,
    kernel_tables,
    pool_tables,
    quality_tables,
    speed_tables,
    tier_tables,
)

ROOT = Path(__file__).parents[1]
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MAKERS = {
    name: maker
    for module in (
        speed_tables,
        quality_tables,
        pool_tables,
        tier_tables,
        kernel_tables,
        frontier,
        claims,
        estimates,
    )
    for name, maker in inspect.getmembers(module, inspect.isfunction)
    if maker.__module__ == module.__name__
}


def _markdown(name: str) -> str:
    header, *rows = (list(map(str, row)) for row in _MAKERS[name]())
    return table(header, rows)


def with_current_tables(page: str) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}{_markdown(found[2])}\n{found[3]}", page)


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "paper_figs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def main() -> None:
    for draw in figures.ALL:
        figure, path = draw(), ROOT / "paper_figs" / draw.__name__
        figure.savefig(path.with_suffix(".png"), dpi=130, metadata={"Software": None})
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            figure.savefig(
                path.with_suffix(".pdf"), metadata=dict.fromkeys(["CreationDate", "Creator", "Producer"])
            )
    for page in pages():
        page.write_text(with_current_tables(page.read_text()))


if __name__ == "__main__":
    main()
