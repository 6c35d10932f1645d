import os

import jax
import pytest

# Mesh tests need these, and they can only be made before JAX first looks for devices.
jax.config.update("jax_num_cpu_devices", 8)


def pytest_configure(config):
    """Only `pytest -m gpu` runs on a GPU: the other tests are about the CPU backends."""
    if config.option.markexpr != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


def _compiles_quickly(test):
    return test.get_closest_marker("quick_compile") is not None


def pytest_collection_modifyitems(items):
    """Each change of mode drops JAX's caches, so there should be only one."""
    items.sort(key=_compiles_quickly)


@pytest.fixture(autouse=True)
def _compile_as_marked(request):
    is_quick = _compiles_quickly(request.node)
    if is_quick != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", is_quick)
        jax.clear_caches()  # their keys leave this flag out


@pytest.fixture
def model_copy(tmp_path):
    """Copy a tiny checkpoint, with a byte-level tokenizer added, to be edited."""
    from tests.models import copy_with_tokenizer

    return lambda family="granitemoe": copy_with_tokenizer(family, tmp_path / family)
