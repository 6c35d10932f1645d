"""Compiles a model's whole step for its GPUs, with no GPU and no weights, beside what the planner expects.

`JAX_PLATFORMS=cpu python -m tests.kernels.whole_steps [CONFIG[:PHASE[:CARD]] ...]` prints the docs' figures.
"""

import contextlib
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

import mkd
from mkd.base.arithmetic import round_up
from mkd.base.validate import read_toml
from mkd.bench import machine, shapes
from mkd.bench.launches.target import lowering_for, reusing_kernels
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL
from mkd.engine.options import Options
from mkd.memory.byte_counts import group_bytes_per_token
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh
from mkd.worker.compiled import gpu_compiler_options
from tests.kernels.card_processes import in_process_of
from tests.kernels.compiling import Compiled, compile_for, devices_of

PAGE, CONTEXT, DECODE_ROWS, PREFILL_TOKENS = 64, 32768, 32, 2048

CONFIGS = Path(__file__).parents[2] / "configs"
# A file of configs/ or Qwen3-30B, a phase, and a card.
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
]


def wide_pages(plan):
    """Each planned request holds one more than it reads."""
    return round_up(plan.concurrent_requests * (plan.precision.kv_recent // PAGE + 1), plan.gpus)


@dataclass(frozen=True)
class CompiledStep:
    plan: mkd.Plan
    weights: Weights
    cache: Cache
    compiled: Compiled

    @property
    def planned_kv_bytes(self):
        narrow, *wide = group_bytes_per_token(*self.weights.setup.kv_placement)
        assert narrow == self.plan.kv_bytes_per_token_per_gpu
        return self.plan.kv_tokens * narrow + wide_pages(self.plan) * PAGE * sum(wide)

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
    if name == "qwen3-30b":  # an L4 has no room for its FP8 weights
        settings = {
            "prefill": mkd.Precision("int4", kv="bf16") if card == "l4" else DEFAULT_PREFILL,
            "decode": DEFAULT_DECODE,
        }
    else:
        settings = read_toml(CONFIGS / f"{name}.toml")
    options = Options.parse({key: value for key, value in settings.items() if key != "model"})
    gpus, precision, config = options.mesh or 1, getattr(options, phase), parse_config(shape)
    formats = {field: getattr(precision, field) for field in ("weights", "rest", "kv", "kv_recent")}
    plan = mkd.plan(shape, device=card, gpus=gpus, kv_sharding=options.kv_sharding or "heads", **formats)
    mesh = fold_mesh(devices_of(card, gpus), config)
    setup = Setup(config, phase, precision, mesh, mkd.backends.get("pallas")).with_kv_sharding(
        plan.kv_sharding
    )
    pages = [plan.kv_tokens // PAGE] + [wide_pages(plan)] * bool(precision.kv_recent)
    weights, cache = abstract_weights(setup), abstract_cache(setup, pages, PAGE, {})

    token_shape = (1, PREFILL_TOKENS) if phase == "prefill" else (DECODE_ROWS,)
    entries = jnp.zeros((token_shape[0], CONTEXT // PAGE), jnp.uint32)
    lengths = jnp.zeros(token_shape[0], jnp.int32)
    table = mkd.PageTable(entries.astype(jnp.int32), entries, entries, lengths, lengths)
    step = mkd.prefill_step if phase == "prefill" else mkd.decode_step
    tokens = jax.ShapeDtypeStruct(token_shape, jnp.int32)
    options = {"donate_argnums": 1, "compiler_options": gpu_compiler_options() | reusing_kernels()}
    return CompiledStep(
        plan, weights, cache, compile_for(card, step, weights, cache, table, tokens, **options)
    )


def figures(name, phase, card):
    step = compile_step(name, phase, card)
    return {
        "config": name,
        "phase": phase,
        "device": card,
        "gpus": step.plan.gpus,
        "kv_tokens": step.plan.kv_tokens,
        "planned_bytes": step.planned_bytes,
        "compiled_bytes": step.compiled_bytes,
        "temporary_bytes": step.compiled.temporary_bytes,
        "kernels": len(step.compiled.kernels),
        "spill_bytes": sum(kernel.spill_bytes for kernel in step.compiled.kernels),
    }


def main(names):
    asked = [one for one in DEPLOYMENTS if not names or any(":".join(one[:n]) in names for n in (1, 2, 3))]
    with contextlib.ExitStack() as stack:
        by_card = {card: stack.enter_context(ThreadPoolExecutor(1)) for card in {one[2] for one in asked}}
        started = [by_card[one[2]].submit(in_process_of, one[2], figures, *one) for one in asked]
    rows = [one.result() for one in started]
    print(json.dumps({"rows": rows, "machine": machine.describe()}))


if __name__ == "__main__":
    from tests.kernels import whole_steps  # by its own name, under which another process finds `figures`

    whole_steps.main(sys.argv[1:])
