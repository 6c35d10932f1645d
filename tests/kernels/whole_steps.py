"""Compiles a model's whole step for H200s, with no GPU and no weights, beside what the planner expects.

`JAX_PLATFORMS=cpu python -m tests.kernels.whole_steps [CONFIG[:PHASE] ...]` prints the docs' figures as JSON.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import mkd
from mkd.base.validate import read_toml
from mkd.bench import machine, shapes
from mkd.bench.launches.target import reusing_kernels
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.options import Options
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from mkd.worker.compiled import gpu_compiler_options
from tests.kernels.compiling import KernelReport, compile_for, devices_of

PAGE, CONTEXT, DECODE_ROWS, PREFILL_TOKENS = 64, 32768, 32, 2048

CONFIGS = Path(__file__).parents[2] / "configs"
# A file of configs/, and a phase.
DEPLOYMENTS = [
    ("granite", "decode"),
    ("kimi-k2.6", "prefill"),
    ("kimi-k2.6", "decode"),
    ("kimi-k2.6-split", "decode"),
    ("glm-5.2", "prefill"),
    ("glm-5.2", "decode"),
    ("glm-5.2-published", "decode"),
    ("glm-5.2-split", "decode"),
]


@dataclass(frozen=True)
class CompiledStep:
    plan: mkd.Plan
    weights: Weights
    cache: Cache
    hlo: str
    memory: Any  # the compiler's, for each device
    kernels: list[KernelReport]

    @property
    def planned_kv_bytes(self):
        return self.plan.kv_tokens * self.plan.kv_bytes_per_token_per_gpu

    @property
    def planned_bytes(self):
        return self.plan.weight_bytes_per_gpu + self.planned_kv_bytes

    @property
    def compiled_bytes(self):
        memory = self.memory
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs


def compile_step(name, phase, layers=None):
    """The pool is as large as the planner says that it can be."""
    shape = shapes.MODELS[name.removesuffix("-split").removesuffix("-published")]
    shape = shapes.cut(shape, layers) if layers else shape
    settings = read_toml(CONFIGS / f"{name}.toml")
    options = Options.parse({key: value for key, value in settings.items() if key != "model"})
    gpus, precision, config = options.mesh or 1, getattr(options, phase), parse_config(shape)
    formats = {"weights": precision.weights, "rest": precision.rest, "kv": precision.kv}
    plan = mkd.plan(shape, gpus=gpus, kv_sharding=options.kv_sharding or "heads", **formats)
    mesh = fold_mesh(devices_of("h200", gpus), config)
    setup = Setup(config, phase, precision, mesh, mkd.backends.get("pallas")).with_kv_sharding(
        plan.kv_sharding
    )
    weights, cache = abstract_weights(setup), abstract_cache(setup, plan.kv_tokens // PAGE, PAGE, {})

    token_shape = (1, PREFILL_TOKENS) if phase == "prefill" else (DECODE_ROWS,)
    entries = jnp.zeros((token_shape[0], CONTEXT // PAGE), jnp.uint32)
    lengths = jnp.zeros(token_shape[0], jnp.int32)
    table = mkd.PageTable(entries.astype(jnp.int32), entries, entries, lengths, lengths)
    step = mkd.prefill_step if phase == "prefill" else mkd.decode_step
    tokens = jax.ShapeDtypeStruct(token_shape, jnp.int32)
    options = {"donate_argnums": 1, "compiler_options": gpu_compiler_options() | reusing_kernels()}
    compiled, kernels = compile_for("h100", step, weights, cache, table, tokens, **options)
    return CompiledStep(plan, weights, cache, compiled.as_text(), compiled.memory_analysis(), kernels)


def figures(name, phase):
    step = compile_step(name, phase)
    return {
        "config": name,
        "phase": phase,
        "gpus": step.plan.gpus,
        "kv_tokens": step.plan.kv_tokens,
        "planned_bytes": step.planned_bytes,
        "compiled_bytes": step.compiled_bytes,
        "temporary_bytes": step.memory.temp_size_in_bytes,
        "kernels": len(step.kernels),
        "spill_bytes": sum(kernel.spill_bytes for kernel in step.kernels),
    }


if __name__ == "__main__":
    asked = [one for one in DEPLOYMENTS if not sys.argv[1:] or {one[0], ":".join(one)} & set(sys.argv[1:])]
    print(json.dumps({"rows": [figures(*one) for one in asked], "machine": machine.describe()}))
