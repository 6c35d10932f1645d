"""A block's state, and a warp: 32 lanes that execute each instruction together, as one NumPy operation."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tests.emulator.barriers import Clock, MBarrier, NamedBarrier
from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.host import Launch
from tests.emulator.memory import GlobalMemory, SharedMemory, Words
from tests.emulator.ptx import Address, Statement

LANES = 32
LANE = np.arange(LANES)

_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_FLOATS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_INTEGERS = {f"{k}{8 * n}": f"{'i' if k == 's' else 'u'}{n}" for k in "bus" for n in (1, 2, 4, 8)}
DTYPES = {name: np.dtype(dtype) for name, dtype in (_INTEGERS | _FLOATS | {"pred": bool}).items()}
BYTES = {name: dtype.itemsize for name, dtype in DTYPES.items()}
# A register of a type such as f16x2 reads as 64 values, two from each lane.
for _name in ("f16", "bf16", "e4m3", "e5m2", "s16", "u16"):
    DTYPES[f"{_name}x2"], BYTES[f"{_name}x2"] = DTYPES[_name], 2 * BYTES[_name]

_UNSIGNED = {LANES * size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}  # by a whole register's bytes

# What a warp that cannot go on yields: a test of whether it now can.
Wait = Callable[[], bool]


class Instruction(NamedTuple):
    statement: Statement
    # (warp, *operands). One that may have to wait is a generator. None for a branch or an exit.
    execute: Callable[..., Iterator[Wait] | None] | None
    needs_every_lane: bool = False
    target: int | None = None  # of a branch


@dataclass
class Block:
    number: int
    launch: Launch
    global_memory: GlobalMemory
    shared_memory: SharedMemory
    named_barriers: dict[int, NamedBarrier] = field(default_factory=dict)
    mbarriers: dict[int, MBarrier] = field(default_factory=dict)  # by address


@dataclass
class Group:
    """Asynchronous operations that are committed and awaited together."""

    reads: list[Words] = field(default_factory=list)
    writes: list[Words] = field(default_factory=list)
    is_finished: bool = False


class Promised(NamedTuple):
    """In a register: an accumulator's value, which may be moved but not used until its group finishes."""

    value: np.ndarray
    group: Group


def unwritten(type: str) -> np.ndarray:
    """What a register holds at first: all ones, which is NaN in every float type."""
    return _literal("-1", "pred" if type == "pred" else f"b{8 * BYTES[type]}").view(f"u{BYTES[type]}")


class Warp:
    def __init__(self, block: Block, index: int, registers: dict[str, Any]) -> None:
        self.block, self.index, self.clock = block, index, Clock(index)
        self.registers = registers  # each is 32 unsigned integers, and is replaced, never changed
        self.mask: np.ndarray | None = None  # the lanes that execute this instruction, unless all do
        self.groups = {queue: [Group()] for queue in ("wgmma", "bulk", "cp")}  # the last is not committed
        self.statement: Statement | None = None

    def read(self, operand: str, type: str) -> np.ndarray:
        held = self.registers.get(operand)
        if held is None:
            return ~self.read(operand[1:], type) if operand[0] == "!" else _literal(operand, type)
        if held.__class__ is Promised:
            if not held.group.is_finished:
                raise KernelFault("an accumulator is used before its wgmma has been awaited")
            held = held.value
        if held.itemsize != BYTES[type]:  # stores and conversions may take the low part of a register
            held = held.astype(_UNSIGNED[LANES * BYTES[type]])
        return held.view(DTYPES[type])

    def write(self, register: str, value: np.ndarray) -> None:
        """`value` is a contiguous vector of any type that fills the register."""
        value = value.view(_UNSIGNED[value.nbytes])
        if self.mask is not None:
            value = np.where(self.mask, value, self.read(register, f"b{8 * value.itemsize}"))
        self.registers[register] = value

    def write_extended(self, register: str, value: np.ndarray) -> None:
        """Loads and conversions of integers may be narrower than their register."""
        held = self.registers[register]
        size = 4 if held.__class__ is Promised else held.itemsize
        self.write(
            register, value if value.nbytes == LANES * size else value.astype(f"{value.dtype.kind}{size}")
        )

    def address(self, address: Address) -> np.ndarray:
        """Each lane's, as int64."""
        is_short = address.base in self.registers and self.registers[address.base].itemsize == 4
        return np.add(self.read(address.base, "s32" if is_short else "s64"), address.offset, dtype=np.int64)

    def active(self, values: np.ndarray) -> np.ndarray:
        return values if self.mask is None else values[self.mask]

    def uniform(self, values: np.ndarray) -> int:
        first, *others = set(self.active(values).tolist())
        if others:
            raise NotEmulated("lanes that give this operand different values are not emulated")
        return first

    def commit(self, queue: str) -> None:
        self.groups[queue].append(Group())

    def wait_for_groups(self, queue: str, most_running: int) -> None:
        groups, finished = self.groups[queue], []
        while len(groups) - 1 > most_running:
            groups[0].is_finished = True
            self.block.shared_memory.finish_writing(self.clock, groups[0].writes)
            finished += groups.pop(0).reads
        running = [words for groups in self.groups.values() for group in groups for words in group.reads]
        self.block.shared_memory.finish_reading(self.clock, finished, running)

    def run(self, code: Sequence[Instruction]) -> Iterator[Wait]:
        """Lanes that part at a branch take turns, the earliest first, until they meet again."""
        at, lanes = 0, None  # None is every lane
        parked: dict[int, np.ndarray] = {}
        while True:
            statement, execute, needs_every_lane, target = code[at]
            self.statement, self.mask = statement, lanes
            at += 1
            if statement.guard:
                chosen = self.read(statement.guard, "pred")
                chosen = chosen if lanes is None else chosen & lanes
                count = np.count_nonzero(chosen)
                self.mask = None if count == LANES else chosen
            if statement.guard and not count:
                pass
            elif execute:
                if needs_every_lane and self.mask is not None:
                    raise KernelFault("an instruction for a whole warp is reached by only some of its lanes")
                if waits := execute(self, *statement.operands):
                    yield from waits
            elif self.mask is None and target is None:
                return
            elif self.mask is None:
                at = target
            else:
                if target is not None:
                    parked[target] = self.mask | parked.get(target, False)
                lanes = ~self.mask if lanes is None else lanes & ~self.mask
            if lanes is not None:
                if lanes.any():
                    parked[at] = lanes | parked.get(at, False)
                if not parked:
                    return
                at = min(parked, key=lambda at: (code[at].needs_every_lane, at))
                lanes = parked.pop(at)
                lanes = None if lanes.all() else lanes


@functools.cache
def _literal(text: str, type: str) -> np.ndarray:
    if re.fullmatch(r"0[fFdD][\dA-Fa-f]+", text):
        bits = int(text[2:], 16)
    else:
        try:
            number = _evaluate(ast.parse(text.removesuffix("U"), mode="eval").body)
        except (SyntaxError, KeyError, AttributeError):
            raise NotEmulated(f"the operand `{text}` is not emulated") from None
        if type in _FLOATS:
            return np.full(LANES, number, DTYPES[type])
        bits = number != 0 if type == "pred" else number % 256 ** BYTES[type]
    return np.full(LANES, bits, _UNSIGNED[LANES * BYTES[type]]).view(DTYPES[type])


def _evaluate(node: Any) -> Any:
    """Inline assembly writes `lop3`'s table as an expression."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp):
        return {ast.USub: operator.neg, ast.Invert: operator.invert}[node.op.__class__](
            _evaluate(node.operand)
        )
    combine = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor}[
        node.op.__class__
    ]
    return combine(_evaluate(node.left), _evaluate(node.right))
