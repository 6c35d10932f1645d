"""Moves, comparisons, and arithmetic on integers, bits and predicates."""

import functools
import operator

import numpy as np

from tests.emulator.instructions.table import INTEGER, SCALAR, instruction
from tests.emulator.warp import BYTES, DTYPES, LANE, LANES, Promised

_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


@instruction(rf"(?P<name>{'|'.join(_OPERATIONS)})\.(?P<type>{INTEGER}|[su]16x2|pred)")
def arithmetic(warp, d, *sources, name, type):
    warp.write(d, _OPERATIONS[name](*[warp.read(source, type) for source in sources]))


@instruction(r"(?:mul|mad)\.wide\.(?P<type>[su](?:16|32))")
def multiply_wide(warp, d, a, b, c="0", *, type):
    wide = f"{type[0]}{16 * BYTES[type]}"
    product = np.multiply(warp.read(a, type), warp.read(b, type), dtype=DTYPES[wide])
    warp.write(d, product + warp.read(c, wide))


@instruction(r"mul\.hi\.(?P<type>[su](?:16|32|64))")
def multiply_high(warp, d, a, b, *, type):
    product = warp.read(a, type).astype(object) * warp.read(b, type).astype(object)
    warp.write(d, (product >> 8 * BYTES[type]).astype(DTYPES[type]))


@instruction(rf"mov\.(?P<type>{SCALAR}|pred)")
@instruction(r"cvta(?:\.to)?\.(?:global|shared|param)\.(?P<type>u64)")  # the spaces' addresses do not overlap
def move(warp, d, a, *, type):
    if isinstance(d, tuple):
        parts = warp.read(a, type).view(f"u{BYTES[type] // len(d)}").reshape(LANES, -1)
        for register, part in zip(d, parts.T.copy(), strict=True):
            warp.write(register, part)
    elif isinstance(a, tuple):
        parts = [warp.read(register, f"b{8 * BYTES[type] // len(a)}") for register in a]
        warp.write(d, np.array(parts).T.ravel())
    elif warp.mask is None and warp.registers.get(a).__class__ is Promised:
        warp.registers[d] = warp.registers[a]  # ptxas gives both the same register
    else:
        warp.write(d, warp.read(a, type))


@instruction(rf"cvt\.(?P<to>{INTEGER})\.(?P<type>{INTEGER})")
def convert(warp, d, a, *, to, type):
    warp.write_extended(d, warp.read(a, type).astype(DTYPES[to]))


@instruction(rf"selp\.(?P<type>{SCALAR})")
def select(warp, d, a, b, c, *, type):
    warp.write(d, np.where(warp.read(c, "pred"), warp.read(a, type), warp.read(b, type)))


@instruction(
    rf"setp\.(?:(?P<test>{'|'.join(_COMPARISONS)})(?P<or_nan>u)?|(?P<nan>num|nan))"
    rf"(?:\.(?P<combine>and|or|xor))?\.(?P<type>{SCALAR}|b?f16x2)"
)
def compare(warp, d, a, b, c=None, *, test, or_nan, nan, combine, type):
    a, b = warp.read(a, type), warp.read(b, type)
    if type[0] in "us" or (type[:2] != "bf" and type[0] == "b"):
        result = _COMPARISONS[test](a, b)
    else:
        has_nan = np.isnan(a) | np.isnan(b)
        result = (
            has_nan == (nan == "nan") if nan else np.where(has_nan, bool(or_nan), _COMPARISONS[test](a, b))
        )
    if not isinstance(d, tuple):
        d, results = (d,), [result]
    else:  # the halves of a pair, or a result and its opposite
        results = result.reshape(LANES, 2).T.copy() if type.endswith("x2") else [result, ~result]
    for register, result in zip(d, results, strict=True):
        warp.write(register, _OPERATIONS[combine](result, warp.read(c, "pred")) if combine else result)


@instruction(rf"sh(?P<direction>[lr])\.(?P<type>{INTEGER})")
def shift(warp, d, a, b, *, direction, type):
    """In NumPy as in PTX, a shift past the width leaves only zeros or the sign."""
    value = warp.read(a, type)
    amount = np.minimum(warp.read(b, "u32"), 64).astype(value.dtype)
    warp.write(d, value << amount if direction == "l" else value >> amount)


@instruction(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(warp, d, a, b, c, *, direction, mode):
    low, high, amount = (warp.read(operand, "u32").astype(np.uint64) for operand in (a, b, c))
    both, amount = high << 32 | low, amount & 31 if mode == "wrap" else np.minimum(amount, 32)
    warp.write(d, (both << amount >> 32 if direction == "l" else both >> amount).astype(np.uint32))


@instruction(r"bfe\.(?P<type>[su](?:32|64))")
def extract_field(warp, d, a, b, c, *, type):
    value = warp.read(a, type)
    start, length = ((warp.read(operand, "u32") & 0xFF).astype(value.dtype) for operand in (b, c))
    spare = 8 * BYTES[type] - np.minimum(length, 8 * BYTES[type])
    warp.write(d, value >> start << spare >> spare)


@instruction(r"bfi\.(?P<type>b32|b64)")
def insert_field(warp, f, a, b, c, d, *, type):
    field, base = warp.read(a, type), warp.read(b, type)
    start, length = ((warp.read(operand, "u32") & 0xFF).astype(base.dtype) for operand in (c, d))
    mask = (1 << length) - 1 << start
    warp.write(f, base & ~mask | field << start & mask)


@instruction(r"brev\.(?P<type>b32|b64)")
def reverse_bits(warp, d, a, *, type):
    value = warp.read(a, type)
    bits = np.unpackbits(np.ascontiguousarray(value).view(np.uint8), bitorder="little").reshape(LANES, -1)
    warp.write(d, np.packbits(bits[:, ::-1].ravel(), bitorder="little").view(value.dtype))


@instruction(r"lop3\.b32")
def three_input_logic(warp, d, a, b, c, table):
    inputs = warp.read(a, "b32"), warp.read(b, "b32"), warp.read(c, "b32")
    result = warp.read("0", "b32")
    for term in _exclusive_terms(int(warp.read(table, "b32")[0])):
        factors = [inputs[index] for index in term] or [warp.read("-1", "b32")]
        result = result ^ functools.reduce(operator.and_, factors)
    warp.write(d, result)


@functools.cache
def _exclusive_terms(table: int) -> list[list[int]]:
    """A truth table as an XOR of ANDs of its inputs: two or three operations, for the usual tables."""
    terms = []
    for row in range(8):
        if sum(table >> below & 1 for below in range(8) if below & row == below) % 2:
            terms.append([index for index, bit in enumerate((4, 2, 1)) if row & bit])
    return terms


@instruction(r"prmt\.b32")
def permute_bytes(warp, d, a, b, c):
    places, takes_sign = _byte_places(warp.read(c, "b32").tobytes())
    picked = np.concatenate((warp.read(a, "b32"), warp.read(b, "b32"))).view(np.int8).take(places)
    warp.write(d, picked >> takes_sign)


@functools.lru_cache(maxsize=1024)
def _byte_places(selectors: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each result byte's place in all of `a` and then all of `b`, and a shift of 7 if it is only the sign."""
    nibbles = np.frombuffer(selectors, np.uint32)[:, None].astype(np.int64) >> np.arange(0, 16, 4)
    places = (nibbles >> 2 & 1) * 4 * LANES + 4 * LANE[:, None] + (nibbles & 3)
    return places.ravel(), np.where(nibbles & 8, 7, 0).astype(np.int8).ravel()
