"""Records in Redis or Valkey, through that server's own client. The server decides what to evict."""

import importlib
import urllib.parse
from collections.abc import Sequence

from mkd.errors import OptionError, needing_extra

# Each scheme's client, which is also the name of its extra. The two have one interface.
CLIENTS = {"redis": "redis", "rediss": "redis", "unix": "redis", "valkey": "valkey", "valkeys": "valkey"}
_PREFIX = "mkd:"


def without_secrets(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class RedisServer:
    """Any thread may call it."""

    def __init__(self, url: str, timeout: float) -> None:
        self.place = without_secrets(url)
        name = CLIENTS[urllib.parse.urlsplit(url).scheme]
        with needing_extra(name):
            library = importlib.import_module(name)
        self._refusal = library.ResponseError
        try:
            self._client = library.from_url(url, socket_timeout=timeout, socket_connect_timeout=timeout)
            self._client.ping()
        except Exception as error:  # the client's own, or a bad option in the URL
            raise OptionError(f"cannot use {self.place} as kv_store: {error}") from None

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Which of them are here. Unlike EXISTS, this counts as a use."""
        pipeline = self._client.pipeline(transaction=False)
        for name in reversed(names):
            pipeline.touch(_PREFIX + name)
        return [bool(count) for count in reversed(pipeline.execute())]

    def read(self, name: str, most: int) -> bytes | None:
        try:
            return self._client.getrange(_PREFIX + name, 0, most - 1) or None
        except self._refusal as error:
            if "WRONGTYPE" in str(error):
                return b""  # which is damage, and will be written over
            raise

    def write(self, name: str, record: bytes) -> None:
        self._client.set(_PREFIX + name, record)
