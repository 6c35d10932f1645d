"""The card that kernels are traced for.

Hopper multiplies with wgmma and copies with TMA. Every other card from Ampere on multiplies with mma and
copies with cp.async. Hopper has those too, so it can run what any of the others would.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.extend.backend import get_default_device

OLDEST = (8, 0)

_LARGER_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_LEAST_SHARED_KIB = 99
_RESERVED_BYTES = 1024  # of shared memory, which CUDA takes for each block


@dataclass(frozen=True)
class Card:
    """What the kernels need to know of a GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    is_interpreted: bool = False

    @classmethod
    def of(cls, device: jax.Device) -> "Card":
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count)

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Instructions that convert it."""
        return self.capability >= (8, 9)

    @property
    def multiplies_fp8(self) -> bool:
        """Faster than bfloat16. On a B200 that takes tcgen05: its mma widens FP8 first."""
        return self.has_fp8 and self.capability[0] != 10

    @property
    def shared_bytes(self) -> int:
        """The most that one block can have."""
        return 1024 * _LARGER_SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    def __str__(self) -> str:
        how = "wgmma and TMA" if self.is_hopper else "mma and cp.async"
        return f"{how} for sm_{self.capability[0]}{self.capability[1]}"

    def shared_bytes_each(self, blocks: int) -> int:
        """The most that each can have, if so many blocks are to share a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


H100 = Card((9, 0), 132)

_chosen = jax.make_user_context(None)  # part of jit's key, so one card is never served another's kernels


def _is_nvidia(device: jax.Device) -> bool:
    return "." in getattr(device, "compute_capability", "")  # AMD's read "gfx942"


def runs_kernels(device: jax.Device) -> bool:
    return _is_nvidia(device) and Card.of(device).capability >= OLDEST


def current() -> Card:
    """The default device's, unless another is targeted."""
    return _chosen.value or default()


def default() -> Card:
    """With no GPU it is an H100, as Mosaic assumes."""
    device = get_default_device()
    return Card.of(device) if _is_nvidia(device) else H100


@contextlib.contextmanager
def targeting(card: Card) -> Iterator[None]:
    """Trace and lower for `card`, in every thread: to compile with no GPU, or to run an older card's code."""
    before = _chosen.get_global()
    _chosen.set_global(card)
    try:
        # Mosaic has no public way to be told the architecture.
        with mock.patch.object(mosaic_utils, "_infer_arch", lambda: card.capability):
            yield
    finally:
        _chosen.set_global(before)


def interpreting() -> contextlib.AbstractContextManager[None]:
    """JAX's interpreter knows Hopper's operations alone."""
    return _chosen(dataclasses.replace(H100, is_interpreted=True))
