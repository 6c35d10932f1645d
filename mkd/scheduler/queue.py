"""The requests that wait, in an order that shares the engine evenly among groups."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping

from mkd.scheduler.request import Request


class Queue:
    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, OrderedDict[int, Request]] = OrderedDict()  # oldest first
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, request: Request, *, first: bool = False) -> None:
        members = self._groups.setdefault(request.group, OrderedDict())
        members[request.id] = request
        self._length += 1
        if first:
            members.move_to_end(request.id, last=False)
            self._groups.move_to_end(request.group, last=False)

    def discard(self, request: Request) -> None:
        members = self._groups.get(request.group)
        if members and members.pop(request.id, None):
            self._length -= 1
            if not members:
                del self._groups[request.group]

    def next_in_turn(self, count: int, running: Mapping[Hashable, int]) -> list[Request]:
        """Each turn goes to the group that would have the fewest requests running, and then to the oldest."""

        def turns(age: int, group: Hashable) -> Iterator[tuple[int, int, Request]]:
            for before, request in enumerate(self._groups[group].values(), start=running.get(group, 0)):
                yield before, age, request

        # Among this many groups, `count` have nothing running, so no later group can have a turn.
        groups = itertools.islice(self._groups, count + len(running))
        merged = heapq.merge(*itertools.starmap(turns, enumerate(groups)))
        return [request for _, _, request in itertools.islice(merged, count)]
