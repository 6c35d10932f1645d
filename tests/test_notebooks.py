from pathlib import Path

import pytest

import mkd
from tests.models import tiny

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


LONGEST = (
    "3_what_precision_costs",
    "6_extending",
    "7_mixed_recipe",
    "8_tuning_scales",
    "9_beam_search",
    "10_simulations",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=pytest.mark.slowest if path.stem in LONGEST else ())
        for path in NOTEBOOKS
    ],
)
def test_a_notebook_is_stored_with_outputs_and_runs_on_a_small_model(path, model_copy, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setenv("MKD_NOTEBOOK_MODEL", str(model_copy()))
    nbclient.execute(notebook)  # raises if a cell does
    assert "Loading" not in nbformat.writes(notebook), "a terminal's progress bar floods a notebook"


def test_displays_escape_text():
    out = mkd.Completion("<img src=x> & more", [], [], [], "stop", [])
    assert "&lt;img src=x&gt; &amp; more" in out._repr_html_()


def test_the_page_map_shows_the_page_that_the_check_will_blame():
    llm = tiny()
    requests = [llm.submit(list(range(n, n + 10)), ignore_eos=True, max_tokens=9) for n in range(2)]
    while len(requests[1].token_ids) < 2:
        llm.step()
    assert [one.expected == one.found for one in llm.pages()] == [True] * 4
    mkd.faults.inject(llm, requests[1], "stale_page")
    (stale,) = (one for one in llm.pages() if one.expected != one.found)
    assert llm.pages()._repr_html_().count("MISMATCH") == 1
    (fault,) = llm.wait(requests[1]).faults
    assert (fault.page, fault.expected, fault.found) == (stale.page, stale.expected, stale.found)
