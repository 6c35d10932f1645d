"""A real `mkd serve` process, whose engine breaks on request: a `cache_salt` names the fault to inject."""

import contextlib
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai

import mkd
from mkd import cli
from mkd.server.prefill import Offers

SETTINGS = "page_size = 8\nmax_context = 96\nmax_batch = 8\nprefill_chunk = 16\n"


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log

    def client(self, kind=openai.OpenAI, api_key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=120)

    def call(self, path, body=None, key=None):
        """The status and the text of a plain HTTP call."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {key}")] if key else []
        try:
            with opener.open(self.url + path, body, timeout=120) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self, key=None):
        lines = (
            line.rsplit(" ", 1) for line in self.call("/metrics", key=key)[1].splitlines() if line[0] != "#"
        )
        return {name: float(value) for name, value in lines}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serving(model, *flags, folder=None, settings=SETTINGS):
    log, config = (folder or model) / "server.log", (folder or model) / "server.toml"
    config.write_text(settings)
    command = [
        sys.executable,
        "-m",
        "tests.serving",
        "serve",
        model,
        "--port=0",
        "--name=tiny",
        "--no-warmup",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--config", config, *flags],
            stdout=output,
            stderr=output,
            cwd=Path(__file__).parents[1],
            # With as many devices as the tests have, it can use their compilations.
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        )
    try:
        listening = re.compile(r"^(?:serving|prefilling) \S+ at (http://[^/\s]+).*\n", re.MULTILINE)
        wait_until(lambda: listening.search(log.read_text()) or process.poll() is not None, 600)
        assert process.poll() is None, log.read_text()
        yield Server(process, listening.search(log.read_text())[1], log)
    finally:
        process.kill()
        process.wait()


def _step_with_sabotage(llm, step=mkd.Engine.step_events):
    for request in [state.request for state in llm._stages.decoding.values()]:
        order = request.settings.cache_salt
        if order == "slow":
            time.sleep(0.03)
        elif order == "crash":
            raise RuntimeError("the test call for a crash")
        elif order in mkd.faults.KINDS and len(request.token_ids) >= 3:
            with contextlib.suppress(mkd.RequestError):  # it cannot take effect yet
                mkd.faults.inject(llm, request, order)
    return step(llm)


def _offer_with_sabotage(offers, call, offer=Offers._offer):
    """One bit changes after the checksum was taken."""
    salt = call.request.settings.cache_salt  # each server has put its API key's word before it
    if "damage everywhere" in salt or f"damage in process {os.getpid()} " in salt:
        parts = call.request.export.result.payloads
        payload, checksum = parts[0]
        parts[0] = payload.at[100].set(payload[100] ^ 1), checksum
    return offer(offers, call)


if __name__ == "__main__":
    Offers._offer = _offer_with_sabotage
    mkd.Engine.step_events = _step_with_sabotage
    sys.exit(cli.main())
