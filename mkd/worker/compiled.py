"""The engine's jitted functions. Engines with the same setup share them, and so share their compilations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.backends import Backend
from mkd.backends.native.arena import Packed
from mkd.cache.handoff import export_pages, import_pages
from mkd.cache.kv_cache import PAGES_SPEC, Cache, abstract_cache
from mkd.cache.table import PageTable
from mkd.config import Phase
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import per_device
from mkd.steps import StepOutput, choose_tokens, decode_step, prefill_step


class FlatCache(NamedTuple):
    """A cache as it goes from step to step. Rebuilding its pytree each time would slow a small model."""

    pages: tuple[jax.Array, ...]
    stamps: jax.Array

    @classmethod
    def of(cls, cache: Cache) -> "FlatCache":
        return cls(tuple(jax.tree.leaves(cache.layers)), cache.stamps)

    def unflatten(self, structure: Any) -> Cache:
        """`structure` is that of the cache's layers."""
        return Cache(structure.unflatten(self.pages), self.stamps)


def _donating(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """`function` returns a new `cache` and a result. It is jitted to take and return that cache flat."""

    def on_flat_cache(
        cache: FlatCache, structure: Any, integrity: str, others: dict[str, Any]
    ) -> tuple[FlatCache, Any]:
        changed, result = function(cache=cache.unflatten(structure), integrity=integrity, **others)
        return FlatCache.of(changed), result

    on_flat_cache.__name__ = function.__name__  # for profiles
    # A cache that came back with an equivalent but unequal sharding would compile everything twice.
    whole = NamedSharding(mesh, PartitionSpec())
    cache = FlatCache(NamedSharding(mesh, PAGES_SPEC), whole)  # type: ignore[arg-type]
    # On a nearly full GPU, which a pool makes on purpose, XLA would repeat matmuls to save a few megabytes.
    is_gpu = mesh.devices.flat[0].platform == "gpu"
    return jax.jit(
        on_flat_cache,
        donate_argnames="cache",
        static_argnames=("structure", "integrity"),
        out_shardings=(cache, whole),
        compiler_options={"xla_disable_hlo_passes": "rematerialization"} if is_gpu else None,
    )


@functools.cache
def step(phase: Phase, mesh: Mesh) -> Callable[..., Any]:
    return _donating(prefill_step if phase == "prefill" else _packed_decode_step, mesh)


def _packed_decode_step(
    weights: Packed, cache: Cache, table: PageTable, tokens: jax.Array, integrity: str
) -> tuple[Cache, StepOutput]:
    return decode_step(weights.unpack(), cache, table, tokens[:, 0], integrity=integrity)


@functools.cache
def chooser(backend: Backend, mesh: Mesh) -> Callable[..., Any]:
    """Apart from the steps, which choose greedily: it would add a third to each one's compilation."""
    choose = functools.partial(choose_tokens, backend=backend)
    return jax.jit(per_device(choose, mesh, PartitionSpec(), PartitionSpec()))


@functools.cache
def importer(mesh: Mesh) -> Callable[..., Any]:
    return _donating(import_pages, mesh)


@functools.cache
def exporter(decode: Setup, page_size: int, kv_scales: tuple[tuple[str, float], ...]) -> Callable[..., Any]:
    destination = abstract_cache(decode, 1, page_size, dict(kv_scales))
    return jax.jit(functools.partial(export_pages, destination=destination), static_argnames="integrity")
