"""Models on the hub, which is a server of the tests' own that fails in one way or another."""

import contextlib
import http.server
import json
import shutil
import socket
import threading

import pytest

import mkd
from mkd.checkpoint.files import Location
from tests.models import TINY

NAME, COMMIT = "example/model", "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        behaviour, finished = self.server.behaviour, self.server.finished
        if isinstance(behaviour, int):
            self.send_error(behaviour)
        elif behaviour == "slow":  # each byte comes well within any limit on one read
            self.send_response(200)
            self.end_headers()
            while not finished.wait(0.02):
                self.wfile.write(b" ")
        elif behaviour == "silent after naming a commit" and "/tree/" not in self.path:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": NAME, "sha": "b" * 40}).encode())
        else:
            finished.wait()
            self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(behaviour):
            if behaviour == "refused":
                listener = stack.enter_context(socket.socket())
                listener.bind(("127.0.0.1", 0))
            else:
                server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub))
                server.behaviour, server.finished, listener = behaviour, threading.Event(), server.socket
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                stack.callback(server.shutdown)
                stack.callback(server.finished.set)
            endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
            monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
            if not isinstance(behaviour, int):
                monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.3)

        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield start


@pytest.mark.parametrize("behaviour", ["silent", "slow", "silent after naming a commit", "refused", 503, 429])
@pytest.mark.parametrize("name", [NAME, f"{NAME}@{COMMIT}"])
def test_a_cached_model_opens_whatever_the_hub_does(hub, tmp_path, behaviour, name):
    snapshot = shutil.copytree(TINY / "granitemoe", tmp_path / "models--example--model/snapshots" / COMMIT)
    (branch := snapshot.parents[1] / "refs/main").parent.mkdir()
    branch.write_text(COMMIT)
    hub(behaviour)
    location = Location(name)
    assert (location.commit, location.weight_files()) == (COMMIT, [snapshot / "model.safetensors"])


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ("silent", "not cached and the Hugging Face hub does not answer"),
        (403, "the hub answered HTTP 403"),
        (404, "the hub answered HTTP 404"),
    ],
)
def test_with_no_copy_the_hubs_failure_is_named(hub, behaviour, message):
    hub(behaviour)
    with pytest.raises(mkd.CheckpointError, match=message):
        mkd.Engine.load(NAME)


def test_no_network_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(mkd.CheckpointError, match="not cached and the Hugging Face hub cannot be reached"):
        mkd.Engine.load("example/never-downloaded")
