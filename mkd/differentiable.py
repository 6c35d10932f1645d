"""`mkd.forward`: the decoder as a function that JAX can differentiate and map.

It is the steps' decoder on another backend. That backend rounds as they do, but holds KV as floats and has no
loop whose length depends on data, since gradients could pass through neither.
"""

import dataclasses
import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from mkd import backends
from mkd.activation import SILU, Activation
from mkd.backends import xla
from mkd.backends.backend import Fused, Traits
from mkd.base import jax_settings, validate
from mkd.base.arithmetic import ceil_div
from mkd.cache.kv_cache import check_cached_formats, layer_formats
from mkd.cache.scales import scaling
from mkd.config import PAGE_SIZE, ModelConfig
from mkd.errors import OptionError, RequestError
from mkd.formats import KvFormat, Matrix, Pages, Rows, Stored
from mkd.formats.gradients import straight_through
from mkd.formats.interface import Arrays
from mkd.formats.kv import F32_KV, FP8_KV
from mkd.formats.pages import NO_TOKENS, is_in_span
from mkd.model import decoder
from mkd.model.context import NOTED_BY_HEAD, noted_names, unchecked_contexts
from mkd.model.weights import Weights
from mkd.phase.groups import split_name
from mkd.phase.sharding import KV_AXIS, per_device


@jax_settings.traceable
def forward(
    weights: Weights,
    tokens: Array | Sequence[Sequence[int]],
    *,
    activations: str | Sequence[str] | None = None,
    page_size: int = PAGE_SIZE,
) -> Any:
    """Float32 logits [rows, T, vocab] after each of `tokens` [rows, T], under `jax.grad` and `jax.vmap` too.

    Weights, activations and KV are rounded as in the phase that `weights` belongs to. Gradients pass straight
    through the rounding. Pad short rows on the right, with any token of the vocabulary.

    Args:
        activations: patterns such as "layers.3.mlp_input" or "layers.*.keys". The result is then a pair: the
            logits, and a dictionary from each path that matches to its [rows, T, ...].
        page_size: to which `kv_recent` is rounded.
    """
    if not isinstance(weights, Weights):
        raise RequestError(
            f"forward takes weights such as model.decode_weights, not {type(weights).__name__}"
        )
    _refuse_users_backends(weights)
    check_cached_formats(weights.setup)
    config, tokens = weights.setup.config, jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise RequestError(f"tokens must be integers [rows, T], not {tokens.dtype}{list(tokens.shape)}")
    if tokens.shape[1] > config.max_positions:
        raise RequestError(
            f"{tokens.shape[1]} tokens are more than the model's {config.max_positions} positions"
        )
    if not isinstance(tokens, jax.core.Tracer):  # a traced id that is out of range gives NaN
        ids = np.asarray(tokens)
        if (outside := ids[(ids < 0) | (ids >= config.vocab)]).size:
            raise RequestError(f"token {outside[0]} is outside the vocabulary of {config.vocab}")
    paths = _paths_matching(activations, config)
    page_size = validate.integer("page_size", page_size, 1, 1024)
    if not weights.setup.cache_groups[0].recent:
        page_size = tokens.shape[1]
    logits, noted = _forward(weights, tokens.astype(jnp.int32), paths, page_size)
    return logits if activations is None else (logits, {path: noted[path] for path in paths})


def _paths_matching(patterns: Any, config: ModelConfig) -> tuple[str, ...]:
    patterns = [] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(one, str) for one in patterns):
        raise OptionError(f"activations must be patterns such as 'layers.*.hidden', not {patterns!r}")
    names = [noted_names(layer) for layer in config.layer_configs]
    paths = [f"layers.{layer}.{name}" for layer, its in enumerate(names) for name in its]
    for pattern in patterns:
        if not fnmatch.filter(paths, pattern):
            raise OptionError(
                f"{pattern!r} matches no activation; the paths are layers.N.NAME, with N from 0 to "
                f"{config.layers - 1} and NAME among {', '.join(dict.fromkeys(itertools.chain(*names)))}"
            )
    return tuple(path for path in paths if any(fnmatch.fnmatchcase(path, one) for one in patterns))


def _refuse_users_backends(weights: Weights) -> None:
    for backend in (weights.setup.backend, *(matrix.backend for _, matrix in weights.matrices())):
        if not backends.is_built_in(backend):
            raise OptionError(
                f"forward runs in plain JAX, so it would ignore the backend {backend}; load the model "
                "with a built-in backend, or run these weights with mkd.prefill_step"
            )


@jax.jit(static_argnums=(2, 3))
def _forward(
    weights: Weights, tokens: Array, paths: tuple[str, ...], page_size: int
) -> tuple[Array, dict[str, Array]]:
    setup = dataclasses.replace(weights.setup, backend=_BACKEND, may_fall_back=False, token_ways=1)
    (rows, length), scales = tokens.shape, dict(weights.kv_scales)

    def blank(layer: int, key: str, format: KvFormat) -> Pages:
        if state := setup.config.layer_configs[layer].state:
            heads, *rest = state[key]
            codes = jnp.zeros((rows, heads // setup.mesh.size, *rest), jnp.float32)
            held = format if format == F32_KV else _RoundedKv(format, 1.0)
            return Pages({"codes": codes}, held, backend=_BACKEND)
        heads, width = setup.config.cached(layer)[split_name(key)[1]]
        shape = rows * ceil_div(length, page_size), heads // setup.mesh.shape[KV_AXIS], page_size, width
        scale, transform = scaling(setup, scales, layer, key)
        codes = jnp.zeros(shape, jnp.float32)
        return Pages({"codes": codes}, _RoundedKv(format, scale), backend=_BACKEND, transform=transform)

    def on_device(weights: Weights, tokens: Array) -> tuple[Array, dict[str, Array]]:
        weights = jax.tree.map(
            lambda held: held.replace(backend=_BACKEND) if isinstance(held, Matrix) else held,
            weights,
            is_leaf=lambda held: isinstance(held, Matrix),
        )
        cache = tuple(
            {key: blank(layer, key, format) for key, format in layer_formats(setup, layer).items()}
            for layer in range(setup.config.layers)
        )
        starts, counts = jnp.zeros(rows, jnp.int32), jnp.full(rows, length)
        contexts = unchecked_contexts(setup, starts, counts, length, page_size, takes_notes=bool(paths))
        done = decoder.forward(weights, cache, contexts, tokens, every_position=True)
        noted = {
            f"layers.{layer}.{name}": contexts[0].by_row(value)
            for layer, notes in enumerate(done.notes)
            for name, value in (notes or {}).items()
        }
        return done.logits, {path: noted[path] for path in paths}

    whole = PartitionSpec()
    by_path = {path: PartitionSpec(None, None, NOTED_BY_HEAD.get(path.split(".")[-1])) for path in paths}
    run = per_device(on_device, setup.mesh, (weights.partition_specs(), whole), (whole, by_path))
    return run(weights, tokens)


@dataclass(frozen=True)
class _RoundedKv(KvFormat):
    """What `real` would give back, held in float32."""

    real: KvFormat
    scale: float
    name = "rounded"

    @property
    def arrays(self) -> Mapping[str, Stored]:
        return F32_KV.arrays

    @property
    def stored_as(self) -> KvFormat:
        return F32_KV

    @property
    def cache_policy(self) -> Any:
        return self.real.cache_policy

    def before_storing(self, values: Array) -> Array:
        return straight_through(self._rounded, values)

    def _rounded(self, values: Array) -> Array:
        scale: Any = self.scale
        if self.real == FP8_KV:
            # Scales cannot be fitted to traced weights. An engine would fit them, and so would never clip.
            excess = jnp.abs(values) / (scale * FP8_KV.largest)
            scale *= jnp.where(excess > 1, jnp.ldexp(1.0, jnp.frexp(excess)[1]), 1)
        return self.real.decode(self.real.encode(values / scale)) * scale

    def encode(self, values: Array) -> Arrays:
        return {"codes": self.before_storing(values)}

    def decode(self, arrays: Arrays) -> Array:
        return arrays["codes"]


# Dequantised again on the way back, so that no float32 copy of the model is kept.
_matmul = jax.checkpoint(xla.matmul)


def _mix_experts(
    x: Array,
    gate_and_up: Sequence[Matrix],
    down: Matrix,
    chosen: Array,
    gate_weights: Array,
    activation: Activation,
) -> Array:
    """Every expert takes every token, so that shapes are fixed. Tokens that chose others are zeros."""

    @jax.checkpoint
    def add_expert(output: Array, expert: tuple[Array, Sequence[Matrix], Matrix]) -> tuple[Array, None]:
        index, firsts, last = expert
        inputs = jnp.where((chosen == index).any(1, keepdims=True), x, 0)
        gate, up = jnp.split(jnp.concatenate([xla.matmul(inputs, one) for one in firsts], axis=1), 2, axis=1)
        gate_weight = jnp.where(chosen == index, gate_weights, 0).sum(1, keepdims=True)
        return output + gate_weight * xla.matmul(activation(gate, up), last), None

    return lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(down.shape[0]), gate_and_up, down))[0]


def _attend(q: Array, keys: Pages, values: Pages | int, rows: Rows, scale: float) -> Any:
    row_count, queries, heads, width = q.shape

    def by_row(pages: Pages) -> Array:
        return lax.collapse(pages.data[rows.pages].swapaxes(1, 2), 2, 4)

    k = by_row(keys)
    v = k[..., :values] if isinstance(values, int) else by_row(values)
    q = q.reshape(row_count, queries, k.shape[1], -1, width)
    scores = jnp.einsum("rtkgd,rksd->rtkgs", q * scale, k, precision="highest")
    positions = jnp.arange(k.shape[2])
    distance = (rows.starts[:, None] + jnp.arange(queries))[..., None] - positions
    is_visible = (distance >= 0) & (rows.counts[:, None, None] > 0)
    if rows.windows is not None:
        is_visible &= distance < rows.windows[:, None, None]
    if rows.spans is not None:
        is_visible &= is_in_span(rows.spans, positions // keys.page_size)
    # A query that sees nothing gets a mean of no weight, and not NaN, whose gradient would spread.
    scores = jnp.where(is_visible[:, :, None, None], scores, NO_TOKENS)
    mixed = jnp.einsum("rtkgs,rksd->rtkgd", jax.nn.softmax(scores), v, precision="highest")
    mixed = mixed.reshape(row_count, queries, heads, -1)
    return (mixed, jax.nn.logsumexp(scores, -1).reshape(mixed.shape[:-1])) if rows.logsumexp else mixed


def _select(q: Array, head_weights: Array, keys: Pages, *others: Any) -> tuple[Array, Array]:
    """A small change to a score changes no choice, so the indexer's true gradient is zero."""
    return xla.select(*lax.stop_gradient((q, head_weights, keys)), *others)


_BACKEND = xla.BACKEND.replace(
    name="differentiable",
    matmul=_matmul,
    experts=lambda x, gate, up, down, chosen, weights, activation=SILU: _mix_experts(
        x, (gate, up), down, chosen, weights, activation
    ),
    fused=Fused(
        matmul_in_parts=lambda x, matrix: _matmul(x, matrix)[None],
        experts=lambda x, both, down, chosen, weights, count, activation=SILU: _mix_experts(
            x, (both,), down, chosen, weights, activation
        ),
    ),
    attend=_attend,
    attention_options=frozenset({"windows", "spans", "logsumexp"}),
    select=_select,
    traits=Traits(prepares_inputs=True),
)
