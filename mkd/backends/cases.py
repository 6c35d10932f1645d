"""An operation at one shape and format, as a value that builds its own operands and runs on any backend."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from mkd.backends.backend import Backend, Declined
from mkd.base.arithmetic import ceil_div
from mkd.errors import OptionError
from mkd.formats import KvFormat, Matrix, Pages, Rows, WeightFormat, quantize

Random = Callable[..., Array]  # from a shape

# Between them, these reach every height and width of tile that the Hopper kernels choose.
_SAMPLE_SIDE, _SAMPLE_EXPERTS = 256, 4
_SAMPLE_TOKENS = {False: (5, 16, 32, 64, 256), True: (5, 20, 40, 80, 256)}  # by whether they are experts
_WIDE_SAMPLES = {False: ((64, 65536), (2048, 4096)), True: ((64, 16384), (1024, 4096))}  # tokens and N
_LONG_PREFILL = 256


def _zeros(*shape: int) -> Array:
    return jnp.zeros(shape, jnp.float32)


@dataclass(frozen=True)
class MatrixCase:
    format: WeightFormat
    activations: str
    shape: tuple[int, ...]  # [N, K], [heads, N, K], or an expert stack's gate, [E, N, K]
    is_experts: bool
    tokens: int = 5

    def __str__(self) -> str:
        return f"{self.format} x {self.activations} {'experts' if self.is_experts else 'matmul'}"

    @property
    def result_shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.shape
        return (self.tokens, columns) if self.is_experts else (*stack, self.tokens, rows)

    def samples(self) -> tuple["MatrixCase", ...]:
        """Small cases of this kind, for the tilings of decode and of prefill."""
        sizes = [(tokens, _SAMPLE_SIDE) for tokens in _SAMPLE_TOKENS[self.is_experts]]
        stack = (_SAMPLE_EXPERTS,) * (len(self.shape) - 2)
        return tuple(
            dataclasses.replace(self, shape=(*stack, rows, _SAMPLE_SIDE), tokens=tokens)
            for tokens, rows in (*sizes, *_WIDE_SAMPLES[self.is_experts])
        )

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
        matrices = matrix(*self.shape), matrix(*self.shape), matrix(*stack, columns, rows)
        return backend.experts(draw(self.tokens, columns), *matrices, chosen, draw(self.tokens, 2))


@dataclass(frozen=True)
class AttentionCase:
    format: KvFormat
    heads: int
    kv_heads: int
    width: int
    latent_value_width: int | None
    page_size: int
    queries: int
    is_selected: bool

    def __str__(self) -> str:
        kind = "selected" if self.is_selected else "latent" if self.latent_value_width else "grouped"
        return f"{self.format} {kind} {'decode' if self.queries == 1 else 'prefill'} attention"

    @property
    def result_shape(self) -> tuple[int, ...]:
        queries = () if self.is_selected else (self.queries,)
        return (2, *queries, self.heads, self.latent_value_width or self.width)

    def samples(self) -> tuple["AttentionCase", ...]:
        """In prefill also a long chunk, which has several tiles of queries and unmasked pages."""
        if self.queries == 1 or self.is_selected:
            return (self,)
        return self, dataclasses.replace(self, queries=_LONG_PREFILL)

    def run(self, backend: Backend, random: Random | None) -> Array:
        """Two rows: one with a page before its queries, and one of three tokens."""
        draw, table_width = random or _zeros, 1 + ceil_div(self.queries, self.page_size)
        page_count = 2 * table_width
        slots = jnp.arange(page_count * self.page_size, dtype=jnp.int32)

        def written(name: str) -> Pages:
            shape = (page_count, self.kv_heads, self.page_size, self.width)
            pages = abstract_pages(name, self.format, shape, 0.5, backend)
            values = draw(len(slots), self.kv_heads, self.width)
            return backend.write(jax.tree.map(jnp.zeros_like, pages), *divmod(slots, self.page_size), values)[
                0
            ]

        q, scale = draw(2, self.queries, self.heads, self.width), self.width**-0.5
        if self.is_selected:
            chosen = jnp.arange(32, dtype=jnp.int32).reshape(2, 16) * 7 % len(slots)
            return backend.attend_selected(
                q[:, 0], written("latents"), self.latent_value_width, chosen, jnp.int32([16, 3]), scale
            )
        table = jnp.arange(page_count, dtype=jnp.int32)[::-1].reshape(table_width, 2).T
        rows = Rows(table, jnp.int32([self.page_size, 2]), jnp.int32([self.queries, 1]))
        if self.latent_value_width:
            return backend.attend(q, written("latents"), self.latent_value_width, rows, scale)
        return backend.attend(q, written("keys"), written("values"), rows, scale)


Case = MatrixCase | AttentionCase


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
