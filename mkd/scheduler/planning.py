"""What the device does next. This is host work alone: it grants pages, and launches nothing."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

from mkd.scheduler.plans import HandoffPlan, Row, StepPlan, result_of_row
from mkd.scheduler.request import Request
from mkd.scheduler.stages import Stages


def plan_prefill(stages: Stages, room: int, shortest_first: bool) -> StepPlan | None:
    """The next piece of as many prompts as fit in a step of `room` tokens.

    A piece is never cut short to fit beside others, so its borders do not depend on its neighbours.
    """
    sizes, allocator = stages.sizes, stages.prefill_allocator

    def hits(request: Request) -> list[int]:
        # The last token is always computed, since its logits are needed.
        return allocator.lookup(request.prefix_keys[: (len(request.prompt_token_ids) - 1) // sizes.page_size])

    def tokens_left(request: Request) -> int:
        cached = request.computed if request.holding else len(hits(request)) * sizes.page_size
        return len(request.prompt_token_ids) - cached

    candidates = [*filter(tokens_left, stages.prefilling.values()), *stages.next_waiting()]
    if shortest_first:
        candidates.sort(key=tokens_left)
    pieces: dict[Request, int] = {}
    for request in candidates:
        lengths = [*pieces.values(), min(tokens_left(request), room)]
        if sum(lengths) > room or len(lengths) > sizes.prefill_rows(max(lengths)):
            break
        if not request.holding:
            found = hits(request)
            if stages.awaits_prefix(request, len(found)):
                continue
            if not stages.admit(request, allocator, found, len(request.prompt_token_ids)):
                break
            request.note_cached(request.computed)
            stages.counts.prefix_hit_tokens += request.computed
        pieces[request] = lengths[-1]
    rows = tuple(
        row_for(
            request, request.prompt_token_ids[request.computed : request.computed + length], sizes.page_size
        )
        for request, length in pieces.items()
        if request.holding  # or a later one has displaced it
    )
    while len(rows) > 1 and not sizes.is_worth_batching([len(row.tokens) for row in rows]):
        rows = rows[:-1]
    return StepPlan("prefill", rows) if rows else None


def next_to_hand_off(stages: Stages) -> Request | None:
    """Of the whole prompts in the prefill pool, the oldest of the group with the fewest decoding."""
    whole = [one for one in stages.prefilling.values() if one.computed == len(one.prompt_token_ids)]
    if not whole:
        return None
    decoding = Counter(request.group for request in stages.decoding.values())
    return min(whole, key=lambda request: decoding[request.group])


def decode_hits(stages: Stages, request: Request) -> list[int]:
    return stages.decode_allocator.lookup(request.prefix_keys) if request.may_share_decode_pages else []


def plan_handoff(stages: Stages, request: Request) -> HandoffPlan | None:
    """Move the request to the decode pool. None if that has no room yet."""
    hits, sizes = decode_hits(stages, request), stages.sizes
    if not (destination := stages.reserve(request, stages.decode_allocator, hits, request.known)):
        return None
    source = row_for(request, (), sizes.page_size)
    assert request.holding
    request.holding.release()  # the export is launched before anything else can write these pages
    request.holding = destination
    return arrival(stages, request, len(hits), source)


def arrival(
    stages: Stages, request: Request, first_entry: int, source: Row | Sequence[object]
) -> HandoffPlan:
    """Start decoding a request that has its decode pages, with the plan that fills them."""
    assert request.holding
    stages.decoding[request.id] = stages.prefilling.pop(request.id)
    leases = request.holding.leases[first_entry : stages.sizes.pages_for(len(request.prompt_token_ids))]
    return HandoffPlan(request.id, source, first_entry, tuple(leases))


def plan_decode(stages: Stages) -> StepPlan | None:
    """A row for each decoding request, when no step is in flight."""
    allocator = stages.decode_allocator
    for request in list(stages.decoding.values()):
        while request.holding and stages.lacks_pages(request, request.computed + 1):
            if allocator.free:
                request.holding.add(allocator.grant(request.holding.leases))
            else:
                stages.preempt_one_of(stages.holders_in(allocator))
    page_size = stages.sizes.page_size
    rows = tuple(row_for(one, [one.token_at(one.computed)], page_size) for one in stages.decoding.values())
    return StepPlan("decode", rows) if rows else None


def plan_decode_ahead(stages: Stages, in_flight: Mapping[int, int]) -> StepPlan | None:
    """The step after the one in flight, whose rows are given by request id.

    None if pages are short, since the step in flight may yet free some, and nobody need be preempted.
    """
    starts = {one: one.computed + (one.id in in_flight) for one in stages.decoding.values()}
    starts = {request: start for request, start in starts.items() if start < request.most_cached}
    # A token that the host chooses is not on the device. Its request sits this step out, if few do.
    undecided = [one for one, start in starts.items() if one.choose and start >= one.known]
    if 2 * len(undecided) >= len(starts):
        return None
    for request in undecided:
        del starts[request]
    growing = [
        one.holding for one, start in starts.items() if one.holding and stages.lacks_pages(one, start + 1)
    ]
    if len(growing) > len(stages.decode_allocator.free):
        return None
    for holding in growing:
        holding.add(stages.decode_allocator.grant(holding.leases))
    rows = []
    for request, start in starts.items():
        token = request.token_at(start) if start < request.known else result_of_row(in_flight[request.id])
        rows.append(row_for(request, [token], stages.sizes.page_size, start - request.computed))
    return StepPlan("decode", tuple(rows))


def row_for(request: Request, tokens: Sequence[int], page_size: int, tokens_in_flight: int = 0) -> Row:
    assert request.holding
    start = request.computed + tokens_in_flight
    pages, generations = _frozen(request.holding.pages), _frozen(request.holding.generations)
    digests = _frozen(request.ledger.page_digests(start, page_size))
    forced = request.forced_after(start + len(tokens))
    return Row(
        request.id,
        pages,
        generations,
        digests,
        start,
        tuple(tokens),
        request.draw,
        forced,
        request.wants_logits,
    )


def _frozen(words: array) -> memoryview:
    return memoryview(words.tobytes()).cast("I")
