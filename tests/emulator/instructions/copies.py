"""Copies between global and shared memory, by TMA and by cp.async.

The bytes move at once. Shared memory then holds the copy to be running until it has been awaited.
"""

import math

import numpy as np

from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.host import TensorMap
from tests.emulator.instructions.synchronisation import mbarrier_at
from tests.emulator.instructions.table import SHARED, instruction
from tests.emulator.memory import swizzled
from tests.emulator.ptx import Address
from tests.emulator.warp import Warp

_INWARD = rf"{SHARED}\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
_OUTWARD = rf"global\.{SHARED}(?:\.tile)?\.bulk_group"


@instruction(rf"cp\.async\.bulk\.{_INWARD}")
def copy_in(warp, destination, source, size, barrier):
    addresses, outside = _run(warp, destination, source, size, writing=False)
    warp.block.shared_memory.copy_in(warp.clock, addresses, outside, mbarrier_at(warp, barrier))


@instruction(rf"cp\.async\.bulk\.{_OUTWARD}")
def copy_out(warp, destination, source, size):
    addresses, outside = _run(warp, source, destination, size, writing=True)
    outside[...] = _start_reading(warp, addresses)


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d\.{_INWARD}")
def copy_tile_in(warp, destination, source, barrier):
    """What lies past the tensor's edges is read as zeros."""
    tensor = _tensor_map(warp, source)
    inside, outside = _overlap(warp, tensor, source, writing=False)
    tile = np.zeros(tensor.box, np.uint8)
    tile[inside] = outside
    addresses = _tile_addresses(warp, tensor, destination)
    warp.block.shared_memory.copy_in(warp.clock, addresses, tile.reshape(-1, 16), mbarrier_at(warp, barrier))


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d\.{_OUTWARD}")
def copy_tile_out(warp, destination, source):
    """What lies past the tensor's edges is dropped."""
    tensor = _tensor_map(warp, destination)
    inside, outside = _overlap(warp, tensor, destination, writing=True)
    outside[...] = _start_reading(warp, _tile_addresses(warp, tensor, source)).reshape(tensor.box)[inside]


@instruction(rf"cp\.async\.cg\.{SHARED}\.global")
def copy_for_each_lane(warp, destination, source, size, gives_zeros="0"):
    if size != "16" or (gives_zeros != "0" and warp.registers.get(gives_zeros, np.int32()).itemsize != 1):
        raise NotEmulated("a cp.async that reads only part of 16 bytes is not emulated")
    reads, sources = ~warp.active(warp.read(gives_zeros, "pred")), warp.active(warp.address(source))
    values = np.zeros((len(reads), 16), np.uint8)
    if reads.any():
        values[reads] = warp.block.global_memory.load(warp.block.number, sources[reads], 16)
    words = warp.block.shared_memory.start_writing(warp.clock, warp.active(warp.address(destination)), values)
    warp.groups["cp"][-1].writes.append(words)


def _of_the_one_lane(warp: Warp, values: np.ndarray) -> int:
    values = warp.active(values)
    if len(values) > 1:
        raise NotEmulated("bulk copies by several lanes at once are not emulated")
    return int(values[0])


def _start_reading(warp: Warp, addresses: np.ndarray) -> np.ndarray:
    values, words = warp.block.shared_memory.start_reading(warp.clock, addresses)
    warp.groups["bulk"][-1].reads.append(words)
    return values


def _run(
    warp: Warp, local: Address, remote: Address, size: str, writing: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A plain copy in pieces of 16 bytes: their addresses in shared memory, and a view of global memory."""
    start, address = (_of_the_one_lane(warp, warp.address(one)) for one in (local, remote))
    count = _of_the_one_lane(warp, warp.read(size, "u32"))
    if start % 16 or address % 16 or count % 16:
        raise KernelFault("a misaligned bulk copy: both addresses and the size must be multiples of 16")
    outside = warp.block.global_memory.box(warp.block.number, address, (count // 16, 16), (16, 1), writing)
    return np.arange(start, start + count, 16), outside


def _tensor_map(warp: Warp, operand: Address) -> TensorMap:
    tensor = warp.block.launch.tensor_maps.get(_of_the_one_lane(warp, warp.address(operand)))
    if tensor is None or len(tensor.box) != len(operand.coordinates):
        raise KernelFault(f"no tensor map of {len(operand.coordinates)} axes is at this address")
    return tensor


def _tile_addresses(warp: Warp, tensor: TensorMap, local: Address) -> np.ndarray:
    start = _of_the_one_lane(warp, warp.address(local))
    if start % 128:
        raise KernelFault(f"a misaligned tile: TMA needs a multiple of 128 in shared memory, not {start}")
    return swizzled(np.arange(start, start + math.prod(tensor.box), 16), tensor.swizzle)


def _overlap(warp: Warp, tensor: TensorMap, operand: Address, writing: bool) -> tuple[tuple, np.ndarray]:
    """The part of the box that lies within the tensor: its slices of the box, and a view of global memory."""
    corner = [_of_the_one_lane(warp, warp.read(name, "s32")) for name in reversed(operand.coordinates)]
    corner[-1] *= tensor.element_bytes
    if corner[-1] % 16:
        raise KernelFault("a misaligned tile: its rows must start at multiples of 16 bytes in global memory")
    if writing and min(corner) < 0:
        raise KernelFault("out of bounds: a tile cannot be stored at a negative coordinate")
    address, inside, shape = tensor.address, [], []
    for start, side, size, stride in zip(corner, tensor.box, tensor.sizes, tensor.strides, strict=True):
        first = max(start, 0)
        length = max(min(start + side, size) - first, 0)
        address += first * stride
        inside.append(slice(first - start, first - start + length))
        shape.append(length)
    if 0 in shape:
        return tuple(inside), np.empty(shape, np.uint8)
    return tuple(inside), warp.block.global_memory.box(
        warp.block.number, address, shape, tensor.strides, writing
    )
