"""The instructions that are emulated.

To add one, write a function of the warp and the operands, in the PTX manual's order, under `@instruction`.
Its pattern must match the whole opcode, so a modifier that nobody thought of is an error and is not ignored.
Then give it a case in tests/test_emulator_instructions.py.
"""

from tests.emulator.instructions import (  # noqa: F401
    copies,
    floats,
    integers,
    lanes,
    loads,
    synchronisation,
    tensor_cores,
)
from tests.emulator.instructions.table import decode

__all__ = ["decode"]
