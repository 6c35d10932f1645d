import re

import pytest

pytest.importorskip("matplotlib")

from paper_figs import draw, figures


@pytest.mark.parametrize("page", draw.pages(), ids=lambda page: page.name)
def test_a_page_has_current_tables_and_live_links(page):
    text = page.read_text()
    assert draw.with_current_tables(text) == text, "run python -m paper_figs.draw"
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


@pytest.mark.slow
@pytest.mark.parametrize("figure", figures.ALL)
def test_a_figure_draws_from_the_committed_results(figure):
    assert all(axes.has_data() for axes in figure().axes)
    assert all((draw.ROOT / "paper_figs" / f"{figure.__name__}.{kind}").exists() for kind in ("png", "pdf"))
