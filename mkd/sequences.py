"""The host's side of the page check for your own loops: it grants pages, and builds the tables."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mkd.base import jax_settings, validate
from mkd.base.arithmetic import ceil_div
from mkd.cache.check import INTEGRITY_LEVELS
from mkd.cache.digest import WORD, token_hash
from mkd.cache.handoff import Handoff, export_pages, import_pages
from mkd.cache.kv_cache import Cache
from mkd.cache.table import PageTable, Stamps, read_fault
from mkd.config import Phase
from mkd.errors import CapacityError, PageFault, RequestError
from mkd.scheduler.allocator import Allocator, Lease


class _Held(NamedTuple):
    tokens: list[int]
    digests: list[int]  # after each token
    leases: list[Lease]


class Sent(NamedTuple):
    tokens: tuple[int, ...]
    digests: tuple[int, ...]
    pages: Handoff


class Sequences:
    """Which sequence holds which pages of one cache. Sequences are numbers, and they share their full pages.

    It expects each step that it builds a table for to be run, once. Methods that return a cache donate the
    old one. Tables are wide enough for `max_context` tokens, so their shapes do not change.
    """

    def __init__(self, cache: Cache, max_context: int | None = None, *, integrity: str = "full") -> None:
        self._page_size, self._integrity = (
            cache.page_size,
            validate.choice("integrity", integrity, INTEGRITY_LEVELS),
        )
        most = len(cache.stamps) * cache.page_size
        self._max_context = (
            most if max_context is None else validate.integer("max_context", max_context, 1, most)
        )
        self._allocator = Allocator(len(cache.stamps), cache.token_ways)
        self._allocator.generations = np.asarray(Stamps.of(cache.stamps).generation).tolist()
        self._held: dict[int, _Held] = {}
        self._numbers = itertools.count()

    @property
    def free_pages(self) -> int:
        return len(self._allocator.free)

    def new(self) -> int:
        """An empty sequence."""
        return self._add(_Held([], [], []))

    def tokens(self, sequence: int) -> list[int]:
        """Those that are cached."""
        return list(self._find(sequence).tokens)

    def free(self, sequence: int) -> None:
        self._release(self._find(sequence).leases)
        del self._held[sequence]

    def for_prefill(self, new: Mapping[int, Sequence[int]], chunk: int = 1) -> tuple[PageTable, np.ndarray]:
        """The table and tokens of a `prefill_step`, a row for each sequence, at least `chunk` wide."""
        return self._extend(new, "prefill", validate.integer("chunk", chunk, 1))

    def for_decode(self, new: Mapping[int, int]) -> tuple[PageTable, np.ndarray]:
        """The table and tokens of a `decode_step` that adds one token to each sequence."""
        table, tokens = self._extend({sequence: [token] for sequence, token in new.items()}, "decode", 1)
        return table, tokens[:, 0]

    def fork(self, cache: Cache, sequence: int) -> tuple[Cache, int]:
        """A new sequence with the same tokens. Only a last page that is partly filled is copied."""
        held = self._find(sequence)
        full, rest = divmod(len(held.tokens), self._page_size)
        copies: list[Lease] = []
        if rest:
            self._require_pages(1)
            cache, copies = self._import(cache, self._export(cache, sequence, [full], cache))
        shared = [self._allocator.share(lease.page) for lease in held.leases[:full]]
        return cache, self._add(_Held(list(held.tokens), list(held.digests), shared + copies))

    def truncate(self, cache: Cache, sequence: int, length: int) -> Cache:
        """Keep the first `length` tokens. Forks keep theirs."""
        held = self._find(sequence)
        length = validate.integer("length", length, 0, len(held.tokens), RequestError)
        if length == len(held.tokens):
            return cache
        full, rest = divmod(length, self._page_size)
        dropped, copies = held.leases[full:], list[Lease]()
        if rest:
            if all(self._allocator.holders[lease.page] > 1 for lease in dropped):
                self._require_pages(1)
            page = self._export(cache, sequence, [full], cache)
            # The device's digest is wound back, and not replaced, so that the two sides stay independent.
            last = min(len(held.tokens), (full + 1) * self._page_size) - 1
            undone = np.uint32(held.digests[last] - held.digests[length - 1] & WORD)
            page = page.replace(digests=page.digests - undone, lengths=np.array([length], np.uint32))
        self._release(dropped)
        if rest:
            cache, copies = self._import(cache, page)
        self._held[sequence] = _Held(held.tokens[:length], held.digests[:length], held.leases[:full] + copies)
        return cache

    def send(self, cache: Cache, sequence: int, destination: Cache) -> Sent:
        """A copy of a sequence in another cache's formats, for `receive`: the handoff to decode."""
        if cache.page_size != destination.page_size:
            raise RequestError(
                f"pages of {cache.page_size} tokens cannot go to pages of {destination.page_size}"
            )
        held = self._find(sequence)
        if not held.tokens:
            raise RequestError(f"sequence {sequence} is empty, so there is nothing to send")
        pages = self._export(cache, sequence, range(len(held.leases)), destination)
        return Sent(tuple(held.tokens), tuple(held.digests), pages)

    def receive(self, cache: Cache, sent: Sent) -> tuple[Cache, int]:
        self._require_context(len(sent.tokens))
        self._require_pages(len(sent.pages.lengths))
        cache, leases = self._import(cache, sent.pages)
        return cache, self._add(_Held(list(sent.tokens), list(sent.digests), leases))

    def table(self, sequences: Sequence[int]) -> PageTable:
        """What these sequences hold now, with no new tokens."""
        rows = [self._find(sequence) for sequence in sequences]
        pages, generations, digests = np.zeros(
            (3, len(rows), ceil_div(self._max_context, self._page_size)), np.uint32
        )
        for row, held in enumerate(rows):
            for entry, lease in enumerate(held.leases):
                pages[row, entry], generations[row, entry] = lease
                if entry * self._page_size < len(held.tokens):
                    digests[row, entry] = held.digests[
                        min((entry + 1) * self._page_size, len(held.tokens)) - 1
                    ]
        starts = np.array([len(held.tokens) for held in rows], np.int32)
        return PageTable(pages.astype(np.int32), generations, digests, starts, np.zeros_like(starts))  # type: ignore[arg-type]

    def _extend(
        self, new: Mapping[int, Sequence[int]], phase: Phase, chunk: int
    ) -> tuple[PageTable, np.ndarray]:
        """Everything that can be refused is, before anything changes."""
        if not isinstance(new, Mapping) or not new:
            raise RequestError(f"give a dictionary from sequences to their new tokens, not {new!r}")
        rows = [(self._find(sequence), _token_ids(tokens)) for sequence, tokens in new.items()]
        lengths = [len(held.tokens) + len(added) for held, added in rows]
        self._require_context(max(lengths))
        needs = [
            ceil_div(n, self._page_size) - len(held.leases)
            for n, (held, _) in zip(lengths, rows, strict=True)
        ]
        self._require_pages(sum(needs))
        for (held, _), need in zip(rows, needs, strict=True):
            for _ in range(need):
                held.leases.append(self._allocator.grant(held.leases))
        table = self.table(list(new)).replace(counts=np.array([len(added) for _, added in rows], np.int32))
        tokens = np.zeros((len(rows), max(chunk, *table.counts)), np.int32)
        for row, (held, added) in enumerate(rows):
            tokens[row, : len(added)] = added
            for token in added:
                before = held.digests[-1] if held.digests else 0
                held.digests.append(before + token_hash(token, len(held.tokens), phase) & WORD)
                held.tokens.append(token)
        return table, tokens

    @jax_settings.standalone
    def _export(self, cache: Cache, sequence: int, entries: Sequence[int], destination: Cache) -> Handoff:
        # Only the destination's formats count, and it may lie on other devices.
        formats = jax.tree.map(lambda array: np.empty(0, array.dtype), destination)
        handoff, faults, _ = _export_pages(
            cache, self.table([sequence]), np.array(entries, np.int32), formats, self._integrity
        )
        if fault := read_fault(faults, 0, sequence, "export"):
            raise PageFault([fault])
        return handoff

    @jax_settings.standalone
    def _import(self, cache: Cache, handoff: Handoff) -> tuple[Cache, list[Lease]]:
        """To raise on a fault would lose the donated cache. The next step finds it, as nothing is stamped."""
        leases = [self._allocator.grant() for _ in handoff.lengths]
        pages, generations = np.array(leases, np.uint32).T
        if handoff.digests.devices() != cache.stamps.devices():
            handoff = jax.device_get(handoff)
        return _import_pages(cache, handoff, pages, generations, self._integrity)[0], leases

    def _add(self, held: _Held) -> int:
        self._held[number := next(self._numbers)] = held
        return number

    def _find(self, sequence: int) -> _Held:
        if sequence not in self._held:
            raise RequestError(f"there is no sequence {sequence!r}; it was freed, or is not from new or fork")
        return self._held[sequence]

    def _release(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            self._allocator.release(lease)

    def _require_pages(self, count: int) -> None:
        if count > self.free_pages:
            raise CapacityError(
                f"this needs {count} more pages and {self.free_pages} are free; free a sequence"
            )

    def _require_context(self, length: int) -> None:
        if length > self._max_context:
            raise CapacityError(f"{length} tokens are more than max_context, which is {self._max_context}")


_export_pages = jax.jit(export_pages, static_argnums=4)
_import_pages = jax.jit(import_pages, static_argnums=4, donate_argnums=0)


def _token_ids(tokens: Sequence[int] | Array) -> list[int]:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31)):
        raise RequestError(f"tokens must be a list of token ids, not {tokens!r}")
    return ids.tolist()
