"""The HTTP routes."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as Http
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mkd.engine import Engine
from mkd.errors import MkdError
from mkd.remote import messages
from mkd.scheduler.request import Request
from mkd.server.calls import Call, parse_call
from mkd.server.engine_thread import EngineThread, Job, Token, Update
from mkd.server.errors import ApiError
from mkd.server.prefill import Offers
from mkd.server.replies import Reply

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def create_app(llm: Engine, model: str, api_key: str | None, max_body: int) -> FastAPI:
    engine = EngineThread(llm)
    offers = Offers(llm, engine.metrics.registry) if llm.model.role == "prefill" else None
    watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "mkd"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        engine.start()
        if offers:
            watchers.add(asyncio.create_task(offers.sweep_for_ever()))
        yield
        engine.stop()

    async def authorise(http: Http) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = api_key and secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode())
        if api_key and not (is_right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def start(http: Http, requests: Mapping[int, Request], is_streamed: bool) -> Job:
        async def release_when_over() -> None:
            # ASGI reports a disconnect at the end of a reply too, so this covers every way out.
            while (await http.receive())["type"] != "http.disconnect":
                pass
            engine.release(job)

        job = Job(requests, is_streamed)
        engine.submit(job)
        watchers.add(watcher := asyncio.create_task(release_when_over()))
        watcher.add_done_callback(watchers.discard)
        await job.admitted()
        return job

    async def answer(http: Http, is_chat: bool) -> Response:
        if offers:
            raise ApiError(404, "this is a prefill process; send completions to its decode process")
        call = await asyncio.to_thread(parse_call, llm, model, await _read_body(http, max_body), is_chat)
        echoes: list[Update] = []
        if call.choices[0].echo is not None:
            scoring = {n: choice.scoring for n, choice in enumerate(call.choices) if choice.scoring}
            echoes = await _echoes(call, await start(http, scoring, is_streamed=False))
        requests = {n: choice.request for n, choice in enumerate(call.choices) if choice.request}
        job, reply = await start(http, requests, call.is_streamed), Reply(call, model, llm.tokenizer)
        if call.is_streamed:
            events = _events(reply, echoes, job, call.streams_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        return _json(reply.whole(echoes + [update async for update in job.updates()]))

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authorise)])

    @guarded.post("/v1/completions")
    async def completions(http: Http) -> Response:
        return await answer(http, is_chat=False)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Http) -> Response:
        return await answer(http, is_chat=True)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card | {"max_model_len": llm.max_context}]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model:
            raise ApiError(404, f"this server has only the model {model!r}", "model_not_found", "model")
        return _json(card)

    if offers:

        @guarded.get(messages.ROUTE)
        async def greeting() -> Response:
            engine.require_alive()
            return _json(offers.greeting)

        @guarded.post(messages.ROUTE)
        async def prefill(http: Http) -> Response:
            asked = await asyncio.to_thread(offers.parse, await _read_body(http, max_body))
            job = await start(http, {0: asked.request}, is_streamed=False)
            return StreamingResponse(offers.lines(asked, job), media_type="application/x-ndjson")

    @guarded.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(engine.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        engine.require_alive()
        return _json({"status": "ok"})

    app.include_router(guarded)
    for kind in (ApiError, MkdError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _read_body(http: Http, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {limit} bytes", "body_too_large")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _echoes(call: Call, scoring: Job) -> list[Update]:
    scored = {update.choice: update.tokens async for update in scoring.updates()}
    return [
        Update(
            index,
            choice.echo or "",
            [Token(choice.prompt[0], None, []), *scored.get(index, [])],
            None if choice.request else "length",
        )
        for index, choice in enumerate(call.choices)
    ]


async def _events(reply: Reply, echoes: list[Update], job: Job, with_usage: bool) -> AsyncIterator[str]:
    """An error takes the place of the finish reason and of [DONE], so it never looks like an end."""
    try:
        for update in echoes:
            yield _event(reply.chunk(update))
        async for update in job.updates():
            yield _event(reply.chunk(update))
    except ApiError as error:
        yield _event(error.body())
        return
    if with_usage:
        yield _event(reply.usage())
    yield "data: [DONE]\n\n"


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _json(value: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(value), status, _HEADERS.get(status), "application/json")


async def _refuse(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    elif isinstance(error, MkdError | ClientDisconnect):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "an internal error; see the server's log")
    return _json(error.body(), error.status)
