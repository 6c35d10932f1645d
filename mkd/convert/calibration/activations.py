"""The unquantised model run over the calibration text, with one layer's weights in memory at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.base.arithmetic import ceil_div
from mkd.cache.check import check
from mkd.cache.kv_cache import Cache, abstract_cache, allocate
from mkd.cache.table import PageTable
from mkd.checkpoint.loader import load_tensor
from mkd.checkpoint.source import Source
from mkd.config import Precision
from mkd.errors import CheckpointError, RequestError
from mkd.model import decoder, moe
from mkd.model.context import Context
from mkd.model.indexer import Selection
from mkd.model.inventory import inventory
from mkd.model.weights import Layer
from mkd.phase.phase_setup import Setup
from mkd.text.corpus import Document
from mkd.text.tokenizer import Tokenizer

ROW_TOKENS = 512
_PAGE = 64


class Observed(NamedTuple):
    """What one layer saw."""

    inputs: np.ndarray  # [tokens, hidden]: of the feed-forward half
    experts: np.ndarray  # [tokens, top_k]; all zero for a dense MLP
    weights: np.ndarray  # [tokens, top_k]: an expert's share, over the size of the stream that it adds to
    kv_peaks: dict[str, np.ndarray]  # by what is cached


def sample_rows(documents: Sequence[Document], tokenizer: Tokenizer, tokens: int) -> np.ndarray:
    """[rows, tokens of a row], about `tokens` in all, from places spread evenly over the documents."""
    stream: list[int] = []
    for document in documents:
        if isinstance(document, str):
            stream += tokenizer.encode(document, continuation=True)
        else:
            stream += tokenizer.encode_chat(document, add_generation_prompt=False)
    if not stream:
        raise RequestError("the calibration file holds no text")
    length = min(ROW_TOKENS, tokens, len(stream))
    starts = np.linspace(0, len(stream) - length, min(tokens, len(stream)) // length).astype(int)
    opening = tokenizer.encode("")  # a start-of-sequence token, if the model has one
    return np.array([(opening + stream[start : start + length])[:length] for start in starts], np.int32)


class ExactRun:
    def __init__(self, source: Source, lossless_format: str, rows: np.ndarray) -> None:
        exact = Precision(lossless_format, kv="f32", activations="f32")
        backend = "auto" if jax.default_backend() == "cpu" else "xla"
        self._source, self._setup = source, Setup.create(source.config, "prefill", exact, 1, backend)
        pages = jnp.arange(ceil_div(rows.shape[1], _PAGE))[None]
        self._cache = abstract_cache(self._setup, pages.size, _PAGE, {})
        blank, start = jnp.zeros(pages.shape, jnp.uint32), jnp.zeros(1, jnp.int32)
        table = PageTable(pages, blank, blank, start, start + rows.shape[1])
        stamps = jnp.zeros((pages.size, 3), jnp.uint32)
        checked = check(table, stamps, jnp.asarray(rows[:1]), _PAGE, "prefill", "off").table
        self._context = Context.create(checked, self._setup)
        embedding = self._load(None, only="embedding")["embedding"]
        self._streams = [jax.jit(decoder.embed)(embedding, row, self._context) for row in rows]
        self._selections: list[Selection | None] = [None] * len(rows)
        self.layers_done = 0

    def advance(self) -> Observed:
        layer = self._load(self.layers_done)
        cached = allocate(Cache((self._cache.layers[self.layers_done],), self._cache.stamps)).layers[0]
        seen = []
        for row, (x, selection) in enumerate(zip(self._streams, self._selections, strict=True)):
            self._streams[row], self._selections[row], observed = _observe(
                x, layer, cached, selection, self._context
            )
            seen.append(observed)
        whole = jax.tree.map(lambda *parts: np.concatenate(parts), *seen)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(whole)):
            raise CheckpointError(f"layer {self.layers_done} gives values that are not finite")
        self.layers_done += 1
        return whole

    def _load(self, layer: int | None, only: str | None = None) -> Layer:
        return Layer(
            (tensor.name, load_tensor(self._source, tensor, [self._setup])[0])
            for tensor in inventory(self._source.config)
            if tensor.layer == layer and only in (None, tensor.name)
        )


@jax.jit
def _observe(
    x: Array, layer: Layer, cached: decoder.LayerCache, selection: Selection | None, context: Context
) -> tuple[Array, Selection | None, Observed]:
    normed = context.rms_norm(x, layer["attention_norm"])
    update, cached, _, selection = decoder.attend(normed, layer, cached, selection, context)
    x, inputs = context.add_and_norm(x, update, layer["mlp_norm"])
    experts, shares = jnp.zeros((len(x), 1), jnp.int32), jnp.ones((len(x), 1))
    if "router" in layer and (shape := context.setup.config.experts):
        experts, shares = moe.route(inputs, layer, context, shape)
    x += decoder.feed_forward(inputs, layer, context) * context.setup.config.residual_scale
    peaks = {}
    for name, pages in cached.items():
        by_slot = jnp.abs(pages.read(jnp.arange(len(pages.data)))).max((1, 3))
        peaks[name] = by_slot.ravel()[: len(x)].max(keepdims=True)
    # Later layers normalise the stream, so an error counts relative to its size.
    weights = shares * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-12)
    return x, selection, Observed(inputs, experts, weights, peaks)  # type: ignore[arg-type]
