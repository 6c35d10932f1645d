"""The decode process's side. Each request has a thread, which does all the waiting so that no step does."""

import contextlib
import json
import logging
import secrets
import threading
import urllib.parse
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import httpx
import jax

from mkd.base import jax_settings
from mkd.base.http_call import http_call, reason
from mkd.base.threads import in_a_thread
from mkd.cache import payload
from mkd.errors import ContextError, Fault, MkdWarning, OptionError
from mkd.remote import messages
from mkd.remote.messages import Message
from mkd.remote.peers import Peer, Peers
from mkd.remote.terms import Terms, disagreement
from mkd.remote.transfer import Transfer, resolve
from mkd.scheduler.work import PrefillRequest, PrefillResult

_log = logging.getLogger("mkd.remote")


class _Failure(Exception):
    """One process could not serve one request. The message names the cause."""

    kind = "unavailable"


class _Refusal(_Failure):
    """It answered, so waiting would not help."""


class _Damage(_Failure):
    """Pages changed on their way."""

    kind = "checksum"


class PrefillClient:
    """It sends each prompt to one of the prefill processes, and tries another if that fails."""

    def __init__(
        self,
        urls: Sequence[str],
        terms: Terms,
        transfer: Transfer,
        payload_shape: Callable[[payload.Part], jax.ShapeDtypeStruct],
        api_key: str | None,
        timeout: float,
    ) -> None:
        """A process that refuses us, or that differs, is an error. So is reaching none."""
        self._terms, self._transfer, self._payload_shape = terms, transfer, payload_shape
        self._api_key, self._timeout = api_key, timeout
        self._name = secrets.token_hex(8)  # so that a prefill process can tell our load from others'
        self._peers = Peers(urls, int(terms["page size"]))
        self.failed_attempts = 0
        unreachable = []
        for peer in self._peers.all:
            try:
                self._greet(peer)
            except _Refusal as refusal:
                raise OptionError(f"cannot use the prefill process at {peer.url}: {refusal}") from None
            except _Failure as failure:
                unreachable.append(f"cannot reach the prefill process at {peer.url}: {failure}")
        if len(unreachable) == len(urls):
            raise OptionError("; ".join(unreachable))
        for message in unreachable:
            warnings.warn(f"{message}; it will be used once it answers", MkdWarning, stacklevel=5)

    def require_room(self, prompt: int) -> None:
        """Refuse a prompt of so many tokens if every process has said that it takes fewer."""
        if prompt > (longest := max(peer.longest_prompt for peer in self._peers.all)):
            self._probe_those_down()  # one may have come back with more room
            raise ContextError(
                f"{prompt} prompt tokens exceed the {longest} that a prefill process takes; "
                "raise max_context or prefill_kv_memory there"
            )

    def fetch(self, request: PrefillRequest) -> Future[PrefillResult | Fault]:
        outcome = in_a_thread(lambda: self._try_each(request), "mkd-prefill")
        self._probe_those_down()
        return outcome

    def _probe_those_down(self) -> None:
        for peer in self._peers.take_those_to_probe():
            threading.Thread(target=self._probe, args=(peer,), name="mkd-probe", daemon=True).start()

    def _try_each(self, request: PrefillRequest) -> PrefillResult | Fault:
        """Every process once if need be, and one more attempt, in case one has come back meanwhile."""
        failures: dict[Peer, _Failure] = {}
        kind = _Failure.kind
        for _ in range(len(self._peers.all) + 1):
            peer, load = self._peers.take(request, failures)
            try:
                return self._attempt(peer, request)
            except _Failure as failure:
                if request.is_abandoned.is_set():
                    break
                failures[peer], kind = failure, failure.kind
                self.failed_attempts += 1
                self._peers.mark_down(peer)
                _log.warning("request %d: prefill at %s failed: %s", request.request_id, peer.url, failure)
            finally:
                self._peers.give_back(peer, load)
        detail = "; ".join(f"{peer.url}: {failure}" for peer, failure in failures.items())
        return Fault(request.request_id, kind, "transfer", detail=detail)

    @jax_settings.running
    def _attempt(self, peer: Peer, request: PrefillRequest) -> PrefillResult:
        with self._call(peer, messages.write_request(request, self._name, self._timeout)) as reply:
            for line in reply.iter_lines():
                message = json.loads(line)
                if "offer" in message:  # even an abandoned one is pulled, since that frees it at once
                    return self._pull(peer, request, message["offer"])
                if "error" in message:
                    raise _Failure(message["error"]["message"])
                if request.is_abandoned.is_set():
                    break
                self._peers.note_others_load(peer, int(message["others_load"]))
        raise _Failure("it hung up")

    def _pull(self, peer: Peer, request: PrefillRequest, offer: Message) -> PrefillResult:
        self._accept_terms(peer, offer)
        shapes = [self._payload_shape(part) for part in payload.parts_of(request.entries)]
        parts = self._transfer.pull(offer["address"], offer["id"], shapes, self._timeout)
        if [int(payload.checksum(part)) for part in parts] != offer["checksums"]:
            raise _Damage("the pages that arrived fail their checksum")
        return messages.read_result(offer, parts)

    def _probe(self, peer: Peer) -> None:
        with contextlib.suppress(_Failure):
            self._greet(peer)
        peer.is_being_probed = False

    def _greet(self, peer: Peer) -> None:
        self._peers.mark_down(peer)
        with self._call(peer, None) as reply:
            self._accept_terms(peer, json.loads(reply.read()))

    def _accept_terms(self, peer: Peer, message: Message) -> None:
        if problem := disagreement(self._terms, message["terms"]):
            raise _Refusal(f"{problem} (it serves {message['model']})")
        if _is_loopback(f"//{message['address']}") and not _is_loopback(peer.url):
            raise _Refusal("it offers pages only on its own loopback; start it with --transfer-host")
        self._peers.mark_up(peer, int(message["pool_pages"]), int(message["longest_prompt"]))

    @contextlib.contextmanager
    def _call(self, peer: Peer, body: Message | None) -> Iterator[httpx.Response]:
        """Whatever goes wrong with the peer, here or in the caller's block, is raised as a failure."""
        try:
            if self._transfer.is_loopback and not _is_loopback(peer.url):
                raise _Refusal("it must connect back, so set transfer_host to an address that it can reach")
            with http_call(peer.url + messages.ROUTE, body, self._api_key, self._timeout) as reply:
                if reply.status_code != httpx.codes.OK:
                    raise _refusal(reply)
                yield reply
        except (TimeoutError, httpx.TimeoutException):
            raise _Failure(f"it was silent for {self._timeout:g} s (prefill_timeout)") from None
        except (OSError, httpx.HTTPError) as error:
            raise _Failure(reason(error)) from None
        except (ValueError, KeyError, TypeError) as error:
            raise _Refusal(f"its reply is not that of a prefill process ({error!r})") from None


def _is_loopback(url: str) -> bool:
    return resolve(urllib.parse.urlsplit(url).hostname or "").is_loopback


def _refusal(reply: httpx.Response) -> _Failure:
    if reply.status_code == httpx.codes.NOT_FOUND:
        return _Refusal("it is not a prefill process; start it with mkd serve --role prefill")
    if reply.status_code == httpx.codes.UNAUTHORIZED:
        return _Refusal("it refused the API key; set prefill_api_key or MKD_API_KEY")
    return _Failure(f"status {reply.status_code}: {next(reply.iter_text(400), '')}")
