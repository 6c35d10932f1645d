"""The one thread that changes the engine. Handlers send it jobs, and it sends back what they produce."""

import asyncio
import copy
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mkd.engine import Engine
from mkd.scheduler.request import Event, Likeliest, Request
from mkd.server.errors import ApiError
from mkd.server.metrics import Metrics
from mkd.text.chat.reply import Field
from mkd.text.chat.tools import ToolCall

_log = logging.getLogger("mkd.server")
_MOST_UNREAD = 2**16  # updates of a stream


class Update(NamedTuple):
    """What a choice has produced since its last update."""

    choice: int
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[float | None]  # None for the first token of an echoed prompt
    likeliest: Sequence[Likeliest | None]  # for each token, or empty
    finish_reason: str | None
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    token_fields: Sequence[tuple[int, Field]] = ()  # by index among all of the request's tokens
    is_echo: bool = False


class Job:
    """The requests of one call, by choice. It belongs to the event loop."""

    def __init__(self, requests: Mapping[int, Request], is_streamed: bool) -> None:
        self.requests = requests
        self.is_streamed = is_streamed
        self._arrivals: asyncio.Queue[Update | ApiError | None] = asyncio.Queue()  # None means admitted

    def deliver(self, arrival: Update | ApiError | None) -> None:
        self._arrivals.put_nowait(arrival)

    @property
    def is_far_behind(self) -> bool:
        return self._arrivals.qsize() > _MOST_UNREAD

    def fail_now(self, error: ApiError) -> None:
        """Ahead of whatever is unread."""
        while not self._arrivals.empty():
            self._arrivals.get_nowait()
        self.deliver(error)

    async def admitted(self) -> None:
        await self._next()

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when every choice has ended normally, and raises on any other end."""
        running = len(self.requests)
        while running:
            update = await self._next()
            running -= bool(update.finish_reason)
            yield update

    async def _next(self) -> Any:
        if not self._arrivals.empty():
            await asyncio.sleep(0)  # or a backlog would hold the event loop until it was cleared
        if isinstance(arrival := await self._arrivals.get(), ApiError):
            raise arrival
        return arrival


@dataclass
class _Watch:
    """Where a running request's output goes, and the times that the metrics need."""

    job: Job
    choice: int
    arrived: float
    last_token_at: float | None = None


class EngineThread:
    """Its public methods are for the event loop."""

    def __init__(self, llm: Engine) -> None:
        self.metrics = Metrics(llm.stats())
        self._refusal: ApiError | None = None
        self._llm = llm
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: set[Job] = set()  # the loop's own record, which outlasts a failure of the thread
        self._watches: dict[int, _Watch] = {}  # by request id
        self._outbox: list[tuple[Job, Update | ApiError | None]] = []
        self._thread = threading.Thread(target=self._run, name="mkd-engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.metrics.stats = self._llm.stats()  # it may have warmed up since this was made
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def require_alive(self) -> None:
        if self._refusal:
            raise copy.copy(self._refusal)

    def submit(self, job: Job) -> None:
        """Every job must be released in the end."""
        self.require_alive()
        self._jobs.add(job)
        arrived = time.monotonic()
        self._inbox.put(lambda: self._admit(job, arrived))

    def release(self, job: Job) -> None:
        """Cancels whatever is left of it."""
        self._jobs.discard(job)
        self._inbox.put(lambda: self._cancel(job))

    def fail_all(self, error: ApiError) -> None:
        """Every job, now and from now on."""
        self._refusal = self._refusal or error
        for job in list(self._jobs):
            self._fail(job, copy.copy(error))

    def _fail(self, job: Job, error: ApiError) -> None:
        job.fail_now(error)
        self.release(job)

    def _deliver(self, letters: list[tuple[Job, Update | ApiError | None]]) -> None:
        for job, letter in letters:
            job.deliver(letter)
            if job.is_far_behind:
                self._fail(
                    job, ApiError(408, f"the client left over {_MOST_UNREAD} chunks unread", "too_slow")
                )

    # Everything below runs on the engine's thread.

    @property
    def _has_work(self) -> bool:
        return bool(self._watches) or self._llm.has_idle_work

    def _run(self) -> None:
        try:
            while self._obey():
                self._post()
                if self._has_work:
                    for event in self._llm.step_events():
                        self._report(event)
                    self._post()
        except BaseException:
            _log.exception("the engine has failed, and every request will be refused")
            self._loop.call_soon_threadsafe(self.fail_all, _engine_failed())

    def _obey(self) -> bool:
        """Carry out the commands that are waiting, or wait for one if idle. False means stop."""
        commands = self._inbox.qsize() if self._has_work else max(self._inbox.qsize(), 1)
        for _ in range(commands):
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True

    def _post(self) -> None:
        """One wake-up of the event loop for a whole batch."""
        self.metrics.stats = self._llm.stats()
        if self._outbox:
            self._loop.call_soon_threadsafe(self._deliver, self._outbox)
            self._outbox = []

    def _admit(self, job: Job, arrived: float) -> None:
        if len(job.requests) > self._llm.queue_room:
            self._outbox.append((job, ApiError(429, "the queue is full; try again later", "queue_full")))
            return
        self._outbox.append((job, None))
        for choice, request in job.requests.items():
            self._watches[self._llm.submit(request).id] = _Watch(job, choice, arrived)

    def _cancel(self, job: Job) -> None:
        for request in job.requests.values():
            if request.id in self._watches:
                self._llm.cancel(request)
                self._report(Event(request, [], [], "", [], request.finish_reason))

    def _report(self, event: Event) -> None:
        request = event.request
        watch, now = self._watches[request.id], time.monotonic()
        for _ in event.token_ids:
            if watch.last_token_at is None:
                self.metrics.first_token.observe(now - watch.arrived)
            else:
                self.metrics.between_tokens.observe(now - watch.last_token_at)
            watch.last_token_at = now
        if request.finish_reason or watch.job.is_streamed:
            update = _update(watch.choice, event if watch.job.is_streamed else request)
            self._outbox.append((watch.job, _error_of(request) or update))
        if request.finish_reason:
            del self._watches[request.id]
            self.metrics.ended.labels(request.finish_reason).inc()
            self.metrics.whole_request.observe(now - watch.arrived)
            for fault in request.faults:
                self.metrics.faults.labels(fault.kind).inc()
                _log.warning("%s", fault)


def _update(choice: int, made: Event | Request) -> Update:
    tokens = made.token_ids, made.logprobs, made.likeliest
    sorted_out = made.reasoning_content, made.tool_calls, made.token_fields
    return Update(choice, made.text, *tokens, made.finish_reason, *sorted_out)


def _error_of(request: Request) -> ApiError | None:
    if request.finish_reason == "aborted":
        # Only the kind: the stamp that was found is a hash of someone else's tokens.
        fault = request.faults[-1]
        if fault.stage == "transfer":  # its detail names hosts, which are none of a client's business
            message = f"no prefill process could serve this request ({fault.kind}); see the server's log"
            return ApiError(503, message, "prefill_failed")
        if fault.stage == "sampling":
            return ApiError(400, f"the schema could not be followed: {fault.detail}", "grammar_failed")
        return ApiError(500, f"aborted by a {fault.kind} fault in {fault.stage}", "page_fault")
    return ApiError(499, "the client went away") if request.finish_reason == "cancelled" else None


def _engine_failed() -> ApiError:
    return ApiError(503, "the engine has failed; see the server's log, and restart it", "engine_failed")
