"""Compiles a model's whole step for its GPUs, with no GPU and no weights, beside what the planner expects.

`JAX_PLATFORMS=cpu python -m tests.kernels.whole_steps [CONFIG[:PHASE[:CARD]] ...]` prints the docs' figures.
"""

import contextlib
import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp

import mkd
from mkd.base.arithmetic import round_up
from mkd.base.validate import read_toml
from mkd.bench import machine, shapes
from mkd.bench.launches.target import TARGETS, lowering_for, reusing_kernels
from mkd.bench.launches.thunks import LAUNCHES, STEERED, Program, read_program
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL
from mkd.engine.options import Options
from mkd.memory import planner
from mkd.memory.byte_counts import group_bytes_per_token
from mkd.memory.gpus import GPUS
from mkd.memory.speed import Replica
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from mkd.worker.compiled import gpu_compiler_options
from tests.kernels.card_processes import in_process_of
from tests.kernels.compiling import Compiled, compile_for, devices_of

PAGE, CONTEXT, DECODE_ROWS, PREFILL_TOKENS = 64, 32768, 32, 2048

CONFIGS = Path(__file__).parents[2] / "configs"
# A file of configs/ or one of `shapes.MODELS`, a phase, and a card.
DEPLOYMENTS = [
    ("granite", "decode", "h200"),
    ("kimi-k2.6", "prefill", "h200"),
    ("kimi-k2.6", "decode", "h200"),
    ("kimi-k2.6-split", "decode", "h200"),
    ("kimi-k2.6-split-int4", "decode", "h200"),
    ("glm-5.2", "prefill", "h200"),
    ("glm-5.2", "decode", "h200"),
    ("glm-5.2-published", "decode", "h200"),
    ("glm-5.2-split", "decode", "h200"),
    *itertools.product(["granite", "qwen3-30b"], ["prefill", "decode"], ["a100", "l4"]),
    *itertools.product(["kimi-linear"], ["prefill", "decode"], ["h100"]),
    *itertools.product(["glm-5.3-flash"], ["prefill", "decode"], ["h200"]),
]


def wide_pages(plan):
    """Each planned request holds one more than it reads."""
    return round_up(plan.concurrent_requests * (plan.precision.kv_recent // PAGE + 1), plan.gpus)


def planned_pages(plan, setup):
    """Of each cache group. A plan's own counts are decode's, and a prefill pool also keeps snapshots."""
    pages = plan.kv_tokens // PAGE
    if not setup.config.recurrent_layers:
        return [pages] + [wide_pages(plan)] * bool(plan.precision.kv_recent)
    if setup.phase == "decode":
        return [pages, plan.concurrent_requests]
    replica = Replica(setup.config, setup.precision, GPUS[plan.device], plan.gpus)
    _, pages = planner.capacity(replica, "prefill", plan.memory_fraction, CONTEXT)
    sizes = planner.pool_of(replica, "prefill", CONTEXT).sizes
    return replace(sizes, prefill_pages=pages).group_pages("prefill")


@dataclass(frozen=True)
class CompiledStep:
    plan: mkd.Plan
    pages: list[int]
    weights: Weights
    cache: Cache
    compiled: Compiled
    program: Program

    @property
    def planned_kv_bytes(self):
        narrow, *wide = group_bytes_per_token(*self.weights.setup.kv_placement)
        assert narrow == self.plan.kv_bytes_per_token_per_gpu
        pages = self.pages[0] * PAGE * narrow + wide_pages(self.plan) * PAGE * sum(wide)
        return pages + self.slots * self.plan.state_bytes_per_request_per_gpu

    @property
    def slots(self):
        return self.pages[-1] if self.plan.state_bytes_per_request else 0

    @property
    def planned_bytes(self):
        return self.plan.weight_bytes_per_gpu + self.planned_kv_bytes

    @property
    def compiled_bytes(self):
        return self.compiled.argument_bytes + self.compiled.temporary_bytes + self.compiled.new_output_bytes


def compile_step(name, phase, card, layers=None):
    """In the card's own process. The pool is as large as the planner says that it can be."""
    with lowering_for(card):
        return _compile_step(name, phase, card, layers)


def _compile_step(name, phase, card, layers):
    shape = shapes.MODELS[name.removesuffix("-int4").removesuffix("-split").removesuffix("-published")]
    shape = shapes.cut(shape, layers) if layers else shape
    if (file := CONFIGS / f"{name}.toml").exists():
        settings = read_toml(file)
    else:
        gpus, decode = shapes.SERVED_ON.get(name, (1, DEFAULT_DECODE))
        prefill = mkd.Precision("int4", kv="bf16") if card == "l4" else DEFAULT_PREFILL  # FP8 would not fit
        settings = {"mesh": gpus, "prefill": prefill, "decode": decode}
    options = Options.parse({key: value for key, value in settings.items() if key != "model"})
    gpus, precision, config = options.mesh or 1, getattr(options, phase), parse_config(shape)
    formats = {field: getattr(precision, field) for field in ("weights", "rest", "kv", "kv_recent")}
    plan = mkd.plan(shape, device=card, gpus=gpus, kv_sharding=options.kv_sharding or "heads", **formats)
    mesh = fold_mesh(devices_of(card, gpus), config)
    setup = Setup(config, phase, precision, mesh, mkd.backends.get("pallas")).with_kv_sharding(
        plan.kv_sharding
    )
    pages = planned_pages(plan, setup)
    weights, cache = abstract_weights(setup), abstract_cache(setup, pages, PAGE, {})

    token_shape = (1, PREFILL_TOKENS) if phase == "prefill" else (DECODE_ROWS,)
    entries = jnp.zeros((token_shape[0], CONTEXT // PAGE), jnp.uint32)
    lengths = jnp.zeros(token_shape[0], jnp.int32)
    lines = jnp.stack([entries] * len(pages), axis=1) if config.recurrent_layers else entries
    table = mkd.PageTable(lines.astype(jnp.int32), lines, entries, lengths, lengths)
    step = mkd.prefill_step if phase == "prefill" else mkd.decode_step
    tokens = jax.ShapeDtypeStruct(token_shape, jnp.int32)
    with tempfile.TemporaryDirectory() as folder:
        options = gpu_compiler_options() | reusing_kernels() | {"xla_dump_to": folder}
        compiled = compile_for(
            card, step, weights, cache, table, tokens, donate_argnums=1, compiler_options=options
        )
        program = read_program(Path(folder), compiled.temporary_bytes)
    return CompiledStep(plan, pages, weights, cache, compiled, program)


def figures(name, phase, card):
    step = compile_step(name, phase, card)
    return {
        "config": name,
        "phase": phase,
        "device": card,
        "gpus": step.plan.gpus,
        "kv_tokens": step.pages[0] * PAGE,
        "slots": step.slots,
        "planned_bytes": step.planned_bytes,
        "compiled_bytes": step.compiled_bytes,
        "temporary_bytes": step.compiled.temporary_bytes,
        "launches": step.program.counts[LAUNCHES],
        "host_steered": step.program.counts[STEERED],
        "kernels": len(step.compiled.kernels),
        "spill_bytes": sum(kernel.spill_bytes for kernel in step.compiled.kernels),
    }


def main(names):
    asked = [one for one in DEPLOYMENTS if not names or any(":".join(one[:n]) in names for n in (1, 2, 3))]
    with contextlib.ExitStack() as stack:
        # A thread for each process. Two compilations in one would both capture its output.
        kinds = {TARGETS[card].capability for *_, card in asked}
        threads = {kind: stack.enter_context(ThreadPoolExecutor(1)) for kind in kinds}
        started = [
            threads[TARGETS[one[2]].capability].submit(in_process_of, one[2], figures, *one) for one in asked
        ]
    rows = [one.result() for one in started]
    print(json.dumps({"rows": rows, "machine": machine.describe()}))


if __name__ == "__main__":
    from tests.kernels import whole_steps  # by its own name, under which another process finds `figures`

    whole_steps.main(sys.argv[1:])
