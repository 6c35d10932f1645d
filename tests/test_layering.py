"""Imports point one way, and nothing uses another's private names."""

import ast
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WHAT_PEOPLE_RUN = ("cli", "bench", "server", "evaluate", "faults")
LAYERS = (
    *WHAT_PEOPLE_RUN,
    *(
        "engine",
        "remote",
        "convert",
        "memory",
        "worker",
        "checkpoint",
        "sequences",
        "differentiable",
        "draft_step",
        "steps",
        "scheduler",
        "tiers",
        "model",
        "cache",
    ),
    *("phase", "backends", "text", "config", "activation", "overrides", "formats", "base", "errors"),
)
ABOVE_ALL = ("__init__", "__main__")
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(ROOT.glob("mkd/**/*.py"))}


def layer_of(path):
    return path.relative_to(ROOT / "mkd").parts[0].removesuffix(".py")


def imports(tree):
    """Each imported thing by its full dotted name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def notebook(path):
    cells = json.loads(path.read_text())["cells"]
    return ast.parse("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))


USERS = {path: notebook(path) for path in ROOT.glob("notebooks/*.ipynb")} | {
    path: ast.parse(path.read_text()) for path in ROOT.glob("examples/*.py")
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_fields", "_asdict")


def test_every_module_imports_only_from_the_layers_below_it():
    assert {layer_of(path) for path in SOURCES} == {*LAYERS, *ABOVE_ALL}
    upwards = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path, tree in SOURCES.items()
        if layer_of(path) not in ABOVE_ALL
        for name in imports(tree)
        if (name.startswith("mkd.") and LAYERS.index(name.split(".")[1]) < LAYERS.index(layer_of(path)))
        or (name == "mkd" and layer_of(path) not in WHAT_PEOPLE_RUN)
    ]
    assert not upwards


@pytest.mark.parametrize(
    ("folder", "forbidden"), [("mkd/scheduler", "jax"), ("pallas_kernels", "mkd"), ("mkd", "torch")]
)
def test_what_a_folder_never_imports(folder, forbidden):
    names = [name for path in (ROOT / folder).rglob("*.py") for name in imports(ast.parse(path.read_text()))]
    assert names and forbidden not in {name.split(".")[0] for name in names}


def test_nothing_uses_anothers_private_names():
    scripts = {path: ast.parse(path.read_text()) for path in ROOT.glob("paper_figs/*.py")}
    found = []
    for path, tree in (SOURCES | USERS | scripts).items():
        found += [(path.name, name) for name in imports(tree) if is_private(name.rpartition(".")[2])]
        found += [
            (path.name, ast.unparse(node))
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute)
            and is_private(node.attr)
            and ast.unparse(node.value) not in ("self", "cls", "torch")  # a peer that is timed
        ]
    assert not found


def test_what_people_run_goes_through_the_engine():
    """`faults` has its handle, and `check_cost` times the check's own parts."""
    inner = {"with_internals", "holding", "ledger", "stream", "computed", "next_event"}
    allowed = tuple(f"mkd.scheduler.{name}" for name in ("request.", "settings."))
    for path, tree in SOURCES.items():
        if layer_of(path) in WHAT_PEOPLE_RUN and not {"faults", "check_cost.py"} & set(path.parts[-2:]):
            uses = {
                ast.unparse(node)
                for node in ast.walk(tree)
                if isinstance(node, ast.Attribute) and node.attr in inner
            }
            assert uses <= {"self._http.stream", "body.stream"}, path
            for name in imports(tree):
                assert name.startswith(allowed) or not name.startswith(("mkd.scheduler", "mkd.worker")), path


def test_notebooks_and_examples_import_only_what_is_public():
    for path, tree in USERS.items():
        for name in imports(tree):
            if name.startswith("mkd.") and not name.startswith("mkd.bench.shapes."):
                module, _, leaf = name.rpartition(".")
                assert (
                    module in ("mkd.formats", "mkd.backends")
                    and leaf in __import__(module, fromlist="_").__all__
                ), path
