"""Arrays from one process to another by `jax.experimental.transfer`, which has no authentication."""

import datetime
import ipaddress
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

import jax

from mkd.errors import OptionError

_POLL_SECONDS = 0.001
# Arrays move in pieces of this size, which both ends must share. JAX sets aside 24 pieces of host memory, so
# its default of 256 MiB would take 6 GiB.
_PIECE_BYTES = 8 << 20


class Transfer:
    """Both ends listen, on two ports that the system picks: the sender connects back to send the bytes."""

    def __init__(self, host: str, device: Any) -> None:
        if jax.__version_info__ < (0, 11, 2):
            raise OptionError(f"prefill in another process needs JAX 0.11.2 or later, not {jax.__version__}")
        from jax.experimental import transfer

        try:
            address = resolve(host)
            if address.is_unspecified:
                raise OptionError(
                    f"transfer_host must be one address that the other process can reach, not {host}"
                )
            anywhere = f"[{address}]:0" if address.version == 6 else f"{address}:0"
            self._server = transfer.start_transfer_server(
                device.client, anywhere, [anywhere], transfer_size=_PIECE_BYTES
            )
        except (OSError, UnicodeError, jax.errors.JaxRuntimeError) as error:
            raise OptionError(f"cannot listen for transfers on {host}: {error}") from None
        self.address: str = self._server.address()
        self.is_loopback = address.is_loopback

    def offer(self, arrays: Sequence[jax.Array], seconds: float) -> int:
        """The id under which they can be pulled, once and for so long. Only its secrecy guards them."""
        id = secrets.randbits(63)
        self._server.await_pull(id, arrays, timeout=_in(seconds))
        return id

    def sweep(self) -> None:
        """Free the offers that have run out. JAX looks for them only when it is given another."""
        self.offer([], 0)

    def pull(
        self, address: str, id: int, shapes: Sequence[jax.ShapeDtypeStruct], seconds: float
    ) -> list[jax.Array]:
        """Raises TimeoutError or ConnectionError."""
        deadline = time.monotonic() + seconds
        try:
            # A connection that has failed once stays broken, and a new one costs under a millisecond.
            connection = self._server.connect(address)
            arrays = connection.pull(id, list(shapes), timeout=_in(seconds))
            # It is the sender that enforces that timeout, so a frozen one would keep us waiting for ever.
            while not all(array.is_ready() for array in arrays):
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
            return jax.block_until_ready(arrays)
        except jax.errors.JaxRuntimeError as error:
            raise ConnectionError(f"the transfer broke off ({str(error).splitlines()[0]})") from None


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def _in(seconds: float) -> datetime.datetime:
    # Local time would name two instants in the hour when clocks go back.
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
