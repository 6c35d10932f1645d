"""Global and shared memory. Every access is checked for its bounds, its alignment, and races.

What no one has written holds 0xFF, which is NaN in every float type.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tests.emulator.barriers import FIRST_MBARRIER, Clock, MBarrier
from tests.emulator.errors import KernelFault

SHARED_START = 1024  # CUDA keeps the first KiB
UNWRITTEN = 0xFF

_BUFFER_BITS = 40  # of an address, so that running off one buffer never reaches the next
_NOBODY, _SEVERAL = -1, -2
_RUNNING = np.iinfo(np.int32).max  # the time of an asynchronous access that has not been awaited

# Indices of shared memory's 4-byte words, by which races are tracked.
Words = np.ndarray


def buffer_address(index: int) -> int:
    return (index + 1) << _BUFFER_BITS


def is_global(address: int) -> bool:
    return address >= buffer_address(0)


def swizzled(addresses: np.ndarray, swizzle: int) -> np.ndarray:
    """Where TMA and wgmma find these pieces of 16 bytes: each line of 128 has them in an order of its own."""
    return addresses ^ (addresses >> 7 & swizzle // 16 - 1) << 4


def _check_alignment(addresses: np.ndarray, size: int) -> None:
    if np.bitwise_or.reduce(addresses) % size:
        raise KernelFault(f"a misaligned access of {size} bytes")


class GlobalMemory:
    """Blocks run in no order, so inputs are only read, and a byte that one block writes is its alone."""

    def __init__(
        self, inputs: Sequence[np.ndarray], output_bytes: Sequence[int], aliases: Mapping[int, int]
    ) -> None:
        """`aliases` gives the output of each input that is updated in place."""
        self.outputs = [np.full(size, UNWRITTEN, np.uint8) for size in output_bytes]
        self.buffers = [*inputs, *self.outputs]
        self.owners = [None] * len(inputs) + [np.full(size, _NOBODY, np.int32) for size in output_bytes]
        for source, output in aliases.items():
            self.outputs[output][:] = inputs[source]
            self.buffers[source], self.owners[source] = (
                self.outputs[output],
                self.owners[len(inputs) + output],
            )

    def load(self, block: int, addresses: np.ndarray, size: int) -> np.ndarray:
        """`[addresses, size]` bytes."""
        rows, indices = self._rows(block, addresses, size, writing=False)
        return rows[indices]

    def store(self, block: int, addresses: np.ndarray, values: np.ndarray) -> None:
        rows, indices = self._rows(block, addresses, values.shape[1], writing=True)
        rows[indices] = values

    def box(
        self, block: int, address: int, shape: Sequence[int], strides: Sequence[int], writing: bool
    ) -> np.ndarray:
        """A view of strided bytes."""
        end = address + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
        index = self._buffer_holding(address, end, writing)
        offset = address - buffer_address(index)
        if (owners := self.owners[index]) is not None:
            owner_strides = [stride * owners.itemsize for stride in strides]
            in_box = np.ndarray(shape, owners.dtype, owners, offset * owners.itemsize, owner_strides)
            _claim(block, in_box, ..., writing)
        return np.ndarray(shape, np.uint8, self.buffers[index], offset, strides)

    def _rows(
        self, block: int, addresses: np.ndarray, size: int, writing: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        _check_alignment(addresses, size)
        index = self._buffer_holding(int(addresses.min()), int(addresses.max()) + size, writing)
        buffer, indices = self.buffers[index], (addresses - buffer_address(index)) // size
        whole = len(buffer) // size * size
        if (owners := self.owners[index]) is not None:
            _claim(block, owners[:whole].reshape(-1, size), indices, writing)
        return buffer[:whole].reshape(-1, size), indices

    def _buffer_holding(self, start: int, end: int, writing: bool) -> int:
        index = (start + (1 << _BUFFER_BITS - 1) >> _BUFFER_BITS) - 1  # the nearest
        if not 0 <= index < len(self.buffers):
            raise KernelFault(f"out of bounds: no buffer is near the address {start:#x}")
        start, end, size = (
            start - buffer_address(index),
            end - buffer_address(index),
            len(self.buffers[index]),
        )
        if start < 0 or end > size:
            raise KernelFault(f"out of bounds: bytes {start} to {end} of buffer {index}, which has {size}")
        if writing and self.owners[index] is None:
            raise KernelFault(f"buffer {index} is an input, and is written")
        return index


def _claim(block: int, owners: np.ndarray, indices: object, writing: bool) -> None:
    """An owner is twice its block's number, plus 1 once it has written. Only readers can be `_SEVERAL`."""
    found = owners[indices]
    is_foreign = (found != _NOBODY) & (found >> 1 != block)
    if (others := found[is_foreign & (writing | (found & 1 == 1))]).size:
        other = "another block" if others[0] == _SEVERAL else f"block {others[0] >> 1}"
        raise KernelFault(f"a race: {other} uses the same bytes of an output")
    owners[indices] = np.where(is_foreign, _SEVERAL, np.maximum(found, 2 * block + writing))


class SharedMemory:
    """One block's. Each word remembers its last write, and each warp's last read of it and addition to it.

    An access races with an earlier one, unless both read, both add atomically, or its clock has reached the
    earlier one's time.
    """

    def __init__(self, size: int, warps: int) -> None:
        self.end = SHARED_START + size
        self.bytes = np.full(self.end + -self.end % 16, UNWRITTEN, np.uint8)
        words = len(self.bytes) // 4
        self.writers = np.zeros(words, np.uint8)  # an entry of the clock: a warp, or a copy's mbarrier
        self.written_at = np.zeros(words, np.int32)
        self.read_at, self.read_asynchronously_at = np.zeros((2, warps, words), np.int32)
        self.added_at: np.ndarray | None = (
            None  # until there is an addition, which spares most kernels a check
        )

    def load(self, clock: Clock, addresses: np.ndarray, size: int) -> np.ndarray:
        """`[addresses, size]` bytes."""
        indices, words = _footprint(addresses.tobytes(), size, self.end)
        self._check_writes(clock, words, is_asynchronous=False)
        self.read_at[clock.warp][words] = clock.now
        return self.bytes.reshape(-1, size).take(indices, axis=0)

    def store(self, clock: Clock, addresses: np.ndarray, values: np.ndarray) -> None:
        size = values.shape[1]
        indices, words = _footprint(addresses.tobytes(), size, self.end)
        before = self.bytes.view(np.uint32)[words]
        self.bytes.reshape(-1, size)[indices] = values
        # Every warp stores a value that they all hold, and only the first changes anything.
        changed = words[before != self.bytes.view(np.uint32)[words]]
        self._check_writes(clock, changed, is_asynchronous=False)
        self._check_reads(clock, changed, is_asynchronous=False)
        self.writers[words], self.written_at[words] = clock.warp, clock.now

    def add(self, clock: Clock, addresses: np.ndarray, values: np.ndarray) -> None:
        """Atomically, a word at each address."""
        _, words = _footprint(addresses.tobytes(), 4, self.end)
        self._check_stores(clock, words, is_asynchronous=False)
        self._check_reads(clock, words, is_asynchronous=False)
        np.add.at(self.bytes.view(np.uint32), words, values)
        if self.added_at is None:
            self.added_at = np.zeros_like(self.read_at)
        self.added_at[clock.warp][words] = clock.now

    def start_reading(self, clock: Clock, addresses: np.ndarray) -> tuple[np.ndarray, Words]:
        """For TMA or wgmma: 16 bytes from each address, and the words to give to `finish_reading`."""
        indices, words = _footprint(addresses.tobytes(), 16, self.end)
        self._check_writes(clock, words, is_asynchronous=True)
        self.read_asynchronously_at[clock.warp][words] = _RUNNING
        return self.bytes.reshape(-1, 16).take(indices, axis=0), words

    def finish_reading(self, clock: Clock, finished: Sequence[Words], running: Sequence[Words]) -> None:
        read_at = self.read_asynchronously_at[clock.warp]
        for words in finished:
            read_at[words] = clock.now
        for words in running:
            read_at[words] = _RUNNING

    def start_writing(self, clock: Clock, addresses: np.ndarray, values: np.ndarray) -> Words:
        """For cp.async: 16 bytes to each address. Returns the words to give to `finish_writing`."""
        indices, words = _footprint(addresses.tobytes(), 16, self.end)
        self._check_writes(clock, words, is_asynchronous=False)
        self._check_reads(clock, words, is_asynchronous=False)
        self.bytes.reshape(-1, 16)[indices] = values
        self.writers[words], self.written_at[words] = clock.warp, _RUNNING
        return words

    def finish_writing(self, clock: Clock, finished: Sequence[Words]) -> None:
        """From now on they count as the warp's own stores."""
        for words in finished:
            self.written_at[words] = clock.now

    def copy_in(self, clock: Clock, addresses: np.ndarray, values: np.ndarray, barrier: MBarrier) -> None:
        """For TMA: 16 bytes to each address. They may be used by those who await the barrier's phase."""
        indices, words = _footprint(addresses.tobytes(), 16, self.end)
        self._check_writes(clock, words, is_asynchronous=True)
        self._check_reads(clock, words, is_asynchronous=True)
        self.bytes.reshape(-1, 16)[indices] = values
        barrier.last_copy_phase = barrier.phases + 1
        self.writers[words], self.written_at[words] = barrier.entry, barrier.last_copy_phase
        barrier.deliver(values.size)

    def _check_writes(self, clock: Clock, words: Words, is_asynchronous: bool) -> None:
        self._check_stores(clock, words, is_asynchronous)
        if self.added_at is not None:
            _check_each_warp(clock, self.added_at[:, words], is_asynchronous, "addition to")

    def _check_stores(self, clock: Clock, words: Words, is_asynchronous: bool) -> None:
        writers, times = self.writers[words], self.written_at[words]
        is_unordered = times > (clock.fenced_times if is_asynchronous else clock.times).take(writers)
        if not is_unordered.any():
            return
        writer, time = writers[is_unordered][0], times[is_unordered][0]
        if writer >= FIRST_MBARRIER or time == _RUNNING:
            raise KernelFault("a race: a copy into this shared memory has not been awaited")
        missing = "barrier" if time > clock.times[writer] else "proxy fence"
        raise KernelFault(f"a race: no {missing} follows warp {writer}'s store to this shared memory")

    def _check_reads(self, clock: Clock, words: Words, is_asynchronous: bool) -> None:
        if (self.read_asynchronously_at[:, words] > clock.times[: len(self.read_at), None]).any():
            raise KernelFault("a race: a wgmma or a copy may still be reading this shared memory")
        _check_each_warp(clock, self.read_at[:, words], is_asynchronous, "load from")


def _check_each_warp(clock: Clock, times: np.ndarray, is_asynchronous: bool, access: str) -> None:
    """`times` is `[warps, words]`: when each last made that kind of access."""
    known = clock.times[: len(times), None]
    is_unordered = times > (clock.fenced_times[: len(times), None] if is_asynchronous else known)
    if is_unordered.any():
        missing = "barrier" if (times > known).any() else "proxy fence"
        warp = is_unordered.any(axis=1).argmax()
        raise KernelFault(f"a race: no {missing} follows warp {warp}'s {access} this shared memory")


@functools.lru_cache(maxsize=1 << 14)
def _footprint(packed_addresses: bytes, size: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """Each access's index among those of its size, and all their words. Loops use the same few again."""
    addresses = np.frombuffer(packed_addresses, np.int64)
    _check_alignment(addresses, size)
    if addresses.min() < SHARED_START or addresses.max() + size > end:
        first, last, size = (n - SHARED_START for n in (addresses.min(), addresses.max() + size, end))
        raise KernelFault(f"out of bounds: bytes {first} to {last} of shared memory, which has {size}")
    return addresses // size, (addresses[:, None] // 4 + np.arange(-(-size // 4))).ravel()
