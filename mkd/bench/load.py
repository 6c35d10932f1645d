"""Latency under load. Requests arrive by the clock, however far behind the engine or the server is."""

import contextlib
import json
import secrets
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import numpy as np

from mkd.base.http_call import http_call, reason
from mkd.bench.arrivals import Arrival
from mkd.engine import Engine
from mkd.errors import MkdError, PageFault
from mkd.scheduler.request import Request
from mkd.text.prompts import as_lists

_SILENCE_SECONDS = 600


class Served(NamedTuple):
    """How one request fared."""

    token_times: list[float]  # seconds since it was due to arrive
    error: str | None = None
    prompt_tokens: int = 0  # these two are 0 if a server does not say
    cached_tokens: int = 0


def against_engine(llm: Engine, arrivals: Sequence[Arrival]) -> list[Served]:
    # The salt keeps it from hitting other runs' prefixes.
    settings: dict[str, Any] = {"ignore_eos": True, "cache_salt": secrets.token_hex()}

    def prepared(arrival: Arrival) -> Request:
        return llm.prepare(arrival.prompt, max_tokens=arrival.output_tokens, **settings)

    for arrival in arrivals:  # refused now, and not an hour in. Kept, a long trace's would take gigabytes.
        prepared(arrival)
    served = [Served([], "the queue was full")] * len(arrivals)
    due = deque(enumerate(arrivals))
    running: dict[Request, tuple[int, float]] = {}  # with its index, and how long it waited for a step to end
    began = time.perf_counter()
    while due or running:
        if not running:
            time.sleep(max(began + due[0][1].time - time.perf_counter(), 0))
        while due and began + due[0][1].time <= time.perf_counter():
            index, arrival = due.popleft()
            if llm.queue_room:
                request = llm.submit(prepared(arrival))
                running[request] = index, request.submitted_at - began - arrival.time
        for request in llm.step():
            index, late = running.pop(request)
            served[index] = Served(
                [late + seconds for seconds in request.token_times],
                str(PageFault(request.faults)) if request.finish_reason == "aborted" else None,
                len(request.prompt_token_ids),
                request.cached_tokens,
            )
    return served


class Endpoint:
    """A server with OpenAI's completions route, which also takes `ignore_eos` and `cache_salt`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self._api_key = url, api_key
        with self._call("/v1/models") as reply:
            self.model: str = json.loads(reply.read())["data"][0]["id"]

    def run(self, arrivals: Sequence[Arrival]) -> list[Served]:
        salt, replies, began = secrets.token_hex(), [], time.perf_counter()
        with ThreadPoolExecutor(len(arrivals)) as clients:
            for arrival in arrivals:
                time.sleep(max(began + arrival.time - time.perf_counter(), 0))
                replies.append(clients.submit(self._stream, arrival, began + arrival.time, salt))
        return [reply.result() for reply in replies]

    def _stream(self, arrival: Arrival, due: float, salt: str) -> Served:
        body = {"model": self.model, "prompt": as_lists(arrival.prompt), "max_tokens": arrival.output_tokens}
        # Log-probabilities list a chunk's tokens, which its text would not let us count.
        body |= {"temperature": 0, "ignore_eos": True, "cache_salt": salt, "stream": True, "logprobs": 0}
        body["stream_options"] = {"include_usage": True}
        times: list[float] = []
        usage: dict[str, Any] = {}
        try:
            with self._call("/v1/completions", body) as reply:
                for data in (line[5:].strip() for line in _lines(reply) if line.startswith(b"data:")):
                    if data == b"[DONE]":
                        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                        return Served(times, None, usage.get("prompt_tokens", 0), cached)
                    now, event = time.perf_counter(), json.loads(data)
                    if "error" in event:
                        return Served(times, event["error"]["message"])
                    usage = event.get("usage") or usage
                    for choice in event["choices"]:
                        times += [now - due] * len(choice["logprobs"]["tokens"])
        except MkdError as error:
            return Served(times, str(error))
        return Served(times, "the stream was cut short")

    @contextlib.contextmanager
    def _call(self, path: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        try:
            with http_call(self.url + path, body, self._api_key, _SILENCE_SECONDS) as reply:
                if reply.status_code != httpx.codes.OK:
                    words = next(reply.iter_text(300), "")
                    raise MkdError(f"{self.url} answered {reply.status_code}: {words}")
                yield reply
        except httpx.HTTPError as error:
            raise MkdError(f"cannot call {self.url}: {reason(error)}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise MkdError(f"{self.url} does not answer as OpenAI's API does ({error!r})") from None


def _lines(reply: httpx.Response) -> Iterator[bytes]:
    """`iter_lines` would also break at Unicode's line separators, which generated text may hold."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def summary(
    arrivals: Sequence[Arrival], served: Sequence[Served], rate: float | None = None
) -> dict[str, Any]:
    """Of the requests that succeeded. The others are counted by their error. A trace has its mean rate."""
    errors = Counter(one.error for one in served if one.error)
    whole = [
        (arrival, one.token_times) for arrival, one in zip(arrivals, served, strict=True) if not one.error
    ]
    if not whole:
        raise MkdError(f"every request failed: {errors.most_common(1)[0][0]}")
    seconds, span = max(arrival.time + times[-1] for arrival, times in whole), arrivals[-1].time
    prompt_tokens = sum(one.prompt_tokens for one in served)
    return {
        "rate": rate or ((len(arrivals) - 1) / span if span else None),
        "requests": len(arrivals),
        "errors": dict(errors),
        "requests_s": len(whole) / seconds,
        "output_tok_s": sum(len(times) for _, times in whole) / seconds,
        "prefix_hit_rate": sum(one.cached_tokens for one in served) / prompt_tokens
        if prompt_tokens
        else None,
        "first_token_s": _percentiles([times[0] for _, times in whole]),
        "between_tokens_s": _percentiles([gap for _, times in whole for gap in np.diff(times)]),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    return {f"p{rank}": float(np.percentile(seconds, rank)) for rank in (50, 95)} if seconds else None
