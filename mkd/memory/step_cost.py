"""What a decode step costs as it takes more tokens, estimated from shapes. Only ratios of these are used."""

import math
from collections.abc import Callable

import numpy as np

from mkd.formats.weights import E2m1, Integer
from mkd.memory import byte_counts
from mkd.memory.gpus import GPUS, Gpu
from mkd.memory.speed import PRODUCTS_A_STATE_VALUE, Replica
from mkd.model.inventory import inventory
from mkd.phase.phase_setup import Setup

# On a CPU, multiplying one token by one weight takes as long as reading so many bytes. Fitted to Granite.
_INTEGER_PRODUCT, _FLOAT_PRODUCT = 0.16, 0.4
_TOKENS = [2**power for power in range(13)]


def step_cost(setup: Setup, gpu: Gpu | None) -> Callable[[float], float]:
    """By its number of tokens. An accelerator that is not a known `gpu` counts as an H100."""
    if setup.platform == "cpu":
        costs = _on_a_cpu(setup)
    else:
        replica = Replica(
            setup.config, setup.precision, gpu or GPUS["h100"], setup.mesh.size, setup.token_ways
        )
        costs = [replica.decode_step(1, 0, drafts=tokens - 1).seconds() for tokens in _TOKENS]
    return lambda tokens: float(np.interp(tokens, _TOKENS, costs))


def _on_a_cpu(setup: Setup) -> list[float]:
    """Each further token adds its arithmetic, or the reading of more experts where that is slower."""
    config = setup.config
    arithmetic = byte_counts.state_values(config) * PRODUCTS_A_STATE_VALUE * _FLOAT_PRODUCT
    for tensor in inventory(config):
        if tensor.is_multiplied:
            is_integer = isinstance(tensor.format(config, setup.precision), Integer | E2m1)
            used = config.experts.top_k / config.experts.count if config.experts and tensor.is_expert else 1
            arithmetic += (
                math.prod(tensor.shape) * used * (_INTEGER_PRODUCT if is_integer else _FLOAT_PRODUCT)
            )
    reading = [byte_counts.weights_read(config, setup.precision, 1, tokens) for tokens in _TOKENS]
    first = max(reading[0], arithmetic)
    return [
        first + max(read - reading[0] - arithmetic, 0, (tokens - 1) * arithmetic)
        for tokens, read in zip(_TOKENS, reading, strict=True)
    ]
