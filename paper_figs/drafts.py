"""Granite with lookup and without, beside llama.cpp with its own: python -m paper_figs.drafts DATA LLAMA."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

import mkd
from mkd.base.validate import read_toml
from mkd.bench import machine, real_prompts
from mkd.bench.real_prompts import Job, Runner
from mkd.cli.common import say
from paper_figs import tool_cases
from paper_figs.texts import rows

REPEATS = 3
BEST = Path(__file__).parents[1] / "configs" / "granite-best.toml"
PEER_LOOKUP = "--spec-type ngram-mod"  # on edits, the fastest of its kinds
QUESTIONS = (
    "Why is the sky blue?",
    "What should I think about before getting a dog?",
    "Tell me a short story about a lighthouse keeper.",
    "How did the printing press change Europe?",
)


def edit(problem: dict) -> dict:
    code = problem["prompt"] + problem["canonical_solution"]
    asked = f"Rename the function {problem['entry_point']} to solve, and give the whole code again."
    return {"prompt": f"{asked}\n\n```python\n{code}```", "max_tokens": 256}


def jobs(data: Path, folder: Path) -> Iterator[Job]:
    files = {
        "edits": (map(edit, rows(data / "humaneval_test.jsonl")[:4]), 1),
        "tool calls": (list(tool_cases.cases())[:24:2], 1),
        "chat": (({"prompt": question, "max_tokens": 112} for question in QUESTIONS), 1),
        "batch": (({"prompt": row["question"], "max_tokens": 32} for row in short_problems(data)), 32),
    }
    for name, (prompts, requests) in files.items():
        (path := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, prompts)))
        yield Job.read(path, requests)


def short_problems(data: Path) -> list[dict]:
    return [row for row in rows(data / "gsm8k_test.jsonl") if len(row["question"]) < 130][:32]


@contextlib.contextmanager
def llama_server(folder: Path, format: str, flags: str) -> Iterator[httpx.Client]:
    """A new one for each run, so that none remembers another's replies."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    settings = f"--port {port} -t {machine.usable_cores()} -c 2048 -np 1 {flags}".split()
    command = [folder / "llama-server", "-m", folder / f"{format}.gguf", *settings]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not is_up(client):
                assert server.poll() is None, f"llama-server ended with status {server.returncode}"
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


def is_up(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def peer(llm: mkd.Engine, folder: Path, format: str, flags: str, job: Job, repeat: int) -> dict[str, float]:
    """Greedy, on the same prompt tokens, by its own clock. It holds no call to a schema."""
    tokens = seconds = 0
    with llama_server(folder, format, flags) as client:
        for request in job.prepared(llm, repeat):
            asked = {
                "prompt": request.prompt_token_ids,
                "n_predict": request.settings.max_tokens,
                "temperature": 0,
            }
            timings = client.post("/completion", json=asked).raise_for_status().json()["timings"]
            tokens += timings["predicted_n"] - 1
            seconds += timings["predicted_ms"] / 1000
    return {"decode_tok_s": tokens / seconds, "tokens": tokens}


def main(data: Path, llama: Path) -> None:
    recipes = {"defaults": {}, "tuned mix": {name: read_toml(BEST)[name] for name in ("prefill", "decode")}}
    models = {name: mkd.Model.load(**recipe) for name, recipe in recipes.items()}
    engines = {
        f"mkd, {name}{', lookup' if draft else ''}": mkd.Engine.from_model(model, draft=draft)
        for name, model in models.items()
        for draft in (None, "lookup")
    }

    def peers(job: Job) -> dict[str, Runner]:
        run = functools.partial(peer, engines["mkd, defaults"], llama)
        return {
            f"llama.cpp, {format}{', lookup' if flags else ''}": functools.partial(run, format, flags)
            for format, flags in (("Q5_K_M", ""), ("Q5_K_M", PEER_LOOKUP), ("Q4_0", PEER_LOOKUP))
            if job.requests == 1
        }

    with tempfile.TemporaryDirectory() as folder:
        result = real_prompts.speed(engines, list(jobs(data, Path(folder))), REPEATS, say, peers)
    print(json.dumps(result | {"peer_lookup": PEER_LOOKUP}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
