"""The unquantised model on one device, for what measures against it a layer at a time."""

import jax

from mkd.checkpoint.loader import load_tensor
from mkd.checkpoint.source import Source
from mkd.config import ModelConfig, Precision
from mkd.model.inventory import inventory
from mkd.model.weights import Layer
from mkd.phase.phase_setup import Setup


def exact_setup(config: ModelConfig, lossless_format: str) -> Setup:
    exact = Precision(lossless_format, kv="f32", activations="f32")
    # The Pallas kernels take no float32 activations or KV.
    return Setup.create(config, "prefill", exact, 1, "auto" if jax.default_backend() == "cpu" else "xla")


def load_layer(source: Source, setup: Setup, layer: int | None, only: str | None = None) -> Layer:
    return Layer(
        (tensor.name, load_tensor(source, tensor, [setup])[0])
        for tensor in inventory(source.config)
        if tensor.layer == layer and only in (None, tensor.name)
    )
