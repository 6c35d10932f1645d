"""Real Granite at the defaults with every kernel emulated, beside plain JAX.

`JAX_PLATFORMS=cpu python -m tests.kernels.emulated_model` prints the docs' figures as JSON.
"""

import dataclasses
import gc
import json
import time

import numpy as np
import scipy.special

import mkd
from mkd.bench import machine
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL
from tests.kernels.emulation import emulating

PROMPT, TOKENS = "Why is the sky blue?", 3

# Plain JAX on a CPU leaves activations in float32, unless it is told to round them as the kernels do.
REFERENCES = {
    "defaults": {},
    "same activations": {
        "prefill": dataclasses.replace(DEFAULT_PREFILL, activations="fp8"),
        "decode": dataclasses.replace(DEFAULT_DECODE, activations="bf16"),
    },
}


def generate():
    """The reply, each of its tokens' logits, and what was run."""
    logits = []
    with emulating() as launches:
        llm, began = mkd.Engine.load(backend="pallas", progress=False), time.perf_counter()
        request = llm.submit(
            [{"role": "user", "content": PROMPT}],
            max_tokens=TOKENS,
            temperature=0,
            observe=lambda request, row: logits.append(np.array(row, float)),
        )
        reply = llm.wait(request)
    run = {
        "model": llm.name,
        "layers": llm.model.config.layers,
        "operations": {phase: llm.describe()[phase]["operations"] for phase in ("prefill", "decode")},
        "prompt": PROMPT,
        "prompt_tokens": len(reply.prompt_token_ids),
        "text": reply.text,
        "token_ids": reply.token_ids,
        "launches": dict(launches),
        "seconds": time.perf_counter() - began,
    }
    return reply, np.array(logits), run


def against_plain_jax(reply, logits, options):
    gc.collect()  # the engine before this one holds gigabytes
    plain = mkd.Engine.load(backend="xla", progress=False, **options)
    wanted = plain.score(reply.prompt_token_ids, reply.token_ids, logits=True).logits.astype(float)
    p, q = (scipy.special.softmax(one, axis=1) for one in (wanted, logits))
    return {"token_ids": wanted.argmax(1).tolist(), "kl": scipy.special.rel_entr(p, q).sum(1).tolist()}


def figures():
    reply, logits, run = generate()
    plain = {name: against_plain_jax(reply, logits, options) for name, options in REFERENCES.items()}
    return run | {"plain_jax": plain, "machine": machine.describe()}


if __name__ == "__main__":
    print(json.dumps(figures()))
