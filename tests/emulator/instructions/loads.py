"""Loads and stores between registers and memory."""

import numpy as np

from tests.emulator.errors import NotEmulated
from tests.emulator.instructions.table import SCALAR, SHARED, instruction
from tests.emulator.memory import is_global
from tests.emulator.warp import BYTES, DTYPES, LANES

_ACCESS = rf"(?:\.(?P<space>global|{SHARED}))?(?:\.nc)?(?:\.v[248])?\.(?P<type>{SCALAR})"
_MATRICES = rf"\.sync\.aligned(?=.*\.m8n8)(?:\.m8n8|\.x[124]|(?P<transposed>\.trans))+(?:\.{SHARED})?\.b16"


@instruction(r"ld\.param(?:::entry)?\.(?P<type>[bu]64)")
def load_parameter(warp, d, a, *, type):
    if a.offset:
        raise NotEmulated("a parameter that is neither a pointer nor tensor maps is not emulated")
    warp.write(d, warp.read(a.base, type))


@instruction(rf"ld{_ACCESS}")
def load(warp, d, a, *, space, type):
    registers = d if isinstance(d, tuple) else (d,)
    addresses, size = warp.active(warp.address(a)), len(registers) * BYTES[type]
    if _is_global(space, addresses):
        values = warp.block.global_memory.load(warp.block.number, addresses, size)
    else:
        values = warp.block.shared_memory.load(warp.clock, addresses, size)
    if warp.mask is not None:
        values, loaded = np.zeros((LANES, size), np.uint8), values
        values[warp.mask] = loaded
    for register, value in zip(registers, values.view(DTYPES[type]).T.copy(), strict=True):
        warp.write_extended(register, value)


@instruction(rf"st{_ACCESS}")
def store(warp, a, b, *, space, type):
    by_register = np.array([warp.read(register, type) for register in (b if isinstance(b, tuple) else (b,))])
    addresses, values = warp.active(warp.address(a)), warp.active(by_register.T.copy().view(np.uint8))
    if _is_global(space, addresses):
        warp.block.global_memory.store(warp.block.number, addresses, values)
    else:
        warp.block.shared_memory.store(warp.clock, addresses, values)


@instruction(rf"red\.{SHARED}\.add\.u32")
def add_atomically(warp, a, b):
    warp.block.shared_memory.add(warp.clock, warp.active(warp.address(a)), warp.active(warp.read(b, "u32")))


@instruction(rf"ldmatrix{_MATRICES}", needs_every_lane=True)
def load_matrices(warp, d, a, *, transposed):
    """Each 8 lanes give the rows of an 8 x 8 matrix, which is then spread over one register of all 32."""
    rows = warp.block.shared_memory.load(warp.clock, warp.address(a)[: 8 * len(d)], 16)
    for register, matrix in zip(d, rows.view(np.uint16).reshape(-1, 8, 8), strict=True):
        warp.write(register, (matrix.T if transposed else matrix).ravel())


@instruction(rf"stmatrix{_MATRICES}", needs_every_lane=True)
def store_matrices(warp, a, b, *, transposed):
    matrices = np.array([warp.read(register, "b32") for register in b]).view(np.uint16).reshape(-1, 8, 8)
    rows = (matrices.swapaxes(1, 2) if transposed else matrices).ravel().view(np.uint8).reshape(-1, 16)
    warp.block.shared_memory.store(warp.clock, warp.address(a)[: len(rows)], rows)


def _is_global(space: str | None, addresses: np.ndarray) -> bool:
    return space == "global" if space else is_global(addresses[0])
