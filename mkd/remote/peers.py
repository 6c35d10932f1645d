"""Which prefill process gets a prompt: the one with the fewest tokens to compute before it could answer.

A request's affinity names a process, which is taken to have the whole prompt. Every decode process that lists
the same URLs finds the same one, and a process that fails moves only its own conversations.
"""

import hashlib
import itertools
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mkd.scheduler.work import PrefillRequest

_PROBE_EVERY_SECONDS = 1.0
_REPORTS_LAST_SECONDS = 2.0


@dataclass(eq=False)
class Peer:
    """What this process knows of one prefill process."""

    url: str
    pool_pages: int = 0
    longest_prompt: int = sys.maxsize  # until it has said
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # a guess at its prefix cache
    own_load: int = 0  # tokens that this process has asked of it, and not yet had
    others_load: int = 0  # the same for other decode processes, as it last reported
    reported_at: float = 0.0
    failed_at: float | None = None  # None while it is thought to be up
    is_being_probed: bool = False


class Peers:
    """Any thread may call this."""

    def __init__(self, urls: Sequence[str], page_size: int) -> None:
        self.all = [Peer(url) for url in urls]
        self._page_size, self._lock = page_size, threading.Lock()

    def take(self, request: PrefillRequest, tried: Collection[Peer]) -> tuple[Peer, int]:
        """A peer, and the tokens added to its load.

        One that is down or has been tried is a last resort, and after it one that has no room for the prompt.
        """

        def tokens_to_compute(peer: Peer) -> int:
            cached = sum(1 for _ in itertools.takewhile(peer.prefixes.__contains__, request.prefix_keys))
            return len(request.prompt) - cached * self._page_size

        def cost(peer: Peer) -> tuple[bool, bool, float, int, int]:
            is_recent = time.monotonic() - peer.reported_at < _REPORTS_LAST_SECONDS
            load = peer.own_load + peer.others_load * is_recent
            if peer is not preferred:
                load += tokens_to_compute(peer)
            is_too_short = peer.longest_prompt < len(request.prompt)
            # Among equals, the one that caches least, so that conversations spread over all the pools.
            return is_too_short, peer in tried, peer.failed_at or 0, load, len(peer.prefixes)

        with self._lock:
            usable = [peer for peer in self.all if not peer.failed_at and peer not in tried]
            preferred = _preferred(usable, request.affinity)
            peer = min(self.all, key=cost)
            tokens = 0 if request.is_idle else tokens_to_compute(peer)  # which would keep no one waiting
            peer.own_load += tokens
            for key in reversed(request.prefix_keys):  # a prefix's tail is evicted before its head
                peer.prefixes[key] = None
                peer.prefixes.move_to_end(key)
            while len(peer.prefixes) > peer.pool_pages:
                peer.prefixes.popitem(last=False)
            return peer, tokens

    def give_back(self, peer: Peer, tokens: int) -> None:
        with self._lock:
            peer.own_load -= tokens

    def note_others_load(self, peer: Peer, tokens: int) -> None:
        with self._lock:
            peer.others_load, peer.reported_at = tokens, time.monotonic()

    def mark_up(self, peer: Peer, pool_pages: int, longest_prompt: int = sys.maxsize) -> None:
        with self._lock:
            peer.failed_at, peer.pool_pages, peer.longest_prompt = None, pool_pages, longest_prompt

    def mark_down(self, peer: Peer) -> None:
        with self._lock:
            peer.failed_at = time.monotonic()
            peer.prefixes.clear()  # it may come back with an empty pool

    def take_those_to_probe(self) -> list[Peer]:
        """The caller clears `is_being_probed`."""
        with self._lock:
            due = [
                peer
                for peer in self.all
                if peer.failed_at
                and not peer.is_being_probed
                and time.monotonic() - peer.failed_at > _PROBE_EVERY_SECONDS
            ]
            for peer in due:
                peer.is_being_probed = True
            return due


def _preferred(peers: Sequence[Peer], affinity: str | None) -> Peer | None:
    """By rendezvous hashing."""

    def rank(peer: Peer) -> bytes:
        return hashlib.sha256(f"{peer.url} {affinity}".encode(errors="surrogatepass")).digest()

    return max(peers, key=rank, default=None) if affinity else None
