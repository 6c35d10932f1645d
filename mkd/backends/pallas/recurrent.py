"""The gated delta rule on the Pallas kernels."""

import contextlib

from jax import Array

import pallas_kernels as kernels
from mkd.backends.pallas.declining import launch
from mkd.config import DECODE_CHUNK


def delta_rule(
    states: Array, sources: Array, targets: Array, counts: Array, q: Array, *others: Array, interpret: bool
) -> tuple[Array, Array]:
    """Whatever decode can ask for goes token by token, so that drafts change no bit of a state."""
    operands = states, sources, targets, counts, q, *others
    if q.shape[1] > DECODE_CHUNK:
        with contextlib.suppress(kernels.Unsupported):  # narrow heads go token by token too
            return kernels.chunked_delta_rule(*operands, interpret=interpret)
    return launch(kernels.delta_rule, *operands, interpret=interpret)
