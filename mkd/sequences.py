"""The host's side of the page check for your own loops: it grants pages, and builds the tables."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mkd.base import jax_settings, validate
from mkd.base.arithmetic import ceil_div
from mkd.cache.check import INTEGRITY_LEVELS
from mkd.cache.digest import WORD
from mkd.cache.handoff import Handoff, export_pages, import_pages
from mkd.cache.kv_cache import Cache
from mkd.cache.receipt import Receipt
from mkd.cache.table import NONE, PageTable, Stamps, read_fault
from mkd.config import Phase
from mkd.errors import CapacityError, PageFault, RequestError
from mkd.scheduler.allocator import Allocator
from mkd.scheduler.ledger import Digests
from mkd.scheduler.pool import GroupHolding, SlotHolding
from mkd.scheduler.work import Row, page_table
from mkd.steps import StepOutput


class _Sequence(NamedTuple):
    """Its cached tokens, and what it expects of its pages."""

    tokens: list[int]
    digests: Digests
    holding: GroupHolding
    slot: SlotHolding | None  # of recurrent state


class Sent(NamedTuple):
    """A sequence on its way to another cache."""

    tokens: tuple[int, ...]
    digests: tuple[int, ...]  # by length
    pages: Handoff
    state: Handoff | None = None  # of recurrent layers


class Sequences:
    """Which sequence holds which pages of one cache. Sequences are numbers, and they share their full pages.

    It expects each step that it builds a table for to be run, once. Methods that return a cache donate the
    old one. Tables are wide enough for `max_context` tokens, so their shapes do not change. A sequence
    keeps the pages that have left a sliding window, so it can be cut to any length. Recurrent state takes a
    slot for each sequence, and cannot be cut: fork a sequence to keep a point to return to.
    """

    def __init__(self, cache: Cache, max_context: int | None = None, *, integrity: str = "full") -> None:
        self._page_size = cache.page_size
        self._integrity = validate.choice("integrity", integrity, INTEGRITY_LEVELS)
        self._groups, paged = len(cache.groups), _pages_of(cache).stamps
        pages = min(map(len, paged))
        most = pages * cache.page_size
        self._max_context = (
            most if max_context is None else validate.integer("max_context", max_context, 1, most)
        )
        self._allocator = _allocator_after(paged, cache.token_ways)
        self._slots = _allocator_after(cache.stamps[-1:], 1) if cache.groups[-1].is_recurrent else None
        self._held: dict[int, _Sequence] = {}
        self._numbers = itertools.count()

    @property
    def free_pages(self) -> int:
        return len(self._allocator.free)

    def new(self) -> int:
        """An empty sequence."""
        self._require_slot()
        return self._add([], Digests(), GroupHolding(self._allocator))

    def tokens(self, sequence: int) -> list[int]:
        """Those that are cached."""
        return list(self._find(sequence).tokens)

    def free(self, sequence: int) -> None:
        held = self._find(sequence)
        for holding in filter(None, (held.holding, held.slot)):
            holding.release_from(0)
        del self._held[sequence]

    def for_prefill(self, new: Mapping[int, Sequence[int]], chunk: int = 1) -> tuple[PageTable, np.ndarray]:
        """The table and tokens of a `prefill_step`, a row for each sequence, at least `chunk` wide."""
        return self._extend(new, "prefill", validate.integer("chunk", chunk, 1))

    def for_decode(
        self, new: Mapping[int, int | Sequence[int]], chunk: int = 1
    ) -> tuple[PageTable, np.ndarray]:
        """The table and tokens of a `decode_step` that adds a token, or a list of them, to each sequence.

        After a step with lists, give its output to `accept`.
        """
        rows = _rows_of(new)
        lists = {sequence: np.atleast_1d(tokens) for sequence, tokens in rows.items()}
        table, tokens = self._extend(lists, "decode", validate.integer("chunk", chunk, 1))
        has_lists = chunk > 1 or any(map(np.ndim, rows.values()))
        return table, tokens if has_lists else tokens[:, 0]

    def accept(self, sequences: Iterable[int], output: StepOutput) -> None:
        """Forget the tokens that did not stand in a decode step, whose rows were these sequences."""
        lengths = Receipt(*np.asarray(output.receipts).T).length.tolist()
        faults = np.asarray(output.faults.codes).tolist()
        for sequence, length, code in zip(sequences, lengths, faults, strict=True):
            held = self._find(sequence)
            if code == NONE and length < len(held.tokens):
                held.holding.release_from(ceil_div(length, self._page_size))
                del held.tokens[length:], held.digests.by_length[length + 1 :]

    def fork(self, cache: Cache, sequence: int) -> tuple[Cache, int]:
        """A new sequence with the same tokens. It copies a last page that is partly filled, and any state."""
        held = self._find(sequence)
        self._require_slot()
        state = self._export_state(cache, sequence, cache)
        full, rest = divmod(len(held.tokens), self._page_size)
        if rest:
            self._require_pages(1)
            page = self._export(cache, sequence, [full], cache)
        holding = GroupHolding(self._allocator, held.holding.pages[:full])
        if rest:
            cache = self._import(cache, page, holding)
        forked = self._add(list(held.tokens), Digests(held.digests.by_length), holding)
        return self._import_state(cache, state, forked), forked

    def truncate(self, cache: Cache, sequence: int, length: int) -> Cache:
        """Keep the first `length` tokens. Forks keep theirs."""
        held = self._find(sequence)
        length = validate.integer("length", length, 0, len(held.tokens), RequestError)
        if length == len(held.tokens):
            return cache
        if held.slot:
            raise RequestError(
                "recurrent state cannot be cut; fork the sequence before it grows, and free it"
            )
        full, rest = divmod(length, self._page_size)
        digests = held.digests.by_length
        if rest:
            if all(self._allocator.holders[page] > 1 for page in held.holding.pages[full:]):
                self._require_pages(1)
            page = self._export(cache, sequence, [full], cache)
            # The device's digest is wound back, and not replaced, so that the two sides stay independent.
            page_end = min(len(held.tokens), (full + 1) * self._page_size)
            undone = np.uint32(digests[page_end] - digests[length] & WORD)
            page = page.replace(digests=page.digests - undone, lengths=np.array([length], np.uint32))
        held.holding.release_from(full)
        del held.tokens[length:], digests[length + 1 :]
        return self._import(cache, page, held.holding) if rest else cache

    def send(self, cache: Cache, sequence: int, destination: Cache) -> Sent:
        """A copy of a sequence in another cache's formats, for `receive`: the handoff to decode."""
        if cache.page_size != destination.page_size:
            raise RequestError(
                f"pages of {cache.page_size} tokens cannot go to pages of {destination.page_size}"
            )
        held = self._find(sequence)
        if not held.tokens:
            raise RequestError(f"sequence {sequence} is empty, so there is nothing to send")
        pages = self._export(cache, sequence, range(held.holding.end), destination)
        state = self._export_state(cache, sequence, destination)
        return Sent(tuple(held.tokens), tuple(held.digests.by_length), pages, state)

    def receive(self, cache: Cache, sent: Sent) -> tuple[Cache, int]:
        self._require_context(len(sent.tokens))
        self._require_pages(len(sent.pages.lengths))
        self._require_slot()
        holding = GroupHolding(self._allocator)
        cache = self._import(cache, sent.pages, holding)
        received = self._add(list(sent.tokens), Digests(sent.digests), holding)
        return self._import_state(cache, sent.state, received), received

    def table(self, sequences: Sequence[int]) -> PageTable:
        """What these sequences hold now, with no new tokens."""
        return self._table([(self._find(sequence), []) for sequence in sequences])

    def _table(self, additions: Sequence[tuple[_Sequence, list[int]]]) -> PageTable:
        rows = []
        for (tokens, digests, holding, slot), added in additions:
            by_group = [*[holding] * (self._groups - 1), slot] if slot else [holding]
            pages = tuple(held.pages.tobytes() for held in by_group)
            generations = tuple(held.generations.tobytes() for held in by_group)
            by_page = digests.by_page(len(tokens), self._page_size).tobytes()
            rows.append(Row(pages, generations, by_page, len(tokens), tuple(added)))
        width = ceil_div(self._max_context, self._page_size)
        if self._slots:
            return page_table(rows, len(rows), self._groups, width)
        return page_table(rows, len(rows), 1, width).of_group(0)

    def _extend(self, new: Mapping[int, Any], phase: Phase, chunk: int) -> tuple[PageTable, np.ndarray]:
        """Everything that can be refused is, before anything changes."""
        rows = [(self._find(sequence), _token_ids(tokens)) for sequence, tokens in _rows_of(new).items()]
        lengths = [len(held.tokens) + len(added) for held, added in rows]
        self._require_context(max(lengths))
        pages = {
            held.holding: ceil_div(n, self._page_size) for n, (held, _) in zip(lengths, rows, strict=True)
        }
        self._require_pages(sum(count - holding.end for holding, count in pages.items()))
        for holding, count in pages.items():
            holding.grow(count)
        table = self._table(rows)
        tokens = np.zeros((len(rows), max(chunk, *table.counts)), np.int32)
        for row, (held, added) in enumerate(rows):
            tokens[row, : len(added)] = added
            held.digests.extend(added, phase)
            held.tokens.extend(added)
        return table, tokens

    def _export(self, cache: Cache, sequence: int, entries: Sequence[int], destination: Cache) -> Handoff:
        table = self.table([sequence]).of_group(0)
        return self._checked_export(_pages_of(cache), table, entries, _pages_of(destination), sequence)

    def _export_state(self, cache: Cache, sequence: int, destination: Cache) -> Handoff | None:
        if not self._slots:
            return None
        source, target = (one.only(len(one.groups) - 1) for one in (cache, destination))
        return self._checked_export(source, self.table([sequence]).of_group(-1), [0], target, sequence)

    @jax_settings.standalone
    def _checked_export(
        self, cache: Cache, table: PageTable, entries: Sequence[int], destination: Cache, sequence: int
    ) -> Handoff:
        # Only the destination's formats count, and it may lie on other devices.
        formats = jax.tree.map(lambda array: np.empty(0, array.dtype), destination)
        handoff, faults, _ = _export_pages(
            cache, table, np.array(entries, np.int32), formats, self._integrity
        )
        if fault := read_fault(faults, 0, sequence, "export"):
            raise PageFault([fault])
        return handoff

    def _import(self, cache: Cache, handoff: Handoff, holding: GroupHolding) -> Cache:
        first = holding.end
        holding.grow(first + len(handoff.lengths))
        changed = self._imported(
            _pages_of(cache), handoff, holding.pages[first:], holding.generations[first:]
        )
        return cache.with_pages(changed) if self._slots else changed

    def _import_state(self, cache: Cache, state: Handoff | None, sequence: int) -> Cache:
        slot, group = self._find(sequence).slot, self._groups - 1
        if not (state and slot):
            return cache
        return cache.with_group(group, self._imported(cache.only(group), state, slot.pages, slot.generations))

    @jax_settings.standalone
    def _imported(self, cache: Cache, handoff: Handoff, *leases: Sequence[int]) -> Cache:
        """To raise on a fault would lose the donated cache. The next step finds it, as nothing is stamped."""
        pages, generations = np.array(leases, np.uint32)
        if handoff.digests.devices() != cache.stamps[0].devices():
            handoff = jax.device_get(handoff)
        return _import_pages(cache, handoff, pages, generations, self._integrity)[0]

    def _add(self, tokens: list[int], digests: Digests, holding: GroupHolding) -> int:
        slot = SlotHolding(self._slots) if self._slots else None
        self._held[number := next(self._numbers)] = _Sequence(tokens, digests, holding, slot)
        return number

    def _find(self, sequence: int) -> _Sequence:
        if sequence not in self._held:
            raise RequestError(f"there is no sequence {sequence!r}; it was freed, or is not from new or fork")
        return self._held[sequence]

    def _require_pages(self, count: int) -> None:
        if count > self.free_pages:
            raise CapacityError(
                f"this needs {count} more pages and {self.free_pages} are free; free a sequence"
            )

    def _require_slot(self) -> None:
        if self._slots and not self._slots.free:
            raise CapacityError(
                f"all {len(self._slots.holders)} slots of recurrent state are in use; free a sequence, or "
                "give new_cache more slots"
            )

    def _require_context(self, length: int) -> None:
        if length > self._max_context:
            raise CapacityError(f"{length} tokens are more than max_context, which is {self._max_context}")


_export_pages = jax.jit(export_pages, static_argnums=4)
_import_pages = jax.jit(import_pages, static_argnums=4, donate_argnums=0)


def _pages_of(cache: Cache) -> Cache:
    return cache.without_state() if cache.groups[-1].is_recurrent else cache


def _allocator_after(stamps: Sequence[Array], devices: int) -> Allocator:
    """Of the pages that all these groups have. Its leases are newer than their stamps."""
    pages = min(map(len, stamps))
    allocator = Allocator(pages, devices)
    allocator.generations = np.max([Stamps.of(one).generation[:pages] for one in stamps], axis=0).tolist()
    return allocator


def _rows_of(new: Any) -> Mapping[int, Any]:
    if not isinstance(new, Mapping) or not new:
        raise RequestError(f"give a dictionary from sequences to their new tokens, not {new!r}")
    return new


def _token_ids(tokens: Sequence[int] | Array) -> list[int]:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31)):
        raise RequestError(f"tokens must be a list of token ids, not {tokens!r}")
    return ids.tolist()
