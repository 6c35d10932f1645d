"""An engine with a small pool, host memory and a store, under load, while the store goes wrong.

Every output is compared with that of an engine with no cache. CI runs each trouble once. The long run:

    python -m tests.store_soak --requests 5000
"""

import argparse
import collections
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

import mkd
from mkd.bench import machine
from mkd.tiers import store as store_module
from mkd.tiers.folder import Folder
from mkd.tiers.redis_server import RedisServer
from tests.models import PAGE, random_prompt, same_output, tiny
from tests.serving import wait_until
from tests.stores import STORES

FAMILY = "glm_moe_dsa"  # which has latents and index keys
TIMEOUT, REST, CONCURRENCY, CONVERSATIONS = 0.5, 0.2, 4, 24
POOL, HOST_BYTES, FOLDER_BYTES = "256KiB", 128 << 10, 2 << 20
ASKED = {"max_tokens": 3, "ignore_eos": True}


def engine(location):
    size = {} if "://" in location else {"kv_store_size": FOLDER_BYTES}
    tiers = {"host_kv_memory": HOST_BYTES, "kv_store": location, "kv_store_timeout": TIMEOUT}
    return tiny(FAMILY, prefill_kv_memory=POOL, max_batch=CONCURRENCY, progress=False, **tiers, **size)


class Soak:
    def __init__(self, store):
        self.store, self.llm, self._dice = store, engine(store.location), random.Random(0)
        no_tiers = dict.fromkeys(["host_kv_memory", "kv_store", "kv_store_size"])
        alone = mkd.Engine.from_model(self.llm.model, **self.llm.options | no_tiers | {"prefix_cache": False})
        self._prompts = [
            random_prompt(n, 90)[: 4 * PAGE + 3 + 14 * turn]
            for n in range(CONVERSATIONS)
            for turn in range(4)
        ]
        self._wanted = alone.generate(self._prompts, **ASKED)
        self.longest_wait, self.most_bytes = 0.0, collections.Counter()
        self.run(2 * len(self._prompts))  # which compiles
        self.longest_wait = 0.0

    def run(self, requests, can_measure=True):
        """Returns what was added to each count."""
        before, live = vars(self.llm.stats()), {}
        while requests or live:
            while requests and len(live) < CONCURRENCY:
                index, requests = self._dice.randrange(len(self._prompts)), requests - 1
                # Some are new to every tier, so that pages go on being written and evicted.
                salt = str(self._dice.random()) if self._dice.random() < 0.2 else ""
                live[self.llm.submit(self._prompts[index], cache_salt=salt, **ASKED)] = self._wanted[index]
            for request in self.llm.step():
                assert same_output(request, live.pop(request)) and not request.faults
                self.longest_wait = max(self.longest_wait, request.token_times[0])
                self.most_bytes |= {"host": self.llm.stats().host_kv_bytes}
                if can_measure:
                    self.most_bytes |= {"store": self.store.bytes_used()}
        self.llm.flush()
        assert self.most_bytes["host"] <= HOST_BYTES and self.llm.stats().pages_in_use == 0
        assert "://" in self.store.location or self.most_bytes["store"] <= FOLDER_BYTES
        return collections.Counter(
            {name: count - before[name] for name, count in vars(self.llm.stats()).items()}
        )

    def run_until_the_store_serves(self):
        wait_until(lambda: self.run(24)["store_hit_tokens"], 60)

    def _edit(self, change):
        for name in self.store.names():
            self.store.put(name, change(bytearray(self.store.get(name))))
        counts = self.run(48)
        assert counts["damaged_pages"]
        return counts

    # What goes wrong. Each leaves the store working.

    def flip_bytes(self):
        def flipped(record):
            record[self._dice.randrange(len(record))] ^= 1 << self._dice.randrange(8)
            return bytes(record)

        return self._edit(flipped)

    def cut_short(self):
        return self._edit(lambda record: bytes(record[: self._dice.randrange(1, len(record))]))

    def swap_records(self):
        records = [self.store.get(name) for name in self.store.names()]
        return self._edit(lambda _: records.pop())

    def flush(self):
        self.store.flush()
        return self.run(48)

    def fill_the_disk(self):
        with self.store.full():
            counts = self.run(48, can_measure=False)
        assert counts["unstored_pages"] and counts["store_failures"]
        return counts

    def freeze(self):
        with self.store.frozen():
            counts = self.run(48, can_measure=False)
        assert counts["store_failures"]
        return counts

    def kill(self):
        with self.store.killed():
            counts = self.run(48, can_measure=False)
        assert counts["store_failures"] and not counts["store_hit_tokens"]
        return counts

    def kill_a_writer(self):
        """Another process, with half of a record written. In a folder it also holds the lock."""
        command = [sys.executable, "-m", "tests.store_soak", "--stall-writing-to", self.store.location]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as writer:
            try:
                assert writer.stdout.readline() == b"stalled\n"
                counts = self.run(24)
            finally:
                writer.kill()
        time.sleep(REST)
        after = self.run(24)
        assert not (after["unstored_pages"] or after["damaged_pages"])
        return counts + after


TROUBLES = (
    "flip_bytes",
    "cut_short",
    "swap_records",
    "flush",
    "fill_the_disk",
    "freeze",
    "kill",
    "kill_a_writer",
)


def stall_writing_to(location):
    def stall(*_):
        print("stalled", flush=True)
        time.sleep(600)

    def send_half(connection, command, *_, **__):
        whole = b"".join(command)
        connection._sock.sendall(whole[: len(whole) // 2])
        stall()

    def cut_and_stall(path, _):
        path.write_bytes(path.read_bytes()[:100])
        stall()

    if "://" in location:
        records = RedisServer(location, TIMEOUT)
        sender = mock.patch.object(
            records._client.connection_pool.connection_class, "send_packed_command", send_half
        )
    else:
        records = Folder(Path(location), FOLDER_BYTES, TIMEOUT)
        sender = mock.patch("os.replace", cut_and_stall)
    with sender:
        records.write("0" * 64, bytes(3000))


def short_rests():
    return mock.patch.object(store_module, "REST_SECONDS", REST)


def soak(kind, requests):
    shown = (
        "prefix_hit_tokens",
        "host_hit_tokens",
        "store_hit_tokens",
        "damaged_pages",
        "store_failures",
        "unstored_pages",
    )
    with (
        tempfile.TemporaryDirectory() as parent,
        contextlib.closing(STORES[kind](Path(parent))) as store,
        short_rests(),
    ):
        run, troubles, memory = Soak(store), {}, {}
        for trouble in TROUBLES:
            run.run_until_the_store_serves()
            run.longest_wait = 0.0
            counts = getattr(run, trouble)()
            troubles[trouble] = {name: counts[name] for name in shown} | {"longest_wait_s": run.longest_wait}
        run.run_until_the_store_serves()
        run.longest_wait, counts = 0.0, collections.Counter()
        for tenth in range(1, 11):
            counts += run.run(requests // 10)
            memory[tenth * (requests // 10)] = psutil.Process().memory_info().rss
    healthy = {name: counts[name] for name in shown} | {"longest_wait_s": run.longest_wait}
    return {"troubles": troubles, "healthy": healthy, "most_bytes": run.most_bytes, "resident_bytes": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--stall-writing-to", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.stall_writing_to:
        stall_writing_to(asked.stall_writing_to)
    limits = {"timeout_s": TIMEOUT, "host_bytes": HOST_BYTES, "folder_bytes": FOLDER_BYTES}
    by_store = {kind: soak(kind, asked.requests) for kind in ("folder", "redis")}
    print(
        json.dumps(
            {"requests": asked.requests, **limits, "by_store": by_store, "machine": machine.describe()}
        )
    )
