"""Bytes, from shapes alone. The planner reports these figures and the engine sizes its pools with them."""

import math
from collections.abc import Sequence

from mkd.config import KV_BYTES, ModelConfig, Precision
from mkd.model.inventory import Tensor, check_divisible, inventory
from mkd.phase.sharding import Split

_VALUE_BITS = {"f32": 32, "bf16": 16, "fp8": 8, "int4": 4, "nvfp4": 4}
_SCALE_BYTES = {"fp8": 4, "int4": 2, "nvfp4": 1}


def tensor_bytes(tensor: Tensor, config: ModelConfig, precision: Precision, devices: int) -> int:
    """On each of `devices` devices."""
    format, shape = tensor.format(config, precision), tensor.share(config, devices)
    size = math.prod(shape) * _VALUE_BITS[format] // 8
    if format in _SCALE_BYTES:
        rows, columns = tensor.block(config, precision, devices)
        size += (
            math.prod(shape[:-2]) * -(-shape[-2] // rows) * -(-shape[-1] // columns) * _SCALE_BYTES[format]
        )
    return size + (4 * math.prod(shape[:-2]) if format == "nvfp4" else 0)


def weight_bytes(config: ModelConfig, precisions: Sequence[Precision], devices: int = 1) -> int:
    """On each device, for phases that share those devices. A tensor that they hold alike counts once."""
    check_divisible(config, devices)
    total = 0
    for tensor in inventory(config):
        distinct = {(tensor.format(config, p), tensor.block(config, p, devices)): p for p in precisions}
        total += sum(tensor_bytes(tensor, config, precision, devices) for precision in distinct.values())
    return total


def kv_bytes_per_token(config: ModelConfig, kv: str, devices: int = 1) -> int:
    """On each device. A latent cache has one head, so every device holds all of it."""
    values = sum(
        heads * width for layer in range(config.layers) for heads, width in config.cached(layer).values()
    )
    return values * KV_BYTES[kv] // Split(0, "kv").ways(config, devices)


def pages_in(memory: int, config: ModelConfig, kv: str, devices: int, page_size: int) -> int:
    """Whole pages that fit in `memory` bytes on each device."""
    return max(memory, 0) // (kv_bytes_per_token(config, kv, devices) * page_size)


def decode_step_bytes(
    config: ModelConfig, precision: Precision, devices: int, rows: int, context: int
) -> float:
    """What each device must read in a decode step, if every expert is equally likely."""
    experts = config.experts
    share_used = 1 - (1 - experts.top_k / experts.count) ** rows if experts else 1
    weights = sum(
        tensor_bytes(tensor, config, precision, devices)
        * (share_used if tensor.name.startswith("expert_") else 1)
        for tensor in inventory(config)
        if tensor.role != "embedding"
    )
    per_token = kv_bytes_per_token(config, precision.kv, devices)
    if indexer := config.indexer:  # all index keys are read, but only the selected latents
        index_keys = len(indexer.layers) * indexer.head_dim * KV_BYTES[precision.kv]
        return weights + rows * (
            index_keys * context + (per_token - index_keys) * min(context, indexer.top_k)
        )
    return weights + rows * per_token * context
