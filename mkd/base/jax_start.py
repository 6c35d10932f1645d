"""Starting JAX's devices with as much of each GPU as a planned pool needs."""

import os

import jax

# JAX reserves 75% of a GPU, and a plan fills 83% before the prefill pool and activations. The rest is
# left to CUDA's libraries and to the self-check's process.
MEMORY_FRACTION_VARIABLE, MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION", 0.92
_OLD_MEMORY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def users_memory_setting() -> str | None:
    """The variable with which the user has chosen JAX's fraction of each GPU, if they have."""
    variables = MEMORY_FRACTION_VARIABLE, _OLD_MEMORY_FRACTION_VARIABLE
    return next((name for name in variables if os.environ.get(name)), None)


def start() -> None:
    """Start JAX's devices with room for a planned pool, unless they have started or the user has chosen."""
    if users_memory_setting():
        return
    os.environ[MEMORY_FRACTION_VARIABLE] = str(MEMORY_FRACTION)  # JAX reads it once, as they start
    try:
        jax.devices()
    finally:
        os.environ.pop(MEMORY_FRACTION_VARIABLE, None)
