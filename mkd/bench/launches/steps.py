"""The engine's own step, lowered for Hopper GPUs with shapes in place of data."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd import backends
from mkd.backends.native.arena import Arena
from mkd.base import jax_settings
from mkd.base.arithmetic import ceil_div
from mkd.bench.launches.target import hopper_devices
from mkd.cache.kv_cache import abstract_cache
from mkd.checkpoint.loader import abstract_weights
from mkd.config import ModelConfig, Phase, Precision
from mkd.memory.planner import GPUS
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from mkd.scheduler.plans import LARGEST_BATCH
from mkd.worker import batch, compiled, crossing
from mkd.worker.stacking import Stacked

_PAGE_SIZE = 64


@dataclass(frozen=True)
class Deployment:
    config: ModelConfig
    precision: Precision
    gpus: int
    backend: str
    context: int  # the most tokens that a row's table can name
    phase: Phase = "decode"
    pages: int = 4096

    def with_config(self, config: ModelConfig) -> "Deployment":
        return dataclasses.replace(self, config=config)

    def setup(self) -> Setup:
        mesh = fold_mesh(hopper_devices(self.gpus, GPUS["h200"].memory), self.config)
        return Setup(self.config, self.phase, self.precision, mesh, backends.get(self.backend))


def arguments(deployment: Deployment, rows: int, tokens: int = 1) -> tuple:
    """What a worker passes to its step."""
    setup = deployment.setup()
    whole = NamedSharding(setup.mesh, PartitionSpec())
    weights, cache = abstract_weights(setup), abstract_cache(setup, deployment.pages, _PAGE_SIZE, {})
    table = batch.page_table([], rows, ceil_div(deployment.context, _PAGE_SIZE))
    words = crossing.upload(table, batch.sampler([], rows), batch.tokens([], rows, tokens))
    packed = Stacked.of(weights) if setup.backend.reads_stacked_vectors else Arena([]).pack(weights, whole)
    others = {
        "weights": packed if setup.phase == "decode" else weights,
        "words": jax.ShapeDtypeStruct(words.shape, words.dtype, sharding=whole),
        "previous": jax.ShapeDtypeStruct((LARGEST_BATCH,), np.int32, sharding=whole),
    }
    return *compiled.FlatCache.of(cache), jax.tree.structure(cache.layers), "full", others


def arrays_passed(deployment: Deployment) -> int:
    pages, stamps, _, _, others = arguments(deployment, 1)
    return len(jax.tree.leaves((pages, stamps, others)))


@jax_settings.traceable
def lower(deployment: Deployment, rows: int, tokens: int = 1) -> jax.stages.Lowered:
    """With the full page check and with sampling."""
    mesh = deployment.setup().mesh
    step = compiled.step(deployment.phase, mesh, ceil_div(deployment.context, _PAGE_SIZE), draws=True)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return step.lower(*arguments(deployment, rows, tokens))
