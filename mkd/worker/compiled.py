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
from mkd.cache.checksum import carried_stamps, page_checksums
from mkd.cache.handoff import export_with_counts, import_pages
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.cache.table import NONE, PageTable, RowFaults
from mkd.config import Phase
from mkd.draft_step import draft_step
from mkd.model.sampler import Sampler
from mkd.model.steering import BatchSteering
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import per_device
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
_WHOLE: Any = PartitionSpec()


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


def _donating(
    function: Callable[..., Any], mesh: Mesh, specs: Specs, result_specs: Any = _WHOLE
) -> jax.stages.Wrapped:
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
    out_specs = FlatCache(specs, _WHOLE), result_specs  # type: ignore[arg-type]
    return jax.jit(
        on_flat_cache,
        donate_argnames="pages",
        static_argnames=("structure", "integrity"),
        out_shardings=jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs),
        compiler_options=_compiler_options(mesh),
    )


def _compiler_options(mesh: Mesh) -> dict[str, Any] | None:
    return gpu_compiler_options() if mesh.devices.flat[0].platform == "gpu" else None


class Output(NamedTuple):
    """What a step leaves on the device."""

    results: jax.Array  # for the host
    logits: jax.Array
    carried: jax.Array  # the next step's `previous`. It is as long, so that any height can follow any other.
    states: jax.Array | None  # for a drafter
    updates: steps.Updates | None  # to recurrent state, which wait for the step's final choices


def _read(
    words: jax.Array, inputs: np.dtype, previous: jax.Array, phase: Phase, page_size: int, draws: bool
) -> tuple[PageTable, Sampler, jax.Array, jax.Array]:
    table, sampler, tokens, wants_logits = layout.read_inputs(words, inputs)
    if phase == "decode":
        table, tokens = layout.after_previous(table, tokens, previous, page_size)
    return table, sampler.replace(draws=draws), tokens, wants_logits


def _as_long_as(previous: jax.Array, carried: jax.Array) -> jax.Array:
    return jnp.pad(carried, [(0, len(previous) - len(carried))] + [(0, 0)] * (carried.ndim - 1))


@functools.cache
def step(
    setup: Setup, specs: Specs, inputs: np.dtype, draws: bool, taps: tuple[int, ...]
) -> jax.stages.Wrapped:
    """It gives an `Output`. Unless it `draws`, every row is greedy or forced."""
    phase = setup.phase

    def run(weights: Any, cache: Cache, words: jax.Array, previous: jax.Array, integrity: str) -> Any:
        table, sampler, tokens, wants_logits = _read(words, inputs, previous, phase, cache.page_size, draws)
        table = table.of_groups(slice(len(cache.groups)))
        if phase == "decode":
            weights = weights.unpack()
        cache, output = steps.step(
            weights, cache, table, tokens, sampler, phase, integrity, wants_logits=wants_logits, taps=taps
        )
        carried = _as_long_as(previous, output.tokens[:, 0])
        return cache, Output(
            layout.write_results(output), output.logits, carried, output.states, output.updates
        )

    run.__name__ = f"{phase}_step"
    updates: Any = steps.UPDATES_SPEC if steps.logs_updates(setup, phase, *inputs["tokens"].shape) else None
    return _donating(run, setup.mesh, specs, Output(_WHOLE, _WHOLE, _WHOLE, _WHOLE, updates))


@functools.cache
def settling(setup: Setup, specs: Specs, choices: int) -> jax.stages.Wrapped:
    """After a step that gave `updates`, and after any steering."""

    def settle(cache: Cache, updates: steps.Updates, results: jax.Array, integrity: str) -> Any:
        return steps.settle(setup, cache, updates, layout.output_of(results, choices).tokens), ()

    return _donating(settle, setup.mesh, specs)


@functools.cache
def steering(
    setup: Setup, page_size: int, inputs: np.dtype, draws: bool, integrity: str
) -> jax.stages.Wrapped:
    """From the stamps before a step, it gives those after it, with its results and its carried tokens."""

    def steer(
        stamps: tuple[jax.Array, ...],
        words: jax.Array,
        previous: jax.Array,
        results: jax.Array,
        logits: jax.Array,
        steering: BatchSteering,
    ) -> Any:
        table, sampler, tokens, wants_logits = _read(words, inputs, previous, setup.phase, page_size, draws)
        table = table.of_groups(slice(len(stamps)))
        first = layout.output_of(results, sampler.forced.shape[1], logits)
        stamps, output = steps.choose_again(
            setup, stamps, page_size, table, tokens, sampler, steering, first, integrity, wants_logits
        )
        return stamps, layout.write_results(output), _as_long_as(previous, output.tokens[:, 0])

    whole = NamedSharding(setup.mesh, PartitionSpec())
    return jax.jit(steer, out_shardings=whole, compiler_options=_compiler_options(setup.mesh))


@functools.cache
def drafting(
    phase: Phase, mesh: Mesh, specs: Specs, inputs: np.dtype, draws: bool, drafts: int
) -> jax.stages.Wrapped:
    """After a step, it gives that step's results with the drafts added, what to carry, and their logits."""

    def draft(
        weights: Any,
        borrowed: Any,
        cache: Cache,
        words: jax.Array,
        previous: jax.Array,
        results: jax.Array,
        states: jax.Array,
        integrity: str,
    ) -> Any:
        table, sampler, tokens, _ = _read(words, inputs, previous, phase, cache.page_size, draws)
        table, output = table.of_groups(slice(-1, None)), layout.output_of(results, *inputs["forced"].shape)
        cache, drafted = draft_step(
            weights, borrowed, cache, table, tokens, output.tokens, states, sampler, drafts, integrity
        )
        faults = output.faults.then(drafted.faults)
        chosen = jnp.where((faults.codes == NONE)[:, None], output.tokens, -1)
        output = output.replace(tokens=chosen, faults=faults, saturated=output.saturated + drafted.saturated)
        results = jnp.concatenate([layout.write_results(output), drafted.tokens.astype(jnp.uint32)], axis=1)
        carried = layout.carry_over(chosen, drafted.tokens, previous.shape[1] // 2)
        return cache, (results, _as_long_as(previous, carried), drafted.logits)

    return _donating(draft, mesh, specs)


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
def checksummer(mesh: Mesh, specs: Specs) -> Callable[..., Any]:
    """It takes one cache group's arrays, which have these `specs`, its stamps and some pages."""
    whole = PartitionSpec()
    checksums = functools.partial(page_checksums, mesh=mesh)
    return jax.jit(per_device(checksums, mesh, (specs, whole, whole), whole))


@functools.cache
def copier(mesh: Mesh) -> Callable[..., Any]:
    """It takes the same, and gives those pages as they are, with their stamps."""

    def copy_pages(arrays: tuple[jax.Array, ...], stamps: jax.Array, pages: jax.Array) -> Any:
        return [array.at[pages].get(mode="clip") for array in arrays], carried_stamps(stamps, pages)

    # Each process keeps whole pages, so that all have the same ones.
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.jit(copy_pages, out_shardings=whole) if mesh.is_multi_process else jax.jit(copy_pages)


@functools.cache
def serialiser(mesh: Mesh) -> Callable[..., Any]:
    return jax.jit(payload.serialise, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def deserialiser(decode: Setup, page_size: int, group: int, pages: int) -> tuple[Callable[..., Any], int]:
    """With the number of bytes that it takes."""
    abstract = payload.abstract_export(abstract_cache(decode, 1, page_size, {}).only(group), pages)
    return jax.jit(functools.partial(payload.deserialise, abstract=abstract)), payload.byte_count(abstract)
