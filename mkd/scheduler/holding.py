"""One request's pages in one pool.

Its row of the page table is built from the leases that it was granted. Nothing is read back from the
allocator or the device, which is what makes the check more than a tautology.
"""

from array import array

from mkd.scheduler.allocator import Allocator, Lease


class Holding:
    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.leases: list[Lease] = []
        # The same again, in the form that a table takes.
        self.pages, self.generations = array("I"), array("I")

    def add(self, lease: Lease) -> None:
        self.pages.append(lease.page)
        self.generations.append(lease.generation)
        self.leases.append(lease)

    def grow(self, pages: int) -> None:
        while len(self.leases) < pages:
            self.add(self.allocator.grant(self.leases))

    def release(self) -> None:
        # Last page first: a prefix's tail is of no use without its head, so the tail is evicted first.
        while self.leases:
            self.allocator.release(self.leases.pop())
