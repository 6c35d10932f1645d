"""Exchanges between the lanes of a warp."""

import functools

import numpy as np

from tests.emulator.errors import NotEmulated
from tests.emulator.instructions.table import instruction
from tests.emulator.warp import LANE

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@instruction(r"elect\.sync", needs_every_lane=True)
def elect(warp, d, members):
    _require_whole_warp(members)
    leader, is_leader = d
    warp.write(leader, warp.read("0", "b32"))
    warp.write(is_leader, LANE == 0)


@instruction(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", needs_every_lane=True)
def shuffle(warp, d, a, b, c, members, *, mode):
    _require_whole_warp(members)
    sources, is_in_range = _shuffled(mode, warp.read(b, "s32").tobytes(), warp.read(c, "s32").tobytes())
    value = warp.read(a, "b32").take(sources)
    if isinstance(d, tuple):
        d, flag = d
        warp.write(flag, is_in_range)
    warp.write(d, value)


@functools.lru_cache(maxsize=1024)
def _shuffled(mode: str, packed_b: bytes, packed_c: bytes) -> tuple[np.ndarray, np.ndarray]:
    b, c = np.frombuffer(packed_b, np.int32) & 31, np.frombuffer(packed_c, np.int32)
    segment = c >> 8 & 31
    limit = LANE & segment | c & 31 & ~segment
    sources = {"up": LANE - b, "down": LANE + b, "bfly": LANE ^ b, "idx": LANE & segment | b & ~segment}[mode]
    is_in_range = sources >= limit if mode == "up" else sources <= limit
    return np.where(is_in_range, sources, LANE), is_in_range


@instruction(rf"redux\.sync\.(?P<name>{'|'.join(_REDUCTIONS)})\.(?P<type>[bsu]32)", needs_every_lane=True)
def reduce(warp, d, a, members, *, name, type):
    values, members = warp.read(a, type), warp.read(members, "b32")
    result = np.empty_like(values)
    for group in set(members.tolist()):
        result[members == group] = _REDUCTIONS[name].reduce(
            values[group >> LANE & 1 == 1], dtype=values.dtype
        )
    warp.write(d, result)


def _require_whole_warp(members: str) -> None:
    if members.lower() not in ("-1", "0xffffffff"):
        raise NotEmulated("an exchange within part of a warp is not emulated")
