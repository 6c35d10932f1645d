"""Listening, and stopping."""

import asyncio
import signal
import socket

import uvicorn

from mkd.engine import Engine
from mkd.errors import OptionError
from mkd.server.app import ServerOptions, create_app
from mkd.server.engine_thread import EngineThread
from mkd.server.errors import ApiError

_SECONDS_TO_TAKE_AN_ERROR = 2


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


class _Server(uvicorn.Server):
    """A server that gives its clients an error at the drain's deadline, where uvicorn would just cancel."""

    def __init__(self, config: uvicorn.Config, engine: EngineThread, drain_seconds: int | None) -> None:
        super().__init__(config)
        self._engine, self._drain_seconds = engine, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain_seconds is not None:
            error = ApiError(503, "the server is shutting down; try again", "shutting_down")
            loop = asyncio.get_running_loop()
            loop.call_later(self._drain_seconds, self._engine.fail_all, error)
            loop.call_later(self._drain_seconds + _SECONDS_TO_TAKE_AN_ERROR, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def create_server(
    llm: Engine, model: str, options: ServerOptions | None = None, drain_seconds: int | None = None
) -> uvicorn.Server:
    if llm.decode_weights.setup.mesh.is_multi_process:
        raise OptionError("mkd serve runs in one process, and this mesh spans several")
    engine = EngineThread(llm)
    app = create_app(llm, engine, model, options or ServerOptions())
    # No access log: a careless client's URL could hold a prompt or a key.
    return _Server(uvicorn.Config(app, log_level="warning", access_log=False), engine, drain_seconds)


def drain_on_sigterm(server: uvicorn.Server) -> None:
    """uvicorn raises the signal again once it has drained, which would make a clean stop look like a kill."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
