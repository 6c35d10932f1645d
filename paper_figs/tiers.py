"""Granite's first token from each tier, beside llama.cpp's: python -m paper_figs.tiers DATA LLAMA.

It also measures what writing costs, and what prefilling a reply gains. It needs redis-server.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import secrets
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mkd
from mkd.bench import machine
from mkd.cli.common import say
from mkd.text.prompts import as_chat
from paper_figs.drafts import llama_server
from paper_figs.texts import as_chat as turns_of
from paper_figs.texts import rows
from tests.stores import RedisStore

TOKENS, REPLY, REPEATS, WRITE_PAIRS, WRITTEN_TOKENS = 4096, 256, 3, 24, 512
# Either pool holds one conversation, so the next pushes it out of both.
ONE_CONVERSATION = {"max_context": 4608, "max_batch": 2, "kv_memory": "108MiB", "prefill_kv_memory": "216MiB"}
FIRST_TOKEN = {"max_tokens": 4, "ignore_eos": True}


def conversation(llm: mkd.Engine, problems: list[dict], tokens: int) -> list[dict]:
    """Solved problems, and then a question that is padded to make just so many tokens."""
    messages: list[dict] = []
    for problem in problems:
        longer = [*messages, *turns_of(problem)["messages"]]
        if len(llm.tokenizer.encode_chat(longer)) > tokens - 20:
            break
        messages = longer
    asked = "Go on"
    while len(llm.tokenizer.encode_chat([*messages, *as_chat(asked)])) < tokens:
        asked += " and"
    return [*messages, *as_chat(asked)]


def first_token(llm: mkd.Engine, prompt: object, **settings: object) -> tuple[float, mkd.Request]:
    """As a stream shows it. It must compile nothing."""
    compilations, began = llm.stats().compilations, time.perf_counter()
    events = llm.stream_events(prompt, **FIRST_TOKEN | settings)
    request, seconds = next(events).request, time.perf_counter() - began
    list(events)
    assert llm.stats().compilations == compilations
    return seconds, request


def warm(model: mkd.Model, **options: object) -> mkd.Engine:
    llm = mkd.Engine.from_model(model, **ONE_CONVERSATION | options)
    llm.warmup()
    return llm


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_stores(folder: Path, url: str, prompts: list[list[int]]) -> dict[str, list]:
    """In a new process, and each time in a new engine."""
    model, runs = mkd.Model.load(progress=False), defaultdict(list)
    for prompt in prompts:
        for name, store in (("folder, from disk", folder), ("folder", folder), ("Redis", url)):
            llm = warm(model, kv_store=store)
            if name == "folder, from disk":
                drop_from_page_cache(folder)
            seconds, request = first_token(llm, prompt)
            assert llm.stats().store_hit_tokens == TOKENS - 64
            runs[name].append((seconds, request.completion()))
            llm.flush()
    return runs


def by_tier(model: mkd.Model, prompts: list[list[int]], scratch: Path) -> dict[str, list[float]]:
    seconds, cold = defaultdict(list), []
    plain = warm(model, prefix_cache=False)
    with contextlib.closing(RedisStore(scratch)) as redis:
        redis.client.config_set("maxmemory", "2gb")
        tiered = warm(model, host_kv_memory="2GiB", kv_store=scratch / "store")
        to_redis = warm(model, kv_store=redis.location)
        for prompt in prompts:
            taken, request = first_token(plain, prompt)
            seconds["none"].append(taken)
            cold.append(request.completion())
            assert (
                tiered.generate(prompt, **FIRST_TOKEN) == to_redis.generate(prompt, **FIRST_TOKEN) == cold[-1]
            )
        to_redis.flush()
        for prompt, wanted in zip(prompts, cold, strict=True):
            for name in ("host memory", "pool"):
                tiered.flush()
                before = tiered.stats().host_hit_tokens
                taken, request = first_token(tiered, prompt)
                assert request.completion() == wanted and request.cached_tokens == TOKENS - 64
                assert tiered.stats().host_hit_tokens - before == (TOKENS - 64) * (name == "host memory")
                seconds[name].append(taken)
                seconds[f"{name}, second token"].append(request.token_times[1])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new:
            stored = new.submit(from_stores, scratch / "store", redis.location, prompts).result()
    for name, runs in stored.items():
        assert [completion for _, completion in runs] == cold
        seconds[name] = [taken for taken, _ in runs]
    return seconds


def peer(llama: Path, prompts: list[list[int]], scratch: Path) -> dict[str, list[float]]:
    """It keeps single tokens, and so computes one again where mkd computes a page."""
    seconds, folder = defaultdict(list), scratch / "slots"
    folder.mkdir()
    start = functools.partial(llama_server, llama, "Q5_K_M", f"-c 4608 --slot-save-path {folder}")

    def timed(name: str, client, prompt: list[int], restored: str | None = None) -> None:
        began = time.perf_counter()
        if restored:
            client.post("/slots/0?action=restore", json={"filename": restored}).raise_for_status()
        reply = client.post("/completion", json={"prompt": prompt, "n_predict": 1, "temperature": 0})
        seconds[name].append(time.perf_counter() - began)
        assert (reply.raise_for_status().json()["timings"]["prompt_n"] > 64) == (name == "none")

    with start() as client:
        for index, prompt in enumerate(prompts):
            timed("none", client, prompt)
            client.post("/slots/0?action=save", json={"filename": f"{index}.bin"}).raise_for_status()
        for prompt in prompts:
            timed("host memory", client, prompt)
            timed("pool", client, prompt)
    for index, prompt in enumerate(prompts):
        for name in ("folder, from disk", "folder"):
            with start() as client:
                if name == "folder, from disk":
                    drop_from_page_cache(folder)
                timed(name, client, prompt, f"{index}.bin")
    return seconds


def writing(model: mkd.Model, prompt: list[int], scratch: Path) -> dict[str, dict[str, list[float]]]:
    """New prompts, while another request decodes. The pool is full, so each page also displaces one."""
    small = {"prefill_kv_memory": "36MiB", "max_context": 768}
    engines = {
        "no cache": warm(model, prefix_cache=False, **small),
        "both tiers": warm(
            model, host_kv_memory="256MiB", kv_store=scratch / "written", kv_store_size="256MiB", **small
        ),
    }
    figures = {name: defaultdict(list) for name in engines}
    for pair in range(-2, WRITE_PAIRS):
        for name in list(engines)[:: 1 if pair % 2 else -1]:
            llm, salt = engines[name], secrets.token_hex()
            decoding = llm.submit(prompt[:16], max_tokens=24, ignore_eos=True)
            while len(decoding.token_ids) < 3:
                llm.step()
            began, own = time.process_time(), tier_threads_seconds()
            request = llm.submit(prompt[:WRITTEN_TOKENS], max_tokens=1, cache_salt=salt)
            llm.wait(request)
            cpu, during = time.process_time() - began, len(decoding.token_ids)
            llm.wait(decoding)
            llm.flush()
            if pair >= 0:
                gaps = np.diff(decoding.token_times)
                figures[name]["prefill_s"].append(request.token_times[0])
                figures[name]["cpu_s"].append(cpu)
                figures[name]["tier_threads_cpu_s"].append(tier_threads_seconds() - own)
                figures[name]["longest_gap_s"].append(gaps.max())
                figures[name]["later_gap_s"].append(gaps[during:].mean())
    stats = engines["both tiers"].stats()
    assert stats.host_kv_bytes and not stats.unstored_pages
    return figures


def tier_threads_seconds() -> float:
    threads = [one for one in threading.enumerate() if one.name.startswith(("mkd-copy", "mkd-store-write"))]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in threads)


def next_turn(model: mkd.Model, problems: list[dict]) -> dict[str, list[float]]:
    """Each is a quarter of a page longer than the last, since a short last page is computed again."""
    engines = {"off": warm(model), "on": warm(model, prefill_replies=True)}
    seconds = defaultdict(list)
    for index in range(4):
        messages = conversation(engines["on"], problems[50 * index :], 512 + 16 * index)
        answers = " ".join(problem["answer"] for problem in problems[500 + 9 * index :][:9])
        forced = engines["on"].tokenize(answers, continuation=True)[:REPLY]
        for name, llm in engines.items():
            reply = llm.wait(llm.submit(messages, forced=forced, max_tokens=REPLY))
            while llm.has_idle_work:
                began = time.perf_counter()
                llm.step()
                seconds["idle step"].append(time.perf_counter() - began)
            taken, _ = first_token(llm, [*messages, reply.message, *as_chat("Are you sure? Check it again.")])
            seconds[name].append(taken)
    return seconds


def main(data: Path, llama: Path) -> None:
    model, problems = mkd.Model.load(), rows(data / "gsm8k_test.jsonl")
    llm = mkd.Engine.from_model(model, **ONE_CONVERSATION)
    prompts = [llm.tokenize(conversation(llm, problems[100 * n :], TOKENS)) for n in range(REPEATS)]
    assert set(map(len, prompts)) == {TOKENS}
    result = {"tokens": TOKENS, "reply_tokens": REPLY, "written_tokens": WRITTEN_TOKENS}
    with tempfile.TemporaryDirectory(dir=".") as name:
        scratch = Path(name).resolve()
        parts = {
            "first_token_s": lambda: by_tier(model, prompts, scratch),
            "peer_first_token_s": lambda: peer(llama, prompts, scratch),
            "writing": lambda: writing(model, prompts[0], scratch),
            "next_turn_s": lambda: next_turn(model, problems),
        }
        for part, measure in parts.items():
            result[part] = measure()
            say(f"{part}: {json.dumps(result[part])}")
    print(json.dumps(result | {"machine": machine.describe()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
