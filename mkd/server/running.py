"""Listening, and stopping."""

import signal
import socket

import uvicorn

from mkd.engine import Engine
from mkd.errors import OptionError
from mkd.server.app import create_app

DEFAULT_MAX_BODY = 8 << 20


def bind(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a taken port is refused at once. Nothing connects yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(
    llm: Engine,
    model: str,
    api_key: str | None = None,
    max_body: int = DEFAULT_MAX_BODY,
    drain_seconds: int | None = None,
) -> uvicorn.Server:
    if llm.decode_weights.setup.mesh.is_multi_process:
        raise OptionError("mkd serve runs in one process, and this mesh spans several")
    app = create_app(llm, model, api_key, max_body)
    # No access log: a careless client's URL could hold a prompt or a key.
    settings = uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_graceful_shutdown=drain_seconds
    )
    return uvicorn.Server(settings)


def drain_on_sigterm(server: uvicorn.Server) -> None:
    """uvicorn raises the signal again once it has drained, which would make a clean stop look like a kill."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
