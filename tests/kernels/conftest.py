import os

import jax
import numpy as np
import pytest
from filelock import FileLock


@pytest.fixture(autouse=True)
def _leave_a_ruined_device(request):
    """A device fault fails every later call in its process, so no more tests may run there."""
    yield
    if not request.node.get_closest_marker("gpu"):
        return
    try:
        jax.block_until_ready(jax.device_put(np.int32(1)) + 1)
    except RuntimeError:
        if os.environ.get("PYTEST_XDIST_WORKER"):
            os._exit(1)  # the failure has been reported, and xdist starts another worker
        pytest.exit(f"{request.node.nodeid} ruined the device; with -n 1 the other tests would go on", 1)


@pytest.fixture
def much_memory(tmp_path_factory):
    """Of the tests that take gigabytes, only one runs at a time."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "much-memory.lock"):
        yield
