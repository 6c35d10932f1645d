"""What a small call and /health wait beside each hostile client: python hostile.py MODEL.

The model gives only its tokenizer and template. Each client meets a server of its own, on loopback.
"""

import contextlib
import http.client
import json
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from served import Server, served

from mkd.bench import machine
from mkd.checkpoint.files import Location, copy_metadata

TINY = Path(__file__).parents[1] / "tests/reference/tiny/granitemoe"
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "hi"}]
MANY = {"messages": HI, "n": 256, "max_tokens": 200, "ignore_eos": True}
LARGE = MANY | {"logprobs": True, "top_logprobs": 20}


def tiny_with_the_tokenizer_of(model: str, folder: Path) -> Path:
    source = Location(model).folder
    copy_metadata(source, folder)
    vocab = json.loads((source / "config.json").read_text())["vocab_size"]
    config = json.loads((TINY / "config.json").read_text())
    tensors = safetensors.numpy.load_file(TINY / "model.safetensors")
    rng = np.random.default_rng(0)
    for name, array in tensors.items():
        if len(array) == config["vocab_size"]:
            tensors[name] = (rng.normal(size=(vocab, array.shape[1])) * 0.2).astype(array.dtype)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(config | {"vocab_size": vocab, "max_position_embeddings": 8192})
    )
    return folder


def call(server: Server, path: str, body: dict | None = None) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=900)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body).encode())
        reply = connection.getresponse()
        while reply.read(1 << 20):
            pass
        return reply.status


def post_and_read_nothing(server: Server, data: bytes) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port))
    with contextlib.suppress(OSError):  # it may be refused before it is whole
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
    return connection


def flood(variables: dict) -> Callable[[Server], None]:
    data = json.dumps({"messages": HI, "chat_template_kwargs": variables}).encode()

    def client(server: Server) -> None:
        for _ in range(4):
            with contextlib.ExitStack() as connections:
                for _ in range(6):
                    connections.enter_context(post_and_read_nothing(server, data))
                time.sleep(2)

    return client


def unread(server: Server) -> None:
    with post_and_read_nothing(server, json.dumps(LARGE | {"stream": True}).encode()):
        time.sleep(20)


def schemas(server: Server) -> None:
    for length in range(200, 204):
        schema = {"type": "string", "pattern": f"^([a-z]+ ){{{length}}}$"}
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        call(server, CHAT, {"messages": HI, "n": 64, "max_tokens": 16, "response_format": form})


CLIENTS: dict[str, Callable[[Server], object]] = {
    "None": lambda server: time.sleep(5),
    "Six at a time send a 2 MB template variable": flood({"documents": "a" * 2_000_000}),
    "Six at a time send 100,000 empty documents": flood({"documents": [{}] * 100_000}),
    "256 choices of 200 tokens": lambda server: call(server, CHAT, MANY),
    "The same with 20 alternatives a token": lambda server: call(server, CHAT, LARGE),
    "The same, streamed and never read": unread,
    "64 choices under each of four long patterns": schemas,
}


def resident_mib(server: Server, field: str) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) >> 10


def beside(client: Callable[[Server], object], server: Server) -> dict:
    probes = {"health": ("/health", None), "small_call": (CHAT, {"messages": HI, "max_tokens": 2})}
    call(server, *probes["small_call"])
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # the peak so far is compilation's
    before, waits = resident_mib(server, "VmRSS"), {name: list[float]() for name in probes}
    (hostile := threading.Thread(target=client, args=(server,))).start()
    while hostile.is_alive():
        for name, probe in probes.items():
            began = time.perf_counter()
            if (status := call(server, *probe)) != 200:
                sys.exit(f"{name} got status {status}")
            waits[name].append(time.perf_counter() - began)
        time.sleep(0.1)
    growth = resident_mib(server, "VmHWM") - before
    server.process.send_signal(signal.SIGTERM)
    if server.process.wait(60) or "Traceback" in server.log.read_text():
        sys.exit(server.log.read_text())
    seconds = {
        name: {"median": np.median(some), "max": max(some), "calls": len(some)}
        for name, some in waits.items()
    }
    return seconds | {"growth_mib": growth}


def main(model: str) -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny_with_the_tokenizer_of(model, Path(scratch))
        for name, client in CLIENTS.items():
            with served(folder, "--max-batch=16", "--client-timeout=10") as server:
                rows[name] = beside(client, server)
            print(name, rows[name], file=sys.stderr)
    print(json.dumps({"rows": rows, "machine": machine.describe()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
