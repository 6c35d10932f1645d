"""Interprets the host code that launches a kernel, and makes the checks that the driver would.

Mosaic emits it as LLVM with no branches: it fills in tensor maps, lists parameters, and calls its runtime.
"""

import re
from dataclasses import dataclass
from typing import Any

from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.memory import buffer_address
from tests.emulator.ptx import split_at_commas

_MOST_SHARED_BYTES = 227 * 1024
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)

_LAUNCH = re.compile(r"call .*@mosaic_gpu_(launch_kernel|build_kernel_spec)\(")  # in JAX 0.11, and in 0.12
# By Mosaic's number for the type of a tensor map's elements.
_ELEMENT_BITS = {0: 4, 1: 8, 2: 16, 3: 32, 4: 64, 5: 16, 6: 32, 7: 16, 9: 32, 10: 64}
_ALLOCATION_BYTES = 1 << 16  # more than any `alloca` asks for


@dataclass(frozen=True)
class TensorMap:
    """The outermost axis comes first. Strides count bytes, and so do the last size and the box's last."""

    address: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # in bytes; 16 is none

    def __post_init__(self) -> None:
        """What cuTensorMapEncodeTiled refuses."""
        box = (*self.box[:-1], self.box[-1] // self.element_bytes)
        rules = {
            "at most 5 axes, of 1 to 2^32 elements": len(box) <= 5
            and all(0 < n <= 2**32 for n in self.sizes),
            "a box with sides of 1 to 256": all(0 < side <= 256 for side in box),
            "a contiguous last axis": self.strides[-1] == 1,
            "strides below 2^40": max(self.strides) < 2**40,
            "multiples of 16 bytes": not any(
                n % 16 for n in (self.address, self.box[-1], *self.strides[:-1])
            ),
            "rows no wider than the swizzle": self.swizzle == 16 or self.box[-1] <= self.swizzle,
        }
        for rule, is_kept in rules.items():
            if not is_kept:
                raise KernelFault(f"the driver refuses a tensor map without {rule}: {self}")
        if self.swizzle > self.box[-1]:
            raise NotEmulated(f"rows narrower than the swizzle are not emulated: {self}")


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    parameters: list[int]  # each is the address of a buffer, or of the tensor maps
    tensor_maps: dict[int, TensorMap]  # by address

    def __post_init__(self) -> None:
        if not all(0 < blocks <= most for blocks, most in zip(self.grid, _MOST_BLOCKS, strict=True)):
            raise KernelFault(f"the driver refuses a grid of {self.grid}")
        if self.threads > 1024 or self.shared_bytes > _MOST_SHARED_BYTES:
            raise KernelFault(
                f"the driver refuses a block of {self.threads} threads and {self.shared_bytes} shared bytes"
            )


def shared_bytes_of(llvm: str) -> int:
    return int(split_at_commas(llvm[_LAUNCH.search(llvm).end() :])[10].split()[-1])


def read_launch(llvm: str, buffer_count: int, parameter_count: int) -> Launch:
    header, *lines = next(f for f in llvm.split("\ndefine ") if _LAUNCH.search(f)).splitlines()
    # The function's last argument is the list of buffers. Put that at address 0.
    host = _Host(dict.fromkeys(re.findall(r"%\d+", header), 0))
    host.memory = {8 * index: buffer_address(index) for index in range(buffer_count)}
    for line in lines:
        if _LAUNCH.search(line):
            break
        host.execute(line)
    arguments = host.call_arguments(line)
    grid, cluster, (threads, *other_threads) = (arguments[first : first + 3] for first in (1, 4, 7))
    if max(cluster + other_threads) > 1 or threads % 32:
        raise NotEmulated("clusters, and blocks that are not one row of whole warps, are not emulated")
    # JAX 0.11 copies the tensor maps in among the other parameters. 0.12 points to where they were made.
    parameters = [host.memory.get(at, at) for at in host.array(arguments[13], parameter_count)]
    return Launch(tuple(grid), threads, shared_bytes_of(llvm), parameters, host.tensor_maps)


class _Host:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values  # an integer, or for a struct a dict by path
        self.memory: dict[int, int] = {}
        self.tensor_maps: dict[int, TensorMap] = {}
        self.stack = _ALLOCATION_BYTES

    def execute(self, line: str) -> None:
        name, opcode, rest = re.fullmatch(
            r"\s*(?:(%\d+) = )?(\w+) (?:(?:inbounds|nuw|nsw) )*(.*)", line
        ).groups()
        operands, result = split_at_commas(rest), None
        if opcode == "alloca":
            result = self.stack = self.stack + _ALLOCATION_BYTES
        elif opcode == "load":
            address = self.value(operands[1])
            result = address if operands[0].startswith("[") else self.memory[address]  # tensor maps stay put
        elif opcode == "store":
            self.memory[self.value(operands[1])] = self.value(operands[0])
        elif opcode == "getelementptr":
            result = self.value(operands[1]) + _offset(operands[0], *map(self.value, operands[2:]))
        elif opcode == "insertvalue":
            result = self.value(operands[0]) | {tuple(operands[2:]): self.value(operands[1])}
        elif opcode == "extractvalue":
            result = self.value(operands[0])[tuple(operands[1:])]
        elif opcode in ("ptrtoint", "inttoptr"):
            result = self.value(rest.partition(" to ")[0])
        elif opcode == "add":
            result = self.value(operands[0]) + self.value(operands[1])
        elif opcode == "mul":
            result = self.value(operands[0]) * self.value(operands[1])
        elif "@mosaic_gpu_init_tma_desc(" in rest:
            self.describe_tensor(*self.call_arguments(line))
        else:
            raise NotEmulated(f"the host's `{line.strip()}` is not emulated")
        self.values[name] = result

    def value(self, operand: str) -> Any:
        word = operand.split()[-1]
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word.startswith("%") else int(word)

    def call_arguments(self, line: str) -> list[int]:
        return [self.value(one) for one in split_at_commas(line[line.index("(") + 1 : line.rindex(")")])]

    def array(self, address: int, length: int) -> list[int]:
        return [self.memory[address + 8 * index] for index in range(length)]

    def describe_tensor(
        self, at: int, address: int, type: int, rank: int, sizes: int, strides: int, swizzle: int, box: int
    ) -> None:
        bits = _ELEMENT_BITS[type]

        def with_last_in_bytes(array: int) -> tuple[int, ...]:
            *outer, last = self.array(array, rank)
            return *outer, last * bits // 8

        *outer_strides, last_stride = self.array(strides, rank)
        self.tensor_maps[at] = TensorMap(
            address,
            max(bits // 8, 1),
            with_last_in_bytes(sizes),
            (*(stride * bits // 8 for stride in outer_strides), last_stride),
            with_last_in_bytes(box),
            swizzle,
        )


def _offset(type: str, index: int, member: int = 0) -> int:
    if type.startswith("{"):
        return index * _size(type) + sum(map(_size, split_at_commas(type[1:-1])[:member]))
    return index * _size(type) + (member and member * _size(type[1:-1].partition(" x ")[2]))


def _size(type: str) -> int:
    if type.startswith("{"):
        return sum(map(_size, split_at_commas(type[1:-1])))
    if type.startswith("["):
        length, _, element = type[1:-1].partition(" x ")
        return int(length) * _size(element)
    return {"ptr": 8, "float": 4, "half": 2, "bfloat": 2}.get(type) or -(-int(type.removeprefix("i")) // 8)
