"""Break a running engine on purpose, to see what the page check makes of it.

Each injection does what a real bookkeeping bug would do. Where that takes a second party, a ghost stands
in for a request that came and went: it takes real leases and writes real KV and stamps. Where a
model has several cache groups, pages are damaged in the last: the narrowest window's, the recent
tokens' or a drafter's.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mkd.base import jax_settings, validate
from mkd.cache.payload import Part
from mkd.engine.engine import Engine, Internals
from mkd.errors import RequestError
from mkd.scheduler.allocator import Allocator, Lease
from mkd.scheduler.ledger import Digests
from mkd.scheduler.pool import GroupHolding
from mkd.scheduler.request import Request
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Import, InFlight, Outcomes, Prediction, Row, Step

__all__ = ["HANDOFF_KINDS", "KINDS", "UNDETECTED_KINDS", "inject"]

Launch = Callable[[Step | Import], InFlight]


def inject(llm: Engine, request: Request, kind: str) -> None:
    """Make `request` the victim of a fault. If it cannot take effect, raise RequestError and change nothing.

    `KINDS` and `UNDETECTED_KINDS` apply to a decoding request, `HANDOFF_KINDS` to one not yet handed off.
    """
    validate.known_names("fault kind", [kind], [*KINDS, *HANDOFF_KINDS, *UNDETECTED_KINDS], RequestError)
    if not isinstance(request, Request):
        raise RequestError(f"{request!r} was not submitted to this engine")

    @jax_settings.standalone
    def strike(engine: Internals) -> str | None:
        if obstacle := _obstacle(engine, request, kind):
            return obstacle
        victim = engine.scheduler.stages.live[request.id]
        if kind in _IN_FLIGHT:
            _Saboteur.of(engine).add(victim, kind)
        else:
            _AT_REST[kind](engine, victim)
        return None

    if obstacle := llm.with_internals(strike):
        raise RequestError(f"cannot inject {kind} into request {request.id}: {obstacle}")


def _obstacle(engine: Internals, request: Request, kind: str) -> str | None:
    scheduler, stages = engine.scheduler, engine.scheduler.stages
    if request.finish_reason:
        return "it has ended"
    if not (victim := stages.state_of(request)):
        return "it was not submitted to this engine"
    if (
        kind in _IN_FLIGHT
        and isinstance(scheduler.device, _Saboteur)
        and request.id in scheduler.device.kinds
    ):
        return "another injection is waiting for its next step or handoff"
    if kind in HANDOFF_KINDS:
        if request.id in stages.decoding:
            return "it has already been handed off"
        return "it ends in prefill, with no handoff" if request.settings.max_tokens == 1 else None
    if request.id not in stages.decoding:
        return "it is not decoding yet; step first"
    pages = _tail(engine, victim) + 1 - _holding(victim).first
    if kind == "swapped_pages" and pages < 2:
        return "it has only one page"
    if kind == "stale_input" and len({*request.prompt_token_ids, *request.token_ids}) < 2:
        return "all its tokens are the same"
    ghost_pages = {"wrong_page": 1, "foreign_row": pages, "foreign_pages": pages}.get(kind, 0)
    in_other_groups = [int(kind == "double_allocation")] * (len(stages.decode_pool.groups) - 1)
    if not stages.decode_pool.has_free([*in_other_groups, ghost_pages]):
        return "the pool has no free page for the other party"
    return None


# Faults in what the host and the pool hold between steps.


def _holding(victim: RequestState) -> GroupHolding:
    assert victim.holding
    return victim.holding.groups[-1]


def _allocator(engine: Internals) -> Allocator:
    return engine.scheduler.stages.decode_pool.allocators[-1]


def _tail(engine: Internals, victim: RequestState) -> int:
    """The entry of the last page with tokens. Decode has written to it, so no one shares it."""
    return engine.scheduler.sizes.pages_for(victim.computed) - 1


def _stamp_as_ghost(
    engine: Internals, leases: Sequence[Lease], first_entry: int = 0, length: int = 1
) -> None:
    """Import pages of another sequence of `length` tokens, as its handoff would."""
    workers, page_size = engine.workers, engine.scheduler.sizes.page_size
    tokens = [workers.decode.weights.setup.config.vocab] * length  # which no real request can have
    ghost = Digests()
    ghost.extend(tokens, "prefill")
    digests = ghost.by_page(length, page_size)
    part = Part(len(engine.scheduler.sizes.decode_groups) - 1, range(1))
    held = workers.decode.cache_of(part.group)
    blank, _, _ = held.deserialise(held.blank_payload(part), part)
    for entry, lease in enumerate(leases, start=first_entry):
        end = min((entry + 1) * page_size, length)
        handoff = blank.replace(
            digests=np.full(1, digests[entry], np.uint32), lengths=np.full(1, end, np.uint32)
        )
        held.import_pages(handoff, part.group, [lease])


def _regrant(engine: Internals, page: int) -> Lease:
    """What an allocator does after it has lost track of a page's holder."""
    allocator = _allocator(engine)
    allocator.free[page] = None
    allocator.free.move_to_end(page, last=False)
    return allocator.grant()


def _reuse(engine: Internals, page: int) -> None:
    ghost = _regrant(engine, page)
    _stamp_as_ghost(engine, [ghost])
    _allocator(engine).release(ghost)


def _stale_page(engine: Internals, victim: RequestState) -> None:
    """The page is freed early and rewritten by its next owner, while the victim still maps it."""
    lease = _holding(victim).leases[_tail(engine, victim)]
    _allocator(engine).release(lease)
    _reuse(engine, lease.page)


def _double_allocation(engine: Internals, victim: RequestState) -> None:
    """The page is granted again while held, and its second owner decodes into it."""
    ghost = _regrant(engine, _holding(victim).leases[_tail(engine, victim)].page)
    allocators = engine.scheduler.stages.decode_pool.allocators
    leases = [*(allocator.grant() for allocator in allocators[:-1]), ghost]
    pages, generations = (
        tuple(np.uint32(word).tobytes() for word in words) for words in zip(*leases, strict=True)
    )
    engine.workers.decode.launch(Step("decode", (Row(pages, generations, b"", 0, (0,)),)))
    for allocator, lease in zip(allocators, leases, strict=True):
        allocator.release(lease)


def _map_ghost_pages(engine: Internals, victim: RequestState, first: int) -> None:
    """From `first` on, map a ghost's pages under its generations, as if the counters happened to be equal."""
    holding = _holding(victim)
    leases = [holding.allocator.grant() for _ in range(first, _tail(engine, victim) + 1)]
    _stamp_as_ghost(engine, leases, first, victim.computed)
    for entry, lease in enumerate(leases, start=first):
        holding.pages[entry], holding.generations[entry] = lease
        holding.allocator.release(holding.leases[entry])
        holding.leases[entry] = lease  # kept from reuse, or its next owner would give the fault away


def _foreign_pages(engine: Internals, victim: RequestState) -> None:
    """The victim swaps holdings with a ghost of the same length, whose leases and stamps all agree."""
    assert victim.holding
    ghost = GroupHolding(_allocator(engine), first=_holding(victim).first)
    ghost.grow(_tail(engine, victim) + 1)
    _stamp_as_ghost(engine, list(ghost.leases.values()), ghost.first, victim.computed)
    _holding(victim).release_from(0)
    victim.holding.groups[-1] = ghost


def _swapped_pages(engine: Internals, victim: RequestState) -> None:
    first, tail = _holding(victim).first, _tail(engine, victim)
    for words in (_holding(victim).pages, _holding(victim).generations):
        words[first], words[tail] = words[tail], words[first]


def _length_off_by_one(engine: Internals, victim: RequestState) -> None:
    victim.computed -= 1


def _page_out_of_range(engine: Internals, victim: RequestState) -> None:
    _holding(victim).pages[_tail(engine, victim)] = len(_allocator(engine).holders)


def _edit_contents(edit: Callable[[jax.Array], jax.Array], engine: Internals, victim: RequestState) -> None:
    """Change the victim's last page in the model's last group, and leave its stamp as it is."""
    assert victim.holding
    held = engine.workers.decode.caches[0]
    cache, page = held.cache, victim.holding.groups[held.groups[-1]].leases[_tail(engine, victim)].page
    group = cache.only(len(cache.groups) - 1)
    for layer in group.layers:
        for name, pages in layer.items():
            edited = pages.orient(pages.encode(edit(pages.decode(pages.gather(jnp.int32(page))))))
            arrays = jax.tree.map(
                lambda old, new: jax.device_put(old.at[page].set(new), old.sharding), pages.arrays, edited
            )
            layer[name] = pages.replace(arrays=arrays)
    held.cache = cache.with_group(len(cache.groups) - 1, group)


_AT_REST: dict[str, Callable[[Internals, RequestState], None]] = {
    "stale_page": _stale_page,
    "double_allocation": _double_allocation,
    "wrong_page": lambda engine, victim: _map_ghost_pages(engine, victim, _tail(engine, victim)),
    "swapped_pages": _swapped_pages,
    "foreign_row": lambda engine, victim: _map_ghost_pages(engine, victim, _holding(victim).first),
    "length_off_by_one": _length_off_by_one,
    "page_out_of_range": _page_out_of_range,
    "nan_contents": functools.partial(_edit_contents, lambda values: values * jnp.nan),
    "foreign_pages": _foreign_pages,
    "bit_flip": functools.partial(_edit_contents, jnp.negative),  # each value's sign bit
}


# Faults on the way to the device and back. Each stands in for `launch`, once.


def _stale_input(engine: Internals, victim: RequestState, work: Step, launch: Launch) -> InFlight:
    """The victim's row is fed the latest earlier token that differs from the right one."""
    known, rows = victim.request.prompt_token_ids + victim.request.token_ids, list(work.rows)
    index = _index_of(victim, work)
    earlier_first = [*reversed(known[: victim.computed]), *known]
    stale = next(token for token in earlier_first if token != rows[index].tokens[0])
    rows[index] = rows[index]._replace(tokens=(stale, *rows[index].tokens[1:]))
    return launch(work._replace(rows=tuple(rows)))


def _crossed_outputs(engine: Internals, victim: RequestState, work: Step, launch: Launch) -> InFlight:
    """The victim is given the result of the row before it, or of a ghost's if it is alone."""
    launched, index = launch(work), _index_of(victim, work)

    def crossed() -> Outcomes:
        outcomes = list(launched.wait())
        own, other = outcomes[index], outcomes[index - 1]
        if isinstance(own, Prediction):
            if not isinstance(other, Prediction) or other.receipt == own.receipt:
                tokens = [
                    (token + 1) % engine.workers.decode.weights.setup.config.vocab for token in own.tokens
                ]
                other = own._replace(
                    tokens=tokens, receipt=own.receipt._replace(digest=own.receipt.digest ^ 1)
                )
            outcomes[index] = other._replace(logits=own.logits)
        return outcomes

    return launched._replace(wait=crossed)


def _lost_handoff(engine: Internals, victim: RequestState, work: Import, launch: Launch) -> InFlight:
    return launch(work._replace(leases=({},) * len(work.leases)))


@jax_settings.standalone
def _late_handoff(engine: Internals, victim: RequestState, work: Import, launch: Launch) -> InFlight:
    """The transfer is given up for lost and its last page reused. Then the data arrives after all."""
    if leases := work.leases[-1]:  # a prefill process may have been asked for none before the injection
        _reuse(engine, leases[max(leases)].page)
    return launch(work)


def _index_of(victim: RequestState, work: Step) -> int:
    return [row.request_id for row in work.rows].index(victim.id)


_IN_FLIGHT: dict[str, Callable[..., InFlight]] = {
    "stale_input": _stale_input,
    "crossed_outputs": _crossed_outputs,
    "lost_handoff": _lost_handoff,
    "late_handoff": _late_handoff,
}


class _Saboteur:
    """Stands between the scheduler and its device, and tampers with each victim's next step or handoff."""

    def __init__(self, engine: Internals) -> None:
        self.kinds: dict[int, str] = {}  # by request id
        self._engine, self._device = engine, engine.scheduler.device

    @classmethod
    def of(cls, engine: Internals) -> "_Saboteur":
        if not isinstance(engine.scheduler.device, _Saboteur):
            engine.scheduler.device = cls(engine)
        return engine.scheduler.device

    def add(self, victim: RequestState, kind: str) -> None:
        live = self._engine.scheduler.stages.live
        self.kinds = {id: waiting for id, waiting in self.kinds.items() if id in live} | {victim.id: kind}
        if kind in HANDOFF_KINDS:  # there must be a transfer to act on, even if the whole prompt is there
            victim.may_share_decode_pages = False

    def reset(self) -> None:
        self._device.reset()

    def export(self, source: Row, first_entries: Sequence[int]) -> Sequence[object]:
        return self._device.export(source, first_entries)

    def launch(self, work: Step | Import) -> InFlight:
        is_handoff = isinstance(work, Import)
        if isinstance(work, Import):
            ids = [work.request_id]
        else:
            ids = [row.request_id for row in work.rows if work.phase == "decode"]
        launch: Launch = self._device.launch
        for id in ids:
            if id in self.kinds and (self.kinds[id] in HANDOFF_KINDS) == is_handoff:
                victim = self._engine.scheduler.stages.live[id]
                victim.may_share_decode_pages = True
                tamper = _IN_FLIGHT[self.kinds.pop(victim.id)]
                launch = functools.partial(tamper, self._engine, victim, launch=launch)
        return launch(work)


HANDOFF_KINDS = ("lost_handoff", "late_handoff")
UNDETECTED_KINDS = ("bit_flip",)
KINDS = tuple(kind for kind in _AT_REST | _IN_FLIGHT if kind not in HANDOFF_KINDS + UNDETECTED_KINDS)
