"""The residual stream: how a sublayer reads it, and how the sublayer's update joins it.

In most models it is one running sum. GLM 5.3 Flash mixes several, and Kimi K3 also attends over earlier ones.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.backends.deferred import StackedVector
from mkd.base import naming
from mkd.config import AttentionResiduals, HyperConnections, ModelConfig
from mkd.model.context import Context
from mkd.model.indexer import Selection
from mkd.model.layer import Layer
from mkd.model.operations import add_and_norm, project

Sublayer = Literal["attention", "mlp"]


class Stream(NamedTuple):
    """What passes from layer to layer. An update is added along with the norm that follows it."""

    x: Array  # [tokens, hidden], or [tokens, streams, hidden] with hyper-connections
    update: Array  # [tokens, hidden]
    selection: Selection | None
    shares: Array | None = None  # with hyper-connections, [tokens, streams, 1]: how much of it each one takes
    blocks: tuple[Array, ...] = ()  # with attention residuals: the embedding, and each finished block's sum

    def with_update(self, config: ModelConfig) -> Array:
        update = self.update.astype(jnp.float32) * config.residual_scale
        return self.x + (update if self.shares is None else self.shares * update[:, None])

    def hidden(self, config: ModelConfig) -> Array:
        """[tokens, hidden]: the running sum, or the mean of several."""
        x = self.with_update(config)
        return x if x.ndim == 2 else functools.reduce(jnp.add, jnp.unstack(x, axis=1)) / x.shape[1]


def start(x: Array, context: Context) -> Stream:
    """From the tokens' embeddings."""
    if isinstance(shape := context.layer_config.residual, HyperConnections):
        streams = x[:, None].repeat(shape.streams, axis=1)
        return Stream(streams, jnp.zeros_like(x), None, shares=jnp.zeros_like(streams[..., :1]))
    return Stream(x, jnp.zeros_like(x), None)


def read(stream: Stream, layer: Layer, sublayer: Sublayer, context: Context) -> tuple[Stream, Array]:
    """The stream with the last update taken in, which awaits the next, and the sublayer's normed input."""
    shape, gain = context.layer_config.residual, layer[f"{sublayer}_norm"]
    if shape is None:
        x, normed = add_and_norm(stream.x, stream.update, gain, context.setup)
        return stream._replace(x=x), normed
    if isinstance(shape, HyperConnections):
        stream, x = _read_streams(stream, layer, sublayer, context, shape)
    else:
        stream, x = _read_blocks(stream, layer, sublayer, context, shape)
    return stream, context.rms_norm(x, StackedVector.of(gain).value())


def end(stream: Stream, outer: Mapping[str, Any], context: Context) -> Array:
    """[tokens, hidden], for the last norm."""
    x = stream.hidden(context.setup.config)
    return _attend_over([*stream.blocks, x], outer, "last", context) if stream.blocks else x


@naming.operation("residual")
def _read_streams(
    stream: Stream, layer: Layer, sublayer: Sublayer, context: Context, shape: HyperConnections
) -> tuple[Stream, Array]:
    """All streams together decide how much of each is read, how they are mixed, and how each is updated."""
    x, count = stream.with_update(context.setup.config), shape.streams
    together = x.reshape(len(x), -1)
    logits = project(context.rms_norm(together, jnp.ones_like(together[0])), layer, f"{sublayer}_mix")
    scales = layer[f"{sublayer}_mix_scales"][jnp.array([0] * count + [1] * count + [2] * count**2)]
    terms = jnp.broadcast_arrays(logits * scales, layer[f"{sublayer}_mix_bias"])
    logits = context.row_sum(jnp.stack(terms, axis=-1))[..., 0]  # XLA's own sum fuses, in some batches only
    reads, shares, mixing = jnp.split(logits, [count, 2 * count], axis=1)
    sinkhorn = context.setup.sinkhorn_backend(shape).sinkhorn
    mixing = sinkhorn(mixing.reshape(-1, count, count), shape)  # [tokens, from, to]
    mixed = _weighted_sum(mixing.mT, x, context)
    stream = stream._replace(x=mixed, shares=2 * context.sigmoid(shares)[..., None])
    return stream, _weighted_sum(context.sigmoid(reads) + shape.eps, x, context)


def _read_blocks(
    stream: Stream, layer: Layer, sublayer: Sublayer, context: Context, shape: AttentionResiduals
) -> tuple[Stream, Array]:
    x = stream.with_update(context.setup.config)
    sums = (*stream.blocks, x)
    if sublayer == "attention" and shape.starts_block:
        stream = stream._replace(x=jnp.zeros_like(x), blocks=sums)
    else:
        stream = stream._replace(x=x)
    return stream, _attend_over(sums, layer, sublayer, context)


@naming.operation("residual")
def _attend_over(sums: Sequence[Array], layer: Mapping[str, Any], reader: str, context: Context) -> Array:
    """Their mean, weighted by a softmax of each one's norm times the reader's own query."""
    values = jnp.stack(sums, axis=1)
    keys = context.rms_norm(values, layer[f"{reader}_blocks_norm"])
    scores = context.row_sum(keys * layer[f"{reader}_blocks_query"])[..., 0]
    return _weighted_sum(context.softmax(scores), values, context)


def _weighted_sum(weights: Array, values: Array, context: Context) -> Array:
    """[tokens, ..., hidden] from [tokens, ..., n] and [tokens, n, hidden], in the backend's fixed order."""
    values = jnp.expand_dims(values.mT, range(1, weights.ndim - 1))
    return context.row_sum(weights[..., None, :] * values)[..., 0]
