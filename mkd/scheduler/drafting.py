"""How much to draft, for each request and step: as much as gives the most tokens for the time.

Nothing here is timed. So a run repeats itself, and the processes of one mesh decide alike.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from mkd.scheduler.acceptance import CERTAIN, Draft
from mkd.scheduler.request import Request
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.state import RequestState
from mkd.text.cursor import DeadEnd

MODEL_PRIOR = 0.75  # for a drafter that does not say how sure it is
_WARM_STEPS = 4  # after a draft has stood, the next is worth waiting for


class Wanted(NamedTuple):
    """A draft that is asked for."""

    request: Request
    forced: Sequence[int]  # by its grammar, after the request's own tokens; the draft follows these
    most: int


class Drafter(Protocol):
    """One that works on the host. Whatever it gives, the output stays the same."""

    prior: float  # the best that it gives a token

    def draft(self, wanted: Sequence[Wanted]) -> Sequence[Draft]: ...

    def note_ended(self, request: Request) -> None: ...

    def reset(self) -> None:
        """After an interrupt."""
        ...


class Costs(NamedTuple):
    """Estimates in any one unit of time."""

    step: Callable[[int, int], float]  # of so many rows, with so many drafts among them
    draft: Callable[[int], float]  # of making one more for each of so many rows


class Drafting:
    """The engine's decisions about drafts. With no `drafter`, any drafts are made on the device."""

    def __init__(self, sizes: Sizes, costs: Costs | None = None, drafter: Drafter | None = None) -> None:
        self.drafter, self._sizes, self._costs = drafter, sizes, costs

    def for_step(self, states: Sequence[RequestState]) -> dict[RequestState, Sequence[int]]:
        """The drafts for a step in which each of these requests takes its last known token."""
        room = self._room({state: state.computed for state in states})
        if self.drafter:
            unasked = {state: most for state, most in room.items() if state.acceptance.draft is None}
            self._ask(self.drafter, unasked, len(states))
        drafts = {state: draft for state in room if (draft := state.acceptance.draft)}
        chances = {
            state: state.acceptance.chances(one.priors[: room[state]]) for state, one in drafts.items()
        }
        counts = self._best_counts(chances, len(states))
        return {state: drafts[state].tokens[:count] for state, count in counts.items()}

    def is_worth_waiting_for(self, in_flight: Sequence[RequestState]) -> bool:
        """Whether the next step is likely to have drafts from the host, which needs this one's tokens."""
        if not self.drafter or not (room := self._room({state: state.computed for state in in_flight})):
            return False
        is_warm = any(state.acceptance.steps_since_accepted < _WARM_STEPS for state in room)
        return bool(self.for_step(in_flight)) or is_warm

    def unseen_counts(self, starts: Mapping[RequestState, int]) -> dict[RequestState, int]:
        """How many to check of the drafts that the device is still making, for rows with these starts."""
        return self._best_counts(_hopes(self._room(starts), MODEL_PRIOR), len(starts))

    def to_make(self, starts: Mapping[RequestState, int]) -> int:
        """How many drafts the device is to make after a step with these starts."""
        if not self._sizes.drafts_on_device:
            return 0
        room = self._room({state: start + 1 for state, start in starts.items()})
        most = self._sizes.draft_tokens
        return most if self._worth_making(room, len(starts), MODEL_PRIOR, at_least=most) else 0

    def learn(self, state: RequestState, new_tokens: Sequence[int], drafts: Sequence[int]) -> None:
        """From a step that gave the request these tokens, and these drafts from the device."""
        if not self._sizes.draft_tokens:
            return
        state.acceptance.learn(new_tokens)
        if drafts:
            state.acceptance.draft = Draft(drafts, [MODEL_PRIOR] * len(drafts))

    def _room(self, starts: Mapping[RequestState, int]) -> dict[RequestState, int]:
        """The most drafts for each row that may have any."""
        if len(starts) > self._sizes.draft_batch:
            return {}
        most = self._sizes.draft_tokens
        return {
            state: room
            for state, start in starts.items()
            if (room := min(state.room_for_drafts(start), most))
        }

    def _ask(self, drafter: Drafter, room: Mapping[RequestState, int], rows: int) -> None:
        forced = {state: _amended(state, Draft(), most).tokens for state, most in room.items()}
        left = {state: most - len(forced[state]) for state, most in room.items() if most > len(forced[state])}
        counts = self._worth_making(left, rows, drafter.prior)
        wanted = [Wanted(state.request, forced[state], count) for state, count in counts.items()]
        drafts = dict(zip(counts, drafter.draft(wanted) if wanted else (), strict=True))
        for state, most in room.items():
            tokens, priors = drafts.get(state, Draft())
            whole = Draft([*forced[state], *tokens], [*[CERTAIN] * len(forced[state]), *priors])
            state.acceptance.draft = _amended(state, whole, most)

    def _worth_making(
        self, room: Mapping[RequestState, int], rows: int, prior: float, at_least: int = 0
    ) -> dict[RequestState, int]:
        """How many drafts to ask for. A drafter that has failed a request gets a trial now and then."""
        if not room or not self._costs:
            return {}
        each = self._costs.draft(rows)

        def making(count: int) -> float:
            return each * max(count, at_least)

        if not self._best_counts(_hopes(room, CERTAIN), rows, making):
            return {}
        counts = self._best_counts(_hopes(room, prior), rows, making)
        counts |= {state: 1 for state in room if state not in counts and state.acceptance.is_due_a_trial()}
        return counts if each else {state: room[state] for state in counts}

    def _best_counts(
        self,
        chances: Mapping[RequestState, Sequence[float]],
        rows: int,
        making: Callable[[int], float] = lambda count: 0.0,
    ) -> dict[RequestState, int]:
        """The likeliest drafts, as many as give the most tokens for the time. Rows with none are left out."""
        if not chances or not self._costs:
            return {}
        drafts = [(chance, state) for state, each in chances.items() for chance in each]
        drafts.sort(key=lambda draft: -draft[0])
        counts: dict[RequestState, int] = {}
        tokens, best_speed, best = float(rows), rows / self._costs.step(rows, 0), dict(counts)
        for taken, (chance, state) in enumerate(drafts, start=1):
            tokens += chance
            counts[state] = counts.get(state, 0) + 1
            speed = tokens / (self._costs.step(rows, taken) + making(max(counts.values())))
            if speed > best_speed and not math.isclose(speed, best_speed):
                best_speed, best = speed, dict(counts)
        return best


def _hopes(room: Mapping[RequestState, int], prior: float) -> dict[RequestState, list[float]]:
    return {state: state.acceptance.chances([prior] * most) for state, most in room.items()}


def _amended(state: RequestState, draft: Draft, most: int) -> Draft:
    """As far as it can stand, with what the request's grammar forces."""
    request, tokens = state.request, state.before_its_end(draft.tokens[:most])
    if not (cursor := request.steering and request.steering.cursor):
        return Draft(tokens, draft.priors[: len(tokens)])
    try:
        tokens, are_forced = cursor.amend(request.token_ids[request.unspoken :], tokens, most)
    except DeadEnd:  # which steering reports
        return Draft()
    tokens = state.before_its_end(tokens)
    return Draft(tokens, [CERTAIN if are_forced[at] else draft.priors[at] for at in range(len(tokens))])
