"""What the HTTP layer costs: the same requests through the server and straight into the engine."""

import concurrent.futures
import functools
import http.client
import json
import threading
import time
from typing import Any

from mkd.bench import machine
from mkd.bench.workload import Load, Log, interleave, random_prompts, variant
from mkd.engine import Engine
from mkd.errors import MkdError
from mkd.server import running


def serving(llm: Engine, load: Load, repeats: int, log: Log) -> dict[str, Any]:
    """Tokens generated over the time from the first submission to the last token, prefill included."""
    llm = variant(llm, prefix_cache=False)
    llm.warmup()
    server = running.create_server(variant(llm), "bench")
    with running.bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            runners = {
                "engine": functools.partial(_direct, llm),
                "server": functools.partial(_served, llm, listener.getsockname()[1]),
            }
            rows = [vars(load) | row for row in interleave(runners, load, repeats, log)]
        finally:
            server.should_exit = True
            thread.join()
    engine, served = (row["decode_tok_s"]["median"] for row in rows)
    return {
        "engine": llm.describe(),
        "repeats": repeats,
        "rows": rows,
        "server_over_engine": served / engine,
        "machine": machine.describe(),
    }


def _direct(llm: Engine, load: Load, seed: int) -> dict[str, float]:
    prompts = random_prompts(llm, load, seed)
    began = time.perf_counter()
    outs = llm.generate(prompts, max_tokens=load.steps, ignore_eos=True)
    return {"decode_tok_s": sum(len(out.token_ids) for out in outs) / (time.perf_counter() - began)}


def _served(llm: Engine, port: int, load: Load, seed: int) -> dict[str, float]:
    """The clients stream, and share this process, so their cost counts against the server."""

    def stream(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": load.steps, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", json.dumps(body))
        *_, usage, end = ["", *connection.getresponse().read().decode().strip().split("\n\n")]
        connection.close()
        if end != "data: [DONE]":
            raise MkdError(f"the server refused the benchmark: {end}")
        return json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"]

    prompts = random_prompts(llm, load, seed)
    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as clients:
        tokens = sum(clients.map(stream, prompts))
    return {"decode_tok_s": tokens / (time.perf_counter() - began)}
