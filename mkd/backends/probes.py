"""Whether a backend can serve an operation: by tracing it at the real shapes, and by running a small case.

A case is a value that builds its own random operands and runs them on any backend.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array

from mkd import backends
from mkd.base.home import cache_dir
from mkd.formats.kv import Pages, Rows
from mkd.formats.weights import Matrix, blank_matrix, quantize


@dataclass(frozen=True)
class MatrixCase:
    format: str
    activations: str
    shape: tuple[int, ...]  # [N, K], [heads, N, K], or an expert stack's gate, [E, N, K]
    block: tuple[int, int]
    is_experts: bool

    def __str__(self) -> str:
        return f"{self.format} x {self.activations} {'experts' if self.is_experts else 'matmul'}"

    def small(self) -> "MatrixCase":
        return dataclasses.replace(self, shape=(4, 256, 256)[-len(self.shape) :])

    def run(self, backend: str, random: Callable[..., Array] | None) -> Array:
        module, draw = backends.backend(backend), random or (lambda *shape: jnp.zeros(shape, jnp.float32))

        def matrix(*shape: int) -> Matrix:
            made = (
                quantize(draw(*shape) / 16, self.format, self.block[1])
                if random
                else blank_matrix(shape, self.format, self.block)
            )
            return module.arrange(made).replace(activations=self.activations)

        *stack, rows, columns = self.shape
        if not self.is_experts:
            return module.matmul(draw(*stack, 5, columns), matrix(*self.shape))
        chosen = jnp.arange(10, dtype=jnp.int32).reshape(5, 2) % (stack[0] + 1) - 1
        matrices = matrix(*self.shape), matrix(*self.shape), matrix(*stack, columns, rows)
        return module.experts(draw(5, columns), *matrices, chosen, draw(5, 2))


@dataclass(frozen=True)
class AttentionCase:
    format: str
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

    def small(self) -> "AttentionCase":
        return self

    def run(self, backend: str, random: Callable[..., Array] | None) -> Array:
        module, draw = backends.backend(backend), random or (lambda *shape: jnp.zeros(shape, jnp.float32))

        def pool(name: str) -> Pages:
            dtype, transposed = module.page_layout(name, self.format)
            pages = Pages(jnp.zeros((), dtype), self.format, 0.5 if self.format == "fp8" else 1.0, transposed)
            return pages.replace(
                data=pages.orient(pages.encode(draw(4, self.kv_heads, self.page_size, self.width)))
            )

        q, scale = draw(2, self.queries, self.heads, self.width), self.width**-0.5
        if self.is_selected:
            slots = jnp.arange(32, dtype=jnp.int32).reshape(2, 16) * 7 % (4 * self.page_size)
            return module.attend_selected(
                q[:, 0], pool("latents"), self.latent_value_width, slots, jnp.int32([16, 3]), scale
            )
        rows = Rows(jnp.int32([[2, 0], [3, 1]]), jnp.int32([self.page_size, 2]), jnp.int32([self.queries, 1]))
        if self.latent_value_width:
            return module.attend(q, pool("latents"), self.latent_value_width, rows, scale)
        return module.attend(q, pool("keys"), pool("values"), rows, scale)


Case = MatrixCase | AttentionCase


@functools.cache
def shape_obstacle(case: Case, backend: str) -> str | None:
    try:
        jax.eval_shape(lambda: case.run(backend, None))
    except ValueError as error:
        return str(error)
    return None


@functools.cache
def self_check(case: Case, backend: str, device: Any) -> str | None:
    """Why the kernel failed against plain JAX on this device, or None. The verdict is kept on disk."""
    try:
        record = cache_dir("kernel-checks") / _record_name(case, backend, device)
        if record.exists():
            verdict = record.read_text()
            return None if verdict == "passed" else f"{verdict} (delete {record} to try again)"
        # A kernel that takes the process down with it leaves this behind for the next one.
        record.write_text("it never finished its check")
    except OSError:
        return _compare(case, backend, device)
    try:
        failure = _compare(case, backend, device)
    except BaseException:
        record.unlink(missing_ok=True)
        raise
    with contextlib.suppress(OSError):
        record.write_text(failure or "passed")
    return failure


def tolerance(case: Case) -> float:
    """Rounding gives under half of this; a wrong address, mask or scale gives far more."""
    # Experts round to FP8 twice, and the tensor cores' short sums tip a few values onto the next code.
    rounds_twice = isinstance(case, MatrixCase) and case.is_experts and case.activations == "fp8"
    return 0.1 if rounds_twice else 0.02


def relative_error(case: Case, backend: str, device: Any) -> float:
    """The largest difference from plain JAX, as a share of the largest value."""

    def result(name: str) -> np.ndarray:
        generator = np.random.default_rng(0)

        def random(*shape: int) -> Array:
            return jnp.asarray(generator.standard_normal(shape, np.float32))

        with jax.default_device(device):
            return np.asarray(case.run(name, random))

    expected = result("xla")
    return float(np.abs(result(backend) - expected).max() / np.abs(expected).max())


def _compare(case: Case, backend: str, device: Any) -> str | None:
    try:
        error = relative_error(case, backend, device)
    except Exception as raised:  # compilers and drivers raise anything
        return f"it raised {type(raised).__name__}: {str(raised).strip().splitlines()[:1]}"
    if error <= tolerance(case):
        return None
    return f"it differed from plain JAX by {error:.2g} of the largest value"


def _record_name(case: Case, backend: str, device: Any) -> str:
    import pallas_kernels

    software = jax.__version__, jaxlib.__version__, device.client.platform_version
    key = hashlib.sha256(repr((case, backend, device.device_kind, software)).encode())
    for source in sorted(
        [*Path(pallas_kernels.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")]
    ):
        key.update(source.read_bytes())
    return key.hexdigest()[:20]
