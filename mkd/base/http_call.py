"""One HTTP call with a JSON body. No proxy or redirect is followed, so a key goes only where it was sent."""

import contextlib
import http.client
import json
import os
import urllib.parse
from collections.abc import Iterator
from typing import Any


def key_from_environment() -> str:
    """A server takes every line of MKD_API_KEY, and a client sends the first."""
    return os.environ.get("MKD_API_KEY", "").strip().partition("\n")[0].strip()


@contextlib.contextmanager
def http_call(url: str, body: Any, api_key: str | None, timeout: float) -> Iterator[http.client.HTTPResponse]:
    """A GET if there is no body. `timeout` bounds each silence, and leaving the block hangs up."""
    parts, headers = urllib.parse.urlsplit(url), {"Content-Type": b"application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}".encode()
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    with contextlib.closing(kind(parts.netloc, timeout=timeout)) as connection:
        connection.request(method, parts.path, data, headers)
        with connection.getresponse() as reply:
            yield reply
