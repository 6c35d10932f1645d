"""mma, and Hopper's wgmma, in which each warp of a warpgroup computes its own 16 of the 64 rows.

The products are summed in float64, and rounded once. Real tensor cores truncate, and keep fewer bits for FP8.
"""

import functools

import numpy as np

from tests.emulator.errors import NotEmulated
from tests.emulator.instructions.table import instruction
from tests.emulator.memory import swizzled
from tests.emulator.warp import BYTES, DTYPES, LANES, Promised, Warp

_INPUT = r"f16|bf16|e4m3|e5m2"
_ROWS = 16


@instruction(
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k(?:16|32)\.f32\.(?P<a_type>{_INPUT})\.(?P<b_type>{_INPUT})",
    needs_every_lane=True,
)
def multiply(warp, d, a, b, adds_to_d, a_sign, b_sign, *transposes, n, a_type, b_type):
    *_, a_transposed, b_transposed = "0", "0", *transposes
    if isinstance(a, tuple):
        left = _from_registers(warp, a, a_type)
    else:
        left = _from_shared_memory(warp, a, a_type, warp.index % 4 * _ROWS, _ROWS, a_transposed == "1")
    right = _from_shared_memory(warp, b, b_type, 0, int(n), b_transposed == "1")
    by_register = _by_register(left @ right.T * (int(a_sign) * int(b_sign)))
    if warp.uniform(warp.read(adds_to_d, "pred")):
        held = [warp.registers[register] for register in d]
        # One wgmma may add to what another has yet to finish.
        by_register += np.array([h.value if h.__class__ is Promised else h for h in held]).view(np.float32)
    group = warp.groups["wgmma"][-1]
    for register, value in zip(d, by_register.astype(np.float32).view(np.uint32), strict=True):
        warp.registers[register] = Promised(value, group)


@instruction(
    rf"mma\.sync\.aligned\.m16n8k(?:16(?=.*f16)|32(?!.*f16))\.row\.col"
    rf"\.f32\.(?P<a_type>{_INPUT})\.(?P<b_type>{_INPUT})\.f32",
    needs_every_lane=True,
)
def multiply_in_one_warp(warp, d, a, b, c, *, a_type, b_type):
    """Each of `b` holds 16 bytes of all 8 columns."""
    halves = np.array([warp.read(register, "b32") for register in b]).reshape(2, 8, 4)
    right = _widened(halves.swapaxes(0, 1).reshape(8, -1), b_type)
    sums = _by_register(_from_registers(warp, a, a_type) @ right.T) + [warp.read(one, "f32") for one in c]
    for register, value in zip(d, sums.astype(np.float32), strict=True):
        warp.write(register, value)


def _by_register(product: np.ndarray) -> np.ndarray:
    """Four registers cover 8 columns: rows r and r + 8 of lanes 4r to 4r + 3, each with two neighbours."""
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, LANES)


def _from_registers(warp: Warp, registers: tuple[str, ...], type: str) -> np.ndarray:
    """Each holds 16 bytes of 8 rows: the upper and lower left, and then the upper and lower right."""
    quarters = np.array([warp.read(register, "b32") for register in registers]).reshape(2, _ROWS, 4)
    return _widened(quarters.swapaxes(0, 1).reshape(_ROWS, -1), type)


def _from_shared_memory(
    warp: Warp, descriptor: str, type: str, first: int, rows: int, is_transposed: bool
) -> np.ndarray:
    """`[rows, k]`, where k is 32 bytes."""
    addresses = _addresses(warp.uniform(warp.read(descriptor, "b64")), first, rows, is_transposed)
    pieces, words = warp.block.shared_memory.start_reading(warp.clock, addresses)
    warp.groups["wgmma"][-1].reads.append(words)
    values = _widened(pieces, type)
    return values.reshape(-1, rows).T if is_transposed else values.reshape(rows, -1)


@functools.lru_cache(maxsize=4096)
def _addresses(descriptor: int, first: int, rows: int, is_transposed: bool) -> np.ndarray:
    """Of an operand's pieces of 16 bytes, row by row, or if it is transposed, column by column."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[descriptor >> 62]
    if swizzle == 16 or descriptor >> 49 & 7:
        raise NotEmulated("a wgmma operand with no swizzle, or with a base offset, is not emulated")
    if is_transposed:  # only 16-bit types can be
        k, along = np.arange(16)[:, None], 2 * np.arange(first, first + rows, 8)
        offsets = k // 8 * stride + k % 8 * swizzle + along // swizzle * leading + along % swizzle
    else:
        row = np.arange(first, first + rows)[:, None]
        offsets = row // 8 * stride + row % 8 * swizzle + np.array([0, 16])
    return swizzled(start + offsets.ravel(), swizzle)


def _widened(packed: np.ndarray, type: str) -> np.ndarray:
    return _every_value(type).take(packed.view(f"u{BYTES[type]}"))


@functools.cache
def _every_value(type: str) -> np.ndarray:
    """Looking values up is several times as fast as converting them."""
    return np.arange(256 ** BYTES[type], dtype=f"u{BYTES[type]}").view(DTYPES[type]).astype(np.float64)
