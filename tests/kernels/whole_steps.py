"""Compiles a model's whole step for H200s, with no GPU and no weights, beside what the planner expects.

`JAX_PLATFORMS=cpu python -m tests.kernels.whole_steps [MODEL[:PHASE] ...]` prints the docs' table.
"""

import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import mkd
from mkd.bench import shapes
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.memory.planner import GPUS
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from mkd.worker.compiled import gpu_compiler_options
from tests.kernels.hopper import KernelReport, compile_for_h100, h100_devices

PAGE, CONTEXT, DECODE_ROWS, PREFILL_TOKENS = 64, 32768, 32, 2048

# Devices and precision, by model and phase. Kimi's and GLM's are those in configs/.
DEPLOYMENTS = {
    ("granite", "decode"): (1, mkd.Precision("int4", kv="fp8", rest="fp8")),
    ("kimi-k2.6", "prefill"): (8, mkd.Precision("int4", kv="bf16", rest="bf16")),
    ("kimi-k2.6", "decode"): shapes.SERVED_ON["kimi-k2.6"],
    ("glm-5.2", "prefill"): (8, mkd.Precision("fp8", kv="bf16")),
    ("glm-5.2", "decode"): shapes.SERVED_ON["glm-5.2"],
}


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


def compile_step(model, phase, layers=None):
    """The pool is as large as the planner says that it can be."""
    shape = shapes.cut(shapes.MODELS[model], layers) if layers else shapes.MODELS[model]
    (gpus, precision), config = DEPLOYMENTS[model, phase], parse_config(shape)
    plan = mkd.plan(shape, gpus=gpus, weights=precision.weights, rest=precision.rest, kv=precision.kv)
    mesh = fold_mesh(h100_devices(gpus, GPUS["h200"].memory), config)
    setup = Setup(config, phase, precision, mesh, mkd.backends.get("pallas"))
    weights, cache = abstract_weights(setup), abstract_cache(setup, plan.kv_tokens // PAGE, PAGE, {})

    token_shape = (1, PREFILL_TOKENS) if phase == "prefill" else (DECODE_ROWS,)
    entries = jnp.zeros((token_shape[0], CONTEXT // PAGE), jnp.uint32)
    lengths = jnp.zeros(token_shape[0], jnp.int32)
    table = mkd.PageTable(entries.astype(jnp.int32), entries, entries, lengths, lengths)
    step = mkd.prefill_step if phase == "prefill" else mkd.decode_step
    tokens = jax.ShapeDtypeStruct(token_shape, jnp.int32)
    options = {"donate_argnums": 1, "compiler_options": gpu_compiler_options()}
    compiled, kernels = compile_for_h100(
        step, weights, cache, table, tokens, with_shared_bytes=False, **options
    )
    return CompiledStep(plan, weights, cache, compiled.as_text(), compiled.memory_analysis(), kernels)


def main(models):
    print("| Model | Phase | GPUs | KV tokens | Planned GiB | Compiled GiB | Difference", end=" ")
    print("| Temporary MiB | Kernels | Spills |\n" + "| --- " * 10 + "|")
    for model, phase in DEPLOYMENTS:
        if model in models or f"{model}:{phase}" in models:
            step = compile_step(model, phase)
            print(
                f"| {model} | {phase} | {step.plan.gpus} | {step.plan.kv_tokens:,} "
                f"| {step.planned_bytes / 2**30:.2f} | {step.compiled_bytes / 2**30:.2f} "
                f"| {step.compiled_bytes / step.planned_bytes - 1:+.2%} "
                f"| {step.memory.temp_size_in_bytes / 2**20:,.0f} | {len(step.kernels)} "
                f"| {sum(kernel.spill_bytes for kernel in step.kernels)} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or shapes.MODELS)
