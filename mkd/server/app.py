"""The HTTP routes."""

import asyncio
import contextlib
import hashlib
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, NamedTuple

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as Http
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mkd.engine import Engine
from mkd.errors import ContextError, MkdError
from mkd.remote import messages
from mkd.scheduler.request import Request
from mkd.server.bodies import ChatBody, CompletionBody, parse_body
from mkd.server.calls import OPENAI_DEFAULTS, Call, CallReader, is_slow_to_read, model_defaults
from mkd.server.engine_thread import EngineThread, Job, Update
from mkd.server.errors import ApiError, require_model
from mkd.server.exchange import Exchange, Traffic
from mkd.server.prefill import Offers
from mkd.server.replies import ResponseWriter, as_json, json_parts

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # one may quote what the client sent


class ServerOptions(NamedTuple):
    """The server's keys and limits, as the flags of `mkd serve` set them."""

    api_keys: tuple[str, ...] = ()
    max_body: int = 8 << 20
    max_reply: int = 2**23  # tokens and listed alternatives
    patience: float = 60  # seconds
    has_model_defaults: bool = True


def create_app(llm: Engine, engine: EngineThread, model: str, options: ServerOptions) -> FastAPI:
    offers = Offers(llm, engine.metrics.registry) if llm.model.role == "prefill" else None
    defaults = model_defaults(llm.model.generation_config) if options.has_model_defaults else OPENAI_DEFAULTS
    reader = CallReader(llm, model, defaults, options.max_reply)
    traffic = Traffic(options.max_body, options.patience)
    tenants = [_tenant_of(key.encode()) for key in options.api_keys]
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "mkd"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        engine.start()
        sweeping = asyncio.create_task(offers.sweep_for_ever()) if offers else None
        yield
        if sweeping:
            sweeping.cancel()
        traffic.close()
        engine.stop()

    async def authorise(http: Http) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        http.state.tenant = _tenant_of(key.strip().encode("latin-1")) if tenants else ""
        is_right = any(secrets.compare_digest(http.state.tenant, tenant) for tenant in tenants)
        if tenants and not (is_right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def start(exchange: Exchange, requests: Mapping[int, Request], is_streamed: bool) -> Job:
        job = Job(requests, is_streamed)
        engine.submit(job)
        exchange.when_over(lambda: engine.release(job))
        await job.admitted()
        return job

    async def read_call(exchange: Exchange, kind: Any, http: Http) -> Call:
        caller = http.state.tenant, http.headers.get("x-session-affinity")
        async with exchange.body() as data:
            body = await exchange.work(parse_body, kind, data, llm.max_context)
            return await exchange.work(reader.read, body, *caller, is_slow=is_slow_to_read(body))

    async def answer(http: Http, kind: type[ChatBody | CompletionBody]) -> Response:
        if offers:
            raise ApiError(404, "this is a prefill process; send completions to its decode process")
        exchange, echoes = Exchange(http, traffic), list[Update]()
        call = await read_call(exchange, kind, http)
        if call.choices[0].echo is not None:
            scoring = {n: choice.scoring for n, choice in enumerate(call.choices) if choice.scoring}
            echoes = await _echoes(call, await start(exchange, scoring, is_streamed=False))
        requests = {n: choice.request for n, choice in enumerate(call.choices) if choice.request}
        job, writer = (
            await start(exchange, requests, call.is_streamed),
            ResponseWriter(call, model, llm.tokenizer),
        )
        if call.is_streamed:
            return exchange.streamed(
                _events(writer, echoes, job, call.streams_usage, traffic), "text/event-stream"
            )
        updates = echoes + [update async for update in job.updates()]
        if writer.is_large(updates):
            return exchange.streamed(traffic.slices(json_parts(writer.whole(updates))), "application/json")
        return _json(writer.whole(updates))

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authorise)])

    @guarded.post("/v1/completions")
    async def completions(http: Http) -> Response:
        return await answer(http, CompletionBody)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Http) -> Response:
        return await answer(http, ChatBody)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card | {"max_model_len": llm.max_context}]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        require_model(name, model)
        return _json(card)

    if offers:

        @guarded.get(messages.ROUTE)
        async def greeting() -> Response:
            engine.require_alive()
            return _json(offers.greeting)

        @guarded.post(messages.ROUTE)
        async def prefill(http: Http) -> Response:
            exchange = Exchange(http, traffic)
            async with exchange.body() as data:
                asked = await exchange.work(offers.parse, data, http.state.tenant)
            job = await start(exchange, {0: asked.request}, is_streamed=False)
            return exchange.streamed(offers.lines(asked, job), "application/x-ndjson")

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


def _tenant_of(api_key: bytes) -> str:
    """It starts each `cache_salt`, so that no key finds another's prefixes, in any process."""
    return hashlib.sha256(api_key).hexdigest()


async def _echoes(call: Call, scoring: Job) -> list[Update]:
    scored = {update.choice: update async for update in scoring.updates()}
    echoes = []
    for index, choice in enumerate(call.choices):
        later = scored.get(index, Update(index, "", [], [], [], None))
        reason = None if choice.request else "length"
        likeliest = [None, *later.likeliest] if later.likeliest else []
        tokens = choice.prompt[: 1 + len(later.token_ids)], [None, *later.logprobs], likeliest
        echoes.append(Update(index, choice.echo or "", *tokens, reason, is_echo=True))
    return echoes


async def _events(
    writer: ResponseWriter, echoes: list[Update], job: Job, with_usage: bool, traffic: Traffic
) -> AsyncGenerator[str, None]:
    """An error takes the place of the finish reason and of [DONE], so it never looks like an end."""
    try:
        for update in echoes:
            event = itertools.chain(["data: "], json_parts(writer.chunk(update)), ["\n\n"])
            async for text in traffic.slices(event):
                yield text
        async for update in job.updates():
            yield _event(writer.chunk(update))
    except ApiError as error:
        yield _event(error.body())
        return
    if with_usage:
        yield _event(writer.usage())
    yield "data: [DONE]\n\n"


def _event(value: dict[str, Any]) -> str:
    return f"data: {as_json(value)}\n\n"


def _json(value: dict[str, Any], status: int = 200) -> Response:
    return Response(as_json(value), status, _HEADERS.get(status), "application/json")


async def _refuse(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    elif isinstance(error, MkdError | ClientDisconnect):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        error = ApiError(400, str(error)[:_LONGEST_MESSAGE], code)
    elif not isinstance(error, ApiError):
        error = ApiError(500, "an internal error; see the server's log")
    return _json(error.body(), error.status)
