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


def test_the_readme_lists_every_page_of_the_manual():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (draw.ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in draw.ROOT.glob("docs/*.md"))


def test_the_pages_that_comments_and_notebooks_name_exist():
    patterns = ("mkd/**/*.py", "pallas_kernels/*.py", "paper_figs/*.py", "configs/*", "notebooks/*.ipynb")
    text = "".join(file.read_text() for pattern in patterns for file in draw.ROOT.glob(pattern))
    named = set(re.findall(r"docs/[\w-]+\.md", text))
    assert named and [page for page in named if not (draw.ROOT / page).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("figure", figures.ALL)
def test_a_figure_draws_from_the_committed_results(figure):
    assert all(axes.has_data() for axes in figure().axes)
    assert all((draw.ROOT / "paper_figs" / f"{figure.__name__}.{kind}").exists() for kind in ("png", "pdf"))
