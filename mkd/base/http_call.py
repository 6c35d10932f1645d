"""One HTTP call with a JSON body. No proxy or redirect is followed, so a key goes only where it was sent."""

import contextlib
import functools
import os
import re
import ssl
from typing import Any

import httpx


def key_from_environment() -> str:
    """A server takes every line of MKD_API_KEY, and a client sends the first."""
    return os.environ.get("MKD_API_KEY", "").strip().partition("\n")[0].strip()


def http_call(
    url: str, body: Any, api_key: str | None, timeout: float
) -> contextlib.AbstractContextManager[httpx.Response]:
    """A GET if there is no body. `timeout` bounds each silence, and leaving the block hangs up."""
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    return _client().stream(
        "GET" if body is None else "POST", url, json=body, headers=headers, timeout=timeout
    )


def reason(error: Exception) -> str:
    """Why a call failed, without the number that the system gives it."""
    return re.sub(r"^\[Errno -?\d+\] ", "", str(error))


@functools.cache
def _client() -> httpx.Client:
    """Each call has a connection of its own. Given a transport, httpx takes no proxy from the environment."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(transport=httpx.HTTPTransport(verify=ssl.create_default_context(), limits=limits))
