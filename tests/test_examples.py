"""The manual and the notebook show the files in examples/, which other tests run."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = "".join((ROOT / "docs" / page).read_text() for page in ("extending.md", "simulations.md"))


@pytest.mark.parametrize(("name", "most_lines"), [("curved4", 9), ("int8_kv", 59), ("pallas_matmul", 19)])
def test_an_example_is_short_and_is_shown_as_it_is(name, most_lines):
    source = (ROOT / "examples" / f"{name}.py").read_text()
    cells = json.loads((ROOT / "notebooks/6_extending.ipynb").read_text())["cells"]
    assert len([line for line in source.splitlines() if line]) <= most_lines
    assert f"```python\n{source}```" in MANUAL
    assert re.sub(r"(?m)^(import|from) .*", "", source).strip() in ["".join(cell["source"]) for cell in cells]


@pytest.mark.slow
def test_the_manuals_tiny_model_generates_in_the_interpreter(capsys):
    pytest.importorskip("jax", minversion="0.11.2")
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "TINY" in block)
    printed = []
    for backend in ("interpret", "xla"):
        exec("import mkd\n" + code.replace("interpret", backend), {})
        printed.append(json.loads(capsys.readouterr().out))
    assert printed[0] == printed[1] and len(printed[0]) == 2
