"""The engine's jitted functions. Engines with the same setup share them, and so share their compilations."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd import steps
from mkd.cache import payload
from mkd.cache.handoff import export_with_counts, import_pages
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.cache.table import RowFaults
from mkd.config import Phase
from mkd.phase.phase_setup import Setup
from mkd.worker import layout

# What XLA puts in CUDA graphs by default, and loops: outside a graph, one waits for the host on every turn.
_IN_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"


def gpu_compiler_options() -> dict[str, Any]:
    # On a nearly full GPU, which a pool makes on purpose, XLA would repeat matmuls to save a few megabytes.
    options = {"xla_disable_hlo_passes": "rematerialization"}
    if "xla_gpu_enable_command_buffer" not in os.environ.get("XLA_FLAGS", ""):
        newer = ",COLLECTIVES_KERNEL" if jax.__version_info__ >= (0, 12, 1) else ""
        options["xla_gpu_enable_command_buffer"] = _IN_GRAPHS + newer
    return options


Specs = tuple[PartitionSpec, ...]  # of a flat cache's pages


def specs_of(cache: Cache) -> Specs:
    return tuple(array.sharding.spec for array in jax.tree.leaves(cache.layers))


class FlatCache(NamedTuple):
    """A cache as it goes from step to step. Rebuilding its pytree each time would slow a small model."""

    pages: tuple[jax.Array, ...]
    stamps: tuple[jax.Array, ...]

    @classmethod
    def of(cls, cache: Cache) -> "FlatCache":
        return cls(tuple(jax.tree.leaves(cache.layers)), cache.stamps)

    def unflatten(self, structure: Any) -> Cache:
        """`structure` is that of the cache."""
        return structure.unflatten([*self.pages, *self.stamps])


def _donating(function: Callable[..., Any], mesh: Mesh, specs: Specs) -> jax.stages.Wrapped:
    """`function` returns a new `cache` and a result. It is jitted to take and return that cache flat.

    The stamps are small and are not donated, so those from before a step in flight can still be read.
    """

    def on_flat_cache(
        pages: tuple[jax.Array, ...],
        stamps: tuple[jax.Array, ...],
        structure: Any,
        integrity: str,
        others: dict[str, Any],
    ) -> tuple[FlatCache, Any]:
        cache = FlatCache(pages, stamps).unflatten(structure)
        changed, result = function(cache=cache, integrity=integrity, **others)
        return FlatCache.of(changed), result

    on_flat_cache.__name__ = function.__name__  # for profiles
    # A cache that came back with an equivalent but unequal sharding would compile everything twice.
    whole = NamedSharding(mesh, PartitionSpec())
    shardings: Any = tuple(NamedSharding(mesh, spec) for spec in specs), whole
    is_gpu = mesh.devices.flat[0].platform == "gpu"
    return jax.jit(
        on_flat_cache,
        donate_argnames="pages",
        static_argnames=("structure", "integrity"),
        out_shardings=(FlatCache(*shardings), whole),
        compiler_options=gpu_compiler_options() if is_gpu else None,
    )


@functools.cache
def step(phase: Phase, mesh: Mesh, specs: Specs, inputs: np.dtype, draws: bool) -> jax.stages.Wrapped:
    """Unless it `draws`, every row is greedy or forced.

    It gives the results for the host, the logits, and the tokens for the next step. Those are as long as
    `previous`, so that a step of any height can follow any other.
    """

    def run(weights: Any, cache: Cache, words: jax.Array, previous: jax.Array, integrity: str) -> Any:
        table, sampler, tokens, wants_logits = layout.read_inputs(words, inputs)
        sampler = sampler.replace(draws=draws)
        if phase == "decode":
            weights = weights.unpack()
            tokens = jnp.where(tokens < 0, previous[~tokens], tokens)  # see `result_of_row`
        cache, output = steps.step(
            weights, cache, table, tokens, sampler, phase, integrity, wants_logits=wants_logits
        )
        chosen = jnp.pad(output.tokens[:, 0], (0, len(previous) - len(words)))
        return cache, (layout.write_results(output), output.logits, chosen)

    run.__name__ = f"{phase}_step"
    return _donating(run, mesh, specs)


@functools.cache
def importer(mesh: Mesh, specs: Specs, group: int) -> Callable[..., Any]:
    def import_group(cache: Cache, **arguments: Any) -> tuple[Cache, RowFaults]:
        changed, faults = import_pages(cache.only(group), **arguments)
        return cache.with_group(group, changed), faults

    return _donating(import_group, mesh, specs)


@functools.cache
def exporter(
    decode: Setup, page_size: int, kv_scales: tuple[tuple[str, float], ...], group: int
) -> Callable[..., Any]:
    destination = abstract_cache(decode, 1, page_size, dict(kv_scales)).only(group)
    return jax.jit(
        functools.partial(export_with_counts, destination=destination), static_argnames="integrity"
    )


@functools.cache
def serialiser(mesh: Mesh) -> Callable[..., Any]:
    return jax.jit(payload.serialise, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def deserialiser(decode: Setup, page_size: int, group: int, pages: int) -> tuple[Callable[..., Any], int]:
    """With the number of bytes that it takes."""
    abstract = payload.abstract_export(abstract_cache(decode, 1, page_size, {}).only(group), pages)
    return jax.jit(functools.partial(payload.deserialise, abstract=abstract)), payload.byte_count(abstract)
