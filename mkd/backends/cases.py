"""An operation at one shape and format, as a value that builds its own operands and runs on any backend."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from mkd.activation import SILU, Activation
from mkd.backends.attention import attend
from mkd.backends.backend import Backend, Declined, with_activation
from mkd.backends.deferred import StackedVector, Sum
from mkd.backends.joining import can_join, join
from mkd.base.arithmetic import ceil_div
from mkd.config import DECODE_CHUNK, Experts, HyperConnections, Indexer, LatentAttention
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, Rows, Selected, WeightFormat, quantize
from mkd.formats.kv import RotatedKv
from mkd.formats.kv_transform import RotatingCentre
from mkd.formats.pages import NO_TOKENS

Random = Callable[..., Array]  # from a shape

# Between them, these reach every height and width of tile that the Pallas kernels choose.
_SAMPLE_SIDE, _SAMPLE_EXPERTS = 256, 4
_SAMPLE_TOKENS = {False: (5, 16, 32, 64, 256), True: (5, 20, 40, 80, 256)}  # by whether they are experts
_WIDE_SAMPLES = {False: ((64, 65536), (2048, 4096)), True: ((64, 16384), (1024, 4096))}  # tokens and N
_SPLIT_COLUMNS = 2048  # enough for blocks to share the sum
_LONG_PREFILL = 256
_EXPANDED_START = 2000  # so that a chunk runs past the tokens that are expanded at once
_SAMPLE_TOP_K, _SAMPLE_INDEXED = 100, 4200  # tokens; the second is more than the kernel ranks at once


def _zeros(*shape: int) -> Array:
    return jnp.zeros(shape, jnp.float32)


@dataclass(frozen=True)
class MatrixCase:
    """A matmul, or a layer's experts."""

    format: WeightFormat
    activations: str
    shape: tuple[int, ...]  # [N, K], [heads, N, K], or an expert stack's gate, [E, N, K]
    is_experts: bool
    tokens: int = 5
    expert_activation: Activation = SILU

    def __str__(self) -> str:
        operation = f"{self.format} x {self.activations} {'experts' if self.is_experts else 'matmul'}"
        return operation if self.expert_activation == SILU else f"{operation} ({self.expert_activation})"

    @property
    def result_shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.shape
        return (self.tokens, columns) if self.is_experts else (*stack, self.tokens, rows)

    def samples(self) -> tuple["MatrixCase", ...]:
        """Small cases of this kind, for the tilings of decode and of prefill."""
        sizes = [(tokens, _SAMPLE_SIDE) for tokens in _SAMPLE_TOKENS[self.is_experts]]
        stack = (_SAMPLE_EXPERTS,) * (len(self.shape) - 2)
        shallow = [
            dataclasses.replace(self, shape=(*stack, rows, _SAMPLE_SIDE), tokens=tokens)
            for tokens, rows in (*sizes, *_WIDE_SAMPLES[self.is_experts])
        ]
        return *shallow, dataclasses.replace(self, shape=(*stack, _SAMPLE_SIDE, _SPLIT_COLUMNS), tokens=2)

    def run(self, backend: Backend, random: Random | None) -> Array:
        """With no `random`, on zeros, for tracing."""
        draw = random or _zeros

        def matrix(*shape: int) -> Matrix:
            if random:
                made = quantize(random(*shape) / 16, self.format)
            else:
                made = Matrix.of(self.format, jax.tree.map(jnp.zeros_like, self.format.abstract(shape)))
            return backend.arrange(made).replace(activations=self.activations)

        *stack, rows, columns = self.shape
        if not self.is_experts:
            return backend.matmul(draw(*stack, self.tokens, columns), matrix(*self.shape))
        chosen = jnp.arange(2 * self.tokens, dtype=jnp.int32).reshape(-1, 2) % (stack[0] + 1) - 1
        gate, up, down = matrix(*self.shape), matrix(*self.shape), matrix(*stack, columns, rows)
        x, gate_weights = draw(self.tokens, columns), draw(self.tokens, 2)
        if backend.fused and can_join((gate, up), (rows, rows), backend):
            experts = with_activation(backend.fused.experts, self.expert_activation)
            return experts(x, join((gate, up), backend), down, chosen, gate_weights, stack[0])
        return with_activation(backend.experts, self.expert_activation)(
            x, gate, up, down, chosen, gate_weights
        )


@dataclass(frozen=True)
class AttentionCase:
    """Writing pages, and attending over them."""

    format: KvFormat
    heads: int
    kv_heads: int
    width: int
    latent_value_width: int | None
    page_size: int
    queries: int
    is_selected: bool
    indexer: Indexer | None = None  # which chooses the selected tokens
    second_format: KvFormat | None = None  # of the values or the index keys, if it is another
    token_ways: int = 1  # if more, the pages are one device's shard, and every device's queries attend
    may_be_centred: bool = False  # the keys have a bias, which the loaded weights may show to be large
    is_centred: bool = False
    has_window: bool = False
    is_one_of_several: bool = False  # copies, of which each query reads some pages, and which are then merged

    def __str__(self) -> str:
        formats = f"{self.format} and {self.second_format}" if self.second_format else self.format
        kind = "selected" if self.is_selected else "latent" if self.latent_value_width else "grouped"
        phase = "decode" if self.queries == 1 else "prefill"
        split = " over a split cache" if self.token_ways > 1 else ""
        window = " in a sliding window" if self.has_window else ""
        recent = " with kv_recent" if self.is_one_of_several else ""
        return f"{formats} {kind} {phase} attention{window}{split}{recent}"

    @property
    def result_shape(self) -> tuple[int, ...]:
        width = self.latent_value_width or self.width
        if self.token_ways > 1:
            return 2, 1, self.token_ways * self.heads, width + 1
        return 2, self.queries, self.heads, width + self.is_one_of_several

    def samples(self) -> tuple["Case", ...]:
        """In prefill also a long chunk, which has several tiles of queries and unmasked pages."""
        if self.indexer:
            shape = self.indexer.heads, self.indexer.head_dim
            selection = SelectionCase(self.second_format or self.format, *shape, self.page_size)
            sparse = dataclasses.replace(self, indexer=None, second_format=None)
            dense = dataclasses.replace(sparse, is_selected=False, queries=_LONG_PREFILL)
            is_ever_dense = self.queries > 1 and not self.is_one_of_several
            return (sparse, selection, dense) if is_ever_dense else (sparse, selection)
        samples = [self]
        if self.may_be_centred:
            samples.append(dataclasses.replace(self, is_centred=True))
        if self.queries > 1 and not self.is_selected:
            samples.append(dataclasses.replace(self, queries=_LONG_PREFILL))
        return tuple(samples)

    @property
    def _pages_before(self) -> int:
        """The first row's queries. A window skips one page and starts inside the next."""
        return 2 if self.has_window or self.is_one_of_several else 1

    def run(self, backend: Backend, random: Random | None) -> Array:
        """Two rows: one with whole pages before its queries, and one of three tokens."""
        draw = random or _zeros
        table_width = self._pages_before + ceil_div(self.queries, self.page_size)
        page_count = 2 * table_width

        def written(name: str) -> Pages:
            values = draw(page_count * self.page_size, self.kv_heads, self.width)
            format = self.second_format if name in ("values", "index_keys") else None
            return _pages_holding(values, name, format or self.format, self.page_size, backend)

        q = draw(*self.result_shape[:3], self.width)
        rows = self._rows(draw, jnp.arange(page_count, dtype=jnp.int32)[::-1].reshape(table_width, 2).T)
        if self.is_selected and self.second_format:
            written("index_keys")  # which the backend may decline
        keys = written("latents" if self.latent_value_width else "keys")
        result = attend(q, keys, self.latent_value_width or written("values"), rows, self.width**-0.5)
        if not rows.logsumexp:
            return result
        # As a last column, scaled down so that it does not hide the output's errors.
        mixed, logsumexp = result
        logsumexp = jnp.where(logsumexp < NO_TOKENS / 10, 0, logsumexp)
        return jnp.concatenate([mixed, logsumexp[..., None] / 4], axis=-1)

    def _rows(self, draw: Random, table: Array) -> Rows:
        starts, counts = jnp.int32([self._pages_before * self.page_size, 2]), jnp.int32([self.queries, 1])
        is_merged = self.token_ways > 1 or self.is_one_of_several
        rows = Rows(table, starts, counts, logsumexp=is_merged, devices=self.token_ways)
        if self.has_window:
            rows = rows.replace(windows=jnp.int32([self.page_size // 2 + 1, 2]))
        if self.is_selected:
            slots = jnp.arange(32 * self.queries, dtype=jnp.int32).reshape(-1, 16) * 7
            used = jnp.int32([16] * self.queries + [3] + [0] * (self.queries - 1))
            # The second row's query selects all its three tokens.
            slots = slots.at[self.queries, :3].set(table[1, 0] * self.page_size + jnp.int32([2, 0, 1]))
            has_all = jnp.zeros((2, self.queries), bool).at[1, 0].set(True)
            selected = Selected(slots % (table.size * self.page_size), used)
            return rows.replace(selected=selected, has_selected_all=has_all)
        if self.is_one_of_several and self.token_ways == 1:  # the first row reads its second page alone
            spans = jnp.broadcast_to(jnp.int32([[[1, 2]], [[0, 1]]]), (2, self.queries, 2))
            rows = rows.replace(spans=spans.at[0, :, 1].add(self.has_window * self.queries))
        if self.is_centred:
            shape = self.kv_heads, self.width
            phases, rates = (lax.bitcast_convert_type(draw(*shape), jnp.uint32) * 2**9 for _ in range(2))
            centre = RotatingCentre(draw(*shape), phases, rates)
            return rows.replace(key_centre=centre, entries=1000 + 3 * table)
        return rows


@dataclass(frozen=True)
class ExpansionCase:
    """Latent attention with its up-projections, which a backend may run over expanded keys and values."""

    format: KvFormat
    heads: int
    shape: LatentAttention
    page_size: int
    queries: int = _LONG_PREFILL

    def __str__(self) -> str:
        return f"{self.format} expanded latent attention"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 2, self.queries, self.heads, self.shape.value_dim

    def samples(self) -> tuple["ExpansionCase"]:
        return (self,)

    def run(self, backend: Backend, random: Random | None) -> Array:
        """Both rows are long, since a short one's large outputs would hide the other's errors."""
        draw, shape, rank = random or _zeros, self.shape, self.shape.kv_rank
        width = ceil_div(_EXPANDED_START + self.queries, self.page_size)
        table = jnp.arange(2 * width, dtype=jnp.int32)[::-1].reshape(width, 2).T
        rows = Rows(table, jnp.int32([_EXPANDED_START, _EXPANDED_START // 4]), jnp.int32([self.queries, 1]))
        held = draw(table.size * self.page_size, 1, rank + shape.rope_dim)
        latents = _pages_holding(held, "latents", self.format, self.page_size, backend)
        k_up = quantize(draw(self.heads, rank, shape.nope_dim) * rank**-0.5, "bf16")
        v_up = quantize(draw(self.heads, shape.value_dim, rank), "bf16")
        q = draw(*self.result_shape[:3], shape.nope_dim + shape.rope_dim)
        scale = q.shape[-1] ** -0.5
        if backend.attend_expanded:
            return backend.attend_expanded(q, latents, None, k_up, v_up, rows, scale)
        moved = jnp.einsum("rthd,hcd->rthc", q[..., : shape.nope_dim], k_up.dequantize(), precision="highest")
        mixed = attend(jnp.concatenate([moved, q[..., shape.nope_dim :]], -1), latents, rank, rows, scale)
        return jnp.einsum("rthc,hdc->rthd", mixed, v_up.dequantize(), precision="highest")


@dataclass(frozen=True)
class SelectionCase:
    """An indexer's choice of tokens."""

    format: KvFormat
    heads: int
    width: int
    page_size: int
    capacity: int = _SAMPLE_INDEXED  # the tokens that its table has room for

    def __str__(self) -> str:
        return f"{self.format} selection of tokens"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 1, 2, _SAMPLE_TOP_K

    def samples(self) -> tuple["SelectionCase", ...]:
        """With a wide table, the kernels share a row among blocks."""
        return self, dataclasses.replace(self, capacity=2**14)

    def run(self, backend: Backend, random: Random | None) -> Array:
        """On small whole numbers, whose scores are exact, so that two backends must choose alike."""

        def draw(*shape: int) -> Array:
            return jnp.round((random or _zeros)(*shape))

        table = jnp.arange(ceil_div(_SAMPLE_INDEXED, self.page_size), dtype=jnp.int32)[None, ::-1]
        values = draw(table.size * self.page_size, 1, self.width)
        keys = _pages_holding(values, "index_keys", self.format, self.page_size, backend)
        q, head_weights = draw(1, 2, self.heads, self.width), draw(1, 2, self.heads)
        if isinstance(self.format, RotatedKv):  # its scores are inexact, so the best must not tie at zero
            head_weights = head_weights.at[..., 0].set(2)
        table = jnp.pad(table, ((0, 0), (0, ceil_div(self.capacity, self.page_size) - table.size)))
        visible = jnp.int32([[_SAMPLE_INDEXED, 3]])
        slots, is_damaged = backend.select(q, head_weights, keys, table, visible, _SAMPLE_TOP_K)
        # Scattered, so that a neighbouring slot gives quite another value.
        return jnp.sin(jnp.sort(slots).astype(jnp.float32)) + is_damaged[..., None]


@dataclass(frozen=True)
class RoutingCase:
    """A router's choice of experts."""

    shape: Experts

    def __str__(self) -> str:
        return f"{self.shape.scoring} routing"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 5, self.shape.count

    def samples(self) -> tuple["RoutingCase"]:
        return (self,)

    def run(self, backend: Backend, random: Random | None) -> Array:
        """Each token's gate weight for every expert."""
        draw, (tokens, count) = random or _zeros, self.result_shape
        logits = draw(2, tokens, count)
        bias = StackedVector(draw(2, count) / 8, jnp.int32([1])) if self.shape.scoring == "sigmoid" else None
        chosen, gate_weights = backend.route(
            logits, bias, self.shape, jnp.arange(tokens, dtype=jnp.int32), count
        )
        return (jax.nn.one_hot(chosen, count, dtype=jnp.float32) * gate_weights[..., None]).sum(1)


@dataclass(frozen=True)
class NormCase:
    """The residual's addition, and the norm after it."""

    width: int

    def __str__(self) -> str:
        return "norm"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 2, 5, self.width

    def samples(self) -> tuple["NormCase"]:
        return (self,)

    def run(self, backend: Backend, random: Random | None) -> Array:
        draw = random or _zeros
        update = Sum.of(draw(2, 5, 64 + self.width)).cut(64)
        gain = StackedVector(draw(2, self.width), jnp.int32([1]))
        return jnp.stack(backend.add_norm(draw(5, self.width), update, 0.5, gain, 0.1))


@dataclass(frozen=True)
class DeltaCase:
    """The gated delta rule."""

    heads: int
    key_dim: int
    value_dim: int
    tokens: int
    is_by_channel: bool = True

    def __str__(self) -> str:
        return f"delta rule for {'decode' if self.tokens == 1 else 'prefill'}"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 2, self.tokens + self.key_dim, self.heads, self.value_dim

    def samples(self) -> tuple["DeltaCase", ...]:
        """Decode's rows may have several tokens too."""
        return tuple(
            dataclasses.replace(self, tokens=tokens, is_by_channel=is_by_channel)
            for tokens in (self.tokens, DECODE_CHUNK)
            for is_by_channel in (True, False)
        )

    def run(self, backend: Backend, random: Random | None) -> Array:
        """Two rows' outputs, and then their states. One goes on from a snapshot, and one starts."""
        draw, by_head = random or _zeros, (2, self.tokens, self.heads)
        q, k = (draw(*by_head, self.key_dim) * self.key_dim**-0.5 for _ in range(2))
        log_decay = -jnp.exp(2 * draw(*by_head, self.key_dim if self.is_by_channel else 1) - 4)
        outputs, states = backend.delta_rule(
            draw(3, self.heads, self.key_dim, self.value_dim),
            jnp.int32([2, -1]),
            jnp.int32([0, 1]),
            jnp.int32([self.tokens, ceil_div(self.tokens, 3)]),
            *(q, k, draw(*by_head, self.value_dim), log_decay, jax.nn.sigmoid(draw(*by_head))),
        )
        return jnp.concatenate([outputs, states[:2].swapaxes(1, 2)], axis=1)


@dataclass(frozen=True)
class SinkhornCase:
    """The matrices that mix residual streams."""

    shape: HyperConnections

    def __str__(self) -> str:
        return f"mixing of {self.shape.streams} residual streams"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return 5, self.shape.streams, self.shape.streams

    def samples(self) -> tuple["SinkhornCase"]:
        return (self,)

    def run(self, backend: Backend, random: Random | None) -> Array:
        return backend.sinkhorn((random or _zeros)(*self.result_shape), self.shape)


Case = (
    MatrixCase
    | AttentionCase
    | ExpansionCase
    | SelectionCase
    | RoutingCase
    | NormCase
    | DeltaCase
    | SinkhornCase
)


def _pages_holding(values: Array, name: str, format: KvFormat, page_size: int, backend: Backend) -> Pages:
    tokens, heads, width = values.shape
    pages = abstract_pages(name, format, (tokens // page_size, heads, page_size, width), 0.5, backend)
    places = divmod(jnp.arange(tokens, dtype=jnp.int32), page_size)
    return backend.write(jax.tree.map(jnp.zeros_like, pages), *places, values)[0]


def abstract_pages(
    name: str, format: KvFormat, shape: tuple[int, int, int, int], scale: float, backend: Backend
) -> Pages:
    """Pages as `backend` wants them, without data, for values [pages, heads, slots, width]."""
    code_dtype, transposed = backend.page_layout(name, format.stored_as)
    arrays = {}
    for array_name, array in format.abstract(shape).items():
        *leading, slots, columns = array.shape
        arrays[array_name] = jax.ShapeDtypeStruct(
            (*leading, columns, slots) if transposed else array.shape,
            code_dtype if array_name == "codes" else array.dtype,
        )
    return Pages(arrays, format, scale if format.takes_stored_scales else 1.0, transposed, backend)  # type: ignore[arg-type]


@functools.cache
def obstacle(case: Case, backend: Backend) -> str | None:
    """Why `backend` declines the case, found by tracing it, or None."""
    try:
        result = jax.eval_shape(lambda: case.run(backend, None))
    except Declined as reason:
        return str(reason)
    if not hasattr(result, "shape") or (result.shape, result.dtype) != (case.result_shape, jnp.float32):
        raise OptionError(
            f"the {backend} backend's {case} must give float32 of shape {case.result_shape}, not {result}"
        )
    return None
