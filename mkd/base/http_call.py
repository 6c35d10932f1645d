"""One HTTP call with a JSON body. No proxy or redirect is followed, so a key goes only where it was sent."""

import contextlib
import http.client
import json
import urllib.parse
from collections.abc import Iterator
from typing import Any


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
