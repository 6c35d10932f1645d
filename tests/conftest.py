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


@pytest.fixture(autouse=True)
def _compile_as_marked(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    is_quick = "quick_compile" in marks and "gpu" not in marks
    if is_quick != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", is_quick)
        jax.clear_caches()  # their keys leave this flag out


@pytest.fixture
def model_copy(tmp_path):
    """Copy a tiny checkpoint, with a byte-level tokenizer added, to be edited."""
    from tests.models import copy_with_tokenizer

    return lambda family="granitemoe": copy_with_tokenizer(family, tmp_path / family)
