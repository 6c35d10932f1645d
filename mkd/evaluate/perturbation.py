"""Measuring sensitivity: the float32 model, with one layer or one kind of matrix rounded at a time.

Prompts keep their exact KV, as they would with wide prefill weights. Nothing else is rounded, since other
rounding errors would shift and hide the effect. A layer's run starts from the exact stream at that layer.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.base import jax_settings, validate
from mkd.base.arithmetic import round_up
from mkd.base.display import tracker
from mkd.cache.kv_cache import abstract_cache, allocate
from mkd.checkpoint import Checkpoint, ModelName, open_checkpoint
from mkd.checkpoint.exact import exact_setup, load_layer
from mkd.checkpoint.files import Location
from mkd.checkpoint.loader import load_tensor
from mkd.config import Precision, WeightChoice
from mkd.errors import CheckpointError, RequestError
from mkd.evaluate.intervals import mean_with_interval
from mkd.evaluate.mixing import NARROW, WIDE, Mixer, SensitivityReport
from mkd.evaluate.reports import TOKENS_PER_BLOCK
from mkd.evaluate.windows import Window, read_windows
from mkd.model import decoder, residual
from mkd.model.context import Context, unchecked_contexts
from mkd.model.inventory import Tensor
from mkd.model.weights import Layer

_PAGE_MULTIPLE = 32


@jax_settings.standalone
def sensitivity(
    model: ModelName,
    file: str | os.PathLike[str],
    *,
    narrow: WeightChoice = NARROW,
    wide: Precision | WeightChoice = WIDE,
    windows: int | None = None,
    positions: Sequence[int] | None = None,
    length: int | None = None,
    stride: int | None = None,
    progress: bool = True,
) -> SensitivityReport:
    """The KL that each layer and each kind of matrix costs in `narrow`, for each byte saved over `wide`.

    Windows are cut as `text` cuts them. It takes about as long as one more pass over them for each layer.
    """
    checkpoint = open_checkpoint(Location(model, validate.flag("progress", progress)))
    mixer = Mixer.create(checkpoint.config, narrow, wide)
    cut = read_windows(file, checkpoint, windows, positions, length, stride).windows
    run = _Run(checkpoint, mixer, cut)
    rows = []
    for part in tracker("Measuring", progress)(mixer.parts):
        kl = run.kl(part.tensors)
        if not np.isfinite(kl).all():
            raise CheckpointError(f"with {part.name} in {mixer.narrow}, the logits are not finite")
        rows.append(part.row(mean_with_interval(kl, TOKENS_PER_BLOCK)))
    rows.sort(key=lambda row: -row["kl_per_gib"])
    return SensitivityReport(checkpoint.name, sum(len(window.scored) for window in cut), rows, mixer)


class _Run:
    """The float32 model over some windows, each in a page of its own. Every run reuses the prompts' KV."""

    def __init__(self, checkpoint: Checkpoint, mixer: Mixer, windows: Sequence[Window]) -> None:
        config, self._source = checkpoint.config, checkpoint.open_source()
        longest = max(len(window.prompt) + len(window.scored) for window in windows)
        if longest > config.max_positions:
            raise RequestError(
                f"a window of {longest} tokens is past the model's {config.max_positions} positions"
            )
        self._setup = exact_setup(config, checkpoint.lossless_format)
        self._narrow = self._setup.with_precision(
            dataclasses.replace(mixer.all_narrow, kv="f32", activations="f32")
        )
        self._outer = load_layer(self._source, self._setup, None)
        self._layers = [load_layer(self._source, self._setup, index) for index in range(config.layers)]
        self._page_size = round_up(longest, _PAGE_MULTIPLE)
        self._cache = list(allocate(abstract_cache(self._setup, len(windows), self._page_size, {})).layers)

        # As in `text`, the prompt's last token goes with the scored ones, so that it is rounded too.
        prompts = [window.prompt[:-1] for window in windows]
        stream, contexts = self._embed([0] * len(windows), prompts)
        for index, layer in enumerate(self._layers):
            stream, self._cache[index], _, _ = decoder.run_layer(
                stream, layer, self._cache[index], contexts[index]
            )
        inputs = [[window.prompt[-1], *window.scored[:-1]] for window in windows]
        self._first, self._contexts = self._embed(list(map(len, prompts)), inputs)
        self._counts = list(map(len, inputs))
        self._exact_at = 0, self._first  # the stream that enters one layer, kept for the next run from there
        last = self._through(range(config.layers), self._first, {})
        self._reference = list(self._logprobs(last, self._outer))

    def kl(self, tensors: Sequence[Tensor]) -> np.ndarray:
        """At each scored token, with these tensors narrow."""
        changes: dict[int | None, dict[str, Any]] = {}
        for tensor in tensors:
            matrix = load_tensor(self._source, tensor, [self._narrow])[0]
            changes.setdefault(tensor.layer, {})[tensor.name] = matrix
        count = len(self._layers)
        first = min(count if layer is None else layer for layer in changes)
        stream = self._through(range(first, count), self._exact_stream(first), changes)
        found = self._logprobs(stream, Layer(self._outer | changes.get(None, {})))
        by_window = zip(self._reference, found, self._counts, strict=True)
        return np.concatenate([np.asarray(_kl(exact, ours), np.float64)[:n] for exact, ours, n in by_window])

    def _embed(self, starts: list[int], rows: list[list[int]]) -> tuple[residual.Stream, tuple[Context, ...]]:
        width = max(1, *map(len, rows))
        tokens = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
        counts = jnp.int32(list(map(len, rows)))
        contexts = unchecked_contexts(self._setup, jnp.int32(starts), counts, width, self._page_size)
        return jax.jit(decoder.embed)(self._outer["embedding"], tokens.ravel(), contexts[0]), contexts

    def _exact_stream(self, layer: int) -> residual.Stream:
        reached, stream = self._exact_at if self._exact_at[0] <= layer else (0, self._first)
        self._exact_at = layer, self._through(range(reached, layer), stream, {})
        return self._exact_at[1]

    def _through(
        self, layers: range, stream: residual.Stream, changes: Mapping[Any, dict[str, Any]]
    ) -> residual.Stream:
        for index in layers:
            layer = Layer(self._layers[index] | changes.get(index, {}))
            stream = jax.block_until_ready(
                decoder.run_layer(stream, layer, self._cache[index], self._contexts[index])[0]
            )
        return stream

    def _logprobs(self, stream: residual.Stream, outer: Layer) -> Iterable[Array]:
        by_window = self._contexts[0].by_row(residual.end(stream, outer, self._contexts[0]))
        return (_logprobs(x, outer, self._contexts[0]) for x in by_window)


@jax.jit
def _logprobs(x: Array, outer: Layer, context: Context) -> Array:
    return jax.nn.log_softmax(decoder.head(x, outer, context))


@jax.jit
def _kl(exact: Array, ours: Array) -> Array:
    """Each term is of second order and never negative, so that a small KL is not lost in rounding."""
    change = ours - exact
    near = jnp.exp(exact) * (jnp.expm1(jnp.minimum(change, 1)) - change)
    return jnp.where(change < 1, near, jnp.exp(ours) - jnp.exp(exact) * (1 + change)).sum(-1)
