"""Redraw every figure, and rewrite every table in the docs, from results/: python -m paper_figs.draw."""

import re
from pathlib import Path

from paper_figs import claims, figures, kernel_tables, pool_tables, tables

ROOT = Path(__file__).parents[1]
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    makers = vars(tables) | vars(pool_tables) | vars(kernel_tables) | vars(claims)
    return _TABLE.sub(lambda found: f"{found[1]}{makers[found[2]]()}\n{found[3]}", page)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def main() -> None:
    for draw in figures.ALL:
        draw().savefig(ROOT / "paper_figs" / f"{draw.__name__}.png", dpi=110, metadata={"Software": None})
    for page in pages():
        page.write_text(with_current_tables(page.read_text()))


if __name__ == "__main__":
    main()
