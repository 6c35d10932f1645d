"""Two real prefill processes and a decode engine on loopback, under load, while things go wrong.

CI runs this on a tiny model. The long run, which also watches memory:

    python -m tests.cluster HuggingFaceTB/SmolLM2-135M-Instruct --requests 5000
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import tempfile
import threading
import time
import tomllib
from pathlib import Path
from unittest import mock

import psutil

import mkd
from mkd.bench import machine
from mkd.remote.transfer import Transfer
from tests.models import random_prompt
from tests.serving import serving, wait_until

TIMEOUT, KEY, CONCURRENCY = 4, "sesame", 6
SETTINGS = [{}, {"temperature": 1.0, "top_p": 0.9, "top_k": 40, "seed": -7}, {"forced": [3, 1]}]


class Cluster:
    """`settings` is TOML for all three processes. Every output is compared with a single process's."""

    def __init__(self, stack, model, settings, *prefill_flags):
        self._stack, self._model, self._settings, self._flags = stack, model, settings, prefill_flags
        self.options = tomllib.loads(settings) | {"progress": False}
        self.servers = [self._start(0), self._start(0)]
        self.urls = [server.url for server in self.servers]
        self.llm = self.decode_engine()
        self.llm.warmup()
        self.alone = mkd.Engine.load(model, overlap=False, **self.options | {"max_batch": 1})
        page = self.llm.sizes.page_size
        lengths = [1, page - 1, page, page + 1, 2 * page + 3, 5 * page + 1]
        self.jobs = [
            (random_prompt(n % 4, length), SETTINGS[n % 3] | {"max_tokens": 2 + n % 4, "ignore_eos": True})
            for n, length in enumerate(lengths * 2)
        ]
        self._wanted = [self.alone.wait(self.alone.submit(prompt, **asked)) for prompt, asked in self.jobs]
        self._dice, self._live = random.Random(0), {}
        self.tally = collections.Counter()

    def decode_engine(self, **changes):
        remote = {"prefill_urls": self.urls, "prefill_timeout": TIMEOUT, "prefill_api_key": KEY}
        return mkd.Engine.load(self._model, **self.options | remote | changes)

    def _start(self, port):
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        flags = "--role=prefill", f"--port={port}", f"--api-key={KEY}", "--warmup", *self._flags
        return self._stack.enter_context(serving(self._model, *flags, folder=folder, settings=self._settings))

    def restart(self, index):
        old = self.servers[index]
        old.process.kill()
        old.process.wait()
        self.servers[index] = self._start(old.url.rpartition(":")[2])

    def submit(self, job=None, **more):
        job = self._dice.randrange(len(self.jobs)) if job is None else job
        prompt, asked = self.jobs[job]
        salt = str(self._dice.randrange(4))  # so that some prompts hit a prefix cache and some miss
        request = self.llm.submit(prompt, **asked | {"cache_salt": salt} | more)
        self._live[request] = self._wanted[job]
        return request

    def step(self):
        self.llm.step()
        for request in [request for request in self._live if request.finish_reason]:
            wanted, count = self._live.pop(request), len(request.token_ids)
            assert (request.token_ids, request.logprobs) == (
                wanted.token_ids[:count],
                wanted.logprobs[:count],
            )
            assert (request.finish_reason == "length") == (count == len(wanted.token_ids))
            self.tally[request.finish_reason] += 1

    def run(self, requests, until=lambda: True, cancel_share=0.0):
        """At least so many, with the engine kept busy, and then all are let finish. None may fail."""
        aborted, submitted = self.tally["aborted"], 0
        while submitted < requests or not until():
            while len(self._live) < CONCURRENCY:
                self.submit()
                submitted += 1
            if self._dice.random() < cancel_share:
                self.llm.cancel(self._dice.choice(list(self._live)))
            self.step()
        self.drain()
        assert self.tally["aborted"] == aborted

    def drain(self):
        while self._live:
            self.step()

    def assert_no_leaks(self):
        assert self.llm.stats().pages_in_use == 0
        wait_until(lambda: not [thread for thread in threading.enumerate() if thread.name == "mkd-prefill"])
        names = "mkd_pages_in_use", "mkd_open_handoffs", "mkd_running", "mkd_waiting"
        for server in self.servers:
            wait_until(lambda server=server: not any(map(server.metrics(KEY).get, names)), 3 * TIMEOUT)

    def prefilled_by(self, index):
        return self.servers[index].metrics(KEY)["mkd_generated_tokens_total"]

    def run_until_both_serve(self):
        before = [self.prefilled_by(index) for index in range(2)]
        self.run(12, until=lambda: all(self.prefilled_by(index) > before[index] for index in range(2)))

    @contextlib.contextmanager
    def at_the_next_transfer_from(self, index, action):
        """The process is frozen before the pull starts, so the pull is under way when `action` comes."""
        process, has_struck, pull = self.servers[index].process, threading.Event(), Transfer.pull
        ports = {
            one.laddr.port for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"
        }

        def struck(transfer, address, id, shapes, seconds):
            if shapes and int(address.rpartition(":")[2]) in ports and not has_struck.is_set():
                has_struck.set()
                process.send_signal(signal.SIGSTOP)
                threading.Timer(0.2, action, [process]).start()
            return pull(transfer, address, id, shapes, seconds)

        with mock.patch.object(Transfer, "pull", struck):
            yield has_struck.is_set

    # What goes wrong. Each leaves both processes running.

    def kill_in_mid_transfer(self):
        with self.at_the_next_transfer_from(0, lambda process: process.kill()) as has_struck:
            self.run(12, until=has_struck)
        self.run(12)
        self.restart(0)

    def freeze(self):
        with self.at_the_next_transfer_from(1, lambda process: None) as has_struck:
            self.run(12, until=has_struck)
        self.run(12)
        self.servers[1].process.send_signal(signal.SIGCONT)

    def damage_bytes(self):
        failed = self.llm.stats().failed_prefills
        while self.llm.stats().failed_prefills == failed:
            for _ in range(CONCURRENCY):
                self.submit(cache_salt=f"damage in process {self.servers[0].process.pid} {time.time()}")
            self.run(CONCURRENCY)

    def cancel_at_each_stage(self):
        for is_there in (
            lambda request: True,
            lambda request: self.llm._stages.state_of(request).holding,
            lambda request: request.id in self.llm._stages.decoding,
        ):
            request = self.submit(11, cache_salt=str(time.time()))
            while not is_there(request):
                self.step()
            self.llm.cancel(request)
            assert request.finish_reason == "cancelled"

        def cancel_and_thaw(process):
            for request in list(self._live):
                self.llm.cancel(request)
            process.send_signal(signal.SIGCONT)

        with self.at_the_next_transfer_from(0, cancel_and_thaw) as has_struck:
            self.run(6, until=has_struck)
        self.run(40, cancel_share=0.1)

    def resident_bytes(self):
        pids = {"decode": os.getpid()} | {
            f"prefill {n}": one.process.pid for n, one in enumerate(self.servers)
        }
        return {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}


TROUBLES = ("kill_in_mid_transfer", "freeze", "damage_bytes", "cancel_at_each_stage")


def main(model, requests):
    # Small pools, so that every page has been touched by the first reading of memory.
    settings = 'page_size = 8\nmax_context = 96\nmax_batch = 8\nkv_memory = "16MiB"\nprefill_chunk = 64\n'
    with contextlib.ExitStack() as stack:
        cluster, troubles = Cluster(stack, model, settings), {}
        for trouble in TROUBLES:
            cluster.run_until_both_serve()
            cluster.tally = collections.Counter()
            failed = cluster.llm.stats().failed_prefills
            getattr(cluster, trouble)()
            cluster.assert_no_leaks()
            failed = cluster.llm.stats().failed_prefills - failed
            troubles[trouble] = {"ended": cluster.tally, "failed_attempts": failed}
        cluster.run_until_both_serve()
        cluster.tally, memory = collections.Counter(), {}
        for _ in range(10):
            cluster.run(requests // 10, cancel_share=0.02)
            cluster.assert_no_leaks()
            memory[cluster.tally.total()] = cluster.resident_bytes()
    result = {"model": model, "timeout_s": TIMEOUT, "troubles": troubles, "ended": cluster.tally}
    print(json.dumps(result | {"resident_bytes": memory, "machine": machine.describe()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    main(**vars(parser.parse_args()))
