"""The routes of a prefill process. `mkd.remote.messages` describes the conversation."""

import asyncio
import collections
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

import numpy as np
import prometheus_client

from mkd.base import jax_settings, validate
from mkd.base.arithmetic import ceil_div
from mkd.engine import Engine
from mkd.errors import RequestError
from mkd.remote import messages
from mkd.remote.messages import Message
from mkd.remote.transfer import Transfer
from mkd.scheduler.request import Export, Request
from mkd.scheduler.settings import STEERING_SETTINGS
from mkd.server.bodies import json_object
from mkd.server.engine_thread import Job
from mkd.server.errors import ApiError

_FIELDS = {"client", "seconds", "prompt", "first_entries", "forced", "banned", "sampling"}
_FIELDS |= {"wants_logits", "is_idle"}
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "cache_salt", *STEERING_SETTINGS)
_SWEEP_EVERY_SECONDS, _LONGEST_OFFER_SECONDS = 1, 3600


class PrefillCall(NamedTuple):
    """A decode process's request, parsed."""

    request: Request
    client: str
    seconds: float  # for which its offer lasts


class Offers:
    """All but `parse` and `_offer` belong to the event loop."""

    def __init__(self, llm: Engine, registry: prometheus_client.CollectorRegistry) -> None:
        self._llm = llm
        self._transfer = Transfer(
            llm.options["transfer_host"], llm.prefill_weights.setup.mesh.devices.flat[0]
        )
        self._loads: collections.Counter[str] = collections.Counter()  # prompt tokens, by client
        self._open = prometheus_client.Gauge(
            "mkd_open_handoffs", "Prompts asked for, and not yet pulled or given up.", registry=registry
        )
        self.greeting = {
            "model": llm.name,
            "terms": llm.terms,
            "address": self._transfer.address,
            "pool_pages": llm.sizes.prefill_pages + llm.describe()["host_kv_tokens"] // llm.sizes.page_size,
            # The first token counts towards max_context, and needs no page.
            "longest_prompt": min(llm.max_context - 1, llm.sizes.longest_in("prefill")),
        }

    def parse(self, body: bytes, tenant: str) -> PrefillCall:
        given = json_object(body)
        if given.keys() != _FIELDS or not isinstance(given["sampling"], dict):
            raise RequestError(f"a request must have the fields {', '.join(sorted(_FIELDS))}")
        validate.known_names("sampling option", given["sampling"], _SAMPLING, RequestError)
        sampling: dict[str, Any] = given["sampling"]
        sampling["cache_salt"] = tenant + str(sampling.get("cache_salt", ""))
        observe: Callable[..., Any] | None = (lambda *_: None) if given["wants_logits"] else None
        request = self._llm.prepare(
            given["prompt"], forced=given["forced"], observe=observe, max_tokens=1, **sampling
        )
        if given["banned"] is not None:
            vocab = self._llm.model.config.vocab
            request.ban(_mask(given["banned"], ceil_div(vocab, 32)), vocab)
        request.export = Export(self._first_entries(given["first_entries"], len(request.prompt_token_ids)))
        request.is_idle = validate.flag("is_idle", given["is_idle"], RequestError)
        seconds = validate.number("seconds", given["seconds"], 0, _LONGEST_OFFER_SECONDS, RequestError)
        return PrefillCall(request, str(given["client"]), seconds)

    async def lines(self, call: PrefillCall, job: Job) -> AsyncGenerator[str, None]:
        """The reply. It stays open until the client hangs up, so that a drain waits for the transfer."""
        tokens = 0 if call.request.is_idle else len(call.request.prompt_token_ids)
        load = collections.Counter({call.client: tokens})
        offering = asyncio.create_task(self._when_done(call, job))
        self._loads += load
        self._open.inc()
        try:
            while not offering.done():
                yield _line({"others_load": self._loads.total() - self._loads[call.client]})
                await asyncio.wait([offering], timeout=messages.HEARTBEAT_SECONDS)
            yield _line(offering.result())
            await asyncio.sleep(call.seconds)
        finally:
            offering.cancel()
            self._loads -= load
            self._open.dec()

    async def sweep_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY_SECONDS)
            self._transfer.sweep()

    def _first_entries(self, given: Any, prompt_length: int) -> list[int]:
        """Pages before a window have been freed by the time of the export, and may be someone else's."""
        sizes = self._llm.sizes
        earliest = [group.first_entry(prompt_length, sizes.page_size) for group in sizes.decode_groups]
        if not isinstance(given, list) or len(given) != len(earliest):
            raise RequestError(f"first_entries must be a list of {len(earliest)}, one for each cache group")
        return [
            validate.integer("each of first_entries", entry, least, error=RequestError)
            for entry, least in zip(given, earliest, strict=True)
        ]

    async def _when_done(self, call: PrefillCall, job: Job) -> Message:
        try:
            async for _ in job.updates():
                pass
        except ApiError as error:
            return error.body()
        return {"offer": await asyncio.to_thread(self._offer, call)}

    @jax_settings.reading
    def _offer(self, call: PrefillCall) -> Message:
        export = call.request.export
        call.request.export = None  # so that the transfer alone holds the pages
        assert export and export.result
        parts: Any = export.result.payloads
        checksums = [int(checksum) for _, checksum in parts]
        id = self._transfer.offer([wrapped for wrapped, _ in parts], call.seconds) if parts else 0
        return self.greeting | {"id": id, "checksums": checksums} | messages.write_result(export.result)


def _mask(given: Any, words: int) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if len(mask := messages.read_array(given, "<u4")) == words:
            return mask
    raise RequestError(f"banned must be {words} words of 32 bits, in base64")


def _line(message: Message) -> str:
    return json.dumps(message) + "\n"
