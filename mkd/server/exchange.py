"""One call's traffic with its client. Whatever a client can make slow or large is bounded here.

Slow work leaves the event loop for one of three lanes, so that a small call never waits behind a large one,
and few threads compete with the engine for the interpreter.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from mkd.server.errors import ApiError

_Result = TypeVar("_Result")
_SMALL_BODY, _LARGE_BODIES, _SLICE_CHARACTERS = 64 << 10, 8, 32 << 10


class Traffic:
    """What all calls share. It belongs to the event loop."""

    def __init__(self, max_body: int, patience: float) -> None:
        """A client has `patience` seconds to send its body, and then to take each part of its reply."""
        self.max_body, self.patience = max_body, patience
        self.room_for_bodies = _LARGE_BODIES * max_body
        self.watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self.quick, self.slow, self.writing = (
            ThreadPoolExecutor(1, f"mkd-{name}") for name in ("quick", "slow", "writing")
        )

    def close(self) -> None:
        for lane in (self.quick, self.slow, self.writing):
            lane.shutdown(wait=False, cancel_futures=True)

    async def slices(self, parts: Iterator[str]) -> AsyncGenerator[str, None]:
        """A long text, made only as fast as it is taken."""
        while text := await asyncio.get_running_loop().run_in_executor(self.writing, _take_a_slice, parts):
            yield text


class Exchange:
    """One call's connection: it reads the body, streams the response, and sees the client leave."""

    def __init__(self, http: Request, traffic: Traffic) -> None:
        self._http, self._traffic = http, traffic
        self._is_large = False

    @contextlib.asynccontextmanager
    async def body(self) -> AsyncIterator[bytes]:
        """While it is held, a large body counts against the room that all share."""
        traffic, parts, size, counted = self._traffic, [], 0, 0
        too_large = ApiError(413, f"the body is over the limit of {traffic.max_body} bytes", "body_too_large")
        if int(self._http.headers.get("content-length", 0)) > traffic.max_body:
            raise too_large
        try:
            try:
                async with asyncio.timeout(traffic.patience):
                    async for part in self._http.stream():
                        parts.append(part)
                        if (size := size + len(part)) > traffic.max_body:
                            raise too_large
                        if size > _SMALL_BODY:
                            traffic.room_for_bodies -= size - counted
                            counted, self._is_large = size, True
                            if traffic.room_for_bodies < 0:
                                raise ApiError(
                                    429, "too many large calls are waiting; try again later", "queue_full"
                                )
            except TimeoutError:
                raise ApiError(408, f"the body did not arrive within {traffic.patience:g} s") from None
            self._end = asyncio.create_task(self._until_disconnected())
            traffic.watchers.add(self._end)
            self._end.add_done_callback(traffic.watchers.discard)
            parts[:] = [b"".join(parts)]
            yield parts.pop()
        finally:
            traffic.room_for_bodies += counted

    async def work(self, function: Callable[..., _Result], *arguments: Any, is_slow: bool = False) -> _Result:
        """Off the event loop. If the client leaves before its turn, it is never done."""
        lane: Executor = self._traffic.slow if is_slow or self._is_large else self._traffic.quick
        result = asyncio.get_running_loop().run_in_executor(lane, function, *arguments)
        await asyncio.wait(
            list[asyncio.Future[Any]]([result, self._end]), return_when=asyncio.FIRST_COMPLETED
        )
        if result.cancel():
            raise ClientDisconnect
        return result.result()

    def when_over(self, action: Callable[[], None]) -> None:
        self._end.add_done_callback(lambda _: action())

    def streamed(self, parts: AsyncGenerator[str, None], media_type: str) -> StreamingResponse:
        return _Streamed(parts, media_type, self._end, self._traffic.patience)

    async def _until_disconnected(self) -> None:
        # ASGI reports a disconnect at the end of a reply too, so this covers every way out.
        while (await self._http.receive())["type"] != "http.disconnect":
            pass


class _Streamed(StreamingResponse):
    """A response that stops as soon as its client leaves, or has taken nothing for too long."""

    def __init__(
        self, parts: AsyncGenerator[str, None], media_type: str, end: asyncio.Task[None], patience: float
    ) -> None:
        super().__init__(parts, media_type=media_type)
        self._parts, self._end, self._patience = parts, end, patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(self._patience):
                await send(message)

        sending = asyncio.create_task(self.stream_response(send_in_time))
        try:
            await asyncio.wait([sending, self._end], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._end.cancel()
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError, TimeoutError, OSError):
                await sending
            await self._parts.aclose()


def _take_a_slice(parts: Iterator[str]) -> str:
    taken, length = [], 0
    for part in parts:
        taken.append(part)
        if (length := length + len(part)) >= _SLICE_CHARACTERS:
            break
    return "".join(taken)
