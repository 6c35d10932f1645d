"""Latency against arrival rate, for shared and separate pools on the same two cores: python load.py MODEL.

The load generator is on those cores too. Every server is up throughout, and they take turns.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from served import served

from mkd.bench import arrivals, machine
from mkd.bench.load import Endpoint, summary

RATES, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS, VOCAB = (0.4, 0.8, 1.2, 1.6), 48, 256, 32, 49_000
CHECK_RATE, CHECK_REQUESTS, CHECK_PAIRS = 0.8, 24, 6


def serve(stack: contextlib.ExitStack, cores: list[int], model: str, *flags: str) -> str:
    server = stack.enter_context(served(model, "--max-context=1024", *flags, cores=cores))
    return f"http://127.0.0.1:{server.port}"


def run(server: Endpoint, rate: float, requests: int, seed: int) -> dict:
    due = arrivals.poisson(rate, requests, PROMPT_TOKENS, OUTPUT_TOKENS, VOCAB, seed)
    return summary(due, server.run(due), rate)


def main(model: str) -> None:
    both = sorted(os.sched_getaffinity(0))[:2]
    with contextlib.ExitStack() as stack:

        def separate(prefill_cores: list[int], decode_cores: list[int]) -> str:
            prefill = serve(stack, prefill_cores, model, "--role=prefill")
            return serve(stack, decode_cores, model, f"--prefill-url={prefill}")

        unchecked = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unchecked.toml")
        unchecked.write_text('integrity = "off"')
        urls = {
            "Shared: one process": serve(stack, both, model),
            "Separate: a core each": separate(both[:1], both[1:]),
            "Separate: both on both cores": separate(both, both),
        }
        servers = {name: Endpoint(url, None) for name, url in urls.items()}
        series: dict[str, list[dict]] = {name: [] for name in servers}
        for rate in RATES:
            for name, server in servers.items():
                series[name].append(run(server, rate, REQUESTS, seed=0))
                print(name, series[name][-1], file=sys.stderr)

        levels = [("full", servers["Shared: one process"])]
        levels.append(("off", Endpoint(serve(stack, both, model, f"--config={unchecked}"), None)))
        pairs = [
            {
                level: run(server, CHECK_RATE, CHECK_REQUESTS, seed)
                for level, server in levels[:: (-1) ** seed]
            }
            for seed in range(CHECK_PAIRS)
        ]
    result = {"model": model, "prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    print(json.dumps(result | {"series": series, "check": pairs, "machine": machine.describe()}))


if __name__ == "__main__":
    main(sys.argv[1])
