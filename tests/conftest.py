import gc
import os
from pathlib import Path

import jax
import pytest

# Mesh tests need these, and they can only be made before JAX first looks for devices.
jax.config.update("jax_num_cpu_devices", 8)

# Tracing makes millions of objects that live on in JAX's caches, and each collection walks them again.
gc.set_threshold(100_000, 20, 100)

# Each compiled program maps memory of its own, and LLVM fails when Linux's 65,530 mappings run out.
_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), 35_000


def pytest_addoption(parser):
    parser.addoption(
        "--first-cases", action="store_true", help="one case of each test, and one emulated for each card"
    )
    parser.addoption(
        "--cards",
        default="l4,b200",
        help="beside Hopper, those whose first case of each test is not `slowest`",
    )


def pytest_configure(config):
    """Only `pytest -m gpu` runs on a GPU: the other tests are about the CPU backends."""
    if config.option.markexpr != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


def _skips_optimisations(test):
    """Compiling is most of a test's time, and LLVM's optimisations are a third of that."""
    return not any(test.get_closest_marker(name) for name in ("optimised", "gpu"))


def _mark_later_cases_of_other_cards(items, cards):
    """Emulating or compiling every case for every card is more than CI has time for."""
    seen = set()
    for item in items:
        if (card := item.get_closest_marker("other_card")) and not item.get_closest_marker("slowest"):
            if (item.function, card.args) in seen or card.args[0] not in cards:
                item.add_marker(pytest.mark.slowest)
            seen.add((item.function, card.args))


def _emulated_card(item):
    if not item.get_closest_marker("emulated"):
        return None
    card = item.get_closest_marker("other_card")
    return card.args[0] if card else "h100"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    _mark_later_cases_of_other_cards(items, config.getoption("--cards").split(","))
    yield  # in which `-m` selects
    if config.getoption("--first-cases"):
        firsts = {(item.function, _emulated_card(item)): item for item in reversed(items)}
        items[:] = [item for item in items if item in firsts.values()]
    items.sort(key=_skips_optimisations)  # each change of mode drops JAX's caches


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before any fixture, so that a server which a module shares compiles as its tests do."""
    skips = _skips_optimisations(item)
    if skips != jax.config.read("jax_disable_most_optimizations"):
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(skips)
        jax.config.update("jax_disable_most_optimizations", skips)
        _drop_compilations()  # their keys leave this flag out


@pytest.fixture(scope="module", autouse=True)
def _tidy_between_modules():
    if _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        _drop_compilations()
    gc.collect()
    gc.freeze()  # what is left is mostly JAX's caches, which no later collection need walk


def _drop_compilations():
    jax.clear_caches()
    gc.unfreeze()
    gc.collect()


@pytest.fixture
def model_copy(tmp_path):
    """Copy a tiny checkpoint, with a byte-level tokenizer added, to be edited."""
    from tests.models import copy_with_tokenizer

    return lambda family="granitemoe": copy_with_tokenizer(family, tmp_path / family)
