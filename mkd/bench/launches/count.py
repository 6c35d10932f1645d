"""A decode step's launches, for each layer and in all, from compiling a few layers at two depths."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mkd import backends
from mkd.bench import machine
from mkd.bench.launches.target import absent_devices, compiling_for, reusing_kernels
from mkd.bench.launches.thunks import Program, read_program
from mkd.checkpoint.drafters import drafter_setup
from mkd.config import LatentAttention, ModelConfig, Phase, Precision
from mkd.engine.lowering import StepsWithoutData
from mkd.memory import byte_counts
from mkd.model.inventory import inventory
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh, token_ways

_FEW, _MORE = 2, 6  # layers. XLA shares a few launches between layers, which one more layer would not show.
_ROUTINGS = 2000  # drawn to find the busiest GPU


@dataclass(frozen=True)
class Deployment:
    """A model on so many GPUs, which need not be present."""

    config: ModelConfig
    precision: Precision
    gpus: int
    backend: str = "pallas"
    context: int = 8192
    kv_sharding: str = "heads"
    device: str = "h200"
    drafter: ModelConfig | None = None
    drafts: int = 0  # that it makes for each row, and that the step checks

    def steps(self, phase: Phase = "decode") -> StepsWithoutData:
        mesh = fold_mesh(absent_devices(self.device, self.gpus), self.config)
        setup = Setup(self.config, phase, self.precision, mesh, backends.get(self.backend))
        if phase == "decode":
            setup = setup.with_kv_sharding(self.kv_sharding)
        drafter = drafter_setup(self.drafter, setup) if self.drafter else None
        return StepsWithoutData(setup, self.context, drafter=drafter, drafts=self.drafts)

    def cut(self, layers: int, indexers: int = 1, recurrent: int = 1) -> "Deployment":
        """So many layers that attend, of which the first few have an indexer, after any recurrent ones.

        All have experts, if the model has any.
        """
        every = [
            dataclasses.replace(one, feed_forward=self.config.experts or one.feed_forward)
            for one in self.config.layer_configs
        ]
        first = later = next(one for one in every if one.cached)
        if isinstance(first.attention, LatentAttention) and first.indexer:
            later = dataclasses.replace(
                first, attention=dataclasses.replace(first.attention, reuses_selection=True)
            )
        before = [one for one in every if one.state][:recurrent]
        before += before[-1:] * (recurrent - len(before))
        layer_configs = (*before, *[first] * indexers, *[later] * (layers - indexers))
        return dataclasses.replace(self, config=dataclasses.replace(self.config, layer_configs=layer_configs))

    def program(self, rows: int, tokens: int | None = None) -> Program:
        return self._compiled(lambda steps: steps.lower(rows, tokens or self.drafts + 1), "decode_step")

    def settling_program(self, rows: int, tokens: int) -> Program:
        return self._compiled(lambda steps: steps.lower_settling(rows, tokens), "settle")

    def drafter_program(self, rows: int) -> Program:
        return self._compiled(lambda steps: steps.lower_drafter(rows, self.drafts + 1), "draft")

    def _compiled(self, lower: Callable[[StepsWithoutData], Any], name: str) -> Program:
        with tempfile.TemporaryDirectory() as folder, compiling_for(self.device):
            # A new folder also keeps a cached compilation, which would dump nothing, from being used.
            options = {"xla_dump_to": folder, "xla_dump_hlo_module_re": name} | reusing_kernels()
            memory = lower(self.steps()).compile(options).memory_analysis()
            return read_program(Path(folder), memory.temp_size_in_bytes)


def launches(
    deployment: Deployment, rows: Sequence[int], whole: bool, say: Callable[[str], None]
) -> dict[str, Any]:
    """Unless `whole`, a step's counts are extrapolated, with any dense layer counted as one with experts."""
    return {
        "precision": deployment.precision.as_text(),
        "device": deployment.device,
        "gpus": deployment.gpus,
        "backend": deployment.backend,
        "context": deployment.context,
        "kv_sharding": deployment.kv_sharding,
        "drafts": deployment.drafts,
        "layers": deployment.config.layers,
        "recurrent_layers": len(deployment.config.recurrent_layers),
        "is_step_extrapolated": not whole,
        "arrays_passed": deployment.steps().arrays_passed,
        "rows": [_at_height(deployment, height, whole, say) for height in rows],
        "machine": machine.describe(),
    }


def _at_height(deployment: Deployment, rows: int, whole: bool, say: Callable[[str], None]) -> dict[str, Any]:
    def program(of: Deployment) -> Program:
        say(f"compiling {of.config.layers} layers for {rows} rows")
        return of.program(rows)

    def each(more: Counter[str], fewer: Counter[str]) -> dict[str, float]:
        return {name: (more[name] - fewer[name]) / (_MORE - _FEW) for name in {**more, **fewer}}

    config, shallow, deep = deployment.config, program(deployment.cut(_FEW)), program(deployment.cut(_MORE))
    layer, indexer, recurrent = each(deep.counts, shallow.counts), None, None
    beyond_shallow = [(layer, config.layers - len(config.recurrent_layers) - _FEW)]
    if indexers := sum(one.indexer is not None for one in config.layer_configs):
        indexer = each(program(deployment.cut(_MORE, 1 + _MORE - _FEW)).counts, deep.counts)
        beyond_shallow.append((indexer, indexers - 1))
    if config.recurrent_layers:
        recurrent = each(program(deployment.cut(_FEW, recurrent=1 + _MORE - _FEW)).counts, shallow.counts)
        beyond_shallow.append((recurrent, len(config.recurrent_layers) - 1))
    extrapolated = {
        name: round(shallow.counts[name] + sum(part.get(name, 0) * count for part, count in beyond_shallow))
        for name in layer
    }
    step = program(deployment).counts if whole else extrapolated
    return {
        "rows": rows,
        "layer": layer,
        "indexer": indexer,
        "recurrent_layer": recurrent,
        "step": dict(step),
        "drafter": dict(deployment.drafter_program(rows).counts) if deployment.drafter else None,
        "slowest_gpu_bytes": slowest_gpu_bytes(deployment, rows),
        "temporary_bytes": shallow.temporary_bytes,
        "listing": [launch._asdict() for launch in shallow.launches],
    }


def slowest_gpu_bytes(deployment: Deployment, rows: int) -> int:
    """Weights, KV and state that a step waits for, with full contexts and every expert equally likely.

    Where whole experts are dealt out, each layer waits for the GPU that has the most of them in use.
    """
    config, precision, gpus = placement = deployment.config, deployment.precision, deployment.gpus
    ways = token_ways(config, gpus, deployment.kv_sharding)
    mean = byte_counts.decode_step_bytes(config, precision, gpus, rows, deployment.context, ways)
    stacks = [tensor for tensor in inventory(config) if tensor.name.startswith("expert_")]
    if not config.experts or not stacks or (held := stacks[0].shard(*placement)[0]) == config.experts.count:
        return round(mean)
    random, count, top_k = np.random.default_rng(0), config.experts.count, config.experts.top_k
    used = np.zeros((_ROUTINGS, count), bool)
    for _ in range(rows):
        used |= random.permuted(np.broadcast_to(np.arange(count) < top_k, used.shape), axis=1)
    loads = used.reshape(_ROUTINGS, gpus, held).sum(-1)
    all_held = sum(tensor.held_format(*placement).stored_bytes(tensor.shard(*placement)) for tensor in stacks)
    return round(mean + (loads.max(1).mean() - loads.mean()) * all_held / held)
