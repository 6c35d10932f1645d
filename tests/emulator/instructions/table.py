"""From an opcode to the function that executes it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tests.emulator.errors import NotEmulated
from tests.emulator.ptx import Program, Statement
from tests.emulator.warp import Instruction

# Pieces of patterns.
INTEGER = r"[bus](?:8|16|32|64)"
SCALAR = rf"{INTEGER}|f16|bf16|f32|f64"
SHARED = r"shared(?:::cta|::cluster)?"  # a cluster is always one block

_FORMS: list[tuple[re.Pattern[str], Callable[..., Any], bool]] = []


def instruction(pattern: str, needs_every_lane: bool = False) -> Callable[..., Any]:
    """The function is called with the warp, the operands, and the pattern's named groups as keywords."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _FORMS.append((re.compile(pattern), function, needs_every_lane))
        return function

    return register


def decode(program: Program) -> list[Instruction]:
    return [_decode(statement, program.labels) for statement in program.statements]


def _decode(statement: Statement, labels: dict[str, int]) -> Instruction:
    if statement.opcode in ("bra", "bra.uni"):
        return Instruction(statement, None, target=labels[statement.operands[0]])
    if statement.opcode in ("ret", "exit"):
        return Instruction(statement, None)
    form = _form_of(statement.opcode)
    if not form:
        raise NotEmulated(
            f"`{statement.opcode}`, from {statement.source}, is not emulated. "
            "tests/emulator/instructions/__init__.py says how to add it."
        )
    return Instruction(statement, *form)


@functools.cache
def _form_of(opcode: str) -> tuple[Callable[..., Any], bool] | None:
    for pattern, function, needs_every_lane in _FORMS:
        if match := pattern.fullmatch(opcode):
            return functools.partial(function, **match.groupdict()), needs_every_lane
    return None
