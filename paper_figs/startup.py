"""How long each of Kimi K2.6's steps takes to compile for eight H200s, with no GPU: python startup.py."""

import dataclasses
import json
import time

from mkd.bench import machine, shapes
from mkd.bench.launches.count import Deployment
from mkd.checkpoint.families import parse_config
from mkd.config import Phase

MODEL, CONTEXT = "kimi-k2.6", 32768


def timed_steps(phase: Phase) -> list[dict]:
    gpus, precision = shapes.SERVED_ON[MODEL]
    if phase == "prefill":
        precision = dataclasses.replace(precision, kv="bf16")
    steps = Deployment(parse_config(shapes.MODELS[MODEL]), precision, gpus, context=CONTEXT).steps(phase)
    timed = []
    for rows, tokens in steps.shapes:
        began = time.perf_counter()
        steps.lower(rows, tokens).compile()
        timed.append({"phase": phase, "rows": rows, "tokens": tokens, "seconds": time.perf_counter() - began})
    return timed


if __name__ == "__main__":
    steps = timed_steps("prefill") + timed_steps("decode")
    print(json.dumps({"model": MODEL, "steps": steps, "machine": machine.describe()}))
